"""What all loops and threads that use one cache have in common."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from asynccache._core.courier import Courier
from asynccache._core.local import Copies, LocalTier
from asynccache._core.pending import Pending
from asynccache._core.shield import Shield
from asynccache._keys.names import EVERYTHING
from asynccache._redis.breaker import Breakers, Health
from asynccache._store.protocols import Backend
from asynccache._support.errors import CacheError
from asynccache._support.events import Event, EventKind, Observers, Status, log


@dataclass(frozen=True)
class Settings:
    """A cache's options, checked."""

    namespace: str
    local: LocalTier | None
    load_lease: float
    load_timeout: float
    redis_timeout: float
    max_loads: int | None
    outage_loads: int
    max_queued_loads: int
    max_value_size: int
    trust_replicas: bool


_HEALTH_EVENTS: dict[Health, EventKind] = {
    Health.UP: "redis_up",
    Health.FULL: "redis_full",
    Health.DOWN: "redis_down",
}


class Process:
    def __init__(
        self,
        settings: Settings,
        observers: Observers,
        make_backend: Callable[[Breakers], Backend],
        clock: Callable[[], float],
    ) -> None:
        self.settings = settings
        self.observers = observers
        self.breakers = breakers = Breakers(self)
        self.backend = make_backend(breakers)
        self.copies = Copies(settings.local, clock, observers) if settings.local else None
        self.shield = Shield(
            breakers, settings.max_loads, settings.outage_loads, settings.max_queued_loads
        )
        self.pending = Pending(clock)
        self.courier = Courier(
            self.backend, breakers, self.pending, self.drop_copies, settings.redis_timeout
        )

    def drop_copies(self, names: Collection[bytes]) -> None:
        if self.copies and names:
            self.copies.drop(names)

    def status(self) -> Status:
        return Status(self.breakers.health.value, len(self.pending.debts), *self.shield.counts())

    def fits(self, payload: bytes, function: str) -> bool:
        """Whether a value is small enough to store. Reports one that is not."""
        limit = self.settings.max_value_size
        if len(payload) <= limit:
            return True
        log.warning(
            "A value of %s is not cached: it has %d bytes, and max_value_size is %d",
            *(function, len(payload), limit),
        )
        self.observers.emit(Event("too_large", function))
        return False

    def on_new_primary(self, promoted: bool) -> None:
        self.drop_copies([EVERYTHING])
        if promoted and self.settings.trust_replicas:
            return
        self.shield.warm_up()
        # Others may have moved first, and filled the new primary while we invalidated on the old.
        if promoted and (names := self.pending.recent()):
            self.courier.send(names)

    def on_health(self, health: Health, error: CacheError | None) -> None:
        self.shield.warm_up()
        if health is Health.UP:
            log.warning("Cache %r: Redis is back", self.settings.namespace)
        else:
            self.courier.wake()
            effect = "nothing new is stored" if health is Health.FULL else "doing without Redis"
            log.warning("Cache %r: %s. %s", self.settings.namespace, effect, error)
        self.observers.emit(Event(_HEALTH_EVENTS[health], error=error))
