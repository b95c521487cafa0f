"""Cached methods, whose helpers know the instance or class that they were looked up on.

Python's bound method hands out its function's attributes as they are, so that takes a descriptor.
But decorators above `cached`, and metaclasses, must see a real function. So the descriptor is put
around whatever the class ends up with, when the class is created.
"""

import inspect
from contextlib import suppress
from operator import attrgetter
from types import FunctionType, MethodType
from typing import Any

from asynccache._api.function import HELPERS, Helpers, helpers_of
from asynccache._api.introspect import callers, innermost
from asynccache._keys.meaning import Via


def as_member(function: Any, kind: type | None) -> Any:
    """What the decorator returns. `kind` is `classmethod` or `staticmethod`, if it got one."""
    member = kind(function) if kind else function
    if kind is staticmethod:
        return member
    for frame in callers():
        is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if not is_function and "__qualname__" in frame.f_locals:  # The body of a class.
            if _INSTALLER not in (namespace := frame.f_locals):
                namespace[_INSTALLER] = _Installer()
            namespace[_INSTALLER].helpers.append(function._cached)
            return member
    # A method of a finished class, which a class decorator, say, is about to replace.
    outer = function.__qualname__.rpartition(".")[0]
    is_method = function._cached.scheme.receiver and outer and not outer.endswith("<locals>")
    return _Method(member) if kind or is_method else member


_INSTALLER = "__cached_methods__"


class _Installer:
    """Waits in a class's body, since Python calls `__set_name__` once the class exists."""

    def __init__(self) -> None:
        self.helpers: list[Helpers] = []

    def __set_name__(self, owner: type, own_name: str) -> None:
        delattr(owner, own_name)
        for helpers in self.helpers:  # Also those that a `property` or the like hides.
            if helpers.scheme.parameters.name.rpartition(".")[0] == owner.__qualname__:
                helpers.set_owner(owner)
        for name, member in list(vars(owner).items()):
            if type(member) in (FunctionType, classmethod) and helpers_of(member):
                setattr(owner, name, method := _Method(member))
                method.__set_name__(owner, name)


class _Method:
    # Stands in a class for a function or a `classmethod`, and passes for it, as `mock` needs.

    __slots__ = ("_function", "_helpers", "_member", "_of_class", "_scheme")
    __class__ = property(lambda self: type(self._member))
    __doc__ = property(lambda self: self._function.__doc__)
    __module__ = property(lambda self: self._function.__module__)

    def __init__(self, member: Any) -> None:
        self._member = member
        self._of_class = isinstance(member, classmethod)
        self._function = member.__func__ if self._of_class else member
        self._helpers = self._function._cached
        self._scheme = self._helpers.scheme

    def __set_name__(self, owner: type, name: str) -> None:
        known = self._scheme.owner
        if known is None or known.__name__ == owner.__name__:  # `slots=True` makes it anew.
            self._helpers.set_owner(owner)
            # attrs points `super()` at the new class, but does not look inside the cached function.
            for cell in getattr(innermost(self._function), "__closure__", None) or ():
                with suppress(ValueError):  # It is empty.
                    if known is not None and cell.cell_contents is known:
                        cell.cell_contents = owner

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if self._scheme.owner is None:  # It was assigned to a finished class.
            for base in (owner or type(instance)).__mro__:
                if any(member is self for member in vars(base).values()):
                    self._helpers.set_owner(base)
        if self._of_class:
            return _Bound(self._function, owner or type(instance))
        if instance is not None:
            return _Bound(self._function, instance)
        if owner is self._scheme.owner or not self._scheme.class_field:
            return self._function
        return _Inherited(self._function, owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._member(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_member"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _Method.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self._member, name, value)


class _View:
    # A cached method as one instance or class sees it. It passes for what Python would give, which
    # it keeps as its `__call__`, so that a call costs no more.

    __slots__ = ("__call__", "__weakref__")
    __call__: Any

    def __init_subclass__(cls) -> None:
        # Each class has its own of these, which would hide the function's.
        for name in ("__annotations__", "__doc__", "__module__"):
            setattr(cls, name, property(attrgetter(f"__call__.{name}")))

    def _via(self) -> Via:
        raise NotImplementedError

    def _of(self, function: Any) -> "_View":
        """Another function, as the same instance or class sees it."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        plain = object.__getattribute__(self, "__call__")
        attribute = getattr(plain, name)
        if name == "__dict__":  # For `functools.wraps`.
            members = attribute.keys() & {*HELPERS, "sync"}
            return attribute | {helper: getattr(self, helper) for helper in members}
        if name == "sync" and helpers_of(attribute):
            return self._of(attribute)
        if name in HELPERS and isinstance(helpers := getattr(attribute, "_helps", None), Helpers):
            return helpers.bound(name, self._via())  # Unless a mock has taken its place.
        return attribute

    def __dir__(self) -> list[str]:
        return dir(self.__call__)

    def __repr__(self) -> str:
        return repr(self.__call__)

    def __eq__(self, other: object) -> bool:
        return bool(self.__call__ == (other.__call__ if isinstance(other, _View) else other))

    def __hash__(self) -> int:
        return hash(self.__call__)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        via, name = self._via(), self.__call__.__name__
        seer = via.bound[0] if via.bound else via.owner
        if self.__call__.__qualname__.endswith(f"{name}.sync"):
            return getattr, (getattr(seer, name), "sync")
        return getattr, (seer, name)


class _Bound(_View):
    __slots__ = ()
    __class__ = MethodType  # type: ignore[assignment]

    def __init__(self, function: Any, receiver: Any) -> None:
        self.__call__ = MethodType(function, receiver)

    def _via(self) -> Via:
        return Via(bound=(self.__call__.__self__,))

    def _of(self, function: Any) -> _View:
        return _Bound(function, self.__call__.__self__)


class _Inherited(_View):
    __slots__ = ("_owner",)
    __class__ = FunctionType  # type: ignore[assignment]

    def __init__(self, function: Any, owner: type) -> None:
        object.__setattr__(self, "__call__", function)
        object.__setattr__(self, "_owner", owner)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Bound(self.__call__, instance)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__call__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__call__, name)

    def _via(self) -> Via:
        return Via(owner=self._owner)

    def _of(self, function: Any) -> _View:
        return _Inherited(function, self._owner)
