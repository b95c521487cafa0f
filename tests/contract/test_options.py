"""Bad input is refused where it is given, with a message that names the cause."""

import contextlib
import math
from datetime import timedelta

import pytest

from asynccache import Cache, LocalTier, Misconfigured


async def product(id, session=None):
    return id


async def nothing():
    return None


BAD_DURATIONS = [
    (ValueError, -1),
    (ValueError, timedelta(seconds=-1)),
    (ValueError, math.nan),
    (ValueError, 1e30),
    (ValueError, 2**64),
    (ValueError, "60 parsecs"),
    (ValueError, "-1s"),
    (TypeError, b"60"),
    (TypeError, True),
]
BAD_TTLS = [*BAD_DURATIONS, (ValueError, 0), (ValueError, math.inf), (TypeError, None)]


def cases(table):
    return [(name, error, value) for name, rows in table.items() for error, value in rows]


def refuses(error, name, function, *args, **kwargs):
    with pytest.raises(error, match=name):
        function(*args, **kwargs)


CACHE_OPTIONS = {
    "namespace": [(TypeError, None), *((ValueError, v) for v in ("", "a b", "{a}", "a\n", "a*"))],
    "local": [(TypeError, "yes"), (TypeError, 1000), (TypeError, LocalTier)],
    "load_lease": BAD_TTLS,
    "redis_timeout": BAD_TTLS,
    "load_timeout": [*BAD_DURATIONS, (ValueError, 0)],
    "max_loads": [(ValueError, 0), (TypeError, 1.5)],
    "outage_loads": [(ValueError, -1), (TypeError, "32")],
    "max_queued_loads": [(ValueError, -1), (TypeError, None)],
    "max_value_size": [(ValueError, 0), (TypeError, "16MB")],
    "trust_replicas": [(TypeError, "false")],
    "redis_options": [(TypeError, "ssl=true")],
    "namepsace": [(TypeError, "typo")],
}
LOAD_OPTIONS = {
    "ttl": [*BAD_TTLS, (TypeError, nothing)],
    "none_ttl": [*BAD_DURATIONS, (TypeError, None)],
    "stale_for": BAD_DURATIONS,
    "stale_if_error": BAD_DURATIONS,
    "load_timeout": [*BAD_DURATIONS, (ValueError, 0)],
    "jitter": [(ValueError, 1), (ValueError, -0.1), (ValueError, math.nan), (TypeError, "10%")],
    "tags": [(TypeError, "products"), (TypeError, [7]), (TypeError, None), (ValueError, [""])],
    "exists": [(TypeError, True)],
    "fallback": [(TypeError, [])],
    "codec": [(TypeError, "json"), (TypeError, object()), (TypeError, dict)],
    "detach": [(TypeError, "yes")],
}
DECORATOR_OPTIONS = {
    "key": [(TypeError, lambda id: id), (ValueError, "")],
    "ignore": [(TypeError, "session"), (TypeError, [0])],
    "vary": [(TypeError, v) for v in (["tenant"], {"t": "acme"}, {"t": nothing}, {1: int})],
}


def test_cache_options(url):
    for name, error, value in cases(CACHE_OPTIONS):
        refuses(error, name, Cache, url, **{name: value})
        refuses(error, name, Cache, **{name: value})
        refuses(error, name, Cache().configure, url, **{name: value})


def test_local_tier_options():
    sizes = [(ValueError, 0), (TypeError, "1")]
    ages = [*BAD_DURATIONS, (ValueError, math.inf), (TypeError, None)]
    table = {"max_entries": sizes, "max_bytes": sizes, "max_staleness": ages}
    for name, error, value in cases(table):
        refuses(error, name, LocalTier, **{name: value})


async def test_options_of_cached(cache):
    for name, error, value in cases(LOAD_OPTIONS | DECORATOR_OPTIONS):
        refuses(error, name, cache.cached, **{"ttl": 60, name: value})


async def test_options_of_get_or_load(cache):
    for name, error, value in cases(LOAD_OPTIONS | {"type": [(TypeError, "Product")]}):
        with pytest.raises(error, match=name):
            await cache.get_or_load("k", nothing, **{"ttl": 60, name: value})


