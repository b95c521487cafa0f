"""Stored values that hold others: a compressed one, and one for each shape of a type.

Their fingerprint is that of no type, so a worker that does not know them never decodes them.
"""

import struct
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

from asynccache._values.check import MAX_SIZE
from asynccache._values.entry import Packed

SEVERAL = 6
"""For each value: its encoding, its fingerprint, the size of its payload, and its payload."""
COMPRESSED = 7
"""The same head for one value, its payload as a Zstandard frame, and any padding."""

MOST_SHAPES = 4

_NO_TYPE = bytes(8)
_HEAD = struct.Struct(">B8sI")
_WORTH_COMPRESSING = 1024
_MOST_GROWTH = 100
"""A frame is padded so that it grows no more than this. So forged bytes cannot fill memory."""


def compressed(value: Packed) -> Packed:
    """The value itself, if it is small or would hardly shrink."""
    if not _WORTH_COMPRESSING <= (size := len(value.payload)) <= MAX_SIZE:
        return value
    frame = _zstd().compress(value.payload, 1).ljust(size // _MOST_GROWTH + 1, b"\0")
    return Packed(COMPRESSED, _NO_TYPE, _head(value) + frame) if len(frame) < 0.9 * size else value


def expanded(value: Packed) -> Packed:
    if value.encoding != COMPRESSED:
        return value
    encoding, fingerprint, size = _HEAD.unpack_from(value.payload)
    if size > min(len(value.payload) * _MOST_GROWTH, MAX_SIZE) or encoding in (SEVERAL, COMPRESSED):
        raise ValueError
    payload = _zstd().ZstdDecompressor().decompress(memoryview(value.payload)[_HEAD.size :], size)
    return Packed(encoding, fingerprint, payload)


def several(values: Sequence[Packed]) -> Packed:
    return Packed(SEVERAL, _NO_TYPE, b"".join(_head(value) + value.payload for value in values))


def shapes_in(value: Packed) -> Iterator[Packed]:
    """The values that it holds, or else itself."""
    if value.encoding != SEVERAL:
        yield value
        return
    at = 0
    for _ in range(MOST_SHAPES):
        if at + _HEAD.size <= len(value.payload):
            encoding, fingerprint, size = _HEAD.unpack_from(value.payload, at)
            at += _HEAD.size + size
            if encoding != SEVERAL:
                yield Packed(encoding, fingerprint, value.payload[at - size : at])


def _zstd() -> Any:
    """Imported at first use, since Python can be built without it."""
    return import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def _head(value: Packed) -> bytes:
    return _HEAD.pack(value.encoding, value.fingerprint, len(value.payload))
