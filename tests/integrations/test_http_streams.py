"""What passes through CacheMiddleware, and what becomes of slow and broken renders."""

import asyncio

import anyio
import pytest
from starlette.background import BackgroundTask
from starlette.responses import FileResponse, StreamingResponse

from asynccache import LoadTimeout, keep_private
from asynccache.asgi import Rule, _render
from tests.helpers import joined, sleeping, soon, total, until
from tests.integrations.web import Exchange, caching, chunk, header, outcome, start

PASSED = "fwd=miss; stored=?0"


def playing(*steps):
    """An application that sends each message, and waits for each event, in turn."""

    async def app(scope, receive, send):
        for step in steps:
            await (step.wait() if isinstance(step, asyncio.Event) else send(dict(step)))

    return app


async def test_a_stream_flows_as_it_is_made_and_holds_nobody_up(make_cache):
    cache = make_cache(max_loads=1)
    first, last = asyncio.Event(), asyncio.Event()
    app = caching(playing(start(), first, chunk(b"a", more=True), last, chunk(b"b")), cache)
    streams = [Exchange(app) for _ in range(4)]
    await until(lambda: all(len(stream.sent) == 1 for stream in streams))
    first.set()
    await until(lambda: all(len(stream.sent) == 2 for stream in streams))
    last.set()
    assert {(r.text, outcome(r)) for r in await asyncio.gather(*streams)} == {("ab", PASSED)}


@pytest.mark.parametrize(
    ("messages", "second"),
    [
        ([start(), chunk(b"abcd")], "hit"),
        ([start(200, {"content-length": 4}), chunk(b"ab", True), chunk(b"cd")], "hit"),
        ([start(), chunk(b"ab", True), chunk(b"cd")], PASSED),
        ([start(), chunk(b"abcde")], PASSED),
        ([start(200, {"content-length": 5}), chunk(b"ab", True), chunk(b"cde")], PASSED),
        ([start(200, {"content-length": 4}), chunk(b"ab")], PASSED),
        ([start(200, {"content-length": 1}), chunk(b"ab", True), chunk(b"cd")], PASSED),
        ([start() | {"trailers": True}, chunk(b"ab"), {"type": "http.response.trailers"}], PASSED),
        ([start(200, {"content-length": 4}), {"type": "http.response.pathsend"}], PASSED),
    ],
)
async def test_only_a_whole_body_within_the_limit_is_stored(cache, messages, second):
    app = caching(playing(*messages), cache, max_body_size=4)
    await Exchange(app)
    exchange = Exchange(app)
    response = await exchange
    assert outcome(response) == second
    assert response.content == b"".join(message.get("body", b"") for message in messages)
    assert second == "hit" or exchange.sent[1:] == messages[1:]


async def test_an_oversize_body_is_not_buffered(cache):
    rest = asyncio.Event()
    steps = start(200, {"content-length": 5}), chunk(b"a", True), rest, chunk(b"bcde")
    exchange = Exchange(caching(playing(*steps), cache, max_body_size=4))
    await until(lambda: len(exchange.sent) == 2)
    rest.set()
    assert (await exchange).text == "abcde"


async def test_early_hints_go_ahead(cache):
    hint = {"type": "http.response.early_hint", "links": []}
    exchange = Exchange(caching(playing(hint, start(), chunk(b"a")), cache))
    await exchange.task
    assert exchange.sent[0] == hint and exchange.sent[2]["body"] == b"a"


@pytest.mark.parametrize("kind", ["websocket", "lifespan"])
async def test_other_protocols_are_untouched(cache, kind):
    calls = []

    async def app(*arguments):
        calls.append(arguments)

    arguments = {"type": kind, "path": "/page"}, object(), object()
    await caching(app, cache)(*arguments)
    assert calls == [arguments]


async def test_work_after_the_response_delays_nobody_and_is_awaited(cache):
    background = asyncio.Event()
    app = caching(playing(start(), chunk(b"a"), background), cache)
    first = Exchange(app)
    await until(lambda: len(first.sent) == 2)
    assert outcome(await Exchange(app)) == "hit"
    assert not first.task.done()
    background.set()
    await first


async def test_a_slow_client_delays_nobody(site, cache):
    reading = asyncio.Event()

    class Slow(Exchange):
        async def send(self, message):
            await super().send(message)
            await reading.wait()

    app = caching(site, cache)
    slow = Slow(app)
    await until(lambda: slow.sent)
    assert (await Exchange(app)).text == "v1 #1"
    reading.set()
    await slow


@pytest.mark.parametrize("fails", [False, True])
async def test_a_render_that_stops_half_way_is_not_stored(site, cache, fails):
    async def stops(scope, receive, send):
        await send(start(200, {"content-length": 4}))
        await send(chunk(b"ab", more=True))
        if fails:
            raise OSError

    (error,) = await asyncio.gather(Exchange(caching(stops, cache)).task, return_exceptions=True)
    assert isinstance(error, OSError) == fails
    assert (await Exchange(caching(site, cache))).text == "v1 #1"


