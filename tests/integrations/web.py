"""A bare ASGI application and client, which show every message."""

import asyncio

import httpx

from asynccache.asgi import CacheMiddleware
from tests.helpers import Origin


class Site(Origin):
    """Answers with the row's version and the number of the render, unless `body` is set."""

    def __init__(self):
        super().__init__()
        self.status = 200
        self.headers = {}
        self.body = None
        self.scopes = []

    async def __call__(self, scope, receive, send):
        self.scopes.append(scope)
        number = len(self.scopes)
        version = await self.query()
        body = self.body(scope) if callable(self.body) else self.body
        body = f"v{version} #{number}".encode() if body is None else body
        await send(start(self.status, {"content-length": len(body), **self.headers}))
        await send(chunk(body))


def encoded(headers):
    return [(name.encode(), str(value).encode("latin-1")) for name, value in headers.items()]


def start(status=200, headers=None):
    return {"type": "http.response.start", "status": status, "headers": encoded(headers or {})}


def chunk(body, more=False):
    return {"type": "http.response.body", "body": body, "more_body": more}


def header(scope, name):
    return dict(scope["headers"]).get(name.encode(), b"")


class Exchange:
    """One request in progress. Awaiting it gives the response, once the application returns."""

    def __init__(self, app, target="/page", headers=None, method="GET", body=b"", **extra):
        path, _, query = target.partition("?")
        self.scope = {
            "type": "http",
            "method": method,
            "scheme": "http",
            "path": path,
            "query_string": query.encode(),
            "headers": encoded({"host": "shop.test", **(headers or {})}),
            "client": ("192.0.2.1", 1234),
            **extra,
        }
        self.sent = []
        self.incoming = asyncio.Queue()
        self.incoming.put_nowait({"type": "http.request", "body": body})
        self.task = asyncio.ensure_future(app(self.scope, self.incoming.get, self.send))

    async def send(self, message):
        self.sent.append(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.incoming.put_nowait({"type": "http.disconnect"})  # As servers do.

    def __await__(self):
        yield from self.task.__await__()
        first, *rest = self.sent
        assert not rest[-1].get("more_body")
        stream = httpx.ByteStream(b"".join(message.get("body", b"") for message in rest))
        response = httpx.Response(first["status"], headers=first["headers"], stream=stream)
        response.read()
        return response


def outcome(response):
    """This cache's `Cache-Status`, less its name, the headers to blame and the time left."""
    name, *parameters = response.headers.get_list("cache-status")[-1].split("; ")
    assert name == "asynccache"
    return "; ".join(p for p in parameters if not p.startswith(("by=", "ttl=")))


def blamed(response):
    """The headers that `Cache-Status` names."""
    return response.headers["cache-status"].partition('by="')[2].partition('"')[0].split()


def ttl_of(response):
    return int(response.headers["cache-status"].rpartition("ttl=")[2])


def caching(app, cache, rule=60, **options):
    return CacheMiddleware(app, cache=cache, routes={"/page": rule}, **options)


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop.test")
