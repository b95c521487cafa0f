"""What the decorators make of functions and methods, as type checkers see it.

To mypy a method becomes a `CachedFunction`, which binds. To pyright it stays the function that it
was, since pyright lets nothing else override a method. It is known by its first parameter's name.
"""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from asynccache._api.typed import CachedBatch, CachedFunction
from asynccache._api.typed_sync import MYPY, SyncCachedBatch, SyncCachedFunction

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")

Shares: TypeAlias = Callable[..., Any] | Sequence[Callable[..., Any]] | None
_Async: TypeAlias = Callable[P, Coroutine[Any, Any, T]]


class _TakesAnyName(Protocol[R]):
    """A function of `*args` and `**kwargs`, which would otherwise pass for a method."""

    def __call__(self, any_name: Any, *args: Any, **kwargs: Any) -> R: ...


class _TakesSelf(Protocol):
    def __call__(_, self: Any, *args: Any, **kwargs: Any) -> Any: ...


class _TakesCls(Protocol):
    def __call__(_, cls: Any, *args: Any, **kwargs: Any) -> Any: ...


class _Unknown:
    """Only a result of `Any` matches this. That function is plain, but would pass for async."""


_OfInstance = TypeVar("_OfInstance", bound=_TakesSelf)
_OfClass = TypeVar("_OfClass", bound=_TakesCls)


if MYPY:

    class Decorator(Protocol):
        @overload
        def __call__(self, function: _Async[P, T], /) -> CachedFunction[P, T]: ...  # type: ignore[overload-overlap]
        @overload
        def __call__(self, function: Callable[P, T], /) -> SyncCachedFunction[P, T]: ...

    class BatchDecorator(Protocol):
        @overload
        def __call__(self, function: _Async[P, T], /) -> CachedBatch[P, T]: ...  # type: ignore[overload-overlap]
        @overload
        def __call__(self, function: Callable[P, T], /) -> SyncCachedBatch[P, T]: ...

else:

    class Decorator(Protocol):
        @overload
        def __call__(
            self, function: _TakesAnyName[Coroutine[Any, Any, T]], /
        ) -> CachedFunction[..., T]: ...
        @overload
        def __call__(self, function: _TakesAnyName[T], /) -> SyncCachedFunction[..., T]: ...
        @overload
        def __call__(self, method: _OfInstance, /) -> _OfInstance: ...
        @overload
        def __call__(self, method: _OfClass, /) -> _OfClass: ...
        @overload
        def __call__(self, function: Callable[P, _Unknown], /) -> SyncCachedFunction[P, Any]: ...
        @overload
        def __call__(self, function: _Async[P, T], /) -> CachedFunction[P, T]: ...
        @overload
        def __call__(self, function: Callable[P, T], /) -> SyncCachedFunction[P, T]: ...

    class BatchDecorator(Protocol):
        @overload
        def __call__(
            self, function: _TakesAnyName[Coroutine[Any, Any, T]], /
        ) -> CachedBatch[..., T]: ...
        @overload
        def __call__(self, function: _TakesAnyName[T], /) -> SyncCachedBatch[..., T]: ...
        @overload
        def __call__(self, method: _OfInstance, /) -> _OfInstance: ...
        @overload
        def __call__(self, method: _OfClass, /) -> _OfClass: ...
        @overload
        def __call__(self, function: Callable[P, _Unknown], /) -> SyncCachedBatch[P, Any]: ...
        @overload
        def __call__(self, function: _Async[P, T], /) -> CachedBatch[P, T]: ...
        @overload
        def __call__(self, function: Callable[P, T], /) -> SyncCachedBatch[P, T]: ...
