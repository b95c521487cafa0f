"""A value comes back exactly, whatever its annotation says."""

import dataclasses
import random
import re
import sys
import threading
import typing
from collections import defaultdict, namedtuple
from collections.abc import Sequence
from datetime import date, datetime
from decimal import Decimal
from functools import cached_property, partial
from typing import Annotated, Any, TypeVar
from zoneinfo import ZoneInfo

import freezegun
import pytest
import sqlalchemy
from pydantic import BaseModel, PlainSerializer, PlainValidator, field_serializer, field_validator

from asynccache._values.check import MAX_DEPTH
from asynccache._values.codec import ABSENT, PLAIN
from tests.pure.samples import spelled, typed
from tests.pure.values import (
    NOON,
    RECORDS,
    STANDARD,
    Attrs,
    Cat,
    Dog,
    nested,
    round_trip,
    serializer,
)


@pytest.fixture(autouse=True)
def long_numbers():
    limit = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)
    yield
    sys.set_int_max_str_digits(limit)


def name_of(value):
    return type(value).__name__


@pytest.mark.parametrize("seed", range(4))
def test_random_values_under_their_type_none_and_the_wrong_one(seed):
    rng = random.Random(seed)
    for _ in range(60):
        annotation, make = typed(rng)
        for under in (annotation, Any, typed(rng, 1)[0]):
            own = serializer(under)
            for value in (make(), make(), [make() for _ in range(4)]):
                assert spelled(own.unpack(own.pack(value))) == spelled(value)


@pytest.mark.parametrize("value", STANDARD, ids=name_of)
def test_a_standard_value_at_any_depth_under_any_annotation(value):
    for annotation in (Any, str):
        for whole in (value, [value, value], {"a": [(None, value)], "b": 1}):
            assert spelled(round_trip(annotation, whole)) == spelled(whole)


def test_all_standard_values_in_one_list():
    assert spelled(round_trip(Any, STANDARD)) == spelled(STANDARD)


@pytest.mark.parametrize(("annotation", "value"), RECORDS, ids=name_of)
def test_a_record_in_a_process_that_has_not_stored_one(annotation, value):
    for under in (annotation, Any):
        copy = round_trip(under, value)
        assert (spelled(copy), copy) == (spelled(value), value)


def test_a_dict_keeps_its_order_and_large_plain_json_stays_plain():
    assert list(round_trip(Any, {2: 0, 1: 0, "b": 0, "a": 0})) == [2, 1, "b", "a"]
    rows = [{"id": id, "tags": ["a", None, 1.5]} for id in range(1000)]
    assert serializer().pack(rows).encoding == PLAIN
    assert round_trip(Any, rows) == rows


def test_a_value_at_the_depth_limit_comes_back():
    for value in (nested(MAX_DEPTH), [nested(MAX_DEPTH - 1), NOON]):
        assert round_trip(Any, value) == value


def test_a_driver_s_view_of_bytes_stays_one():
    view = memoryview(b"ab").cast("c")
    assert (round_trip(Any, view).format, round_trip(Any, view)) == ("c", view)


@dataclasses.dataclass
class Tally:
    seen: list = dataclasses.field(default_factory=list)


@pytest.mark.parametrize(
    "factory",
    [
        *(None, set, Decimal, Tally, partial(defaultdict, list)),
        *(lambda: [0, 0], lambda: float("inf"), lambda: defaultdict(lambda: {"n": 0})),
    ],
)
def test_a_defaultdict_goes_on_making_its_defaults(factory):
    kind = dict[str, Tally]
    copy = round_trip(kind, round_trip(kind, defaultdict(factory, a=1)))
    assert (type(copy), copy) == (defaultdict, {"a": 1})
    if factory is None:
        assert copy.default_factory is None
    else:
        assert spelled(copy["new"]) == spelled(factory())
        assert copy["new"] is not copy["newer"] or isinstance(copy["new"], float)


def test_what_a_driver_or_a_frozen_clock_slips_in_comes_back_as_its_base():
    column = sqlalchemy.Table("t", sqlalchemy.MetaData(), sqlalchemy.Column("id")).c.id.name
    with freezegun.freeze_time("2025-06-01"):
        import datetime as frozen

        now = frozen.datetime.now(ZoneInfo("Asia/Tokyo"))
        packed = serializer().pack({column: [now, frozen.date.today()]})
        assert serializer().unpack(packed) == {"id": [now, now.date()]}
    expected = {"id": [datetime(2025, 6, 1, 9, tzinfo=ZoneInfo("Asia/Tokyo")), date(2025, 6, 1)]}
    assert spelled(serializer().unpack(packed)) == spelled(expected)


@dataclasses.dataclass
class Report:
    total: int

    @cached_property
    def lock(self):
        return threading.Lock()


