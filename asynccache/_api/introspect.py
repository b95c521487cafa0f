"""What `cached` needs to know about the function that it decorates."""

import functools
import inspect
import operator
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import FrameType, ModuleType, UnionType
from typing import Any, Self, get_args, get_origin

from asynccache._keys.binding import signature_of
from asynccache._values.shape import resolve


def is_async(function: Any) -> bool:
    """Whether a function that can be cached is async or plain. Raises for anything else."""
    name = getattr(function, "__qualname__", type(function).__name__)
    if isinstance(function, property | functools.cached_property):
        raise TypeError("A property is not a function. Put @cache.cached below it.")
    if isinstance(function, type):
        raise TypeError(f"{name} is a class. Cache a function that returns an instance of it.")
    if not callable(function):
        raise TypeError(
            f"cached decorates a function, not a {name}. Write @cache.cached(ttl=60) above one."
        )
    layers = function, inspect.unwrap(function), innermost(function), type(function).__call__
    if any(map(inspect.iscoroutinefunction, layers)):
        return True
    awaits = any(map(inspect.isasyncgenfunction, layers))
    if awaits or any(map(inspect.isgeneratorfunction, layers)):
        raise TypeError(
            f"{name} is a generator, whose items cannot be cached. "
            "Cache a function that returns them in a list, as in "
            f"return [item {'async ' * awaits}for item in {name.rpartition('.')[2]}(...)]"
        )
    return False


def innermost(function: Any) -> Any:
    """The function under any decorators and partials."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return function if hasattr(function, "__qualname__") else innermost(type(function).__call__)


def callers() -> Iterator[FrameType]:
    """The running frames from the innermost on, up to the body of a module."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "<module>":
        yield frame
        frame = frame.f_back


def enclosing_frames(function: Any) -> list[FrameType]:
    """The running functions and class bodies in which a function is written, innermost first."""
    name, module = function.__qualname__, getattr(function, "__globals__", None)
    frames: dict[str, FrameType] = {}
    for frame in callers():
        if frame.f_globals is module and name.startswith(f"{frame.f_code.co_qualname}."):
            frames.setdefault(frame.f_code.co_qualname, frame)
    return list(frames.values())


class Annotations:
    """A function's annotations, resolved when they are asked for. Nothing here raises.

    Make it while the function is being decorated, when the frames around it exist.
    """

    def __init__(self, function: Any) -> None:
        self._function = function
        self._inner = inner = innermost(function)
        self._module = getattr(inner, "__globals__", {})
        self._nearby: dict[str, Any] = {}
        for frame in reversed(enclosing_frames(inner)):
            # A method or attribute called `list` or `date` must not hide the type of that name.
            self._nearby |= {name: it for name, it in frame.f_locals.items() if _is_type(it)}
        self._nearby |= {it.__name__: it for it in getattr(inner, "__type_params__", ())}

    def of_parameter(self, name: str) -> Any:
        """The type of the parameter's value, which for `*args` is a tuple. `Any` if unknown."""
        try:
            parameter = signature_of(self._function).parameters[name]
            if parameter.annotation is parameter.empty:
                return Any
            kind = self._resolve_parts(parameter.annotation, self._nearby)
            if parameter.kind is parameter.VAR_POSITIONAL:
                return tuple[kind, ...]  # type: ignore[valid-type]
            return dict[str, kind] if parameter.kind is parameter.VAR_KEYWORD else kind  # type: ignore[valid-type]
        except Exception:
            return Any

    def of_result(self, owner: Callable[[], type | None]) -> Callable[[], Any]:
        """Gives the return annotation, with the method's class for `Self`, or else its text.

        In `list[Unknown]`, the name that is not defined becomes `Any`.
        """
        early = []
        with suppress(Exception):  # A name may mean something else by the time of the first call.
            early.append(resolve(self._written(), self._module, self._nearby))

        def annotation() -> Any:
            own = owner() or self._class_in_module()
            nearby = self._nearby | ({own.__name__: own} if own else {})
            with suppress(Exception):
                kind = early[0] if early else self._resolve_parts(self._written(), nearby)
                if early or not _is_vague(kind):
                    with suppress(Exception):
                        return _replace(kind, Self, own) if own else kind
                    return kind
            return self._text()

        return annotation

    def _written(self) -> Any:
        written = signature_of(self._inner).return_annotation
        return Any if written is inspect.Signature.empty else written

    def _text(self) -> str:
        try:
            written = self._written()
            return str(getattr(written, "__forward_arg__", written))
        except Exception as error:
            return type(error).__name__

    def _class_in_module(self) -> Any:
        with suppress(KeyError, AttributeError):
            first, *rest = self._inner.__qualname__.split(".")[:-1] or [""]
            found = functools.reduce(getattr, rest, self._module[first])
            return found if isinstance(found, type) else None

    def _resolve_parts(self, written: Any, nearby: Mapping[str, Any]) -> Any:
        try:
            return _replace(resolve(written, self._module, nearby), _Undefined, Any)
        except NameError as error:
            if not error.name or error.name in nearby:
                raise
            return self._resolve_parts(written, {**nearby, error.name: _Undefined})


class _Absorbing(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, item: Any) -> Any:
        return cls


class _Undefined(metaclass=_Absorbing):
    """Stands for a name that is not defined, and for `name.Attribute` and `name[T]`."""


def _is_type(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, (type, ModuleType)) or kind.__module__.startswith(("typing", "types"))


def _is_vague(annotation: Any) -> bool:
    union = get_origin(annotation) in (typing.Union, UnionType)
    return annotation is Any or (union and Any in get_args(annotation))


def _replace(annotation: Any, old: Any, new: Any) -> Any:
    if annotation is old:
        return new
    before = get_args(annotation)
    after = tuple(_replace(argument, old, new) for argument in before)
    if all(map(operator.is_, before, after)):
        return annotation
    origin: Any = get_origin(annotation)
    return (typing.Union if origin is UnionType else origin)[after]
