"""Whether a response may be shared, and for how long. Section numbers are those of RFC 9111."""

import re
import time
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import NamedTuple

_NOT_SHARED = frozenset({b"no-store", b"no-cache", b"private"})
_LIFETIMES = (b"s-maxage", b"max-age")
_GRACES = (b"stale-while-revalidate", b"stale-if-error")
_DIRECTIVE = re.compile(rb'([^\s,;="]+)(?:=(?:"((?:[^"\\]|\\.)*)"|([^\s,;]*)))?')
_DAY = rb"(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?"
_TIME = rb"\d\d:\d\d:\d\d"
_HTTP_DATE = re.compile(
    rb"%b(?:, \d\d(?: [a-z]{3} \d{4}|-[a-z]{3}-\d\d) %b gmt| [a-z]{3} [ \d]\d %b \d{4})"
    % (_DAY, _TIME, _TIME),
    re.IGNORECASE,
)
"""The three forms of RFC 9110, 5.6.7."""
_LONGEST = 2**31


class Terms(NamedTuple):
    """What a response's headers allow a shared cache. None is where they do not say."""

    lifetime: float | None
    """How much longer it is fresh, which may be less than nothing."""
    stale_for: int | None
    stale_if_error: int | None
    age: int
    vary: tuple[bytes, ...]


def terms_of(fields: Mapping[bytes, bytes], *, for_one_user: bool, took: float) -> Terms | None:
    """None if the response is only for the request that it answers (3, 4.1, 5.2.2)."""
    directives = directives_in(fields.get(b"cdn-cache-control", b""))
    # That header is for caches such as this one, and takes the place of the others (RFC 9213).
    if not (targeted := not directives.keys().isdisjoint([*_NOT_SHARED, *_LIFETIMES])):
        directives = directives_in(fields.get(b"cache-control", b"")) | directives
    if for_one_user:
        directives.pop(b"private", None)
    vary = members(fields.get(b"vary", b""))
    if b"set-cookie" in fields or b"*" in vary or not _NOT_SHARED.isdisjoint(directives):
        return None

    now = int(time.time())  # As exact as a date is.
    sent = date(fields.get(b"date", b""))
    sent = now if sent is None else sent
    upstream = number(fields.get(b"age", b"").partition(b",")[0])
    age = int(max(0, now - sent, 0 if upstream is None else upstream + took))  # 4.2.3

    lifetime: float | None = None  # By 4.2.1, under which a value that cannot be read means stale.
    if given := [directives[name] for name in _LIFETIMES if name in directives]:
        lifetime = (number(given[0]) or 0) - age
    elif b"expires" in fields and not targeted:
        lifetime = (date(fields[b"expires"]) or 0) - sent - age

    never = b"must-revalidate" in directives or b"proxy-revalidate" in directives
    unsaid = 0 if never or b"s-maxage" in directives else None
    stale_for, stale_if_error = (
        number(directives[name]) or 0 if name in directives and not never else unsaid
        for name in _GRACES
    )
    return Terms(lifetime, stale_for, stale_if_error, age, tuple(sorted(vary)))


def directives_in(value: bytes) -> dict[bytes, bytes]:
    directives: dict[bytes, bytes] = {}
    for name, quoted, token in _DIRECTIVE.findall(value.lower()):
        directives.setdefault(name, quoted or token)
    return directives


def made_private(cache_control: bytes) -> bytes:
    """The same directives for a browser, and none that let another shared cache store."""
    shared = (b"private", b"public", b"s-maxage")
    others = [it[0] for it in _DIRECTIVE.finditer(cache_control) if it[1].lower() not in shared]
    return b", ".join([b"private", *others])


def members(value: bytes) -> set[bytes]:
    """The names that a header such as `Vary` lists."""
    return set(value.lower().replace(b",", b" ").split())


def number(value: bytes) -> int | None:
    """A whole number. One that is too large to matter is cut down (1.2.2)."""
    if not (value := value.strip()).isdigit():
        return None
    return min(int(value.lstrip(b"0")[:11] or b"0"), _LONGEST)


def date(value: bytes) -> float | None:
    if not _HTTP_DATE.fullmatch(value := value.strip()):
        return None
    try:
        moment = parsedate_to_datetime(value.decode())
    except ValueError:
        return None
    return moment.replace(tzinfo=UTC).timestamp()
