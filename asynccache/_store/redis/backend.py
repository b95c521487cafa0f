"""A namespace on Redis, and one loop's connections to it."""

import math

from asynccache._redis.batch import Call
from asynccache._redis.breaker import Breakers
from asynccache._redis.cluster import ClusterRouter
from asynccache._redis.endpoint import Target
from asynccache._redis.partitions import Directory
from asynccache._redis.router import Router, SingleRouter
from asynccache._redis.sentinel import SentinelRouter, Sentinels
from asynccache._redis.subscription import Subscription
from asynccache._store.protocols import Listener
from asynccache._store.redis.entries import RedisEntries
from asynccache._store.redis.examination import examine
from asynccache._store.redis.journal import Openings, RedisJournal
from asynccache._store.redis.leases import RedisLeases
from asynccache._store.redis.partitioned import PartitionedEntries
from asynccache._store.redis.scripts import Channels, script
from asynccache._support.events import Check

_PROBE = script(__name__, "probe")


class RedisBackend:
    def __init__(
        self,
        target: Target,
        namespace: str,
        timeout: float,
        trust_replicas: bool,
        breakers: Breakers,
    ) -> None:
        self.prefix = f"{namespace}:".encode()
        # Channels ignore the database number, so their names carry it.
        stem = b"%b{%d}:" % (self.prefix, target.db)
        self.channels = Channels(stem + b"wake", stem + b"drop")
        # A primary that is cut off from its cluster stops by itself, after 15 s by default.
        self.deposed_for = 30.0 if target.kind == "cluster" else math.inf
        self.openings = Openings()
        self._target = target
        self._timeout = timeout
        self._trust_replicas = trust_replicas
        self._breakers = breakers
        self._sentinels = Sentinels(target, timeout)
        self._directory = Directory(target, timeout, breakers)

    def open(self, *, drops: bool = False) -> "RedisStore":
        common = self.prefix, self._timeout, self._breakers
        if self._target.kind == "cluster":
            cluster = ClusterRouter(self._directory, *common)
            partitioned = PartitionedEntries(cluster, self.channels, self._trust_replicas)
            return RedisStore(self, cluster, partitioned, drops)
        if self._target.kind == "sentinel":
            router: Router = SentinelRouter(self._sentinels, *common)
        else:
            router = SingleRouter(self._target.endpoint, *common)
        entries = RedisEntries(router, self.channels, self._trust_replicas)
        return RedisStore(self, router, entries, drops)


class RedisStore:
    def __init__(
        self, backend: RedisBackend, router: Router, entries: RedisEntries, drops: bool
    ) -> None:
        self.channels = channels = backend.channels
        self.router = router
        self.prefix = backend.prefix
        self._drops = drops
        self._subscription: Subscription | None = None
        self._closed = False
        self.listeners: list[Listener] = []
        self.entries = entries
        self.journal = RedisJournal(router, entries.jobs, backend.openings)
        self.leases = RedisLeases(entries.jobs, self.journal, channels)

    def listen(self) -> None:
        if self._subscription:
            self._subscription.keep_alive()
        elif not self._closed:
            channels = self.channels if self._drops else [self.channels.wake]
            self._subscription = self.router.subscribe(channels, self._on_message, self._on_change)

    def _on_message(self, text: bytes) -> None:
        message, name = text[:1], text[1 + self.router.name_offset :]
        for listener in self.listeners:
            listener.on_message(message, name)

    def _on_change(self, up: bool) -> None:
        for listener in self.listeners:
            listener.on_subscription(up)

    async def probe(self) -> None:
        await self.router.probe(lambda: Call(_PROBE, (b"probe",), ()))

    async def examine(self) -> list[Check]:
        return await examine(self.router, self.channels)

    def shut_down(self) -> None:
        if self._subscription:
            self._subscription.shut_down()
        self.router.shut_down()

    async def aclose(self) -> None:
        self._closed = True
        if self._subscription:
            await self._subscription.aclose()
        await self.router.aclose()
