"""What cannot come back exactly is refused, with its path, its type and the fix."""

import dataclasses
import itertools
import json
import sqlite3
from collections import OrderedDict, defaultdict
from contextlib import closing
from datetime import timedelta, tzinfo
from typing import Any

import numpy
import pytest
import sqlalchemy
from pydantic import BaseModel, SecretStr
from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, mapped_column

from asynccache import Unserializable
from asynccache._support.errors import describe
from asynccache._values.check import MAX_DEPTH
from tests.pure.values import NOON, Box, Cat, Pair, Tree, nested, round_trip


class Login(BaseModel):
    password: SecretStr


class Base(MappedAsDataclass, DeclarativeBase):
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
class Temporary:
    def __del__(self):
        pass


@dataclasses.dataclass
class Failure(Exception):
    code: int


def cyclic():
    tree = Tree(NOON, [])
    tree.children += [tree, tree]
    return tree


def doubling(depth):
    box = None
    for _ in range(depth):
        box = Box(box, box)
    return box


def sqlalchemy_row():
    engine = sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection:
        return connection.execute(sqlalchemy.text("select 'hunter2'")).one()


def sqlite_row():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        return connection.execute("select 'hunter2'").fetchone()


def namesakes():
    return [dataclasses.make_dataclass("Twin", ["a"])(1) for _ in range(2)]


@pytest.mark.parametrize(
    ("annotation", "make", "message"),
    [
        (Login, lambda: Login(password="hunter2"), r"result\.password is a SecretStr\. Secrets"),
        (Any, lambda: [Opaque(), SecretStr("hunter2")], r"result\[1\] is a SecretStr"),
        (User, lambda: User(id=1), r"result is a User.*UserOut\.model_validate\(row"),
        (Any, lambda: {"users": [0, Pair(User(id=1))]}, r"result\['users'\]\[1\]\.left is a User"),
        (Any, lambda: {"hunter2": sqlalchemy_row()}, r"result\[\.\.\.\] is a Row.*row\._asdict"),
        (Any, lambda: [sqlalchemy_row()._mapping], r"is a RowMapping.*dict\(row\)"),
        (Any, lambda: Box(sqlite_row()), r"result\.content is a Row.*dict\(row\)"),
        (Any, itertools.count, r"result is a count.*list\(items\)"),
        (Any, lambda: {"a": {}.keys()}, r"is a dict_keys\. Return list"),
        (Opaque, Opaque, r'result is a Opaque.*@dataclass.*codec="pickle"'),
        (Any, lambda: {Opaque(): 1}, r"result\[\.\.\.\] is a Opaque"),
        (Any, Temporary, "is a Temporary"),
        (Any, lambda: Failure(1), "is a Failure"),
        (
            Any,
            lambda: [NOON.replace(tzinfo=Homemade())],
            r"\[0\]\.tzinfo is a Homemade.*astimezone",
        ),
        (Any, lambda: defaultdict(lambda: Opaque()), r"default_factory.*dict\(\.\.\.\)"),
        (Any, lambda: defaultdict(itertools.count().__next__), "default_factory"),
        (Any, lambda: numpy.array([Opaque()]), "tolist"),
        (Any, lambda: {n * (2**61 - 1) for n in range(300)}, "the same hash"),
        (Any, namesakes, "the same name"),
        (Tree, cyclic, "contains itself"),
        (Any, lambda: nested(MAX_DEPTH + 1), "nested more than 128"),
        (Any, lambda: nested(20_000), "nested more than 128"),
        (Any, lambda: nested(100, width=2), "more than 512 MiB"),
        (Any, lambda: doubling(100), "more than 512 MiB"),
        (Any, lambda: [Cat("x" * 2**20)] * 10_000, "more than 512 MiB"),
        (Any, lambda: [b"x" * 2**20] * 10_000, "more than 512 MiB"),
        (Any, lambda: [(0,) * 100_000] * 100_000, "more than 512 MiB"),
    ],
)
def test_a_refusal_names_the_cause_but_not_the_value(annotation, make, message):
    with pytest.raises(Unserializable, match=message) as caught:
        round_trip(annotation, make())
    assert "hunter2" not in str(caught.value)


def test_a_log_line_leaves_out_the_keys_of_dicts():
    with pytest.raises(Unserializable, match="alice") as caught:
        round_trip(Any, {"alice": Opaque()})
    assert "Opaque" in describe(caught.value) and "alice" not in describe(caught.value)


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
