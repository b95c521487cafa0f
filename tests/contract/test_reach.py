"""A helper that returns True has reached the entry that was meant, or else it raises."""

import enum
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal, NewType
from uuid import UUID

import attrs
import fastapi
import pytest
from bson import ObjectId

from asynccache import UnstableKey

load = itertools.count().__next__


async def reloads(read, change):
    """Whether `change` made the cached `read` load again."""
    before = await read()
    assert await read() == before
    assert await change() is True
    return await read() != before


class Session:
    pass


class Region(enum.StrEnum):
    EU = "eu"


class Level(enum.IntEnum):
    HIGH = 7


class Color(enum.Enum):
    RED = "red"


ID, OID = UUID(int=10), ObjectId("0123456789abcdef01234567")

SPELLINGS = [
    (int, 7, "7"),
    (int, 7, 7.0),
    (int, "7", Level.HIGH),
    ("int | None", 7, "7"),
    (Annotated[NewType("Id", int), "doc"], 7, "7"),
    (str, "7", 7),
    (str, str(ID), ID),
    (str, "eu", Region.EU),
    (Region, "eu", Region.EU),
    (Region | str, "eu", Region.EU),
    (Literal["eu"], "eu", Region.EU),
    (Color, "red", Color.RED),
    (None, "eu", Region.EU),
    (None, 7, Level.HIGH),
    (None, {"in": ["eu"]}, {"in": [Region.EU]}),
    (float, 7, 7.0),
    (bool, True, "true"),
    (UUID, ID, ID.hex),
    (ObjectId, OID, str(OID)),
    (date, date(2024, 1, 2), "2024-01-02"),
    (Decimal, Decimal("1.5"), "1.5"),
    (list[int], [7, 8], ("7", 8)),
    (tuple[int, str], (7, "8"), ("7", 8)),
    (dict[int, str], {7: "eu"}, {"7": Region.EU}),
]


def taking(cache, annotation, **options):
    async def f(x):
        return load()

    f.__annotations__ = {"x": annotation} if annotation else {}
    return cache.cached(ttl=60, **options)(f)


@pytest.mark.parametrize(("annotation", "one", "other"), SPELLINGS, ids=repr)
async def test_each_spelling_has_its_entry_and_reaches_the_other(cache, annotation, one, other):
    f = taking(cache, annotation)
    assert await f(one) != await f(other)
    for called, given in [(one, other), (other, one)]:
        assert await reloads(lambda: f(called), lambda: f.invalidate(given))  # noqa: B023
        assert await reloads(lambda: f(called), lambda: f.set(-load(), given))  # noqa: B023


async def test_a_key_reaches_the_other_spellings_too(cache):
    f, g = taking(cache, int), taking(cache, str, ignore=[], vary={"v": int})
    assert f.key("7") == f.key(7)
    assert await reloads(lambda: f("7"), lambda: cache.invalidate(f.key(7)))
    assert await reloads(lambda: g(Region.EU), lambda: cache.invalidate(g.key("eu")))
    assert not await reloads(lambda: f("8"), lambda: cache.invalidate(f.key(7)))


async def test_a_template_gets_the_declared_type_s_text(cache):
    f = taking(cache, UUID, key="user:{x}")
    assert await reloads(lambda: f(ID), lambda: f.invalidate(ID.hex.upper()))

    @cache.cached_many(ttl=60, over="ids", key="row:{ids}")
    async def rows(ids: list[UUID]):
        return dict.fromkeys(ids, load())

    assert await reloads(lambda: rows([ID]), lambda: rows.invalidate(iter([ID.hex])))
    assert rows.key(ID.hex) == f"row:{ID}"
    with pytest.raises(TypeError, match=r"holds a Row.*row\.id for row"):
        await rows.invalidate([Row(1)])


@dataclass
class Row:
    id: int


@pytest.mark.parametrize("wrong", [Row(7), [7]])
async def test_an_object_in_the_place_of_its_id_is_refused(cache, wrong):
    with pytest.raises(TypeError, match=r"'x' takes int, not .*Write f\.invalidate\(x=\.\.\.\)"):
        await taking(cache, int).invalidate(wrong)


