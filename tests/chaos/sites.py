"""The three deployments, and the faults that befall their servers."""

import itertools
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import ClassVar

import redis
from redis.crc import key_slot

from tests.chaos.history import Harm
from tests.support.servers import HOST, RedisServer, start_redis
from tests.support.topologies import (
    SERVICE,
    command,
    in_sync,
    start_cluster,
    start_sentinel,
    wait_for,
)

_DETECTION_MS = 1000
_COLD_OUTAGE = Harm.OUTAGE | Harm.ENTRIES
"""Replicas had confirmed the locks, so those survive."""
_EVERYTHING = _COLD_OUTAGE | Harm.LOCKS


class Single:
    """Each fault is the method of its name. `mend` follows it, and makes the deployment whole."""

    HARM: ClassVar = {
        "restart": _EVERYTHING,
        "freeze-server": Harm.OUTAGE,
        "evict": _EVERYTHING,
        "fill-memory": Harm.OUTAGE,
        "read-only": _COLD_OUTAGE,
    }

    def __init__(self, stack: ExitStack) -> None:
        server = stack.enter_context(start_redis(local=True))
        self.url, self.shards, self.others = server.url, [[server]], []

    @property
    def servers(self) -> list[RedisServer]:
        return [server for shard in self.shards for server in shard]

    def primaries(self) -> list[RedisServer]:
        return [server for server in self.servers if _is_primary(server)]

    def inflict(self, name: str, seconds: float, chance: random.Random) -> None:
        self.mend()  # A busy machine can bring about a failover of its own.
        self._chance = chance
        shard = chance.choice(self.shards)
        primary, *replicas = sorted(shard, key=_is_primary, reverse=True)
        getattr(self, name.replace("-", "_"))(seconds, primary, *replicas)
        self.mend()

    def mend(self) -> None:
        wait_for(self._whole, "the deployment is whole")

    def _whole(self) -> bool:
        return _is_primary(self.servers[0])

    def restart(self, seconds: float, primary: RedisServer, *_: RedisServer) -> None:
        """From a snapshot, too quickly for a failover."""
        wait_for(lambda: command(primary, "SAVE"), "a snapshot is saved")
        time.sleep(seconds / 2)
        primary.restart()

    def freeze_server(self, seconds: float, primary: RedisServer, *_: RedisServer) -> None:
        with _frozen(primary):
            time.sleep(seconds)

    def evict(self, seconds: float, primary: RedisServer, *_: RedisServer) -> None:
        used = int(_info(primary, "memory")["used_memory"])
        with (
            _configured(primary, "maxmemory-policy", "allkeys-random"),
            _configured(primary, "maxmemory", used - 50_000),
        ):
            time.sleep(seconds / 4)

    def fill_memory(self, seconds: float, primary: RedisServer, *_: RedisServer) -> None:
        with _configured(primary, "maxmemory", 1):
            time.sleep(seconds / 2)

    def read_only(self, seconds: float, primary: RedisServer) -> None:
        """As its own replica, it never gets in sync and keeps its data."""
        command(primary, "REPLICAOF", HOST, primary.port)
        time.sleep(seconds / 2)
        command(primary, "REPLICAOF", "NO", "ONE")


class _Replicated(Single):
    HARM: ClassVar = {
        "crash": _COLD_OUTAGE,
        "depose": _EVERYTHING,
        "promote-laggard": _COLD_OUTAGE,
        "freeze-primary": _COLD_OUTAGE,
        "restart-replica": Harm.OUTAGE,
    } | {name: harm for name, harm in Single.HARM.items() if name != "read-only"}

    def _promote(self, replica: RedisServer) -> None:
        """By hand, without the old primary's consent."""
        raise NotImplementedError

    def _key_on(self, primary: RedisServer) -> str:
        return "ballast"

    def crash(self, _: float, primary: RedisServer, replica: RedisServer) -> None:
        primary.kill()
        wait_for(lambda: _is_primary(replica), "the replica has taken over")
        time.sleep(0.3)
        primary.restart()

    def freeze_primary(self, _: float, primary: RedisServer, replica: RedisServer) -> None:
        """Until it is replaced, so that it wakes up deposed."""
        with _frozen(primary):
            wait_for(lambda: _is_primary(replica), "the replica has taken over")
            time.sleep(0.3)

    def depose(self, seconds: float, _: RedisServer, replica: RedisServer) -> None:
        self._promote(replica)
        time.sleep(seconds / 2)

    def promote_laggard(self, _: float, primary: RedisServer, replica: RedisServer) -> None:
        """The ballast fills the sockets between them, so later writes die with the primary."""
        with _frozen(replica):
            command(primary, "SET", self._key_on(primary), bytes(16 * 2**20), "PX", 1)
            time.sleep(0.6)
            primary.kill()
        self._promote(replica)
        time.sleep(0.5)
        primary.restart()

    def restart_replica(self, seconds: float, _: RedisServer, replica: RedisServer) -> None:
        replica.kill()
        time.sleep(seconds / 2)
        replica.restart()

    def _replicating(self) -> bool:
        for shard in self.shards:
            primary, replica = sorted(shard, key=_is_primary, reverse=True)
            online = "state=online" in _info(primary, "replication").get("slave0", "")
            if not (_is_primary(primary) and online and in_sync(replica)):
                return False
        return True


