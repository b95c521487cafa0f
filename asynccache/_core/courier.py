"""The thread that probes a failed Redis and delivers queued invalidations.

It has an event loop of its own, because the application's may be gone by the time that Redis is
back, or, for synchronous callers, may never have existed. It runs only while it has work.
"""

import asyncio
import socket
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import Any, TypeAlias

from asynccache._core.pending import Pending
from asynccache._keys.names import EVERYTHING, is_implicit
from asynccache._redis.breaker import Breakers, Health
from asynccache._store.protocols import Backend, Store
from asynccache._support.errors import CacheError, CacheUnavailable, Misconfigured
from asynccache._support.events import log
from asynccache._support.tasks import in_groups

Chore: TypeAlias = Callable[[Store], Awaitable[object]]

_RETRY_AFTER = 0.2
_LINGER = 5.0
"""How long an idle courier keeps its connection for the next synchronous invalidation."""
_MAX_CHORES = 10_000


class _Loop(asyncio.SelectorEventLoop):
    async def getaddrinfo(self, host: Any, port: Any, **hints: Any) -> Any:
        # The default uses a thread pool, which refuses work once the interpreter is exiting.
        return socket.getaddrinfo(host, port, **hints)


class Courier:
    def __init__(
        self,
        backend: Backend,
        breakers: Breakers,
        pending: Pending,
        drop_copies: Callable[[Sequence[bytes]], None],
        timeout: float,
    ) -> None:
        self.patience = 2 * timeout + 0.5
        """Enough to finish an attempt, connect and make another."""
        self._backend = backend
        self._breakers = breakers
        self._pending = pending
        self._drop_copies = drop_copies
        self._chores: deque[tuple[Chore, float]] = deque(maxlen=_MAX_CHORES)
        self._state = threading.Condition()
        self._thread: threading.Thread | None = None
        self._woken = False
        self._retiring = False
        self._attempted = 0
        """The ticket up to which the latest attempt went."""
        self._failures: dict[bytes, CacheError] = {}
        """What it could not deliver."""

    def send(self, names: Sequence[bytes], doubt: float = 0.0) -> int:
        """Block the names in this process at once, and queue their deletion. Returns a ticket."""
        ticket = self._pending.add(names, doubt)
        self._drop_copies(names)
        self.wake()
        return ticket

    def send_later(self, names: Sequence[bytes], delay: float) -> None:
        self._pending.schedule(names, delay)
        self.wake()

    def retry(self, chore: Chore, within: float) -> None:
        """Try to free a lease or lock that an outage has orphaned, until it runs out anyway."""
        self._chores.append((chore, monotonic() + within))
        if self._breakers.health is Health.UP and not self._retiring:
            self.wake()

    def wake(self) -> None:
        with self._state:
            self._woken, self._retiring = True, False
            self._state.notify_all()
            if self._thread is None:
                self._thread = threading.Thread(target=self._main, name="asynccache", daemon=True)
                self._thread.start()

    def confirm(self, names: Sequence[bytes]) -> None:
        """Send, and block until delivered. While Redis is down it raises at once."""
        self._await(self.send(names), 0 if self._breakers.down else self.patience, names)

    def flush(self) -> None:
        """Make one more attempt at whatever is queued, and raise if any is left."""
        if self._pending.debts:
            self._await(self.send(()), self.patience, None)

    def _await(self, ticket: int, timeout: float, names: Sequence[bytes] | None) -> None:
        with self._state:
            attempted = self._state.wait_for(lambda: self._attempted >= ticket, timeout)
            failures = self._failures
        mine = failures if names is None else (*names, EVERYTHING)
        error = next(filter(None, map(failures.get, mine)), None)
        if isinstance(error, Misconfigured):
            raise Misconfigured(*error.args)
        if error or not attempted:
            raise CacheUnavailable(
                f"Redis has not confirmed {len(self._pending.debts)} invalidation(s), which stay "
                f"queued while this process lives. {error or 'It did not answer in time.'}"
            )

    def retire(self) -> threading.Thread | None:
        """Stop probing, and end as soon as nothing is queued. Returns the thread, to join."""
        with self._state:
            self._retiring = True
            self._state.notify_all()
            return self._thread

    def _main(self) -> None:
        with asyncio.Runner(loop_factory=_Loop) as runner:
            runner.run(self._work())

    async def _work(self) -> None:
        store = self._backend.open()
        try:
            while True:
                if self._breakers.health is not Health.UP:
                    await store.probe()
                await self._deliver(store)
                if self._chores and not self._breakers.down:
                    await self._do_chores(store)
                if not self._rest():
                    return
                await asyncio.sleep(0.001)  # Notices a connection that closed during the rest.
        finally:
            await store.aclose()

    def _rest(self) -> bool:
        """Wait for the next round. This blocks the loop, on which nothing else runs."""
        pending, breakers = self._pending, self._breakers
        with self._state:
            owing, broken = bool(pending.debts), breakers.health is not Health.UP
            # In an outage, new invalidations do not hasten the next attempt.
            idle = not (owing or pending.scheduled)
            self._state.wait_for(
                lambda: (
                    (self._woken and not (broken and breakers.down)) or (self._retiring and idle)
                ),
                min(_RETRY_AFTER if owing or broken else _LINGER, pending.next_due_in()),
            )
            woken, self._woken = self._woken, False
            if pending.debts or pending.scheduled:
                return True
            if not self._retiring and (woken or owing or broken):
                return True
            if self._retiring:
                breakers.reset()
            self._thread = None
            return False

    async def _deliver(self, store: Store) -> None:
        self._drop_copies(self._pending.fall_due())
        parcel = self._pending.parcel()
        # While a shard is down, repeating a `clear()` would only keep emptying the others.
        failures = {
            name: error
            for name, error in self._failures.items()
            if self._breakers.health is Health.DOWN
            and is_implicit(name)
            and name in parcel.debts
            and parcel.debts[name].ticket <= self._attempted
        }
        failures |= await store.entries.delete([n for n in parcel.debts if n not in failures])
        # A read that began before the delete must not leave a copy once the names are unblocked.
        self._drop_copies([name for name in parcel.debts if name not in failures])
        self._pending.delivered(parcel, failures)
        if (wrong := _misconfigured(failures)) and not _misconfigured(self._failures):
            log.error("Queued invalidations cannot be delivered: %s", wrong)
        with self._state:
            self._attempted, self._failures = parcel.ticket, failures
            self._state.notify_all()

    async def _do_chores(self, store: Store) -> None:
        async def do(item: tuple[Chore, float]) -> None:
            try:
                if monotonic() < item[1]:
                    await item[0](store)
            except CacheError:
                self._chores.append(item)

        await in_groups(do, [self._chores.popleft() for _ in range(len(self._chores))])


def _misconfigured(failures: dict[bytes, CacheError]) -> CacheError | None:
    error = next(iter(failures.values()), None)
    return error if isinstance(error, Misconfigured) else None
