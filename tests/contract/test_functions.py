"""To other tools, a cached function is the `async def` that it wraps."""

import copy
import dataclasses
import functools
import inspect
import itertools
import pickle
import sys
import weakref
from abc import ABC, abstractmethod
from typing import Any, Self
from unittest import mock

import attrs
import litestar
import msgspec
import pydantic
import pytest
from beartype import beartype
from beartype.roar import BeartypeCallHintParamViolation
from starlette.background import BackgroundTasks

from asynccache import Cache, CachedBatch, CachedFunction
from asynccache._api.introspect import Annotations

shared = Cache()
load = itertools.count().__next__


@pytest.fixture(autouse=True)
async def configured(url, namespace):
    shared.configure(url, namespace=namespace)
    async with shared:
        yield


def logged(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return await function(*args, **kwargs)

    return wrapper


@shared.cached(ttl=60)
async def price(id: int) -> int:
    return load()


@shared.cached_many(ttl=60, over="ids", key="prices:{ids}")
async def prices(ids: list[int]) -> dict[int, int]:
    return dict.fromkeys(ids, load())


class Repo:
    tenant = 3

    @shared.cached(ttl=60, ignore=["self"])
    async def get(self, id: int) -> int:
        return load()

    @shared.cached(ttl=60)
    @classmethod
    async def latest(cls, id: int) -> int:
        return load()


class Sql(Repo):
    pass


def test_inspect_sees_functions_and_methods():
    for function in (price, prices, Repo.get, Sql.get):
        assert inspect.isfunction(function) and not inspect.ismethod(function)
    for method in (Repo().get, Repo.latest, Sql().latest):
        assert inspect.ismethod(method) and not inspect.isfunction(method)
        assert list(inspect.signature(method).parameters) == ["id"]
    for each in (price, Sql.get, Repo().get, Repo.latest):
        assert f"async def {each.__name__}(" in inspect.getsource(each)
        assert not isinstance(inspect.unwrap(each), CachedFunction)
        assert isinstance(each, CachedFunction) and not isinstance(each, CachedBatch)
        assert inspect.getmodule(each) is sys.modules[__name__]
    assert isinstance(prices, CachedBatch)


@pytest.mark.parametrize("function", [price, prices, Repo.get, Sql.get, Repo().get, Repo.latest])
def test_each_helper_that_is_awaited_is_a_coroutine_function(function):
    for name in ("invalidate", "invalidate_all", "refresh", "set", "uncached"):
        assert inspect.iscoroutinefunction(getattr(function, name))
    assert not inspect.iscoroutinefunction(function.key)
    assert inspect.signature(function.refresh) == inspect.signature(function)


async def test_background_tasks_run_helpers():
    repo, lock, tasks = Repo(), shared.lock("job"), BackgroundTasks()
    tasks.add_task(lock.acquire)
    tasks.add_task(repo.get.set, -1, 1)
    await tasks()
    assert await lock.owned() and await repo.get(1) == -1
    tasks = BackgroundTasks()
    tasks.add_task(lock.release)
    await tasks()
    assert not await lock.locked()


@pytest.mark.parametrize(
    "again", [lambda it: pickle.loads(pickle.dumps(it)), copy.copy, copy.deepcopy]
)
async def test_pickling_and_copying(again):
    for function in (price, price.refresh, Repo.get):
        assert again(function) is function
    assert again(Sql.latest) == Sql.latest != Repo.latest
    assert again(Sql.get).key(1) == Sql().get.key(1)
    assert await again(Sql().get)(1) == await Sql().get(1)
    assert await again(Sql().get.refresh)(1) == await Sql().get(1)


async def test_a_weak_method_lives_as_long_as_its_instance():
    repo = Repo()
    reference = weakref.WeakMethod(repo.get)
    assert reference().key(1) == repo.get.key(1)
    del repo
    assert reference() is None


@pytest.mark.parametrize(
    "decorator", [logged, shared.lock("price:{id}"), pydantic.validate_call, beartype]
)
async def test_helpers_survive_decorators_above_and_below(decorator):
    cache = Cache("memory://")

    class Shop:
        tenant = 3

        @decorator
        @cache.cached(ttl=60, key="above:{self.tenant}:{id}")
        async def above(self, id: int) -> int:
            return load()

        @cache.cached(ttl=60, ignore=["self"])
        @decorator
        async def below(self, id: int) -> int:
            return load()

        @classmethod
        @decorator
        @cache.cached(ttl=60)
        async def of_class(cls, id: int) -> int:
            return load()

    async with cache:
        for f in (decorator(price), logged(Sql().get), Shop().above, Shop().below, Shop.of_class):
            before = await f(1)
            assert await f(1) == before
            assert await f.invalidate(1)
            assert before != await f(1) != await f.refresh(1) == await f(1)


async def test_validators_check_the_arguments():
    for function in (price, Repo().get, Sql.latest):
        assert await pydantic.validate_call(function)("7") == await function(7)
    with pytest.raises(BeartypeCallHintParamViolation):
        await beartype(price)("7")


@pytest.mark.parametrize(
    ("base", "decorator"),
    [
        (pydantic.BaseModel, None),
        (msgspec.Struct, None),
        (object, attrs.define),
        (object, dataclasses.dataclass(slots=True)),
    ],
)
async def test_records_can_have_cached_methods(base, decorator):
    cache = Cache("memory://")

    class Account(base):
        id: int

        @cache.cached(ttl=60)
        async def balance(self, year):
            return load()

    account = decorator(Account) if decorator else Account
    assert "__cached_methods__" not in dir(account)
    async with cache:
        before = await account(id=1).balance(2024)
        assert await account(id=1).balance(2024) == before != await account(id=2).balance(2024)
        await account.balance.invalidate(account(id=1), 2024)
        assert await account(id=1).balance(2024) != before


def test_an_abstract_method_stays_abstract():
    cache = Cache()

    class Base(ABC):
        @abstractmethod
        @cache.cached(ttl=60)
        async def above(self): ...

        @cache.cached(ttl=60)
        @abstractmethod
        async def below(self): ...

        @cache.cached(ttl=60)
        @classmethod
        @abstractmethod
        async def of_class(cls): ...

    assert Base.__abstractmethods__ == {"above", "below", "of_class"}


async def test_a_method_may_be_cached_after_its_class_is_made():
    class Base:
        async def get(self, id):
            return load()

    async with Cache("memory://") as cache:
        Base.get = cache.cached(ttl=60, ignore=["self"])(Base.get)
        child = type("Child", (Base,), {})()
        before = await child.get(1)
        assert await child.get(1) == before
        await Base.get.invalidate(1)
        assert await child.get(1) != before


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("list[Unknown]", list[Any]),
        ("dict[int, np.Array[int]]", dict[int, Any]),
        ("tuple[Repo, Unknown]", tuple[Repo, Any]),
        ("Unknown", "Unknown"),
        ("Unknown | None", "Unknown | None"),
        ("1 / 0", "1 / 0"),
        ("a number", "a number"),
        ("sys.nothing", "sys.nothing"),
        (Self, Self),
    ],
)
def test_any_return_annotation_is_resolved_as_far_as_it_can_be(written, expected):
    async def f(): ...

    f.__annotations__["return"] = written
    assert Annotations(f).of_result(lambda: None)() == expected


