"""What is known of each engine's database: the models' keys, and its catalog."""

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

from sqlalchemy import Column, Connection, Dialect, MetaData, types
from sqlalchemy.exc import NoReferenceError

from asynccache._sql.catalog import Catalog, catalog_query
from asynccache._sql.schema import Key, Schema, Table
from asynccache.sqlalchemy._transactions import autocommits, open_on
from asynccache.tracking import now

log = logging.getLogger("asynccache")

_DIALECTS = {"postgresql": "postgres", "mariadb": "mysql", "mssql": "tsql"}
"""sqlglot's names, where they differ."""
_REFRESH_AFTER = 60.0
_RETRY_AFTER = 1.0
_SHARE_OF_TIME = 0.001
"""A catalog that is slow to read is read less often."""
_TEXTS = (types.String, types.Uuid, types.BINARY, types.VARBINARY, types.LargeBinary)


def run(connection: Connection, sql: str, *parameters: Any) -> list[Sequence[Any]]:
    """On the driver's connection, so that no listener sees it."""
    with closing(connection.connection.cursor()) as cursor:
        cursor.execute(sql, *parameters)
        return list(cursor.fetchall()) if cursor.description else []


class Database:
    def __init__(self, dialect: Dialect, metadata: list[MetaData]) -> None:
        self.name = _DIALECTS.get(dialect.name, dialect.name)
        self._metadata = metadata
        self.latest: Schema | None = None
        self._tables = 0
        self._expires = -math.inf
        self._generation = 0
        self._warned = False

    def forget(self) -> None:
        self.latest, self._expires = None, -math.inf
        self._generation += 1

    def schema(
        self, connection: Connection, names: Collection[str] = (), *, refresh: bool = True
    ) -> Schema | None:
        """None if the catalog cannot be read. It is read again for a name that it lacks."""
        schema = self.latest
        lacking = schema.catalog.lacks(names) if schema and names else ()
        if lacking or ((refresh or not schema) and now() > self._expires):
            schema = self._read(connection, names) or (None if lacking else schema)
        elif schema and self._tables != sum(len(one.tables) for one in self._metadata):
            schema = self.latest = Schema(self._keys(connection.dialect), schema.catalog)
        return schema

    def _read(self, connection: Connection, names: Collection[str]) -> Schema | None:
        began, generation, before = now(), self._generation, self.latest
        if before:
            self._expires = began + _RETRY_AFTER  # Others go on with the old one meanwhile.
        try:
            catalog = Catalog(self._rows(connection))
        except Exception as error:
            self._expires = now() + _RETRY_AFTER
            if not self._warned:
                self._warned = True
                log.warning(
                    "The database's catalog could not be read (%s). Until it can, any write may "
                    "invalidate every tracked entry.",
                    type(error).__name__,
                )
            return None
        absent = before.catalog.absent if before and len(before.catalog.absent) < 10_000 else ()
        catalog.absent = catalog.lacks([*names, *absent])
        schema = Schema(self._keys(connection.dialect), catalog)
        if generation == self._generation:
            self.latest, self._warned = schema, False
            self._expires = now() + max(_REFRESH_AFTER, (now() - began) / _SHARE_OF_TIME)
        return schema

    def _rows(self, connection: Connection) -> Iterable[Sequence[Any]]:
        if not (query := catalog_query(self.name)):
            return list(_declared(self._metadata))
        is_explicit = (transaction := open_on.get(connection)) and transaction.is_explicit
        if self.name != "postgres" or (autocommits(connection) and not is_explicit):
            return run(connection, query)
        # The query's locks, its setting and any error must not stay with the transaction.
        run(connection, "SAVEPOINT asynccache")
        try:
            return run(connection, query)
        finally:
            run(connection, "ROLLBACK TO SAVEPOINT asynccache")
            run(connection, "RELEASE SAVEPOINT asynccache")

    def _keys(self, dialect: Dialect) -> dict[str, Table]:
        """Tables of one name, in different schemas, are taken for one."""
        declared = [table for one in self._metadata for table in list(one.tables.values())]
        found: dict[str, Table] = {}
        for table in declared:
            primary = tuple(column.name.lower() for column in table.primary_key)
            known = found.setdefault(table.name.lower(), Table(primary=primary))
            known.primary = primary if known.primary == primary else ()
            for column in table.columns:
                if column.primary_key or column.foreign_keys:
                    key = _key(column, dialect)
                    if known.keys.setdefault(column.name.lower(), key) != key:
                        known.keys[column.name.lower()], known.primary = Key(key.name, None), ()
        self._tables = len(declared)
        return found


def _key(column: Column[Any], dialect: Dialect) -> Key:
    stored = column.type.dialect_impl(dialect)
    while isinstance(stored, types.TypeDecorator):
        stored = stored.impl_instance
    kind = int if isinstance(stored, types.Integer) else str if isinstance(stored, _TEXTS) else None
    name = dialect.identifier_preparer.quote(column.name).replace("%%", "%")
    return Key(name, None if column.computed else kind, getattr(stored, "length", None))


def _declared(metadata: list[MetaData]) -> Iterator[Sequence[Any]]:
    """A catalog's rows, as far as the models tell them."""
    for table in (table for one in metadata for table in one.tables.values()):
        yield "table", table.name, 1, "", "", ""
        for key in table.foreign_keys:
            try:
                parent = key.column.table.name, key.column.name
            except NoReferenceError:  # It refers to a table that this application does not map.
                parent = key.target_fullname.split(".")[-2], key.target_fullname.split(".")[-1]
            for kind, action in (("delete", key.ondelete), ("update", key.onupdate)):
                if (action or "").upper().startswith(("CASCADE", "SET")):
                    yield kind, *parent, table.name, key.parent.name, action
