"""The forms of the standard containers. Each is made from a list or a dict."""

import builtins
import collections
import decimal
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from types import CodeType, FunctionType, MappingProxyType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

from asynccache._support.records import field_names
from asynccache._values.forms import Form, Unfit, define

_MOST_COLLISIONS = 256
_SMALL_SET = 8
_FACTORIES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(bool, int, float, str, bytes, decimal.Decimal, list, tuple, set, frozenset, deque),
        *(dict, OrderedDict, Counter, defaultdict),
    )
}


def distinct(keys: Collection[Any]) -> Collection[Any]:
    """The keys, unless their hashes collide so that a set of them would take quadratic time."""
    if len(keys) < 2 or {str}.issuperset(map(type, keys)):
        return keys
    hashes = [*map(hash, keys)]
    if len(set(hashes)) < len(hashes):
        counts = Counter(hashes)
        for key, count in zip(keys, map(counts.__getitem__, hashes), strict=True):
            if count > _MOST_COLLISIONS or (count > 1 and _holds_a_set(key, outermost=True)):
                raise Unfit(key, "Too many keys have the same hash: return a list instead")
    return keys


def _holds_a_set(key: Any, outermost: bool = False) -> bool:
    """Comparing two such keys compares their members again, and at each level that multiplies."""
    if isinstance(key, frozenset) and not (outermost and len(key) <= _SMALL_SET):
        return True
    return isinstance(key, tuple | frozenset) and any(map(_holds_a_set, key))


class RecordFactory(NamedTuple):
    """A record class as the `default_factory` of a defaultdict."""

    kind: type


@dataclass(frozen=True)
class _Copies:
    """Stands in for a `default_factory` that always gives the same value."""

    value: Any

    def __call__(self) -> Any:
        return deepcopy(self.value)


def _describe_factory(mapping: defaultdict[Any, Any]) -> Any:
    factory: Any = mapping.default_factory
    if factory is None or _is_standard(factory):
        return factory and factory.__name__
    if isinstance(factory, type) and field_names(factory) is not None:
        return RecordFactory(factory)
    if _is_constant(factory):
        return [factory()]
    raise Unfit(mapping, "Its default_factory cannot be stored: return dict(...) of it")


def _factory(described: Any) -> Callable[[], Any] | None:
    if type(described) is list:
        return _Copies(*described)
    if type(described) is RecordFactory:
        return described.kind
    return described and _FACTORIES[described]  # type: ignore[no-any-return]


def _is_standard(thing: Any) -> bool:
    return any(thing is kind for kind in _FACTORIES.values())


def _is_constant(factory: Any) -> bool:
    """Whether it makes its value of literals and standard types, as `lambda: [0, 0]` does."""
    if type(factory) is partial:
        return not factory.keywords and all(map(_is_standard, (factory.func, *factory.args)))
    if type(factory) is FunctionType and not (factory.__closure__ or factory.__defaults__):
        scope = ChainMap(factory.__globals__, vars(builtins), _FACTORIES)
        return all(
            _is_standard(used) or used is collections or used is decimal
            for used in map(scope.get, _names_in(factory.__code__))
        )
    return type(factory) is _Copies


def _names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _maps(maps: list[Any]) -> ChainMap[Any, Any]:
    return ChainMap(*maps)


_LIST, _KEYS, _DICT = (list, list), (lambda keys: list(distinct(keys)), list), (dict, dict)

CONTAINERS: dict[str, Form] = {
    "builtins.tuple": define("tuple", tuple, _LIST),
    "builtins.set": define("set", lambda keys: set(distinct(keys)), _KEYS),
    "builtins.frozenset": define("frozenset", lambda keys: frozenset(distinct(keys)), _KEYS),
    "builtins.mappingproxy": define("mappingproxy", MappingProxyType, _DICT),
    "collections.deque": define("deque", deque, _LIST, (attrgetter("maxlen"), (int, NoneType))),
    "collections.OrderedDict": define("OrderedDict", OrderedDict, _DICT),
    "collections.Counter": define("Counter", Counter, _DICT),
    "collections.ChainMap": define("ChainMap", _maps, (attrgetter("maps"), list)),
    "collections.defaultdict": define(
        "defaultdict",
        lambda described, items: defaultdict(_factory(described), items),
        (_describe_factory, (NoneType, str, list, RecordFactory)),
        _DICT,
    ),
    "types.SimpleNamespace": define(
        "SimpleNamespace", lambda names: SimpleNamespace(**names), (vars, dict)
    ),
}
"""By `library_name`."""
