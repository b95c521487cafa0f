"""What `cached` needs to know about the function that it decorates."""

import functools
import inspect
import operator
import typing
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from hashlib import blake2b
from types import CodeType, FunctionType, MethodType, ModuleType, UnionType
from typing import Any, NamedTuple, Self, get_args, get_origin

from asynccache._keys.identity import NoIdentity, TooLarge, identify, qualified_name
from asynccache._support.errors import UnstableKey
from asynccache._values.shape import UNRESOLVED, resolve

_REMEMBERED = 4096
"""How many functions are checked for clashes. Closures made per request must not pile up."""


def check_coroutine_function(function: Any) -> None:
    name = getattr(function, "__qualname__", type(function).__name__)
    inner = inspect.unwrap(function) if callable(function) else function
    if not isinstance(function, type) and any(
        map(inspect.iscoroutinefunction, (function, inner, type(function).__call__))
    ):
        return
    if inspect.isasyncgenfunction(inner) or inspect.isgeneratorfunction(inner):
        raise TypeError(
            f"{name} is a generator, whose items cannot be cached. "
            "Cache an `async def` function that returns them in a list."
        )
    raise TypeError(
        f"{name} is not an `async def` function. Make it one; to cache blocking code, "
        "await asyncio.to_thread(...) inside it."
    )


def innermost(function: Any) -> Any:
    """The function under any decorators and partials."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return function if hasattr(function, "__qualname__") else type(function).__call__


def return_annotation(function: Any, frame: Mapping[str, Any]) -> Callable[[], Any]:
    """Resolves now, while the `frame` around the function exists, or else at first use."""
    inner = innermost(function)
    module = getattr(inner, "__globals__", {})
    nested = "." in getattr(inner, "__qualname__", "")  # Else `frame` is not where it was written.
    # A method or attribute called `list` or `date` must not hide the type of that name.
    nearby = {name: value for name, value in frame.items() if nested and _is_type(value)}

    def written() -> Any:
        return getattr(inner, "__annotations__", {}).get("return", Any)

    with suppress(*UNRESOLVED):
        resolved = resolve(written(), module, nearby)
        return lambda: _with_owner(resolved, inner)

    def later() -> Any:
        try:
            return _with_owner(resolve(written(), module, nearby), inner)
        except UNRESOLVED as error:
            with suppress(NameError):  # From Python 3.14, reading an annotation evaluates it.
                return str(written())
            return str(error)

    return later


def _is_type(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, (type, ModuleType)) or kind.__module__.startswith(("typing", "types"))


def _with_owner(annotation: Any, method: Any) -> Any:
    """The annotation with `Self` replaced by the method's class, if its module can name that."""
    if annotation is Self:
        with suppress(KeyError, AttributeError):
            first, *rest = method.__qualname__.split(".")[:-1] or [""]
            return functools.reduce(getattr, rest, method.__globals__[first])
    before = get_args(annotation)
    after = tuple(_with_owner(argument, method) for argument in before)
    if all(map(operator.is_, before, after)):
        return annotation
    origin: Any = get_origin(annotation)
    return (typing.Union if origin is UnionType else origin)[after]


class _Claim(NamedTuple):
    code: CodeType
    spec: object
    unkeyed: list[Callable[[], Any]]
    """References to what sets the function apart, but is not in its name."""


class Identities:
    """Names functions for their automatic keys, and refuses two that would share a name.

    A name stays taken when its function is gone, since that function's entries are not.
    """

    def __init__(self) -> None:
        self._taken: dict[str, _Claim] = {}

    def claim(self, function: Any) -> str:
        *wrappers, inner = layers = list(_layers(function))
        for layer in layers:
            stateful = isinstance(layer, MethodType | functools.partial)
            if stateful or (layer is inner and not inspect.isfunction(layer)):
                raise UnstableKey(
                    f"A {type(layer).__name__} carries state that an automatic key cannot see. "
                    "Decorate the function itself, or pass key=... that tells this one from others."
                )
        # What a factory bakes into a closure is part of the function, as an argument would be.
        captured = _captured(inner, layers)
        constants = [_constant(value) for value in captured]
        identity = qualified_name(inner)
        if any(constants):  # Digested, since one may be a password.
            identity += f"[{blake2b(','.join(constants).encode(), digest_size=12).hexdigest()}]"

        unkeyed = [value for value, text in zip(captured, constants, strict=True) if not text]
        for wrapper in wrappers:
            plain = type(wrapper) is FunctionType
            unkeyed += [wrapper.__code__, *_captured(wrapper, layers)] if plain else [wrapper]
        spec = inner.__globals__.get("__spec__")
        if (other := self._taken.get(identity)) and _clashes(other, inner.__code__, spec, unkeyed):
            raise UnstableKey(
                f"Two cached functions are called {qualified_name(inner)}, and automatic keys "
                "cannot tell them apart. Rename one, pass what it takes from the enclosing "
                "function as arguments, or give each its own key=..."
            )
        self._taken[identity] = _Claim(inner.__code__, spec, list(map(_reference, unkeyed)))
        if len(self._taken) > _REMEMBERED:
            self._taken.pop(next(iter(self._taken)), None)
        return identity


def _layers(function: Any) -> Iterator[Any]:
    """The function, then each one that it wraps."""
    yield function
    while hasattr(function, "__wrapped__"):
        yield (function := function.__wrapped__)


def _clashes(other: _Claim, code: CodeType, spec: object, unkeyed: list[Any]) -> bool:
    if other.spec is not spec or other.code.co_filename != code.co_filename:
        return False  # Its module was reloaded, or its notebook cell was run again.
    if other.code is not code or len(other.unkeyed) != len(unkeyed):
        return True
    return not all(map(_is_same, other.unkeyed, unkeyed))


def _is_same(reference: Callable[[], Any], value: Any) -> bool:
    held = reference()
    if held is None and isinstance(reference, weakref.ref):
        return False
    return held is value or _constant(held) == _constant(value) != ""


def _captured(function: Any, layers: list[Any]) -> list[Any]:
    """The values in a function's closure, apart from the function itself."""
    values = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            value = cell.cell_contents
        except ValueError:  # Not assigned yet.
            if name in (function.__name__, "__class__"):
                continue
            value = object()  # It may turn out to be anything.
        if not any(value is layer for layer in layers):
            values.append(value)
    return values


def _reference(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _constant(value: Any) -> str:
    """The identity of an immutable value, or nothing."""
    try:
        identity = identify(value)
        hash(value)
    except (TypeError, NoIdentity, TooLarge):
        return ""
    return identity
