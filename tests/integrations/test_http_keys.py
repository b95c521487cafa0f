"""Which headers, cookies and query parameters tell two requests apart."""

import gzip

import pytest

from asynccache.asgi import Rule
from tests.integrations.web import Exchange, blamed, caching, header, outcome

ENCODINGS = [
    "gzip, deflate, br, zstd",
    "gzip, deflate, br",
    "gzip, deflate",
    "br;q=1.0, GZIP;q=0.8",
]


def browser(n):
    return {
        "User-Agent": f"Mozilla/5.0 ({n})",
        "accept": f"text/html,*/*;q=0.{n}",
        "accept-language": f"en-{n}",
        "accept-encoding": ENCODINGS[n % len(ENCODINGS)],
        "cookie": f"_ga=GA1.1.{n}; _ga_X{n}=GS1.{n}; _fbp=fb.1.{n}; _hjSession_1={n}; __cf_bm={n};",
        "referer": f"https://search.test/{n}",
        "sec-ch-ua": f'"Chromium";v="{n}"',
        "sec-fetch-site": "none",
        "x-forwarded-for": f"192.0.2.{n}",
        "x-forwarded-proto": "https",
        "x-request-id": n,
        "traceparent": f"00-{n:032x}-{n:016x}-01",
        "x-b3-spanid": n,
        "baggage": f"sentry-trace_id={n:032x}, sentry-sample_rand=0.{n}",
    }


async def renders(app, *requests, **common):
    """For each request, the number of the render that answered it."""
    sent = ({"target": it} if isinstance(it, str) else {"headers": it} for it in requests)
    return [int((await Exchange(app, **it, **common)).text.partition("#")[2]) for it in sent]


@pytest.mark.parametrize("compresses", [False, True])
async def test_fifty_browsers_cost_one_render(site, cache, compresses):
    if compresses:
        site.headers = {"vary": "Accept-Encoding, Cookie", "content-encoding": "gzip"}
        site.body = gzip.compress(b"v1 #1")
    assert await renders(caching(site, cache), *map(browser, range(50))) == [1] * 50
    assert (site.loads, header(site.scopes[0], "cookie")) == (1, b"")
    assert not cache.stats()["/page"].split


@pytest.mark.parametrize(
    "name",
    [
        *("X-Tenant-Id", "x-customer-id", "x-client-id", "x-scope-orgid", "remote-email"),
        *("tailscale-user-login", "ssl-client-subject-dn", "x-amzn-oidc-identity", "hx-request"),
        *("x_forwarded_for", "origin", "cf-ipcountry"),
    ],
)
async def test_a_header_that_is_not_known_to_be_harmless_is_in_the_key(site, cache, name):
    app = caching(site, cache)
    assert await renders(app, {name: "a"}, {}, {name: "b"}, {name: ""}, {name: "a"}) == [
        1,
        2,
        3,
        4,
        1,
    ]
    assert blamed(await Exchange(app, headers={name: "a"})) == [name.lower()]
    assert cache.stats()["/page"].split == {name.lower(): 5}


async def test_baggage_is_in_the_key_except_for_what_describes_the_trace(site, cache):
    sent = ["tenant=a", "tenant=b", "sentry-trace_id=1", "sentry-trace_id=2, tenant=a"]
    assert await renders(caching(site, cache), *({"Baggage": it} for it in sent)) == [1, 2, 3, 1]
    assert cache.stats()["/page"].split == {"baggage": 3}


@pytest.mark.parametrize("name", ["x-forwarded-server", "fly-forwarded-proto", "fastly-ssl"])
async def test_a_proxys_word_on_the_host_or_scheme_is_in_the_key(site, cache, name):
    assert await renders(caching(site, cache), {name: "a"}, {name: "b"}, {name: "a"}) == [1, 2, 1]


@pytest.mark.parametrize("address", ["203.0.113.7", "2001:db8::7"])
@pytest.mark.parametrize("source", ["server", "x-forwarded-for", "cf-connecting-ip"])
@pytest.mark.parametrize("place", ["body", "gzip", "header"])
async def test_a_page_that_shows_its_clients_address_is_not_shared(
    site, cache, address, source, place
):
    shown = (
        {"body": f"From {address}.".encode()} if place == "body" else {"headers": {"a": address}}
    )
    vars(site).update(shown)
    if place == "gzip":
        site.body, site.headers = gzip.compress(address.encode() * 9), {"content-encoding": "gzip"}
    sent = {"client": (address, 1)} if source == "server" else {"headers": {source: address}}
    assert outcome(await Exchange(caching(site, cache), **sent)) == "fwd=miss; stored=?0"


@pytest.mark.parametrize("by", ["vary", "key_headers", "loopback"])
async def test_an_address_that_is_keyed_or_says_nothing_may_be_in_a_page(site, cache, by):
    address = "127.0.0.1" if by == "loopback" else "203.0.113.7"
    site.body, site.headers = address.encode(), {by: "X-Real-IP"}
    app = caching(site, cache, key_headers=["x-real-ip"] * (by == "key_headers"))
    sent = {"headers": {"x-real-ip": address}, "client": (address, 1)}
    assert [outcome(await Exchange(app, **sent)) for _ in range(2)] == ["fwd=miss", "hit"]


