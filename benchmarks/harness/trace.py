"""Reads a file of keys in their order of access."""

import bz2
import gzip
import io
import lzma
import struct
import zlib
from array import array
from collections.abc import Hashable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

from benchmarks.harness.options import BadInput

LONGEST_LINE = 10_000
_OPENERS = {".xz": lzma.open, ".gz": gzip.open, ".bz2": bz2.open}
_TEXT_BYTES = bytes(range(32, 127)) + b"\t\r\n"
_BLOCK = 1 << 16


def read_trace(path: Path, most: int, form: str | None = None) -> "array[int]":
    """The first `most` accesses, with the keys numbered from 0 as they appear.

    Without a `form`, a name that ends in .trace or .bin, before any compression, means "int32".
    """
    opener = _OPENERS.get(path.suffix.lower())
    suffix = (path.with_suffix("") if opener else path).suffix.lower()
    if form is None:
        parse = partial(_numbers, guessed=True) if suffix in (".trace", ".bin") else _lines
    else:
        parse = _numbers if form == "int32" else _lines
    ids: dict[Hashable, int] = {}
    try:
        with (opener or open)(path, "rb") as file:
            trace = array("i", (ids.setdefault(k, len(ids)) for k in islice(parse(file), most)))
    except (OSError, EOFError, lzma.LZMAError, zlib.error, BadInput) as error:
        raise BadInput(f"cannot read {path}: {getattr(error, 'strerror', '') or error}") from None
    if not trace:
        raise BadInput(f"{path} has no keys")
    return trace


def _numbers(file: IO[bytes], guessed: bool = False) -> Iterator[int]:
    while block := file.read(_BLOCK):
        if guessed and b"\n" in block and not block.translate(None, _TEXT_BYTES):
            raise BadInput("it is named as 32-bit keys but looks like text; give --trace-format")
        if len(block) % 4:
            raise BadInput("it ends inside a 32-bit key; if it is text, give --trace-format text")
        guessed = False
        yield from struct.unpack(f">{len(block) // 4}i", block)


def _lines(file: IO[bytes]) -> Iterator[str]:
    # Keys are only told apart, so bytes that are not UTF-8 can stay as they are.
    with io.TextIOWrapper(file, "utf-8-sig", "surrogateescape") as text:
        for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE + 1), ""), 1):
            if "\0" in line:
                raise BadInput(
                    f"line {number:,} has a zero byte. Save text as UTF-8, end a compressed file's "
                    "name in .xz, .gz or .bz2, and give --trace-format int32 for 32-bit keys"
                )
            if len(line.rstrip("\n")) > LONGEST_LINE:
                raise BadInput(
                    f"line {number:,} has over {LONGEST_LINE:,} characters; put one key on a line"
                )
            if key := line.strip():
                yield key