def test_what_a_record_has_computed_is_left_out():
    report, frozen = Report(1), Attrs("a")
    assert report.lock and frozen.lazy and hash(frozen)
    copy, frozen_copy = round_trip(Any, [report, frozen])
    assert vars(copy) == {"total": 1}
    assert frozen_copy._attrs_cached_hash is None  # Another process hashes strings differently.
    assert list(frozen_copy.lazy) == ["a", "!"]


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="pydantic.v1 does not support it")
def test_a_model_of_pydantic_1():
    from pydantic import v1

    class Old(v1.BaseModel):
        price: Decimal
        note: str = ""

    copy = round_trip(Old, Old(price="1.0"))
    assert (repr(copy), copy.__fields_set__) == (repr(Old(price="1.0")), {"price"})


def test_a_class_that_is_made_anew_for_each_result():
    own = serializer()
    for fields in ("a b", "c", "a b"):
        row = namedtuple("Record", fields)(*fields.split())
        copy = own.unpack(own.pack(row))
        assert (type(copy), copy) == (type(row), row)


def test_a_class_that_the_annotation_does_not_admit_is_read_once_it_has_been_stored():
    writer, reader = serializer(Cat), serializer(Cat)
    packed = writer.pack(Dog("Rex"))
    assert reader.read(*packed, False) is ABSENT
    reader.pack(Dog("Fido"))
    assert reader.read(*packed, False) == writer.unpack(packed) == Dog("Rex")


@pytest.mark.parametrize("annotation", [Any, object, Cat])
def test_a_class_whose_fields_have_changed_is_a_miss(monkeypatch, annotation):
    def deploy(*fields):
        kind = dataclasses.make_dataclass("Stray", fields, bases=(Cat,))
        kind.__module__ = __name__
        monkeypatch.setitem(globals(), "Stray", kind)
        return kind

    packed = serializer(annotation).pack(deploy(("age", int))("Tom", 1))
    assert type(serializer(annotation).read(*packed, False)) is deploy.__globals__["Stray"]
    for fields in ([], [("age", str)], [("age", int), ("weight", int, 0)]):
        deploy(*fields)
        assert serializer(annotation).read(*packed, False) is ABSENT


class Money:
    def __init__(self, cents):
        self.cents = cents


class Bill(BaseModel):
    total: Annotated[Money, PlainValidator(Money), PlainSerializer(lambda money: money.cents)]
    pattern: re.Pattern
    at: datetime
    scan: bytes = b""
    tip: float = 0


@pytest.mark.parametrize("scan", [b"text", b"\xff"])
def test_a_class_that_only_pydantic_knows_goes_through_it_alone(scan):
    at = NOON.astimezone(ZoneInfo("Asia/Tokyo"))
    (copy,) = round_trip(list[Bill], [Bill(total=5, pattern="a+", at=at, scan=scan)])
    assert (copy.total.cents, copy.pattern, copy.scan) == (5, re.compile("a+"), scan)
    assert (repr(copy.at), repr(copy.tip)) == (repr(at), "0")


class Receipt(BaseModel, arbitrary_types_allowed=True):
    total: Money
    at: datetime
    scan: bytes

    @field_serializer("total")
    def write(self, total):
        return total.cents

    @field_validator("total", mode="plain")
    @classmethod
    def read(cls, cents):
        return Money(cents)


@pytest.mark.parametrize("scan", [b"text", b"\xff"])
def test_one_that_only_its_model_can_write_takes_the_whole_result_along(scan):
    copy = round_trip(Receipt, Receipt(total=5, at=NOON, scan=scan))
    assert (copy.total.cents, repr(copy.at), copy.scan) == (5, repr(NOON), scan)


@dataclasses.dataclass(frozen=True)
class Right:
    name: str

    def __post_init__(self):
        object.__setattr__(self, "_hash", hash(self.name) | 2**50)

    def __hash__(self):
        return self._hash


def test_a_hash_that_a_record_keeps_is_not_stored():
    packed = serializer(frozenset[Right]).pack(frozenset({right := Right("admin")}))
    assert str(right._hash).encode() not in packed.payload
    assert serializer(frozenset[Right]).unpack(packed) == {right}


def test_a_driver_s_own_tuple_is_not_taken_for_a_stand_in():
    url = sqlalchemy.make_url("postgresql://ann@db/shop")
    assert repr(round_trip(Any, url)) == repr(url)


class Price(typing.TypedDict):
    amount: Decimal


@pytest.mark.parametrize("codec", [None, "pickle"])
@pytest.mark.parametrize(
    "annotation",
    [
        *(Sequence[sqlalchemy.Row], sqlalchemy.Row | None, list[BaseModel], Price, typing.Self),
        *(TypeVar("Model", bound=BaseModel) | None, "Undefined", list["Undefined"], 7, [int]),  # noqa: F821
        *(typing.Callable[[int], str], Annotated[int, []], typing.Literal[1], typing.NoReturn),
        *(typing.Protocol, typing.ParamSpec("P"), tuple[()], type[Cat], None, sqlalchemy),
    ],
    ids=repr,
)
def test_no_annotation_gets_in_the_way(annotation, codec):
    for value in (None, {"amount": Decimal(1)}, Cat("Tom")):
        own = serializer(annotation, codec)
        assert own.unpack(own.pack(value)) == value
