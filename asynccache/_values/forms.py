"""How values of one type are taken apart into simpler ones, and put together again."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

Column: TypeAlias = list[Any]
"""All the values at one place in a result, such as the prices of all its rows."""


class Unfit(Exception):
    """A part of a result cannot be stored exactly."""

    def __init__(self, part: Any, fix: str = "") -> None:
        self.part = part
        self.fix = fix


class Form(NamedTuple):
    name: str
    """What stored bytes call it, so it must never change."""
    build: Callable[..., Any]
    """Makes a value from its parts."""
    getters: Sequence[Callable[[Any], Any]]
    types: Sequence[frozenset[type] | None]
    """What each part may be, or None for anything. Stored bytes are held to it before `build`,
    since `bytes(10**12)` or `set(range(10**12))` would not return."""
    simpler: "Callable[[Column], Form | None] | None"
    """Gives a form that is quicker to build, if that is exact for these values."""


FORMS: dict[str, Form] = {}
"""By name. Stored bytes can call nothing but these."""


def define(
    name: str,
    build: Callable[..., Any],
    *parts: tuple[Callable[[Any], Any], type | tuple[type, ...] | None],
    simpler: Callable[[Column], Form | None] | None = None,
) -> Form:
    """Each part is a function that gets it from a value, and the types that it may have."""
    getters, types = zip(*parts, strict=True)
    allowed = [frozenset(it if isinstance(it, tuple) else [it]) if it else None for it in types]
    FORMS[name] = Form(name, build, getters, allowed, simpler)
    return FORMS[name]


def from_library(module: str, name: str) -> Callable[..., Any]:
    """Calls something of an optional library, if that is imported. It never imports it."""
    return lambda *args: getattr(sys.modules[module], name)(*args)


def library_name(kind: type) -> str:
    """A class's package and name. Its module may change between versions."""
    return f"{str(kind.__module__).partition('.')[0].lstrip('_')}.{kind.__qualname__}"
