"""What a task is in the middle of: a loader, or a `bypass` block."""

from collections.abc import Collection, Iterator
from contextvars import ContextVar

from asynccache._core.limiter import Permit


class LoadContext:
    """One level of nesting. Tasks inherit it, and may outlive it."""

    active = True
    degraded = False
    """A nested call answered with its `fallback`, so the result is not to be stored."""
    private = False
    """The result is for the caller whose arguments the loader ran with, and nobody else."""

    def __init__(
        self, cache: object, names: Collection[bytes] = (), permit: Permit | None = None
    ) -> None:
        """A loader's context has the `names` that it loads and its `permit`. A bypass has none."""
        self.cache = cache
        self.names = names
        self.permit = permit
        outer = current.get()
        # Finished levels are left out, or a chain of tasks would grow without end.
        self.outer: LoadContext | None = outer and next(outer.levels(), None)

    def __enter__(self) -> None:
        self._token = current.set(self)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.active, self.names, self.permit = False, (), None
        if kind is not GeneratorExit:  # The collector ends a task in some other context.
            current.reset(self._token)
        del self._token

    def levels(self) -> Iterator["LoadContext"]:
        level: LoadContext | None = self
        while level:
            if level.active:
                yield level
            level = level.outer

    def bypasses(self, cache: object, name: bytes = b"") -> bool:
        """Also true for an entry that this very task is loading, since it must not wait for it."""
        levels = (at for at in self.levels() if at.cache is cache)
        return any(not at.permit or name in at.names for at in levels)

    def in_loader(self) -> bool:
        return any(at.permit for at in self.levels())

    def permit_of(self, cache: object) -> Permit | None:
        return next((at.permit for at in self.levels() if at.cache is cache and at.permit), None)

    def batches(self) -> list[object]:
        """The functions of the enclosing loads that hold more than one entry."""
        return [at.permit.function for at in self.levels() if at.permit and len(at.names) > 1]


current: ContextVar[LoadContext | None] = ContextVar("asynccache.context", default=None)


def degrade() -> None:
    """Keep the results of the enclosing loaders from being stored."""
    for at in within.levels() if (within := current.get()) else ():
        at.degraded = True


def keep_private() -> None:
    """From inside a loader: neither store its result nor share it with other callers.

    Use it when a result turns out to belong to one caller. It also applies to the loaders of the
    cached calls that enclose this one. Outside a loader it does nothing.
    """
    for at in within.levels() if (within := current.get()) else ():
        at.private = True
