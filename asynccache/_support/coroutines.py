"""Running a coroutine of the user's for a caller that blocks."""

import asyncio
import threading
from collections.abc import Awaitable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from typing import TypeVar

from anyio import from_thread

from asynccache._support.errors import CacheError
from asynccache._support.loop_thread import loaders

T = TypeVar("T")

_LOOK_AT_THE_LOOP_AFTER = 0.5

_loaders_are_blocked = ContextVar("asynccache.loaders_are_blocked", default=False)
"""A coroutine on their loop has made a blocking call, of which this is a part."""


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

    if loaders.is_current or _loaders_are_blocked.get():
        prepare_for_a_thread(context := copy_context())
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(context.run, asyncio.run, run()).result()
    else:
        loop = _application_loop() or loaders.start()
        running = asyncio.run_coroutine_threadsafe(run(), loop)
        try:
            error = _result(running, loop)
        finally:
            if not loop.is_closed():
                running.cancel()
    if error:
        raise error
    return results[0]


def _result(running: Future[T], loop: asyncio.AbstractEventLoop) -> T:
    """A loop that is closed with work in hand tells nobody."""
    while not loop.is_closed() or running.done():
        with suppress(TimeoutError):
            return running.result(_LOOK_AT_THE_LOOP_AFTER)
    raise CacheError("The application's event loop was closed before the loader had finished")


def prepare_for_a_thread(context: Context) -> None:
    """The caller is about to block until another thread has run something in this context."""
    if loaders.is_current:
        context.run(_loaders_are_blocked.set, True)


def _application_loop() -> asyncio.AbstractEventLoop | None:
    """The loop that has sent this thread its work, as for a `def` endpoint. Its pools are there."""
    # A worker that forks becomes the child's main thread, and its loop does not run there.
    if threading.current_thread() is not threading.main_thread():
        with suppress(RuntimeError):
            return from_thread.run_sync(asyncio.get_running_loop)
    return None
