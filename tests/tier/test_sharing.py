"""A local hit is the very same object only where nobody can change any part of it."""

import dataclasses
import enum
import functools
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import attrs
import msgspec
import pydantic
import pytest

from asynccache import Cache, LocalTier


@dataclasses.dataclass(frozen=True)
class Frozen:
    part: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    part: Any


@attrs.frozen
class Attrs:
    part: Any


class Struct(msgspec.Struct, frozen=True):
    part: Any


class Model(pydantic.BaseModel, frozen=True):
    part: Any


class Pair(NamedTuple):
    part: Any


class Color(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Open:
    part: Any


@attrs.define
class OpenAttrs:
    part: Any


class OpenStruct(msgspec.Struct):
    part: Any


class OpenModel(pydantic.BaseModel):
    part: Any


class TakesAttributes(Frozen):
    pass


class PairWithAttributes(Pair):
    pass


class WithPrivate(Model):
    _notes: int = 0


class WithExtras(Model, extra="allow"):
    pass


@dataclasses.dataclass(frozen=True)
class Derives:
    part: Any

    @functools.cached_property
    def parts(self):
        return [self.part]


@attrs.frozen
class AttrsDerives:
    part: Any

    @functools.cached_property
    def parts(self):
        return [self.part]


FROZEN = [Frozen, Slotted, Attrs, Struct, Model, Pair]
OPEN = [Open, OpenAttrs, OpenStruct, OpenModel, TakesAttributes, PairWithAttributes]
OPEN += [WithPrivate, WithExtras, Derives, AttrsDerives]
ATOMS = "x" * 9, b"y" * 9, 2.5, None, Decimal(1), UUID(int=1), datetime.now(UTC), Color.RED


async def is_shared(value, codec=None, **bounds):
    cache = Cache("memory://", local=LocalTier(**bounds))

    @cache.cached(60, codec=codec)
    async def load():
        return value

    async with cache:
        _, first, second = [await load() for _ in range(3)]
        assert first == second == value and type(second) is type(value)
        assert next(iter(cache.stats().values())).local_hits == 2
        return first is second


@pytest.mark.parametrize("codec", [None, "pickle"])
@pytest.mark.parametrize("kind", FROZEN)
async def test_a_frozen_record_is_shared_only_if_all_in_it_is(kind, codec):
    assert await is_shared(kind(part=(ATOMS, frozenset(ATOMS), Frozen(1))), codec)
    for part in ([1], {}, {1}, bytearray(b"x"), (1, (2, [3])), Open(1), Frozen([1])):
        assert not await is_shared(kind(part=part), codec)


@pytest.mark.parametrize("kind", OPEN)
async def test_a_record_that_can_change_or_gain_anything_is_not(kind):
    assert not await is_shared(kind(part=1))


async def test_the_decoded_form_counts_towards_max_bytes():
    rows = tuple(map(Frozen, range(1000)))
    assert await is_shared(rows)
    assert not await is_shared(rows, max_bytes=50_000)