@pytest.mark.parametrize("key", [None, "page:{number}"])
async def test_positions_may_pass_over_what_is_ignored(cache, key):
    @cache.cached(ttl=60, key=key, ignore=["session", "log"])
    async def page(session, log=None, number: int = 1):
        return load()

    def second():
        return page(Session(), None, 2)

    for args in [(2,), (Session(), 2), (None, None, 2)]:
        assert await reloads(second, functools.partial(page.invalidate, *args))
    assert await reloads(second, lambda: page.invalidate(2, session=Session()))
    assert not await reloads(second, lambda: page.invalidate(Session()))
    assert await reloads(lambda: page(None), lambda: page.invalidate(Session()))
    assert page.key(None) == page.key(Session()) == page.key(number=1)
    with pytest.raises(TypeError, match=r"more than one way.*page\.set\(value, number=\.\.\.\)"):
        await page.set(0, 2)


async def test_annotations_settle_which_position_is_meant(cache):
    @cache.cached(ttl=60, ignore=["session"])
    async def page(session: Session, number: int = 1):
        return load()

    assert page.key(2) == page.key(number=2)
    assert not await reloads(lambda: page(None), lambda: page.invalidate(2))


async def test_a_base_class_reaches_subclasses_that_its_process_never_saw(make_cache):
    def program(cache):
        class Repo:
            @cache.cached(ttl=60, ignore=["self"])
            async def get(self, id: int):
                return load()

            @cache.cached(ttl=60)
            @classmethod
            async def count(cls):
                return load()

        return Repo

    cache = make_cache()
    admin, base = program(cache), program(cache)
    middle = type("Middle", (base,), {})
    leaf = type("Leaf", (middle,), {})
    for change in (
        lambda: admin.get.invalidate(id=1),
        lambda: admin.get.invalidate("1"),
        lambda: admin().get.invalidate(1),
        lambda: admin.get.set(-1, id=1),
        lambda: middle.get.invalidate(1),
        lambda: cache.invalidate(admin.get.key(id=1)),
    ):
        assert await reloads(lambda: leaf().get(1), change)
    assert await reloads(leaf.count, admin.count.invalidate)
    assert not await reloads(lambda: leaf().get(2), lambda: admin.get.invalidate(1))
    assert not await reloads(lambda: base().get(1), lambda: leaf.get.invalidate(1))


async def test_a_base_class_reaches_cached_overrides(cache):
    class Base:
        @cache.cached(ttl=60, ignore=["self"])
        async def get(self, id):
            return load()

    class Archive(Base):
        @cache.cached(ttl=60, key="archive:{id}", ignore=["self"])
        async def get(self, id):
            return [await super().get(id)]

    assert await reloads(lambda: Archive().get(1), lambda: Base.get.invalidate(1))
    assert not await reloads(lambda: Archive().get(2), lambda: Base.get.invalidate(1))


async def test_set_on_a_base_class_removes_the_entries_of_subclasses(cache):
    class Base(ABC):
        @abstractmethod
        def table(self): ...

        @cache.cached(ttl=60, ignore=["self"])
        async def get(self, id):
            return load()

    class Sql(Base):
        table = None

    assert await reloads(lambda: Sql().get(1), lambda: Base.get.set(-1, 1))


async def test_the_fields_of_a_key_stand_in_for_their_objects(cache):
    language = ContextVar("language")

    class Catalog:
        id = 3
        tenant = Row(5)

        @cache.cached(
            ttl=60, key="c:{self.id}:{self.tenant.id}:{row.id}:{lang}", vary={"lang": language.get}
        )
        async def clashing(self, row):
            return load()

        @cache.cached(ttl=60, key="d:{self.id}:{number}", tags=["t:{self.tenant.id}"])
        async def get(self, number):
            return load()

    fields = {"self__id": 3, "self__tenant__id": 5, "row__id": 7, "lang": "en"}
    assert Catalog.clashing.key(**fields) == "c:3:5:7:en"
    assert await reloads(lambda: Catalog().get(7), lambda: Catalog.get.invalidate(7, self__id=3))
    assert await Catalog.get.set(-1, number=7, self__id=3, self__tenant__id=5)
    assert await Catalog().get(7) == -1
    with pytest.raises(TypeError, match=r"Catalog\.get\.invalidate\(self__id=\.\.\., number="):
        await Catalog.get.invalidate(7)
    with pytest.raises(UnstableKey, match=r"Or write Catalog\.clashing\.key\(row__id="):
        Catalog().clashing.key(7, lang="en")


