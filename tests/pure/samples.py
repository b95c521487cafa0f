"""Seeded random values, and a way to describe one that is independent of the library."""

import dataclasses
import enum
import math
from collections import deque
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, create_model


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


@dataclasses.dataclass(frozen=True)
class Pair:
    left: object
    right: object


class Point(NamedTuple):
    x: object
    y: object


def spelled(value):
    """Text that shows every type, zone and set field in a value, and no order that is arbitrary."""
    name = type(value).__qualname__
    if isinstance(value, BaseModel):
        held = [vars(value), value.model_extra, value.__pydantic_private__]
        return f"{name}{spelled(held)}{sorted(value.model_fields_set)}"
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        held = {key: part for key, part in vars(value).items() if key != "__orig_class__"}
        return f"{name}{spelled(held)}"
    if isinstance(value, dict):
        return f"{name}{sorted((spelled(k), spelled(v)) for k, v in value.items())}"
    if isinstance(value, set | frozenset):
        return f"{name}{sorted(map(spelled, value))}"
    if isinstance(value, list | tuple | deque):
        return f"{name}{[spelled(item) for item in value]}{getattr(value, 'maxlen', '')}"
    return f"{name} {value!r}"


def tricky_text(rng):
    """Short text made of what keys are made of, so that near misses are frequent."""
    pieces = [*"a1:,-_/.%'\"\\()[]<>{} \né", "%3A", "%none", "%empty", "None", "\ud800"]
    return "".join(rng.choices(pieces, k=rng.randrange(4)))


def argument(rng, depth=2, hashable=False):
    if depth == 0 or rng.random() < 0.4:
        if rng.random() < 0.4:
            return tricky_text(rng)
        lookalikes = [None, True, False, 0, 1, -1, 1.0, 0.0, -0.0, "1", b"1", b"", Decimal(1)]
        return rng.choice([*lookalikes, Decimal("1.0"), Level.LOW, Color.RED, "red", UUID(int=1)])
    kind = rng.choice([tuple, frozenset, Pair, Point, *([] if hashable else [list, set, dict])])
    hashable = hashable or kind in (set, frozenset)
    if kind in (Pair, Point):
        return kind(argument(rng, depth - 1, hashable), argument(rng, depth - 1, hashable))
    items = [argument(rng, depth - 1, hashable) for _ in range(rng.randrange(3))]
    return {argument(rng, 0): item for item in items} if kind is dict else kind(items)


ZONES = [
    None,
    UTC,
    ZoneInfo("Europe/Berlin"),
    timezone(timedelta(hours=5, minutes=30)),
    timezone(timedelta(hours=-3), "ART"),
]

LEAVES = {
    int: lambda rng: rng.choice([0, -1, 2**63, 2**64, -(2**100), rng.randrange(10**6)]),
    float: lambda rng: rng.choice([0.0, -0.0, 1.0, 1e22, 5e-324, math.inf, math.nan, rng.random()]),
    bool: lambda rng: rng.random() < 0.5,
    str: lambda rng: tricky_text(rng) + rng.choice(["", "\U0001f600", "\ud83d\ude00"]),
    bytes: lambda rng: rng.randbytes(rng.randrange(5)),
    Decimal: lambda rng: Decimal(
        rng.choice(["0", "-0", "1.10", "1E+3", "0.1234567890" + "1" * 30])
    ),
    UUID: lambda rng: UUID(int=rng.getrandbits(128)),
    Color: lambda rng: rng.choice(list(Color)),
    Level: lambda rng: rng.choice(list(Level)),
    date: lambda rng: date.fromordinal(rng.randrange(1, 3_000_000)),
    time: lambda rng: time(rng.randrange(24), 5, 6, rng.choice([0, 7])),
    timedelta: lambda rng: timedelta(microseconds=rng.randrange(-(10**14), 10**14)),
    # The hour that comes twice in Berlin.
    datetime: lambda rng: datetime(
        2025, 10, 26, 2, 30, tzinfo=rng.choice(ZONES), fold=rng.randrange(2)
    ),
}


def typed(rng, depth=3):
    """A random type, and a function that makes random values of it."""
    if depth == 0 or rng.random() < 0.2:
        leaf = rng.choice(list(LEAVES))
        return leaf, lambda: LEAVES[leaf](rng)
    (a, make_a), (b, make_b) = typed(rng, depth - 1), typed(rng, depth - 1)
    key = rng.choice([int, str, UUID, Color, date, Decimal])

    def some(make):
        return [make() for _ in range(rng.randrange(3))]

    def keys():
        return some(lambda: LEAVES[key](rng))

    match rng.randrange(8):
        case 0:
            return list[a], lambda: some(make_a)
        case 1:
            return tuple[a, b], lambda: (make_a(), make_b())
        case 2:
            return dict[key, a], lambda: {k: make_a() for k in keys()}
        case 3:
            return frozenset[key], lambda: frozenset(keys())
        case 4:
            return a | None, lambda: rng.choice([make_a(), None])
        case 5:
            record = dataclasses.make_dataclass("Record", [("a", a), ("b", b)], frozen=True)
            return record, lambda: record(make_a(), make_b())
        case 6:
            row = NamedTuple("Row", [("a", a), ("b", b)])  # noqa: UP014
            return row, lambda: row(make_a(), make_b())
        case _:
            model = create_model("Model", a=(a, ...), b=(b | None, None))
            return model, lambda: model(a=make_a(), **rng.choice([{}, {"b": make_b()}]))
