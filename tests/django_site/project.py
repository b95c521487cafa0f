"""Importing this sets Django up, on SQLite or on the database in `ASYNCCACHE_TEST_DATABASE`."""

import atexit
import functools
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import django
import pymysql
import pytest
from django.conf import settings
from django.db import connection, connections

from asynccache import Cache

_home = tempfile.TemporaryDirectory()
_SQLITE = {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{_home.name}/db"}
DATABASE = json.loads(os.environ.get("ASYNCCACHE_TEST_DATABASE", "null")) or _SQLITE

pymysql.install_as_MySQLdb()
if os.environ.get("ASYNCCACHE_TEST_DRIVER") == "psycopg2":
    sys.modules["psycopg"] = None

settings.configure(
    ALLOWED_HOSTS=["testserver"],
    DATABASES={"default": DATABASE, "second": _SQLITE | {"NAME": ":memory:"}},
    DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
    INSTALLED_APPS=["django.contrib.sessions", "tests.django_site"],
    LOGGING_CONFIG=None,
    SECRET_KEY="first",
    TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates"}],
)
django.setup()


from tests.django_site.models import MODELS, Label, Task, Tenant  # noqa: E402


def only_on(*vendors):
    return pytest.mark.skipif(connection.vendor not in vendors, reason=f"for {vendors}")


def sql(statement, parameters=None):
    with connection.cursor() as cursor:
        cursor.execute(statement, parameters)
        return [tuple(row) for row in cursor.fetchall()] if cursor.description else None


def elsewhere(function, *arguments):
    """Call it in another thread, and so on another connection."""

    def call():
        try:
            return function(*arguments)
        finally:
            connections.close_all()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


@functools.cache
def create_tables():
    from django.contrib.sessions.models import Session

    if connection.vendor == "sqlite":
        sql("PRAGMA journal_mode = WAL")
    with connection.schema_editor() as editor:
        for model in (*MODELS, Session):
            editor.create_model(model)
    atexit.register(_home.cleanup)
    atexit.register(connections.close_all)


@pytest.fixture
def rows():
    """Tenants 1 and 2, each with the task of its own number. New rows get ids from 100."""
    create_tables()
    if connection.vendor == "sqlite":
        sql("PRAGMA synchronous = OFF")
    Tenant.objects.all().delete()
    Label.objects.all().delete()
    for id in (1, 2):
        Task.objects.create(id=id, tenant=Tenant.objects.create(id=id))
    Label.objects.bulk_create([Label(code="red"), Label(code="blue")])
    Task.objects.create(id=99, tenant_id=1).delete()
    if connection.vendor == "postgresql":
        for table in ("site_tenant", "site_project", "site_task"):
            sql(f"SELECT setval('{table}_id_seq', 99)")
    yield
    assert not connection.in_atomic_block and connection.get_autocommit()


@pytest.fixture
def cache():
    return Cache("memory://")


class Probe:
    """Cached queries, by name."""

    def __init__(self, cache, **queries):
        self._cache, self._queries = cache, queries

    def reloaded(self):
        """Those that were not hits. Each answer is checked against the database's."""
        loaded = set()
        for name, query in self._queries.items():

            def load(name=name, query=query):
                loaded.add(name)
                return query()

            assert self._cache.sync.get_or_load(name, load, ttl=600) == query(), name
        return loaded
