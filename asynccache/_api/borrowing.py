"""How a loop that may not last uses the connections of the cache's own loop.

Its loads and waiters stay its own. Only the parts of its engine that talk to Redis are replaced.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from operator import attrgetter
from typing import Any, get_origin

from asynccache._api.engine import Engine
from asynccache._core.blocking_driver import own_copies, own_copy
from asynccache._redis.batch import Reply
from asynccache._support.loop_thread import own

_OPERATIONS = 200
"""A loop that has made this many is worth a connection, which is faster than a hand-over."""
_READS = ("read", "read_many")


class Loan:
    """One loop's use of those connections, until it turns out to be a lasting one."""

    def __init__(
        self, lender: Callable[[], Engine], is_retired: Callable[[], bool], timeout: float
    ) -> None:
        """`lender` is called on the cache's own loop."""
        self._lender = lender
        self._is_retired = is_retired
        self._timeout = timeout
        self._left = _OPERATIONS
        self._unsettled = 0
        """Operations that a later one, on another connection, might overtake."""

    def replace(self, holder: object, *names: str, within: str = "") -> None:
        """Put borrowed parts in place of the holder's. It lies at `within` in an engine."""
        for name in names:
            setattr(holder, name, _Part(self, within + name, getattr(holder, name)))

    def method(self, path: str, name: str, here: Callable[..., Any]) -> Callable[..., Any]:
        find = attrgetter(f"{path}.{name}")

        def there(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return find(self._lender())(*args, **kwargs)

        def read(*args: Any) -> Any:
            return self._read(there, args) if self._left > 0 and self._lasts else here(*args)

        def change(*args: Any, **kwargs: Any) -> Any:
            return self._in_order(there, args, kwargs) if self._lasts else here(*args, **kwargs)

        def look(*args: Any) -> Any:
            return own.call(there, args, {}) if self._lasts else here(*args)

        if name in _READS:
            return read
        return change if _is_awaited(here) else look

    @property
    def _lasts(self) -> bool:
        return (self._left > 0 or self._unsettled > 0) and not self._is_retired()

    async def _read(self, work: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        self._left -= 1
        found = await own.visit(work, args, {})
        return own_copy(found) if type(found) is Reply else own_copies(found)

    async def _in_order(self, work: Callable[..., Any], *args: Any) -> Any:
        self._left -= 1
        self._unsettled += 1
        try:
            return await own.visit(work, *args)
        except asyncio.CancelledError:  # It may still be on its way, and its undoing must follow.
            self._unsettled += 1
            asyncio.get_running_loop().call_later(self._timeout, self._settled)
            raise
        finally:
            self._settled()

    def _settled(self) -> None:
        self._unsettled -= 1


def _is_awaited(method: Callable[..., Any]) -> bool:
    """Also a plain method that hands on another's awaitable."""
    returns = getattr(method, "__annotations__", {}).get("return")
    return inspect.iscoroutinefunction(method) or get_origin(returns) is Awaitable


class _Part:
    def __init__(self, loan: Loan, path: str, here: object) -> None:
        self._loan = loan
        self._path = path
        self._here = here

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._here, name)
        if callable(found) and name != "wide_tag":  # That one only computes, and is used often.
            found = self._loan.method(self._path, name, found)
            setattr(self, name, found)
        return found
