"""Templates for code that invalidates what a cached function stored, without calling it."""

from collections.abc import Mapping
from typing import Any

from asynccache._keys.template import Template
from asynccache._support import checks


class KeyTemplate:
    """Renders the keys that `cached(key=source)` does."""

    _exact = True

    def __init__(self, source: str) -> None:
        template = Template(checks.text("A template", source), exact=self._exact)
        self.source = source
        self.fields = tuple(dict.fromkeys(field.root for field in template.fields))
        """The names that `render` needs."""
        self._render = template.bind(self.fields)

    def render(self, values: Mapping[str, Any]) -> str:
        """The text for these values, by field name. Values that it does not name are ignored."""
        if not isinstance(values, Mapping):
            raise TypeError(f"render takes a dict of values by name, not {type(values).__name__}")
        try:
            ordered = [values[name] for name in self.fields]
        except KeyError as error:
            raise KeyError(f"The template {self.source!r} needs a value for {error}") from None
        return self._render(ordered)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.source!r})"


class TagTemplate(KeyTemplate):
    """Renders the tags that `cached(tags=[source])` does."""

    _exact = False
