"""One client's response never reaches another."""

import asyncio
from types import SimpleNamespace

import pytest

from asynccache import keep_private
from asynccache.asgi import CacheMiddleware, Rule
from tests.helpers import sleeping, total, until
from tests.integrations.web import Exchange, blamed, caching, client_of, header, outcome

BYPASSED = "fwd=bypass; detail=credentials"
NO_HTTP_DATES = [
    "Mon, 03 Mar 2098 10:00:00 PDT",
    "Mon 03 Mar 2098 10.00.00",
    "3 March 64 1:00",
    "Mon, 33 Mar 2098 10:00:00 GMT",
]


@pytest.fixture
def app(site, cache):
    return CacheMiddleware(site, cache=cache, routes={"/page": 60})


async def crowd(app, site, cache, size=5, **first):
    """The responses to requests that all wait for the first one's render, and to a later one."""
    site.hold()
    exchanges = [Exchange(app, **first)]
    gate = await site.held()
    exchanges += [Exchange(app) for _ in range(size - 1)]
    await until(lambda: total(cache, "coalesced") == size - 1)
    gate.set()
    return [*await asyncio.gather(*exchanges), await Exchange(app)]


@pytest.mark.parametrize(
    "credentials",
    [
        {"headers": {name: "x"}}
        for name in [
            "authorization",
            "Cookie",
            "proxy-authorization",
            "x-api-key",
            "apikey",
            "x-auth-token",
            "x-forwarded-user",
            "remote-user",
            "cf-access-jwt-assertion",
            "x-session-id",
            "x-client-cert",
        ]
    ]
    + [
        {"user": SimpleNamespace(is_authenticated=True)},
        {"user": "an object of the application's"},
        {"session": {"id": 1}},
        {"extensions": {"tls": {"client_cert_chain": ["pem"]}}},
    ],
    ids=str,
)
async def test_credentials_bypass_the_cache_both_ways(app, credentials):
    responses = [await Exchange(app, **sent) for sent in (credentials, {}, credentials, {})]
    assert [r.text for r in responses] == ["v1 #1", "v1 #2", "v1 #3", "v1 #2"]
    assert outcome(responses[2]) == BYPASSED


async def test_what_browsers_and_proxies_always_send_is_no_credential(app):
    names = "user-agent sec-fetch-user sec-ch-ua x-forwarded-for x-request-id x-user-agent referer"
    anonymous = {"user": SimpleNamespace(is_authenticated=False), "session": {}}
    response = await Exchange(app, headers=dict.fromkeys(names.split(), "x"), **anonymous)
    assert outcome(response) == "fwd=miss"


@pytest.mark.parametrize(
    ("status", "headers"),
    [(200, {"cache-control": value}) for value in ("no-store", "public, Private", "no-cache")]
    + [(200, {"cache-control": value}) for value in ('private="x"', "max-age=0", "max-age=soon")]
    + [(200, {"Set-Cookie": "id=1", "cache-control": "public, s-maxage=60"})]
    + [(200, {"cache-control": "max-age=60", "Cache-Control": "no-store"})]
    + [(200, {"vary": "accept, *"}), (200, {"expires": "0"})]
    + [(200, {"expires": value}) for value in NO_HTTP_DATES]
    + [(200, {"date": "Sun, 06 Nov 1994 08:49:37 GMT", "cache-control": "max-age=300"})]
    + [(200, {"cache-control": "max-age=60", "cdn-cache-control": "no-store"})]
    + [(200, {"cache-control": "private", "cdn-cache-control": "stale-if-error=60"})]
    + [(status, {}) for status in (206, 302, 304, 401, 403, 429, 500)],
    ids=str,
)
async def test_an_unshareable_response_is_neither_stored_nor_given_to_waiters(
    app, site, cache, status, headers
):
    site.status, site.headers = status, headers
    responses = await crowd(app, site, cache)
    assert len({response.text for response in responses}) == len(responses)
    assert {(r.status_code, outcome(r)) for r in responses} == {(status, "fwd=miss; stored=?0")}


@pytest.mark.parametrize("url", ["redis"], indirect=True)
async def test_a_cookie_does_not_reach_a_waiter_in_another_process(app, site, make_cache):
    elsewhere = make_cache()
    site.headers = {"set-cookie": "id=1"}
    site.hold()
    first = Exchange(app)
    gate = await site.held()
    waiter = Exchange(CacheMiddleware(site, cache=elsewhere, routes={"/page": 60}))
    await sleeping(elsewhere)
    gate.set()
    assert [(await first).text, (await waiter).text] == ["v1 #1", "v1 #2"]


