"""Cached methods, postponed annotations, and how a cached function looks to other tools."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import inspect
import itertools
import typing
from datetime import date
from decimal import Decimal
from typing import TYPE_CHECKING, Self
from unittest import mock

import pytest
from pydantic import BaseModel

from asynccache import Cache, CachedFunction, UnstableKey

if TYPE_CHECKING:
    from fractions import Fraction

shared = Cache()
"""Decorates at import, as an application's cache does."""


@pytest.fixture(autouse=True)
async def configured(url, namespace):
    shared.configure(url, namespace=namespace)
    async with shared:
        yield


load = itertools.count().__next__


class Table:
    def __init__(self, tenant="acme"):
        self.tenant = tenant

    @shared.cached(ttl=60, ignore=["self"])
    async def get(self, id: int) -> list:
        """One row."""
        return [type(self).__name__, id, load()]

    @shared.cached(ttl=60, key="row:{self.tenant}:{id}")
    async def of_tenant(self, id):
        return [self.tenant, id, load()]

    @shared.cached(ttl=60)
    async def unkeyed(self):
        return load()

    @shared.cached(ttl=60)
    @classmethod
    async def count(cls, since=0):
        return [cls.__name__, load()]

    @classmethod
    @shared.cached(ttl=60)
    async def count_inside(cls, since=0):
        return [cls.__name__, load()]

    @shared.cached(ttl=60)
    @staticmethod
    async def version(id):
        return load()


class Products(Table):
    pass


class Orders(Table):
    pass


class Archive(Table):
    @shared.cached(ttl=60, ignore=["self"])
    async def get(self, id):
        return ["archived", *await super().get(id)]


async def test_a_plain_self_is_refused_and_the_error_suggests_an_attribute():
    with pytest.raises(UnstableKey, match=r"'self' is a Table.*\{self\.id\}.*ignore=\['self'\]"):
        await Table().unkeyed()


async def test_instances_share_by_the_attribute_in_the_key():
    first = await Table("a").of_tenant(1)
    assert await Table("a").of_tenant(1) == first
    other = await Table("b").of_tenant(1)
    assert other[0] == "b"
    await Table("a").of_tenant.invalidate(1)
    assert await Table("a").of_tenant(1) != first
    assert await Table("b").of_tenant(1) == other


async def test_a_dataclass_self_is_keyed_by_its_fields():
    @dataclasses.dataclass
    class Client:
        region: str

        @shared.cached(ttl=60)
        async def get(self):
            return load()

    assert await Client("eu").get() == await Client("eu").get() != await Client("us").get()


async def test_subclasses_do_not_share_an_inherited_method_s_entries():
    product, order = await Products().get(1), await Orders().get(1)
    assert (product[0], order[0]) == ("Products", "Orders")
    assert await Products("another instance").get(1) == product
    await Products.get.invalidate(id=1)
    assert await Products().get(1) != product
    assert await Orders().get(1) == order
    await Table.get.invalidate_all()
    assert await Orders().get(1) != order


async def test_an_override_may_call_the_cached_method_above_it():
    first = await Archive().get(1)
    assert first[:3] == ["archived", "Archive", 1]
    assert await Archive().get(1) == first


@pytest.mark.parametrize("name", ["count", "count_inside"])
async def test_class_methods_are_keyed_by_class(name):
    products = await getattr(Products, name)()
    assert await getattr(Products(), name)(since=0) == products
    assert (await getattr(Orders, name)())[0] == "Orders"


async def test_helpers_of_class_and_static_methods():
    count, version = await Products.count(5), await Table.version(1)
    assert await Products().version(1) == version
    await Products.count.invalidate(5)
    await Products().version.invalidate(1)
    assert await Products.count(5) != count
    assert await Table.version(1) != version


async def test_helpers_on_an_instance_take_the_method_s_arguments():
    table = Table()
    assert table.of_tenant.key(1) == Table.of_tenant.key(table, id=1) == "row:acme:1"
    await table.of_tenant.set(["set"], 1)
    assert (await table.of_tenant.uncached(1))[:2] == ["acme", 1]
    assert await table.of_tenant(1) == ["set"]
    assert await table.of_tenant.refresh(1) == await table.of_tenant(1) != ["set"]


async def test_a_helper_that_would_mistake_an_argument_for_the_receiver_raises():
    with pytest.raises(TypeError, match=r"Write Table\.get\.invalidate\(id=\.\.\.\)"):
        await Table.get.invalidate(1, id=1)


@pytest.mark.parametrize(("args", "kwargs"), [((5,), {}), ((), {"since": 5})])
async def test_under_classmethod_a_helper_works(args, kwargs):
    before = await Table.count_inside(5)
    await Table.count_inside.invalidate(*args, **kwargs)
    assert await Table.count_inside(5) != before


