"""The transaction that is open on each connection, and what it does to a loader's result."""

import math
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Connection

from asynccache import Cache, keep_private
from asynccache._orm import transactions
from asynccache._sql.outline import Outline
from asynccache.sqlalchemy._delivery import send
from asynccache.tracking import RunningLoad, now

_ISOLATION = "asynccache.isolation"
_WRITERS = "asynccache.writers"
"""Keys in `Connection.info`, which belongs to the driver's connection."""


class Transaction(transactions.Transaction):
    is_open = True
    autocommits = False
    pretended_at: float | None = None
    """When a session that had joined it last began or ended. To a test, that was a commit."""
    wrote_since = False

    @classmethod
    def of(cls, connection: Connection) -> "Transaction":
        """One that began before the guards were on is taken to be of any age."""
        return open_on.get(connection) or open_on.setdefault(connection, cls(-math.inf))

    def begin_write(self, connection: Connection, write: Outline) -> None:
        self.writing = write
        if not self.wrote:
            connection.info.setdefault(_WRITERS, WeakSet()).add(self)
        self.wrote = self.wrote_since = True
        self.autocommits = not self.is_explicit and autocommits(connection)

    def send_early(self, wanted: Callable[[Cache], bool] = bool) -> None:
        self.due_early(wanted).deliver(send)

    def end(self, connection: Connection) -> None:
        self.is_open = False
        open_on.pop(connection, None)
        if self.at_end:
            self.at_end()

    def pretend_commit(self) -> None:
        self.pretended_at, self.wrote_since = now(), False

    def is_uncommitted(self, load: RunningLoad) -> bool:
        return self.wrote and (self.wrote_since or not load.in_sandbox)

    def guard(self, connection: Connection, load: RunningLoad) -> None:
        """Tell a load that is about to read what this transaction does to its result."""
        level = _isolation(connection)
        # With a StaticPool, several connections are in one transaction.
        writers = [one for one in connection.info.get(_WRITERS, ()) if one.is_open]
        if level == "READ UNCOMMITTED" or any(one.is_uncommitted(load) for one in writers):
            keep_private()
        if level not in ("READ COMMITTED", "AUTOCOMMIT") or self.is_explicit:
            load.data_from((load.in_sandbox and self.pretended_at) or self.began)


open_on: WeakKeyDictionary[Connection, Transaction] = WeakKeyDictionary()


def autocommits(connection: Connection) -> bool:
    """Whether no transaction is open in the database. For SQLite, ask after the write."""
    driver = connection.connection.driver_connection
    if connection.dialect.name == "sqlite":
        return not getattr(driver, "in_transaction", True)
    if ask := getattr(driver, "get_autocommit", None):
        return bool(ask())
    setting = getattr(connection.connection.dbapi_connection, "autocommit", None)
    return setting is True or connection._is_autocommit_isolation()


def isolation_was_set(connection: Connection) -> None:
    """By a statement, which may hold for one transaction or for all."""
    connection.info[_ISOLATION] = "UNKNOWN"


def _isolation(connection: Connection) -> str:
    if autocommits(connection):
        return "AUTOCOMMIT"
    known = connection.info.get(_ISOLATION)
    if known == "UNKNOWN" or connection.dialect.name == "sqlite":
        return "UNKNOWN"
    if option := connection.get_execution_options().get("isolation_level"):
        return str(option).upper().replace("_", " ")
    if not known:
        with suppress(Exception):  # Not every dialect can tell.
            known = connection.info[_ISOLATION] = connection.get_isolation_level()
    return known or "UNKNOWN"
