"""What `track` and the guards do with each server's own features."""

import asyncio
from contextlib import closing

import pytest
from sqlalchemy import NullPool, create_engine, event, insert, select, text, update
from sqlalchemy.exc import DBAPIError, OperationalError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from asynccache import untracked
from asynccache._orm import databases
from asynccache.sqlalchemy import track
from tests.databases.test_tracking_random import url_of
from tests.helpers import until
from tests.integrations.orm import Probe
from tests.sql.world import Base, Task, Tenant

on_postgres = pytest.mark.parametrize("kind", ["postgres"])
FIRST = {"task1", "tenant1"}
CHANGE = update(Task).filter_by(id=1).values(n=1)


@pytest.fixture
def engine(db, cache):
    engine, end = create_engine(url_of(db)), track(Base, cache)
    with engine.begin() as connection:
        tables = [Base.metadata.tables[name] for name in ("tenants", "projects", "tasks")]
        Base.metadata.create_all(connection, tables)
        connection.execute(insert(Tenant), [{"n": 0}] * 2)
        connection.execute(insert(Task), [{"tenant_id": 1}, {"tenant_id": 2}])
    yield engine
    end()
    engine.dispose()
    if db.kind == "mysql":
        db(f"DROP DATABASE {db.name}")


@pytest.fixture
async def probe(cache, engine):
    queries = {f"task{n}": select(Task.n).filter_by(id=n) for n in (1, 2)}
    queries |= {f"tenant{n}": select(Task.n).filter_by(tenant_id=n) for n in (1, 2)}
    probe = Probe(cache, engine, **queries)
    await probe.reloaded()
    return probe


def execute(engine, *statements):
    with engine.begin() as connection:
        for statement in statements:
            connection.execute(text(statement) if isinstance(statement, str) else statement)


@pytest.mark.parametrize("is_async", [False, True])
async def test_one_tenants_writes_leave_the_others_entries(db, engine, probe, is_async):
    async_engine = create_async_engine(url_of(db, is_async=True))
    for write, reloaded in [
        (lambda s: setattr(s.get(Task, 1), "n", 5), FIRST),
        (lambda s: s.execute(update(Task), [{"id": 1, "n": 6}]), FIRST),
        (lambda s: s.add(Task(tenant_id=1)), {"tenant1"}),
        (lambda s: s.add_all([Task(tenant_id=1), Task(tenant_id=1)]), {"tenant1"}),
        (lambda s: s.execute(update(Task), [{"id": n, "n": 7} for n in (1, 3, 4)]), FIRST),
        (lambda s: s.execute(text("DELETE FROM tasks WHERE id = :id"), {"id": 1}), FIRST),
    ]:
        if is_async:
            async with AsyncSession(async_engine) as session, session.begin():
                await session.run_sync(write)
        else:
            with Session(engine) as session, session.begin():
                write(session)
        assert await probe.reloaded() == reloaded
    await async_engine.dispose()


@pytest.mark.parametrize(
    ("level", "stored"), [("READ COMMITTED", 1), ("REPEATABLE READ", None), ("SET", None)]
)
async def test_an_old_snapshot_is_not_stored(cache, engine, probe, level, stored):
    options = {"isolation_level": "READ COMMITTED" if level == "SET" else level}
    with engine.connect().execution_options(**options) as connection:
        if level == "SET":
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        connection.execute(select(Task.n))
        execute(engine, CHANGE)

        async def load():
            return connection.scalar(select(Task.n).filter_by(id=1))

        assert await cache.get_or_load("n", load, ttl=60) == (stored or 0)
        assert await cache.get("n") == stored


async def test_a_lock_timeout_is_the_writes_own_error(db, engine, probe):
    limit = {"postgres": "lock_timeout = 20", "mysql": "innodb_lock_wait_timeout = 1"}[db.kind]
    with closing(db.client()) as other:
        other("BEGIN"), other("UPDATE tasks SET n = 9 WHERE id = 1")
        with pytest.raises(OperationalError, match=r"UPDATE tasks"):
            execute(engine, f"SET {limit}", CHANGE)


async def test_autocommit_that_only_the_driver_knows_of(db, probe):
    engine = create_engine(url_of(db))
    with engine.connect() as connection:
        driver = connection.connection.driver_connection
        driver.autocommit(True) if db.kind == "mysql" else driver.set_session(autocommit=True)
        connection.execute(CHANGE)
        assert await probe.reloaded() == FIRST | {"tenant2"}
    engine.dispose()