async def test_the_order_of_headers_does_not_count(site, cache):
    assert await renders(caching(site, cache), {"a": 1, "b": 2}, {"b": 2, "a": 1}) == [1, 1]


async def test_a_bypass_says_why_and_changes_nothing(site, cache):
    app, sent = caching(site, cache), {"cookie": "_ga=1; sid=2; hunter2", "x-api-key": "3"}
    assert blamed(await Exchange(app, headers=sent)) == ["cookie:sid", "cookie", "x-api-key"]
    assert header(site.scopes[0], "cookie") == b"_ga=1; sid=2; hunter2"
    await Exchange(app, headers={"range": "bytes=0-1"})
    assert cache.stats()["/page"].bypassed == {
        "cookie:sid": 1,
        "cookie": 1,
        "x-api-key": 1,
        "range": 1,
    }


@pytest.mark.parametrize(
    "cookie", ["_gateway=1", "_ga", '_ga="1; sid=2"', "amp_session=1", "_GA=1"]
)
async def test_a_cookie_that_only_resembles_a_harmless_one_is_not_shared(site, cache, cookie):
    site.body = lambda scope: header(scope, "cookie")
    app = caching(site, cache)
    await Exchange(app, headers={"cookie": cookie})
    assert (await Exchange(app)).text == ""


async def test_names_that_clients_choose_stay_text_and_are_bounded(site, cache):
    app = caching(site, cache)
    odd = await Exchange(app, headers={"cookie": 'a", b\xe9' + "c" * 999 + "=1"})
    assert blamed(odd) == ["cookie:a___b_" + "c" * 37]
    for n in range(10):
        response = await Exchange(app, headers={f"x-{n}-{m}": 1 for m in range(20)})
    assert (len(blamed(response)), len(cache.stats()["/page"].split)) == (8, 51)


async def test_ignored_names_reach_neither_the_key_nor_the_render(site, cache):
    options = {"ignore_headers": ["X-Build-*"], "ignore_cookies": ["consent"]}
    app = caching(site, cache, Rule(60, ignore_query=["utm_*"]), **options)
    first = Exchange(app, "/page?utm_a=1&b=2&%75tm_c", {"x-build-id": 1, "cookie": "consent=1"})
    await first
    assert await renders(app, "/page?b=2", "/page?b=3", "/page?b=2&utm_a=9") == [1, 2, 1]
    seen = site.scopes[0]
    assert (seen["query_string"], dict(seen["headers"]).keys()) == (
        b"b=2",
        {b"host", b"accept-encoding"},
    )
    assert first.scope["query_string"].startswith(b"utm_a") and header(first.scope, "cookie")


async def test_keyed_names_split_a_page_and_reach_the_render(site, cache):
    rule = Rule(60, key_headers=["Accept-Language", "x-api-key"], key_cookies=["lang", "_ga"])
    app = caching(site, cache, rule, ignore_cookies=["*"])
    sent = [{"cookie": "a=1; lang=de"}, {"cookie": "lang=fr"}, {"cookie": "_ga=1"}]
    sent += [{"accept-language": "de"}, {"x-api-key": 1}, {}]
    assert await renders(app, *sent, *sent) == [1, 2, 3, 4, 5, 6] * 2
    assert header(site.scopes[0], "cookie") == b"lang=de"


async def test_key_query_leaves_out_all_other_parameters(site, cache):
    app = caching(site, cache, Rule(60, key_query=["page"]))
    targets = "/page?page=1&x=1", "/page?x=2&page=1", "/page?page=2", "/page?page=1&page=2"
    assert await renders(app, *targets) == [1, 1, 2, 3]
    assert await renders(caching(site, cache, Rule(60, key_query=[])), "/page?a", "/page") == [4, 4]


async def test_no_client_gets_a_coding_that_it_did_not_accept_or_misses_one_that_it_did(
    site, cache
):
    def body(scope):
        packs = b"gzip" in header(scope, "accept-encoding")
        site.headers = {"vary": "accept-encoding"} | ({"content-encoding": "gzip"} if packs else {})
        return gzip.compress(b"page") if packs else b"page"

    site.body, app = body, caching(site, cache)
    plain = ["gzip;q=0", "gzip; q=0.000, identity", "*", "", "br", "x-gzip-not"]
    packed = ["GZip", "gzip;q=0.001", " deflate ,gzip"]
    for order in (plain + packed, packed + plain):
        await cache.clear()
        for accepted in order * 2:
            response = await Exchange(app, headers={"accept-encoding": accepted})
            assert ("content-encoding" in response.headers) == (accepted in packed), accepted
        assert outcome(response) == "hit"
