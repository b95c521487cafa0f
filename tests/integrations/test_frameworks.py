"""The middleware and `cached` inside real frameworks."""

import asyncio
import types
from functools import partial
from typing import Annotated

import django
import fastapi
import litestar
import pytest
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.http import JsonResponse, StreamingHttpResponse
from django.test import override_settings
from django.urls import path
from litestar.middleware import DefineMiddleware
from litestar.params import FromPath
from litestar.response import Stream
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.middleware import Middleware
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from asynccache.asgi import CacheMiddleware, Rule
from tests.helpers import Origin, joined, settled, total, until
from tests.integrations.web import Exchange, caching, client_of, outcome

ROUTES = {"/products/{id}": Rule(60, tags=["product:{id}"]), "/login": 60, "/stream": 60}


@pytest.fixture
def url():
    return "memory://"


async def numbers():
    yield b"1"
    yield b"2"


def with_cookie(response):
    response.set_cookie("id", "1")
    return response


def on_starlette(cache, origin):
    async def product(request):
        return JSONResponse({"id": request.path_params["id"], "version": await origin.query()})

    routes = [
        Route("/products/{id:int}", product),
        Route("/login", lambda request: with_cookie(JSONResponse({}))),
        Route("/stream", lambda request: StreamingResponse(numbers())),
    ]
    return Starlette(
        routes=routes, middleware=[Middleware(CacheMiddleware, cache=cache, routes=ROUTES)]
    )


def on_fastapi(cache, origin):
    app = fastapi.FastAPI()

    @app.get("/products/{id}")
    async def product(id: int):
        return {"id": id, "version": await origin.query()}

    app.get("/login")(lambda: with_cookie(JSONResponse({})))
    app.get("/stream")(lambda: StreamingResponse(numbers()))

    @app.middleware("http")  # Inside the cache. It turns every response into several messages.
    async def inner(request, call_next):
        return await call_next(request)

    app.add_middleware(CacheMiddleware, cache=cache, routes=ROUTES)
    return app


def on_litestar(cache, origin):
    @litestar.get("/products/{id:int}")
    async def product(id: FromPath[int]) -> dict[str, int]:
        return {"id": id, "version": await origin.query()}

    @litestar.get("/login")
    async def login() -> litestar.Response[str]:
        return with_cookie(litestar.Response(""))

    @litestar.get("/stream")
    async def stream() -> Stream:
        return Stream(numbers())

    middleware = [DefineMiddleware(CacheMiddleware, cache=cache, routes=ROUTES)]
    return litestar.Litestar([product, login, stream], middleware=middleware, logging_config=None)


def on_django(cache, origin):
    async def product(request, id):
        return JsonResponse({"id": id, "version": await origin.query()})

    async def stream(request):
        return StreamingHttpResponse(numbers())

    settings.ROOT_URLCONF.urlpatterns += [
        path("products/<int:id>", product),
        path("login", lambda request: with_cookie(JsonResponse({}))),
        path("stream", stream),
    ]
    return CacheMiddleware(get_asgi_application(), cache=cache, routes=ROUTES)


@pytest.fixture
def django_urls():
    if not settings.configured:
        common = "django.middleware.common.CommonMiddleware"
        settings.configure(ALLOWED_HOSTS=["shop.test"], MIDDLEWARE=[common], LOGGING_CONFIG=None)
        django.setup()
    urls = types.ModuleType("urls")
    urls.urlpatterns = []
    with override_settings(ROOT_URLCONF=urls):
        yield urls.urlpatterns


@pytest.mark.parametrize("build", [on_starlette, on_fastapi, on_litestar, on_django])
async def test_the_middleware(build, cache, django_urls):
    origin = Origin()
    async with client_of(build(cache, origin)) as client:
        origin.hold()
        storm = asyncio.gather(*(client.get("/products/7") for _ in range(20)))
        gate = await origin.held()
        await until(lambda: total(cache, "coalesced") == 19)
        gate.set()
        assert [response.json() for response in await storm] == [{"id": 7, "version": 1}] * 20
        known = {"if-none-match": (await client.get("/products/07")).headers["etag"]}
        assert (await client.get("/products/7", headers=known)).status_code == 304
        assert origin.loads == 2

        origin.version = 2
        await cache.invalidate_tags("product:7")
        for spelling in ("7", "07"):
            assert (await client.get(f"/products/{spelling}", headers=known)).json()["version"] == 2

        for _ in range(2):
            stream, login = await client.get("/stream"), await client.get("/login")
            assert (stream.text, login.cookies["id"]) == ("12", "1")
            assert outcome(stream) == outcome(login) == "fwd=miss; stored=?0"
            client.cookies.clear()


