"""POST requests that are cached by their body."""

import json

import pytest

from asynccache.asgi import Rule
from tests.helpers import joined
from tests.integrations.web import Exchange, caching, outcome


@pytest.fixture
def bodies():
    return []


@pytest.fixture
def posting(site, cache, bodies):
    async def reads(scope, receive, send):
        bodies.append(b"")
        while (message := await receive())["type"] == "http.request":
            bodies[-1] += message["body"]
            if not message.get("more_body"):
                break
        await site(scope, receive, send)

    return lambda post=True, **options: caching(reads, cache, Rule(60, post=post), **options)


def post(app, body, **headers):
    return Exchange(app, method="POST", body=body, headers={"content-length": len(body), **headers})


def in_parts(app, *parts, last=None):
    exchange = Exchange(app, method="POST", headers={"transfer-encoding": "chunked"})
    messages = [{"type": "http.request", "body": part, "more_body": True} for part in parts]
    exchange.incoming._queue.clear()
    for message in [*messages, last or {"type": "http.request", "body": b""}]:
        exchange.incoming.put_nowait(message)
    return exchange


async def test_a_post_is_keyed_by_its_body_and_type(posting, bodies, site):
    app = posting()

    def requests():
        yield from (post(app, b"ab"), post(app, b"ba"), post(app, b""), Exchange(app))
        yield post(app, b"ab", **{"content-type": "text/plain"})

    first = [(await exchange).text for exchange in requests()]
    assert len(set(first)) == 5
    assert [(await exchange).text for exchange in requests()] == first
    assert (await in_parts(app, b"a", b"b")).text == first[0]
    assert sorted(bodies) == [b"", b"", b"ab", b"ab", b"ba"]
    assert sorted(scope["method"] for scope in site.scopes) == ["GET", *["POST"] * 4]


async def test_equal_posts_share_a_render(posting, site, cache):
    app = posting()
    site.hold()
    first = post(app, b"q")
    gate = await site.held()
    second = await joined(cache, post(app, b"q"))
    gate.set()
    assert (await first).text == (await second).text


async def test_a_post_is_not_cached_unless_the_rule_says_so(posting):
    app = posting(post=False)
    assert [(await post(app, b"q")).text for _ in range(2)] == ["v1 #1", "v1 #2"]


async def test_a_body_that_is_too_large_or_cut_short_passes_through_whole(posting, bodies):
    app = posting(max_request_size=3)
    for _ in range(2):
        await post(app, b"abcd")
        await in_parts(app, b"ab", b"cd", b"ef")
        await in_parts(app, b"a", last={"type": "http.disconnect"})
    assert bodies == [b"abcd", b"abcdef", b"a"] * 2


async def test_credentials_bypass_and_invalidate_nothing(posting, bodies):
    app = posting()
    await post(app, b"q")
    assert outcome(await post(app, b"q", authorization="a")) == "fwd=bypass; detail=credentials"
    assert (outcome(await post(app, b"q")), bodies) == ("hit", [b"q", b"q"])


def graphql(query, **more):
    return json.dumps({"query": query, **more}).encode()


@pytest.mark.parametrize(
    "body",
    [
        graphql("mutation { buy }"),
        graphql("# Note\n  mutation Buy($id: ID = 1) { buy }"),
        graphql("query A { a } mutation B { b }", operationName="B"),
        graphql("mutation { buy }").replace(b"m", b"\\u006d"),
        graphql("mutation { buy }").decode().encode("utf-16"),
        b"[%b, %b]" % (graphql("{ a }"), graphql("mutation { b }")),
        b'{"extensions": {"persistedQuery": {"sha256Hash": "ab"}}}',
        b'{"id": "ab", "variables": {}}',
        graphql('query A { a(b: "{") # {\n } mutation B(' + "$a: Int, " * 999 + ") { b }"),
        b"mutation { buy }",
        b"query=mutation+%7B+buy+%7D",
    ],
    ids=range(11),
)
async def test_a_graphql_mutation_is_a_write(posting, bodies, body):
    app, query = posting(), graphql("{ a }")
    for sent in (query, query, body, body, query):
        await post(app, sent)
    assert bodies == [query, body, body, query]


@pytest.mark.parametrize(
    "body",
    [graphql("mutation rates"), graphql('{ genes(kind: "mutation") { id } }'), b"[" * 9999, b"7"],
    ids=range(4),
)
async def test_other_bodies_only_read(posting, body):
    app = posting()
    assert [outcome(await post(app, body)) for _ in range(2)] == ["fwd=miss", "hit"]


async def test_a_mutation_in_the_query_string_is_a_write(posting, bodies):
    app = posting()
    for _ in range(2):
        await Exchange(app, "/page?query=mutation%7Bbuy%7D", method="POST")
    assert len(bodies) == 2


async def test_a_function_can_say_which_bodies_only_read(posting, bodies):
    app = posting(post=lambda body: body.startswith(b"find"))
    for body in (b"find", b"find", b"drop", b"drop"):
        await post(app, body)
    assert bodies == [b"find", b"drop", b"drop"]


@pytest.mark.parametrize(("errors", "loads"), [([], 1), ([{"message": "down"}], 2)])
async def test_a_graphql_failure_is_not_stored(posting, site, errors, loads):
    site.body, app = json.dumps({"data": None, "errors": errors}).encode(), posting()
    for _ in range(2):
        await post(app, graphql("{ a }"))
    assert site.loads == loads
