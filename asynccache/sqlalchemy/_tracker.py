"""Turns the statements that reach the driver into dependencies and invalidations."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, CursorResult, Dialect, MetaData, TypeDecorator
from sqlalchemy.exc import InvalidRequestError
from sqlalchemy.orm import InstanceState

from asynccache import Cache
from asynccache._sql import tags, writes
from asynccache._sql.outline import Outline
from asynccache._sql.reads import Reader
from asynccache._sql.schema import Arguments, Schema
from asynccache._sql.statements import Statement, parse
from asynccache._sql.writes import Execution
from asynccache.sqlalchemy._databases import Database, run
from asynccache.sqlalchemy._objects import rows_behind
from asynccache.sqlalchemy._transactions import Transaction, autocommits
from asynccache.tracking import RunningLoad

log = logging.getLogger("asynccache")

_OF_THE_LAST_STATEMENT = frozenset({"found_rows", "row_count"})
"""A query of the catalog just before one of these would change its answer."""


class Pending:
    """The writes of one `execute`, which may send several statements."""

    def __init__(self, caches: set[Cache], transaction: Transaction, context: object) -> None:
        self.context = context
        self.tags: set[str] = set()
        self.executions: list[Execution] = []
        self._caches = caches
        self._transaction = transaction

    def counted(self, rowcount: int) -> None:
        if self.executions:
            self.executions[-1].rowcount = rowcount

    def inserted(self, result: CursorResult[Any]) -> None:
        statement: Any = result.context.compiled and result.context.compiled.statement
        if not result.is_insert or getattr(statement, "select", True) is not None:
            return
        try:
            rows: list[Any] = result.inserted_primary_key_rows
        except InvalidRequestError:  # It has a RETURNING of the application's own.
            return
        generated = {
            column.name.lower(): [row[index] for row in rows]
            for index, column in enumerate(statement.table.primary_key)
            if not isinstance(column.type, TypeDecorator) and all(row[index:] for row in rows)
        }
        for execution in self.executions:
            execution.generated = generated

    def settle(self) -> None:
        with _widening(self.tags, tags.anything_changed()):
            for execution in self.executions:
                self.tags |= execution.tags()
        for cache in self._caches if self.tags else ():
            self._transaction.owe(cache, (), self.tags)


class Tracker:
    def __init__(self, tracked: list[tuple[MetaData, Cache]]) -> None:
        self._metadata = list({id(metadata): metadata for metadata, _ in tracked}.values())
        self._caches = {cache for _, cache in tracked}
        self._databases: WeakKeyDictionary[Dialect, Database] = WeakKeyDictionary()

    def began(self, connection: Connection) -> None:
        """In SQLite, a read at the start of a transaction keeps its first write from waiting."""
        if connection.dialect.name == "sqlite":
            with suppress(Exception):  # The statement that needs it meets the same fault.
                self._database(connection.dialect).schema(connection)

    def forget(self) -> None:
        for database in list(self._databases.values()):
            database.forget()

    def calls_a_writer(self, connection: Connection, outline: Outline) -> bool:
        if not ((outline.reads or outline.is_call) and outline.calls):
            return outline.is_call
        if connection.dialect.name == "sqlite":  # Its functions are not in its catalog.
            return False
        with suppress(Exception):
            if schema := self._schema(connection, outline, outline.calls):
                catalog = schema.catalog
                if not catalog.writing_routines.isdisjoint(outline.calls):
                    return True
                known = outline.calls & catalog.code["routine"].keys()
                hidden = any(catalog.reach("routine", name).is_unknown for name in known)
                return outline.is_call and (hidden or not known)
        return outline.is_call

    def read(
        self,
        connection: Connection,
        load: RunningLoad,
        sql: str,
        outline: Outline,
        sets: Sequence[Any],
    ) -> None:
        found: set[str] = set()
        with _widening(found, tags.anything_read()):
            (parsed, slots), schema = self._analyse(connection, sql, outline)
            arguments = Arguments(slots, sets)
            if schema and parsed:
                found |= _reader(load).statement(schema, parsed, outline.calls, arguments)
            else:
                found |= tags.anything_read()
        load.depends_on(found)

    def held(self, load: RunningLoad, dialect: Dialect | None, state: InstanceState[Any]) -> None:
        """The loader has got an object that its session already had."""
        found: set[str] = set()
        with _widening(found, tags.anything_read()):
            schema = self._database(dialect).latest if dialect else None
            if not (dialect and schema):
                found |= tags.anything_read()
            else:
                for table, known in rows_behind(state, dialect, schema):
                    found |= _reader(load).rows(schema, table, known)
        load.depends_on(found)

    def write(
        self, connection: Connection, context: Any, sql: str, outline: Outline, sets: Sequence[Any]
    ) -> None:
        """Before it is sent, and before the transaction counts as having written."""
        transaction = Transaction.of(connection)
        pending = transaction.unsettled
        if not isinstance(pending, Pending) or pending.context is not context:
            transaction.settle()
            pending = transaction.unsettled = Pending(self._caches, transaction, context)
        if outline.defines:
            pending.tags |= tags.anything_changed()
            self.forget()
            transaction.at_end = self.forget  # Until then, others see the old schema.
            return
        executions: list[Execution] = []
        with _widening(pending.tags, tags.anything_changed()):
            (parsed, slots), schema = self._analyse(connection, sql, outline)
            if not schema:
                pending.tags |= tags.anything_changed()
                return
            if routines := schema.catalog.writing_routines & outline.calls:
                pending.tags |= writes.called(schema, routines)
            if not parsed:
                pending.tags |= writes.not_understood(schema, outline)
                return
            executions = [Execution(schema, one, Arguments(slots, sets)) for one in parsed.writes]
        pending.executions += executions
        for execution in executions:
            _look_up(connection, transaction, execution)

    def _analyse(
        self, connection: Connection, sql: str, outline: Outline
    ) -> tuple[Statement, Schema | None]:
        database = self._database(connection.dialect)
        statement = parse(sql, database.name, connection.dialect.paramstyle)
        names = statement.parsed.names if statement.parsed else outline.calls
        return statement, self._schema(connection, outline, names)

    def _schema(
        self, connection: Connection, outline: Outline, names: Collection[str]
    ) -> Schema | None:
        database = self._database(connection.dialect)
        if not _OF_THE_LAST_STATEMENT.isdisjoint(outline.calls):
            return database.latest
        return database.schema(connection, names, refresh=database.name != "sqlite")

    def _database(self, dialect: Dialect) -> Database:
        known = self._databases.get(dialect)
        return known or self._databases.setdefault(dialect, Database(dialect, self._metadata))


def _look_up(connection: Connection, transaction: Transaction, execution: Execution) -> None:
    """An error here, such as a deadlock, is the one that the write itself would have met."""
    dialect = connection.dialect
    lock = {"sqlite": "", "postgresql": "FOR NO KEY UPDATE"}.get(dialect.name, "FOR UPDATE")
    is_mysql = dialect.name in ("mysql", "mariadb")
    lock = lock and "FOR UPDATE" if execution.deletes else lock
    if not (queries := list(execution.look_ups(dialect.paramstyle, lock, is_mysql))):
        return
    if not lock and (not transaction.wrote or autocommits(connection)):
        try:  # SQLite has only the lock on the whole database, which any write takes.
            run(connection, f"DELETE FROM {execution.target} WHERE 0")
        except Exception:
            return
    if transaction.is_explicit or not autocommits(connection):
        execution.found([row for query in queries for row in run(connection, *query)])


def _reader(load: RunningLoad) -> Reader:
    reader: Reader = load.notes.get(Reader) or load.notes.setdefault(Reader, Reader())
    return reader


@contextmanager
def _widening(found: set[str], widest: set[str]) -> Iterator[None]:
    """A fault in the analysis must not fail the application's statement."""
    try:
        yield
    except Exception as error:
        found |= widest
        log.warning(
            "A statement could not be analysed, and counts for every table: %s", type(error)
        )