async def test_a_client_that_leaves_django_hands_the_render_to_a_waiter(cache, django_urls):
    origin = Origin()
    app = on_django(cache, origin)
    origin.hold()
    first = Exchange(app, "/products/7")
    await origin.held()
    waiter = await joined(cache, Exchange(app, "/products/7"))
    first.incoming.put_nowait({"type": "http.disconnect"})
    assert (await waiter).json() == {"id": 7, "version": 1}
    await first.task
    assert not first.sent


async def test_compression_and_cors_inside_the_cache_vary_it(cache):
    inner = Starlette(routes=[Route("/page", lambda request: JSONResponse("x" * 999))])
    inner = CORSMiddleware(GZipMiddleware(inner), allow_origins=["http://a.test", "http://b.test"])
    async with client_of(CacheMiddleware(inner, cache=cache, routes={"/page": 60})) as client:
        for expected in ("fwd=miss", "hit"):
            for origin, coding in [("a", "gzip"), ("a", "identity"), ("b", "gzip")]:
                sent = {"origin": f"http://{origin}.test", "accept-encoding": coding}
                response = await client.get("/page", headers=sent)
                assert (response.json(), outcome(response)) == ("x" * 999, expected)
                assert response.headers["access-control-allow-origin"] == sent["origin"]
                assert response.headers.get("content-encoding", "identity") == coding


@pytest.mark.parametrize("inside", [True, False])
async def test_compression_works_on_either_side_of_any_middleware(cache, inside, monkeypatch):
    monkeypatch.setattr("asynccache.asgi._render._WAIT_FOR_PARTS", 60)
    app, stack = fastapi.FastAPI(), [GZipMiddleware, partial(caching, cache=cache)]
    app.get("/page")(lambda: "x" * 5000)
    app.middleware("http")(lambda request, call_next: call_next(request))
    for wrap in stack if inside else reversed(stack):
        app = wrap(app)
    async with client_of(app) as client:
        for coding in ["gzip", "identity"] * 2:
            response = await client.get("/page", headers={"accept-encoding": coding})
            assert response.headers.get("content-encoding", "identity") == coding
            assert (response.json(), response.headers["etag"][:2]) == ("x" * 5000, "W/")
    assert (total(cache, "loads"), outcome(response)) == (1 + inside, "hit")


@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.parametrize("build", ["wrapped", on_starlette, on_fastapi, on_litestar, on_django])
async def test_an_old_page_stands_in_when_the_framework_makes_a_500(
    build, detach, cache, django_urls, monkeypatch
):
    origin, rule = Origin(), Rule(0.01, stale_if_error=60, detach=detach)
    monkeypatch.setitem(ROUTES, "/products/{id}", rule)
    if build == "wrapped":
        inner = fastapi.FastAPI()

        @inner.get("/products/{id}")
        async def product():
            return await origin.query()

        app = CacheMiddleware(inner, cache=cache, routes=ROUTES)
    else:
        app = build(cache, origin)
    async with client_of(app) as client:
        first = await client.get("/products/7")
        await asyncio.sleep(0.02)
        origin.error = OSError()
        second = await client.get("/products/7")
    assert (second.status_code, second.content, origin.loads) == (200, first.content, 2)


@pytest.mark.parametrize("build", [on_starlette, on_fastapi, on_litestar, on_django])
async def test_a_render_outlives_its_request(build, cache, django_urls, monkeypatch):
    origin, rule = Origin(), Rule(0.01, stale_if_error=60, soft_timeout=0)
    monkeypatch.setitem(ROUTES, "/products/{id}", rule)
    async with client_of(build(cache, origin)) as client:
        await client.get("/products/7")
        await asyncio.sleep(0.02)
        origin.version, rule.ttl = 2, 60
        origin.hold()
        assert (await client.get("/products/7")).json()["version"] == 1
        (await origin.held()).set()
        await settled(cache)
        assert ((await client.get("/products/7")).json()["version"], origin.loads) == (2, 2)


