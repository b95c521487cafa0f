"""The forms of dates, times and time zones."""

import re
import sys
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from operator import attrgetter, methodcaller
from time import struct_time
from types import NoneType
from typing import Any
from zoneinfo import ZoneInfo

from asynccache._values.forms import Column, Form, Unfit, define, from_library, library_name

OTHER_ZONE = 'Convert the time first, as in at.astimezone(ZoneInfo("Europe/Paris"))'

# Bound now, since a frozen test clock replaces the classes in every module.
_combine, _parse, _parse_time = datetime.combine, datetime.fromisoformat, time.fromisoformat
_text, _zone_of, _fold_of = methodcaller("isoformat"), attrgetter("tzinfo"), attrgetter("fold")
_from_calendar = date.fromisocalendar
_IN_TEXT = {id(None), id(UTC)}
_ZONE_NAME = re.compile(r"[\w+-]+(/[\w+-]+)*")


def _local_text(value: datetime) -> str:
    return _combine(value, value.time()).isoformat()


def _zoned(text: str, zone: Any, fold: int) -> datetime:
    local = _parse(text)
    value = _combine(local, local.time(), zone)  # `replace` is much slower.
    return value.replace(fold=fold) if fold else value


def _as_text(values: Column) -> Form | None:
    simple = _IN_TEXT.issuperset(map(id, map(_zone_of, values))) and not any(map(_fold_of, values))
    return _DATETIME if simple else None


def _offset(zone: Any) -> timedelta:
    offset: timedelta = zone.utcoffset(None)
    return offset


def _seconds(zone: Any) -> int:
    return int(_offset(zone).total_seconds())


def _given_name(zone: Any) -> str | None:
    return next(iter(zone.__getinitargs__()[1:]), None)


def _key(zone: Any) -> str:
    try:
        return ZoneInfo(zone.key).key
    except (TypeError, ValueError, KeyError):  # It was read from a file of the caller's.
        raise Unfit(zone, OTHER_ZONE) from None


def _pytz_zone(name: str, *transition: Any) -> Any:
    """Each of a zone's offsets is an object of its own."""
    if [*map(type, transition)] not in ([], [int, int, str]):
        raise TypeError
    return sys.modules["pytz.tzinfo"].unpickler(name, *transition)


def _dateutil_zone(name: str) -> Any:
    """`gettz` also takes any path, and gives the machine's own zone for no name."""
    zone = (not name or _ZONE_NAME.fullmatch(name)) and sys.modules["dateutil.tz"].gettz(name)
    if not zone:
        raise KeyError(name)
    return zone


def _dateutil_name(zone: Any) -> str:
    name: str = zone._filename.rpartition("zoneinfo/")[2]
    name = name if _ZONE_NAME.fullmatch(name) else ""
    found = sys.modules["dateutil.tz"].gettz(name)
    if found is not zone and (type(found) is not type(zone) or found != zone):
        raise Unfit(zone, OTHER_ZONE)
    return name


def _timestamp(moment: Any, zone: Any) -> Any:
    if library_name(type(moment)) != "numpy.datetime64" or not isinstance(zone, tzinfo | None):
        raise TypeError
    make = sys.modules["pandas"].Timestamp
    return make(moment) if zone is None else make(moment, tz=UTC).tz_convert(zone)


def _pandas_duration(length: Any) -> Any:
    if library_name(type(length)) != "numpy.timedelta64":
        raise TypeError
    return sys.modules["pandas"].Timedelta(length)


def _only(module: str, name: str) -> Form:
    """For a class that has one value, or whose values are all alike."""
    make = from_library(module, name)
    return define(f"{module}.{name}", lambda _: make(), (lambda _: 0, int))


_TEXT, _NAME = (_text, str), (_given_name, (str, NoneType))
_ZONE = (_zone_of, None), (_fold_of, int)
_IN_NUMPY = attrgetter("asm8"), None
_DATETIME = define("datetime", _parse, _TEXT)
PYTZ_ZONE = define(
    "pytz",
    lambda name, transition: _pytz_zone(name, *transition),
    (attrgetter("zone"), str),
    (lambda zone: list(zone.__reduce__()[1][1:]), list),
)

TIMES: dict[str, Form] = {
    "datetime.datetime": define(
        "zoned datetime", _zoned, (_local_text, str), *_ZONE, simpler=_as_text
    ),
    "datetime.date": define("date", date.fromisoformat, _TEXT),
    "datetime.time": define(
        "time",
        lambda text, zone, fold: _parse_time(text).replace(tzinfo=zone, fold=fold),
        (lambda value: value.replace(tzinfo=None).isoformat(), str),
        *_ZONE,
    ),
    "datetime.timedelta": define(
        "timedelta",
        timedelta,
        *((attrgetter(unit), int) for unit in ("days", "seconds", "microseconds")),
    ),
    "time.struct_time": define(
        "struct_time", struct_time, (tuple, tuple), (lambda value: value.__reduce__()[1][1], dict)
    ),
    "datetime.IsoCalendarDate": define(
        "IsoCalendarDate", lambda parts: _from_calendar(*parts).isocalendar(), (list, list)
    ),
    "pandas.Timestamp": define("pandas.Timestamp", _timestamp, _IN_NUMPY, (_zone_of, None)),
    "pandas.Timedelta": define("pandas.Timedelta", _pandas_duration, _IN_NUMPY),
    "pandas.NaTType": define("pandas.NaT", lambda _: sys.modules["pandas"].NaT, (lambda _: 0, int)),
    "datetime.timezone": define(
        "timezone",
        lambda offset, name: timezone(offset) if name is None else timezone(offset, name),
        (_offset, timedelta),
        _NAME,
    ),
    "zoneinfo.ZoneInfo": define("ZoneInfo", ZoneInfo, (_key, str)),
    "pydantic_core.TzInfo": define(
        "TzInfo", from_library("pydantic_core", "TzInfo"), (_seconds, int)
    ),
    "pytz.UTC": _only("pytz", "_UTC"),
    "pytz._FixedOffset": define(
        "pytz.FixedOffset", from_library("pytz", "FixedOffset"), (attrgetter("_minutes"), int)
    ),
    "dateutil.tzutc": _only("dateutil.tz", "tzutc"),
    "dateutil.tzlocal": _only("dateutil.tz", "tzlocal"),
    "dateutil.tzfile": define("dateutil.tzfile", _dateutil_zone, (_dateutil_name, str)),
    "dateutil.tzoffset": define(
        "dateutil.tzoffset",
        from_library("dateutil.tz", "tzoffset"),
        (methodcaller("tzname", None), (str, NoneType)),
        (_offset, timedelta),
    ),
    "pendulum.Timezone": define(
        "pendulum.Timezone", from_library("pendulum", "Timezone"), (_key, str)
    ),
    "pendulum.FixedTimezone": define(
        "pendulum.FixedTimezone",
        from_library("pendulum", "FixedTimezone"),
        (_seconds, int),
        (attrgetter("name"), str),
    ),
    "psycopg2.FixedOffsetTimezone": define(
        "psycopg2.tz",
        from_library("psycopg2.tz", "FixedOffsetTimezone"),
        (_offset, timedelta),
        _NAME,
    ),
    "bson.FixedOffset": define(
        "bson.FixedOffset", from_library("bson.tz_util", "FixedOffset"), (_offset, timedelta), _NAME
    ),
}
"""By `library_name`."""
