"""A connection's transaction: how old its view is, whether it has written, and what it owes."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Connection, CursorResult

from asynccache import Cache, keep_private
from asynccache._sql.outline import Outline
from asynccache.sqlalchemy._debts import Debts, Tag
from asynccache.tracking import RunningLoad, now

_ISOLATION = "asynccache.isolation"
_WRITERS = "asynccache.writers"
"""Keys in `Connection.info`, which belongs to the driver's connection."""


class Unsettled(Protocol):
    """A statement whose tags are not final until it has ended."""

    context: object

    def counted(self, rowcount: int) -> None: ...

    def inserted(self, result: CursorResult[Any]) -> None: ...

    def settle(self) -> None: ...


class Transaction:
    is_open = True
    wrote = False
    """It has writes that are not committed."""
    is_explicit = False
    """The application sent `BEGIN` itself."""
    autocommits = False
    pretended_at: float | None = None
    """When a session that had joined it last began or ended. To a test, that was a commit."""
    wrote_since = False
    writing: Outline | None = None
    boundary: str | None = None
    """These two are of the statement that is running."""
    unsettled: Unsettled | None = None
    at_end: Callable[[], None] | None = None

    def __init__(self, began: float) -> None:
        self.began = began
        self._debts = [Debts()]
        """Its own, and then those of each open savepoint."""
        self.again = Debts()
        """Sent before the real commit, so that they are due at its end, however it ends."""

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

    def owe(self, cache: Cache, keys: Iterable[str], tags: Iterable[Tag]) -> None:
        self._debts[-1].owe(cache, keys, tags)

    def settle(self) -> None:
        if unsettled := self.unsettled:
            self.unsettled = None
            unsettled.settle()

    def begin_savepoint(self) -> None:
        self.settle()
        self._debts.append(Debts())

    def end_savepoint(self, *, released: bool) -> None:
        self.settle()
        if len(self._debts) > 1 and (inner := self._debts.pop()) and released:
            self._debts[-1].add(inner)

    def committed(self) -> Debts:
        """Returns what is due. The connection may go on, as it does under autocommit."""
        self.settle()
        due = self.again.add(*self._debts)
        self._debts, self.again, self.wrote = [Debts() for _ in self._debts], Debts(), False
        return due

    def send_early(self, wanted: Callable[[Cache], bool] = bool) -> None:
        """For a commit that may not be the real one."""
        self.settle()
        due = Debts().add(*(debts.take(wanted) for debts in self._debts))
        self.again.add(due)
        due.deliver()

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