async def test_options_of_set_leave_the_old_value(cache):
    await cache.set("k", "old", ttl=60)
    table = {name: LOAD_OPTIONS[name] for name in ("ttl", "jitter", "tags", "codec")}
    table["ttl"] = [case for case in table["ttl"] if case[1] != math.inf]  # That is for ever.
    for name, error, value in cases(table):
        with pytest.raises(error, match=name):
            await cache.set("k", "new", **{"ttl": 60, name: value})
    assert await cache.get("k") == "old"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key": "p:{idd}"}, ValueError, "names 'idd', which is not one of: id, session"),
        ({"tags": ["p:{idd}"]}, ValueError, "names 'idd'"),
        ({"key": "p:{id}"}, ValueError, "leaves out 'session'"),
        ({"key": "p:$id", "ignore": ["session"]}, ValueError, "leaves out 'id'"),
        ({"key": "p:{id}:{session}", "vary": {"t": int}}, ValueError, "leaves out 't'"),
        ({"key": "p:{id}:{session}", "ignore": ["id"]}, ValueError, "both the key .* and ignore"),
        ({"key": "p:{id}{session}"}, ValueError, "separator"),
        ({"key": "p:{id"}, ValueError, "malformed"),
        ({"key": "p:{id:05}"}, ValueError, "no index, format or conversion"),
        ({"ignore": ["sesion"]}, ValueError, "'sesion', which is not a parameter"),
        ({"vary": {"id": int}}, ValueError, "a name that no parameter has"),
        ({"exists": lambda id: True}, TypeError, "exists must take the arguments"),
        ({"fallback": lambda: None}, TypeError, "fallback must take the arguments"),
    ],
)
async def test_options_that_do_not_fit_the_function(cache, options, error, message):
    refuses(error, message, cache.cached(ttl=60, **options), product)


async def test_only_functions_can_be_cached(cache):
    def generator():
        yield

    async def async_generator():
        yield

    cached = cache.cached(ttl=60)
    refuses(TypeError, "dict is a class", cached, dict)
    refuses(TypeError, "Put @cache.cached below it", cached, property(nothing))
    refuses(TypeError, "decorates a function, not a NoneType", cached, None)
    for function in (generator, async_generator, contextlib.asynccontextmanager(async_generator)):
        refuses(TypeError, "is a generator", cached, function)


async def test_the_decorator_without_its_parentheses(cache):
    refuses(TypeError, r"write @cache\.cached\(ttl=60\)", cache.cached, product)


async def test_bad_keys_tags_and_loaders(cache):
    for error, message, call in [
        (TypeError, "key must be a str, not int", lambda: cache.get(7)),
        (TypeError, "key must be a str, not bytes", lambda: cache.set(b"k", 1, ttl=1)),
        (ValueError, "key must not be empty", lambda: cache.get_or_load("", nothing, ttl=1)),
        (TypeError, "not a bare string", lambda: cache.get_many("abc")),
        (TypeError, "must map keys to values", lambda: cache.set_many([("k", 1)], ttl=1)),
        (TypeError, "unpack it with", lambda: cache.invalidate(["a", "b"])),
        (TypeError, "unpack it with", lambda: cache.invalidate_tags(["a", "b"])),
        (TypeError, "not its coroutine", lambda: cache.get_or_load("k", nothing(), ttl=1)),
        (TypeError, "loader must be a function", lambda: cache.get_or_load("k", 7, ttl=1)),
        (TypeError, "loader", lambda: cache.get_or_load("k", lambda: 7, ttl=1)),
    ]:
        with pytest.raises(error, match=message):
            await call()
    refuses(TypeError, "not a bare string", cache.invalidate_soon, tags="products")
    refuses(TypeError, "plain function", cache.on_event, nothing)


async def test_a_ttl_function_must_return_a_duration(cache):
    with pytest.raises(TypeError, match="The result of ttl must be seconds"):
        await cache.cached(ttl=lambda result: None)(product)(7)


@pytest.mark.parametrize(
    "bad",
    [
        "",
        " ",
        "localhost:6379",
        "http://:hunter2@localhost",
        "memory://name",
        "redis://",
        "redis://:hunter2@",
        "redis://:hunter2@localhost:port",
        "redis://:hunter2@localhost:99999",
        "redis://:hunter2@localhost/zero",
        "redis://:hunter2@localhost/-1",
        "redis://:hunter2/x@localhost",
        "redis://:hunter2#x@localhost",
        "redis://:hunter2?x@localhost",
        "redis://:hunter2@[::1",
        "redis://:hunter2@localhost?db=zero",
        "redis://:hunter2@localhost?no_such_setting=1",
        '"redis://:hunter2@localhost',
        "unix://",
    ],
)
def test_a_bad_url_is_refused_without_repeating_its_password(bad):
    with pytest.raises(ValueError, match=r"(?i)url") as caught:
        Cache(bad)
    assert "hunter2" not in str(caught.value)


async def test_a_url_as_read_from_a_file_works(make_cache, url):
    assert await make_cache(f" {url}\r\n").set("k", 1, ttl=60)
    refuses(TypeError, "url must be a str", Cache, url.encode())


async def test_a_cache_without_a_url_says_so_when_used():
    cache = Cache(None)
    for call in (cache.get("k"), cache.clear(), cache.cached(ttl=60)(product)(7)):
        with pytest.raises(Misconfigured, match="has no URL"):
            await call


async def test_a_refused_configure_changes_nothing(cache, url):
    await cache.set("k", 1, ttl=60)
    refuses(ValueError, "URL", cache.configure, "nonsense", namespace="other")
    refuses(ValueError, "load_lease", cache.configure, url, load_lease=0)
    assert await cache.get("k") == 1