class Sentinel(_Replicated):
    HARM: ClassVar = _Replicated.HARM | {"restart-sentinel": Harm.NONE}

    def __init__(self, stack: ExitStack) -> None:
        setup = stack.enter_context(start_sentinel(down_after_ms=_DETECTION_MS))
        self.url, self.shards, self.others = setup.url, [setup.servers], setup.sentinels

    def _promote(self, replica: RedisServer) -> None:
        words = "SENTINEL", "FAILOVER", SERVICE
        wait_for(lambda: _is_primary(replica) or not command(self.others[0], *words), "it leads")

    def restart_sentinel(self, seconds: float, *_: RedisServer) -> None:
        (sentinel := self._chance.choice(self.others)).kill()
        time.sleep(seconds / 2)
        sentinel.restart()

    def _whole(self) -> bool:
        replies = [command(sentinel, "SENTINEL", "MASTER", SERVICE) for sentinel in self.others]
        views = [dict(zip(reply[::2], reply[1::2], strict=True)) for reply in replies]
        port = int(views[0]["port"])
        if any((view["flags"], int(view["port"])) != ("master", port) for view in views):
            return False
        primary, replica = sorted(self.servers, key=lambda server: server.port != port)
        if _is_primary(primary) and _is_primary(replica):  # Sentinel would take 8 s to do this.
            command(replica, "REPLICAOF", HOST, port)
            command(replica, "CONFIG", "REWRITE")
        return _is_primary(primary) and self._replicating()


class Cluster(_Replicated):
    HARM: ClassVar = {"reshard": Harm.ENTRIES, "switch-over": _COLD_OUTAGE} | _Replicated.HARM

    def __init__(self, stack: ExitStack) -> None:
        # A replica that has never been sent anything does not stand for election.
        beat = "--repl-ping-replica-period", "1"
        started = start_cluster(*beat, replicas=True, node_timeout_ms=_DETECTION_MS)
        self._setup = setup = stack.enter_context(started)
        self.url, self.others = setup.url, []
        self.shards = [list(pair) for pair in zip(setup.servers, setup.servers[3:], strict=False)]

    def _promote(self, replica: RedisServer) -> None:
        self._fail_over(replica, "TAKEOVER")

    def switch_over(self, _: float, __: RedisServer, replica: RedisServer) -> None:
        self._fail_over(replica)

    def _fail_over(self, replica: RedisServer, *how: str) -> None:
        def done() -> bool:
            if not _is_primary(replica):
                command(replica, "CLUSTER", "FAILOVER", *how)
                time.sleep(0.3)
            return _is_primary(replica)

        wait_for(done, "the replica has taken over")

    def _key_on(self, primary: RedisServer) -> str:
        own = [slots for slots, owner in self._setup.slots(primary).items() if owner is primary]
        keys = (f"ballast{number}" for number in itertools.count())
        return next(key for key in keys if any(key_slot(key.encode()) in slots for slots in own))

    def reshard(self, _: float, source: RedisServer, __: RedisServer) -> None:
        """Moves slots that are in use."""
        target = self._chance.choice([each for each in self.primaries() if each is not source])
        for _ in range(20):
            if key := command(source, "RANDOMKEY"):
                self._setup.move_slot(key_slot(key.encode()), source, target)

    def _whole(self) -> bool:
        maps = [self._setup.slots(server) for server in self.servers]
        return (
            all(each == maps[0] for each in maps)
            and all("state:ok" in command(each, "CLUSTER", "INFO") for each in self.servers)
            and not any("fail" in command(each, "CLUSTER", "NODES") for each in self.servers)
            and self._replicating()
        )


TOPOLOGIES = {"single": Single, "sentinel": Sentinel, "cluster": Cluster}


def tell_all(site: Single, *words: str) -> None:
    """Every server that answers: another fault may be under way."""
    for server in site.servers:
        with suppress(redis.RedisError):
            command(server, *words)


def _is_primary(server: RedisServer) -> bool:
    return command(server, "ROLE")[0] == "master"


def _info(server: RedisServer, section: str) -> dict[str, str]:
    lines = command(server, "INFO", section).splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


@contextmanager
def _frozen(server: RedisServer) -> Iterator[None]:
    server.freeze()
    try:
        yield
    finally:
        server.thaw()


@contextmanager
def _configured(server: RedisServer, name: str, value: object) -> Iterator[None]:
    _, before = command(server, "CONFIG", "GET", name)
    command(server, "CONFIG", "SET", name, value)
    try:
        yield
    finally:
        command(server, "CONFIG", "SET", name, before)
