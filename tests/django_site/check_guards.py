"""What keeps uncommitted and old rows out of a cache, with nothing switched on."""

import asyncio
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from django.db import DatabaseError, connection, connections, transaction
from django.test import TestCase
from django.utils.functional import SimpleLazyObject

from asynccache.django import track
from asynccache.testing import sandbox
from tests.django_site.project import cache, elsewhere, only_on, rows, sql

# isort: split
from tests.django_site.models import Task

__all__ = ["cache", "rows"]
pytestmark = pytest.mark.usefixtures("rows")


@pytest.fixture
def number(cache):
    @cache.cached(ttl=600, key="number:{id}")
    def number(id: int) -> int:
        return Task.objects.get(id=id).n

    return number


def change(n=7):
    Task.objects.filter(id=1).update(n=n)


def test_an_async_loader_in_a_transaction_that_is_rolled_back(cache):
    @cache.cached(ttl=300, key="plan:{id}")
    async def number(id: int) -> int:
        return (await Task.objects.aget(id=id)).n

    with suppress(RuntimeError), transaction.atomic():
        change()
        assert async_to_sync(number)(1) == 7
        raise RuntimeError
    assert async_to_sync(number)(1) == cache.sync.get("plan:1") == 0


def test_nothing_is_stored_until_the_commit(cache, number):
    outer = cache.cached(ttl=600, key="outer")(lambda: number(1))
    with transaction.atomic():
        change()
        assert outer() == 7 and cache.sync.get_many(["outer", "number:1"]) == {}
    assert outer() == cache.sync.get("outer") == cache.sync.get("number:1") == 7


def test_a_transaction_that_has_not_written_stores(cache, number):
    with transaction.atomic():
        Task.objects.count()
        with transaction.atomic():
            assert number(1) == cache.sync.get("number:1") == 0


def test_a_loader_without_rows_stores_in_any_transaction(cache):
    with transaction.atomic():
        change()
        assert cache.sync.get_or_load("rate", lambda: 3, ttl=60) == cache.sync.get("rate")


def test_manual_transactions(cache, number):
    transaction.set_autocommit(False)
    try:
        change()
        assert number(1) == 7 and cache.sync.get("number:1") is None
        transaction.rollback()
        assert number(1) == cache.sync.get("number:1") == 0
        transaction.rollback()
    finally:
        transaction.set_autocommit(True)


def test_a_transaction_in_raw_sql(cache, number):
    sql("BEGIN")
    sql("UPDATE site_task SET n = 7")
    assert number(1) == 7 and cache.sync.get("number:1") is None
    sql("ROLLBACK")
    assert number(1) == cache.sync.get("number:1") == 0


def test_a_waiter_does_not_get_uncommitted_rows(cache):
    reading, joined = threading.Event(), threading.Event()
    cache.on_event(lambda event: event.kind == "coalesced" and joined.set())

    def load():
        reading.set()
        assert joined.wait(60)
        return Task.objects.get(id=1).n

    def other():
        assert reading.wait(60)
        return elsewhere(lambda: cache.sync.get_or_load("n", load, ttl=60))

    with ThreadPoolExecutor(1) as thread, transaction.atomic():
        change()
        waiter = thread.submit(other)
        assert cache.sync.get_or_load("n", load, ttl=60) == 7
        assert waiter.result() == cache.sync.get("n") == 0


@pytest.mark.parametrize("block", [suppress, transaction.atomic])
def test_a_loader_that_commits_its_writes_is_cached(cache, block):
    def load():
        with block():
            return Task.objects.get_or_create(id=3, tenant_id=1)[0].id

    assert cache.sync.get_or_load("made", load, ttl=60) == cache.sync.get("made") == 3


@pytest.mark.parametrize("whole", [True, False])
def test_a_loader_that_rolls_its_writes_back_is_not(cache, whole):
    def load():
        with (suppress if whole else transaction.atomic)(), transaction.atomic():
            change()
            n = Task.objects.get(id=1).n
            transaction.set_rollback(True)
        return n

    assert cache.sync.get_or_load("n", load, ttl=60) == 7 and cache.sync.get("n") is None


