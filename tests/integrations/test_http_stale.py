"""Expired pages, and applications that are slow or failing."""

import asyncio

import pytest

from asynccache.asgi import ErrorResponse, Rule
from tests.helpers import joined, settled, sleeping, soon, total, until
from tests.integrations.web import Exchange, caching, chunk, header, outcome, start, ttl_of


async def expired(site, cache, *requests, **options):
    """An application whose one page has just gone stale."""
    brief = caching(site, cache, Rule(0.01, **options))
    for headers in requests or [{}]:
        await Exchange(brief, headers=headers)
    await asyncio.sleep(0.02)
    return caching(site, cache, Rule(60, **options))


@pytest.fixture(autouse=True)
def long_back_off(monkeypatch):
    monkeypatch.setattr("asynccache._core.leases._FIRST_BACKOFF", 30)


async def test_a_stale_page_is_served_while_one_request_renders(site, cache):
    app = await expired(site, cache, stale_for=60)
    site.hold()
    refresher = Exchange(app)
    gate = await site.held()
    stale = await Exchange(app)
    assert (stale.text, outcome(stale), ttl_of(stale) < 0) == ("v1 #1", "hit", True)
    gate.set()
    assert (await refresher).text == (await Exchange(app)).text == "v1 #2"


async def test_a_stale_page_stands_in_for_a_refresh_that_raises(site, cache):
    app = await expired(site, cache, stale_for=60)
    site.error = OSError()
    assert (await Exchange(app)).text == "v1 #1"


@pytest.mark.parametrize("directive", ["must-revalidate", "proxy-revalidate", "s-maxage=60"])
async def test_a_response_can_forbid_being_served_stale(site, cache, directive):
    site.headers = {"cache-control": directive}
    app = await expired(site, cache, stale_for=60)
    site.hold()
    refresher = Exchange(app)
    gate = await site.held()
    other = Exchange(app)
    await until(lambda: total(cache, "misses") == 2 or other.task.done())
    gate.set()
    assert (await refresher).text == (await other).text == "v1 #2"


async def test_a_page_that_forbids_it_does_not_stand_in_for_a_failure(site, cache):
    site.headers = {"cache-control": "must-revalidate"}
    app = await expired(site, cache, stale_for=60)
    site.error = OSError()
    with pytest.raises(OSError):
        await Exchange(app)
    assert site.loads == 2


@pytest.mark.parametrize("option", ["stale_for", "stale_if_error"])
@pytest.mark.parametrize("status", [500, 502, 503, 504, 408, 429])
async def test_an_error_response_is_a_failure_and_is_not_asked_for_again(
    site, cache, option, status
):
    app = await expired(site, cache, **{option: 60})
    site.status = status
    responses = [await Exchange(app) for _ in range(10)]
    assert {(r.status_code, r.text) for r in responses} == {(200, "v1 #1")}
    assert [*map(outcome, responses[:2])] == [f"fwd=stale; fwd-status={status}", "hit"]
    assert site.loads == 2


@pytest.mark.parametrize("url", ["redis"], indirect=True)
@pytest.mark.parametrize("failure", [{"status": 503}, {"error": OSError()}], ids=str)
async def test_waiters_in_all_processes_take_the_old_page(site, cache, make_cache, failure):
    app, other = await expired(site, cache, stale_if_error=60), make_cache()
    vars(site).update(failure)
    site.hold()
    first = Exchange(app)
    gate = await site.held()
    there = caching(site, other, Rule(60, stale_if_error=60))
    waiters = [await joined(cache, Exchange(app)), *(Exchange(there) for _ in range(5))]
    await sleeping(other)
    gate.set()
    assert {r.text for r in await asyncio.gather(first, *waiters)} == {"v1 #1"}
    assert site.loads == 2


@pytest.mark.parametrize("option", ["stale_for", "stale_if_error"])
@pytest.mark.parametrize(
    ("status", "headers"), [(401, {}), (403, {}), (302, {}), (200, {"cache-control": "no-store"})]
)
async def test_any_other_answer_ends_the_old_page(site, cache, option, status, headers):
    app = await expired(site, cache, **{option: 60})
    site.status, site.headers = status, headers
    assert (await Exchange(app)).text == "v1 #2"
    site.status = 500
    assert (await Exchange(app)).status_code == 500


async def test_a_404_is_never_served_stale(site, cache):
    site.status = 404
    app = await expired(site, cache, stale_for=60, stale_if_error=60)
    site.status = 500
    assert (await Exchange(app)).status_code == 500


@pytest.mark.parametrize(("status", "served"), [(503, 200), (500, 500)])
async def test_stale_on_chooses_among_error_responses(site, cache, status, served):
    def unavailable(error):
        return isinstance(error, ErrorResponse) and error.status_code == 503

    app = await expired(site, cache, stale_if_error=60, stale_on=unavailable)
    site.status = status
    assert (await Exchange(app)).status_code == served


async def test_each_variant_has_its_own_old_page(site, cache):
    site.headers, site.body = {"vary": "accept"}, lambda scope: header(scope, "accept")
    first, second = {"accept": "a/b"}, {"accept": "c/d"}
    # The first stays fresh for long enough to send the second to an entry of its own.
    await Exchange(caching(site, cache, Rule(60, stale_if_error=60)), headers=first)
    app = await expired(site, cache, second, stale_if_error=60)
    site.status = 500
    responses = [await Exchange(app, headers=it) for it in (second, first, {"accept": "e/f"})]
    assert [(r.status_code, r.text) for r in responses] == [
        (200, "c/d"),
        (200, "a/b"),
        (500, "e/f"),
    ]