@pytest.mark.parametrize(("outside", "second"), [(True, "hit"), (False, "fwd=bypass")])
async def test_authentication_on_either_side_leaks_nothing(cache, outside, second):
    class Backend(AuthenticationBackend):
        async def authenticate(self, connection):
            if name := connection.headers.get("authorization"):
                return AuthCredentials(), SimpleUser(name)
            return None

    def user(scope):
        return scope["user"].display_name if "user" in scope else None

    stack = [
        Middleware(AuthenticationMiddleware, backend=Backend()),
        Middleware(CacheMiddleware, cache=cache, routes={"/me": Rule(60, user=user)}),
    ]
    me = Route("/me", lambda request: JSONResponse(request.user.display_name))
    async with client_of(
        Starlette(routes=[me], middleware=stack[:: 1 if outside else -1])
    ) as client:
        for name in ("ann", "", "bob", "", "ann"):
            response = await client.get("/me", headers={"authorization": name} if name else {})
            assert response.json() == name
        assert outcome(response).startswith(second)


class Public(BaseModel):
    id: int
    tenant: str


class Stored(Public):
    cost: int


async def test_cached_on_a_fastapi_endpoint_and_dependency(cache):
    app, origin, sessions = fastapi.FastAPI(), Origin(), []

    async def open_session():
        sessions.append("open")
        yield origin
        sessions.append("closed")

    @cache.cached(60)
    async def tenant_of(x_tenant: Annotated[str, fastapi.Header()]) -> str:
        await origin.query()
        return x_tenant.upper()

    @app.get("/products/{id}", response_model=Public)
    @cache.cached(60, key="{tenant}:product:{id}", ignore=["session"])
    async def product(
        id: int,
        tenant: Annotated[str, fastapi.Depends(tenant_of)],
        session: Annotated[object, fastapi.Depends(open_session)],
    ) -> Stored:
        """One product."""
        if not id:
            raise fastapi.HTTPException(404)
        return Stored(id=id, tenant=tenant, cost=await session.query())

    async with client_of(app) as client:

        async def get(id, tenant="a"):
            return await client.get(f"/products/{id}", headers={"x-tenant": tenant})

        answers = [(await get(7, tenant)).json() for tenant in "abab"]
        assert answers == [{"id": 7, "tenant": tenant} for tenant in "ABAB"]
        assert (origin.loads, sessions) == (4, ["open", "closed"] * 4)
        assert [(await get(id)).status_code for id in (0, "x")] == [404, 422]
        await product.invalidate(7, "A")
        await get(7)
        assert origin.loads == 5

        app.dependency_overrides[tenant_of] = lambda: "test"
        assert (await get(7)).json()["tenant"] == "test"

    operation = app.openapi()["paths"]["/products/{id}"]["get"]
    assert (operation["summary"], operation["description"]) == ("Product", "One product.")
    assert {parameter["name"] for parameter in operation["parameters"]} == {"id", "x-tenant"}
    assert "Public" in str(operation["responses"]["200"])


async def test_fastapi_finds_the_response_model_in_a_postponed_annotation(cache):
    app = fastapi.FastAPI()

    @app.get("/")
    @cache.cached(60)
    async def index(id: "int" = 1) -> "Public":
        return Public(id=id, tenant="a")

    async with client_of(app) as client:
        assert [(await client.get("/?id=2")).json()["id"] for _ in range(2)] == [2, 2]
    assert "Public" in app.openapi()["components"]["schemas"]
    assert total(cache, "loads") == 1


async def test_cached_on_a_litestar_handler(cache):
    origin = Origin()

    @litestar.get("/products/{id:int}")
    @cache.cached(60)
    async def product(id: FromPath[int]) -> Stored:
        return Stored(id=id, tenant="a", cost=await origin.query())

    async with client_of(litestar.Litestar([product], logging_config=None)) as client:
        assert [(await client.get(f"/products/{id}")).json()["id"] for id in "787"] == [7, 8, 7]
    assert origin.loads == 2


async def test_cached_under_a_starlette_endpoint(cache):
    origin = Origin()

    @cache.cached(60, key="page:{request.url.path}")
    async def content(request) -> int:
        return await origin.query()

    async def page(request):
        return JSONResponse(await content(request))

    async with client_of(Starlette(routes=[Route("/{name}", page)])) as client:
        assert [(await client.get(f"/{name}")).json() for name in "aba"] == [1, 1, 1]
    assert origin.loads == 2


async def test_cached_on_a_django_view(cache, django_urls):
    origin = Origin()

    @cache.cached(60, ignore=["request"], codec="pickle")
    async def product(request, id):
        return JsonResponse({"id": id, "version": await origin.query()})

    django_urls.append(path("products/<int:id>", product))
    async with client_of(get_asgi_application()) as client:
        assert [(await client.get(f"/products/{id}")).json()["id"] for id in "787"] == [7, 8, 7]
    assert origin.loads == 2
