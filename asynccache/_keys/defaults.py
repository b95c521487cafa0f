"""Defaults that are not values: sentinels, and markers such as FastAPI's `Query(10)`."""

from inspect import Parameter
from typing import Any

from asynccache._keys.foreign import has_base

_MARKERS = frozenset({
    "pydantic.FieldInfo", "fastapi.Depends", "litestar.KwargDefinition", "litestar.DependencyKwarg",
})  # fmt: skip


def is_marker(default: Any) -> bool:
    """Whether a framework passes something else in the place of this default."""
    return has_base(type(default), _MARKERS)


def marked_value(marker: Any) -> Any:
    """What the framework passes if the request has nothing, or else `Parameter.empty`."""
    if factory := getattr(marker, "default_factory", None):
        try:
            return factory()
        except TypeError:  # It takes the other arguments.
            return Parameter.empty
    value = getattr(marker, "default", ...)
    name = (value if isinstance(value, type) else type(value)).__name__
    required = name in ("ellipsis", "PydanticUndefinedType", "UndefinedType", "Empty", "_EmptyEnum")
    return Parameter.empty if required else value