async def test_a_render_outlasts_load_timeout_for_its_own_client(site, make_cache):
    hasty = make_cache(load_timeout=0.3)
    site.hold()
    slow = Exchange(caching(site, hasty))
    gate = await site.held()
    await until(lambda: not hasty.status().running_loads)
    gate.set()
    assert ((await slow).text, outcome(await slow)) == ("v1 #1", PASSED)


async def test_a_request_that_is_shed_gets_503(site, make_cache):
    site.hold()
    app = caching(site, make_cache(max_loads=1, max_queued_loads=0))
    running = Exchange(app)
    gate = await site.held()
    shed = await Exchange(app, "/page?other")
    assert (shed.status_code, shed.headers["retry-after"]) == (503, "1")
    gate.set()
    await running


async def test_the_applications_own_cache_errors_are_its_own(site, cache):
    site.error = LoadTimeout("of a nested call")
    with pytest.raises(LoadTimeout, match="nested"):
        await Exchange(caching(site, cache))


async def test_cancelling_by_an_anyio_scope_waits_for_the_application_to_clean_up(cache):
    steps = []

    async def app(scope, receive, send):
        try:
            cancel.cancel()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            steps.append("cleaned up")

    with anyio.CancelScope() as cancel:
        scope = {"type": "http", "method": "GET", "path": "/page", "headers": []}
        await caching(app, cache)(scope, None, None)
    assert steps == ["cleaned up"]


async def test_a_task_that_outlives_a_cancelled_request_ends_and_sends_nothing(site, cache):
    strays = []

    async def app(scope, receive, send):  # As Django does it.
        strays.append(asyncio.ensure_future(site(scope, receive, send)))
        await asyncio.wait(strays)

    site.hold()
    exchange = Exchange(caching(app, cache))
    gate = await site.held()
    exchange.task.cancel()
    await asyncio.wait([exchange.task])
    gate.set()
    await strays[0]
    assert not exchange.sent


@pytest.mark.parametrize("url", ["redis"], indirect=True)
async def test_pages_are_served_while_redis_is_down(site, make_cache, own_server):
    app = caching(site, make_cache(own_server.url))
    await Exchange(app)
    own_server.kill()
    assert (await Exchange(app)).text == "v1 #2"


GZIP = start(200, {"content-encoding": "x-packed"})


async def test_a_compressed_body_that_comes_in_parts_is_stored(cache, monkeypatch):
    monkeypatch.setattr(_render, "_WAIT_FOR_PARTS", 60)
    app = caching(playing(GZIP, chunk(b"a", more=True), chunk(b"b")), cache)
    assert [(r.text, outcome(r)) for r in (await Exchange(app), await Exchange(app))] == [
        ("ab", "fwd=miss"),
        ("ab", "hit"),
    ]


async def test_a_compressed_stream_still_flows(cache):
    last = asyncio.Event()
    stream = Exchange(caching(playing(GZIP, chunk(b"a", more=True), last, chunk(b"b")), cache))
    await until(lambda: len(stream.sent) == 2)
    last.set()
    assert ((await stream).text, outcome(await stream)) == ("ab", PASSED)


async def test_a_compressed_body_that_is_ended_by_an_error_is_not_stored(site, cache, monkeypatch):
    async def fails(scope, receive, send):
        await playing(GZIP, chunk(b"a", more=True), chunk(b""))(scope, receive, send)
        raise OSError

    monkeypatch.setattr(_render, "_WAIT_FOR_PARTS", 60)
    with pytest.raises(OSError):
        await Exchange(caching(fails, cache))
    assert (await Exchange(caching(site, cache))).text == "v1 #1"


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize(
    ("sent", "status"), [({"method": "HEAD"}, 200), ({"headers": {"if-none-match": '"a"'}}, 304)]
)
async def test_an_oversize_body_that_nobody_wants_is_not_read(
    cache, monkeypatch, declared, sent, status
):
    monkeypatch.setattr(_render, "_PAUSE", 0.001)
    made = []

    async def film(scope, receive, send):
        await send(start(200, {"etag": '"a"'} | ({"content-length": 1000} if declared else {})))
        while len(made) < 1000:
            made.append(1)
            await send(chunk(b"x", more=True))

    response = await Exchange(caching(film, cache, max_body_size=4), **sent)
    assert (response.status_code, response.content) == (status, b"")
    assert len(made) < 10


async def test_a_slow_stream_that_ignores_the_disconnect_is_stopped(cache, monkeypatch):
    async def ticks(scope, receive, send):
        await send(start())
        while True:
            await send(chunk(b"", more=True))
            await asyncio.sleep(0.001)

    monkeypatch.setattr(_render, "_PAUSE", 0.001)
    assert (await soon(Exchange(caching(ticks, cache), method="HEAD"))).status_code == 200


