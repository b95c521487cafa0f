"""Results as programs really have them."""

import dataclasses
import enum
import http
import ipaddress
import math
import time as clock
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque, namedtuple
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from pathlib import Path, PureWindowsPath
from types import MappingProxyType, SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import bson
import httpx
import msgspec
import numpy
import pendulum
import psycopg2.tz
import pydantic
import pytz
from dateutil import tz
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, RootModel, field_validator

from asynccache._values.codec import Serializer, check_codec
from tests.pure.samples import Color, Level

T = TypeVar("T")
NOON = datetime(2025, 6, 1, 12, tzinfo=UTC)
TWICE = datetime(2025, 10, 26, 2, 30)
"""In Berlin."""


def serializer(annotation=Any, codec=None):
    return Serializer(lambda: annotation, check_codec(codec))


def round_trip(annotation, value, codec=None):
    """Through two serializers, as in two processes."""
    return serializer(annotation, codec).unpack(serializer(annotation, codec).pack(value))


def nested(depth, width=1):
    value = 0
    for _ in range(depth):
        value = [value] * width
    return value


ZONES = [
    timezone(timedelta(hours=-3), "ART"),
    timezone(timedelta(0), "Z"),
    timezone(timedelta(seconds=5, microseconds=1)),
    ZoneInfo("Europe/Berlin"),
    pydantic.TypeAdapter(datetime).validate_python("2025-01-01T00:00+05:30").tzinfo,
    *(pytz.UTC, pytz.FixedOffset(90), pytz.timezone("Etc/GMT+3"), pytz.timezone("Europe/Berlin")),
    *(pytz.timezone("Europe/Berlin").localize(TWICE, dst).tzinfo for dst in (False, True)),
    *(tz.UTC, tz.tzlocal(), tz.tzoffset("BRT", -10800), tz.gettz("Europe/Berlin"), tz.gettz()),
    *(pendulum.timezone("Europe/Berlin"), pendulum.FixedTimezone(3600)),
    *(psycopg2.tz.FixedOffsetTimezone(60), bson.tz_util.utc),
]

STANDARD = [
    *(2**64, -(2**200), 10**5000, math.nan, -math.inf, -0.0, "\ud83d", "\ud83d\ude00", 1 - 2j),
    *(b"", b"\xff\x00", bytearray(b"a"), Decimal("1.50"), Decimal("-0"), Decimal("NaN")),
    *(Fraction(-1, 3), UUID(int=2**128 - 1), range(1, 10**30, 7), Path("a/\udcff")),
    *(PureWindowsPath("c:/a"), ipaddress.ip_address("::1"), ipaddress.ip_interface("10.0.0.1/8")),
    *(date.min, date.max, datetime.min, NOON, TWICE.replace(fold=1), timedelta.min),
    *(time(1, 2, 3, 4), time(1, tzinfo=ZoneInfo("Asia/Tokyo"), fold=1), clock.gmtime(0)),
    date(2025, 1, 1).isocalendar(),
    *(TWICE.replace(tzinfo=zone, fold=fold) for zone in ZONES for fold in (0, 1)),
    *((), (1, "a", (2.0,)), {1, "1", (1,)}, frozenset({frozenset({NOON})}), deque([1], 3)),
    {1: "a", None: 2, (1, 2): 3, NOON: 4, 1.5: 6, "\ud800": 7, b"": 8},
    *(OrderedDict(b=1, a=2), Counter("aab"), Counter({"a": 0.5}), defaultdict(list, a=[1])),
    *(ChainMap({"a": 1}, {"a": 2}), MappingProxyType({1: 2}), SimpleNamespace(at=NOON)),
    *(numpy.mean([1, 2]), numpy.float32(0.1), numpy.int64(-1), numpy.uint8(1), numpy.True_),
    *(numpy.str_(""), numpy.bytes_(b"a"), numpy.datetime64("2025-01-01"), numpy.eye(2).T),
    *(bson.ObjectId(b"123456789012"), bson.Decimal128("1.0"), msgspec.UNSET),
    httpx.URL("https://example.org/a b"),
]


class Aliased(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, validate_assignment=True)
    user_id: int = Field(alias="userId")
    total: float = 0
    price: Decimal = 0
    note: str = Field("", exclude=True)
    _scratch: Any = PrivateAttr(None)

    def scratched(self):
        self._scratch = NOON
        return self


