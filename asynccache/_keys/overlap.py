"""Whether two templates can give one key."""

from collections import deque
from collections.abc import Iterator, Mapping
from datetime import date
from string import digits
from types import NoneType
from typing import NamedTuple, TypeAlias
from uuid import UUID

from asynccache._keys.declared import ANYTHING, Declared
from asynccache._keys.template import Field, Template


class _Step(NamedTuple):
    """One character out of some, or any number of them."""

    characters: str
    repeats: bool = False
    excludes: bool = False
    """The step takes every character but these."""

    def takes(self, character: str) -> bool:
        return (character in self.characters) != self.excludes


_Steps: TypeAlias = tuple[_Step, ...]
Pattern: TypeAlias = list[list[_Steps]]
"""For each literal and each field of a template, the forms that its text can have."""
_Place: TypeAlias = tuple[_Steps, int]
"""What is left of one part's form, and the index of the next part."""

_CLASSES = {"n": _Step(digits), "s": _Step(digits, True), "x": _Step(digits + "abcdef")}
_FORMS: dict[type, list[str]] = {
    int: ["ns", "-ns"],
    UUID: ["-".join("x" * length for length in (8, 4, 4, 4, 12))],
    date: ["nnnn-nn-nn"],
}


def pattern_of(template: Template, declared: Mapping[str, Declared]) -> Pattern:
    pattern = [[_literal(template.start)]]
    for field in template.fields:
        kind = ANYTHING if field.attribute else declared.get(field.root, ANYTHING)
        pattern += [_forms(template, field, kind), [_literal(field.after)]]
    return pattern


def _literal(text: str) -> _Steps:
    return tuple(map(_Step, text))


def _forms(template: Template, field: Field, declared: Declared) -> list[_Steps]:
    if declared.choices:
        return [_literal(template.text(field, choice)) for choice in declared.choices]
    if not declared.kinds or not {*_FORMS, NoneType}.issuperset(declared.kinds):
        return [(_Step(template.separators.replace("%", ""), repeats=True, excludes=True),)]
    forms = [_literal(template.text(field, None))] if NoneType in declared.kinds else []
    for kind in declared.kinds:
        for form in _FORMS.get(kind, ()):
            forms.append(tuple(_CLASSES.get(c) or _Step(c) for c in template.text(field, form)))
    return forms


def common_key(first: Pattern, second: Pattern) -> str | None:
    """A key that both can give. The search reads it in both patterns at once."""
    start: _Place = ((), 0)
    queue, seen = deque([(start, start, "")]), set()
    while queue:
        one, other, key = queue.popleft()
        ours, theirs = list(_moves(first, one)), list(_moves(second, other))
        if None in ours and None in theirs:
            return key
        for step, after in filter(None, ours):
            for their_step, their_after in filter(None, theirs):
                places = after, their_after
                if places not in seen and (character := _taken_by_both(step, their_step)):
                    seen.add(places)
                    queue.append((*places, key + character))
    return None


def _moves(pattern: Pattern, place: _Place) -> Iterator[tuple[_Step, _Place] | None]:
    """Each step that can come next, with the place after it. None is the end of the key."""
    steps, part = place
    if steps:
        yield steps[0], place if steps[0].repeats else (steps[1:], part)
        if steps[0].repeats:
            yield from _moves(pattern, (steps[1:], part))
    elif part == len(pattern):
        yield None
    else:
        for form in pattern[part]:
            yield from _moves(pattern, (form, part + 1))


def _taken_by_both(one: _Step, other: _Step) -> str | None:
    candidates = "1" + one.characters + other.characters
    return next((c for c in candidates if one.takes(c) and other.takes(c)), None)
