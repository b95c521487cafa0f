"""Durations, as seconds, a `timedelta` or text such as "1h30m"."""

import functools
import math
import re
from datetime import timedelta
from typing import TypeAlias

Duration: TypeAlias = float | timedelta | str

_UNITS = {
    name: length
    for length, names in [
        (0.001, "ms msec msecs millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86_400, "d day days"),
        (604_800, "w week weeks"),
    ]
    for name in names.split()
}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_SECONDS = re.compile(rf"(?:{_NUMBER})(?:e[-+]?[0-9]+)?|inf|infinity")
_PART = re.compile(rf"({_NUMBER})\s*([a-z]*)\s*")
_FORMS = 'seconds, a timedelta or text such as "90s", "5m" or "1h30m"'


def as_seconds(name: str, value: object) -> float:
    """Any duration, of either sign."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, str):
        try:
            return _parse(value)
        except ValueError as error:
            raise ValueError(f"{name} must be {_FORMS}, not {value[:40]!r}: {error}") from None
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be {_FORMS}, not {type(value).__name__}")
    if isinstance(value, int):
        return float(max(-(10**18), min(value, 10**18)))  # Larger ones may not fit a float.
    if math.isnan(value):
        raise ValueError(f"{name} must be {_FORMS}, not NaN")
    return float(value)


@functools.lru_cache(256)
def _parse(text: str) -> float:
    text = text.strip().lower()
    sign, text = (-1, text[1:]) if text.startswith("-") else (1, text)
    if not text:
        raise ValueError("it is empty")
    if _SECONDS.fullmatch(text):
        return sign * float(text)
    total, at, previous = 0.0, 0, math.inf
    while at < len(text):
        if not (part := _PART.match(text, at)):
            raise ValueError("write only numbers, such as 2 or 1.5, each followed by its unit")
        if not part[2]:
            raise ValueError(f"{part[1]} is not followed by a unit")
        if not (length := _UNITS.get(part[2])):
            raise ValueError("the units are ms, s, m (minutes), h, d and w")
        if length >= previous:
            raise ValueError("give each unit once, from the largest to the smallest")
        total, at, previous = total + float(part[1]) * length, part.end(), length
    return sign * total
