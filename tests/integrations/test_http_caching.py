"""What CacheMiddleware stores, for how long, and how it answers from it."""

import asyncio
import time
from email.utils import formatdate

import pytest

from asynccache import Cache
from asynccache.asgi import CacheMiddleware, Rule, _page
from tests.helpers import copied, joined, total, until
from tests.integrations.web import Exchange, Site, caching, header, outcome, ttl_of

LONG_AGO = "Sun, 06 Nov 1994 08:49:37 GMT"


@pytest.fixture
def app(site, cache):
    routes = {"/page": 60, "/products/{id}": Rule(60, tags=["product:{id}"])}
    return CacheMiddleware(site, cache=cache, routes=routes)


async def test_a_hit_has_the_status_headers_and_bytes_of_the_miss(app, site):
    site.status, site.body = 404, bytes(range(256)) + b"\n\n"
    site.headers = {"Content-Type": "x/y", "X-Name": "caf\xe9", "x-name": "second line"}
    miss, hit = await Exchange(app), await Exchange(app)

    assert (outcome(miss), outcome(hit), site.loads) == ("fwd=miss", "hit", 1)
    assert (hit.status_code, hit.content) == (miss.status_code, miss.content) == (404, site.body)
    assert hit.headers.raw[:4] == miss.headers.raw[:4]
    assert hit.headers.get_list("x-name") == ["caf\xe9", "second line"]
    assert "age" not in miss.headers


async def test_calls_are_counted_by_route(app, cache):
    for path in ("/products/7", "/products/8", "/products/7"):
        await Exchange(app, path)
    stats = cache.stats()["/products/{id}"]
    assert (stats.misses, stats.hits) == (2, 1)


async def test_a_storm_renders_once(app, site, cache):
    site.hold()
    first = Exchange(app)
    gate = await site.held()
    others = [Exchange(app) for _ in range(200)]
    await until(lambda: total(cache, "coalesced") == 200)
    gate.set()

    assert outcome(await first) == "fwd=miss"
    answers = {(r.text, outcome(r)) for r in await asyncio.gather(*others)}
    assert answers == {("v1 #1", "fwd=miss; collapsed")}


async def test_only_listed_routes_are_touched(site, cache):
    routes = {"/products/{id}": 60, "/products/mine": None, "/n/{n:int}": 60, "/f/{p:path}": 60}
    app = CacheMiddleware(site, cache=cache, routes=routes)
    for path in ["/", "/products", "/products/", "/products/7/x", "/products/mine", "/n/7\n"]:
        assert "cache-status" not in (await Exchange(app, path)).headers, path
    for path in ["/products/7", "/n/7", "/f/a/b.txt"]:
        assert outcome(await Exchange(app, path)) == "fwd=miss", path


async def test_routes_are_relative_to_the_mount_point(app):
    assert outcome(await Exchange(app, "/api/page", root_path="/api")) == "fwd=miss"
    assert outcome(await Exchange(app, "/page", root_path="/pa")) == "fwd=miss"


async def test_every_part_of_the_url_is_in_the_key(app, site):
    requests = [
        {},
        {"scheme": "https"},
        {"headers": {"host": "other.test"}},
        {"headers": {"host": "shop.test:81"}},
        {"headers": {"x-forwarded-host": "other.test"}},
        {"headers": {"forwarded": "for=192.0.2.1;host=other.test"}},
        {"target": "/page?a=1&b=2"},
        {"target": "/page?b=2&a=1"},
        {"target": "/products/7?x"},
        {"target": "/products/7", "raw_path": b"/products/%37"},
        {"target": "/products/7", "raw_path": b"/products/7"},
    ]
    first = [(await Exchange(app, **request)).text for request in requests]
    assert len(set(first)) == len(requests)
    assert [(await Exchange(app, **request)).text for request in requests] == first
    same = {"forwarded": "for=192.0.2.9"}
    assert (await Exchange(app, headers=same)).text == first[0]


