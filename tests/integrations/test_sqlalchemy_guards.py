"""Old rows are not stored, sessions are not leaked or shared, and tests behave as production."""

import asyncio
import subprocess
import sys
from contextvars import ContextVar

import pytest
from sqlalchemy import event, select, update
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker
from sqlalchemy.orm import Session, selectinload
from sqlalchemy.util import await_only

from asynccache import Cache, testing
from asynccache.sqlalchemy import _hooks, track, watch
from tests.helpers import joined, until
from tests.integrations.orm import Base, Category, Label, Product, product_labels

PRICE = select(Product.price).filter_by(id=1)
REPRICE = update(Product).filter_by(id=1).values(price=99)
READS = {
    "get": lambda s: s.get(Product, 1).price,
    "query": lambda s: s.scalar(select(Product).filter_by(id=1)).price,
    "relationship": lambda s: s.get(Category, 1).products[0].price,
}


@pytest.fixture(params=["track", "watch", "by hand"])
def write(request, cache, sync_engine):
    """Commits a new price, and invalidates the key `price:1` in one of three ways."""
    ends = {
        "track": lambda: track(Base, cache),
        "watch": lambda: watch(Product, cache, keys=["price:{id}"]),
    }
    end = ends.get(request.param, lambda: int)()

    def write():
        with Session(sync_engine) as session, session.begin():
            session.get(Product, 1).price = 99
        if request.param == "by hand":
            cache.invalidate_sync("price:1")

    yield write
    end()


async def hold(db):
    db.session.expire_on_commit = False
    held = await db(lambda s: s.get(Category, 1, options=[selectinload(Category.products)]))
    await db.commit()
    return held


# Old rows


@pytest.mark.parametrize("read", READS)
async def test_an_object_from_before_the_invalidation_is_not_stored(db, cache, write, read):
    held = await hold(db)
    write()
    assert await cache.get_or_load("price:1", lambda: db(READS[read]), ttl=60) == 10
    assert await cache.get("price:1") is None
    await db(Session.rollback)
    await db(Session.close)
    assert await cache.get_or_load("price:1", lambda: db(READS[read]), ttl=60) == 99
    assert held and await cache.get("price:1") == 99


@pytest.mark.parametrize("read", READS)
async def test_an_object_that_is_still_right_is_stored_and_followed(db, cache, write, read):
    await cache.get_or_load("opens the journal", lambda: asyncio.sleep(0.02), ttl=60)
    held = await hold(db)
    await cache.get_or_load("price:1", lambda: db(READS[read]), ttl=60)
    await db.commit()
    assert held and await cache.get("price:1") == 10
    write()
    assert await cache.get("price:1") is None


async def test_a_loaded_collection_depends_on_who_joins_it(db, cache, sync_engine):
    end = track(Base, cache)
    await cache.get_or_load("opens the journal", lambda: asyncio.sleep(0.02), ttl=60)
    held = await hold(db)
    await db(lambda s: held.products[0].labels)
    await db.commit()
    for change, stays in [
        (update(Product).filter_by(id=2).values(price=1), True),
        (product_labels.insert().values(product_id=1, label_id=1), False),
    ]:
        await cache.get_or_load("n", lambda: db(lambda s: len(s.get(Category, 1).products)), ttl=9)
        with sync_engine.begin() as connection:
            connection.execute(change)
        assert (await cache.get("n") == 1) is stays
    end()


async def test_an_object_from_another_session_may_be_of_any_age(db, cache, sync_engine, write):
    with Session(sync_engine) as other:
        pen = other.get(Product, 1)
    write()
    merged = await db(lambda s: s.merge(pen, load=False))
    assert (
        await cache.get_or_load("price:1", lambda: db(READS["get"]), ttl=60) == merged.price == 10
    )
    assert await cache.get("price:1") is None


async def test_an_old_snapshot_is_not_stored(db, cache, sync_engine, write):
    with sync_engine.connect() as connection:
        connection.connection.execute("PRAGMA journal_mode = WAL")
    await db(lambda s: s.get(Label, 1))
    write()
    assert await cache.get_or_load("price:1", lambda: db(lambda s: s.scalar(PRICE)), ttl=60) == 10
    assert await cache.get("price:1") is None


# Detached loaders

request_id = ContextVar("request_id")


@pytest.mark.parametrize(
    "scope", [asyncio.current_task, lambda: id(asyncio.current_task()), request_id.get]
)
@pytest.mark.parametrize("fails", [False, True])
async def test_a_scoped_session_leaks_nothing(cache, async_engine, scope, fails):
    scoped = async_scoped_session(async_sessionmaker(async_engine), scope)

    @cache.cached(60, fallback=lambda id: 10)
    async def price(id: int) -> int:
        return await scoped.scalar(PRICE) // (not fails)

    async def request(id):
        request_id.set(id)
        try:
            return await price(id)
        except ZeroDivisionError:
            return 10
        finally:
            await scoped.remove()

    assert [await asyncio.create_task(request(id)) for id in range(20)] == [10] * 20
    assert not async_engine.pool.checkedout() and not scoped.registry.registry


async def test_a_request_with_a_scoped_session_soon_lends_it(cache, async_engine):
    scoped, used = async_scoped_session(async_sessionmaker(async_engine), asyncio.current_task), []

    @cache.cached(60)
    async def price(id: int) -> int:
        used.append(scoped())
        return await scoped.scalar(PRICE)

    await scoped.scalar(PRICE)
    await price(1), await price(2)
    assert [one is scoped() for one in used] == [False, True]
    await scoped.remove()


