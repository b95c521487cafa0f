"""Two functions never answer for each other, and an ordinary program is not refused."""

import asyncio
import functools
import itertools
from datetime import date
from importlib.machinery import ModuleSpec
from typing import Literal
from uuid import UUID

import pytest

from asynccache import Cache, UnstableKey
from asynccache.testing import sandbox

load = itertools.count().__next__


def define(cache, name, key, **types):
    scope = {"__name__": "app"}
    exec(f"async def {name}({', '.join(types)}): return {name!r}", scope)
    scope[name].__annotations__ = {field: kind for field, kind in types.items() if kind}
    return cache.cached(ttl=60, key=key)(scope[name])


@pytest.mark.parametrize(
    ("one", "types", "other", "other_types", "collide"),
    [
        ("user:{a}", {"a": int}, "user:{b}", {"b": str}, True),
        ("user:{a}", {"a": None}, "user:me", {}, True),
        ("user:{a}", {"a": int}, "user:1", {}, True),
        ("user:{a}", {"a": int | None}, "user:%none", {}, True),
        ("{a}:posts", {"a": str}, "user:{b}", {"b": str}, True),
        ("user{a}", {"a": str}, "users{b}", {"b": int}, True),
        ("u:{a}", {"a": str}, "u:{a}-{b}", {"a": int, "b": int}, True),
        ("u:{a}", {"a": date}, "u:{b}", {"b": str}, True),
        ("all", {}, "all", {}, True),
        ("user:{a}", {"a": None}, "user:{a}:posts", {"a": None}, False),
        ("user:{a}", {"a": int}, "user:me", {}, False),
        ("user:{a}", {"a": int}, "user:{b}", {"b": UUID}, False),
        ("user:{a}", {"a": Literal["new", "old"]}, "user:all", {}, False),
        ("user:{a}", {"a": bool}, "user:{b}", {"b": int}, False),
        ("user/{a}", {"a": str}, "user/{a}/posts", {"a": str}, False),
        ("user_{a}", {"a": str}, "user_posts_{a}", {"a": str}, False),
        ("user{a}", {"a": int}, "users{b}", {"b": int}, False),
        ("{a}", {"a": str}, "user:{a}", {"a": str}, False),
    ],
)
def test_just_templates_that_can_give_one_key_are_refused(one, types, other, other_types, collide):
    for first, second in itertools.permutations([(one, types), (other, other_types)]):
        cache = Cache()
        kept = define(cache, "first", first[0], **first[1])
        if collide:
            with pytest.raises(UnstableKey, match="can both give the key.*shares=first"):  # noqa: RUF043
                define(cache, "second", second[0], **second[1])
        else:
            assert define(cache, "second", second[0], **second[1]) is not kept


async def test_shares_declares_it_for_all_who_share(cache):
    @cache.cached(ttl=60, key="user:{id}")
    async def first(id):
        return load()

    class Repo:
        @cache.cached(ttl=60, key="user:{id}", ignore=["cls"], shares=first)
        @classmethod
        async def second(cls, id):
            return load()

    @cache.cached_many(ttl=60, over="ids", key="user:{ids}", shares=[Repo.second])
    async def third(ids):
        return dict.fromkeys(ids, load())

    @cache.cached_many(ttl=60, over="ids", key="user:{ids}", shares=third)
    async def fourth(ids):
        return dict.fromkeys(ids, load())

    assert await first(1) == await Repo.second(1) == (await third([1]))[1] == (await fourth([1]))[1]


async def test_a_wrong_shares_is_refused(cache):
    first = define(cache, "first", "user:{id}", id=int)
    for error, message, owner, options in [
        (TypeError, "a cached function itself", cache, {"key": "user:{id}", "shares": "first"}),
        (ValueError, "shares needs key=", cache, {"shares": first}),
        (ValueError, "no key in common", cache, {"key": "order:{id}", "shares": first}),
        (ValueError, "the same Cache", Cache(), {"key": "user:{id}", "shares": first}),
    ]:
        with pytest.raises(error, match=message):
            owner.cached(ttl=60, **options)(first.__wrapped__)


@pytest.mark.parametrize(("kind", "tags"), [(str, []), (int, ["users"])])
async def test_a_batch_pairs_only_with_the_same_types_and_tags(cache, kind, tags):
    first = define(cache, "first", "user:{id}", id=int)

    async def many(ids: list[kind]): ...

    with pytest.raises(UnstableKey, match=f"shares={first.__name__}"):
        cache.cached_many(ttl=60, over="ids", key="user:{ids}", tags=tags)(many)


def create_app(cache, db, key):
    @cache.cached(ttl=60, key=key)
    async def get(id: int):
        await asyncio.sleep(0)
        return [db[id], load()]

    return get


