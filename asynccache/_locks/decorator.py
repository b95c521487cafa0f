"""A lock as the decorator of a function."""

from collections.abc import Callable
from typing import Any

from asynccache._keys.binding import Parameters, signature_of
from asynccache._keys.template import Template
from asynccache._support.enclosing import BlockFor, enclosing


def locking(function: Any, template: str, lock_named: Callable[[str], Any]) -> Any:
    """The function, holding in each call the lock that the template gives for its arguments."""

    def prepare(function: Any) -> BlockFor:
        name = getattr(function, "__qualname__", type(function).__name__)
        parameters = Parameters(name, signature_of(function))
        render = Template(template, exact=False).bind(parameters.names)
        return lambda *args, **kwargs: lock_named(render(parameters.values_of(*args, **kwargs)))

    return enclosing(function, "the lock", prepare)
