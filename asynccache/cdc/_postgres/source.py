"""Follows one PostgreSQL database through a replication slot."""

import re
import selectors
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

import psycopg2
from psycopg2 import errors, extensions, extras

from asynccache.cdc._config import Config
from asynccache.cdc._errors import ConfigError, DatabaseUnavailable, NotReady, PositionLost, log
from asynccache.cdc._postgres.catalog import SchemaCheck
from asynccache.cdc._postgres.pgoutput import Decoder
from asynccache.cdc._rules import Changes
from asynccache.cdc._source import (
    BATCH_NAMES,
    BATCH_SECONDS,
    CONNECT_SECONDS,
    SILENCE_SECONDS,
    Batch,
    Inspection,
    Position,
    Problem,
    Sockets,
    digest,
)

_OLDEST = 14
_NETWORK = {"connect_timeout": CONNECT_SECONDS, "keepalives_idle": 10, "keepalives_interval": 2}
_SETTINGS = """
SET statement_timeout = 0; SET jit = off; SET DateStyle = ISO; SET bytea_output = hex
"""
_BRIEF_LOCKS = "SET lock_timeout = '1s'"
_SLOT = """
SELECT confirmed_flush_lsn - '0/0' AS released, wal_status = 'lost' OR restart_lsn IS NULL AS lost
FROM pg_replication_slots WHERE slot_name = %(name)s AND database = current_database()
"""
# Unless commits wait for the disk, a crash may take back rows that have been cached.
_RUN = """
SELECT CASE current_setting('synchronous_commit')
       WHEN 'off' THEN extract(epoch FROM pg_postmaster_start_time())::text ELSE '' END AS run
"""
_REFUSED = re.compile("authentication failed|no password|pg_hba|does not exist|permission denied")
"""libpq gives no error code for a failed connection."""


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except psycopg2.Error as error:
        message = f"PostgreSQL: {' '.join(str(error).split())}"
        refused = error.pgcode == "42501" or (not error.pgcode and _REFUSED.search(message))
        raise (NotReady if refused else DatabaseUnavailable)(message) from error