@pytest.mark.parametrize("key", [None, "row:{id}"])
async def test_closures_over_different_objects_never_answer_for_each_other(cache, key, caplog):
    first = create_app(cache, {1: "a"}, key)
    assert (await first(1))[0] == "a"
    second, third = create_app(cache, {1: "b"}, key), create_app(cache, {1: "c"}, key)
    apps = [first, second, third] * 2
    assert [(await app(1))[0] for app in apps] == list("abcabc")
    assert [row[0] for row in await asyncio.gather(*(app(1) for app in apps))] == list("abcabc")
    assert caplog.text.count("was defined again over other objects") == 1
    for change in (
        lambda: first.invalidate(1),
        first.invalidate_all,
        lambda: cache.invalidate(third.key(1)),
    ):
        before = await second(1)
        assert await second(1) == before
        await change()
        assert await second(1) != before


@pytest.mark.parametrize("key", [None, "row:{id}"])
async def test_closures_over_one_object_share(cache, key):
    db = {1: "a"}
    assert await create_app(cache, db, key)(1) == await create_app(cache, db, key)(1)


class Unbound:
    """A proxy that is not usable yet, as a web framework's `request` is at import."""

    def __hash__(self):
        raise RuntimeError("working outside of a request")


@pytest.mark.parametrize("make", [lambda: memoryview(bytearray(1)), Unbound])
async def test_a_closure_may_hold_an_object_that_fails_to_hash(cache, make):
    def define_over(held):
        @cache.cached(ttl=60)
        async def which():
            return id(held), load()

        return which

    objects = make(), make()
    for held, which in [(held, define_over(held)) for held in objects]:
        assert (first := await which())[0] == id(held)
        assert await which() == first


async def test_closures_over_different_constants_are_apart_under_one_template(cache):
    assert [(await create_app(cache, db, "row:{id}")(0))[0] for db in "aba"] == list("aba")


async def test_default_objects_and_bound_objects_set_functions_apart(cache):
    class Db:
        async def get(self):
            return id(self)

    def make(db):
        @cache.cached(ttl=60)
        async def get(db=db):
            return id(db)

        by_key = functools.partial(cache.cached, 60)
        return get, by_key(key="a")(db.get), by_key(key="b")(functools.partial(Db.get, db))

    dbs = Db(), Db()
    for db, functions in [(db, make(db)) for db in dbs]:
        assert [await function() for function in functions] == [id(db)] * 3


async def test_each_run_of_a_factory_keeps_its_own_pairs(cache):
    def make(db):
        @cache.cached(ttl=60, key="row:{id}")
        async def one(id):
            return [db[id], load()]

        @cache.cached(ttl=60, key="row:{id}", shares=one)
        async def alias(id):
            return [db[id], load()]

        @cache.cached_many(ttl=60, over="ids", key="row:{ids}")
        async def many(ids):
            return {id: [db[id], load()] for id in ids}

        return one, alias, many

    for name, (one, alias, many) in [(name, make({1: name})) for name in "abc"]:
        assert await one(1) == await alias(1) == (await many([1]))[1]
        assert (await one(1))[0] == name


@pytest.mark.parametrize("key", [None, "row:{id}"])
async def test_a_factory_runs_again_in_each_sandbox(key):
    cache, apps = Cache(), []

    async def test(db):
        @cache.cached(ttl=60, key=key)
        async def get(id):
            return db[id]

        return await get(1)

    for name in "abc":
        with sandbox(cache):
            apps.append(create_app(cache, {1: name}, key and "app:{id}"))
            assert (await apps[-1](1))[0] == await test({1: name}) == name


async def test_a_test_may_reuse_the_template_of_an_earlier_test():
    cache = Cache()
    with sandbox(cache):
        kept = create_app(cache, "a", "row:{id}")
    with sandbox(cache):
        assert await define(cache, "other", "row:{id}", id=int)(0) == "other"
        assert (await kept(0))[0] == "a"


async def test_a_function_that_is_gone_frees_its_template_but_not_its_entries(cache):
    assert await define(cache, "first", "row:{id}", id=int)(1) == "first"
    assert await define(cache, "second", "row:{id}", id=int)(1) == "second"


@pytest.mark.parametrize("key", [None, "row:{id}"])
@pytest.mark.parametrize("file", ["app.py", "<stdin>"])
async def test_a_reload_or_an_edited_cell_takes_the_old_function_s_place(cache, key, file):
    scope, functions = {"__name__": "app", "cached": cache.cached(ttl=60, key=key)}, []
    for version in range(3):
        if file == "app.py":
            scope["__spec__"] = ModuleSpec("app", None)
        exec(compile(f"@cached\nasync def f(id): return {version}", file, "exec"), scope)
        functions.append(scope["f"])
    assert [await f(1) for f in functions] == [0, 0, 0]


async def test_a_loop_at_module_level_makes_functions_that_are_apart(cache):
    source = """
for name in ("eu", "us"):
    @cached
    async def status(client=type("Client", (), {"name": name})()):
        return client.name
    functions.append(status)
"""
    exec(
        source, {"cached": cache.cached(ttl=60), "functions": (functions := []), "__name__": "app"}
    )
    assert [await status() for status in functions] == ["eu", "us"]
