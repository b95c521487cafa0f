"""Content codings. `Accept-Encoding` has many spellings, and only a few meanings."""

import re
import zlib
from functools import lru_cache

_KNOWN = (b"gzip", b"deflate", b"br", b"zstd")
"""A set of these is a number, with a bit for each."""
_SETS = range(2 ** len(_KNOWN))
_ACCEPTED = re.compile(rb"\s*([a-z]+)\s*(?:;\s*q\s*=\s*(?:1|0?\.[0-9]*[1-9])[0-9.]*\s*)?")
_LONGEST = 200
_MOST_UNPACKED = 2**23


@lru_cache(maxsize=64)
def accepted(header: bytes) -> int:
    """The set that an `Accept-Encoding` has. A client is taken to accept no coding, too."""
    if len(header) > _LONGEST:
        return 0
    found = {it[1] for member in header.lower().split(b",") if (it := _ACCEPTED.fullmatch(member))}
    return sum(1 << at for at, name in enumerate(_KNOWN) if name in found)


def spelled(codings: int) -> bytes:
    """The one `Accept-Encoding` that the application gets for a set."""
    return b", ".join(name for at, name in enumerate(_KNOWN) if codings >> at & 1) or b"identity"


def unpacked(body: bytes) -> bytes:
    """What a body in gzip or deflate holds. Any other is returned as it is."""
    try:
        return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, _MOST_UNPACKED)
    except zlib.error:
        return body


def served(content_encoding: bytes, offered: int, varies: bool) -> int:
    """The sets that a response suits, with a bit for each, if it was made for `offered`."""
    if used := accepted(content_encoding) & offered:
        return sum(1 << codings for codings in _SETS if codings & used == used)
    # The application chose none of what was offered, so it would choose none of a part.
    return sum(1 << codings for codings in _SETS if not varies or codings | offered == offered)