@on_postgres
async def test_a_role_that_may_not_lock_rows_can_still_delete(db, engine, probe):
    db(f"CREATE ROLE {db.name} LOGIN PASSWORD '{db.server.password}'")
    db(f"GRANT SELECT (id), DELETE ON tasks TO {db.name}")
    limited = create_engine(url_of(db).set(username=db.name))
    execute(limited, "DELETE FROM tasks WHERE id = 1")
    limited.dispose()
    assert await probe.reloaded() == FIRST | {"tenant2"}


@on_postgres
async def test_a_catalog_query_that_fails_leaves_the_transaction(db, probe, monkeypatch):
    monkeypatch.setattr(databases, "catalog_query", lambda _: "SELECT nonsense")
    engine = create_engine(url_of(db))
    execute(engine, CHANGE)
    engine.dispose()
    monkeypatch.undo()
    assert db("SELECT n FROM tasks WHERE id = 1") == [(1,)] and len(await probe.reloaded()) == 4


@on_postgres
@pytest.mark.parametrize(("body", "moves"), [("NEW.n := 3", False), ("NEW.tenant_id := 2", True)])
async def test_a_trigger_widens_only_if_it_may_change_keys(engine, probe, body, moves):
    execute(
        engine,
        f"CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {body}; RETURN NEW; END'",
        "CREATE TRIGGER t BEFORE UPDATE ON tasks FOR EACH ROW EXECUTE FUNCTION f()",
    )
    await probe.reloaded()
    execute(engine, CHANGE)
    assert await probe.reloaded() == FIRST | ({"task2", "tenant2"} if moves else set())


@on_postgres
@pytest.mark.parametrize(
    "write",
    [
        "SELECT bump()",
        "DO $$ BEGIN UPDATE tasks SET n = 4; END $$",
        "SELECT 1; UPDATE tasks SET n = 4",
        "PREPARE p AS UPDATE tasks SET n = 4; EXECUTE p",
        "TRUNCATE tenants CASCADE",
    ],
)
async def test_writes_that_do_not_look_like_one(engine, probe, write):
    execute(engine, "CREATE FUNCTION bump() RETURNS void LANGUAGE sql AS 'UPDATE tasks SET n = 4'")
    await probe.reloaded()
    with engine.begin() as connection:
        connection.exec_driver_sql(write)
        if "TRUNCATE" not in write:  # It would block the readers.
            assert await probe.reloaded() == set()
    assert len(await probe.reloaded()) == 4


@on_postgres
async def test_partitions_and_their_parent(cache, engine):
    execute(
        engine,
        "CREATE TABLE events (n int) PARTITION BY RANGE (n)",
        "CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (9)",
    )
    probe = Probe(cache, engine, parent="SELECT * FROM events", child="SELECT * FROM early")
    await probe.reloaded()
    for table in ("events", "early"):
        execute(engine, f"INSERT INTO {table} VALUES (1)")
        assert await probe.reloaded() == {"parent", "child"}


@pytest.mark.parametrize("kind", ["mysql"])
async def test_a_definition_commits_what_came_before_it(engine, probe):
    with engine.connect() as connection:
        connection.execute(CHANGE)
        connection.exec_driver_sql("CREATE TABLE other (n int)")
        assert await probe.reloaded() >= FIRST


@on_postgres
async def test_rows_are_locked_in_the_order_of_the_writes(db, engine):
    db("UPDATE tasks SET n = 5 WHERE id = 1")  # A scan now meets the second row first.
    db("ANALYZE tasks")

    def flush_both():
        with Session(engine) as session, session.begin():
            for task in session.scalars(select(Task)).all():
                task.n = 7

    with engine.begin() as first:
        first.execute(CHANGE)
        second = asyncio.ensure_future(asyncio.to_thread(flush_both))
        await until(lambda: db("SELECT 1 FROM pg_locks WHERE NOT granted"))
        await asyncio.to_thread(first.execute, update(Task).filter_by(id=2).values(n=1))
    await second
    assert db("SELECT n FROM tasks") == [(7,), (7,)]