async def test_the_old_page_of_another_variant_does_not_stand_in(site, cache):
    site.headers, site.body = {"vary": "accept"}, lambda scope: header(scope, "accept")
    app = await expired(site, cache, {"accept": "a/b"}, stale_if_error=60)
    site.status = 500
    response = await Exchange(app, headers={"accept": "c/d"})
    assert (response.status_code, response.text, site.loads) == (500, "c/d", 2)


async def test_after_soft_timeout_requests_get_the_old_page_and_the_render_goes_on(site, cache):
    seen = []

    async def listens(scope, receive, send):  # As Django does.
        seen.append(await receive())
        listener = asyncio.ensure_future(receive())
        await site(scope, receive, send)
        seen.append(await listener)

    app = await expired(site, cache, stale_if_error=60)
    app = caching(listens, cache, Rule(60, stale_if_error=60, soft_timeout=0.01))
    site.hold()
    first = Exchange(app)
    gate = await site.held()
    first.incoming.put_nowait({"type": "http.disconnect"})
    assert [(await soon(it)).text for it in (first, Exchange(app))] == ["v1 #1"] * 2
    gate.set()
    await settled(cache)
    assert ((await Exchange(app)).text, site.loads, len(first.sent)) == ("v1 #2", 2, 2)
    assert [message["type"] for message in seen] == ["http.request", "http.disconnect"]


async def test_with_no_old_page_soft_timeout_changes_nothing(site, cache):
    app = caching(site, cache, Rule(60, stale_if_error=60, soft_timeout=0))
    site.hold()
    first = Exchange(app)
    gate = await site.held()
    await asyncio.sleep(0.05)
    gate.set()
    assert outcome(await first) == "fwd=miss"


async def test_a_detached_render_is_stored_though_its_request_is_cancelled(site, cache):
    app = caching(site, cache, Rule(60, detach=True))
    site.hold()
    first = Exchange(app)
    gate = await site.held()
    first.task.cancel()
    await asyncio.wait([first.task])
    gate.set()
    assert ((await Exchange(app)).text, first.sent) == ("v1 #1", [])


@pytest.mark.parametrize("hangs", ["before its headers", "in a stream"])
async def test_a_render_that_has_no_request_left_does_not_run_for_ever(
    site, cache, monkeypatch, hangs
):
    monkeypatch.setattr("asynccache.asgi._render._WAIT_FOR_AN_ORPHAN", 0.01)
    began, ended = asyncio.Event(), asyncio.Event()

    async def endless(scope, receive, send):
        began.set()
        try:
            if hangs == "in a stream":
                await send(start())
                await send(chunk(b"a", more=True))
            await asyncio.Event().wait()
        finally:
            ended.set()

    await expired(site, cache, stale_for=60)
    app = caching(endless, cache, Rule(60, stale_for=60, detach=True))
    assert (await Exchange(app)).text == "v1 #1"
    await soon(began.wait())
    for load in cache._lifetime.engine().table.loads if hangs == "before its headers" else ():
        load.owner.timeout = load.due = 0
    await soon(ended.wait())


async def test_a_response_can_ask_to_be_refreshed_in_the_background(site, cache):
    site.headers = {"cache-control": "s-maxage=0, stale-while-revalidate=60"}
    app = caching(site, cache, Rule())
    await Exchange(app)
    await asyncio.sleep(0.005)
    site.hold()
    site.headers = {"cache-control": "max-age=60"}
    assert (await soon(Exchange(app))).text == "v1 #1"
    (await site.held()).set()
    await settled(cache)
    assert (await Exchange(app)).text == "v1 #2"


@pytest.mark.parametrize(
    ("directives", "age", "served"),
    [
        ("stale-if-error=60", 1, 200),
        ("stale-if-error=60", 100, 500),
        ("stale-if-error=60, must-revalidate", 1, 500),
    ],
)
async def test_a_response_can_allow_being_served_on_errors(site, cache, directives, age, served):
    site.headers = {"cache-control": f"max-age=1, {directives}", "age": age}
    app = caching(site, cache, Rule())
    await Exchange(app)
    await asyncio.sleep(0.005)
    assert (await Exchange(app)).text == "v1 #2"
    await asyncio.sleep(0.005)
    site.status = 500
    assert (await Exchange(app)).status_code == served


async def test_a_response_cannot_lengthen_the_grace_of_a_rule_with_a_ttl(site, cache):
    site.headers = {"cache-control": "stale-while-revalidate=60, stale-if-error=60"}
    app = await expired(site, cache)
    site.status = 500
    assert (await Exchange(app)).status_code == 500


async def test_what_follows_a_detached_page_runs_though_its_request_ends_meanwhile(site, cache):
    reading, followed = asyncio.Event(), asyncio.Event()

    class Slow(Exchange):
        async def send(self, message):
            await reading.wait()
            await super().send(message)

    async def with_background(scope, receive, send):
        await site(scope, receive, send)
        followed.set()

    await expired(site, cache, stale_for=60)
    slow = Slow(caching(with_background, cache, Rule(60, stale_for=60, detach=True)))
    await until(lambda: site.loads == 2)
    await settled(cache)
    reading.set()
    assert (await slow).text == "v1 #1"
    await soon(followed.wait())