async def test_a_field_goes_by_its_last_name(cache):
    class Catalog:
        tenant_id = 3

        @cache.cached(ttl=60, key="c:{self.tenant_id}:{id}")
        async def get(self, id):
            return load()

        @cache.cached_many(ttl=60, over="ids", key="c:{self.tenant_id}:{ids}")
        async def many(self, ids):
            return dict.fromkeys(ids, load())

    assert await reloads(
        lambda: Catalog().get(7), lambda: Catalog.get.invalidate(tenant_id=3, id=7)
    )
    assert await reloads(
        lambda: Catalog().get(7), lambda: Catalog.many.invalidate([7], tenant_id=3)
    )
    with pytest.raises(TypeError, match=r"Catalog\.get\.refresh\(self, \.\.\.\)"):
        await Catalog.get.refresh(7)


UNSET = object()


@pytest.mark.parametrize("key", [None, "f:{flag}"])
async def test_a_sentinel_default_is_keyed(cache, key):
    @cache.cached(ttl=60, key=key, tags=["t:{flag}"])
    async def f(flag=UNSET):
        return load()

    assert await f() == await f(UNSET)
    assert len({await f(), await f(None), await f("%unset")}) == 3
    assert await reloads(f, f.invalidate)
    with pytest.raises(UnstableKey, match="'flag' is a object"):
        await f(object())


@pytest.mark.parametrize("key", [None, "f:{limit}:{words}"])
async def test_a_marker_stands_for_what_the_framework_passes(cache, key):
    @cache.cached(ttl=60, key=key)
    async def f(
        limit: int = fastapi.Query(10),
        words: list[str] = fastapi.Query(default_factory=list),  # noqa: B008
    ):
        return load()

    assert await f() != await f(10, [])  # Called directly, it gets the markers themselves.
    assert f.key() == f.key(10, [])
    assert await reloads(lambda: f(10, []), f.invalidate)
    assert await reloads(f, f.invalidate)


@pytest.mark.parametrize(
    "marker", [fastapi.Query(), fastapi.Depends(load)], ids=["Query", "Depends"]
)
async def test_a_marker_without_a_value_cannot_be_left_out(cache, marker):
    @cache.cached(ttl=60)
    async def f(user: int = marker):
        return load()

    with pytest.raises(TypeError, match=r"Write f\.invalidate\(user=\.\.\.\)"):
        await f.invalidate()


async def test_an_id_in_bytes_means_its_text_and_a_whole_key_is_refused(cache):
    @cache.cached(ttl=60, key="user:{id}")
    async def user(id: int):
        return "loaded"

    assert user.key(b"7") == "user:7"
    await user.set("set", b"7")
    assert [await user(7), await user(37)] == ["set", "loaded"]
    with pytest.raises(TypeError, match="'id' takes int, not str"):
        await user.invalidate("user:7")


async def test_a_tuple_reaches_the_list_where_a_sequence_is_declared(cache):
    versions = itertools.count()

    @cache.cached(ttl=60)
    async def total(ids: Sequence[int]):
        return next(versions)

    for called, named in ([1], (1,)), ((2,), [2]):
        before = await total(called)
        await total.invalidate(named)
        assert await total(called) != before


@pytest.mark.parametrize(
    "change",
    [
        lambda base, sub: sub.get.invalidate(1),
        lambda base, sub: sub.get.invalidate_all(),
        lambda base, sub: type(base).get.invalidate(base, 1),
        lambda base, sub: type(base).get.invalidate(id=1),
        lambda base, sub: base.get.invalidate_all(),
        lambda base, sub: base.get.set(-1, 1),
    ],
)
async def test_overrides_and_what_they_call_by_super_are_reached(cache, change):
    versions = itertools.count()

    @attrs.define
    class Base:
        @cache.cached(ttl=60, ignore=["self"])
        async def get(self, id: int):
            return next(versions)

    @attrs.define
    class Sub(Base):
        tenant: int = 3

        @cache.cached(ttl=60, key="sub:{self.tenant}:{number}")
        async def get(self, number: int):
            return await super().get(number)

    before = await Sub().get(1)
    assert await change(Base(), Sub())
    assert await Sub().get(1) != before