LAZY = """
@cache.lock("lock:{id}")
@cache.cached(ttl=60, ignore=["session"], fallback=fallback)
async def f(session: Unknown, id: int) -> Later: return Later(id)

@cache.cached_many(ttl=60, over="ids", key="k:{ids}")
async def many(ids: list[int]) -> dict[int, sys.nothing]: return {1: 2}

@dataclasses.dataclass
class Later:
    id: int
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
async def test_lazy_annotations_are_not_evaluated_too_soon():
    scope = {"cache": Cache("memory://"), "sys": sys, "dataclasses": dataclasses}
    exec("def fallback(session: Unknown, id): ...\n" + LAZY, scope)
    async with scope["cache"]:
        assert await scope["f"](None, 7) == await scope["f"](None, 7) == scope["Later"](7)
        assert scope["f"].key("7") == scope["f"].key(7)
        assert await scope["many"]([1]) == {1: 2}


async def test_a_mock_of_a_helper_reaches_instances():
    with mock.patch.object(Repo.get, "invalidate", return_value="fake"):
        assert await Sql().get.invalidate(1) == "fake"
    assert await Sql().get.invalidate(1) is True


@pytest.mark.filterwarnings("ignore:.*deprecated inferred style")
def test_litestar_reads_a_bound_method_s_annotations():
    handler = litestar.get("/")(Repo().get)
    app = litestar.Litestar([handler], logging_config=None)
    (operation,) = app.openapi_schema.paths.values()
    assert [parameter.name for parameter in operation.get.parameters] == ["id"]


async def test_each_way_to_store_a_function_s_result_can_compress(make_cache):
    cache, text = make_cache(max_value_size=2000), "a" * 100_000

    @cache.cached(ttl=60, key="big:{id}", compress=True)
    async def one(id):
        return text

    @cache.cached_many(ttl=60, over="ids", key="big:{ids}", compress=True)
    async def many(ids):
        return dict.fromkeys(ids, text)

    await one(1)
    await many([2])
    await one.set(text, 3)
    await cache.get_or_load("big:4", lambda: one.uncached(4), ttl=60, compress=True)
    assert [await cache.get(f"big:{id}") for id in (1, 2, 3, 4)] == [text] * 4
