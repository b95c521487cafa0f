"""The user's own functions under a blocking call: plain ones run in place, others on a loop."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from inspect import isawaitable, iscoroutine
from typing import Any, TypeVar

from anyio import from_thread

from asynccache._core import context
from asynccache._core.waiters import Load
from asynccache._support.clock import monotonic
from asynccache._support.errors import CacheError
from asynccache._support.loop_thread import loaders

T = TypeVar("T")


def in_place(
    function: Callable[..., Any], settle: Callable[[Awaitable[Any]], Any] | None = None
) -> Callable[..., Coroutine[Any, Any, Any]]:
    """The function as a blocking flow can await it. `settle` deals with an awaitable result."""

    async def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return (settle or finish)(result) if isawaitable(result) else result

    return call


def any_loader(loader: Callable[..., Any]) -> Callable[..., Coroutine[Any, Any, Any]]:
    return in_place(loader, lambda loading: finish(_in_time(loading)))


def plain_loader(loader: Callable[..., Any]) -> Callable[..., Coroutine[Any, Any, Any]]:
    """For a `def`. If it gives a coroutine, its callers mean to await that, and not to block."""

    def refuse(result: Awaitable[Any]) -> None:
        if iscoroutine(result):
            result.close()
        raise TypeError(
            f"The cached function is a plain `def`, but returned a {type(result).__name__}. Make "
            "it an `async def`, or use functools.wraps in the decorator below @cache.cached."
        )

    return in_place(loader, refuse)


def finish(awaitable: Awaitable[T]) -> T:
    """Block until a coroutine of the user's has run, in a copy of the caller's context."""
    results: list[T] = []

    async def run() -> BaseException | None:
        try:
            results.append(await awaitable)
        except asyncio.CancelledError as cancelled:
            error = CacheError("The loader was cancelled, or awaited something that was")
            error.__cause__ = cancelled
            return error
        except BaseException as error:  # `SystemExit` would end the loop, which is not ours.
            return error
        return None

    if loaders.is_current:  # A coroutine has made this blocking call, and so blocks their loop.
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(copy_context().run, asyncio.run, run()).result()
    else:
        running = asyncio.run_coroutine_threadsafe(run(), _application_loop() or loaders.start())
        try:
            error = running.result()
        finally:
            running.cancel()
    if error:
        raise error
    return results[0]


def _application_loop() -> asyncio.AbstractEventLoop | None:
    """The loop that has sent this thread its work, as for a `def` endpoint. Its pools are there."""
    with suppress(RuntimeError):
        return from_thread.run_sync(asyncio.get_running_loop)
    return None


async def _in_time(loading: Awaitable[T]) -> T:
    """Unlike a plain loader, this one can be interrupted at its caller's deadline."""
    load = (level := context.current.get()) and level.permit
    if not isinstance(load, Load) or load.owner.deadline == math.inf:
        return await loading
    limit = asyncio.timeout(load.owner.deadline - monotonic())
    try:
        async with limit:
            return await loading
    finally:
        load.expired = limit.expired()
