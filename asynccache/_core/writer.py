"""Writes and invalidations. One that Redis does not confirm becomes a queued delete."""

import asyncio
import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from asynccache._core import scope
from asynccache._core.lease import tag_life
from asynccache._core.load import Loads
from asynccache._keys.names import Tags
from asynccache._store.protocols import Life
from asynccache._support.errors import CacheError, CacheUnavailable
from asynccache._support.events import Meter
from asynccache._support.tasks import in_groups
from asynccache._values.entry import Packed, pack_body


class Write(NamedTuple):
    name: bytes
    value: Packed
    life: Life | None
    """None if the value is not to be stored."""


class Writer:
    def __init__(self, loads: Loads) -> None:
        self._loads = loads
        self._process = loads.process
        self._entries = loads.store.entries

    async def invalidate(self, names: Sequence[bytes]) -> bool:
        """True once the store has confirmed. Cancelling the caller does not stop it."""
        if self._process.breakers.down:
            self._process.courier.send(names)
            return False

        # If the loop ends first, the courier takes over.
        hand_over = functools.partial(self._process.courier.send, names)
        delivery = self._loads.tasks.spawn(self._delete(names), on_cancelled=hand_over)
        self._process.drop_copies(names)
        self._loads.revoke(names)
        error = await asyncio.shield(delivery)
        if error and not isinstance(error, CacheUnavailable):
            raise error
        return error is None

    async def _delete(self, names: Sequence[bytes]) -> CacheError | None:
        if failures := await self._entries.delete(names):
            self._process.courier.send(list(failures))
        self._confirmed([name for name in names if name not in failures])
        return next(iter(failures.values()), None)

    def _confirmed(self, names: Sequence[bytes]) -> None:
        self._process.drop_copies(names)  # Again, for reads that overlapped the change.
        self._process.pending.remember(names)

    async def write(self, writes: Sequence[Write], tags: Tags, meter: Meter) -> bool:
        """True if all were stored. Where one is not, the old value goes all the same."""
        process = self._process
        within = scope.current.get()
        allowed = not (within and within.bypasses(process.observers)) and not process.breakers.down
        stored = {
            write.name: (write.value, write.life)
            for write in writes
            if allowed and write.life and process.fits(write.value.payload, meter.name)
        }
        if len(stored) == len(writes):
            return await self._put(stored, tags)
        await self.invalidate([write.name for write in writes])
        await self._put(stored, tags)
        return False

    async def _put(self, stored: dict[bytes, tuple[Packed, Life]], tags: Tags) -> bool:
        if not stored:
            return True
        process, entries, names = self._process, self._entries, list(stored)
        keep = tag_life(max(life.kept for _, life in stored.values()), process.settings.load_lease)
        unconfirmed = set(names)

        async def put(name: bytes) -> None:
            value, life = stored[name]
            with suppress(CacheUnavailable):
                tokens = await entries.stamp(name, tags, keep)
                await entries.put(name, pack_body(value, tags.label, tokens), life)
                unconfirmed.remove(name)

        process.drop_copies(names)
        try:
            await in_groups(put, names)
        finally:
            if unconfirmed:  # The write may still land, until the deadline that it carries.
                process.courier.send(list(unconfirmed), doubt=process.settings.redis_timeout)
            self._confirmed(names)
            self._loads.revoke(names)
        return not unconfirmed
