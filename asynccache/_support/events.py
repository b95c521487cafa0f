"""What the cache tells observers: counters per function, and events."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Literal, TypeAlias

from asynccache._support.errors import describe

log = logging.getLogger("asynccache")

EventKind: TypeAlias = Literal[
    "hit", "local_hit", "stale_hit", "miss", "coalesced", "refused", "shed",
    "load_start", "load", "load_error", "load_cancelled", "too_large", "invalidate",
    "lock_wait", "lock_acquired", "lock_failed", "lock_lost",
    "redis_down", "redis_full", "redis_up",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class Event:
    """One thing that happened. It holds no key and no value."""

    kind: EventKind
    name: str = ""
    """The cached function, or the `Cache` method, that it happened in."""
    duration: float | None = None
    """Seconds since the `load_start` or `lock_wait` that this event ends, in the same task."""
    error: BaseException | None = None


@dataclass(slots=True)
class Stats:
    """One function's counters in this process."""

    hits: int = 0
    """Fresh values read from the store."""
    local_hits: int = 0
    """Values served by the local tier."""
    stale_hits: int = 0
    """Expired values served under `stale_for` or `stale_if_error`."""
    misses: int = 0
    """Calls that found nothing to serve."""
    coalesced: int = 0
    """Misses that joined another caller's flight."""
    refused: int = 0
    """Misses that `exists` answered."""
    shed: int = 0
    """Misses that got `fallback` or `Overloaded` because the origin was shielded."""
    loads: int = 0
    """Runs of the loader."""
    load_errors: int = 0
    """Runs of the loader that raised or timed out."""


@dataclass(frozen=True, slots=True)
class Status:
    """The state of a cache in this process."""

    redis: Literal["up", "full", "down"]
    queued_invalidations: int
    running_loads: int
    queued_loads: int


@dataclass(frozen=True, slots=True)
class Check:
    """One finding of `Cache.diagnose`."""

    subject: str
    verdict: Literal["ok", "warning", "error"]
    detail: str


_COUNTER = {
    "hit": "hits",
    "local_hit": "local_hits",
    "stale_hit": "stale_hits",
    "miss": "misses",
    "coalesced": "coalesced",
    "refused": "refused",
    "shed": "shed",
    "load_start": "loads",
    "load_error": "load_errors",
}


class Observers:
    """A cache's counters and callbacks."""

    def __init__(self) -> None:
        self.callbacks: list[Callable[[Event], object]] = []
        self._meters: dict[str, Meter] = {}

    def meter(self, name: str) -> "Meter":
        return self._meters.get(name) or self._meters.setdefault(name, Meter(name, self))

    def stats(self) -> dict[str, Stats]:
        return {
            name: Stats(*(getattr(meter.stats, field.name) for field in fields(Stats)))
            for name, meter in self._meters.copy().items()
        }

    def reset(self) -> None:
        for meter in self._meters.copy().values():
            meter.stats = Stats()

    def emit(self, event: Event) -> None:
        for callback in self.callbacks.copy():
            try:
                callback(event)
            except Exception as error:
                log.error("An on_event callback raised %s", describe(error))


class Meter:
    """Counts and reports what happens in one function."""

    __slots__ = ("_observers", "callbacks", "name", "stats")

    def __init__(self, name: str, observers: Observers) -> None:
        self.name = name
        self.stats = Stats()
        self.callbacks = observers.callbacks
        self._observers = observers

    def record(
        self, kind: EventKind, duration: float | None = None, error: BaseException | None = None
    ) -> None:
        if counter := _COUNTER.get(kind):
            setattr(self.stats, counter, getattr(self.stats, counter) + 1)
        if self.callbacks:
            self._observers.emit(Event(kind, self.name, duration, error))
