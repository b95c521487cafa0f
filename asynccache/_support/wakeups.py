"""Tasks that sleep until something with a given name is announced."""

import asyncio

from asynccache._support.tasks import resolve


class Wakeups:
    """The sleepers of one loop.

    Watch first, then look, then sleep: news that comes between the look and the sleep is kept.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._watchers: dict[bytes, list[asyncio.Future[bytes]]] = {}

    def watch(self, name: bytes) -> asyncio.Future[bytes]:
        """A future for the next news about `name`. Always `unwatch` it."""
        news: asyncio.Future[bytes] = asyncio.Future(loop=self._loop)
        self._watchers.setdefault(name, []).append(news)
        return news

    def unwatch(self, name: bytes, news: asyncio.Future[bytes]) -> None:
        (watchers := self._watchers[name]).remove(news)
        if not watchers:
            del self._watchers[name]

    async def sleep(self, news: asyncio.Future[bytes], timeout: float) -> bytes:
        """The news, or nothing after `timeout`."""
        timer = self._loop.call_later(timeout, resolve, news, b"")
        try:
            return await news
        finally:
            timer.cancel()

    def announce(self, name: bytes, news: bytes) -> None:
        for watcher in self._watchers.get(name, ()):
            resolve(watcher, news)

    def wake_all(self) -> None:
        """Have everyone look again, because news may have been lost."""
        for name in self._watchers:
            self.announce(name, b"")
