"""The tags that a write invalidates, with all that the database does because of it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

from asynccache._sql import tags
from asynccache._sql.outline import Outline
from asynccache._sql.placeholders import Parameters, Piece, for_driver
from asynccache._sql.schema import NO_KEYS, Arguments, Schema
from asynccache._sql.statements import Source, Write

_SETS_PER_QUERY = 100

Known: TypeAlias = Mapping[str, Sequence[object]]
"""For some columns, every value that they have in some rows."""
_NOTHING: Known = {}


class Change(NamedTuple):
    table: str
    values: Known = _NOTHING
    """Both old and new."""
    deletes: bool = True
    updates: Iterable[str] | None = None
    """The columns that change in rows which stay. None is any."""


class Execution:
    """One write with its parameters. Its tags are right at any time, and narrow as more is known.

    `UPDATE tasks SET title = ? WHERE id = ?` does not say whose task that is, and the session's
    copy of the row may be old. So the row's keys are read first, under the write's own lock.
    """

    rowcount = -1
    generated = _NOTHING
    """The primary keys of the rows that it inserted."""

    def __init__(self, schema: Schema, write: Write, arguments: Arguments) -> None:
        self._schema = schema
        self._write = write
        self._arguments = arguments
        self._table = table = schema.tables.get(write.table, NO_KEYS)
        self._old = arguments.confined(schema, write.table, write.old or {})
        self._new = {
            name: None if write.new is None else arguments.values(key, write.new.get(name, ()))
            for name, key in table.keys.items()
        }
        self._found: list[Sequence[Any]] | None = None
        self._most_rows = 0

    def look_ups(
        self, style: str, lock: str, locks_unsorted: bool = False
    ) -> Iterator[tuple[str, Parameters]]:
        """Queries for the keys of the rows that it is about to change, where those would help."""
        table, source, sets = self._table, self._write.source, self._arguments.sets
        followed = {name for name, key in table.keys.items() if key.kind}
        by_primary_key = table.primary and self._old.keys() >= set(table.primary)
        if not (source and sets and by_primary_key) or followed <= self._old.keys():
            return
        if not all(self._schema.catalog.has_column(self._write.table, key) for key in table.keys):
            return
        each = math.prod(math.ceil(len(self._old[key]) / len(sets)) for key in table.primary)
        self._most_rows = each * len(sets)
        columns = ", ".join(key.name for key in table.keys.values())
        if self._most_rows > tags.MOST_VALUES:
            return
        slots, used = self._arguments.slots, [one for one in source.where if isinstance(one, int)]
        elsewhere = {slot for number, slot in enumerate(slots) if number not in used}
        if style == "numeric_dollar" and not elsewhere.isdisjoint(slots[one] for one in used):
            return  # PostgreSQL may have inferred its type from the other use.
        # Rows must be locked in the order of the writes. MySQL locks them before it sorts them.
        step = 1 if locks_unsorted else _SETS_PER_QUERY
        for start in range(0, len(sets), step):
            conditions = [self._condition(source, each) for each in sets[start : start + step]]
            pieces: list[Piece] = [f"SELECT {columns} FROM {source.table} WHERE"]
            for number, condition in enumerate(conditions):
                pieces += [" OR (" if number else " (", *condition, ")"]
            if lock and len(conditions) > 1:
                pieces.append(" ORDER BY CASE")
                for number, condition in enumerate(conditions):
                    pieces += [" WHEN (", *condition, f") THEN {number}"]
                pieces.append(" END")
            yield for_driver([*pieces, f" {lock}"], style)

    def _condition(self, source: Source, parameters: Parameters) -> list[Piece]:
        values: dict[object, tuple[Any]] = {}
        slots, given = self._arguments.slots, partial(self._arguments.given, parameters)
        return [
            one if isinstance(one, str) else values.setdefault(slots[one], (given(one),))
            for one in source.where
        ]

    @property
    def deletes(self) -> bool:
        return self._write.deletes

    @property
    def target(self) -> str:
        """The table of its look-ups, as the statement has it."""
        return self._write.source.table if self._write.source else ""

    def found(self, rows: Iterable[Sequence[Any]]) -> None:
        self._found = [*(self._found or ()), *rows]

    def tags(self) -> set[str]:
        write, old = self._write, self._old_values()
        values = {}
        for name, new in self._new.items():
            if write.inserts and not self._is_stored_as_given(name, new):
                new = list(self.generated.get(name, ())) if write.old is None else []
                plain = new and all(map(self._table.keys[name].holds, new))
                new = new if plain and self._is_stored_as_given(name, new) else None
            before = [] if write.old is None else old.get(name)
            if new is not None and before is not None:
                values[name] = [*before, *new]
        updates: Iterable[str] | None = write.new
        if write.inserts:
            updates = () if write.old is None else None
        return changed(self._schema, [Change(write.table, values, write.deletes, updates)])

    def _old_values(self) -> Known:
        rows = self._found
        # A row that came to match after the look-up shows in the count.
        if rows is None or not (
            self.rowcount == len(rows) or self.rowcount < len(rows) == self._most_rows
        ):
            return self._old
        return {
            name: [row[index] for row in rows]
            for index, (name, key) in enumerate(self._table.keys.items())
            if all(row[index] is None or key.holds(row[index]) for row in rows)
        }

    def _is_stored_as_given(self, name: str, given: list[object] | None) -> bool:
        table, catalog = self._write.table, self._schema.catalog
        if given is None:
            return False
        if not given:
            return catalog.has_column(table, name) and (table, name) not in catalog.defaults
        # In place of these, MySQL and SQLite may generate a number.
        generates = name in self._table.primary or (table, name) in catalog.defaults
        return not (generates and any(one is None or tags.spelling(one) == "" for one in given))


def not_understood(schema: Schema, outline: Outline) -> set[str]:
    """For a write that is known only by its words."""
    words, catalog = outline.targets or frozenset(), schema.catalog
    tables = catalog.named_in(words)
    if "execute" in words or {"truncate", "cascade"} <= words:
        return tags.anything_changed()
    if "call" in words and outline.calls.isdisjoint(catalog.code["routine"]):
        return tags.anything_changed()
    if words and not tables and "call" not in words:
        return tags.anything_changed()
    return changed(schema, [Change(table, deletes=outline.may_delete) for table in tables])


def called(schema: Schema, names: Iterable[str]) -> set[str]:
    """For the routines that a statement calls."""
    reaches = [schema.catalog.reach("routine", name) for name in names]
    if any(reach.is_unknown for reach in reaches):
        return tags.anything_changed()
    return changed(schema, [Change(table) for reach in reaches for table in reach.tables])


def changed(schema: Schema, changes: Iterable[Change]) -> set[str]:
    """For these changes, and those that they set off."""
    found: set[str] = set()
    waiting, done, catalog = list(changes), [], schema.catalog
    while waiting:
        if (change := waiting.pop()) in done:
            continue
        done.append(change)
        name, keys = change.table, schema.tables.get(change.table, NO_KEYS).keys
        if name in catalog.code["view"] and name not in catalog.tables:
            if (view := catalog.reach("view", name)).is_unknown:
                return tags.anything_changed()
            waiting += map(Change, view.tables)
        waiting += map(Change, catalog.parents.get(name, ()))
        if name in catalog.code["trigger"]:
            if (trigger := catalog.reach("trigger", name)).is_unknown:
                return tags.anything_changed()
            waiting += map(Change, trigger.tables if trigger.writes else ())
            if trigger.replaces_row or not trigger.words.isdisjoint(keys):
                waiting.append(Change(name, deletes=False))  # It may have set the row's keys.
        waiting += _cascades(schema, change)
        if change.values:
            rows = zip_longest(*change.values.values())
            by_name = [dict(zip(change.values, row, strict=True)) for row in rows]
            found |= tags.rows_changed(name, keys, by_name or [dict.fromkeys(change.values)])
        else:
            found |= tags.table_changed(name)
    return found


def _cascades(schema: Schema, change: Change) -> Iterator[Change]:
    for on_delete, column, child, by, action in schema.catalog.cascades.get(change.table, ()):
        if change.deletes if on_delete else change.updates is None or column in change.updates:
            key = schema.tables.get(child, NO_KEYS).keys.get(by)
            parent = schema.tables.get(change.table, NO_KEYS).keys.get(column)
            followed = key and parent and key.kind is parent.kind and action != "set default"
            values = {by: change.values[column]} if followed and column in change.values else {}
            deletes = on_delete and action == "cascade"
            yield Change(child, values, deletes, () if deletes else (by,))
