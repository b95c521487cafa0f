"""Looking inside records, without importing the libraries that define them.

A record is a dataclass, a pydantic model, an attrs class or a msgspec struct.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

CACHED_HASH = "_attrs_cached_hash"
"""Where attrs keeps a hash, which differs between processes."""


def is_model(value: Any) -> bool:
    return hasattr(type(value), "__pydantic_fields_set__")


def is_record(value: Any) -> bool:
    return field_names(type(value)) is not None


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def field_names(kind: Any) -> Iterable[str] | None:
    """None for a class that is not a record's."""
    if hasattr(kind, "__pydantic_fields_set__"):
        return getattr(kind, "__pydantic_fields__", ())
    if hasattr(kind, "__dataclass_fields__"):
        return [field.name for field in dataclasses.fields(kind)]
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__]
    if hasattr(kind, "__fields_set__"):  # A model of `pydantic.v1`.
        return getattr(kind, "__fields__", ())
    return getattr(kind, "__struct_fields__", None)


def is_derived(kind: type, name: str) -> bool:
    """Whether an attribute that is no field is one that its object can work out again."""
    # By name, since Django and others have a `cached_property` of their own.
    return name == "__orig_class__" or type(getattr(kind, name, None)).__name__ == "cached_property"


def attributes(value: Any) -> dict[str, Any]:
    """All that an object holds, fields first, but for what it has computed and kept."""
    kind = type(value)
    names = field_names(kind) or ()
    held: dict[str, Any]
    if is_model(value):
        held = value.__dict__ | (value.__pydantic_extra__ or {})
        held |= value.__pydantic_private__ or {}
    else:
        held = {name: getattr(value, name) for name in names if hasattr(value, name)}
        if hasattr(kind, "__attrs_attrs__"):  # Its other slots hold what it has computed.
            held |= getattr(value, "__dict__", {})
        else:
            state: Any = object.__getstate__(value)  # The instance's dict, its slots, or both.
            own, slots = state if isinstance(state, tuple) else (state, None)
            held |= (own or {}) | (slots or {})
    for name in held.keys() - names:
        if name == CACHED_HASH or is_derived(kind, name):
            del held[name]
    return held
