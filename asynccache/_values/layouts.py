"""Where the instances of a record class, or of a subclass of a standard type, keep their state.

They are rebuilt by filling those places, so no validator, `__init__` or `__setattr__` runs again.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property, partial
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any, NamedTuple

from asynccache._support.records import CACHED_HASH, field_names, is_derived
from asynccache._values.forms import library_name

_NO_HASH_BELOW = 2**40
FIELDS_SET = ("__pydantic_fields_set__", "__fields_set__")
"""The slots in which pydantic notes the fields that were given."""


class Base(NamedTuple):
    """A standard type that has subclasses. Neither function calls anything that those override."""

    kind: type
    value_of: Callable[[Any], Any]
    """An instance's value, as exactly this type."""
    make: Callable[[Any, Any], Any]
    """An instance of a subclass, from such a value."""


def _immutable(kind: Any, value_of: Callable[[Any], Any]) -> Base:
    return Base(kind, value_of, kind.__new__)


def _mutable(kind: Any, value_of: Callable[[Any], Any], fill: Callable[[Any, Any], Any]) -> Base:
    def make(subclass: Any, value: Any) -> Any:
        fill(instance := kind.__new__(subclass), value)
        return instance

    return Base(kind, value_of, make)


def _by_fields(kind: Any, *names: str) -> Base:
    fields = [getattr(kind, name) for name in names]
    fold = getattr(kind, "fold", None)

    def make(subclass: Any, value: Any) -> Any:
        options = {"fold": fold.__get__(value)} if fold else {}
        return kind.__new__(subclass, *(field.__get__(value) for field in fields), **options)

    return Base(kind, partial(make, kind), make)


def _fill_in_order(instance: Any, items: Any) -> None:
    for key, item in items.items():
        OrderedDict.__setitem__(instance, key, item)


_DAY, _TIME = ("year", "month", "day"), ("hour", "minute", "second", "microsecond", "tzinfo")
_BASES = {
    base.kind: base
    for base in (
        _immutable(str, str.__str__),
        _immutable(int, int.__int__),
        _immutable(float, float.__float__),
        _immutable(bytes, bytes.__bytes__),
        _immutable(Decimal, Decimal),
        _immutable(tuple, lambda it: tuple(tuple.__iter__(it))),
        _immutable(frozenset, frozenset),
        _by_fields(datetime, *_DAY, *_TIME),
        _by_fields(date, *_DAY),
        _by_fields(time, *_TIME),
        _by_fields(timedelta, "days", "seconds", "microseconds"),
        _mutable(list, list.copy, list.extend),
        _mutable(set, set, set.update),
        _mutable(dict, lambda it: dict(dict.items(it)), dict.update),
        _mutable(OrderedDict, lambda it: OrderedDict(OrderedDict.items(it)), _fill_in_order),
        _mutable(
            defaultdict,
            lambda it: defaultdict(it.default_factory, dict.items(it)),
            lambda it, value: defaultdict.__init__(it, value.default_factory, value),
        ),
        _mutable(
            deque,
            lambda it: deque(deque.__iter__(it), it.maxlen),
            lambda it, value: deque.__init__(it, value, value.maxlen),
        ),
    )
}
_LIKE_RECORDS = {"uuid.UUID", "bson.ObjectId", "pydantic._BaseUrl", "pydantic._BaseMultiHostUrl"}
"""Value types that are written in Python, and whose subclasses keep all in attributes."""


def base_of(kind: type) -> Base | None:
    return next((_BASES[each] for each in kind.__mro__ if each in _BASES), None)


def has_layout(kind: type) -> bool:
    """An object with a finalizer owns something, and a copy of it would run that code."""
    return not hasattr(kind, "__del__") and (
        field_names(kind) is not None
        or base_of(kind) is not None
        or not _LIKE_RECORDS.isdisjoint(map(library_name, kind.__mro__))
    )


class Layout:
    def __init__(self, kind: type) -> None:
        self.kind = kind
        self.base = base_of(kind)
        self._fields = set(field_names(kind) or ())
        own = [each for each in reversed(kind.__mro__) if each not in _BASES]
        places = [item for each in own for item in vars(each).items()]
        dicts = (vars(each).get("__dict__") for each in kind.__mro__)
        self.own_dict: Any = next((it for it in dicts if type(it) is GetSetDescriptorType), None)
        """The descriptor of an instance's `__dict__`, if it has one."""
        self.resets = [_set_cached_hash] if _caches_hash(kind) else []
        """Setters of attributes that are not stored, and must be None in a new instance."""
        # attrs has a slot for each cached property, and so only its fields count.
        attrs = "__attrs_attrs__" in dict(places)
        self.slots: dict[str, Any] = {
            name: it
            for name, it in places
            if type(it) is MemberDescriptorType
            and not name.startswith(("__weakref__", "__msgspec_"))
            and (name in self._fields or not attrs)
        }

    def keeps(self, name: str) -> bool:
        """Whether an item of an instance's `__dict__` is stored."""
        return name in self._fields or not (name == CACHED_HASH or is_derived(self.kind, name))

    def keeps_its_hash(self, instance: Any, attributes: Iterable[tuple[str, Any]]) -> bool:
        """Whether an attribute that is not a field is the instance's hash."""
        extra = (value for name, value in attributes if name not in self._fields)
        if large := [it for it in extra if type(it) is int and abs(it) > _NO_HASH_BELOW]:
            with suppress(TypeError):
                return hash(instance) in large
        return False

    @cached_property
    def make(self) -> Callable[..., Any]:
        """Gives an instance with no attributes, from its base's value if it has a base.

        It raises `TypeError` for a class that is written in C, whose state cannot be seen.
        """
        if self.base:
            return partial(self.base.make, self.kind)
        if hasattr(self.kind, "__struct_fields__"):
            return _blank_struct(self.kind).__copy__  # type: ignore[no-any-return]
        return partial(object.__new__, self.kind)


def _caches_hash(kind: type) -> bool:
    code = getattr(kind.__hash__, "__code__", None)
    return code is not None and CACHED_HASH in code.co_names


def _set_cached_hash(instance: Any, value: Any) -> None:
    object.__setattr__(instance, CACHED_HASH, value)


def _blank_struct(kind: Any) -> Any:
    """Only its constructor makes a struct. A subclass's skips `__post_init__`."""
    maker = kind
    if hasattr(kind, "__post_init__"):
        maker = type(kind)("Blank", (kind,), {"__post_init__": lambda self: None})
    # With a list in it, the garbage collector tracks the struct and its copies.
    blank = maker(**{name: [] for name in kind.__struct_fields__})
    vars(object)["__class__"].__set__(blank, kind)
    return blank
