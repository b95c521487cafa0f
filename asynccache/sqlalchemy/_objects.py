"""The rows that an ORM object shows, so that using it counts as the queries that loaded it."""

from collections.abc import Iterable, Iterator
from operator import eq
from typing import Any, TypeAlias

from sqlalchemy import BinaryExpression, Column, ColumnClause, Dialect, Table, TableClause
from sqlalchemy.orm import InstanceState, RelationshipProperty
from sqlalchemy.sql import visitors
from sqlalchemy.sql.expression import Null, TextClause

from asynccache._sql.schema import NO_KEYS, Schema

Rows: TypeAlias = tuple[str, dict[str, list[object]]]
"""A table, and the values of those of its keys that are known."""

_UNKNOWN = ""
"""No table has this name, so it stands for any."""


def rows_behind(state: InstanceState[Any], dialect: Dialect, schema: Schema) -> Iterator[Rows]:
    """Its own rows, and those that decide what is in its loaded relationships."""
    mapper = state.mapper

    def rows(table: Table, pairs: Iterable[tuple[Any, Any]]) -> Rows:
        """Each pair is a column of the table, and the object's column that has its value."""
        name = table.name.lower()
        known: dict[str, list[object]] = {}
        for column, own in pairs:
            key = schema.tables.get(name, NO_KEYS).keys.get(column.name.lower())
            if key and (prop := _property(state, own)) and prop in state.dict:
                process = column.type.dialect_impl(dialect).bind_processor(dialect)
                value = process(state.dict[prop]) if process else state.dict[prop]
                if value is None or key.holds(value):
                    known[column.name.lower()] = [value]
        return name, known

    for source in {at.local_table for at in mapper.iterate_to_root()}:
        if isinstance(source, Table):
            yield rows(source, ((column, column) for column in source.primary_key))
        else:
            yield from _whole(source)
    for prop in mapper.column_attrs:
        if prop.key in state.dict and not isinstance(prop.expression, Column):
            yield from _whole(prop.expression)
    for link in mapper.relationships:
        if link.key not in state.dict:
            continue
        far = link.entity.selectable
        if pair := _simple_join(link):
            yield rows(pair[0].table, [pair])
            if far is not pair[0].table:
                yield from _whole(far, link.secondaryjoin)
        else:
            yield from _whole(far, link.primaryjoin, link.secondaryjoin, link.secondary)


def _property(state: InstanceState[Any], column: Column[Any]) -> str | None:
    found = (prop.key for prop in state.mapper.column_attrs if column in set(prop.columns))
    return next(found, None)


def _simple_join(link: RelationshipProperty[Any]) -> tuple[Column[Any], Column[Any]] | None:
    """The far column and the near one, if the join is no more than their equality."""
    join = link.primaryjoin
    if not (isinstance(join, BinaryExpression) and join.operator is eq):
        return None
    near, far = next(iter(link.local_remote_pairs or ()), (None, None))
    plain = isinstance(join.left, Column) and isinstance(join.right, Column)
    if plain and isinstance(far, Column) and isinstance(near, Column):
        return (far, near) if isinstance(far.table, Table) else None
    return None


def _whole(*clauses: Any) -> Iterator[Rows]:
    """Every table that the clauses use."""
    for node in (node for clause in clauses for node in visitors.iterate(clause)):
        table = node.table if isinstance(node, ColumnClause) else node
        if isinstance(table, TableClause):
            yield table.name.lower(), {}
        elif isinstance(node, TextClause | Null) or (table is None and _is_code(node)):
            yield _UNKNOWN, {}  # `query_expression()` is a NULL until a query replaces it.


def _is_code(column: Any) -> bool:
    return bool(column.is_literal and column.name not in ("*", "1"))
