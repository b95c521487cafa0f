"""Paths with parameters."""

import re

_SEGMENT = re.compile(r"([^{}<>]*)(?:\{([A-Za-z_]\w*)(?::(\w+))?\}([^{}<>]*))?")
_CONVERTORS = {
    "str": "[^/]+",
    "int": "[0-9]+",
    "float": r"[0-9]+(?:\.[0-9]+)?",
    "uuid": "[0-9a-fA-F-]{32,36}",
    "path": ".*",
}


class Pattern:
    """A path with parameters, such as `/products/{id}`. It matches in linear time."""

    def __init__(self, source: str, *, typed: bool = True) -> None:
        """Unless `typed`, `{id:int}` also matches what a lenient parser accepts, such as `+7`."""
        if not isinstance(source, str) or not source.startswith("/") or "?" in source:
            raise ValueError(
                f"A route must be a path with no query, as in '/products/{{id}}', not {source!r}"
            )
        self.source = source
        self._typed = typed
        self.names: list[str] = []
        segments = source.split("/")
        parts = [self._compile(text, at == len(segments)) for at, text in enumerate(segments, 1)]
        self.match = re.compile("/".join(parts), re.DOTALL).fullmatch

    def _compile(self, segment: str, last: bool) -> str:
        if not (parsed := _SEGMENT.fullmatch(segment)):
            raise ValueError(
                f"In the route {self.source!r}, write a parameter as {{id}} or {{id:int}}, "
                "with at most one between two slashes"
            )
        before, name, kind, after = parsed.groups()
        if not name:
            return re.escape(before)
        if name in self.names:
            raise ValueError(f"The route {self.source!r} names {name!r} twice")
        if (kind or "str") not in _CONVERTORS or (kind == "path" and not last):
            raise ValueError(
                f"In the route {self.source!r}, the type of {name!r} must be str, int, float or "
                "uuid, or in the last segment, path"
            )
        self.names.append(name)
        value = _CONVERTORS[kind if kind == "path" or (kind and self._typed) else "str"]
        return f"{re.escape(before)}(?P<{name}>{value}){re.escape(after)}"