@pytest.mark.parametrize("url", ["memory"], indirect=True)
@pytest.mark.parametrize("spec", ["2.3", "2.4"])
@pytest.mark.parametrize("kind", ["file", "stream"])
@pytest.mark.parametrize(
    "sent", [{"method": "HEAD"}, {"headers": {"if-none-match": '"a"'}}], ids=["HEAD", "304"]
)
async def test_background_tasks_follow_a_body_that_nobody_reads(cache, tmp_path, spec, kind, sent):
    began, proceed, film = asyncio.Event(), asyncio.Event(), tmp_path / "film"
    film.write_bytes(bytes(2**20))

    async def endless():
        while True:
            yield bytes(99)

    async def clean_up():
        began.set()
        await proceed.wait()
        film.unlink()

    options = {"headers": {"etag": '"a"'}, "background": BackgroundTask(clean_up)}
    app = (
        FileResponse(film, **options) if kind == "file" else StreamingResponse(endless(), **options)
    )
    exchange = Exchange(caching(app, cache, max_body_size=4), asgi={"spec_version": spec}, **sent)
    await soon(began.wait())
    await asyncio.sleep(0.06)
    proceed.set()
    assert ((await exchange).content, film.exists()) == (b"", False)


async def test_head_does_not_cancel_what_follows_a_small_body(cache):
    background = asyncio.Event()
    steps = start(500, {"content-length": 2}), chunk(b"a", True), chunk(b"b"), background
    head = Exchange(caching(playing(*steps), cache), method="HEAD")
    await asyncio.sleep(2 * _render._PAUSE)
    assert not head.task.done()
    background.set()
    assert (await head).status_code == 500


async def test_the_application_judges_conditions_once_its_page_is_known_to_be_unshareable(
    site, cache
):
    site.headers, app = {"cache-control": "no-cache"}, caching(site, cache)
    for _ in range(2):
        await Exchange(app, "/page?" + "long" * 999, {"if-none-match": '"a"'})
    assert [header(scope, "if-none-match") for scope in site.scopes] == [b"", b'"a"']


async def test_a_render_that_saw_its_client_leave_goes_to_nobody_else(site, cache):
    async def stops_early(scope, receive, send):
        await receive()
        if not site.loads:
            await site.query()
            await receive()
            await playing(start(), chunk(b"cut short"))(scope, receive, send)
        else:
            await site(scope, receive, send)

    app = caching(stops_early, cache)
    first = Exchange(app)
    await until(lambda: site.loads)
    waiters = [await joined(cache, Exchange(app)) for _ in range(3)]
    first.incoming.put_nowait({"type": "http.disconnect"})
    await first
    assert {r.text for r in await asyncio.gather(*waiters, Exchange(app))} == {"v1 #1"}


UNSHAREABLE = {
    "a cookie": lambda site: site.headers.update({"set-cookie": "a=1"}),
    "a 500": lambda site: setattr(site, "status", 500),
    "an exception": lambda site: setattr(site, "error", OSError()),
    "keep_private": lambda site: setattr(site, "body", lambda scope: keep_private()),
}


@pytest.mark.parametrize("url", ["redis"], indirect=True)
@pytest.mark.parametrize("why", UNSHAREABLE)
@pytest.mark.parametrize("detach", [False, True])
async def test_unshareable_pages_wait_for_one_render_and_then_for_none(
    site, make_cache, why, detach
):
    caches = make_cache(), make_cache()
    apps = [caching(site, cache, Rule(60, detach=detach)) for cache in caches]
    UNSHAREABLE[why](site)
    site.hold(99)
    exchanges = [Exchange(apps[0])]
    first = await site.held()
    exchanges += [Exchange(app) for app in apps * 3]
    await sleeping(caches[1])
    await until(lambda: sum(total(cache, "coalesced") for cache in caches) == 5)
    first.set()
    for _ in range(2):
        for gate in [await site.held() for _ in range(6)]:  # So all six run at once.
            gate.set()
        await asyncio.gather(*(it.task for it in exchanges), return_exceptions=True)
        exchanges = [Exchange(app) for app in apps * 3] if site.loads < 13 else []
    assert site.loads == 13


async def test_a_page_that_becomes_shareable_is_stored_at_once_and_shared_again(site, cache):
    app, site.status = caching(site, cache), 500
    await Exchange(app)
    site.status = 200
    assert [outcome(await Exchange(app)) for _ in range(2)] == ["fwd=miss", "hit"]
    await cache.invalidate_tags("page:/page")
    site.hold()
    first = Exchange(app)
    gate = await site.held()
    second = await joined(cache, Exchange(app))
    gate.set()
    assert (await first).text == (await soon(second)).text
