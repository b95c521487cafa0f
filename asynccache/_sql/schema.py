"""The application's tables, by their keys, and the values that a statement gives those keys."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import UUID

from asynccache._sql.catalog import Catalog
from asynccache._sql.placeholders import Parameters, Slot

if TYPE_CHECKING:  # The guards use this module, and do without the parser.
    from asynccache._sql.bounds import Bound, Value

_WHOLE = re.compile(r"-?[0-9]{1,18}")


class Key(NamedTuple):
    """A column of a primary or foreign key."""

    name: str
    """As a query would write it."""
    kind: type | None
    """`int`, or `str` for text, UUIDs and bytes. None if its values are not followed."""
    length: int | None = None

    def holds(self, value: object) -> bool:
        """Whether the database takes the value as it is. MySQL finds `'7 up'` equal to 7."""
        if self.kind is int:
            return isinstance(value, int) or bool(type(value) is str and _WHOLE.fullmatch(value))
        if isinstance(value, str) and self.length and len(value) > self.length:
            return False
        return self.kind is str and isinstance(value, str | UUID | bytes | memoryview)


@dataclass
class Table:
    keys: dict[str, Key] = field(default_factory=dict)
    primary: tuple[str, ...] = ()


NO_KEYS = Table()


class Schema(NamedTuple):
    """Every name in it is in lower case."""

    tables: Mapping[str, Table]
    catalog: Catalog


class Arguments(NamedTuple):
    """The parameters of one execution: one set, or several for `executemany`."""

    slots: Sequence[Slot]
    sets: Sequence[Parameters]

    def given(self, parameters: Any, placeholder: int) -> Any:
        return parameters[self.slots[placeholder]]

    def values(self, key: Key, values: Iterable["Value"] | None) -> list[object] | None:
        """None if one of them is not plainly a value of this key."""
        if values is None:
            return None
        found: list[object] = []
        for value in values:
            if value.cast not in (None, key.kind):
                return None
            if value.placeholder is None:
                found.append(value.literal)
                continue
            try:
                each = [self.given(parameters, value.placeholder) for parameters in self.sets]
            except (LookupError, TypeError):
                return None
            if value.is_list and not all(isinstance(one, list | tuple) for one in each):
                return None
            found += [item for one in each for item in one] if value.is_list else each
        return found if all(one is None or key.holds(one) for one in found) else None

    def confined(
        self, schema: Schema, table: str, bounds: Mapping[str, "Bound"]
    ) -> dict[str, list[object]]:
        """The values to which the bounds confine the table's keys."""
        found = {}
        for name, key in schema.tables.get(table, NO_KEYS).keys.items():
            if bound := bounds.get(name):
                way = [schema.tables.get(at, NO_KEYS).keys.get(by) for at, by in bound.through]
                alike = all(other and other.kind is key.kind for other in way)
                if alike and (values := self.values(key, bound.values)) is not None:
                    found[name] = values
        return found