class Post(BaseModel, use_enum_values=True):
    tags: list[str]
    views: int = 1
    color: Color = Color.RED

    @field_validator("tags", mode="before")
    @classmethod
    def split(cls, text):
        return text.split(",")

    @field_validator("views")
    @classmethod
    def double(cls, views):
        return 2 * views


class Page(BaseModel, Generic[T]):
    items: list[T]


class Tag(BaseModel, frozen=True):
    name: str
    link: pydantic.HttpUrl | None = None


class Empty(BaseModel):
    pass


@dataclasses.dataclass
class Cat:
    name: str


@dataclasses.dataclass
class Dog:
    name: str


@dataclasses.dataclass
class Kitten(Cat):
    level: Level


@dataclasses.dataclass
class Tree:
    at: datetime
    children: "list[Tree]"


@dataclasses.dataclass
class Box(Generic[T]):
    content: T
    hidden: "OnlyForCheckers" = None  # noqa: F821


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    mean: float
    doubled: int = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "doubled", 2 * self.mean)


@attrs.frozen(cache_hash=True)
class Attrs:
    name: str = attrs.field(converter=lambda name: name + "!")
    _at: datetime = NOON

    @cached_property
    def lazy(self):
        return iter(self.name)


@attrs.define(slots=False, frozen=True, cache_hash=True)
class Unslotted:
    name: str


class Struct(msgspec.Struct, frozen=True, tag=True, rename="camel"):
    tag_names: Any
    at: datetime = NOON

    def __post_init__(self):
        msgspec.structs.force_setattr(self, "tag_names", tuple(self.tag_names.split(",")))


class Pair(NamedTuple):
    left: float
    right: object = None


Untyped = namedtuple("Untyped", "a b")


class Rights(enum.IntFlag):
    READ = 1
    WRITE = 2


class Region(enum.StrEnum):
    EU = "eu"


class Html(str):
    def __new__(cls, text, *, trusted):
        self = super().__new__(cls, text)
        self.trusted = trusted
        return self

    def __repr__(self):
        return f"Html({str(self)!r}, {self.trusted})"


class Id(bson.ObjectId):
    pass


class Headers(dict):
    def __setitem__(self, key, value):
        super().__setitem__(f"x-{key}", value)


RECORDS = [
    (Aliased, Aliased(userId=1)),
    (Aliased, Aliased(userId=1, total=2.0, note="excluded", more=[NOON]).scratched()),
    (list[Aliased], [Aliased(userId=1), Aliased.model_construct(total="x"), None]),
    (Post, Post(tags="a,b", views=2)),
    (Page[Tag], Page(items=[Tag(name="a")])),
    (Page[Decimal], Page[Decimal](items=[Decimal("1.10")])),
    (frozenset[Tag], frozenset({Tag(name="a"), Tag(name="b", link="https://example.org")})),
    (RootModel[list[datetime]], RootModel[list[datetime]]([NOON])),
    (list[BaseModel], [Empty(), Tag(name="a")]),
    (T, Cat("Tom")),
    (Cat | Dog, Dog("second of the union")),
    (list[Cat], [Kitten("Tom", Level.LOW), Cat(["not what it says"])]),
    (Tree, Tree(NOON, [Tree(NOON.astimezone(ZoneInfo("Asia/Tokyo")), [])])),
    (Box[Cat], Box[Cat](Cat("Tom"))),
    (Slotted, Slotted(sum([]))),
    (set[Attrs], {Attrs("a"), Attrs("b")}),
    (set[Unslotted], {Unslotted("a")}),
    (list[Struct], [Struct("a,b")]),
    (Pair, Pair(0, Untyped(Decimal(1), ()))),
    (list[Rights], [Rights.READ, Rights.READ | Rights.WRITE, Rights(0), Rights(8)]),
    (dict[str, int], {Region.EU: http.HTTPStatus.OK}),
    (str, Html("<b>", trusted=True)),
    (dict, Headers(a=1)),
    (int, bson.Int64(1)),
    (Id, Id(b"123456789012")),
    (datetime, pendulum.datetime(2025, 10, 26, 2, 30, tz="Europe/Berlin")),
    (timedelta, pendulum.duration(months=1, seconds=2)),
]
