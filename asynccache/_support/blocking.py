"""Running the library's coroutines in a thread that has no use of a loop."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

from asynccache._support.loop_thread import own

P = ParamSpec("P")
T = TypeVar("T")


def block(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that blocks where it would wait, and suspends only to give way."""
    try:
        while coroutine.send(None) is None:
            pass
    except StopIteration as done:
        result: T = done.value
        return result
    except RuntimeError as error:
        # Python turns a loader's `StopIteration` into this on its way out of a coroutine.
        if error.args != ("coroutine raised StopIteration",) or not error.__cause__:
            raise
        original = error.__cause__
    else:
        coroutine.close()
        raise RuntimeError("A blocking call awaited something that needs an event loop")
    raise original


class Face(Generic[T]):
    """The blocking methods of an object."""

    def __init__(self, target: T) -> None:
        self._target = target

    def __repr__(self) -> str:
        return f"{self._target!r}.sync"


def stepped(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """A method of a `Face`, which runs in its caller's thread. The target hands over its I/O."""

    def blocking(face: Face[Any], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return block(method(face._target, *args, **kwargs))

    return described_as(method, blocking)


def handed_over(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """A method of a `Face` that calls none of the user's code, and so runs on the cache's loop."""

    def blocking(face: Face[Any], /, *args: P.args, **kwargs: P.kwargs) -> T:
        work = functools.partial(method, face._target, *args, **kwargs)
        return cast(T, own.call(work, context=copy_context()))

    return described_as(method, blocking)


def described_as(
    original: Callable[..., Any], function: T, signature: inspect.Signature | None = None
) -> T:
    """Give a plain function the name, text and signature of an async one.

    With `__wrapped__` left in place, frameworks that unwrap it would await its result.
    """
    functools.update_wrapper(function, original, updated=())  # type: ignore[arg-type]
    del vars(function)["__wrapped__"]
    vars(function)["__signature__"] = signature or inspect.signature(original)
    return function


class HandedOver:
    """Stands for an object of the cache's own loop. Its async methods run there, and block here."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._target, name)

        async def handed(*args: Any, **kwargs: Any) -> Any:
            return own.call(functools.partial(method, *args, **kwargs), context=copy_context())

        return handed
