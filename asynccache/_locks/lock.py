"""The lock that users hold."""

import asyncio
import functools
import inspect
import sys
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from time import perf_counter
from types import TracebackType
from typing import Any, Self, TypeVar, cast

from asynccache._keys.binding import Parameters, signature_of
from asynccache._keys.names import stored_name
from asynccache._keys.template import Template
from asynccache._locks.hold import Granter, Hold, Terms
from asynccache._support.errors import CacheError, LockLost, LockTimeout
from asynccache._support.events import Meter

F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])


def _counts_as_async(function: F) -> F:
    """Make `inspect`, and so task runners, take a `def` that returns a coroutine for async."""
    if sys.version_info >= (3, 12):
        return inspect.markcoroutinefunction(function)
    # In 3.11 this flag only describes the code: an instruction in it is what makes a coroutine.
    code = function.__code__
    function.__code__ = code.replace(co_flags=code.co_flags | inspect.CO_COROUTINE)
    return function


@dataclass(frozen=True)
class Locksmith:
    """What all locks of one `Cache` or `Redlock` have in common."""

    granter: Callable[[], Granter]
    meter: Meter
    holds: dict[tuple[bytes, asyncio.Task[Any]], Hold] = field(default_factory=dict)

    def forget(self, hold: Hold) -> None:
        key = hold.grant.name, hold.owner
        if self.holds.get(key) is hold:  # A lost hold may have a successor already.
            del self.holds[key]


class Lock:
    """A lock across processes. Use it with `async with`, or as a decorator.

    A hold belongs to a task, not to this object: that task may take the lock again, and no other
    can release it. If it is lost, the body of `async with` is cancelled and `LockLost` is raised.
    """

    def __init__(self, smith: Locksmith, name: str, terms: Terms) -> None:
        self.name = name
        self._smith = smith
        self._stored = stored_name(b"k", name)
        self._terms = terms
        self._blocks: list[tuple[Hold, asyncio.Timeout]] = []
        """The `async with` blocks on this object that have been entered and not yet left."""

    @property
    def token(self) -> int:
        """The fencing token of this task's hold: greater than that of every earlier hold."""
        if (fence := self._hold(_task()).grant.fence) is None:
            raise CacheError("A Redlock has no fencing token. Use cache.lock(...) for one.")
        return fence

    # These two note their caller at once, as `wait_for` or `shield` may run them in another task.

    @_counts_as_async
    def acquire(self) -> Coroutine[Any, Any, None]:
        """Wait for the lock. Raises `LockTimeout` after `wait`, or `CacheUnavailable`."""
        return self._acquire_for(_task_if_any())

    @_counts_as_async
    def release(self) -> Coroutine[Any, Any, None]:
        """Raises `LockLost` if it was lost meanwhile. If Redis is down, it is left to run out."""
        return self._release(_task_if_any())

    async def locked(self) -> bool:
        """Whether anyone holds it."""
        return await self._smith.granter().holder(self._stored) is not None

    async def owned(self) -> bool:
        """Whether this task holds it, according to Redis."""
        hold = self._smith.holds.get((self._stored, _task()))
        if hold is None or hold.loss():
            return False
        return await hold.granter.holder(self._stored) == hold.grant.token and not hold.loss()

    async def __aenter__(self) -> Self:
        hold = await self._acquire(None)
        guard = await asyncio.Timeout(None).__aenter__()
        hold.guards.append(guard)
        self._blocks.append((hold, guard))
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        hold, guard = self._end_block()
        passing = error is not None and not isinstance(error, Exception)
        try:
            await guard.__aexit__(kind, error, traceback)
        except TimeoutError:  # The cancellation was this guard's own, and ends here.
            passing = False
        loss = await self._leave(hold)
        if loss and not passing and not isinstance(error, LockLost):
            raise loss from error

    def __call__(self, function: F) -> F:
        """Hold the lock during each call. Its name is then a template, as in `"order:{id}"`."""
        if isinstance(function, classmethod | staticmethod):
            return cast(F, function.__class__(self(function.__func__)))
        if not inspect.iscoroutinefunction(function):
            raise TypeError("A lock can decorate only an `async def` function")
        parameters = Parameters(function.__qualname__, signature_of(function))
        render = Template(self.name, exact=False).bind(parameters.names)

        @functools.wraps(function)
        async def locked(*args: Any, **kwargs: Any) -> Any:
            name = render(parameters.values_of(*args, **kwargs))
            async with Lock(self._smith, name, self._terms):
                return await function(*args, **kwargs)

        return cast(F, locked)

    def __repr__(self) -> str:
        return f"<Lock {self.name!r}>"

    async def _acquire_for(self, owner: asyncio.Task[Any] | None) -> None:
        await self._acquire(owner)

    async def _acquire(self, owner: asyncio.Task[Any] | None) -> Hold:
        smith, terms, running = self._smith, self._terms, _task()
        if hold := smith.holds.get((self._stored, running)):
            if loss := hold.loss():
                raise loss
            hold.depth += 1
            return hold
        granter, started = smith.granter(), perf_counter()
        smith.meter.record("lock_wait")
        try:
            grant = await granter.acquire(self._stored, terms.lease, terms.wait)
            if grant is None:
                raise LockTimeout(f"The lock was not free within wait ({terms.wait:g} s)")
        except BaseException as error:
            smith.meter.record("lock_failed", perf_counter() - started, error)
            raise
        owner = owner or running
        hold = Hold(granter, grant, terms, owner, smith.meter, smith.forget)
        smith.holds[self._stored, owner] = hold
        smith.meter.record("lock_acquired", perf_counter() - started)
        return hold

    async def _release(self, owner: asyncio.Task[Any] | None) -> None:
        hold = self._hold(owner or _task())
        if hold.depth <= len(hold.guards):
            raise RuntimeError("This hold ends with its `async with`; do not release() it inside")
        if loss := await self._leave(hold):
            raise loss

    def _end_block(self) -> tuple[Hold, asyncio.Timeout]:
        """This task's innermost block, or else the oldest.

        The block of an async generator that was dropped ends in whichever task finalizes it.
        """
        blocks = self._blocks.copy()
        if len(blocks) > 1:
            task = _task()
            blocks = [block for block in reversed(blocks) if block[0].owner is task] or blocks
        hold, guard = block = blocks[0]
        self._blocks.remove(block)
        hold.guards.remove(guard)
        return hold, guard

    async def _leave(self, hold: Hold) -> LockLost | None:
        hold.depth -= 1
        return hold.loss() if hold.depth else await hold.release()

    def _hold(self, task: asyncio.Task[Any]) -> Hold:
        if hold := self._smith.holds.get((self._stored, task)):
            return hold
        raise RuntimeError(
            "This task does not hold the lock. A hold belongs to the task that acquired it: "
            "release it there, and pass lock.token to other tasks as a value."
        )


def _task_if_any() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # No loop runs yet, as in `asyncio.run(lock.acquire())`.
        return None


def _task() -> asyncio.Task[Any]:
    if task := asyncio.current_task():
        return task
    raise RuntimeError("A lock must be used from a task")
