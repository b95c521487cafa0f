"""Version 1 of the `pgoutput` protocol, in which only committed transactions are sent.

See "Logical Replication Message Formats" in the PostgreSQL manual.
"""

import struct
from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import NamedTuple

from asynccache.cdc._rules import Changes, Rule
from asynccache.cdc._spellings import NULL, Spell
from asynccache.cdc._tracking import UNKNOWN, Layout

_BEGIN, _COMMIT, _RELATION, _TRUNCATE, _INSERT, _UPDATE, _DELETE = b"BCRTIUD"
_NEW, _NULL, _UNCHANGED = b"Nnu"
_short = struct.Struct(">H").unpack_from
_int = struct.Struct(">I").unpack_from

Cell = bytes | EllipsisType | None
"""A value's text, None for NULL, or `UNKNOWN` for a large value that is not sent again."""
_ABSENT = -1
"""The place of the `UNKNOWN` that ends each row of cells."""


class Watch(NamedTuple):
    """A rule that applies to a relation, and how to read its columns from their text."""

    rule: Rule
    columns: Mapping[str, Spell]
    layout: Layout


class Column(NamedTuple):
    place: int
    identity: bool
    """Whether its old value is sent."""


class Keys(NamedTuple):
    """Where a layout's keys are in the new and in the old row."""

    layout: Layout
    new: list[int]
    old: list[int]


class Decoder:
    def __init__(self) -> None:
        self.offset = 0
        """Every transaction that commits before this has been decoded."""
        self.xid: int | None = None
        """The transaction being decoded."""
        self._relations: dict[int, dict[str, Column]] = {}
        self._watches: Mapping[int, Sequence[Watch]] = {}
        self._keys: dict[int, list[Keys]] = {}

    def watch(self, watches: Mapping[int, Sequence[Watch]]) -> None:
        self._watches, self._keys = watches, {}

    def feed(self, message: bytes, changes: Changes) -> None:
        kind = message[0]
        if kind in (_INSERT, _UPDATE, _DELETE):
            self._row(message, changes)
        elif kind == _BEGIN:
            commit_at, _, self.xid = struct.unpack_from(">QQI", message, 1)
            self.offset = max(self.offset, commit_at)
        elif kind == _COMMIT:
            self.offset = max(self.offset, struct.unpack_from(">Q", message, 10)[0])
            self.xid = None
        elif kind == _RELATION:
            (oid,) = _int(message, 1)
            self._relations[oid] = _columns(message)
            self._keys.pop(oid, None)
        elif kind == _TRUNCATE:
            for oid in struct.unpack_from(f">{_int(message, 1)[0]}I", message, 6):
                for watch in self._watches.get(oid, ()):
                    changes.tables[watch.rule.table] = "it was truncated"

    def _row(self, message: bytes, changes: Changes) -> None:
        (oid,) = _int(message, 1)
        if not (watches := self._watches.get(oid)):
            return
        changes.rows += 1
        columns = self._relations[oid]
        first, end = _cells(message, 6)
        images = [first]
        if message[0] == _UPDATE and message[5] != _NEW:
            new, _ = _cells(message, end + 1)
            images.append([a if b is UNKNOWN else b for a, b in zip(first, new, strict=True)])
        if oid not in self._keys:
            self._keys[oid] = [_keys(watch.layout, columns) for watch in watches]
        # An update that leaves the replica identity as it was may come as the new row alone.
        for keys in self._keys[oid]:
            if message[0] != _INSERT:
                changes.written.add((keys.layout, tuple([first[at] for at in keys.old])))
            if message[0] != _DELETE:
                changes.written.add((keys.layout, tuple([images[-1][at] for at in keys.new])))
        for rule, spells, _ in watches:
            try:
                if message[0] != _INSERT and not all(columns[name].identity for name in spells):
                    changes.tables[rule.table] = "a change came without its old values"
                    continue
                for image in images:
                    row = {n: _value(image[columns[n].place], s) for n, s in spells.items()}
                    rule.add_row(changes, row)
            except (KeyError, ValueError, ArithmeticError):
                changes.tables[rule.table] = (
                    "a row lacks a column, or has a value that Python lacks"
                )


def _keys(layout: Layout, columns: Mapping[str, Column]) -> Keys:
    found = [columns.get(name) for name in layout.keys]
    return Keys(
        layout.with_columns(columns),
        [column.place if column else _ABSENT for column in found],
        [column.place if column and column.identity else _ABSENT for column in found],
    )


def _value(cell: Cell, spell: Spell) -> Sequence[object]:
    if cell is UNKNOWN:
        raise ValueError("The value was not sent")
    return NULL if cell is None else spell(cell.decode())


def _cells(message: bytes, at: int) -> tuple[list[Cell], int]:
    (count,) = _short(message, at)
    at += 2
    cells: list[Cell] = []
    for _ in range(count):
        kind = message[at]
        if kind in (_NULL, _UNCHANGED):
            cells.append(None if kind == _NULL else UNKNOWN)
            at += 1
        else:
            start = at + 5
            at = start + _int(message, at + 1)[0]
            cells.append(message[start:at])
    cells.append(UNKNOWN)
    return cells, at


def _columns(message: bytes) -> dict[str, Column]:
    after_schema = message.index(0, 5) + 1
    at = message.index(0, after_schema) + 2
    (count,) = _short(message, at)
    at += 2
    columns = {}
    for place in range(count):
        end = message.index(0, at + 1)
        columns[message[at + 1 : end].decode()] = Column(place, bool(message[at] & 1))
        at = end + 9
    return columns
