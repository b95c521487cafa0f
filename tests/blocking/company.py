"""One cache under three programs: a WSGI site, an ASGI service and a worker's jobs.

Each does the same few actions, and notes them in Redis with a plain client.
"""

import asyncio
import json
import os
import time

import redis

from asynccache import Cache

cache = Cache(os.environ["REDIS_URL"], namespace="company", local=True)
notes = redis.Redis.from_url(os.environ["REDIS_URL"])


def query(id):
    """It waits until the test opens the gate."""
    notes.rpush("loads", id)
    price = int(notes.get("price"))
    while not notes.exists("gate"):
        time.sleep(0.005)
    return price


@cache.cached("1h", key="price:{id}")
def price(id: int) -> int:
    return query(id)


@cache.cached("1h", key="price:{id}", shares=price)
async def awaited_price(id: int) -> int:
    return await asyncio.to_thread(query, id)


def count(token):
    """Loses updates unless it has the lock."""
    before = int(notes.get("count") or 0)
    time.sleep(0.002)
    notes.set("count", before + 1)
    notes.rpush("tokens", token)
    return before + 1


def act(action):
    if action == "price":
        notes.rpush("callers", os.getpid())
        return price(1)
    if action == "count":
        with cache.lock("count") as lock:
            return count(lock.token)
    if action == "raise":
        with cache.invalidating("price:1"):
            notes.incr("price")
    if action == "raise_soon":
        notes.incr("price")
        cache.invalidate_soon("price:1")
    return os.getpid()


async def act_async(action):
    if action == "price":
        notes.rpush("callers", os.getpid())
        return await awaited_price(1)
    if action == "count":
        async with cache.lock("count") as lock:
            return await asyncio.to_thread(count, lock.token)
    if action == "raise":
        async with cache.invalidating("price:1"):
            notes.incr("price")
    return os.getpid()


def site(environ, start_response):
    body = json.dumps(act(environ["PATH_INFO"][1:])).encode()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


async def service(scope, receive, send):
    body = json.dumps(await act_async(scope["path"][1:])).encode()
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": body})


# With --preload, gunicorn forks its workers from a process that has a connection and threads.
cache.sync.get("warm")
