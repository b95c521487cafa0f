"""Usage: use_django.py REDIS_URL, with a Python that has the package and its django extra."""

import sys

import django
from django.conf import settings
from django.core.cache import cache
from django.db import connection

from asynccache.django import track

settings.configure(
    SECRET_KEY="for this check",
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    CACHES={"default": {"BACKEND": "asynccache.django.CacheBackend", "LOCATION": sys.argv[1]}},
)
django.setup()
track(cache)


def count() -> int:
    return connection.cursor().execute("SELECT count(*) FROM t").fetchone()[0]


connection.cursor().execute("CREATE TABLE t (n)")
assert cache.get_or_set("count", count) == cache.get("count") == 0
connection.cursor().execute("INSERT INTO t VALUES (1)")
assert cache.get_or_set("count", count) == 1
print(f"  the backend and track work on Django {django.__version__}")
