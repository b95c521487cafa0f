"""`track` invalidates what a commit could have changed, and little else."""

import asyncio
import logging
import uuid
from contextvars import Context

import pytest
import sqlmodel
from sqlalchemy import (
    Column,
    ForeignKey,
    Integer,
    MetaData,
    Table,
    create_engine,
    delete,
    insert,
    select,
    text,
    update,
)
from sqlalchemy.dialects import sqlite
from sqlalchemy.orm import Session

from asynccache import Cache, untracked
from asynccache._orm import databases
from asynccache._sql import tags, writes
from asynccache.sqlalchemy import track
from tests.integrations.orm import Base, Book, Category, Label, Probe, Product, Review

ONE, TWO = {"product1", "category1", "total"}, {"product2", "category2", "total"}
LISTS = {"category1", "category2", "category3"}
PRODUCTS = {"product1", "product2", "product3"}


@pytest.fixture
def url():
    return "memory://"


@pytest.fixture
def tracked(cache):
    end = track(Base, cache)
    yield
    end()


@pytest.fixture
async def probe(cache, sync_engine, tracked):
    with sync_engine.begin() as connection:
        connection.execute(update(Product).filter_by(id=2).values(category_id=2))
    queries = {"total": "SELECT sum(price) FROM products"}
    for n in (1, 2, 3):
        queries[f"product{n}"] = lambda s, n=n: getattr(s.get(Product, n), "price", None)
        queries[f"category{n}"] = lambda s, n=n: [p.price for p in s.get(Category, n).products]
        queries[f"reviews{n}"] = f"SELECT stars FROM reviews WHERE product_id = {n}"
        queries[f"labels{n}"] = f"SELECT label_id FROM product_labels WHERE product_id = {n}"
    probe = Probe(cache, sync_engine, **queries)
    await probe.reloaded()
    return probe


def reprice(session):
    session.get(Product, 1).price = 11


def label(session):
    pen = session.get(Product, 1)
    pen.labels.append(session.get(Label, 1))


def sql(statement, **values):
    return lambda session: session.execute(text(statement), values)


UPSERT = sqlite.insert(Product).values(id=1, kind="thing")
WRITES = {
    "object": (reprice, ONE),
    "moved": (lambda s: setattr(s.get(Product, 1), "category_id", 3), ONE | {"category3"}),
    "generated id": (lambda s: s.add(Product(category_id=3)), {"product3", "category3", "total"}),
    "several": (lambda s: s.add_all([Product(), Book(isbn="x")]), {"product3", "total"}),
    "deleted": (lambda s: s.delete(s.get(Product, 2)), TWO | {"reviews2"}),
    "collection": (label, {"labels1"}),
    "composite key": (lambda s: s.add(Review(product_id=2, author="a", stars=1)), {"reviews2"}),
    "core": (lambda s: s.execute(update(Product).filter_by(id=1).values(price=1)), ONE),
    "many": (
        lambda s: s.execute(update(Product), [{"id": n, "price": 1} for n in (1, 2)]),
        ONE | TWO,
    ),
    "text": (sql('UPDATE main."PRODUCTS" SET price = 1 WHERE id = :id', id=2), TWO),
    "no such row": (sql("UPDATE products SET price = 1 WHERE id = 9"), {"total"}),
    "driver": (
        lambda s: s.connection().exec_driver_sql("DELETE FROM products WHERE id = ?", (2,)),
        TWO | {"reviews2"},
    ),
    "by foreign key": (sql("UPDATE products SET price = 1 WHERE category_id = 1"), ONE | PRODUCTS),
    "unbounded": (sql("UPDATE products SET price = 1"), PRODUCTS | LISTS | {"total"}),
    "upsert": (
        lambda s: s.execute(UPSERT.on_conflict_do_update(["id"], set_={"price": 1})),
        ONE | LISTS,
    ),
    "left out": (
        sql("INSERT INTO products (id, kind, price, weight) VALUES (3, 'thing', 1, 1)"),
        {"product3", "total"},
    ),
    "undone": (
        lambda s: (
            s.begin_nested(),
            s.execute(delete(Product)),
            s.get_nested_transaction().rollback(),
        ),
        set(),
    ),
    "rolled back": (lambda s: (reprice(s), s.flush(), s.rollback()), set()),
}


@pytest.mark.parametrize("how", WRITES)
async def test_what_a_write_invalidates(db, probe, how):
    write, reloaded = WRITES[how]
    await db.commit(write)
    assert await probe.reloaded() == reloaded


