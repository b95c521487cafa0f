"""The Redis that a benchmark runs on, and the namespace that it stays inside."""

import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import redis

from tests.support.servers import start_redis


@dataclass(frozen=True)
class Address:
    """What a worker needs to know. Every key that it writes starts with `namespace:`."""

    url: str = field(repr=False)
    namespace: str = field(default_factory=lambda: f"bench-{secrets.token_hex(4)}")


class Site:
    """The parent process's view of the server, for bookkeeping."""

    def __init__(self, address: Address, client: redis.Redis, description: str) -> None:
        self.address = address
        self.description = description
        self.client = client

    @contextmanager
    def counting_commands(self) -> Iterator[Counter[str]]:
        """Fill a counter from the server's own, which include what scripts run inside it."""
        counts: Counter[str] = Counter()
        before = self._commands()
        yield counts
        counts += self._commands() - before - Counter(info=1)

    def keys_read(self) -> int:
        """Successful key look-ups since the server started."""
        return int(self.client.info("stats")["keyspace_hits"])

    def memory(self) -> int:
        """Bytes in the namespace's keys, by MEMORY USAGE."""
        total = 0
        for keys in self._pages():
            pipeline = self.client.pipeline(transaction=False)
            for key in keys:
                pipeline.memory_usage(key, samples=0)
            total += sum(size or 0 for size in pipeline.execute())
        return total

    def clean(self) -> None:
        """Delete the namespace's keys, and no others."""
        for keys in self._pages():
            self.client.delete(*keys)

    def _commands(self) -> Counter[str]:
        stats = self.client.info("commandstats")
        return Counter({name.removeprefix("cmdstat_"): row["calls"] for name, row in stats.items()})

    def _pages(self) -> Iterator[list[bytes | str]]:
        cursor = 0
        while True:
            cursor, keys = self.client.scan(cursor, f"{self.address.namespace}:*", count=2000)
            if keys:
                yield keys
            if cursor == 0:
                return


@contextmanager
def open_site(url: str | None) -> Iterator[Site]:
    """Use the server at `url`, or start one."""
    with ExitStack() as stack:
        if url is None:
            server = stack.enter_context(start_redis())
            site = Site(Address(server.url), server.client(), server.description)
        else:
            client = stack.enter_context(redis.Redis.from_url(url))
            version = client.info("server")["redis_version"]
            description = f"the given server, {version}; counters include its other clients"
            site = Site(Address(url), client, description)
            stack.callback(site.clean)
        yield site
