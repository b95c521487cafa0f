"""The types of async cached functions, for annotations, type checkers and `isinstance`."""

from collections.abc import Callable, Coroutine
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Concatenate,
    Generic,
    Never,
    ParamSpec,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    overload,
)

from asynccache._api.typed_sync import MYPY, ByHelpers, Kind, SyncCachedBatch, SyncCachedFunction

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R", covariant=True)
S = TypeVar("S")
T = TypeVar("T")

_Takes: TypeAlias = Callable[Concatenate[S, Q], Coroutine[Any, Any, T]]


class Override(Protocol[P, R]):
    """In a union with a cached method, this lets a plain one override it, and adds no attribute."""

    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    def __getattribute__(self, name: str, /) -> Never: ...


class CachedFunction(Generic[P, R], metaclass=ByHelpers):
    """An `async def` function whose results are cached, with helpers to manage its entries.

    The helpers bind their arguments as a call does. `invalidate`, `key` and `set` may leave out
    those that are not in the key.
    """

    _kind: ClassVar = Kind(is_batch=False, is_async=True)

    if TYPE_CHECKING:
        __name__: str
        __qualname__: str

        @property
        def sync(self) -> SyncCachedFunction[P, R]:
            """The same function and helpers, blocking."""
            ...

        @property
        def __wrapped__(self) -> Callable[P, Coroutine[Any, Any, R]]: ...

        async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

        async def uncached(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
            """Call the bare function."""
            ...

        async def refresh(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
            """Load and store now, and return the result. Others read the old value meanwhile."""
            ...

        def key(self, /, *args: Any, **kwargs: Any) -> str:
            """The key of a call, as `Cache.get` and `Cache.invalidate` take it."""
            ...

        async def invalidate(self, /, *args: Any, **kwargs: Any) -> bool:
            """Remove a call's entry. True once confirmed, False if queued for retry."""
            ...

        async def invalidate_all(self) -> bool:
            """Remove all of this function's entries. True once confirmed, False if queued."""
            ...

        # The result is covariant even so, since an override may narrow it.
        async def set(self, value: R, /, *args: Any, **kwargs: Any) -> bool:  # type: ignore[misc]
            """Store `value` as a call's result. False if it was not stored."""
            ...

        if MYPY:
            # A class method; one that returns `Self`, or a type with it; then a method on its
            # class, on an instance, and a static method.
            @overload
            def __get__(
                self: _Takes[S, Q, T], instance: object, owner: S, /
            ) -> "CachedFunction[Q, T] | Override[Q, T]": ...
            @overload
            def __get__(  # type: ignore[misc]
                self: _Takes[type[Never], Q, Never], instance: object, owner: type[S], /
            ) -> "CachedFunction[Q, S] | Override[Q, S]": ...
            @overload
            def __get__(  # type: ignore[misc]
                self: _Takes[type[Never], Q, Any], instance: object, owner: Any, /
            ) -> "CachedFunction[Q, Any] | Override[Q, Any]": ...
            @overload
            def __get__(self, instance: None, owner: Any, /) -> Self: ...
            @overload
            def __get__(
                self: _Takes[S, Q, T], instance: S, owner: Any = None, /
            ) -> "CachedFunction[Q, T] | Override[Q, T]": ...
            @overload
            def __get__(self, instance: Any, owner: Any = None, /) -> Self: ...
            def __get__(self, instance: Any, owner: Any = None, /) -> Any: ...

        else:
            # Only static methods, and those whose `self` is positional-only or has another name.
            @overload
            def __get__(self, instance: None, owner: Any, /) -> Self: ...
            @overload
            def __get__(
                self: "CachedFunction[Concatenate[S, Q], T]", instance: S, owner: Any = None, /
            ) -> "CachedFunction[Q, T]": ...
            @overload
            def __get__(self, instance: Any, owner: Any = None, /) -> Self: ...
            def __get__(self, instance: Any, owner: Any = None, /) -> Any: ...


class CachedBatch(CachedFunction[P, R]):
    """A function from many ids to a dict, with an entry for each id.

    `invalidate` and `refresh` take the ids as a call does. `key` and `set` are about one entry, so
    they take one id in their place.
    """

    _kind: ClassVar = Kind(is_batch=True, is_async=True)

    if TYPE_CHECKING:

        @property
        def sync(self) -> SyncCachedBatch[P, R]:
            """The same function and helpers, blocking."""
            ...

        async def set(self, value: Any, /, *args: Any, **kwargs: Any) -> bool:
            """Store `value` for one id. False if it was not stored."""
            ...

        if MYPY:

            @overload
            def __get__(
                self: _Takes[S, Q, T], instance: object, owner: S, /
            ) -> "CachedBatch[Q, T] | Override[Q, T]": ...
            @overload
            def __get__(  # type: ignore[misc]
                self: _Takes[type[Never], Q, Never], instance: object, owner: type[S], /
            ) -> "CachedBatch[Q, S] | Override[Q, S]": ...
            @overload
            def __get__(  # type: ignore[misc]
                self: _Takes[type[Never], Q, Any], instance: object, owner: Any, /
            ) -> "CachedBatch[Q, Any] | Override[Q, Any]": ...
            @overload
            def __get__(self, instance: None, owner: Any, /) -> Self: ...
            @overload
            def __get__(
                self: _Takes[S, Q, T], instance: S, owner: Any = None, /
            ) -> "CachedBatch[Q, T] | Override[Q, T]": ...
            @overload
            def __get__(self, instance: Any, owner: Any = None, /) -> Self: ...
            def __get__(self, instance: Any, owner: Any = None, /) -> Any: ...
