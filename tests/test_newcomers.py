"""What people try first, coming from other libraries, works or shows the line to write."""

import asyncio
from collections import namedtuple
from datetime import timedelta
from types import SimpleNamespace

import pytest

from asynccache import UnstableKey

Reply = namedtuple("Reply", "body status")


@pytest.fixture
def url():
    return "memory://"


@pytest.mark.parametrize(
    "options",
    [
        {"ttl": "2h5m"},
        {"ttl": timedelta(hours=1), "key": "reply:{request.user.id}:{page}"},
        {"ttl": 10, "key": "reply:{request.user.id}", "ignore": ["page"], "codec": "pickle"},
        {"ttl": "10m", "tags": ["replies", "page:{page}"], "stale_for": "3m", "jitter": 0.2},
        {"ttl": lambda reply: 60 if reply.status == 200 else 0, "stale_if_error": "1d"},
    ],
)
async def test_it_works_at_once(cache, options):
    Request = namedtuple("Request", "user")
    request, loads = Request(namedtuple("User", "id")(7)), SimpleNamespace(count=0)

    @cache.cached(**options)
    async def fetch(request, page=1):
        loads.count += 1
        return Reply(b"tea", 200)

    replies = await asyncio.gather(*(fetch(request) for _ in range(5)))
    assert {*replies, await fetch(request)} == {Reply(b"tea", 200)} and loads.count == 1
    assert await fetch.invalidate(request)


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({}, r'@cache\.cached\(ttl="5m"\)'),
        ({"ttl": None}, 'stale_for="inf"'),
        ({"maxsize": 32}, r"memory://\?max_size"),
        ({"expire": 5}, "Write ttl=60"),
        ({"ttl": 5, "condition": bool}, "ttl=lambda result"),
        ({"ttl": 5, "noself": True}, r'ignore=\["self"\]'),
        ({"ttl": 5, "tag": "a"}, "Write tags="),
        ({"ttl": lambda name, page: 5}, "ttl=lambda result"),
        ({"ttl": lambda *args, result: 5}, "ttl=lambda result"),
        ({"ttl": 5, "key": lambda name: name}, r'key="product:\{id\}"'),
        ({"ttl": 5, "key": "fixed"}, r"Add \{name\} to the key"),
        ({"ttl": 5, "key": "u:{name:lower}"}, r"Write \{name\}, and pass"),
        ({"ttl": 5, "key": "u:{name[0]}"}, r"Write \{name\}, and pass"),
        ({"ttl": 5, "key": "u:{@:get(tenant)}:{name}"}, r'vary=\{"tenant"'),
    ],
)
async def test_or_one_error_shows_the_line(cache, options, line):
    with pytest.raises((TypeError, ValueError), match=line):

        @cache.cached(**options)
        async def fetch(name): ...


async def test_so_do_methods_generators_and_batches(cache):
    class Client:
        @cache.cached(ttl="2h")
        async def fetch(self): ...

    async def rows():
        yield 1

    with pytest.raises(UnstableKey, match=r"\{self\.id\}.*ignore=\['self'\]"):
        await Client().fetch()
    with pytest.raises(TypeError, match=r"return \[item async for item in rows\(\.\.\.\)\]"):
        cache.cached(ttl=5)(rows)
    with pytest.raises(TypeError, match=r'@cache\.cached_many\(ttl="5m", over="ids", key='):
        cache.cached_many(ttl=5, over="ids")
