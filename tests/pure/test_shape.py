"""A type's fingerprint changes with its shape, and with nothing else."""

import dataclasses
import enum
import typing
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, NewType, Optional, TypeVar

import pytest
from pydantic import create_model
from typing_extensions import TypeAliasType, TypedDict

from asynccache._values.shape import fingerprint

RECORDS = {
    "dataclass": lambda fields: dataclasses.make_dataclass("It", fields.items()),
    "model": lambda fields: create_model("It", **{n: (t, ...) for n, t in fields.items()}),
    "TypedDict": lambda fields: TypedDict("It", fields),
    "NamedTuple": lambda fields: NamedTuple("It", fields.items()),
}
PLACES = {
    "bare": lambda it: it,
    "container": lambda it: dict[str, list[it | None]],
    "field": lambda it: dataclasses.make_dataclass("Outer", [("it", it)]),
    "model field": lambda it: create_model("Outer", it=(it, ...)),
    "NewType": lambda it: NewType("New", it),
    "alias": lambda it: TypeAliasType("Alias", list[it]),
    "bound": lambda it: TypeVar("T", bound=it),
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("record", RECORDS.values(), ids=RECORDS)
def test_a_change_of_fields_changes_it_wherever_the_record_is(record, place):
    versions = [{"a": int}, {"a": int, "b": int}, {"b": int}, {"a": Decimal}, {"a": int | None}]
    first, again = ([fingerprint(place(record(v))) for v in versions] for _ in range(2))
    assert len(set(first)) == len(versions)
    assert first == again


def test_different_types_differ():
    a, b = (dataclasses.make_dataclass(name, [("x", int)]) for name in "AB")
    types = [
        *(Any, int, str, list[int], set[int], tuple[int], tuple[int, ...], list[int | None]),
        *(Literal[1], Literal[True], Literal["1"], a, b, a | b, b | a),
        *(enum.Enum("E", members) for members in ({"A": 1}, {"A": 2}, {"A": 1, "B": 2})),
        *(TypedDict("It", {"a": int}, total=total) for total in (True, False)),
    ]
    prints = [*map(fingerprint, types), fingerprint(int, "pickle")]
    assert len(set(prints)) == len(prints)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (Decimal, Decimal | None),
        (list[Decimal | None], list[None | Decimal]),  # noqa: RUF036
        (list[int | None], typing.List[Optional[int]]),  # noqa: UP006, UP045
        (int | str, str | int),
        (int, Annotated[int, object()]),
        (Literal["a", "b"], Literal["b", "a"]),
    ],
)
def test_spellings_of_one_type_agree(one, other):
    assert fingerprint(one) == fingerprint(other)


@dataclasses.dataclass
class Node:
    children: "list[Node]"
    hidden: "typing.OnlyForCheckers"
    prose: "any old thing"  # noqa: F722


def test_recursive_and_unreadable_annotations_have_one():
    assert fingerprint(Node) == fingerprint(Node | None) != fingerprint(list[Node])
