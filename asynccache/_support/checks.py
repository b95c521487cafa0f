"""Checks for options, run when an option is given."""

import math
from collections.abc import Iterable
from typing import Any

from asynccache._support.durations import Duration as Duration
from asynccache._support.durations import as_seconds as as_seconds

LONGEST = 100 * 365 * 86_400.0
"""The longest finite duration, in seconds. It keeps deadlines exact in Lua's numbers."""


def seconds(name: str, value: object, *, zero: bool = False, endless: bool = False) -> float:
    """A positive duration; `zero` and `endless` also allow 0 and `math.inf`."""
    if type(value) is int and 0 < value <= LONGEST:
        return float(value)
    result = as_seconds(name, value)
    if result < 0 or (result == 0 and not zero):
        raise ValueError(f"{name} must be {'zero or more' if zero else 'positive'}, not {value}")
    if result > LONGEST and not (endless and result == math.inf):
        hint = "use math.inf" if endless else "shorten it"
        if name == "ttl" and not endless:
            hint = "for an entry that never expires, give a cached function stale_for=math.inf"
        raise ValueError(f"{name} must be at most 100 years, not {value}; {hint}")
    return result


def count(name: str, value: object, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value


def fraction(name: str, value: object) -> float:
    if type(value) is bool or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= value < 1:
        raise ValueError(f"{name} must be at least 0 and less than 1, not {value}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        hint = "; unpack it with *" if isinstance(value, list | tuple | set) else ""
        raise TypeError(f"{name} must be a str, not {type(value).__name__}{hint}")
    if not value:
        raise ValueError(f"{name} must not be empty")
    return value


def collection(name: str, value: Any) -> list[Any]:
    """The items of an iterable, which is not a string mistaken for one."""
    if type(value) is tuple or type(value) is list:
        return [*value]
    if isinstance(value, str | bytes):
        raise TypeError(f"{name} must be a list, not a bare string; put it in [brackets]")
    if not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list, not {type(value).__name__}")
    return list(value)


def texts(name: str, value: object) -> list[str]:
    items = collection(name, value)
    if {str}.issuperset(map(type, items)) and all(items):
        return items
    return [text(f"each of {name}", item) for item in items]


def function(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}")
