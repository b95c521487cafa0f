"""For an integration that sees what a loader reads, as `asynccache.sqlalchemy` does."""

from collections.abc import Awaitable, Callable, Iterable

from asynccache._core import context
from asynccache._core.waiters import Load
from asynccache._keys.names import tag_name
from asynccache._support.clock import monotonic

__all__ = ["RunningLoad", "current_load", "now"]

now = monotonic
"""The clock that moments are taken on. Test tools that freeze time leave it alone."""


class RunningLoad:
    """The innermost loader that the current task or thread runs in."""

    def __init__(self, level: context.LoadContext, load: Load) -> None:
        self._level = level
        self._load = load

    @property
    def began(self) -> float:
        return self._load.since

    @property
    def detached(self) -> bool:
        """It runs in a task of its own, which the caller's clean-up does not know of."""
        return self._load.owner.context is not None

    @property
    def has_caller(self) -> bool:
        """The call that started it still waits for it. A background refresh has none."""
        owner = self._load.owner
        return owner in self._load.waiters and not (self.detached and owner.stale)

    def depends_on(self, tags: Iterable[str]) -> None:
        """As `asynccache.depends_on`, for what is about to be read, or was read since `began`."""
        if loader := context.tracked():
            loader.reads.add(map(tag_name, tags), self.began)

    def data_from(self, moment: float) -> None:
        """Part of the result shows the database as it was at this earlier moment.

        It is then stored only if none of its keys, tags and dependencies was invalidated since.
        """
        self._level.reads.data_from = min(self._level.reads.data_from, moment)

    def borrows(self) -> None:
        """It uses something of its caller's, so the function's later loads are not detached."""
        self._load.policy.detach = False

    def at_end(self, clean_up: Callable[[], Awaitable[object]]) -> None:
        """Await this in the loader's task, however the loader ends."""
        self._level.clean_ups = (*self._level.clean_ups, clean_up)


def current_load() -> RunningLoad | None:
    """None outside a loader. That case costs one read of a context variable."""
    for level in within.levels() if (within := context.current.get()) else ():
        if isinstance(level.permit, Load):
            return RunningLoad(level, level.permit)
    return None
