"""As `tests.helpers`, for threads."""

import threading
import time
from queue import SimpleQueue

from asynccache._core.waiters import State
from asynccache._support.loop_thread import own


class Origin:
    """A database with one versioned row, whose queries block while a test holds them."""

    def __init__(self):
        self.version = 1
        self.threads = []
        self._holding = False
        self._held = SimpleQueue()

    @property
    def loads(self):
        return len(self.threads)

    def query(self, *args):
        self.threads.append(threading.current_thread())
        seen, holding, self._holding = self.version, self._holding, False
        if holding:
            self._held.put(gate := threading.Event())
            assert gate.wait(30)
        return seen

    def running(self, threads, call):
        """Start `call`, and return its future and the gate of its query once that is held."""
        self._holding = True
        return threads.submit(call), self._held.get(timeout=10)


def cached_row(cache, origin, ttl=60, **options):
    @cache.cached(ttl, key="row:{id}", **options)
    def row(id: int = 1) -> int:
        return origin.query(id)

    return row


def until(condition, timeout=10):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.002)


def own_engine(cache):
    return own.call(cache._lifetime.engine)


def waits_for_a_lease(cache):
    table = own_engine(cache).table
    return own.call(lambda: any(it.state is State.WAITING and it.waiters for it in table.loads))


def is_free(cache, name):
    return not cache.lock(name).sync.locked()
