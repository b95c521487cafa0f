"""`track`, which brings in the SQL parser only when it is called."""

from collections.abc import Callable
from functools import cache as once
from functools import wraps
from typing import TYPE_CHECKING, Any

from asynccache import Cache
from asynccache.django._link import Link

if TYPE_CHECKING:
    from asynccache._orm.tracker import Tracker

tracker: "Tracker | None" = None
"""None while nothing is tracked."""

_tracked: dict[object, Cache] = {}


def track(cache: Any) -> Callable[[], None]:
    """Make every query in a loader a dependency, and every commit invalidate what it changed.

    `cache` is a `Cache`, or one of Django's caches whose backend is `CacheBackend`. It covers every
    model and database. Returns a function that ends it.
    """
    found = cache if isinstance(cache, Cache) else getattr(cache, "cache", None)
    if not isinstance(found, Cache):
        raise TypeError(
            "cache must be a Cache, or a Django cache whose BACKEND is "
            f"asynccache.django.CacheBackend, not {type(cache).__name__}"
        )
    try:
        from asynccache._orm.tracker import Tracker
    except ModuleNotFoundError as error:
        raise ImportError("track needs sqlglot: install asynccache[django]") from error

    def update() -> None:
        global tracker
        tracker = Tracker(_tracked.values(), {}) if _tracked else None

    def end() -> None:
        _tracked.pop(end, None)
        update()

    _wrap_compilers()
    _tracked[end] = found
    update()
    return end


@once
def _wrap_compilers() -> None:
    from django.db.models.sql import compiler

    for kind in (
        compiler.SQLInsertCompiler,
        compiler.SQLUpdateCompiler,
        compiler.SQLDeleteCompiler,
    ):
        kind.execute_sql = _as_one_write(kind.execute_sql)


def _as_one_write(execute: Callable[..., Any]) -> Callable[..., Any]:
    """Only its result has an insert's new keys, and SQLite commits when that has been fetched."""

    @wraps(execute)
    def execute_sql(compiler: Any, *args: Any, **kwargs: Any) -> Any:
        if not tracker:
            return execute(compiler, *args, **kwargs)
        link = Link.of(compiler.connection)
        before, link.in_compiler, failed = link.in_compiler, True, True
        try:
            result = execute(compiler, *args, **kwargs)
            fields = getattr(compiler, "returning_fields", None)
            if fields and (unsettled := link.transaction.unsettled):
                unsettled.inserted(_generated(fields, result))
            failed = False
            return result
        finally:
            link.in_compiler = before
            if link.transaction.writing:
                link.end_statement(failed=failed)

    return execute_sql


def _generated(fields: list[Any], rows: list[Any]) -> dict[str, list[object]]:
    return {
        field.column.lower(): [row[index] for row in rows]
        for index, field in enumerate(fields)
        if not hasattr(field, "from_db_value") and all(row and row[index:] for row in rows)
    }
