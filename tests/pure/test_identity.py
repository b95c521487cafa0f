"""An argument's identity: different for different values, the same for the same one."""

import dataclasses
import enum
import functools
import ipaddress
import random
from collections import OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from typing import Generic, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import httpx
import msgspec
import pytest
from bson import ObjectId
from dateutil import tz
from pydantic import (
    AnyUrl,
    BaseModel,
    ConfigDict,
    HttpUrl,
    PostgresDsn,
    PrivateAttr,
    RootModel,
    SecretStr,
)

from asynccache import KeyTemplate, TagTemplate, UnstableKey
from asynccache._keys.identity import MAX_DEPTH, MAX_ITEMS, MAX_TEXT, identify, identify_argument
from tests.pure.samples import Color, Level, Pair, Point, argument, spelled

T = TypeVar("T")


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Code(enum.Enum):
    OK = 200

    @classmethod
    def _missing_(cls, value):
        member = object.__new__(cls)
        member._name_, member._value_ = "UNKNOWN", value
        return member


class Cents(int):
    def __new__(cls, amount, currency):
        self = super().__new__(cls, amount)
        self.currency = currency
        return self


class Masked(str):
    def __repr__(self):
        return "***"

    __str__ = __repr__


@dataclasses.dataclass
class Scaled:
    size: int
    scale: dataclasses.InitVar[int] = 1

    def __post_init__(self, scale):
        self.scale = scale


@dataclasses.dataclass(slots=True)
class Slotted:
    size: int
    later: int = dataclasses.field(init=False)


@dataclasses.dataclass
class Box(Generic[T]):
    item: T

    @functools.cached_property
    def handle(self):
        return object()


class Query(BaseModel):
    model_config = ConfigDict(extra="allow")
    limit: int = 10
    _tenant: str = PrivateAttr("a")

    @functools.cached_property
    def doubled(self):
        return self.limit * 2

    def of(self, tenant):
        self._tenant = tenant
        return self


class Names(RootModel[list[str]]):
    def __iter__(self):
        return iter(self.root)


@attrs.frozen(cache_hash=True)
class Window:
    size: object


class Span(msgspec.Struct):
    size: object = msgspec.UNSET


BERLIN, PARIS = ZoneInfo("Europe/Berlin"), ZoneInfo("Europe/Paris")
NIGHT = datetime(2025, 10, 26, 2, 30)

DIFFERENT = [
    *(1, "1", True, 1.0, b"1", bytearray(b"1"), Decimal(1), Decimal("1.0"), Fraction(1), Level.LOW),
    *(None, "None", "", b"", 0, False, 0.0, -0.0, float("nan"), float("inf"), "nan"),
    *([], (), {}, set(), frozenset(), deque(), [[]], [()], [""], [None], range(0), range(1)),
    *([1, 2], [2, 1], (1, 2), ["1,2"], ["1", "2"], ["1','2"], [[1], 2], [1, [2]], Point(1, 2)),
    *({1: 2}, {"1": 2}, {2: 1}, {1, 2}, Pair(1, 2), Pair(2, 1), defaultdict(int, {1: 2})),
    *(OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), "é", "e\u0301", "\ud800", "\\ud800"),
    *(Color.RED, "red", Color, int, Access.READ, Access(0), Access(3), Access(8), Access(9)),
    *(Code.OK, Code(404), Code(500), Cents(5, "EUR"), Cents(5, "USD"), Masked("a"), Masked("b")),
    *(NIGHT, NIGHT.date(), NIGHT.time(), time(2, 30, tzinfo=UTC), timedelta(1), date.min),
    *(NIGHT.replace(tzinfo=zone) for zone in (UTC, BERLIN, PARIS)),
    NIGHT.replace(tzinfo=BERLIN, fold=1),
    *(UUID(int=1), str(UUID(int=1)), PurePosixPath("a"), "a", ipaddress.ip_address("10.0.0.1")),
    *(ipaddress.ip_interface("10.0.0.1/8"), ipaddress.ip_network("10.0.0.0/8")),
    *(Scaled(1, 2), Scaled(1, 3), Slotted(1), Slotted(2), Names(["ab"]), Names(["ac", "ab"])),
    *(Query(), Query(limit=10), Query(limit=11), Query(extra=1), Query(extra=2), Query().of("b")),
    *(Window(1), Window(2), Window("1"), Span(), Span(1), Span(None), ObjectId(), ObjectId()),
    *(BERLIN, PARIS, "Europe/Berlin", UTC, ZoneInfo("UTC"), tz.gettz("Asia/Tokyo"), tz.tzutc()),
    *(timezone(timedelta(hours=1)), timezone(timedelta(hours=1), "CET"), ..., 1j),
    *(HttpUrl("https://a.org/"), HttpUrl("https://a.org/?b"), AnyUrl("https://a.org/")),
    *(httpx.URL("https://u:one@a.org/"), httpx.URL("https://u:two@a.org/"), "https://a.org/"),
    *(PostgresDsn("postgres://a/b"), PostgresDsn("postgres://a/c")),
]


