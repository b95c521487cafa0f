"""Telling whether a value or a loader has rows of the database in it."""

import io
import pickle
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

from django.utils.functional import LazyObject

_KINDS = {"django.db.models": ("Model", "QuerySet"), "django.http": ("HttpResponse",)}
_DEPTH, _WIDTH = 8, 10


def _kinds() -> tuple[type, ...]:
    """Without importing them: a program that has not, has no instances."""
    found = (getattr(sys.modules.get(at), name, None) for at in _KINDS for name in _KINDS[at])
    return tuple(filter(None, found))


class _Search(pickle.Pickler):
    found = False

    def __init__(self) -> None:
        super().__init__(io.BytesIO(), 5)
        self._kinds = _kinds()

    def reducer_override(self, part: Any) -> Any:
        if not isinstance(part, self._kinds):
            return NotImplemented
        self.found = True
        return int, ()


def holds_rows(value: object) -> bool:
    """Whether a model instance, a queryset or a page is anywhere in it."""
    search = _Search()
    with suppress(Exception):  # Another serializer may take what pickle does not.
        search.dump(value)
    return search.found


def was_handed_rows(*handed: object) -> bool:
    """Whether one is among a loader's arguments, in what it closes over, or in their attributes."""
    kinds, level = (*_kinds(), LazyObject), dict(enumerate(handed))
    for _ in range(_DEPTH):
        if any(issubclass(type(one), kinds) and _is_row(one) for one in level.values()):
            return True
        level = {id(part): part for one in level.values() for part in _parts(one)}
        level = dict(islice(level.items(), 1000))
    return False


def _is_row(one: Any) -> bool:
    """A lazy object, such as `request.user`, is not made to load."""
    inner = vars(one).get("_wrapped") if issubclass(type(one), LazyObject) else one
    return issubclass(type(inner), _kinds())


def _parts(one: Any) -> Iterable[object]:
    kind = type(one)
    if kind is MethodType:
        return one.__self__, one.__func__
    if kind is partial:
        return one.func, *one.args, *one.keywords.values()
    if kind is FunctionType:
        return *_contents(one.__closure__ or ()), *(one.__defaults__ or ())
    if kind in (list, tuple, set, frozenset, dict):
        with suppress(RuntimeError):  # Another thread is changing it.
            return list(islice(one.values() if kind is dict else one, _WIDTH))
    elif kind is not ModuleType and not str(kind.__module__).startswith("asynccache."):
        with suppress(Exception):  # A view has its `object`, and a request its `user`.
            attributes = object.__getattribute__(one, "__dict__")
            return list(attributes.values()) if type(attributes) is dict else ()
    return ()


def _contents(cells: Iterable[Any]) -> Iterable[object]:
    for cell in cells:
        with suppress(ValueError):  # It is not yet assigned.
            yield cell.cell_contents
