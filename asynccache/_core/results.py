"""How a run of a loader can end."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from asynccache._core.context import Reads
from asynccache._core.local import ReadVersion
from asynccache._store.protocols import Ttl
from asynccache._support.events import Unstored
from asynccache._support.exceptions import copy_error
from asynccache._values.codec import Serializer
from asynccache._values.entry import Packed


@dataclass(slots=True)
class Loaded:
    serializer: Serializer
    """The one that packed or read the values, and so knows all the classes in them."""
    values: dict[bytes, Packed]
    ttls: dict[bytes, Ttl]
    """Of the values that are to be stored."""
    degraded: Unstored | None = None
    """Why a nested call's answer keeps them from being stored."""
    version: ReadVersion | None = None
    reads: Reads | None = None


class Private(NamedTuple):
    """Values that are for the runner alone, and so need not be encoded."""

    values: dict[bytes, Any]
    reads: Reads | None = None
    degraded: Unstored | None = None


class Failed(NamedTuple):
    error: BaseException
    personal: bool = False
    """The error is about the runner, such as its deadline, so other callers must not get it."""
    handling: BaseException | None = None
    """What the runner was handling when it made its call. That is no part of the error."""
    shared: bool = False
    """Each waiter is to raise a copy of its own."""
    reads: Reads | None = None
    """A caller may catch the error, and then depends on whatever led to it."""
    degraded: Unstored | None = None
    private: bool = False
    """It is `personal` because the loader said so."""
    is_answer: bool = False
    """The origin has not failed, but said no. That ends the old value."""

    def for_others(self) -> "Failed | None":
        """The failure as it is now, before the runner adds to it. None if it cannot be shared."""
        copy = None if self.personal else copy_error(self.error, self.handling)
        return None if copy is None else self._replace(error=copy, handling=None, shared=True)

    def to_raise(self) -> BaseException:
        copy = copy_error(self.error) if self.shared else None
        return self.error if copy is None else copy


class Abandoned:
    """The runner left, or lost its permit, before there was a result."""

    reads = degraded = None


class Deferred:
    """The caller is to use its old value, since the origin is slow or is being left alone."""

    reads = degraded = None


Result: TypeAlias = Loaded | Private | Failed | Abandoned | Deferred