async def test_a_session_that_the_loader_left_open_is_closed(cache, async_engine):
    lazy = ContextVar("lazy")

    @cache.cached(60)
    async def price() -> int:
        lazy.set(AsyncSession(async_engine))
        return await lazy.get().scalar(PRICE)

    assert await price() == 10 and not async_engine.pool.checkedout()


current = ContextVar("current")


@pytest.mark.parametrize("kind", ["session", "connection"])
async def test_a_refresh_never_uses_the_requests_session(async_engine, kind):
    cache, statements = Cache(), []
    event.listen(async_engine.sync_engine, "after_execute", lambda *_: statements.append(1))
    with testing.sandbox(cache) as sandbox:

        @cache.cached(1, stale_for=60, key="price")
        async def price() -> int:
            return await current.get().scalar(PRICE) if current.get(None) else 5

        async def request():
            async with (
                AsyncSession(async_engine) if kind == "session" else async_engine.connect() as one
            ):
                current.set(one)
                return await price()

        await price()  # As if by another process, so that a refresh is the first to use a session.
        sandbox.advance(2)
        assert await request() == 5
        await sandbox.settle()
        assert not statements and not async_engine.pool.checkedout()
        sandbox.advance(10)
        assert await request() == 10
        assert not async_engine.pool.checkedout()


@pytest.mark.parametrize("when", ["before the query", "during the query"])
async def test_a_cancelled_request_takes_its_session_back(cache, async_engine, when):
    reached, go_on, order = asyncio.Event(), asyncio.Event(), []

    async def pause():
        if not reached.is_set():
            reached.set()
            await go_on.wait()

    @cache.cached(60)
    async def price() -> int:
        try:
            if when == "before the query":
                await pause()
            return await current.get().scalar(PRICE)
        finally:
            await asyncio.sleep(0)
            order.append("loader")

    async def request():
        async with AsyncSession(async_engine) as session:
            current.set(session)
            try:
                return await price()
            finally:
                order.append("request")

    event.listen(async_engine.sync_engine, "before_execute", lambda *_: await_only(pause()))
    first = asyncio.create_task(request())
    await reached.wait()
    second = await joined(cache, request())
    first.cancel()
    await asyncio.wait([first])
    assert first.cancelled() and order[0] == ("loader" if when == "during the query" else "request")
    go_on.set()
    assert await second == 10
    await until(lambda: not async_engine.pool.checkedout())


# The rollback fixture


@pytest.mark.parametrize("mode", ["create_savepoint", "conditional_savepoint"])
@pytest.mark.parametrize("rule", ["track", "watch", None])
async def test_a_rollback_fixture_caches_and_invalidates(async_engine, mode, rule):
    cache, loads = Cache(), []
    ends = {
        "track": lambda: track(Base, cache),
        "watch": lambda: watch(Product, cache, keys=["price:{id}"]),
    }
    end = ends.get(rule, lambda: int)()

    @cache.cached(60, key="price:{id}", ignore=["session"])
    async def price(session, id: int) -> int:
        loads.append(id)
        return (await session.get(Product, id)).price

    with testing.sandbox(cache):
        async with async_engine.connect() as connection:
            await connection.execute(update(Product).values(price=20))
            async with AsyncSession(connection, join_transaction_mode=mode) as session:
                assert (await price(session, 1), await price(session, 1), loads) == (20, 20, [1])
                (await session.get(Product, 1)).price = 30
                await session.commit()
                now = [await price(session, 1), await price(session, 1)]
                assert (now, loads) == (([30, 30], [1, 1]) if rule else ([20, 20], [1]))
                (await session.get(Product, 2)).price = 40
                await session.flush()
                assert await price(session, 2) == 40 and await cache.get("price:2") is None
    end()


# Switching on

PROGRAM = """
import asyncio, sys
{imports}
import sqlalchemy
assert "sqlglot" not in sys.modules
assert type(sqlalchemy.__loader__) is type(sqlalchemy.__spec__.loader) is type(asyncio.__loader__)
cache = asynccache.Cache("memory://")
async def main():
    with sqlalchemy.create_engine("sqlite://").connect() as connection:
        connection.exec_driver_sql("CREATE TABLE t (n)")
        connection.exec_driver_sql("INSERT INTO t VALUES (1)")
        async def load():
            return connection.exec_driver_sql("SELECT n FROM t").scalar()
        assert await cache.get_or_load("n", load, ttl=60) == 1 and await cache.get("n") is None
        connection.commit()
        assert await cache.get_or_load("n", load, ttl=60) == await cache.get("n") == 1
asyncio.run(main())
"""


@pytest.mark.parametrize(
    "imports",
    [
        "import sqlalchemy, asynccache",
        "import asynccache; assert 'sqlalchemy' not in sys.modules",
        "import asynccache, sqlalchemy.ext.asyncio",
        "import asynccache.sqlalchemy",
        "import asynccache, importlib.util; importlib.util.find_spec('sqlalchemy')",
        "sys.modules['greenlet'] = None; import asynccache, sqlalchemy.orm",
    ],
)
def test_the_guards_are_on_in_any_order_of_imports(imports):
    program = PROGRAM.format(imports=imports)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_version_without_a_hook_warns_and_still_imports():
    program = "import sqlalchemy.orm as o; del o.Session._is_clean; import asynccache"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and "may store uncommitted or old rows" in done.stderr


@pytest.mark.parametrize(("owner", "name"), _hooks.PRIVATE)
def test_each_private_hook_is_where_it_was(owner, name):
    """The tests above fail if SQLAlchemy keeps one of them but stops calling it."""
    assert callable(vars(owner).get(name))
