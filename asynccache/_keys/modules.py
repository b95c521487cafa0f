"""The names of classes and functions, the same whether their file is run or imported."""

import functools
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def qualified_name(thing: Any) -> str:
    module = thing.__module__
    if module in ("__main__", "__mp_main__"):
        main = sys.modules.get(module)
        spec, file = getattr(main, "__spec__", None), getattr(main, "__file__", None)
        module = spec.name if spec else _import_name(file) if file else "__main__"
    return f"{module}.{thing.__qualname__}"


@functools.cache
def _import_name(file: str) -> str:
    """The name under which other processes would import a script."""
    script = Path(file)
    folder = script.parent.resolve()
    path = [Path(entry).resolve() for entry in sys.path]
    if folder in path and not sys.flags.safe_path:
        path.remove(folder)  # Python put it there only because the script is in it.
    root = folder
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root = root.parent
    packages = folder.relative_to(root).parts
    started_here = folder in path or folder == Path.cwd()
    if started_here and not (packages and _is_importable(root / packages[0])):
        return script.stem
    for above in (root, *root.parents):  # Namespace packages have no `__init__.py`.
        if above in path:
            packages = folder.relative_to(above).parts
            break
        if not above.name.isidentifier():
            break
    return ".".join([*packages, script.stem]).removesuffix(".__init__")


def _is_importable(package: Path) -> bool:
    spec = find_spec(package.name)
    places = (spec and spec.submodule_search_locations) or ()
    return any(Path(place).resolve() == package for place in places)