def test_nor_is_one_that_writes_in_its_callers_transaction(cache):
    def load():
        with transaction.atomic():
            return Task.objects.create(id=3, tenant_id=1).id

    with transaction.atomic():
        assert cache.sync.get_or_load("made", load, ttl=60) == 3
    assert cache.sync.get("made") is None


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ"])
def test_rows_of_an_old_snapshot_are_not_stored(cache, number, level):
    def commit():
        change()
        number.invalidate(1)

    if connection.vendor == "mysql":
        sql(f"SET SESSION TRANSACTION ISOLATION LEVEL {level}")
    with transaction.atomic():
        if connection.vendor == "postgresql":
            sql(f"SET TRANSACTION ISOLATION LEVEL {level}")
        Task.objects.count()
        elsewhere(commit)
        seen = number(1)
    connection.close()
    is_old = level == "REPEATABLE READ" or connection.vendor == "sqlite"
    assert (seen, cache.sync.get("number:1")) == ((0, None) if is_old else (7, 7))


@only_on("mysql")
def test_dirty_reads_are_not_stored(cache, number):
    def read():
        sql("SET SESSION TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")
        return number(1)

    with transaction.atomic():
        change()
        assert elsewhere(read) == 7 and cache.sync.get("number:1") is None


@only_on("postgresql")
def test_a_commit_that_postgres_turns_into_a_rollback(cache):
    def load():
        with transaction.atomic():
            change()
            n = Task.objects.get(id=1).n
            with suppress(DatabaseError):
                sql("SELECT 1 / 0")
        return n

    assert cache.sync.get_or_load("n", load, ttl=60) == 7 and cache.sync.get("n") is None


def test_a_connection_that_is_closed_in_a_transaction(cache, number):
    with transaction.atomic():
        change()
        connections.close_all()
    assert number(1) == cache.sync.get("number:1") == 0


def test_the_transactions_of_a_test_case_count_as_committed(cache, number):
    class Case(TestCase):
        @classmethod
        def setUpTestData(cls):
            change(5)

        def test_1(self):
            assert number(1) == cache.sync.get("number:1") == 5
            change(6)
            assert number(1) == cache.sync.get("number:1") == 6
            with transaction.atomic():
                change(7)
                assert number(2) == 0 and cache.sync.get("number:2") is None
            assert number(1) == 7
            Task.objects.get(id=1).delete()  # Its block has no savepoint.
            assert cache.sync.get("number:1") is None
            Task.objects.create(id=1, tenant_id=1, n=8)
            assert number(1) == 8

        def test_2(self):
            assert number(1) == 5
            with self.assertNumQueries(0):
                number(1)

    end, result = track(cache), unittest.TestResult()
    try:
        unittest.defaultTestLoader.loadTestsFromTestCase(Case).run(result)
        assert (result.testsRun, result.errors, result.failures) == (2, [], [])
        assert number(1) == 0
    finally:
        end()


@pytest.mark.parametrize("how", ["argument", "list", "closure", "method", "lazy"])
def test_an_instance_that_a_loader_is_handed_may_be_uncommitted(cache, how):
    task = Task.objects.get(id=1)
    lazy = SimpleLazyObject(lambda: task)
    of = cache.cached(ttl=60, key="first", ignore=["tasks"])(lambda tasks: next(iter(tasks)).n)
    one = cache.cached(ttl=60, key="n{task.id}")(lambda task: task.n)
    call, key = {
        "argument": (lambda: one(task), "n1"),
        "lazy": (lambda: one(lazy), "n1"),
        "list": (lambda: of([task]), "first"),
        "closure": (lambda: cache.sync.get_or_load("c", lambda: task.n, ttl=60), "c"),
        "method": (
            lambda: cache.sync.get_or_load("m", partial(task.serializable_value, "n"), ttl=60),
            "m",
        ),
    }[how]
    with transaction.atomic():
        task.n = 7
        task.save()
        assert call() == 7 and cache.sync.get(key) is None
    assert call() == cache.sync.get(key) == 7


def test_a_loader_in_a_thread_of_its_own_closes_its_connection(cache):
    def load():
        used.append(connections["default"])
        return Task.objects.count()

    used = []
    assert cache.sync.get_or_load("n", load, ttl=60, detach=True) == 2
    assert used[0] is not connections["default"] and used[0].connection is None


def test_a_refresh_that_outlives_its_request_closes_its_connection(cache):
    used, ended = [], asyncio.Event()

    def count():
        used.append(connections["default"])
        return Task.objects.count()

    @cache.cached(ttl=60, stale_for=600)
    async def total() -> int:
        if used:
            await ended.wait()
        return await sync_to_async(count)()

    async def serve(controls):
        for _ in range(2):
            async with ThreadSensitiveContext():  # As Django's ASGI handler does.
                await total()
                await sync_to_async(connections.close_all)()
            controls.advance(61)
        ended.set()
        await controls.settle()

    with sandbox(cache) as controls:
        asyncio.run(serve(controls))
    assert [db.connection for db in used] == [None, None]
