"""What `track` and the guards do with each server's own features."""

from contextlib import closing

import pytest
from sqlalchemy import create_engine, insert, select, text, update
from sqlalchemy.exc import OperationalError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from asynccache.sqlalchemy import _databases, track
from tests.databases.test_tracking_random import url_of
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
    monkeypatch.setattr(_databases, "catalog_query", lambda _: "SELECT nonsense")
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
