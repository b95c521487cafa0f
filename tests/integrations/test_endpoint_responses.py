"""What a cached FastAPI endpoint sets on its injected `Response` is the same on a hit."""

import asyncio
import itertools
from datetime import date
from typing import Annotated

import pytest
from fastapi import Depends, FastAPI, Response

from tests.helpers import Origin, joined, running, settled, total
from tests.integrations.web import client_of


def injected():
    response = Response()
    del response.headers["content-length"]
    response.status_code = None
    return response


@pytest.mark.parametrize("plain", [False, True], ids=["async def", "def"])
@pytest.mark.parametrize("options", [{}, {"compress": True}, {"codec": "pickle"}], ids=str)
async def test_a_hit_has_the_status_and_headers_of_the_miss(cache, plain, options):
    def endpoint(id: int, response: Response) -> dict[str, date | str]:
        response.status_code = 404
        response.headers["X-Total-Count"] = "0"
        response.headers.append("Link", "</caf\xe9>")
        response.headers.append("Link", "</b>")
        return {"since": date(2020, 1, id), "detail": "none\n" * 999}

    async def async_endpoint(id: int, response: Response) -> dict[str, date | str]:
        return endpoint(id, response)

    app, cached = FastAPI(), cache.cached(60, ignore=["response"], **options)
    app.get("/items/{id}")(cached(endpoint if plain else async_endpoint))
    async with client_of(app) as client:
        miss, hit = await client.get("/items/1"), await client.get("/items/1")
    assert (miss.status_code, miss.headers.get_list("link")) == (404, ["</caf\xe9>", "</b>"])
    assert (hit.status_code, hit.headers.raw, hit.content) == (404, miss.headers.raw, miss.content)
    assert total(cache, "loads") == 1


async def test_what_dependencies_set_for_each_request_is_not_stored(cache):
    app, numbers = FastAPI(), itertools.count(1)

    async def stamp(response: Response):
        number = str(next(numbers))
        response.headers.update(dict.fromkeys(["own", "extended", "replaced", "deleted"], number))
        response.set_cookie("visit", number)

    @app.get("/", dependencies=[Depends(stamp)])
    @cache.cached(60, ignore=["response"])
    async def index(response: Annotated[Response, "injected"]) -> int:
        response.headers.append("extended", "x")
        response.headers["replaced"] = "1"
        del response.headers["deleted"]
        return 1

    async with client_of(app) as client:
        for number in "12":
            headers = (response := await client.get("/")).headers
            found = [headers.get(name) for name in ("own", "extended", "replaced", "deleted")]
            assert found == [number, f"{number}, x", "1", None]
            assert response.cookies["visit"] == number
    assert total(cache, "loads") == 1


class Pager:
    def __init__(self, response: Response, page: int = 1):
        self.response = response


@pytest.mark.parametrize("detach", [False, True])
async def test_a_response_that_a_class_dependency_keeps_is_the_same_on_a_hit(cache, detach):
    app = FastAPI()

    @app.get("/")
    @cache.cached(60, ignore=["pager"], detach=detach)
    async def index(pager: Annotated[Pager, Depends()]) -> list[int]:
        pager.response.status_code = 404
        pager.response.headers["total"] = "0"
        return []

    async with client_of(app) as client:
        responses = [await client.get("/") for _ in range(2)]
    assert [(it.status_code, it.headers.get("total")) for it in responses] == [(404, "0")] * 2
    assert total(cache, "loads") == 1


@pytest.mark.parametrize("status", [503, 429])
async def test_a_result_with_the_status_of_a_failure_is_not_stored(cache, status):
    statuses = iter([status, 200])

    @cache.cached(60, ignore=["response"])
    async def row(response: Response) -> int:
        response.status_code = next(statuses)
        return response.status_code

    responses = [injected() for _ in range(3)]
    assert [await row(it) for it in responses] == [status, 200, 200]
    assert [it.status_code for it in responses] == [status, 200, 200]


@pytest.mark.parametrize("plain", [False, True], ids=["async def", "def"])
async def test_an_old_value_stands_in_for_the_status_of_a_failure(cache, plain):
    statuses = iter([200])

    def endpoint(response: Response) -> int:
        response.status_code = next(statuses, 503)
        return response.status_code

    async def async_endpoint(response: Response) -> int:
        return endpoint(response)

    app, cached = FastAPI(), cache.cached(0.001, ignore=["response"], stale_if_error=60)
    app.get("/")(cached(endpoint if plain else async_endpoint))
    async with client_of(app) as client:
        await client.get("/")
        await asyncio.sleep(0.005)
        stale = await client.get("/")
        await cache.clear()
        failed = await client.get("/")
    assert [(it.status_code, it.json()) for it in (stale, failed)] == [(200, 200), (503, 503)]


async def test_a_result_that_sets_a_cookie_is_for_its_own_caller(cache):
    origin = Origin()

    @cache.cached(60, ignore=["response"])
    async def login(response: Response) -> int:
        response.set_cookie("id", str(origin.loads))
        return await origin.query()

    responses = [injected() for _ in range(3)]
    first, gate = await running(origin, login(responses[0]))
    second = await joined(cache, login(responses[1]))
    gate.set()
    assert [await first, await second, await login(responses[2])] == [1, 1, 1]
    assert [[line[1][:4] for line in it.raw_headers] for it in responses] == [
        [b"id=%d" % number] for number in range(3)
    ]


async def test_waiters_and_helpers_get_the_changes_and_ttl_gets_the_value(cache):
    origin, asked = Origin(), []

    @cache.cached(lambda value: asked.append(value) or 60, ignore=["response"])
    async def row(response: Response | None = None) -> int:
        response.headers["version"] = str(version := await origin.query())
        return version

    responses = [injected() for _ in range(4)]
    first, gate = await running(origin, row(responses[0]))
    second = await joined(cache, row(response=responses[1]))
    gate.set()
    assert [await first, await second, await row()] == [1, 1, 1]
    origin.version = 2
    assert [await row.refresh(responses[2]), await row.uncached(responses[3])] == [2, 2]
    assert [it.headers.getlist("version") for it in responses] == [["1"], ["1"], ["2"], ["2"]]
    assert asked == [1, 2]


async def test_a_background_refresh_leaves_its_callers_response_alone(cache):
    origin = Origin()

    @cache.cached(
        lambda version: 60 if version > 1 else 0.001, ignore=["response"], stale_for=60, detach=True
    )
    async def row(response: Response) -> int:
        response.status_code = 203
        response.headers["version"] = str(version := await origin.query())
        return version

    await row(injected())
    await asyncio.sleep(0.005)
    origin.version = 2
    stale, fresh = injected(), injected()
    assert await row(stale) == 1
    await settled(cache)
    assert await row(fresh) == 2
    found = [(it.status_code, it.headers["version"]) for it in (stale, fresh)]
    assert found == [(203, "1"), (203, "2")]


async def test_a_result_with_no_changes_is_an_ordinary_entry(cache):
    @cache.cached(60, key="row", ignore=["response"])
    async def row(response: Response) -> int:
        return 1

    await row(injected())
    assert await cache.get("row", type=int) == 1
