"""What a task is in the middle of: a `bypass` block, or a loader."""

from collections.abc import Collection, Iterator
from contextvars import ContextVar, Token
from dataclasses import dataclass

from asynccache._core.shield import Slot


@dataclass(slots=True, eq=False)
class Scope:
    """One level of nesting. Tasks inherit it, and may outlive it."""

    cache: object
    """Tells one `Cache` from another."""
    loading: Collection[bytes] | None = None
    """The entries whose loader runs here, or None for a `bypass` block."""
    slot: Slot | None = None
    outer: "Scope | None" = None
    active: bool = True
    degraded: bool = False
    """A nested call answered with its `fallback`, so the loader's result is not to be stored."""
    private: bool = False
    """The loader's result is for the caller whose arguments it ran with, and nobody else."""
    _token: "Token[Scope | None] | None" = None

    def __enter__(self) -> None:
        outer = current.get()
        # Finished levels are left out, or a chain of refreshes would grow without end.
        self.outer = outer and next(outer.levels(), None)
        self._token = current.set(self)

    def __exit__(self, *exc_info: object) -> None:
        token, self._token, self.active = self._token, None, False
        if token:
            current.reset(token)

    def levels(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            if scope.active:
                yield scope
            scope = scope.outer

    def bypasses(self, cache: object, name: bytes = b"") -> bool:
        """Also true for a call to an entry that this very task is loading: it must not wait."""
        levels = (at for at in self.levels() if at.cache is cache)
        return any(at.loading is None or name in at.loading for at in levels)

    def in_loader(self) -> bool:
        return any(at.loading for at in self.levels())

    def in_batch(self) -> bool:
        return any(len(at.loading or ()) > 1 for at in self.levels())

    def slot_of(self, cache: object) -> Slot | None:
        return next((at.slot for at in self.levels() if at.cache is cache and at.slot), None)

    def degrade(self) -> None:
        for at in self.levels():
            at.degraded = True


current: ContextVar[Scope | None] = ContextVar("asynccache.scope", default=None)


def keep_private() -> None:
    """From inside a loader: neither store its result nor share it with other callers.

    Use it when a result turns out to belong to one caller. It also applies to the loaders of the
    cached calls that enclose this one. Outside a loader it does nothing.
    """
    if within := current.get():
        for at in within.levels():
            at.private = True