async def test_head_and_get_share_an_entry(app, site):
    head, get, again = [await Exchange(app, method=method) for method in ("HEAD", "GET", "HEAD")]
    assert (head.content, get.content, again.content) == (b"", b"v1 #1", b"")
    assert head.headers["content-length"] == again.headers["content-length"] == "5"
    assert head.headers["etag"] == get.headers["etag"]


async def test_head_has_no_body_when_the_page_is_not_stored(app, site):
    site.status = 500
    response = await Exchange(app, method="HEAD")
    assert (response.status_code, response.content) == (500, b"")


async def test_vary_selects_and_each_variant_is_rendered_once(app, site):
    site.headers = {"Vary": "Accept-Language"}
    site.body = lambda scope: b"in " + header(scope, "accept-language")
    wanted = [
        {"accept-language": "de"},
        {"accept-language": "fr"},
        {"accept-language": ""},
        {},
    ] * 25
    responses = await asyncio.gather(*(Exchange(app, headers=h) for h in wanted))
    assert [r.text for r in responses] == ["in de", "in fr", "in ", "in "] * 25
    assert site.loads == 4


async def test_a_variant_may_vary_by_further_headers(cache):
    site = Site()

    def body(scope):
        french = header(scope, "lang") == b"fr"
        site.headers = {"vary": "lang, region" if french else "lang"}
        return header(scope, "lang") + header(scope, "region") * french

    site.body = body
    app = CacheMiddleware(site, cache=cache, routes={"/page": 60})
    cases = [("de", "-at", "de"), ("fr", "-ca", "fr-ca"), ("fr", "-be", "fr-be")]
    for lang, region, expected in cases * 2:
        assert (await Exchange(app, headers={"lang": lang, "region": region})).text == expected
    assert site.loads == 3


async def test_connection_headers_are_dropped_and_other_caches_are_kept(app, site):
    site.headers = {"connection": "X-Hop", "x-hop": "1", "cache-status": "inner; hit"}
    await Exchange(app)
    hit = await Exchange(app)
    assert not {"connection", "x-hop"} & hit.headers.keys()
    assert hit.headers["cache-status"].startswith("inner; hit, asynccache; hit; ttl=")


async def test_age_counts_from_the_origin(app, site, monkeypatch):
    site.headers = {"age": "100"}
    clock = type("Clock", (), {"time": lambda: now})
    monkeypatch.setattr(_page, "time", clock)
    now = 1000.0
    await Exchange(app)
    now += 7
    assert (await Exchange(app)).headers.get_list("age") == ["107"]
    now -= 60  # A worker whose clock is behind.
    assert (await Exchange(app)).headers["age"] == "100"


@pytest.mark.parametrize(
    ("headers", "most"),
    [
        ({"cache-control": "max-age=9999"}, 60),
        ({"cache-control": 'MAX-AGE="20"'}, 20),
        ({"cache-control": "max-age=0, s-maxage=20"}, 20),
        ({"cache-control": 'x="no-store, max-age=1", max-age=20, max-age=50'}, 20),
        ({"cache-control": "max-age=50", "age": "30"}, 20),
        ({"cache-control": "max-age=20", "expires": "0"}, 20),
        ({"cache-control": "max-age=" + "9" * 5000}, 60),
        ({"cache-control": "no-store", "cdn-cache-control": "max-age=20"}, 20),
        ({"expires": "0", "cdn-cache-control": "public, max-age=20"}, 20),
        ({"expires": "Mon, 03 Mar 2098 10:00:00 GMT"}, 60),
        ({"expires": "Monday, 03-Mar-64 10:00:00 gmt"}, 60),
        ({"expires": "Mon Mar  3 10:00:00 2098"}, 60),
        ({"date": LONG_AGO}, 60),
    ],
)
async def test_a_response_can_shorten_its_life_but_not_lengthen_it(app, site, headers, most):
    site.headers = headers
    assert most - 10 <= ttl_of(await Exchange(app)) <= most
    assert outcome(await Exchange(app)) == "hit"


