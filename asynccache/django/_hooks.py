"""The wrappers that follow every connection, cursor and `atomic` block.

Django has no signal for a commit, and `execute_wrapper` is for one connection at a time.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from django.conf import settings
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorDebugWrapper, CursorWrapper
from django.db.transaction import Atomic, get_connection

from asynccache.django import _loaders, _track
from asynccache.django._link import Link
from asynccache.django._statements import follow, follow_block
from asynccache.tracking import before_each_load, current_load

_OF_DRIVERS: dict[str, Any] = {
    "copy": lambda statement, *_, **__: statement,
    "copy_expert": lambda sql, *_, **__: sql,
    "copy_from": lambda file, table, *_, **__: f"COPY {table} FROM STDIN",
    "copy_to": lambda file, table, *_, **__: f"COPY {table} TO STDOUT",
    "executescript": lambda script, *_: script,
}
"""The methods that Django passes on to a driver's cursor, and the statement that each sends."""


def install() -> None:
    wrappers: list[tuple[type, str, Callable[..., Any]]] = [
        (CursorWrapper, "_execute", _execute),
        (CursorWrapper, "_executemany", _execute_many),
        (CursorWrapper, "callproc", _call),
        (CursorWrapper, "__getattr__", _attribute),
        (BaseDatabaseWrapper, "connect", _connect),
        (BaseDatabaseWrapper, "close", _close),
        (BaseDatabaseWrapper, "commit", _commit),
        (BaseDatabaseWrapper, "rollback", _rollback),
        (BaseDatabaseWrapper, "set_autocommit", _set_autocommit),
        (Atomic, "__enter__", _enter),
        (Atomic, "__exit__", _exit),
    ]
    for owner, name, _ in wrappers:
        getattr(owner, name)  # So that a version without one changes nothing.
    for owner, name, wrapper in wrappers:
        _wrap(owner, name, wrapper)
    CursorDebugWrapper.__init_subclass__ = classmethod(_wrap_debug_cursor)
    for kind in CursorDebugWrapper.__subclasses__():
        _wrap_debug_cursor(kind)
    before_each_load(_loaders.guard_objects)
    # The cache backend may be imported in the middle of a transaction.
    if "settings" in vars(connections) and settings.configured:
        for db in connections.all(initialized_only=True):
            Link.of(db)


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    method = getattr(owner, name)

    @wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs)

    setattr(owner, name, wrapped)


def _wrap_debug_cursor(kind: type) -> None:
    """PostgreSQL's has the methods for `COPY` itself."""
    for name in _OF_DRIVERS.keys() & vars(kind).keys():
        _wrap(kind, name, partial(_debug_method, name))


# Cursors


def _execute(execute: Any, cursor: Any, sql: object, params: Any, *rest: Any) -> Any:
    sets = None if params is None else (params,)
    return follow(cursor, sql, sets, partial(execute, cursor, sql, params, *rest))


def _execute_many(execute: Any, cursor: Any, sql: object, sets: Any, *rest: Any) -> Any:
    known = []
    if _track.tracker:
        sets = known = list(sets)  # They may come from a generator.
    return follow(cursor, sql, known, partial(execute, cursor, sql, sets, *rest))


def _call(call: Any, cursor: Any, procname: str, *args: Any, **kwargs: Any) -> Any:
    send = partial(call, cursor, procname, *args, **kwargs)
    return follow(cursor, f"CALL {procname}()", None, send)


def _attribute(get: Any, cursor: Any, name: str) -> Any:
    found = get(cursor, name)
    return partial(_driver_method, name, found, cursor) if name in _OF_DRIVERS else found


def _debug_method(name: str, method: Any, cursor: Any, *args: Any, **kwargs: Any) -> Any:
    return _driver_method(name, partial(method, cursor), cursor, *args, **kwargs)


def _driver_method(name: str, method: Any, cursor: Any, *args: Any, **kwargs: Any) -> Any:
    sql, send = _OF_DRIVERS[name](*args, **kwargs), partial(method, *args, **kwargs)
    return follow_block(cursor, sql, send) if name == "copy" else follow(cursor, sql, None, send)


# Connections


def _connect(connect: Any, db: Any) -> None:
    link = Link.of(db)
    link.disconnected()
    link.is_connecting = True
    try:
        connect(db)
    finally:
        link.is_connecting = False
    _loaders.connected(db)


def _close(close: Any, db: Any) -> None:
    try:
        close(db)
    finally:
        if db.connection is None or db.closed_in_transaction:
            Link.of(db).disconnected()


def _commit(commit: Any, db: Any) -> None:
    link = Link.of(db)
    link.before_commit()
    try:
        commit(db)
    except BaseException:
        link.may_have_committed()
        raise
    link.committed()


def _rollback(rollback: Any, db: Any) -> None:
    rollback(db)
    Link.of(db).rolled_back()


def _set_autocommit(set_autocommit: Any, db: Any, *args: Any, **kwargs: Any) -> None:
    link, was_on = Link.of(db), db.autocommit
    set_autocommit(db, *args, **kwargs)
    if db.autocommit:
        link.catch_up()  # Turning it on commits.
    elif was_on:
        link.begins()


def _enter(enter: Any, block: Any) -> None:
    enter(block)
    if load := current_load():
        db = get_connection(block.using)
        if db.commit_on_exit and all(outer._from_testcase for outer in db.atomic_blocks[:-1]):
            Link.of(db).transaction.opened_in = load.notes


def _exit(leave: Any, block: Any, *error: Any) -> None:
    try:
        leave(block, *error)
    finally:
        link = Link.of(get_connection(block.using))
        link.catch_up()
        if block._from_testcase:
            link.test_ended()
