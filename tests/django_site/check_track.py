"""What each kind of write invalidates under `track`, and what it leaves."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from uuid import UUID

import pytest
from asgiref.sync import async_to_sync
from django.db import IntegrityError, OperationalError, connection, transaction
from django.db.models import F
from django.db.transaction import TransactionManagementError
from django.test.utils import CaptureQueriesContext

from asynccache import Cache, untracked
from asynccache._sql.writes import Execution
from asynccache.django import track
from asynccache.testing import sandbox
from tests.django_site.project import Probe, cache, elsewhere, only_on, rows, sql

# isort: split
from tests.django_site.models import Bug, Label, Note, OpenTask, Task, Tenant

__all__ = ["cache", "rows"]

ONE, TWO = {"task1", "tenant1", "all"}, {"task2", "tenant2", "all"}
TASKS, TENANTS = {"task1", "task2"}, {"tenant1", "tenant2"}
LINKS = {"labels1", "labels2"}


def numbers(**filters):
    return lambda: list(Task.objects.filter(**filters).order_by("id").values_list("id", "n"))


def labels(id):
    return lambda: sorted(Label.objects.filter(task=id).values_list("code", flat=True))


@pytest.fixture
def tracked(cache, rows, caplog):
    end = track(cache)
    yield
    end()
    assert not caplog.get_records("call")


@pytest.fixture
def probe(cache, tracked):
    probe = Probe(
        cache,
        **{f"task{id}": numbers(id=id) for id in (1, 2)},
        **{f"tenant{id}": numbers(tenant=id) for id in (1, 2)},
        **{f"labels{id}": labels(id) for id in (1, 2)},
        all=numbers(),
    )
    assert len(probe.reloaded()) == 7 and not probe.reloaded()
    return probe


def save(**values):
    task = Task.objects.get(id=1)
    vars(task).update(values)
    task.save()


def change(n=7):
    Task.objects.filter(id=1).update(n=n)


def many(statement, sets):
    with connection.cursor() as cursor:
        cursor.executemany(statement, iter(sets))


WRITES = {
    "save": (lambda: save(n=7), ONE),
    "move": (lambda: save(tenant_id=2), ONE | TENANTS),
    "update": (change, ONE),
    "update by F": (lambda: Task.objects.filter(id=2).update(n=F("n") + 1), TWO),
    "update by tenant": (lambda: Task.objects.filter(tenant=1).update(n=7), ONE | TASKS),
    "update by join": (lambda: Task.objects.filter(tenant__n=0).update(n=7), ONE | TWO),
    "update a proxy": (lambda: OpenTask.objects.filter(id=1).update(n=7), ONE),
    "async": (lambda: async_to_sync(Task.objects.filter(id=1).aupdate)(n=7), ONE),
    "create": (lambda: Task.objects.create(tenant_id=2), {"tenant2", "all"}),
    "create a child": (lambda: Bug.objects.create(tenant_id=2), {"tenant2", "all"}),
    "bulk_create": (
        lambda: Task.objects.bulk_create([Task(tenant_id=2), Task(tenant_id=2)]),
        {"tenant2", "all"},
    ),
    "bulk_update": (lambda: Task.objects.bulk_update([Task(id=1, n=7)], ["n"]), ONE),
    "update_or_create": (lambda: Task.objects.update_or_create(id=2, defaults={"n": 7}), TWO),
    "delete": (lambda: Task.objects.get(id=1).delete(), ONE | {"labels1"}),
    "cascade": (lambda: Tenant.objects.get(id=2).delete(), TWO | {"labels2"}),
    "another table": (lambda: Tenant.objects.update(n=1), set()),
}


@pytest.mark.parametrize("block", [suppress, transaction.atomic])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_invalidates_just_what_it_changed(probe, name, block):
    write, expected = WRITES[name]
    with block():
        write()
    assert probe.reloaded() == expected


def test_many_to_many(probe):
    task, red = Task.objects.get(id=1), Label.objects.get(code="red")
    task.labels.add("red", "blue")
    # MySQL's INSERT IGNORE may store other values than it was given.
    assert probe.reloaded() == (LINKS if connection.vendor == "mysql" else {"labels1"})
    task.labels.remove("blue")
    assert probe.reloaded() == {"labels1"}
    task.labels.set([])
    assert probe.reloaded() == {"labels1"}
    red.task_set.add(2)
    assert "labels2" in probe.reloaded()
    red.task_set.clear()
    assert probe.reloaded() == LINKS


def test_a_uuid_key(cache, tracked):
    ids = [UUID(int=n << 100) for n in (1, 2)]
    note, _ = (Note.objects.create(id=id, task_id=1) for id in ids)
    probe = Probe(cache, **{str(id): lambda id=id: Note.objects.get(id=id).n for id in ids})
    probe.reloaded()
    note.n = 7
    note.save()
    assert probe.reloaded() == {str(note.id)}


def test_raw_cursors(probe):
    with transaction.atomic():
        sql("UPDATE site_task SET n = %(n)s WHERE id = %(id)s", {"n": 3, "id": 1})
    assert probe.reloaded() == ONE
    with transaction.atomic():
        sql("UPDATE site_task SET n = 4 WHERE id = 2 AND id % 2 = 0 AND 'a' NOT LIKE '%s'")
    assert probe.reloaded() == TWO
    sql("UPDATE site_task SET n = 5 WHERE id = %s", [1])
    assert probe.reloaded() == ONE | TENANTS
    with transaction.atomic():
        many("UPDATE site_task SET n = %s WHERE id = %s", [])
    probe.reloaded()
    many("INSERT INTO site_task (id, tenant_id, n) VALUES (%s, %s, 0)", [(3, 1), (4, 1)])
    assert probe.reloaded() == {"tenant1", "all"}


def test_raw_queries_are_dependencies(cache, tracked):
    raw = Task.objects.raw
    probe = Probe(
        cache,
        raw=lambda: [task.n for task in raw("SELECT * FROM site_task WHERE id = %s", [1])],
        cursor=lambda: sql("SELECT n FROM site_task WHERE id = 2"),
        iterator=lambda: [task.n for task in Task.objects.filter(id=1).iterator()],
        prefetch=lambda: [
            task.n
            for tenant in Tenant.objects.filter(id=1).prefetch_related("task_set")
            for task in tenant.task_set.all()
        ],
    )
    probe.reloaded()
    change()
    assert probe.reloaded() == {"raw", "iterator", "prefetch"}


@only_on("sqlite", "postgresql")
def test_a_raw_write_that_returns_rows_is_committed_before_its_invalidation(probe):
    with connection.cursor() as cursor:
        cursor.execute("UPDATE site_task SET n = 7 RETURNING n")
        assert elsewhere(probe.reloaded) == ONE | TWO
        assert (cursor.fetchone(), list(cursor), cursor.fetchall()) == ((7,), [(7,)], [])
        cursor.execute("SELECT 1")
        assert cursor.fetchmany(5) == [(1,)]
    assert not probe.reloaded()


@only_on("sqlite")
def test_a_script(probe):
    with connection.cursor() as cursor:
        cursor.executescript("BEGIN; UPDATE site_task SET n = 7; COMMIT;")
    assert probe.reloaded() == ONE | TWO


@only_on("postgresql")
@pytest.mark.parametrize("block", [suppress, lambda: CaptureQueriesContext(connection)])
def test_copy_and_composed_sql(probe, block):
    from django.db.backends.postgresql.psycopg_any import is_psycopg3
    from django.db.backends.postgresql.psycopg_any import sql as composing

    statement = "COPY site_task (id, tenant_id, n) FROM STDIN"
    with block(), connection.cursor() as cursor:
        if is_psycopg3:
            with cursor.copy(statement) as copy:
                copy.write_row((3, 1, 0))
        else:
            cursor.copy_expert(statement, io.StringIO("3\t1\t0\n"))
    assert probe.reloaded() >= {"tenant1", "all"}
    sql(composing.SQL("UPDATE {} SET n = 7 WHERE id = 1").format(composing.Identifier("site_task")))
    assert probe.reloaded() == ONE | TENANTS
    sql(b"UPDATE site_task SET n = 7 WHERE id = 2")
    assert probe.reloaded() == TWO | TENANTS


@only_on("mysql")
def test_a_procedure_and_table_locks(probe):
    sql("CREATE PROCEDURE bump() UPDATE site_task SET n = n + 1")
    probe.reloaded()
    with connection.cursor() as cursor:
        cursor.callproc("bump")
    assert probe.reloaded() == ONE | TWO
    sql("LOCK TABLES site_task WRITE")
    change()
    assert sql("SHOW OPEN TABLES WHERE in_use > 0")
    sql("UNLOCK TABLES")
    assert probe.reloaded() >= ONE


def test_nothing_is_sent_before_the_commit_or_after_a_rollback(probe):
    with transaction.atomic():
        change()
        assert not elsewhere(probe.reloaded)
        transaction.set_rollback(True)
    assert not probe.reloaded()


def test_it_is_sent_before_the_hooks_of_the_commit(probe):
    seen = []
    with transaction.atomic():
        transaction.on_commit(lambda: seen.append(probe.reloaded()))
        with transaction.atomic():
            change()
    assert seen == [ONE]


def test_manual_transactions(probe):
    transaction.set_autocommit(False)
    try:
        change()
        assert not elsewhere(probe.reloaded)
        transaction.commit()
        assert elsewhere(probe.reloaded) == ONE
    finally:
        transaction.set_autocommit(True)
    sql("BEGIN")
    change(8)
    assert not elsewhere(probe.reloaded)
    sql("COMMIT")
    assert probe.reloaded() == ONE


def test_a_save_goes_by_the_row_and_not_by_the_old_object(probe):
    task = Task.objects.get(id=1)
    elsewhere(lambda: save(tenant_id=2))
    probe.reloaded()
    task.save()
    assert probe.reloaded() == ONE | TENANTS


def test_nobody_moves_a_row_between_the_reading_of_its_keys_and_its_save(probe, monkeypatch):
    def try_to_move():
        limit = {
            "sqlite": "PRAGMA busy_timeout = 0",
            "postgresql": "SET lock_timeout = 1",
            "mysql": "SET innodb_lock_wait_timeout = 1",
        }
        sql(limit[connection.vendor])
        with pytest.raises(OperationalError):
            sql("UPDATE site_task SET tenant_id = 2")

    found, attempts = Execution.found, []
    monkeypatch.setattr(
        Execution, "found", lambda *args: (found(*args), attempts.append(elsewhere(try_to_move)))
    )
    save(n=7)
    assert attempts and probe.reloaded() >= ONE


@only_on("sqlite")
def test_it_meets_sqlalchemy(cache, tracked):
    import sqlalchemy as sa

    from asynccache.sqlalchemy import track as track_sqlalchemy

    engine, metadata = (
        sa.create_engine(f"sqlite:///{connection.settings_dict['NAME']}"),
        sa.MetaData(),
    )
    tasks = sa.Table("site_task", metadata, autoload_with=engine)

    def run(statement):
        with engine.begin() as theirs:
            result = theirs.execute(statement)
            return result.scalar() if result.returns_rows else None

    end = track_sqlalchemy(metadata, cache)
    try:
        theirs = partial(run, sa.select(tasks.c.n).filter_by(tenant_id=2))
        probe = Probe(cache, ours=numbers(tenant=1), theirs=theirs)
        probe.reloaded()
        run(tasks.update().filter_by(id=1).values(n=7))
        assert probe.reloaded() == {"ours"}
        Task.objects.filter(id=2).update(n=7)
        assert probe.reloaded() == {"theirs"}
    finally:
        end()
        engine.dispose()


def test_a_commit_during_a_load_wins(cache, tracked):
    read, committed = threading.Event(), threading.Event()

    def load():
        n = Task.objects.get(id=1).n
        read.set()
        assert committed.wait(60)
        return n

    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(elsewhere, lambda: cache.sync.get_or_load("n", load, ttl=60))
        assert read.wait(60)
        change()
        committed.set()
    assert slow.result() == 0 and cache.sync.get("n") is None


def test_statements_behave_as_without_it(probe):
    with CaptureQueriesContext(connection) as queries:
        assert Task.objects.filter(id=1).update(n=7) == 1
    assert len(queries) == 1 and elsewhere(numbers(id=1)) == [(1, 7)]
    with pytest.raises(IntegrityError):  # A deferred constraint, except on MySQL.
        save(tenant_id=55)
    with pytest.raises(IntegrityError):
        save(n=None)
    save(n=8)
    assert elsewhere(numbers(tenant=1)) == [(1, 8)]
    with transaction.atomic():
        with pytest.raises(IntegrityError):
            save(n=None)
        with pytest.raises(TransactionManagementError):
            change()
    assert probe.reloaded() == ONE


def test_a_change_of_schema_and_a_new_view(cache, probe):
    sql("CREATE VIEW total AS SELECT sum(n) AS n FROM site_task")
    try:
        assert len(probe.reloaded()) == 7
        view = Probe(cache, view=lambda: int(sql("SELECT n FROM total")[0][0]))
        assert view.reloaded() and not view.reloaded()
        change()
        assert view.reloaded()
    finally:
        sql("DROP VIEW total")


def test_a_loader_that_opens_the_connection_depends_only_on_its_query(cache, tracked):
    probe = Probe(cache, one=numbers(id=1))
    assert elsewhere(probe.reloaded)
    Task.objects.filter(id=2).update(n=7)
    assert not probe.reloaded()


def test_untracked(cache, tracked):
    cache.sync.get_or_load("n", untracked()(numbers(id=1)), ttl=60)
    change()
    assert cache.sync.get("n") == [(1, 0)]


def test_a_write_succeeds_in_an_outage_and_is_delivered_later(cache, rows):
    end = track(cache)
    with sandbox(cache) as controls:
        probe = Probe(cache, one=numbers(id=1))
        probe.reloaded()
        with controls.outage():
            change()
        assert probe.reloaded() == {"one"}
    end()


def test_it_ends_and_refuses_what_is_no_cache(rows):
    cache = Cache("memory://")
    end = track(cache)
    cache.sync.get_or_load("n", numbers(id=1), ttl=60)
    end()
    change()
    assert cache.sync.get("n") == [(1, 0)]
    with pytest.raises(TypeError, match="must be a Cache"):
        track(Task)
