"""The rows without asynccache: caching as it is usually written by hand, on redis-py."""

import asyncio
import secrets
from contextlib import suppress

import orjson
import redis.asyncio

from benchmarks.harness.origin import LONG_TTL, Origin, Record
from benchmarks.harness.site import Address

POOL_SIZE = 100
POLL_SECONDS = 0.05
_UNLOCK = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"


class Textbook:
    """Callers queue for `POOL_SIZE` connections, redis-py's default, and never time out."""

    def __init__(self, address: Address, origin: Origin, lock_seconds: int = 60) -> None:
        self._lock_seconds = lock_seconds
        self._prefix = f"{address.namespace}:textbook:"
        self._origin = origin
        # A semaphore in front of the plain pool, which would raise when it runs out.
        self._slots = asyncio.Semaphore(POOL_SIZE)
        self._client = redis.asyncio.Redis.from_url(
            address.url, max_connections=POOL_SIZE, socket_timeout=None
        )

    async def get(self, id: int) -> Record | None:
        async with self._slots:
            data = await self._client.get(f"{self._prefix}{id}")
        return None if data is None else orjson.loads(data)

    async def put(self, value: Record, ttl: float = LONG_TTL) -> None:
        key = f"{self._prefix}{value['id']}"
        async with self._slots:
            await self._client.set(key, orjson.dumps(value), px=round(ttl * 1000))

    async def cache_aside(self, id: int) -> Record:
        """Read; on a miss, query and store."""
        if (value := await self.get(id)) is None:
            value = await self._origin.query(id)
            await self.put(value)
        return value

    async def cache_aside_or_origin(self, id: int) -> Record:
        """The same, but go to the origin when Redis fails."""
        try:
            value = await self.get(id)
        except (redis.ConnectionError, redis.TimeoutError):
            return await self._origin.query(id)
        if value is None:
            value = await self._origin.query(id)
            with suppress(redis.ConnectionError, redis.TimeoutError):
                await self.put(value)
        return value

    async def mutex(self, id: int) -> Record:
        """On a miss, the winner of SET NX looks again and loads. The others poll."""
        lock = f"{self._prefix}{id}:lock"
        while (value := await self.get(id)) is None:
            token = secrets.token_hex(8)
            async with self._slots:
                won = await self._client.set(lock, token, nx=True, ex=self._lock_seconds)
            if won:
                try:
                    return await self.cache_aside(id)
                finally:
                    async with self._slots:
                        await self._client.eval(_UNLOCK, 1, lock, token)
            await asyncio.sleep(POLL_SECONDS)
        return value

    async def aclose(self) -> None:
        await self._client.aclose()
