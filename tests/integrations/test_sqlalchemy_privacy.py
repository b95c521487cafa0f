"""An uncommitted row never reaches another caller."""

import asyncio

import pytest
from sqlalchemy import select, text, update
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from asynccache._sql.outline import outline_of
from asynccache.asgi import CacheMiddleware
from tests.helpers import Origin, joined
from tests.integrations.orm import Product
from tests.integrations.web import Exchange

PRICE = select(Product.price).filter_by(id=1)
REPRICE = update(Product).filter_by(id=1).values(price=99)


@pytest.fixture
def url():
    return "memory://"


def change(session):
    session.info["kept"] = session.get(Product, 1)
    session.info["kept"].price = 99


def without_autoflush(session):
    session.autoflush = False
    change(session)


def in_savepoint(session):
    with session.begin_nested():
        change(session)


WRITES = {
    "pending": change,
    "no autoflush": without_autoflush,
    "flushed": lambda s: (change(s), s.flush()),
    "savepoint": in_savepoint,
    "bulk": lambda s: s.execute(REPRICE),
    "text": lambda s: s.execute(text("UPDATE products SET price = 99")),
    "connection": lambda s: s.connection().execute(REPRICE),
}
READS = {
    "get": lambda s: s.get(Product, 1).price,
    "query": lambda s: s.scalar(select(Product).filter_by(id=1)).price,
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("write", WRITES)
async def test_a_loader_on_uncommitted_writes_stores_nothing(db, cache, write, read):
    async def price():
        return await cache.get_or_load("price", lambda: db(READS[read]), ttl=60)

    await db(WRITES[write])
    assert await price() == 99
    await db(Session.rollback)
    assert await price() == await cache.get("price") == 10


async def test_after_the_commit_the_same_session_stores_again(db, cache):
    await db.commit(change)
    await cache.get_or_load("price", lambda: db(READS["get"]), ttl=60)
    assert await cache.get("price") == 99


async def test_a_loader_that_leaves_the_session_alone_stores(db, cache):
    await db(WRITES["flushed"])
    await cache.get_or_load("other", Origin().query, ttl=60)
    assert await cache.get("other") == 1


async def test_a_loader_that_writes_stores_nothing(db, cache):
    def create(session):
        session.add(product := Product())
        session.flush()
        return product.id

    assert await cache.get_or_load("id", lambda: db(create), ttl=60) == 3
    assert await cache.get("id") is None


async def test_a_waiter_runs_its_own_loader_and_enclosing_calls_store_nothing(async_engine, cache):
    origin = Origin()

    @cache.cached(60, ignore=["session"])
    async def price(session) -> int:
        found = await session.scalar(PRICE)
        await origin.query()
        return found

    async with AsyncSession(async_engine) as writer, AsyncSession(async_engine) as reader:
        await writer.execute(REPRICE)
        origin.hold()
        first = asyncio.ensure_future(cache.get_or_load("outer", lambda: price(writer), ttl=60))
        gate = await origin.held()
        second = await joined(cache, price(reader))
        gate.set()
        assert (await first, await second, await cache.get("outer")) == (99, 10, None)


async def test_a_plain_connection_is_guarded_too(async_engine, cache):
    async with async_engine.connect() as connection:
        await connection.execute(REPRICE)
        assert await cache.get_or_load("price", lambda: connection.scalar(PRICE), ttl=60) == 99
        await connection.rollback()
        assert await cache.get_or_load("price", lambda: connection.scalar(PRICE), ttl=60) == 10
        assert await cache.get("price") == 10


async def test_a_session_whose_commit_is_not_the_real_one(sync_engine, cache):
    with sync_engine.connect() as connection, connection.begin():
        with Session(connection, expire_on_commit=False) as session:
            change(session)
            session.commit()
            read = READS["get"]
            assert (
                await cache.get_or_load("p", lambda: asyncio.to_thread(read, session), ttl=9) == 99
            )
        assert await cache.get("p") is None


async def test_a_page_made_from_uncommitted_rows_is_not_stored(db, cache, site):
    async def handler(scope, receive, send):
        site.body = b"%d" % await db(READS["get"])
        await site(scope, receive, send)

    app = CacheMiddleware(handler, cache=cache, routes={"/page": 60})
    await db(change)
    assert (await Exchange(app)).text == "99"
    await db(Session.rollback)
    assert (await Exchange(app)).text == "10"


@pytest.mark.parametrize(
    ("sql", "writes"),
    [
        ("(SELECT 1) UNION (SELECT 2);", False),
        ("/* update x */ select 'delete from x'", False),
        ("WITH t AS (SELECT 1 FROM x FOR NO KEY UPDATE ) SELECT * FROM t FOR UPDATE OF t", False),
        ("SET LOCAL statement_timeout = 5", False),
        ("WITH t AS (DELETE FROM x RETURNING *) SELECT * FROM t", True),
        ("SELECT 1; UPDATE x SET a = 1", True),
        ("EXPLAIN ANALYZE INSERT INTO x VALUES (1)", True),
        ("UPDATE (SELECT id FROM z WHERE a) y JOIN x ON x.id = y.id SET x.a = 1", True),
        ("CALL x()", True),
        ("TRUNCATE x", True),
    ],
)
def test_which_statements_count_as_writes(sql, writes):
    targets = outline_of(sql).targets
    assert ("x" in targets) if writes else targets is None
