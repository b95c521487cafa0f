"""Sessions and connections in a detached loader, which runs in a task of its own.

One that the loader made is its own, and gives its connection back when the loader ends. Any other
came from a context variable, a scope or a global, and is its caller's. The function's later loads
then run in the caller's task, and this one may go on only while the caller waits for it.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from sqlalchemy import Connection
from sqlalchemy.orm import Session
from sqlalchemy.util import ScopedRegistry, concurrency

from asynccache import CacheError, keep_private
from asynccache.sqlalchemy._ledger import Ledger, notes_of
from asynccache.tracking import RunningLoad, detached_loads

_OF_A_LOADER = "asynccache.detached"
"""In the `info` of a scoped session that was made for a loader's task."""


def made(one: Session | Connection) -> None:
    loads = detached_loads()
    for load in loads:
        _own(load).add(one)
    if loads and isinstance(one, Session) and loads[0].task is _current_task():
        loads[0].at_end(partial(_release, one, _own(loads[0])))


def use(one: Session | Connection) -> None:
    """Before it is touched, since a failed flush would roll back its caller's transaction."""
    for load in detached_loads():
        if one not in _own(load):
            _borrow(load)


def from_scope(scope: ScopedRegistry[Any], get: Callable[[], Any], loads: list[RunningLoad]) -> Any:
    """What a scoped session's registry has, or makes, for a detached loader."""
    load, key = loads[0], scope.scopefunc()
    if key in scope.registry:
        return get()
    task = _current_task()
    is_per_task = task is not None and key in (task, id(task), task.get_name())
    for each in () if is_per_task else loads:
        _borrow(each)
    if not isinstance(session := _inner(found := get()), Session):
        return found
    if not is_per_task:  # It is the request's, which removes it.
        for each in loads:
            _own(each).discard(session)
    elif task is load.task:
        others = (_inner(one) for one in list(scope.registry.values()))
        if any(one.in_transaction() and _OF_A_LOADER not in notes_of(one) for one in others):
            load.borrows()  # Requests hold connections, so a second for each could drain the pool.
        notes_of(session)[_OF_A_LOADER] = True
        load.at_end(partial(_remove, scope, key))
    return found


def _borrow(load: RunningLoad) -> None:
    load.borrows()
    if not load.has_caller:
        keep_private()  # So that the calls which wait for it load again, and do not get the error.
        raise CacheError(
            "A loader in the background tried to use the database session of a call that has "
            "returned. From now on it runs in its caller's task: say so with detach=False, or "
            "give it a session of its own."
        )


def _own(load: RunningLoad) -> WeakSet[Session | Connection]:
    own: WeakSet[Session | Connection] = load.notes.setdefault(_own, WeakSet())
    return own


def _inner(session: Any) -> Any:
    return getattr(session, "sync_session", session)


def _current_task() -> asyncio.Task[Any] | None:
    with suppress(RuntimeError):
        return asyncio.current_task()
    return None


async def _remove(scope: ScopedRegistry[Any], key: object) -> None:
    if (session := scope.registry.pop(key, None)) is not None:
        await _close(_inner(session))


async def _release(session: Session, own: WeakSet[Session | Connection]) -> None:
    """One with writes is left open, since somebody may still mean to commit them."""
    left_open = session in own and session.in_transaction()
    if left_open and not Ledger.of(session).wrote and session._is_clean():
        await _close(session)


async def _close(session: Session) -> None:
    """A failure, which the pool logs, is not the loader's."""
    ledger = notes_of(session).get(Ledger)
    connections = [one() for one in ledger.transactions.values()] if ledger else []
    with suppress(Exception):
        if any(one and one.dialect.is_async for one in connections):
            await asyncio.shield(concurrency.greenlet_spawn(session.close))
        else:
            session.close()
