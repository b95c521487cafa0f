"""The tracker, with what is particular to SQLAlchemy: its models and its sessions' objects."""

from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Dialect, MetaData
from sqlalchemy.orm import InstanceState

from asynccache import Cache
from asynccache._orm import tracker
from asynccache._orm.tracker import reader_of, widening
from asynccache._sql import tags
from asynccache.sqlalchemy._link import Link
from asynccache.sqlalchemy._objects import rows_behind
from asynccache.tracking import RunningLoad


class Tracker(tracker.Tracker):
    def __init__(self, tracked: list[tuple[MetaData, Cache]]) -> None:
        super().__init__((cache for _, cache in tracked), WeakKeyDictionary())
        self._metadata = list({id(metadata): metadata for metadata, _ in tracked}.values())

    def link(self, connection: Connection) -> Link:
        return Link(connection, self._metadata)

    def held(self, load: RunningLoad, dialect: Dialect | None, state: InstanceState[Any]) -> None:
        """The loader has got an object that its session already had."""
        found: set[str] = set()
        with widening(found, tags.anything_read()):
            schema = self._database(dialect).latest if dialect else None
            if not (dialect and schema):
                found |= tags.anything_read()
            else:
                for table, known in rows_behind(state, dialect, schema):
                    found |= reader_of(load).rows(schema, table, known)
        load.depends_on(found)