async def test_an_exception_is_for_the_request_that_caused_it(app, site, cache):
    site.hold()
    site.error = ValueError("quotes the first request")
    first = Exchange(app)
    gate = await site.held()
    site.error = None
    waiter = Exchange(app)
    await until(lambda: total(cache, "coalesced"))
    gate.set()
    with pytest.raises(ValueError, match="quotes"):
        await first
    assert (await waiter).text == "v1 #2"


async def test_a_handler_can_keep_its_page_private(site, cache):
    async def handler(scope, receive, send):
        keep_private()
        await site(scope, receive, send)

    app = CacheMiddleware(handler, cache=cache, routes={"/page": 60})
    assert len({response.text for response in await crowd(app, site, cache)}) == 6


@pytest.mark.parametrize("replace", [False, True])
async def test_a_page_that_starts_a_session_is_private_though_the_cookie_is_set_outside(
    site, cache, replace
):
    async def form(scope, receive, send):
        if replace:
            scope["session"] = {}
        scope["session"]["csrf"] = "secret"
        await site(scope, receive, send)

    app = CacheMiddleware(form, cache=cache, routes={"/page": 60})
    for expected in ("v1 #1", "v1 #2"):
        exchange = Exchange(app, session={})
        assert (await exchange).text == expected
        assert exchange.scope["session"] == {"csrf": "secret"}


@pytest.mark.parametrize(
    "headers",
    [
        {"range": "bytes=0-1"},
        {"if-match": '"x"'},
        {"cache-control": "No-Store"},
        {"content-length": 3},
    ],
    ids=str,
)
async def test_some_requests_are_for_the_origin_alone(app, headers):
    assert outcome(await Exchange(app, headers=headers)) == "fwd=bypass; detail=request"
    assert (await Exchange(app)).text == "v1 #2"


async def test_a_page_made_from_an_unannounced_request_body_is_private(site, cache):
    async def echo(scope, receive, send):
        site.body = (await receive())["body"]
        await site(scope, receive, send)

    app = CacheMiddleware(echo, cache=cache, routes={"/page": 60})
    assert (await Exchange(app, body=b"mine")).text == "mine"
    assert (await Exchange(app)).text == ""


@pytest.fixture
def personal(site, cache):
    async def user(scope):
        return {b"t1": "ann", b"t2": "ann", b"t3": 7}.get(header(scope, "authorization"))

    rule = Rule(60, user=user, tags=["user:{user}"], user_headers=["Authorization"])
    return CacheMiddleware(site, cache=cache, routes={"/page": rule})


async def as_each(app, *tokens):
    sent = [{"authorization": token} if token else {} for token in tokens]
    return [(await Exchange(app, headers=headers)).text[3:] for headers in sent]


async def test_a_named_user_has_entries_of_their_own(personal):
    assert await as_each(personal, "t1", "t3", None) == ["#1", "#2", "#3"]
    assert await as_each(personal, "t2", "t3", None) == ["#1", "#2", "#3"]


async def test_credentials_that_name_nobody_still_bypass(personal):
    assert await as_each(personal, "bad", "bad", None) == ["#1", "#2", "#3"]


async def test_one_users_pages_can_be_invalidated(personal, cache):
    await as_each(personal, "t1", "t3")
    await cache.invalidate_tags("user:7")
    assert await as_each(personal, "t1", "t3") == ["#1", "#3"]


async def test_a_cookie_is_not_stored_even_for_a_named_user(personal, site):
    site.headers = {"set-cookie": "id=1"}
    assert await as_each(personal, "t1", "t1") == ["#1", "#2"]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"headers": {name: "a=1"}}, {"headers": {name: "a=2"}})
        for name in ("authorization", "cookie")
    ]
    + [({"session": {"id": 1}}, {"session": {"id": 2}})]
    + [[{"extensions": {"tls": {"client_cert_chain": [pem]}}} for pem in "ab"]],
    ids=str,
)
async def test_naming_a_user_does_not_let_other_credentials_share_a_page(site, cache, one, other):
    app = caching(site, cache, Rule(60, user=lambda scope: "public"))
    found = [(await Exchange(app, **sent)).text[3:] for sent in (one, other, {}, one)]
    assert found == ["#1", "#2", "#3", "#1"]


