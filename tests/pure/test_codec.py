"""A value comes back exactly, or is refused with the reason."""

import dataclasses
import itertools
import json
import math
import random
import sys
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any, Generic, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, RootModel, SecretStr, computed_field
from pydantic import field_validator as validator
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from typing_extensions import TypedDict

from asynccache import Unserializable
from asynccache._values.check import MAX_DEPTH
from asynccache._values.codec import Serializer, check_codec
from tests.pure.samples import Color, Level, spelled, typed

T = TypeVar("T")
NOON = datetime(2025, 6, 1, 12, tzinfo=UTC)


def round_trip(annotation, value, codec=None):
    """Through two serializers, as in two processes."""
    writer, reader = (Serializer(lambda: annotation, check_codec(codec)) for _ in range(2))
    return reader.unpack(writer.pack(value))


@pytest.mark.parametrize("seed", range(4))
def test_random_values_of_random_types_come_back_exactly(seed):
    rng = random.Random(seed)
    for _ in range(60):
        annotation, make = typed(rng)
        serializer = Serializer(lambda annotation=annotation: annotation)
        for value in (make() for _ in range(8)):
            assert spelled(serializer.unpack(serializer.pack(value))) == spelled(value)


@pytest.mark.parametrize("seed", range(2))
def test_random_values_under_the_wrong_type_are_exact_or_refused(seed):
    rng, outcomes = random.Random(seed), Counter()
    for _ in range(200):
        annotation, value = rng.choice([Any, typed(rng, 1)[0]]), typed(rng, 1)[1]()
        try:
            assert spelled(round_trip(annotation, value)) == spelled(value)
            outcomes["exact"] += 1
        except Unserializable:
            outcomes["refused"] += 1
    assert min(outcomes["exact"], outcomes["refused"]) > 20


class Aliased(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)
    user_id: int = Field(alias="userId")
    seen: datetime | None = None
    note: str = Field("", exclude=True)
    _scratch: int = PrivateAttr(0)

    @computed_field
    def label(self) -> str:
        return f"user {self.user_id}"

    def scratched(self):
        self._scratch = 1
        return self


class Blob(BaseModel):
    model_config = ConfigDict(strict=True)
    data: bytes
    score: float
    at: datetime
    parts: tuple[Decimal, ...] = ()


class Tag(BaseModel, frozen=True):
    name: str
    weight: int = 1


class Page(BaseModel, Generic[T]):
    items: list[T]


@dataclasses.dataclass
class Tree:
    at: datetime
    children: "list[Tree]"


@dataclasses.dataclass
class Cat:
    name: str


@dataclasses.dataclass
class Dog:
    name: str


@dataclasses.dataclass
class Kitten(Cat):
    age: int


class Price(TypedDict):
    amount: Decimal


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Any, {"a": [1, 1.0, True, None, "1", -0.0, 2**64 - 1]}),
        (int, 2**200),
        (dict[str, Any], {"a": math.nan, "b": b"\xff"}),
        (list[float], [math.nan, -math.inf]),
        (Cat, {"name": "plain JSON needs no type"}),
        (Aliased, Aliased(userId=1, seen=NOON, more=[1])),
        (Aliased, Aliased(userId=1, note="")),
        (Blob, Blob(data=b"\xff\x00", score=math.nan, at=NOON, parts=(Decimal("1.0"),))),
        (list[Blob], [Blob(data=b"text", score=math.inf, at=NOON)]),
        (Page[Decimal], Page[Decimal](items=[Decimal("1.10")])),
        (RootModel[list[datetime]], RootModel[list[datetime]]([NOON])),
        (Tree, Tree(NOON, [Tree(NOON.astimezone(ZoneInfo("Asia/Tokyo")), [])])),
        (Cat | Dog, Cat("first of the union")),
        (Price, {"amount": Decimal("9.90")}),
        (dict[datetime, datetime], {NOON: NOON, NOON.replace(hour=1, tzinfo=None): NOON}),
        (set[datetime], {NOON, NOON + timedelta(1)}),
        (frozenset[Tag], frozenset({Tag(name="a"), Tag(name="b")})),
        (OrderedDict[str, int], OrderedDict(b=1, a=2)),
        (defaultdict[str, list[int]], defaultdict(list, a=[1])),
        (Counter[str], Counter("aab")),
        (deque[datetime], deque([NOON])),
        (tuple[Path, IPv4Address], (Path("a/b"), IPv4Address("10.0.0.1"))),
    ],
    ids=lambda value: type(value).__name__,
)
def test_awkward_values_come_back_exactly(annotation, value):
    copy = round_trip(annotation, value)
    assert spelled(copy) == spelled(value)
    assert getattr(copy, "model_extra", None) == getattr(value, "model_extra", None)


class Doubling(BaseModel):
    n: int

    @validator("n")
    @classmethod
    def double(cls, n):
        return n * 2


class Login(BaseModel):
    password: SecretStr


class Base(DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)


class Homemade(tzinfo):
    def utcoffset(self, when):
        return timedelta(hours=1)


class Opaque:
    def __init__(self, content="hunter2"):
        self.content = content


@dataclasses.dataclass
class Unfinished:
    part: "Undefined"  # noqa: F821


