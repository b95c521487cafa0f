import asyncio

import pytest

from asynccache.asgi import RateLimitMiddleware
from tests.integrations.web import Exchange, header


@pytest.fixture
def limit(site, cache):
    def make(rate=1, **options):
        limiter = cache.rate_limiter("web", rate=rate, per=3600)
        return RateLimitMiddleware(site, limiter=limiter, **options)

    return make


async def statuses(app, *requests):
    return [(await Exchange(app, **request)).status_code for request in requests]


async def test_requests_over_the_limit_get_429_and_never_reach_the_application(limit, site):
    app = limit(rate=4)
    responses = await asyncio.gather(*(Exchange(app) for _ in range(20)))
    refused = [response for response in responses if response.status_code == 429]
    assert (len(refused), site.loads) == (16, 4)
    assert all(800 < int(response.headers["retry-after"]) <= 900 for response in refused)


async def test_no_forwarded_header_is_trusted(limit):
    claims = [{"headers": {name: "192.0.2.9"}} for name in ("x-forwarded-for", "x-real-ip")]
    claims.append({"headers": {"forwarded": "for=192.0.2.9"}})
    assert await statuses(limit(), {}, *claims) == [200, 429, 429, 429]


@pytest.mark.parametrize(
    ("one", "other", "second"),
    [
        ("192.0.2.1", "192.0.2.2", 200),
        ("2001:db8::1", "2001:db8:0:1::1", 200),
        ("2001:db8::1", "2001:db8::2", 429),
        ("::ffff:192.0.2.1", "::ffff:192.0.2.2", 200),
        ("::ffff:192.0.2.1", "192.0.2.1", 429),
        (None, None, 429),
    ],
)
async def test_which_addresses_share_a_limit(limit, one, other, second):
    requests = [{"client": host and (host, port)} for port, host in enumerate((one, other))]
    assert await statuses(limit(), *requests) == [200, second]


async def test_a_named_user_has_one_limit_everywhere_and_cannot_spend_an_address(limit):
    app = limit(user=lambda scope: header(scope, "name").decode())
    named = {"headers": {"name": "192.0.2.1"}}
    elsewhere = named | {"client": ("192.0.2.2", 1)}
    assert await statuses(app, named, elsewhere, {}, {}) == [200, 429, 200, 429]


async def test_only_listed_routes_count_however_they_are_spelled(limit):
    paths = ["/buy/1", "/page", "/page", "/buy/2", "/buy/2/", "//buy//2", "/buy/+2"]
    found = await statuses(limit(routes=["/buy/{id:int}"]), *({"target": path} for path in paths))
    assert found == [200, 200, 200, 429, 429, 429, 429]


@pytest.mark.parametrize(
    ("extensions", "refusal"),
    [({"websocket.http.response": {}}, "websocket.http.response.start"), ({}, "websocket.close")],
)
async def test_a_websocket_handshake_counts(limit, extensions, refusal):
    app = limit()
    await Exchange(app)
    handshake = Exchange(app, type="websocket", extensions=extensions)
    await handshake.task
    assert handshake.sent[0]["type"] == refusal


async def test_lifespan_is_not_counted(limit, site):
    app = limit()
    await Exchange(app, type="lifespan")
    assert (await Exchange(app)).status_code == 200


@pytest.mark.parametrize("url", ["redis"], indirect=True)
async def test_an_outage_is_no_error(site, make_cache, own_server):
    limiter = make_cache(own_server.url).rate_limiter("web", rate=5, per=3600)
    own_server.kill()
    assert (await Exchange(RateLimitMiddleware(site, limiter=limiter))).status_code == 200


async def test_bad_options_are_refused_at_once(site, cache, limit):
    with pytest.raises(TypeError, match="rate_limiter"):
        RateLimitMiddleware(site, limiter=cache)
    with pytest.raises(TypeError, match="bare string"):
        limit(routes="/buy")
    with pytest.raises(TypeError, match="bare string"):
        limit(methods="POST")
    for methods in ([], ["POST, PUT"]):
        with pytest.raises(ValueError, match="HTTP methods"):
            limit(methods=methods)


PREFLIGHT = {
    "method": "OPTIONS",
    "headers": {"origin": "http://a.test", "access-control-request-method": "POST"},
}


async def test_a_preflight_does_not_count_but_another_options_request_does(limit):
    requests = PREFLIGHT, {"method": "POST"}, PREFLIGHT, {"method": "OPTIONS"}
    assert await statuses(limit(), *requests) == [200, 200, 200, 429]


async def test_preflights_count_if_their_method_is_listed(limit):
    assert await statuses(limit(methods=["OPTIONS"]), PREFLIGHT, PREFLIGHT) == [200, 429]


async def test_only_listed_methods_count(limit):
    overridden = {"headers": {"x-http-method-override": "POST"}}
    requests = {}, {"method": "POST"}, {}, {"method": "POST"}, overridden
    assert await statuses(limit(methods=["post"]), *requests) == [200, 200, 200, 429, 429]


async def test_head_counts_as_get(limit):
    assert await statuses(limit(methods=["GET"]), {}, {"method": "HEAD"}) == [200, 429]


async def test_responses_say_what_is_left(limit):
    app = limit(rate=2, routes=["/page"])
    responses = [await Exchange(app) for _ in range(3)]
    assert {r.headers["ratelimit-policy"] for r in responses} == {'"web";q=2;w=3600'}
    left = [r.headers["ratelimit"].split(";t=") for r in responses]
    assert [remaining for remaining, _ in left] == ['"web";r=1', '"web";r=0', '"web";r=0']
    assert [round(int(reset), -2) for _, reset in left] == [1800, 3600, 1800]
    assert responses[2].headers["retry-after"] == left[2][1]
    assert "ratelimit" not in (await Exchange(app, "/other")).headers


async def test_each_of_several_limits_is_reported_and_its_name_stays_text(limit, cache):
    limiter = cache.rate_limiter('"é"\r\n', rate=7, per=60)
    response = await Exchange(RateLimitMiddleware(limit(), limiter=limiter))
    assert response.headers["ratelimit-policy"] == '"web";q=1;w=3600, "%22%C3%A9%22%0D%0A";q=7;w=60'
