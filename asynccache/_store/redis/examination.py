"""Checking that the servers suit the cache. It changes nothing but a scratch key."""

import asyncio
import statistics
from time import perf_counter

from asynccache._redis.batch import Call
from asynccache._redis.pipeline import Pipeline
from asynccache._redis.router import Router
from asynccache._store.redis.scripts import Channels, script
from asynccache._support.errors import CacheError
from asynccache._support.events import Check

_PERMISSIONS = script(__name__, "permissions")
_OLDEST = (6, 2)
_SLOW = 0.005
_PINGS = 20
_SUBSCRIPTION_PATIENCE = 2.0


async def examine(router: Router, channels: Channels) -> list[Check]:
    checks: list[Check] = []
    try:
        for shard in await router.shards():
            try:
                checks += await _server(shard.aside)
            except CacheError as error:
                checks.append(Check("connection", "error", str(error)))
        if not any(check.subject == "connection" and check.verdict != "ok" for check in checks):
            checks += [await _permissions(router, channels), await _messages(router, channels)]
    except CacheError as error:
        checks.append(Check("connection", "error", str(error)))
    return checks


async def _server(pipeline: Pipeline) -> list[Check]:
    times = []
    for _ in range(_PINGS):
        started = perf_counter()
        await pipeline.run([Call(None, (), (b"PING",))])
        times.append(perf_counter() - started)
    at, latency = pipeline.address, statistics.median(times)
    checks = [
        Check("connection", "ok", f"{at} is a primary with {pipeline.server.replicas} replica(s)"),
        Check(
            "latency",
            "ok" if latency < _SLOW else "warning",
            f"{at} answers in {latency * 1000:.2f} ms, the median of {_PINGS} pings",
        ),
    ]
    if not pipeline.server.run_id:
        detail = f"{at} does not answer INFO, so restarts and replicas go unnoticed. Allow it."
        return [*checks, Check("permissions", "warning", detail)]
    (info,) = await pipeline.run([Call(None, (), (b"INFO",))])
    facts = dict(line.split(":", 1) for line in info.decode().splitlines() if ":" in line)
    return [*checks, _version(at, facts), _eviction(at, facts)]


def _version(at: str, facts: dict[str, str]) -> Check:
    if valkey := facts.get("valkey_version"):
        return Check("version", "ok", f"{at} runs Valkey {valkey}")
    version = facts["redis_version"]
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        return Check("version", "error", f"{at} runs Redis {version}. Upgrade to 6.2 or later.")
    return Check("version", "ok", f"{at} runs Redis {version}")


def _eviction(at: str, facts: dict[str, str]) -> Check:
    policy = facts.get("maxmemory_policy", "noeviction")
    if policy == "noeviction" or facts.get("maxmemory") == "0":
        return Check("eviction", "ok", f"{at} evicts nothing")
    return Check(
        "eviction",
        "warning",
        f"{at} has maxmemory-policy {policy}. That is safe for entries, but when memory is full it "
        "can evict a lock that is held. Keep locks on a server with noeviction.",
    )


async def _permissions(router: Router, channels: Channels) -> Check:
    (refused,) = await router.run([Call(_PERMISSIONS, (b"probe",), channels)])
    await router.read(b"probe", {})
    if refused:
        return Check("permissions", "error", f"Redis refuses {b'; '.join(refused).decode()}")
    return Check("permissions", "ok", "the namespace's keys can be read and written by scripts")


async def _messages(router: Router, channels: Channels) -> Check:
    subscribed = asyncio.Event()
    subscription = router.subscribe(channels, lambda _: None, lambda _: subscribed.set())
    try:
        await asyncio.wait_for(subscribed.wait(), _SUBSCRIPTION_PATIENCE)
    except TimeoutError:
        names = b" and ".join(channels).decode()
        return Check("messages", "error", f"Cannot subscribe to {names}. Allow these channels.")
    finally:
        await subscription.aclose()
    return Check("messages", "ok", "the namespace's channels can be subscribed to")
