"""How far the log has been invalidated, kept as an entry of the cache that it describes.

Whatever loses the entry (a restart of Redis, `clear()`, eviction) is answered as a lost position,
which is always safe. A running worker remembers its checkpoint, and puts it back.
"""

import asyncio
from dataclasses import asdict, dataclass
from datetime import timedelta

from asynccache import Cache, CacheUnavailable
from asynccache.cdc._errors import log
from asynccache.cdc._source import Position

FORMAT = 1
_KEPT = timedelta(days=30)


@dataclass(frozen=True)
class Checkpoint:
    position: Position
    shapes: dict[str, str]
    """See `Table.shape`."""
    tracked_shapes: dict[str, str]
    """Empty if the worker was of 0.1.0, which did not invalidate tracked entries."""
    complete_at: float
    """The wall-clock time before which every commit has been invalidated."""
    saved_at: float
    problems: list[str]


class Checkpoints:
    def __init__(self, cache: Cache, name: str) -> None:
        self._cache = cache
        self._key = f"asynccache.cdc:{name}"
        self._saved = True
        self._write: asyncio.Future[bool] | None = None
        self.own: Checkpoint | None = None
        """The last one that this worker saved, or tried to."""

    async def probe(self) -> None:
        """Raise unless Redis takes invalidations. In an outage a read looks like a loss."""
        if not await self._cache.invalidate(f"{self._key}:probe"):
            raise CacheUnavailable("Redis cannot be reached")

    async def stored(self) -> Checkpoint | None:
        match await self._cache.get(self._key):
            case {
                "format": int(version),
                "position": [str(name), str(offset)],
                "shapes": dict(shapes),
                "complete_at": float(complete_at),
                "saved_at": float(saved_at),
                "problems": list(problems),
                **optional,
            } if version == FORMAT and offset.isdecimal():
                position = Position(name, int(offset))
                tracked = optional.get("tracked_shapes")
                tracked = tracked if isinstance(tracked, dict) else {}
                return Checkpoint(position, shapes, tracked, complete_at, saved_at, problems)
        return None

    async def save(self, checkpoint: Checkpoint) -> None:
        """A full Redis refuses this but still deletes, so a failure does not stop the worker."""
        self.own = checkpoint
        position = [checkpoint.position.log, str(checkpoint.position.offset)]
        document = asdict(checkpoint) | {"format": FORMAT, "position": position}
        # A `set` that is cancelled becomes a delete, and the next worker would have to clear.
        if self._write and not self._write.done():
            await asyncio.wait([self._write])
        self._write = asyncio.ensure_future(self._cache.set(self._key, document, ttl=_KEPT))
        saved = await asyncio.shield(self._write)
        if self._saved and not saved:
            log.warning("Redis did not store the checkpoint; until it does, it is kept in memory")
        self._saved = saved

    async def forget(self) -> None:
        self.own = None
        if not await self._cache.invalidate(self._key):
            raise CacheUnavailable("Redis cannot be reached")