class PostgresSource:
    def __init__(self, config: Config) -> None:
        try:
            given = extensions.parse_dsn(config.database.url)
        except psycopg2.Error:
            # The driver's message quotes the URL.
            raise ConfigError(
                f"{config.database.origin}: is not a URL that libpq accepts. Check its "
                "?parameters, and percent-encode the password or use password_env."
            ) from None
        if not re.fullmatch("[0-9,]*", given.get("port", "")):  # It may be a password.
            raise ConfigError(
                f"{config.database.origin}: the port must be a number, as in "
                "postgresql://user@host:5432/shop."
            )
        self._address: dict[str, Any] = _NETWORK | given
        self._address |= {"application_name": config.server_name, "client_encoding": "UTF8"}
        if config.database.password:
            self._address["password"] = config.database.password
        self.sockets = Sockets()
        self._config = config
        self._name = config.server_name
        self._connections: list[Any] = []
        self._decoder = Decoder()
        self._selector: selectors.BaseSelector | None = None
        self._log = ""
        self._failure: psycopg2.Error | None = None

    @_translated()
    def connect(self) -> None:
        self._control = self._open(cursor_factory=extras.NamedTupleCursor)
        self._control.execute(f"SET idle_session_timeout = '{SILENCE_SECONDS}s'")
        self._control.execute(_BRIEF_LOCKS)

    def _open(self, **options: Any) -> Any:
        connection = psycopg2.connect(**self._address, **options)
        self._connections.append(connection)
        self.sockets.watch(connection.fileno())
        if connection.server_version < _OLDEST * 10_000:
            raise NotReady(f"Change capture needs PostgreSQL {_OLDEST} or later.")
        if not isinstance(connection, extras.LogicalReplicationConnection):  # That one always is.
            connection.autocommit = True
        cursor = connection.cursor()
        cursor.execute(_SETTINGS)
        return cursor

    def _query(self, statement: str, **parameters: object) -> list[Any]:
        self._control.execute(statement, parameters or None)
        return list(self._control) if self._control.description else []

    @_translated()
    def inspect(self) -> Inspection:
        return SchemaCheck(self._config, self._query).inspection

    @_translated()
    def lead(self) -> bool:
        key = int(digest(self._name), 16) >> 1
        return bool(self._query("SELECT pg_try_advisory_lock(%(key)s) AS won", key=key)[0].won)

    @_translated()
    def prepare(self) -> Inspection:
        schema_check = SchemaCheck(self._config, self._query)
        if statements := schema_check.tidy_up + schema_check.set_up:
            if schema_check.publication is None:
                if self._selector:
                    raise PositionLost("the publication was dropped")
                self._drop_slot()  # A slot cannot decode what is older than its publication.
            for statement in statements:
                with suppress(errors.LockNotAvailable):
                    self._query(statement)
                    log.info("Ran %s", statement)
            schema_check = SchemaCheck(self._config, self._query)
            if schema_check.publication is None:
                raise DatabaseUnavailable("A table is locked, so it cannot be published yet")
            for statement in schema_check.set_up:
                problem = Problem("This waits for a lock:", statement)
                schema_check.inspection.problems += schema_check.for_unpublished(problem)
        self._decoder.watch(schema_check.watches)
        return schema_check.inspection

    @_translated()
    def start(self, position: Position | None) -> None:
        slot = self._slot()
        if slot and slot.lost:
            self._drop_slot()
            raise PositionLost("the slot fell further behind than max_slot_wal_keep_size")
        if not slot:
            if position:
                raise PositionLost(f"the slot {self._name} is gone")
            log.info("Creating the slot %s, which waits for open transactions", self._name)
            self._query("SET lock_timeout = 0")
            self._query(
                "SELECT pg_create_logical_replication_slot(%(name)s, 'pgoutput')", name=self._name
            )
            self._query(_BRIEF_LOCKS)
            slot = self._slot()
        self._stream = self._open(connection_factory=extras.LogicalReplicationConnection)
        self._stream.execute(f"SET wal_sender_timeout = '{SILENCE_SECONDS}s'")
        self._stream.execute("IDENTIFY_SYSTEM")
        system, timeline, *_ = self._stream.fetchone()
        self._log = f"postgres/{system}/{timeline}/{self._query(_RUN)[0].run}"
        if position and (position.log != self._log or position.offset > self.end()):
            raise PositionLost("the server was replaced, promoted or restored, or lost commits")
        if position and position.offset < slot.released:
            raise PositionLost(f"the slot {self._name} has moved past the checkpoint")
        self._decoder.offset = position.offset if position else int(slot.released)
        self._stream.start_replication(
            self._name,
            start_lsn=self._decoder.offset,
            options={"proto_version": "1", "publication_names": self._name},
            # psycopg2 advances the slot by itself in its periodic feedback. With none but ours,
            # which follows each checkpoint, the slot does not pass the checkpoint.
            status_interval=86_400,
        )
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._stream.fileno(), selectors.EVENT_READ)

    @_translated()
    def read(self) -> Batch:
        if self._failure:
            raise self._failure
        changes, xids = Changes(), set[int]()
        try:
            self._gather(changes, xids)
        except errors.UndefinedObject as error:
            self._stream.connection.close()
            self._drop_slot()
            raise PositionLost("the slot is older than its publication") from error
        except psycopg2.Error as error:
            if changes:
                raise
            # A server that shuts down has the slot moved to its end. The checkpoint must follow.
            self._failure = error
        if changes:
            self._wait_until_visible(xids)
        decoder = self._decoder
        if decoder.xid is None:
            decoder.offset = max(decoder.offset, self._stream.wal_end)
        return Batch(changes, Position(self._log, decoder.offset), decoder.offset)

    def _gather(self, changes: Changes, xids: set[int]) -> None:
        assert self._selector
        decoder, deadline = self._decoder, monotonic() + BATCH_SECONDS
        while len(changes) < BATCH_NAMES and (left := deadline - monotonic()) > 0:
            if message := self._stream.read_message():
                decoder.feed(message.payload, changes)
                if decoder.xid is not None:
                    xids.add(decoder.xid)
            elif changes and decoder.xid is None:
                return
            else:
                self._selector.select(left)

    def _wait_until_visible(self, xids: set[int]) -> None:
        pause = 0.0002
        while True:
            (row,) = self._query("SELECT pg_current_snapshot()::text AS snapshot")
            _, unborn, listed = row.snapshot.split(":")
            running = {int(xid) % 2**32 for xid in listed.split(",") if xid}
            # The log has the low 32 bits of each id, which are compared around a circle.
            xids = {xid for xid in xids if xid in running or (xid - int(unborn)) % 2**32 < 2**31}
            if not xids:
                return
            time.sleep(pause := min(2 * pause, 0.05))

    @_translated()
    def end(self) -> int:
        return int(self._query("SELECT pg_current_wal_flush_lsn() - '0/0' AS lsn")[0].lsn)

    @_translated()
    def release(self, position: Position) -> None:
        offset = position.offset
        self._stream.send_feedback(write_lsn=offset, flush_lsn=offset, reply=True)

    @_translated()
    def remove(self) -> list[str]:
        removed = [f"the slot {self._name}"] if self._drop_slot() else []
        if self._query("SELECT 1 AS one FROM pg_publication WHERE pubname = %(n)s", n=self._name):
            try:
                self._query(f"DROP PUBLICATION {self._name}")
            except errors.InsufficientPrivilege:
                raise NotReady(
                    "The slot is gone, but the publication belongs to another role. As that, run:"
                    f"\n    DROP PUBLICATION {self._name};"
                ) from None
            removed.append(f"the publication {self._name}")
        return removed

    def _slot(self) -> Any:
        return next(iter(self._query(_SLOT, name=self._name)), None)

    def _drop_slot(self) -> bool:
        """The server takes a moment to free the slot of a connection that has closed."""
        deadline = monotonic() + 2
        while self._slot():
            try:
                self._query("SELECT pg_drop_replication_slot(%(name)s)", name=self._name)
                return True
            except errors.ObjectInUse:
                if monotonic() > deadline:
                    raise
                time.sleep(0.05)
        return False

    def close(self) -> None:
        if self._selector:
            self._selector.close()
        for connection in self._connections:
            connection.close()
