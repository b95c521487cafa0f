"""Running a script over many keys, with as few calls as the servers allow."""

import os
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple, TypeAlias

from asynccache._keys.names import Tags, is_implicit
from asynccache._redis.batch import MAX_BYTES, Call, Script, Words
from asynccache._redis.cluster import ClusterRouter
from asynccache._redis.faults import CrossSlot
from asynccache._redis.partitions import partition_of
from asynccache._redis.router import Router
from asynccache._store.redis.scripts import millis, script
from asynccache._support.errors import CacheError

Columns: TypeAlias = Sequence[Sequence[bytes | int]]

_STAMP = script(
    __name__,
    "stamp",
    preamble=lambda server, _: (server.epoch, int(server.promoted), os.urandom(8)),
    stores=True,
)


class Job(NamedTuple):
    """A script that takes rows, as columns of keys and of arguments, and replies for each row."""

    script: Script
    keys: Sequence[Sequence[bytes]]
    common: Words
    """The arguments that go before the columns."""
    args: Columns
    sizes: Sequence[int] = ()
    """The bytes in each row, where those may be many."""
    partitions: Sequence[int] | None = None
    """On a cluster, where each row lies. By default, with its first key."""
    last: bool = False


class Jobs:
    def __init__(self, router: Router, trust_replicas: bool) -> None:
        self._router = router
        self._trust_replicas = int(trust_replicas)
        self._clustered = isinstance(router, ClusterRouter)
        self._sharded = False
        """The one endpoint has shards behind it, and refuses a script whose keys lie apart."""

    async def run(self, *jobs: Job) -> list[list[Any]]:
        """For each job, the reply or the error of each row. It takes one round trip."""
        plans, sharded = list(map(self._plan, jobs)), self._sharded
        replies = iter(await self._router.run_each([call for plan in plans for call, _ in plan]))
        results = []
        for job, plan in zip(jobs, plans, strict=True):
            outcomes: list[Any] = [None] * len(job.keys[0])
            for (_, rows), reply in zip(plan, replies, strict=False):
                if isinstance(reply, CacheError):
                    reply = [reply] * len(rows)
                if len(plan) == 1:
                    outcomes = reply
                else:
                    for row, outcome in zip(rows, reply, strict=True):
                        outcomes[row] = outcome
            if not sharded and type(outcomes[0]) is CrossSlot:
                self._sharded = True
                (outcomes,) = await self.run(job)
            results.append(outcomes)
        return results

    async def stamp(
        self, names: Sequence[bytes], tags: Sequence[Tags], keeps: Iterable[float], *jobs: Job
    ) -> list[list[Any]]:
        """The joined tag versions of each entry, and then the outcomes of the `jobs`.

        Each distinct tag is stamped once. On a cluster, each partition has its own implicit tags.
        """
        kinds: Sequence[Any] = tags
        if self._clustered:
            kinds = list(zip(map(partition_of, names), tags, strict=True))
        longest: dict[Any, float] = {}
        for kind, keep in zip(kinds, keeps, strict=False):
            if keep > longest.get(kind, 0):
                longest[kind] = keep
        wanted: dict[tuple[int, bytes], float] = {}
        places = {}
        for kind, keep in longest.items():
            places[kind] = _places(*kind) if self._clustered else [(0, tag) for tag in kind.names]
            for place in places[kind]:
                wanted[place] = max(keep, wanted.get(place, 0))
        partitions, keys = zip(*wanted, strict=True)
        lives = list(map(millis, wanted.values()))
        stamp = Job(_STAMP, [keys], (self._trust_replicas,), [lives], (), partitions)

        stamped, *results = await self.run(stamp, *jobs)
        found = dict(zip(wanted, stamped, strict=True))
        joined = {kind: _join(list(map(found.get, its))) for kind, its in places.items()}
        return [list(map(joined.get, kinds)), *results]

    def _plan(self, job: Job) -> list[tuple[Call, Sequence[int]]]:
        """The calls that make up a job, each with the numbers of its rows."""
        names, size = job.keys[0], sum(job.sizes)
        homes: Iterable[Hashable]
        if self._clustered:
            homes = job.partitions or map(partition_of, names)
        elif self._sharded:
            homes = names
        elif size > MAX_BYTES:
            homes = repeat(None, len(names))
        else:
            keys, args = (*chain(*job.keys),), (*job.common, *chain(*job.args))
            return [(Call(job.script, keys, args, None, b"", size, job.last), range(len(names)))]

        groups: dict[tuple[Hashable, int], list[int]] = {}
        size = 0
        for row, home in enumerate(homes):
            size += job.sizes[row] if job.sizes else 0
            groups.setdefault((home, size // MAX_BYTES), []).append(row)
        return [(_call(job, rows, home), rows) for (home, _), rows in groups.items()]


def _places(home: int, tags: Tags) -> list[tuple[int, bytes]]:
    return [(home if is_implicit(tag) else partition_of(tag), tag) for tag in tags.names]


def _call(job: Job, rows: Sequence[int], home: Any) -> Call:
    keys = [column[row] for column in job.keys for row in rows]
    args = [column[row] for column in job.args for row in rows]
    size = sum(job.sizes[row] for row in rows) if job.sizes else 0
    return Call(job.script, (*keys,), (*job.common, *args), home, size=size)


def _join(versions: list[Any]) -> bytes | CacheError:
    for version in versions:
        if isinstance(version, CacheError):
            return version
    return b"".join(versions)