async def test_a_helper_that_cannot_know_the_class_raises():
    @shared.cached(ttl=60, ignore=["self"])
    async def get(self, id):  # As under another decorator, it is never told its class.
        return id

    with pytest.raises(TypeError, match=r"'self'\. Write get\.invalidate\(self, id="):
        await get.invalidate(id=1)


@shared.cached(ttl=60)
async def find(id: int, *, exact: bool = True) -> list[Later] | None:
    """Finds things."""
    return [Later(Decimal(id))]


@dataclasses.dataclass
class Later:
    price: Decimal


@dataclasses.dataclass
class Calendar:
    fee: Decimal

    @shared.cached(ttl=60)
    @classmethod
    async def list(cls) -> list[Self]:
        return [cls(Decimal(1))]

    @property
    def date(self):
        return date.min

    @shared.cached(ttl=60)
    async def days(self) -> list[date]:
        return [date.min]

    @shared.cached(ttl=60)
    async def same(self) -> Calendar | None:
        return self


async def test_annotations_may_name_what_is_defined_later():
    assert await find(1) == await find(1) == [Later(Decimal(1))]


async def test_annotations_may_name_the_class_and_are_not_hidden_by_its_members():
    calendar = Calendar(Decimal(1))
    assert await Calendar.list() == [calendar]
    assert await calendar.same() == calendar
    assert await calendar.days() == [date.min]


async def test_a_pydantic_model_can_have_cached_methods():
    class Account(BaseModel, ignored_types=(CachedFunction,)):
        id: int

        @shared.cached(ttl=60)
        async def balance(self):
            return load()

    assert await Account(id=1).balance() == await Account(id=1).balance()
    assert await Account(id=1).balance() != await Account(id=2).balance()


async def test_annotations_may_name_local_classes():
    @dataclasses.dataclass
    class Local:
        price: Decimal

    @shared.cached(ttl=60)
    async def f() -> Local:
        return Local(Decimal(1))

    assert await f() == await f() == Local(Decimal(1))


async def latest() -> Later:
    return Later(Decimal(1))


async def test_annotations_are_read_where_the_function_was_written():
    class Later:
        pass

    assert not isinstance(await shared.cached(ttl=60)(latest)(), Later)


async def test_an_unresolvable_annotation_does_no_harm():
    @shared.cached(ttl=60)
    async def f(value) -> Fraction:
        return value

    @shared.cached(ttl=60)
    async def g() -> "a number":  # noqa: F722
        return 1

    assert await f(1) == await g() == 1
    assert [type(await f(Decimal(1))) for _ in range(2)] == [Decimal, Decimal]


async def test_a_coroutine_function_that_wraps_a_generator_can_be_cached():
    async def rows():
        yield 1

    @functools.wraps(rows)
    async def collected():
        return [row async for row in rows()]

    assert await shared.cached(ttl=60)(collected)() == [1]


@pytest.mark.parametrize(
    "function",
    [find, Table.get, Table().get, Products.get, Table.count, Table.count_inside, Table.version],
)
def test_it_counts_as_a_coroutine_function(function):
    assert inspect.iscoroutinefunction(function)
    assert inspect.iscoroutinefunction(functools.partial(function))


async def test_it_keeps_its_name_docstring_and_signature():
    assert (find.__name__, find.__module__, find.__doc__) == ("find", __name__, "Finds things.")
    assert list(inspect.signature(find).parameters) == ["id", "exact"]
    assert typing.get_type_hints(find) == {"id": int, "exact": bool, "return": list[Later] | None}
    assert await asyncio.create_task(find(1)) == [Later(Decimal(1))]
    with pytest.raises(TypeError, match=r"find\(\) missing 1 required positional argument: 'id'"):
        await find()


def test_a_bound_method_looks_like_one():
    table = Table()
    assert list(inspect.signature(table.get).parameters) == ["id"]
    assert list(inspect.signature(Table.count).parameters) == ["since"]
    assert (table.get.__name__, table.get.__doc__) == ("get", "One row.")
    assert table.get == table.get != Table().get


@pytest.mark.parametrize("options", [{}, {"autospec": True}], ids=["plain", "autospec"])
async def test_mock_patch_makes_an_awaitable_stand_in(options):
    with mock.patch(f"{__name__}.find", return_value="fake", **options) as patched:
        assert await find(1) == "fake"
        patched.assert_awaited_once_with(1)
    table = Table()
    for target in (Table, table):
        with mock.patch.object(target, "get", return_value="fake", **options):
            assert await table.get(1) == "fake"
    assert (await table.get(1))[:2] == ["Table", 1]


async def test_a_mock_of_a_whole_class_has_awaitable_methods():
    for fake in (mock.create_autospec(Table, instance=True), mock.Mock(spec=Table)):
        fake.get.return_value = "fake"
        assert await fake.get(1) == "fake"