async def test_the_rows_keys_come_from_the_database_and_not_the_session(db, sync_engine, probe):
    db.session.expire_on_commit = False
    pen = await db(lambda s: s.get(Product, 1))
    await db.commit()
    with sync_engine.begin() as connection:
        connection.execute(update(Product).filter_by(id=1).values(category_id=3))
    await probe.reloaded()
    pen.price = 11
    await db.commit()
    assert await probe.reloaded() == {"product1", "category3", "total"}


async def test_a_bare_connection_invalidates_at_its_commit(async_engine, probe):
    async with async_engine.connect() as connection:
        await connection.execute(update(Product).filter_by(id=1).values(price=1))
        assert await probe.reloaded() == set()
        await connection.commit()
        assert await probe.reloaded() == ONE


@pytest.mark.parametrize("mode", ["rollback_only", "create_savepoint"])
async def test_a_joined_session_invalidates_at_the_real_commit(sync_engine, probe, mode):
    with sync_engine.begin() as connection:
        with Session(connection, join_transaction_mode=mode) as session:
            reprice(session)
            session.commit()
        await probe.reloaded()
    assert await probe.reloaded() == ONE


async def test_autocommit_and_a_transaction_in_text(sync_engine, probe):
    engine = create_engine(sync_engine.url, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.execute(insert(Product).values(kind="thing"))
        assert await probe.reloaded() == {"product3", "total"}
        connection.exec_driver_sql("BEGIN")
        connection.exec_driver_sql("UPDATE products SET price = 1 WHERE id = 1")
        assert await probe.reloaded() == set()
        connection.exec_driver_sql("COMMIT")
        assert await probe.reloaded() == ONE
    engine.dispose()


async def test_a_write_waits_for_sqlites_lock_as_it_would_untracked(sync_engine, probe):
    def write():
        for _ in range(30):
            with sync_engine.begin() as connection:
                connection.execute(text("UPDATE products SET price = price + 1 WHERE id = 1"))

    await asyncio.gather(*(asyncio.to_thread(write) for _ in range(4)))
    assert await probe.reloaded() == ONE


@pytest.mark.parametrize("knows_more", ["reader", "writer"])
async def test_a_deploy_that_adds_a_foreign_key(cache, sync_engine, knows_more):
    old = MetaData()
    Table("products", old, Column("id", Integer, primary_key=True), Column("category_id", Integer))
    reader, writer = (Base, old) if knows_more == "reader" else (old, Base)
    probe = Probe(cache, sync_engine, list="SELECT price FROM products WHERE category_id = 1")
    end = track(reader, cache)
    await probe.reloaded()
    end()
    end = track(writer, cache)
    with sync_engine.begin() as connection:
        connection.execute(text("UPDATE products SET price = 1 WHERE id = 1"))
    assert await probe.reloaded() == {"list"}
    end()


async def test_a_key_that_the_database_does_not_have_yet_fails_no_write(cache, sync_engine):
    early = MetaData()
    Table(
        "products",
        early,
        Column("id", Integer, primary_key=True),
        Column("x", ForeignKey("products.id")),
    )
    end = track(early, cache)
    probe = Probe(cache, sync_engine, one="SELECT price FROM products WHERE id = 1")
    await probe.reloaded()
    with sync_engine.begin() as connection:
        connection.execute(text("UPDATE products SET price = 1 WHERE id = 1"))
    assert await probe.reloaded() == {"one"}
    end()


async def test_views_triggers_and_tables_that_no_model_has(db, cache, sync_engine, probe):
    await db.commit(
        sql("CREATE TABLE log (n)"),
        sql("CREATE VIEW logged AS SELECT count(*) FROM log"),
        sql("CREATE TRIGGER t AFTER INSERT ON labels BEGIN INSERT INTO log VALUES (1); END"),
    )
    assert len(await probe.reloaded()) == 13, "a change of schema invalidates everything"
    log = Probe(cache, sync_engine, view="SELECT * FROM logged", odd="SELECT * FROM sqlite_master")
    await log.reloaded()
    await db.commit(reprice)
    assert await log.reloaded() == {"odd"}
    await db.commit(lambda s: s.add(Label(id=2)))
    assert await log.reloaded() == {"view", "odd"}


async def test_a_join_is_precise_on_both_sides(db, cache, sync_engine, probe):
    query = (
        "SELECT price FROM categories c LEFT JOIN products p ON p.category_id = c.id WHERE c.id = 2"
    )
    join = Probe(cache, sync_engine, join=query)
    await join.reloaded()
    await db.commit(reprice)
    assert await join.reloaded() == set()
    await db.commit(lambda s: s.add(Product(category_id=2)))
    assert await join.reloaded() == {"join"}


async def test_long_lists_widen(db, cache, sync_engine, tracked):
    many = Probe(cache, sync_engine, many=lambda s: [bool(s.get(Product, n)) for n in range(400)])
    await many.reloaded()
    assert len((await cache.inspect("many")).tags) < 120
    await db.commit(lambda s: s.add(Product(id=399)))
    assert await many.reloaded() == {"many"}
    owed = set().union(*(tags.rows_changed("t", ["id"], [{"id": n}]) for n in range(600)))
    assert {tag for tag in tags.bounded(owed) if ":id" in tag} == {"sql.t:id?"}


async def test_a_write_during_the_load_keeps_it_from_being_stored(db, cache, sync_engine, tracked):
    async def load():
        with Session(sync_engine) as session:
            price = session.get(Product, 1).price
        await asyncio.get_running_loop().create_task(db.commit(reprice), context=Context())
        return price

    assert await cache.get_or_load("price", load, ttl=60) == 10
    assert await cache.get("price") is None


async def test_untracked_and_ended(db, cache, sync_engine):
    def unseen(session):
        with untracked():
            return bool(session.get(Product, 1))

    end = track(Base, cache)
    probe = Probe(cache, sync_engine, unseen=unseen, seen=lambda s: bool(s.get(Product, 1)))
    await probe.reloaded()
    await db.commit(reprice)
    assert await probe.reloaded() == {"seen"}
    end()
    end()
    await db.commit(sql("UPDATE products SET price = 2"))
    assert await probe.reloaded() == set()


async def test_a_fault_in_the_analysis_widens_and_fails_nothing(db, probe, monkeypatch, caplog):
    monkeypatch.setattr(writes, "changed", lambda *_: {}["secret"])
    await db.commit(reprice)
    assert len(await probe.reloaded()) == 13
    assert [r.levelno for r in caplog.records] == [logging.WARNING] and "secret" not in caplog.text


async def test_a_catalog_that_cannot_be_read_widens(db, cache, sync_engine, tracked, monkeypatch):
    monkeypatch.setattr(databases, "catalog_query", lambda _: "SELECT nonsense")
    probe = Probe(cache, sync_engine, other="SELECT price FROM products WHERE id = 2")
    await probe.reloaded()
    await db.commit(reprice)
    assert await probe.reloaded() == {"other"}


async def test_a_database_with_no_catalog_goes_by_the_models(
    db, cache, sync_engine, tracked, monkeypatch
):
    monkeypatch.setattr(databases, "catalog_query", lambda _: None)
    await db.commit(lambda s: s.add(Review(product_id=2, author="ann", stars=1)))
    queries = {f"r{n}": select(Review.stars).filter_by(product_id=n) for n in (1, 2)}
    probe = Probe(cache, sync_engine, **queries)
    await probe.reloaded()
    await db.commit(sql("DELETE FROM products WHERE id = 2"))
    assert await probe.reloaded() == {"r2"}


class Hero(sqlmodel.SQLModel, table=True):
    id: uuid.UUID = sqlmodel.Field(default_factory=uuid.uuid4, primary_key=True)
    name: str


async def test_sqlmodel(cache, sync_engine):
    ids, end = [uuid.uuid4(), uuid.uuid4()], track(sqlmodel.SQLModel, cache)
    sqlmodel.SQLModel.metadata.create_all(sync_engine)
    queries = {f"h{n}": sqlmodel.select(Hero.name).where(Hero.id == ids[n]) for n in (0, 1)}
    probe = Probe(cache, sync_engine, **queries)
    await probe.reloaded()
    with sqlmodel.Session(sync_engine) as session:
        session.add(Hero(id=ids[1], name="Ann"))
        session.commit()
    assert await probe.reloaded() == {"h1"}
    end()


@pytest.mark.parametrize(
    ("base", "cache", "error"),
    [(Cache(), Base, "declarative base"), (int, Cache(), "int is not"), (Base, None, "a Cache")],
)
def test_bad_arguments(base, cache, error):
    with pytest.raises(TypeError, match=error):
        track(base, cache)