@on_postgres
async def test_reading_the_catalog_neither_waits_for_a_lock_nor_keeps_one(db, engine):
    db("CREATE TABLE staging (x int); CREATE VIEW report AS SELECT * FROM staging")
    with closing(db.client()) as migration:
        with create_engine(url_of(db), poolclass=NullPool).begin() as connection:
            connection.execute(CHANGE)
            assert connection.scalar(text("SHOW lock_timeout")) == "0"
            migration("SET lock_timeout = 5000; BEGIN; TRUNCATE staging")
        with create_engine(url_of(db), poolclass=NullPool).begin() as connection:
            assert connection.execute(CHANGE).rowcount == 1


@on_postgres
@pytest.mark.parametrize("condition", ["(n = :n OR :n IS NULL)", ":new > 0.5 * n AND :new <> :id"])
async def test_a_parameter_that_is_used_twice_keeps_its_type(db, engine, condition):
    other = create_async_engine(engine.url.set(drivername="postgresql+asyncpg"))
    async with other.begin() as connection:
        statement = text(f"UPDATE tasks SET n = :new WHERE id = :id AND {condition}")
        assert (await connection.execute(statement, {"id": 1, "n": None, "new": 9})).rowcount == 1
    await other.dispose()


@pytest.mark.parametrize("kind", ["mysql"])
@pytest.mark.parametrize(
    "start",
    ["UPDATE LOW_PRIORITY", "UPDATE IGNORE", "SET STATEMENT max_statement_time=10 FOR UPDATE"],
)
async def test_a_write_with_mariadb_s_options_is_noticed(cache, engine, start):
    @cache.cached(60)
    async def read():
        with engine.connect() as connection:
            return connection.scalar(select(Task.n).filter_by(id=1))

    await read()
    with engine.begin() as connection:
        connection.execute(text(f"{start} tasks SET n = 8 WHERE id = 1"))
    assert await read() == 8


@pytest.mark.parametrize("kind", ["mysql"])
async def test_the_catalog_is_not_read_between_a_query_and_its_count(cache, engine):
    @cache.cached(60)
    async def count():
        with engine.connect() as connection:
            connection.execute(text("SELECT SQL_CALC_FOUND_ROWS id FROM tasks LIMIT 1"))
            return connection.scalar(text("SELECT FOUND_ROWS()"))

    assert await count() == 2


@on_postgres
async def test_routines_count_by_what_they_do_also_when_they_are_new(db, cache, engine):
    loads = []

    @cache.cached(60)
    async def read(sql):
        loads.append(sql)
        with engine.connect() as connection:
            return connection.scalar(text(sql))

    await read("SELECT n FROM tasks WHERE id = 1")
    body = "-- since the last update of tasks\nSELECT n FROM tasks WHERE id = 1"
    db(f"CREATE FUNCTION total() RETURNS int LANGUAGE sql AS '{body}'")
    db(f"CREATE PROCEDURE report(INOUT n int) LANGUAGE sql AS '{body.replace(' n ', ' tasks.n ')}'")
    db("CREATE FUNCTION bump() RETURNS int LANGUAGE sql AS 'UPDATE tasks SET n = 3 RETURNING 1'")
    reads = ["SELECT total()", "CALL report(NULL)", f"WITH one AS ({body}) SELECT * FROM one"]
    for sql in reads * 2:
        await read(sql)
    assert loads[1:] == reads
    with engine.begin() as connection:
        connection.execute(text("SELECT bump()"))
    assert [await read(sql) for sql in reads] == [3] * 3


@pytest.mark.parametrize("kind", ["mysql"])
async def test_under_autocommit_the_rows_before_an_error_count(cache, engine):
    @cache.cached(60, ignore=["session"])
    async def read(session):
        return session.scalar(select(Task.n).filter_by(id=1))

    with Session(engine.execution_options(isolation_level="AUTOCOMMIT")) as session:
        await read(session)
        with pytest.raises(DBAPIError):
            rows = [{"id": 1, "n": 4}, {"id": 2, "n": "no number"}]
            session.execute(text("UPDATE tasks SET n = :n WHERE id = :id"), rows)
        assert await read(session) == await read(session) == 4
    assert sum(stats.loads for stats in cache.stats().values()) == 2


@on_postgres
async def test_a_session_s_info_is_the_application_s_own(cache, engine):
    @cache.cached(60)
    async def read():
        with Session(engine) as session:
            with untracked():
                held = session.get(Task, 1)
            return session.get(Task, held.id).n

    await read()
    with Session(engine) as session:
        event.listen(session, "after_commit", lambda session: session.info.clear())
        session.get(Task, 1).n = 6
        assert session.info == {}
        session.commit()
    assert await read() == 6