@pytest.mark.parametrize("header", ["cache-control", "expires"])
async def test_a_response_is_as_old_as_its_date(app, site, header):
    now = time.time()
    lifetime = {"cache-control": "max-age=950", "expires": formatdate(now + 50, usegmt=True)}
    site.headers = {"date": formatdate(now - 900, usegmt=True), header: lifetime[header]}
    assert 20 <= ttl_of(await Exchange(app)) <= 50
    assert 900 <= int((await Exchange(app)).headers["age"]) <= 930


async def test_a_404_has_a_short_life_of_its_own(site, cache):
    site.status = 404
    assert ttl_of(await Exchange(caching(site, cache, 3600))) <= 10
    longer = caching(site, cache, Rule(3600, not_found_ttl=100))
    assert 60 <= ttl_of(await Exchange(longer, "/page?2")) <= 100
    never = caching(site, cache, Rule(3600, not_found_ttl=0))
    assert outcome(await Exchange(never, "/page?3")) == "fwd=miss; stored=?0"


@pytest.mark.parametrize(
    ("status", "headers", "ttl"),
    [
        (200, {}, None),
        (200, {"cache-control": "public, stale-if-error=60"}, None),
        (200, {"cache-control": "max-age=0"}, None),
        (500, {"cache-control": "max-age=900"}, None),
        (200, {"cache-control": "max-age=900"}, 900),
        (200, {"cache-control": "max-age=5", "cdn-cache-control": "max-age=900"}, 900),
        (404, {"cache-control": "s-maxage=900"}, 900),
        (302, {"cache-control": "max-age=900"}, 900),
        (200, {"cache-control": "max-age=999999999"}, 365 * 86_400),
    ],
    ids=str,
)
async def test_a_rule_can_leave_the_lifetime_to_the_response(site, cache, status, headers, ttl):
    site.status, site.headers = status, headers
    app = caching(site, cache, Rule())
    _, second = await Exchange(app), await Exchange(app)
    assert outcome(second) == ("hit" if ttl else "fwd=miss; stored=?0")
    assert not ttl or ttl - 30 <= ttl_of(second) <= ttl


@pytest.mark.parametrize("path", ["/products/7", "/v1/products/7", "/edge/v1/products/7"])
async def test_a_pages_tag_works_with_and_without_its_prefix(app, cache, path):
    mounted = {"target": "/edge/v1/products/07", "root_path": "/edge/v1", "app_root_path": "/edge"}
    await Exchange(app, **mounted)
    await cache.invalidate_tags("page:/v2/products/7")
    assert outcome(await Exchange(app, **mounted)) == "hit"
    await cache.invalidate_tags(f"page:{path}")
    assert outcome(await Exchange(app, **mounted)) == "fwd=miss"


async def test_the_root_of_a_mount_is_tagged_without_its_slash(site, cache):
    app = CacheMiddleware(site, cache=cache, routes={"/": 60})
    await Exchange(app, "/v1", root_path="/v1")
    await cache.invalidate_tags("page:/v1")
    assert outcome(await Exchange(app, "/v1", root_path="/v1")) == "fwd=miss"


async def test_local_copies_serve_each_variant(site, make_cache):
    cache = make_cache(local=True)
    site.headers, site.body = {"vary": "accept"}, lambda scope: header(scope, "accept")
    app = caching(site, cache)
    for kind in ("a/b", "c/d"):
        assert (
            await copied(cache, lambda k=kind: Exchange(app, headers={"accept": k}))
        ).text == kind
    await cache.invalidate_tags("page:/page")
    assert outcome(await Exchange(app, headers={"accept": "c/d"})) == "fwd=miss"


async def test_a_page_expires_when_its_own_headers_say(app, site):
    site.headers = {"cache-control": "max-age=1"}
    await Exchange(app)

    async def rendered_again():
        return (await Exchange(app)).text == "v1 #2"

    await until(rendered_again)


