"""What `@cache.cached` returns."""

import functools
import inspect
from asyncio import get_running_loop
from collections.abc import Callable, Coroutine, Sequence
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, overload

from asynccache._api.lifetime import Lifetime
from asynccache._core.calls import Call, Policy
from asynccache._core.fetch import fetch_one, refresh
from asynccache._keys.addresses import Addresses
from asynccache._keys.binding import Arguments, Keywords
from asynccache._keys.names import entry_name
from asynccache._keys.scheme import KeyScheme
from asynccache._values.codec import ABSENT

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")
T = TypeVar("T")


class Host(Protocol):
    """The cache, whose lifetime `configure` may replace."""

    @property
    def _lifetime(self) -> Lifetime: ...


class CachedFunction(Generic[P, R]):
    """A coroutine function whose results are cached, with helpers to manage its entries.

    The helpers bind their arguments as a call does. `invalidate`, `key` and `set` may leave out
    those that are not in the key.
    """

    __name__: str
    __qualname__: str
    __wrapped__: Callable[P, Coroutine[Any, Any, R]]

    def __init__(
        self, host: Host, policy: Policy, scheme: KeyScheme, kind: type[Any] | None
    ) -> None:
        """`kind` is `classmethod` or `staticmethod` if the function was wrapped in one."""
        functools.update_wrapper(self, policy.loader)
        for attribute in ("__name__", "__qualname__"):  # A partial has neither.
            vars(self).setdefault(attribute, policy.meter.name)
        # With these, `inspect` takes it for a coroutine function, and frameworks await it.
        for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
            setattr(self, attribute, getattr(CachedFunction.__call__, attribute))
        self.__globals__ = getattr(inspect.unwrap(policy.loader), "__globals__", {})
        self._host = host
        self._policy = policy
        self._scheme = scheme
        self._addresses = Addresses(scheme)
        self._kind = kind
        self._owner: type[Any] | None = None
        self._hide_call()

    def _hide_call(self) -> None:
        """Litestar reads the annotations of `__call__` instead of ours if that is a method."""
        vars(self)["__call__"] = functools.partial(type(self).__call__, self)

    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        # Every hit pays for each call made here, so it counts a local one itself.
        addresses, policy, lifetime = self._addresses, self._policy, self._host._lifetime
        handle_of = addresses.handle_of
        handle = handle_of(*args, **kwargs) if kwargs else handle_of(*args)
        name, tags, address_of = addresses.known.get(handle) or addresses.work_out(args, kwargs)
        result: R
        if (local := lifetime.local) is not None:
            result = local.serve(name, tags, policy.serializer)
            if result is not ABSENT:
                if policy.meter.callbacks:
                    policy.meter.count("local_hit")
                else:
                    policy.meter.stats.local_hits += 1
                return result
        engine = lifetime.engines.get(get_running_loop()) or lifetime.engine()
        result = await fetch_one(engine.driver, policy, name, tags, args, kwargs, address_of)
        return result

    async def uncached(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the bare function."""
        return await self.__wrapped__(*args, **kwargs)

    async def refresh(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Load and store now, and return the result. Others read the old value meanwhile."""
        name, tags, address_of = self._addresses.work_out(args, kwargs)
        call = Call(self._policy, {name: tags}, args, kwargs, address_of)
        result: R = (await refresh(self._host._lifetime.engine().driver, call))[name]
        return result

    def key(self, /, *args: Any, **kwargs: Any) -> str:
        """The key of a call, as `Cache.get` and `Cache.invalidate` take it."""
        return self._scheme.key(self._values(args, kwargs))

    async def invalidate(self, /, *args: Any, **kwargs: Any) -> bool:
        """Remove a call's entry. True once confirmed, False if queued for retry."""
        return await self._invalidate([entry_name(self.key(*args, **kwargs))])

    async def invalidate_all(self) -> bool:
        """Remove all of this function's entries. True once confirmed, False if queued."""
        return await self._invalidate([self._scheme.tag])

    async def set(self, value: R, /, *args: Any, **kwargs: Any) -> bool:
        """Store `value` as a call's result. False if it was not stored."""
        scheme, policy = self._scheme, self._policy
        values = self._values(args, kwargs, with_tags=True)
        name, tags = entry_name(scheme.key(values)), scheme.tags(values)
        writer = self._host._lifetime.engine().writer
        return await writer.write(
            [(name, value)], tags, policy.serializer, policy.expiry, policy.meter
        )

    async def _invalidate(self, names: list[bytes]) -> bool:
        writer = self._host._lifetime.engine().writer
        self._policy.meter.record("invalidate")
        return await writer.invalidate(names)

    def _values(self, args: Arguments, kwargs: Keywords, with_tags: bool = False) -> Sequence[Any]:
        values = self._scheme.partial_values(args, kwargs, with_tags=with_tags)
        receiver = self._scheme.receiver
        if receiver and (args or receiver in kwargs):
            expected = type if receiver == "cls" else self._owner or object
            if not isinstance(values[0], expected):
                raise TypeError(
                    f"{self.__qualname__} got a {type(values[0]).__name__} as {receiver!r}. Use "
                    "the helper on an instance, or pass the arguments by name. For a class "
                    "method, put @cache.cached above @classmethod."
                )
        elif receiver and self._scheme.automatic:
            if self._owner is None:  # Another decorator hides the class, which is in the key.
                raise TypeError(
                    f"{self.__qualname__} needs its {receiver!r} as the first argument. For a "
                    "class method, put @cache.cached above @classmethod."
                )
            values[0] = self._owner
        return values

    def __set_name__(self, owner: type[Any], name: str) -> None:
        self._owner = owner

    # To a type checker: a class method, a method on an instance, and then all that is not bound.
    @overload
    def __get__(
        self: Callable[Concatenate[S, Q], Coroutine[Any, Any, T]], instance: object, owner: S, /
    ) -> "CachedFunction[Q, T]": ...

    @overload
    def __get__(self, instance: None, owner: type[Any], /) -> Self: ...

    @overload
    def __get__(
        self: Callable[Concatenate[S, Q], Coroutine[Any, Any, T]], instance: S, owner: Any = None, /
    ) -> "CachedFunction[Q, T]": ...

    @overload
    def __get__(self, instance: Any, owner: type[Any] | None = None, /) -> Self: ...

    def __get__(self, instance: Any, owner: Any = None, /) -> Any:
        if self._kind is staticmethod:
            return self
        if self._kind is classmethod:
            return _Bound(self, owner or type(instance))
        if instance is not None:
            return _Bound(self, instance)
        if owner is self._owner:
            return self
        inherited = object.__new__(type(self))  # The same function, as a subclass sees it.
        vars(inherited).update(vars(self), _owner=owner)
        inherited._hide_call()
        return inherited

    def __repr__(self) -> str:
        return f"<cached function {self._policy.meter.name}>"

    def __reduce__(self) -> str:
        return self.__qualname__  # Pickled and copied by name, as a function is.


class _Bound:
    # A cached method together with its instance or class.

    __slots__ = ("__func__", "__self__", "__weakref__")
    __doc__ = property(lambda self: self.__func__.__doc__)

    def __init__(self, function: CachedFunction[..., Any], receiver: Any) -> None:
        self.__func__ = function
        self.__self__ = receiver

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return await self.__func__(self.__self__, *args, **kwargs)

    def set(self, value: Any, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, bool]:
        return self.__func__.set(value, self.__self__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(object.__getattribute__(self, "__func__"), name)
        if name in ("uncached", "refresh", "key", "invalidate"):
            return functools.partial(attribute, self.__self__)
        return MethodType(attribute, self.__self__) if name == "__wrapped__" else attribute

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Bound)
            and self.__func__ is other.__func__
            and self.__self__ is other.__self__
        )

    def __hash__(self) -> int:
        return hash((self.__func__, id(self.__self__)))
