"""A lock as the decorator of a function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from asynccache._keys.binding import Parameters, signature_of
from asynccache._keys.template import Template


def locking(function: Any, template: str, lock_named: Callable[[str], Any]) -> Any:
    """The function, holding in each call the lock that the template gives for its arguments."""
    if isinstance(function, classmethod | staticmethod):
        return function.__class__(locking(function.__func__, template, lock_named))
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"A lock decorates a function, not a {type(function).__name__}")
    inner = inspect.unwrap(function)
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise TypeError("A lock cannot decorate a generator, whose body runs after its call")
    name = getattr(function, "__qualname__", type(function).__name__)
    parameters = Parameters(name, signature_of(function))
    render = Template(template, exact=False).bind(parameters.names)

    def lock_for(*args: Any, **kwargs: Any) -> Any:
        return lock_named(render(parameters.values_of(*args, **kwargs)))

    if not any(map(inspect.iscoroutinefunction, (function, inner))):
        return _blocking(function, lock_for)

    @functools.wraps(function)
    async def locked(*args: Any, **kwargs: Any) -> Any:
        async with lock_for(*args, **kwargs):
            return await function(*args, **kwargs)

    if sync := vars(locked).get("sync"):  # That of a cached function takes the lock too.
        vars(locked)["sync"] = _blocking(sync, lock_for)
    return locked


def _blocking(function: Callable[..., Any], lock_for: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def locked(*args: Any, **kwargs: Any) -> Any:
        with lock_for(*args, **kwargs):
            result = function(*args, **kwargs)
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError(
                "A plain function returned a coroutine, which would run without the lock. "
                "Make it an `async def`."
            )
        return result

    return locked
