"""Looking inside dataclasses, pydantic models and named tuples, without importing pydantic."""

import dataclasses
from typing import Any


def is_model(value: Any) -> bool:
    return hasattr(type(value), "__pydantic_fields_set__")


def is_record(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") or is_model(value)


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def attributes(value: Any) -> dict[str, Any]:
    """All that an object holds, fields first, but for what it has computed and kept."""
    kind = type(value)
    held: dict[str, Any]
    if is_model(value):
        held = vars(value) | (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
        fields = kind.__pydantic_fields__
    else:
        state: Any = object.__getstate__(value)  # The instance's dict, its slots, or both.
        own, slots = state if isinstance(state, tuple) else (state, None)
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        fields = {f.name: getattr(value, f.name) for f in fields if hasattr(value, f.name)}
        held = fields | (own or {}) | (slots or {})
    for name in held.keys() - fields.keys():
        # By name, since Django and others have a `cached_property` of their own.
        if (
            name == "__orig_class__"
            or type(getattr(kind, name, None)).__name__ == "cached_property"
        ):
            del held[name]
    return held
