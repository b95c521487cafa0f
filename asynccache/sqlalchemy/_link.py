"""A connection and the tracked models, as the shared tracker sees them."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Column, Connection, Dialect, MetaData, types
from sqlalchemy.exc import NoReferenceError

from asynccache._orm.databases import DIALECTS
from asynccache._sql.schema import Key, Table
from asynccache.sqlalchemy._transactions import Transaction, autocommits, open_on

_TEXTS = (types.String, types.Uuid, types.BINARY, types.VARBINARY, types.LargeBinary)


class Link:
    def __init__(self, connection: Connection, metadata: list[MetaData]) -> None:
        self._connection, self._metadata = connection, metadata
        dialect = connection.dialect
        self.dialect, self.style = DIALECTS.get(dialect.name, dialect.name), dialect.paramstyle
        self.place: object = dialect

    @property
    def transaction(self) -> Transaction:
        return Transaction.of(self._connection)

    def cursor(self) -> Any:
        return self._connection.connection.cursor()

    def autocommits(self) -> bool:
        transaction = open_on.get(self._connection)
        return not (transaction and transaction.is_explicit) and autocommits(self._connection)

    def enclose(self) -> None:
        """Whoever asks for `AUTOCOMMIT` wants no transaction."""

    def count_tables(self) -> int:
        return sum(len(one.tables) for one in self._metadata)

    def tables(self) -> Iterator[tuple[str, Table]]:
        for table in [table for one in self._metadata for table in list(one.tables.values())]:
            keys = {
                column.name.lower(): _key(column, self._connection.dialect)
                for column in table.columns
                if column.primary_key or column.foreign_keys
            }
            yield table.name.lower(), Table(keys, tuple(c.name.lower() for c in table.primary_key))

    def catalog_rows(self) -> Iterator[Sequence[Any]]:
        for table in (table for one in self._metadata for table in one.tables.values()):
            yield "table", table.name, 1, "", "", ""
            for key in table.foreign_keys:
                try:
                    parent = key.column.table.name, key.column.name
                except NoReferenceError:  # It refers to a table that this application does not map.
                    parent = key.target_fullname.split(".")[-2], key.target_fullname.split(".")[-1]
                for kind, action in (("delete", key.ondelete), ("update", key.onupdate)):
                    if (action or "").upper().startswith(("CASCADE", "SET")):
                        yield kind, *parent, table.name, key.parent.name, action


def _key(column: Column[Any], dialect: Dialect) -> Key:
    stored = column.type.dialect_impl(dialect)
    while isinstance(stored, types.TypeDecorator):
        stored = stored.impl_instance
    kind = int if isinstance(stored, types.Integer) else str if isinstance(stored, _TEXTS) else None
    name = dialect.identifier_preparer.quote(column.name).replace("%%", "%")
    return Key(name, None if column.computed else kind, getattr(stored, "length", None))
