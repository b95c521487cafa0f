"""A block as the decorator of a function, plain or async."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

BlockFor: TypeAlias = Callable[..., Any]
"""From a call's arguments, what to enter by `with` or `async with`."""


def enclosing(function: Any, what: str, prepare: Callable[[Any], BlockFor]) -> Any:
    """The function with each call in a block. `prepare` gets it once it has been checked."""
    if isinstance(function, classmethod | staticmethod):
        return function.__class__(enclosing(function.__func__, what, prepare))
    if not callable(function) or isinstance(function, type):
        raise TypeError(
            f"{what.capitalize()} decorates a function, not a {type(function).__name__}"
        )
    inner = inspect.unwrap(function)
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise TypeError(
            f"{what.capitalize()} cannot decorate a generator, whose body runs after its call"
        )
    block_for = prepare(function)
    if not any(map(inspect.iscoroutinefunction, (function, inner))):
        return _blocking(function, what, block_for)

    @functools.wraps(function)
    async def enclosed(*args: Any, **kwargs: Any) -> Any:
        async with block_for(*args, **kwargs):
            return await function(*args, **kwargs)

    if sync := vars(enclosed).get("sync"):  # That of a cached function is enclosed too.
        vars(enclosed)["sync"] = _blocking(sync, what, block_for)
    return enclosed


def _blocking(function: Callable[..., Any], what: str, block_for: BlockFor) -> Callable[..., Any]:
    @functools.wraps(function)
    def enclosed(*args: Any, **kwargs: Any) -> Any:
        with block_for(*args, **kwargs):
            result = function(*args, **kwargs)
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError(
                f"A plain function returned a coroutine, which would run without {what}. "
                "Make it an `async def`."
            )
        return result

    return enclosed
