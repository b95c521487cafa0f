"""Deployments that tests break and mend, so that they need not start one each.

Their failure detectors are slow until a test wants an automatic failover. The methods block, so
async tests call them in a thread.
"""

from contextlib import suppress

import redis
from redis.crc import key_slot

from asynccache._keys.names import stored_name
from asynccache._redis.partitions import hash_tags, partition_of
from tests.support.servers import HOST, NoRedis
from tests.support.topologies import SERVICE, command, in_sync, wait_for

PATIENT_MS = 60_000
_MORE_THAN_SOCKETS_HOLD = 48 << 20


def slot_of(text):
    """That of a key, tag, lock or filter of this name."""
    return key_slot(hash_tags()[partition_of(stored_name(b"v", text))])


def cut_off(replica):
    """It keeps what it has, and cannot log in to its primary to get more."""
    command(replica, "CONFIG", "SET", "masterauth", "wrong")
    command(replica, "CLIENT", "KILL", "TYPE", "master")


def caught_up(primary):
    with redis.Redis(HOST, primary.port, protocol=2) as client:
        client.eval("return redis.call('PUBLISH', 'caught-up', '')", 0)
        offset = client.info("replication")["master_repl_offset"]
        client.wait(1, 1)  # Has the replica report at once.
        wait_for(lambda: client.info("replication")["slave0"]["offset"] >= offset, "it caught up")


class Rig:
    def __init__(self, setup):
        self.setup = setup
        self.url = setup.url
        self.dead, self.frozen = set(), set()

    def kill(self, server):
        self.dead.add(server)
        server.kill()

    def freeze(self, server):
        self.frozen.add(server)
        server.freeze()

    def thaw(self, server):
        self.frozen.remove(server)
        server.thaw()

    def restart(self, server):
        server.restart()
        self.dead.discard(server)

    def living(self, servers):
        return [server for server in servers if server not in self.dead | self.frozen]

    def stall(self, primary):
        """Its replica stays connected, and whatever is written next dies with the primary."""
        self.freeze(replica := self.replica_of(primary))
        name = self.name_on(primary, "filler")
        key = hash_tags()[partition_of(stored_name(b"v", name))]
        with redis.Redis(HOST, primary.port, protocol=2) as client:
            for _ in range(_MORE_THAN_SOCKETS_HOLD >> 20):
                client.set(key, bytes(1 << 20), px=1000)
        return replica

    def name_on(self, primary, stem="row:"):
        return next(name for n in range(1000) if self.primary_of(name := f"{stem}{n}") is primary)

    def fail_over(self, primary, fault):
        """By hand, or automatically after a "kill" or a "freeze". Returns the new primary."""
        replica = self.replica_of(primary)
        if fault == "manual":
            self.promote(replica)
        else:
            self._detect_within(500)
            getattr(self, fault)(primary)
            wait_for(lambda: replica in self.primaries(), "its replica has taken over")
        return replica

    def mend(self):
        for server in self.frozen.copy():
            self.thaw(server)
        for server in self.dead.copy():
            self.restart(server)
        for server in self.setup.servers:
            command(server, "CONFIG", "SET", "masterauth", "")
        self._settle()
        self._detect_within(PATIENT_MS)


class SentinelRig(Rig):
    def primaries(self):
        return [self.setup.primary()]

    def primary_of(self, text):
        return self.setup.primary()

    def replica_of(self, primary):
        return next(server for server in self.setup.servers if server is not primary)

    def promote(self, replica):
        assert self.setup.fail_over() is replica

    def _detect_within(self, ms):
        for sentinel in self.setup.sentinels:
            command(sentinel, "SENTINEL", "SET", SERVICE, "down-after-milliseconds", ms)
            command(sentinel, "SENTINEL", "SET", SERVICE, "failover-timeout", max(ms, 3000))

    def _settle(self):
        self._detect_within(PATIENT_MS)
        primary = self.setup.primary()

        def agrees(sentinel):
            state = command(sentinel, "SENTINEL", "MASTER", SERVICE)
            state = dict(zip(state[::2], state[1::2], strict=True))
            return (state["flags"], state["port"]) == ("master", str(primary.port))

        wait_for(lambda: all(map(agrees, self.setup.sentinels)), "the Sentinels agree")
        # A Sentinel that has not seen the replica as one since it was a primary would undo its
        # next promotion. Redis 6.2 lacks this command, and is left to `fail_over`'s retry.
        for sentinel in self.setup.sentinels[1:]:
            with suppress(redis.ResponseError):
                command(sentinel, "SENTINEL", "DEBUG", "INFO-PERIOD", 100)
        # They would do this themselves, in ten seconds.
        command(replica := self.replica_of(primary), "REPLICAOF", HOST, primary.port)
        wait_for(lambda: in_sync(replica), "the replica is in sync")
        caught_up(primary)


class ClusterRig(Rig):
    def slots(self):
        return self.setup.slots(self.living(self.setup.servers)[0])

    def primaries(self):
        return list(dict.fromkeys(self.slots().values()))

    def primary_of(self, text):
        slot = slot_of(text)
        return next(server for slots, server in self.slots().items() if slot in slots)

    def replica_of(self, primary):
        table = command(self.living(self.setup.servers)[0], "CLUSTER", "SLOTS")
        port = next(members[1][1] for _, _, *members in table if members[0][1] == primary.port)
        return next(server for server in self.setup.servers if server.port == port)

    def promote(self, replica):
        """In step with its primary if that can be, else by force."""
        how = () if in_sync(replica) and not (self.dead or self.frozen) else ("TAKEOVER",)

        def has_taken_over():
            command(replica, "CLUSTER", "FAILOVER", *how)
            with suppress(NoRedis):
                wait_for(lambda: replica in self.primaries(), "it has taken over", timeout=6)
            return replica in self.primaries()

        if not how:  # Nodes vote once for a primary's successor in twice this time.
            self._detect_within(1000)
        wait_for(lambda: replica in self.primaries() or has_taken_over(), "it has taken over")
        wait_for(self._agree, "all nodes know of it")
        self._detect_within(PATIENT_MS)

    def move(self, text, target):
        self.setup.move_slot(slot_of(text), self.primary_of(text), target)
        wait_for(self._agree, "all nodes know of the move")

    def _agree(self):
        tables = [self.setup.slots(server) for server in self.living(self.setup.servers)]
        return all(table == tables[0] for table in tables)

    def _detect_within(self, ms):
        for server in self.living(self.setup.servers):
            command(server, "CONFIG", "SET", "cluster-node-timeout", ms)

    def _settle(self):
        self._detect_within(1000)  # It also sets the pace of their gossip.
        servers = self.setup.servers

        def whole(server):
            table = command(server, "CLUSTER", "SLOTS")
            listed = {port for _, _, *members in table for _, port, *_ in members}
            ok = "cluster_state:ok" in command(server, "CLUSTER", "INFO")
            return ok and len(listed) == len(servers)

        def settled():
            replicas = set(servers) - set(self.primaries())
            if not all(map(in_sync, replicas)):
                return False
            for primary in self.primaries():
                command(primary, "FLUSHALL")  # A replica is listed once it has had a write.
            return self._agree() and all(map(whole, servers))

        wait_for(settled, "the cluster is whole")