async def test_the_etag_follows_the_content_alone(site, make_cache):
    site.body = b"same"
    workers = [
        CacheMiddleware(
            site, cache=make_cache(namespace=f"etag-{n}-{time.time()}"), routes={"/page": 9}
        )
        for n in range(2)
    ]
    one, other = [(await Exchange(worker)).headers["etag"] for worker in workers]
    assert (one, site.loads) == (other, 2)


@pytest.mark.parametrize("form", ["{}", "W/{}", '"other", {}', "*"])
async def test_a_client_that_has_the_page_gets_304(app, site, form):
    site.headers = {"content-type": "text/html", "cache-control": "max-age=50", "vary": "accept"}
    weak, _, etag = (await Exchange(app)).headers["etag"].partition("/")
    assert weak == "W"
    response = await Exchange(app, headers={"if-none-match": form.format(etag)})
    assert (response.status_code, response.content, outcome(response)) == (304, b"", "hit")
    assert set(response.headers) == {"etag", "cache-control", "vary", "age", "cache-status"}


async def test_there_is_no_304_after_a_change(app, site, cache):
    old = {"if-none-match": (await Exchange(app, "/products/7")).headers["etag"]}
    site.version = 2
    await cache.invalidate_tags("product:7")
    for headers in (old, {"if-modified-since": formatdate(time.time() + 5, usegmt=True)}):
        response = await Exchange(app, "/products/7", headers)
        assert (response.status_code, response.text) == (200, "v2 #2")


async def test_a_conditional_miss_stores_the_whole_page(app, site):
    site.headers = {"etag": '"mine"', "last-modified": LONG_AGO}
    assert (await Exchange(app, headers={"if-none-match": '"mine"'})).status_code == 304
    assert not header(site.scopes[0], "if-none-match")
    assert (await Exchange(app)).text == "v1 #1"
    for headers, status in [
        ({"if-modified-since": LONG_AGO}, 304),
        ({"if-modified-since": "Sat, 05 Nov 1994 08:49:37 GMT"}, 200),
        ({"if-modified-since": "yesterday"}, 200),
        ({"if-modified-since": LONG_AGO, "if-none-match": '"other"'}, 200),
    ]:
        assert (await Exchange(app, headers=headers)).status_code == status


async def test_a_response_that_is_not_stored_keeps_its_304(app, site):
    site.headers = {"etag": '"mine"', "cache-control": "no-cache"}
    response = await Exchange(app, headers={"if-none-match": '"mine"'})
    assert (response.status_code, response.content) == (304, b"")
    assert "content-length" not in response.headers
    assert (await Exchange(app, headers={"if-none-match": '"other"'})).text == "v1 #2"


async def test_a_404_never_becomes_a_304(app, site):
    site.status = 404
    assert (await Exchange(app, headers={"if-none-match": "*"})).status_code == 404


async def test_a_reload_does_not_reach_the_origin(app):
    await Exchange(app)
    assert outcome(await Exchange(app, headers={"cache-control": "no-cache"})) == "hit"


@pytest.mark.parametrize(
    ("sent", "parsed"),
    [(text, "7") for text in ("7", "007", "+7", "7.0", " 7")]
    + [("A" * 32, "aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa"), ("007", "007"), ("a:b}", "a:b}")],
)
async def test_a_tag_reaches_every_spelling_of_its_parameter(app, cache, sent, parsed):
    await Exchange(app, f"/products/{sent}")
    await cache.invalidate_tags("product:8")
    assert outcome(await Exchange(app, f"/products/{sent}")) == "hit"
    await cache.invalidate_tags(f"product:{parsed}")
    assert outcome(await Exchange(app, f"/products/{sent}")) == "fwd=miss"


async def test_invalidation_beats_a_running_render(app, site, cache):
    site.hold()
    slow = Exchange(app)
    gate = await site.held()
    site.version = 2
    await cache.invalidate_tags("page:/page")
    gate.set()
    assert (await slow).text == "v1 #1"
    assert (await Exchange(app)).text == "v2 #2"


