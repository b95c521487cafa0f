"""The types of blocking cached functions, for annotations, type checkers and `isinstance`."""

import inspect
from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Concatenate,
    Generic,
    NamedTuple,
    Never,
    ParamSpec,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    overload,
)

from asynccache._api.batch import BatchHelpers
from asynccache._api.function import Helpers, helpers_of

MYPY = False
"""True to mypy alone."""

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R", covariant=True)
S = TypeVar("S")
T = TypeVar("T")

_Takes: TypeAlias = Callable[Concatenate[S, Q], T]


class Kind(NamedTuple):
    is_batch: bool
    is_async: bool


class ByHelpers(type):
    _kind: Kind

    def __instancecheck__(cls, instance: Any) -> bool:
        helpers = helpers_of(instance)
        if not isinstance(helpers, BatchHelpers if cls._kind.is_batch else Helpers):
            return False
        refresh = getattr(instance, "__func__", instance).refresh
        return inspect.iscoroutinefunction(refresh) == cls._kind.is_async


class SyncOverride(Protocol[P, R]):
    """In a union with a cached method, this lets a plain one override it, and adds no attribute."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    def __getattribute__(self, name: str, /) -> Never: ...


class SyncCachedFunction(Generic[P, R], metaclass=ByHelpers):
    """A plain function whose results are cached, with helpers to manage its entries.

    The helpers bind their arguments as a call does. `invalidate`, `key` and `set` may leave out
    those that are not in the key.
    """

    _kind: ClassVar = Kind(is_batch=False, is_async=False)

    if TYPE_CHECKING:
        __name__: str
        __qualname__: str

        @property
        def __wrapped__(self) -> Callable[P, R]: ...

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

        def uncached(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
            """Call the bare function."""
            ...

        def refresh(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
            """Load and store now, and return the result. Others read the old value meanwhile."""
            ...

        def key(self, /, *args: Any, **kwargs: Any) -> str:
            """The key of a call, as `Cache.get` and `Cache.invalidate` take it."""
            ...

        def invalidate(self, /, *args: Any, **kwargs: Any) -> bool:
            """Remove a call's entry. True once confirmed, False if queued for retry."""
            ...

        def invalidate_all(self) -> bool:
            """Remove all of this function's entries. True once confirmed, False if queued."""
            ...

        # The result is covariant even so, since an override may narrow it.
        def set(self, value: R, /, *args: Any, **kwargs: Any) -> bool:  # type: ignore[misc]
            """Store `value` as a call's result. False if it was not stored."""
            ...

        if MYPY:
            # A class method; one that returns `Self`, or a type with it; then a method on its
            # class, on an instance, and a static method.
            @overload
            def __get__(
                self: _Takes[S, Q, T], instance: object, owner: S, /
            ) -> "SyncCachedFunction[Q, T] | SyncOverride[Q, T]": ...
            @overload
            def __get__(  # type: ignore[misc]
                self: _Takes[type[Never], Q, Never], instance: object, owner: type[S], /
            ) -> "SyncCachedFunction[Q, S] | SyncOverride[Q, S]": ...
            @overload
            def __get__(  # type: ignore[misc]
                self: _Takes[type[Never], Q, Any], instance: object, owner: Any, /
            ) -> "SyncCachedFunction[Q, Any] | SyncOverride[Q, Any]": ...
            @overload
            def __get__(self, instance: None, owner: Any, /) -> Self: ...
            @overload
            def __get__(
                self: _Takes[S, Q, T], instance: S, owner: Any = None, /
            ) -> "SyncCachedFunction[Q, T] | SyncOverride[Q, T]": ...
            @overload
            def __get__(self, instance: Any, owner: Any = None, /) -> Self: ...
            def __get__(self, instance: Any, owner: Any = None, /) -> Any: ...

        else:
            # Only static methods, and those whose `self` is positional-only or has another name.
            @overload
            def __get__(self, instance: None, owner: Any, /) -> Self: ...
            @overload
            def __get__(
                self: "SyncCachedFunction[Concatenate[S, Q], T]", instance: S, owner: Any = None, /
            ) -> "SyncCachedFunction[Q, T]": ...
            @overload
            def __get__(self, instance: Any, owner: Any = None, /) -> Self: ...
            def __get__(self, instance: Any, owner: Any = None, /) -> Any: ...


class SyncCachedBatch(SyncCachedFunction[P, R]):
    """A function from many ids to a dict, with an entry for each id.

    `invalidate` and `refresh` take the ids as a call does. `key` and `set` are about one entry, so
    they take one id in their place.
    """

    _kind: ClassVar = Kind(is_batch=True, is_async=False)

    if TYPE_CHECKING:

        def set(self, value: Any, /, *args: Any, **kwargs: Any) -> bool:
            """Store `value` for one id. False if it was not stored."""
            ...

        if MYPY:

            @overload
            def __get__(
                self: _Takes[S, Q, T], instance: object, owner: S, /
            ) -> "SyncCachedBatch[Q, T] | SyncOverride[Q, T]": ...
            @overload
            def __get__(  # type: ignore[misc]
                self: _Takes[type[Never], Q, Never], instance: object, owner: type[S], /
            ) -> "SyncCachedBatch[Q, S] | SyncOverride[Q, S]": ...
            @overload
            def __get__(  # type: ignore[misc]
                self: _Takes[type[Never], Q, Any], instance: object, owner: Any, /
            ) -> "SyncCachedBatch[Q, Any] | SyncOverride[Q, Any]": ...
            @overload
            def __get__(self, instance: None, owner: Any, /) -> Self: ...
            @overload
            def __get__(
                self: _Takes[S, Q, T], instance: S, owner: Any = None, /
            ) -> "SyncCachedBatch[Q, T] | SyncOverride[Q, T]": ...
            @overload
            def __get__(self, instance: Any, owner: Any = None, /) -> Self: ...
            def __get__(self, instance: Any, owner: Any = None, /) -> Any: ...