async def test_a_rule_accounts_only_for_the_credentials_that_it_lists(site, cache):
    app = caching(site, cache, Rule(60, user=lambda scope: "ann", user_cookies=["sid"]))
    sent = [{"cookie": "sid=1"}, {"cookie": "sid=2"}, {"cookie": "sid=1; as=bob"}]
    responses = [await Exchange(app, headers=headers) for headers in sent]
    assert [r.text[3:] for r in responses] == ["#1", "#1", "#2"]
    assert (blamed(responses[2]), header(site.scopes[0], "cookie")) == (["cookie:as"], b"sid=1")


@pytest.mark.parametrize(
    ("sent", "cache_control"),
    [
        ({}, "private"),
        ({"cache-control": "private, max-age=60"}, "private, max-age=60"),
        ({"cache-control": "Public, s-maxage=90, max-age=60"}, "private, max-age=60"),
        ({"cdn-cache-control": "max-age=60", "surrogate-control": "max-age=60"}, "private"),
    ],
    ids=str,
)
async def test_a_users_page_goes_out_as_private(personal, site, sent, cache_control):
    site.headers = sent
    for expected in ("fwd=miss", "hit"):
        response = await Exchange(personal, headers={"authorization": "t1"})
        assert outcome(response) == expected
        controls = {name: it for name, it in response.headers.items() if name.endswith("-control")}
        assert controls == {"cache-control": cache_control}


async def test_a_private_page_is_not_stored_for_nobody(personal, site):
    site.headers = {"cache-control": "private"}
    assert await as_each(personal, None, None) == ["#1", "#2"]


async def test_an_empty_name_is_nobody(site, cache):
    app = CacheMiddleware(site, cache=cache, routes={"/page": Rule(60, user=lambda scope: "")})
    assert await as_each(app, "t1", "t2") == ["#1", "#2"]


@pytest.mark.parametrize("name", [True, object()], ids=["bool", "object"])
async def test_a_name_that_may_not_tell_users_apart_is_an_error(site, cache, name):
    app = CacheMiddleware(site, cache=cache, routes={"/page": Rule(60, user=lambda scope: name)})
    with pytest.raises(TypeError, match="identifies one user"):
        await Exchange(app)


@pytest.mark.parametrize("url", ["redis"], indirect=True)
async def test_no_credential_is_written_to_redis(personal, site, raw, namespace):
    site.headers = {"vary": "cookie"}
    for cookie in ("hunter2-a", "hunter2-b"):
        await Exchange(personal, "/page?key=hunter2", {"authorization": "t1", "cookie": cookie})
    read = {b"string": raw.get, b"zset": lambda key: b"".join(raw.zrange(key, 0, -1))}
    stored = [key + read[raw.type(key)](key) for key in raw.scan_iter(f"*{namespace}*")]
    assert sum(b"v1 #" in item for item in stored) == 2
    assert not any(b"hunter2" in item for item in stored)


async def test_a_host_in_capitals_cannot_store_its_answer_for_everyone(site, cache):
    site.body = lambda scope: {b"shop.test": b"Tea"}.get(header(scope, "host"), b"No such shop")
    app = CacheMiddleware(site, cache=cache, routes={"/page": 60})
    await Exchange(app, headers={"host": "SHOP.test"})
    assert (await Exchange(app)).text == "Tea"


@pytest.mark.parametrize("name", ["x-http-method", "x-method-override", "x-http-method-override"])
async def test_an_overridden_method_cannot_store_its_answer_for_everyone(site, cache, name):
    site.body = lambda scope: header(scope, name) or b"GET"
    app = CacheMiddleware(site, cache=cache, routes={"/page": 60})
    await Exchange(app, headers={name: "OPTIONS"})
    assert (await Exchange(app)).text == "GET"


@pytest.mark.parametrize("name", ["accept-language", "x-forwarded-host"])
async def test_a_header_split_over_lines_cannot_choose_what_others_get(site, cache, name):
    """Frameworks read only the first line, or only the last."""
    site.headers = {"vary": "accept-language"}
    site.body = lambda scope: header(scope, name)
    async with client_of(CacheMiddleware(site, cache=cache, routes={"/page": 60})) as client:
        await client.get("/page", headers=[(name, "de"), (name, "en")])
        assert (await client.get("/page", headers={name: "de, en"})).text == "de, en"


async def test_a_page_that_changes_a_list_in_the_session_is_private(site, cache):
    site.body = lambda scope: scope["session"]["flashes"].pop()
    app = CacheMiddleware(site, cache=cache, routes={"/page": Rule(60, user=lambda scope: "u1")})
    for message in (b"Saved", b"Deleted"):
        assert (await Exchange(app, session={"flashes": [message]})).content == message
