"""Usage: worker.py URL NAMESPACE. Evaluates each line of its input, and prints the result."""

import asyncio
import sys
from decimal import Decimal

from asynccache import Cache


def functions(cache):
    """What both releases define. A load gives the `version` at its start."""
    state = {"version": 1, "gate": asyncio.Event(), "loads": 0}
    state["gate"].set()

    @cache.cached(600, key="price:{id}", tags=["prices"])
    async def price(id: int) -> Decimal:
        state["loads"] += 1
        version = state["version"]
        await state["gate"].wait()
        return Decimal(version)

    return price, state


async def main():
    async with Cache(sys.argv[1], namespace=sys.argv[2], load_lease=60) as cache:
        price, state = functions(cache)
        names = {"cache": cache, "price": price, "state": state, "asyncio": asyncio}
        while line := await asyncio.to_thread(sys.stdin.readline):
            result = eval(line, names)
            print(repr(await result if asyncio.iscoroutine(result) else result), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
