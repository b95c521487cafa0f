"""Usage: worker.py URL NAMESPACE. Evaluates each line of its input, and prints the result."""

import asyncio
import random
import sys
from contextlib import suppress
from decimal import Decimal

from asynccache import Cache, Unserializable
from tests.pure.samples import typed


def functions(cache):
    """What both releases define. A load gives the `version` at its start."""
    state = {"version": 1, "gate": asyncio.Event(), "loads": 0}
    state["gate"].set()

    @cache.cached(600, key="price:{id}", tags=["prices"])
    async def price(id: int) -> int:
        state["loads"] += 1
        version = state["version"]
        await state["gate"].wait()
        return version

    return price, state


def typed_function(cache):
    loads = []

    @cache.cached(600, key="total")
    async def total() -> Decimal:
        loads.append(1)
        return Decimal(1)

    return total, loads


def sample(seed):
    kind, make = typed(random.Random(seed))
    return kind, make()


async def store_sample(cache, seed):
    """None for one that this release refuses."""
    kind, value = sample(seed)
    with suppress(Unserializable):
        return await cache.set(str(seed), value, ttl=600, type=kind)


async def main():
    async with Cache(sys.argv[1], namespace=sys.argv[2], load_lease=60) as cache:
        price, state = functions(cache)
        names = {"cache": cache, "price": price, "state": state, "asyncio": asyncio}
        names["total"], names["loads"] = typed_function(cache)
        names["store_sample"] = store_sample
        while line := await asyncio.to_thread(sys.stdin.readline):
            result = eval(line, names)
            print(repr(await result if asyncio.iscoroutine(result) else result), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
