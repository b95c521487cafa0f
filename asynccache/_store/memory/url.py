"""What a `memory://` URL says."""

from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import parse_qsl

_SMALLEST = 4096


@dataclass(frozen=True)
class InMemory:
    max_size: int = 128 * 2**20


def parse_memory_url(url: str) -> InMemory:
    place, _, query = url.partition("://")[2].partition("?")
    options = dict(parse_qsl(query, keep_blank_values=True))
    if place.strip("/") or options.keys() - {"max_size"}:
        raise ValueError(
            "A memory:// URL has no host, and only one option, as in memory://?max_size=256MiB"
        )
    return InMemory(_bytes(options["max_size"])) if options else InMemory()


def _bytes(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter  # Only now, as it is slow to import.

    with suppress(ValueError, OverflowError):
        # pydantic ignores whatever follows a size.
        if text.replace(" ", "").replace(".", "", 1).isalnum():
            size = int(TypeAdapter(ByteSize).validate_python(text))
            if size >= _SMALLEST:
                return size
    raise ValueError(
        f"The URL's max_size must be a size of at least 4KiB, such as 256MiB or 1GB, not {text!r}"
    )
