"""Errors that show the line to write, for options that people bring from other libraries."""

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_INSTEAD = {
    name: line
    for names, line in {
        "expire timeout seconds": "ttl=60",
        "maxsize": 'a limit on the cache, as in Cache("memory://?max_size=64MiB")',
        "typed lock protected lease": "nothing, since that is always so",
        "condition skip_cache_func": "ttl=lambda result: 60 if result else 0",
        "key_builder key_from_attr": 'key="product:{id}"',
        "prefix namespace": 'key="prefix:{id}", or Cache(url, namespace="shop")',
        "noself": 'ignore=["self"]',
        "serializer coder": 'nothing for standard values and records, or codec="pickle"',
        "early_ttl soft_ttl": "ttl=60, stale_for=30",
        "exceptions": "stale_if_error=600, stale_on=(OSError, TimeoutError)",
        "keys_from_attr": 'over="ids", key="product:{ids}"',
        "cache alias endpoint port": 'Cache("redis://localhost:6379/0"), and use its cached',
    }.items()
    for name in names.split()
}
_EXAMPLES = {"ttl": 'ttl="5m"', "over": 'over="ids"', "key": 'key="product:{ids}"'}


def with_hints(method: F) -> F:
    """For a method of `Cache` that makes a decorator."""
    _, *options = inspect.signature(method).parameters.values()
    names = [option.name for option in options]
    required = [option.name for option in options if option.default is option.empty]
    line = f"@cache.{method.__name__}({', '.join(map(_EXAMPLES.__getitem__, required))})"

    @functools.wraps(method)
    def checked(self: object, *args: Any, **kwargs: Any) -> Any:
        for name in kwargs:
            if name not in names:
                close = difflib.get_close_matches(name, names, n=1)
                guess = f"{close[0]}=..." if close else f"one of {', '.join(names)}"
                raise TypeError(
                    f"{method.__name__} has no option {name!r}. Write {_INSTEAD.get(name, guess)}."
                )
        given = dict(zip(names, args, strict=False)) | kwargs
        if missing := [name for name in required if given.get(name) is None]:
            forever = ' To keep a result until it is invalidated, add stale_for="inf".'
            raise TypeError(
                f"{method.__name__} needs {' and '.join(missing)}: write {line}."
                + forever * ("ttl" in missing)
            )
        if callable(given.get("key")):
            raise TypeError(
                'key is a template, and not a function: write key="product:{id}". For what is not '
                'an argument, add vary={"tenant": tenant_var.get}.'
            )
        if callable(given["ttl"]):
            _check_ttl_function(given["ttl"])
        return method(self, *args, **kwargs)

    return cast(F, checked)


def _check_ttl_function(ttl: Callable[..., Any]) -> None:
    if inspect.iscoroutinefunction(getattr(ttl, "__func__", ttl)):
        return  # It is the function to cache, which `check_expiry` explains.
    try:
        inspect.signature(ttl).bind(None)
    except ValueError:  # A built-in that does not tell its signature.
        pass
    except TypeError:
        raise TypeError(
            "A ttl function takes the result, and not the call's arguments: write "
            "ttl=lambda result: 60 if result else 5"
        ) from None