def test_lookalikes_have_different_identities():
    owners = {}
    for value in DIFFERENT:
        assert owners.setdefault(identify(value), value) is value


@pytest.mark.parametrize("seed", range(3))
def test_identities_are_equal_just_when_values_and_types_are(seed):
    rng = random.Random(seed)
    pairs = {(spelled(value), identify(value)) for value in (argument(rng) for _ in range(8000))}
    assert len(pairs) > 2000
    assert len({text for text, _ in pairs}) == len({key for _, key in pairs}) == len(pairs)


def test_the_order_of_a_dict_or_set_does_not_matter():
    assert identify({"a": 1, 2: {"x": 1, "y": 2}}) == identify({2: {"y": 2, "x": 1}, "a": 1})
    assert list({0, 8}) != list({8, 0})
    assert identify({0, 8}) == identify({8, 0})


def test_using_a_value_does_not_change_its_identity():
    box, query, network = Box[int](1), Query(), ipaddress.ip_network("10.0.0.0/8")
    before = identify([Box(1), query, network])
    assert box.handle and query.doubled and network.broadcast_address
    assert identify([box, query, network]) == before


@dataclasses.dataclass
class Batch(list):
    name: str


@pytest.mark.parametrize(
    "value",
    [
        object(),
        lambda: 1,
        iter([1]),
        SecretStr("hunter2"),
        Batch("a"),
        Window(object()),
        Span(object()),
        [{"a": object()}],
        Pair(1, object()),
        Query(extra=object()),
        Cents(1, object()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_without_identity_is_refused_by_name(value):
    with pytest.raises(UnstableKey, match=r"'thing' (is|holds) a .*ignore=\['thing'\]") as caught:
        identify_argument("thing", value)
    assert "0x" not in str(caught.value) and "hunter2" not in str(caught.value)


def nested(depth, width=1, leaf=0):
    for _ in range(depth):
        leaf = [leaf] * width
    return leaf


def cyclic():
    box = Box(None)
    box.item = {"again": [box, box]}
    return box


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (cyclic, "contains itself"),
        (lambda: nested(MAX_DEPTH + 1), "nested more than 64"),
        (lambda: nested(20_000), "nested more than 64"),
        (lambda: nested(60, width=2), "more than 100,000 items"),
        (lambda: [0] * (MAX_ITEMS + 1), "more than 100,000 items"),
        (lambda: "x" * (MAX_TEXT + 1), "more than 16,777,216 characters"),
        (lambda: [b"x" * 2**20] * 50_000, "more than 16,777,216 characters"),
    ],
)
def test_a_value_past_a_limit_is_refused(make, problem):
    with pytest.raises(UnstableKey, match=f"'thing' .*{problem}.*Pass an id"):
        identify_argument("thing", make())


def test_a_value_at_a_limit_is_keyed_to_its_end():
    assert identify(nested(MAX_DEPTH, leaf=0)) != identify(nested(MAX_DEPTH, leaf=1))
    assert identify([0] * MAX_ITEMS) != identify([0] * (MAX_ITEMS - 1) + [1])
    assert identify(range(10**18)) != identify(range(10**18 + 1))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (ObjectId("0123456789abcdef01234567"), "0123456789abcdef01234567"),
        (HttpUrl("https://a.org/b"), "https://a.org/b"),
        (BERLIN, "Europe/Berlin"),
        (tz.gettz("Europe/Berlin"), "Europe/Berlin"),
        (timezone(timedelta(hours=2)), "UTC+02:00"),
    ],
)
def test_in_a_template_another_library_s_value_is_its_text(value, text):
    for template in (KeyTemplate("k:{x}"), TagTemplate("k:{x}")):
        assert template.render({"x": value}) == template.render({"x": text})
