"""One loop's connections to one primary."""

import asyncio
import functools
from collections.abc import Iterable
from typing import Any

from asynccache._redis.batch import Call
from asynccache._redis.breaker import Breaker
from asynccache._redis.connection import Locate
from asynccache._redis.faults import Refusal
from asynccache._redis.pipeline import Pipeline
from asynccache._support.errors import CacheError, CacheUnavailable

_COUNT_REPLICAS_EVERY = 1.0


@functools.cache
def _command(*words: bytes | int) -> Call:
    """The same object each time, so that a batch sends it once."""
    return Call(None, (), words)


class Shard:
    def __init__(
        self, locate: Locate, timeout: float, breaker: Breaker, *, clustered: bool = False
    ) -> None:
        self.breaker = breaker
        self.pipeline = Pipeline(locate, timeout, breaker, clustered=clustered)
        self.aside = Pipeline(locate, timeout, None, clustered=clustered)
        """For what must neither hold up `pipeline` nor heed the breaker. Connects on demand."""
        self._timeout = timeout

    async def run_replicated(self, call: Call) -> Any:
        """Run a call that writes, and raise unless every replica then has all writes so far."""
        pipeline = self.aside
        pipeline.server.require_sample(max_age=_COUNT_REPLICAS_EVERY)
        (reply,) = await pipeline.run([call])
        if not reply or type(reply) is Refusal or not (wanted := pipeline.server.replicas):
            return reply
        # WAIT counts only the writes of its own connection, and blocks that connection.
        connection, patience = pipeline.connections, max(1, int(self._timeout * 500))
        (confirmed,) = await pipeline.run([_command(b"WAIT", wanted, patience)])
        if confirmed < wanted:  # Perhaps one has left since they were counted.
            pipeline.server.require_sample(max_age=0)
            await pipeline.run([_command(b"PING")])
        if confirmed < pipeline.server.replicas or connection != pipeline.connections:
            raise CacheUnavailable(
                f"Only {confirmed} of the {wanted} replicas of Redis at {pipeline.address} "
                "confirmed the lock in time, so a failover could lose it. Mend or detach the rest."
            )
        return reply

    def shut_down(self) -> None:
        self.pipeline.shut_down()
        self.aside.shut_down()

    async def probe(self, call: Call) -> None:
        """Tell the breaker whether a call succeeds."""
        try:
            await self.aside.run([call])
        except CacheError as error:
            self.breaker.probed(error)
        else:  # A redirection counts too: the node is alive, and calls will follow it.
            if not (server := self.aside.server).is_replica:
                self.breaker.met(server)
            self.breaker.probed(None)


async def close_all(shards: Iterable[Shard]) -> None:
    attempts = [pipeline.close() for shard in shards for pipeline in (shard.pipeline, shard.aside)]
    await asyncio.gather(*filter(None, attempts), return_exceptions=True)
    await asyncio.sleep(0)  # The sockets close in the next turn.
