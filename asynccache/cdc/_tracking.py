"""From changed rows to the tags of tracked entries, which `_sql.tags` defines.

The worker does not know which columns an application takes for keys. So a write accounts for every
column: by its values if it is likely to be a key, and otherwise as a whole.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from asynccache._sql import tags
from asynccache.cdc._spellings import Spell

UNKNOWN = ...
"""Stands for a value that the log lacks."""


@dataclass(frozen=True, eq=False)
class Layout:
    """A table, as tracked entries name it."""

    names: Collection[str]
    """Its bare name, and those of the tables that it is a partition or an heir of."""
    columns: frozenset[str]
    keys: Mapping[str, Spell]
    """The columns that are invalidated by value."""

    def with_columns(self, logged: Iterable[str]) -> "Layout":
        """The log tells of a new column before the next check does."""
        added = frozenset(logged) - self.columns
        return Layout(self.names, self.columns | added, self.keys) if added else self


Written = tuple[Layout, tuple[Any, ...]]
"""A row's old or new values of the `keys`, as the log has them. Empty if none is known."""


def is_key(column: str, declared: bool) -> bool:
    """Models often have a foreign key for which the database has no constraint."""
    return declared or column.lower().rpartition("_")[2] == "id"


def rows_changed(written: Iterable[Written]) -> set[str]:
    rows: dict[Layout, list[tuple[Any, ...]]] = defaultdict(list)
    for layout, row in written:
        rows[layout].append(row)
    found: set[str] = set()
    for layout, images in rows.items():
        logged = dict(zip(layout.keys, zip_longest(*images, fillvalue=UNKNOWN), strict=False))
        for name in layout.names:
            found |= tags.rows_changed(
                name, layout.columns - logged.keys(), [{}], every_column=True
            )
            for column, cells in logged.items():
                values = ({column: value} for value in _values(set(cells), layout.keys[column]))
                found |= tags.rows_changed(name, [column], values, every_column=True)
    return found


def tables_changed(names: Iterable[str]) -> set[str]:
    return {tag for name in names for tag in tags.table_changed(name)}


def _values(cells: set[Any], spell: Spell) -> list[object]:
    if UNKNOWN in cells or len(cells) > tags.MOST_VALUES:
        return [UNKNOWN]
    try:
        return [spell(cell)[0] for cell in cells if cell is not None]
    except (ValueError, ArithmeticError, TypeError, AttributeError):  # Its type has just changed.
        return [UNKNOWN]


def explain(layout: Layout, keys: Iterable[str]) -> Iterator[str]:
    """What a write does to tracked entries, given all the columns that `is_key` accepts."""
    if layout.keys:
        yield f"Tracked entries are invalidated by the values of {', '.join(layout.keys)}."
    else:
        yield "Each write invalidates all of its tracked entries."
    if layout.keys and (wide := [key for key in keys if key not in layout.keys]):
        yield (
            f"Each write invalidates all that were read by {', '.join(wide)}: the log's values "
            "cannot be compared with a query's."
        )