@pytest.mark.parametrize(
    ("method", "status", "after"),
    [
        ("PUT", 204, "fwd=miss"),
        ("PURGE", 303, "fwd=miss"),
        ("POST", 403, "hit"),
        ("OPTIONS", 200, "hit"),
    ],
)
async def test_a_successful_write_invalidates_its_path(app, site, method, status, after):
    for target in ("/products/7?size=m", "/products/8"):
        await Exchange(app, target)
    site.status = status
    await Exchange(app, "/products/7", method=method)
    site.status = 200
    assert outcome(await Exchange(app, "/products/7?size=m")) == after
    assert outcome(await Exchange(app, "/products/8")) == "hit"


async def test_a_write_invalidates_before_its_answer_and_after_a_late_commit(site, cache):
    answered, commit = asyncio.Event(), asyncio.Event()

    async def commits_late(scope, receive, send):
        await site(scope, receive, send)
        if scope["method"] == "PUT":
            answered.set()
            await commit.wait()
            site.version = 2

    app = CacheMiddleware(commits_late, cache=cache, routes={"/page": 60})
    await Exchange(app)
    write = Exchange(app, method="PUT")
    await answered.wait()
    assert outcome(await Exchange(app)) == "fwd=miss"
    commit.set()
    await write
    assert (await Exchange(app)).text.startswith("v2")


async def test_a_page_in_another_format_is_a_miss(app, monkeypatch):
    await Exchange(app)
    monkeypatch.setattr(_page, "_FORMAT", b"0")
    assert [outcome(await Exchange(app)) for _ in range(2)] == ["fwd=miss", "hit"]


async def test_a_cancelled_request_hands_the_render_to_a_waiter(app, site, cache):
    site.hold()
    first = Exchange(app)
    await site.held()
    waiter = await joined(cache, Exchange(app))
    first.task.cancel()
    assert (await waiter).text == "v1 #2"
    assert first.task.cancelled() and not first.sent


@pytest.mark.parametrize(
    ("routes", "error"),
    [
        (lambda: ["/page"], "must map paths"),
        (lambda: {"page": 60}, "must be a path"),
        (lambda: {"/page?x=1": 60}, "no query"),
        (lambda: {"/p/<int:id>": 60}, "write a parameter as"),
        (lambda: {"/p/{a}-{b}": 60}, "at most one"),
        (lambda: {"/p/{a}/{a}": 60}, "twice"),
        (lambda: {"/p/{a:path}/x": 60}, "last segment"),
        (lambda: {"/p": "60 parsecs"}, "the units are"),
        (lambda: {"/p": 0}, "positive"),
        (lambda: {"/p": Rule(1, stale_for=float("inf"))}, "a year"),
        (lambda: {"/p": Rule(1, tags="p")}, "bare string"),
        (lambda: {"/p": Rule(1, user="id")}, "function"),
        (lambda: {"/p/{id}": Rule(1, tags=["p:{di}"])}, "'di'"),
        (lambda: {"/p": Rule(1, soft_timeout=1)}, "add stale_if_error"),
        (lambda: {"/p": Rule(1, stale_on=[500])}, "exception classes"),
        (lambda: {"/p": Rule(1, post="yes")}, "function of the body"),
        (lambda: {"/p": Rule(1, ignore_cookie=["a"])}, "ignore_cookies"),
        (lambda: {"/p": Rule(1, key_headers="x-a")}, "bare string"),
        (lambda: {"/p": Rule(1, key_headers=["x-a, x-b"])}, "one name"),
        (lambda: {"/p": Rule(1, ignore_headers=["Cookie"])}, "in ignore_cookies"),
        (lambda: {"/p": Rule(1, key_query=["a"], ignore_query=["a"])}, "both"),
        (lambda: {"/p": Rule(1, user_cookies=["sid"])}, "need user="),
        (lambda: {"/p/{user}": Rule(1, user=str)}, "rename"),
    ],
)
def test_a_bad_route_is_refused_at_once(routes, error):
    with pytest.raises((TypeError, ValueError), match=error):
        CacheMiddleware(Site(), cache=Cache(), routes=routes())