def nested(depth, width=1):
    value = 0
    for _ in range(depth):
        value = [value] * width
    return value


def cyclic():
    tree = Tree(NOON, [])
    tree.children += [tree, tree]
    return tree


LOSSY = [(1, 2), {1}, {1: 2}, NOON, UUID(int=1), Color.RED, Level.LOW, Cat("a"), OrderedDict(a=1)]


@pytest.mark.parametrize("value", LOSSY, ids=repr)
def test_what_json_would_flatten_needs_a_type(value):
    with pytest.raises(Unserializable, match="Annotate the return type"):
        round_trip(Any, {"a": [value]})
    with pytest.raises(Unserializable, match="Make the annotation say exactly"):
        round_trip(dict[str, Any], {"a": [value]})


@pytest.mark.parametrize(
    ("annotation", "make", "message"),
    [
        (Login, lambda: Login(password="hunter2"), "SecretStr. Secrets are not written"),
        (Any, lambda: {"a": SecretStr("hunter2")}, "Secrets are not written"),
        (Any, lambda: [math.nan], "Annotate the return type"),
        (dict[str, Any], lambda: {"a": b"", "b": {"$bytes": ""}}, "would come back as"),
        (User, lambda: User(id=1), "An ORM row"),
        (Any, lambda: {"users": [User(id=1)]}, "An ORM row"),
        (Doubling, lambda: Doubling(n=1), r"at result\.n"),
        (Aliased, lambda: Aliased(userId=1, note="hunter2"), r"at result\.note"),
        (Aliased, lambda: Aliased(userId=1).scratched(), r"at result\._scratch"),
        (list[Cat], lambda: [Kitten("hunter2", 1)], "a Kitten would come back as a Cat"),
        (Cat | Dog, lambda: Dog("hunter2"), "a Dog would come back as a Cat"),
        (list[int], lambda: (1, 2), "a tuple would come back as a list"),
        (list[int], lambda: [Level.LOW], "a Level would come back as a int"),
        (Cat, lambda: Cat(["hunter2"]), "ValidationError"),
        (datetime, lambda: NOON.replace(tzinfo=Homemade()), "use zoneinfo"),
        (set[datetime], lambda: {NOON, NOON.replace(tzinfo=None)}, "items of a set differ"),
        (deque[int], lambda: deque([1], maxlen=3), "maxlen"),
        (defaultdict[str, int], lambda: defaultdict(lambda: 5), "default_factory"),
        (str, lambda: "\ud800", "encoding or decoding it raised"),
        (Opaque, Opaque, "pydantic cannot follow the type .*Opaque"),
        (Unfinished, lambda: Unfinished(1), "cannot follow the type .*'Undefined' is not defined"),
        (Iterable[int], itertools.count, "An iterator can be read only once"),
        (Tree, cyclic, "contains itself"),
        (Any, lambda: nested(MAX_DEPTH + 1), "nested more than 128"),
        (Any, lambda: nested(20_000), "nested more than 128"),
        (Any, lambda: nested(100, width=2), "more than 512 MiB"),
        (list[Cat], lambda: [Cat("x" * 2**20)] * 10_000, "more than 512 MiB"),
    ],
)
def test_a_refusal_names_the_cause_but_not_the_value(annotation, make, message):
    with pytest.raises(Unserializable, match=message) as caught:
        round_trip(annotation, make())
    assert "hunter2" not in str(caught.value)


def test_a_value_at_the_depth_limit_comes_back():
    assert round_trip(Any, nested(MAX_DEPTH)) == nested(MAX_DEPTH)


def test_the_standard_typed_dict_works_or_names_its_replacement():
    class Standard(typing.TypedDict):
        amount: Decimal

    if sys.version_info >= (3, 12):
        assert round_trip(Standard, {"amount": Decimal(1)}) == {"amount": Decimal(1)}
    else:
        with pytest.raises(Unserializable, match=r"typing_extensions\.TypedDict"):
            round_trip(Standard, {"amount": Decimal(1)})


def test_pickle_takes_objects_cycles_and_shared_parts():
    assert round_trip(Any, Opaque([NOON]), "pickle").content == [NOON]
    tree = round_trip(Any, cyclic(), "pickle")
    assert tree.children[0] is tree
    wide = round_trip(Any, nested(100, width=2), "pickle")
    assert wide[0] is wide[1]
    for value in (lambda: 1, nested(20_000)):
        with pytest.raises(Unserializable, match="that the codec restores"):
            round_trip(Any, value, "pickle")


class SortedJson:
    def encode(self, value):
        return json.dumps(value, sort_keys=True).encode()

    def decode(self, data):
        return json.loads(data, object_pairs_hook=OrderedDict)


def test_a_custom_codec_is_held_to_the_same_standard():
    assert round_trip(Any, OrderedDict(a=1, b=2), SortedJson()) == OrderedDict(a=1, b=2)
    for value in ((1,), {"a": 1}, OrderedDict(b=1, a=2)):
        with pytest.raises(Unserializable, match="that the codec restores"):
            round_trip(Any, value, SortedJson())
    codec = SortedJson()
    codec.encode = json.dumps
    with pytest.raises(Unserializable, match="returned str; return bytes"):
        round_trip(Any, 1, codec)
