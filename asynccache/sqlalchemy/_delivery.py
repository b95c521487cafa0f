"""Sending a commit's invalidations, without blocking the event loop where there is one."""

from sqlalchemy.util import concurrency

from asynccache import Cache
from asynccache._orm.debts import Debt, send_blocking


def send(cache: Cache, debt: Debt) -> None:
    if _can_await():
        concurrency.await_only(_invalidate(cache, debt))
    else:
        send_blocking(cache, debt)


def _can_await() -> bool:
    """True under an `AsyncSession` or `AsyncConnection`, whose caller can wait without blocking."""
    try:
        return concurrency.in_greenlet()
    except (ImportError, ValueError):  # SQLAlchemy's ways to say that greenlet is not installed.
        return False


async def _invalidate(cache: Cache, debt: Debt) -> None:
    async with cache.invalidating(*debt.keys, tags=debt.tags):
        pass  # Its exit sends keys and tags together, and survives cancellation.
