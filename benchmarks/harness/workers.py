"""Worker processes that run the methods of one class in lockstep.

Instants are `time.monotonic()` values, which all processes on a machine share.
"""

import asyncio
import multiprocessing
import signal
import time
import traceback
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from benchmarks.harness.options import Options
from benchmarks.harness.site import Address

P = ParamSpec("P")
T = TypeVar("T")
W = TypeVar("W", bound="Worker")


class WorkerFailed(Exception):
    """A worker raised, died or overran its time limit."""


class Worker:
    """The state of one process. It is made, used and closed inside one event loop."""

    loop_factory = staticmethod(asyncio.new_event_loop)

    def __init__(self, index: int, address: Address, options: Options) -> None:
        self.index = index
        self.address = address
        self.options = options

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This worker's part of what all of them divide."""
        return items[self.index :: self.options.processes]

    async def aclose(self) -> None:
        """Close connections."""


class Workers(Generic[W]):
    """`options.processes` workers. No step may take longer than `limit` seconds."""

    def __init__(
        self,
        kind: type[W],
        address: Address,
        options: Options,
        *,
        limit: float = 300,
        grace: float = 10,
    ) -> None:
        """At the end, a worker that has not left after `grace` is killed."""
        self._grace = grace
        self._kind, self._address, self._options, self._limit = kind, address, options, limit
        self._pipes: list[Connection] = []
        self._processes: list[BaseProcess] = []

    def __enter__(self) -> Self:
        # Each is forked from a process that has done nothing but the slowest imports.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["asynccache", "benchmarks.harness.command"])
        for index in range(self._options.processes):
            ours, theirs = context.Pipe()
            args = (theirs, self._kind, index, self._address, self._options)
            process = context.Process(target=_main, args=args, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(0 if error_type else self._grace)
            process.kill()
            process.join()

    def kill(self) -> None:
        for process in self._processes:
            process.kill()

    def start(
        self, method: Callable[Concatenate[W, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> Callable[[], list[T]]:
        """Begin `method` in every worker. The function returned waits for their results."""
        for pipe in self._pipes:
            with suppress(ConnectionError):  # Waiting for the result reports a dead worker.
                pipe.send((method, args, kwargs))
        deadline = time.monotonic() + self._limit
        return lambda: [self._result(pipe, deadline) for pipe in self._pipes]

    def run(
        self, method: Callable[Concatenate[W, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        """Run `method` in every worker."""
        return self.start(method, *args, **kwargs)()

    def _result(self, pipe: Connection, deadline: float) -> Any:
        try:
            if not pipe.poll(max(0, deadline - time.monotonic())):
                raise WorkerFailed(f"a worker did not finish a step in {self._limit:.0f} s")
            result = pipe.recv()
        except (EOFError, ConnectionError):
            raise WorkerFailed("a worker died") from None
        if isinstance(result, WorkerFailed):
            raise result
        return result


def soon() -> float:
    """An instant that every idle worker can be told about in time."""
    return time.monotonic() + 0.1


def seconds_until(instant: float) -> float:
    return max(0, instant - time.monotonic())


def _main(pipe: Connection, kind: type[Worker], *args: Any) -> None:
    async def serve() -> None:
        async with aclosing(kind(*args)) as worker:
            with suppress(EOFError):
                while True:
                    method, positional, named = await asyncio.to_thread(pipe.recv)
                    pipe.send(await method(worker, *positional, **named))

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its workers.
    try:
        with asyncio.Runner(loop_factory=kind.loop_factory) as runner:
            runner.run(serve())
    except Exception:
        with suppress(ConnectionError):
            pipe.send(WorkerFailed(traceback.format_exc()))
