"""Whether a decoded value is the value that was encoded, and how to mend it where JSON is lossy.

`==` is too lenient for this: it equates `1`, `1.0` and `True`, an enum member and its value, and
one instant in two time zones. It is also too strict, since NaN differs from itself.
"""

from collections import OrderedDict, defaultdict, deque
from datetime import datetime, time, timezone
from enum import Enum
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any, TypeAlias
from uuid import UUID
from zoneinfo import ZoneInfo

from asynccache._support.records import attributes, is_model, is_named_tuple, is_record

Mends: TypeAlias = dict[str, Any]
"""A tree that follows the value. A digit key leads to the child at that position; "zone" gives a
time its tzinfo back; "unset" lists the fields that a decoded model has wrong in its
`model_fields_set`; "keys" mends a dict's keys, as a list; and "each" mends all of a set's items."""

_ATOMS = frozenset({str, int, bool, bytes, NoneType})
_SEQUENCES = (list, tuple, deque)


class Differs(Exception):
    """Says where and how two values differ, by types and attribute names only."""

    def __init__(self, how: str) -> None:
        self.how = how
        self.where = ""


def compare(original: Any, copy: Any) -> Mends:
    """The mends that would make `copy` identical to `original`; raises `Differs` if none do."""
    return _compare(original, copy, {})


def _compare(original: Any, copy: Any, seen: dict[tuple[int, int], Any]) -> Mends:
    kind = type(original)
    if kind.__module__ == "asyncpg.pgproto.pgproto" and isinstance(original, UUID):
        kind = UUID  # asyncpg's stand-in for the standard class; callers always get the latter.
    if kind is not type(copy):
        raise Differs(f"a {kind.__qualname__} would come back as a {type(copy).__qualname__}")
    if original is copy:
        return {}
    if kind in _ATOMS or kind is UUID:
        return _expect(original == copy, kind)
    if kind is float:
        return _expect(repr(original) == repr(copy), kind)
    if isinstance(original, Enum | type | FunctionType | BuiltinFunctionType):
        return _expect(original == copy, kind)
    if kind in (datetime, time):
        return _compare_times(original, copy)
    if (id(original), id(copy)) in seen:
        return {}
    seen[id(original), id(copy)] = original, copy  # Held, so that their ids are not used again.

    if isinstance(original, set | frozenset):
        return _compare_sets(original, copy, seen)
    mends: Mends = {}
    if isinstance(original, dict):
        _expect(len(original) == len(copy) and all(key in copy for key in original), kind)
        _expect(not isinstance(original, OrderedDict) or list(original) == list(copy), kind)
        twins = {key: key for key in original}
        if keys := _compare([twins[key] for key in copy], list(copy), seen):
            mends["keys"] = keys
    if isinstance(original, defaultdict) and original.default_factory != copy.default_factory:
        raise Differs("a defaultdict would come back with another default_factory")
    if isinstance(original, deque) and original.maxlen != copy.maxlen:
        raise Differs("a deque would come back with another maxlen")
    ours, theirs = _children(original), _children(copy)
    if ours is None or theirs is None:
        if _compare(_reduced(original), _reduced(copy), seen):
            raise Differs(f"a {kind.__qualname__} would lose a time zone or which fields were set")
        return {}
    if lost := ours.keys() - theirs.keys():
        what = min(lost) if is_record(original) else "an item"
        raise Differs(f"a {kind.__qualname__} would come back without {what}")
    _expect(len(ours) == len(theirs), kind)
    for position, (name, child) in enumerate(theirs.items()):
        try:
            if found := _compare(ours[name], child, seen):
                mends[str(position)] = found
        except Differs as error:
            error.where = (f".{name}" if is_record(original) else "[...]") + error.where
            raise
    if is_model(original) and (unset := copy.model_fields_set ^ original.model_fields_set):
        mends["unset"] = sorted(unset)
    return mends


def mend(value: Any, mends: Mends) -> Any:
    """Apply `mends` to a freshly decoded value, in place where its parts are mutable."""
    if "zone" in mends:
        return value.replace(tzinfo=_zone(value, mends["zone"]), fold=mends["fold"])
    if "each" in mends:
        return type(value)(mend(item, mends["each"]) for item in value)
    if "keys" in mends:
        items = list(zip(mend(list(value), mends["keys"]), value.values(), strict=True))
        value.clear()
        for key, item in items:
            value[key] = item
    if "unset" in mends:
        value.model_fields_set.symmetric_difference_update(mends["unset"])
    if not (inside := [item for item in mends.items() if item[0].isdigit()]):
        return value
    children = _children(value) or {}
    names = list(children)
    for position, inner in inside:
        name = names[int(position)]
        children[name] = mended = mend(children[name], inner)
        if is_model(value):
            holders = (vars(value), value.__pydantic_extra__, value.__pydantic_private__)
            next(holder for holder in holders if name in (holder or ()))[name] = mended
        elif is_record(value):
            object.__setattr__(value, name, mended)
        elif not isinstance(value, tuple):
            value[name] = mended
    return tuple.__new__(type(value), children.values()) if isinstance(value, tuple) else value


def _compare_sets(original: Any, copy: Any, seen: dict[tuple[int, int], Any]) -> Mends:
    _expect(original == copy, type(original))
    twins = {item: item for item in copy}
    found = [_compare(item, twins[item], seen) for item in original]
    # A set's order differs between processes, so a mend cannot pick out one item.
    if any(mends != found[0] for mends in found):
        raise Differs("the items of a set differ in time zone or in which fields were set")
    return {"each": found[0]} if any(found) else {}


def _compare_times(original: datetime | time, copy: datetime | time) -> Mends:
    _expect(original.isoformat() == copy.isoformat(), type(original))
    zone = original.tzinfo
    if type(zone) is type(copy.tzinfo) and str(zone) == str(copy.tzinfo):
        return {} if original.fold == copy.fold else {"zone": None, "fold": original.fold}
    if type(zone) is ZoneInfo and zone.key:
        return {"zone": zone.key, "fold": original.fold}
    if type(zone) is timezone:
        unnamed = str(zone) == str(timezone(zone.utcoffset(None)))
        return {"zone": [] if unnamed else [str(zone)], "fold": original.fold}
    raise Differs(f"its time zone, a {type(zone).__qualname__}, would be lost; use zoneinfo")


def _zone(value: Any, zone: str | list[str] | None) -> Any:
    if zone is None:
        return value.tzinfo
    return ZoneInfo(zone) if isinstance(zone, str) else timezone(value.utcoffset(), *zone)


def _children(value: Any) -> dict[Any, Any] | None:
    """The parts of a container or record, or None for any other object."""
    if type(value) in _SEQUENCES or is_named_tuple(value):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value)
    return attributes(value) if is_record(value) else None


def _reduced(value: Any) -> list[Any]:
    """An object's state, as pickle sees it."""
    try:
        recipe = value.__reduce_ex__(4)
    except TypeError:
        raise Differs(f"a {type(value).__qualname__} cannot be compared with its copy") from None
    if isinstance(recipe, str):
        return [recipe]
    return [*recipe[1:3], *(list(items or ()) for items in recipe[3:5])]


def _expect(same: bool, kind: type) -> Mends:
    if not same:
        raise Differs(f"a {kind.__qualname__} would come back changed")
    return {}
