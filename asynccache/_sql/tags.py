"""The tags by which readers and writers of a table meet. This is a stored format.

| Tag               | A reader has it if it              | A writer invalidates it              |
|-------------------|------------------------------------|--------------------------------------|
| `sql:all`         | reads anything                     | if it cannot tell which tables       |
| `sql:any`         | cannot tell which tables           | always                               |
| `sql.t:any`       | reads `t` with no key              | on any write to `t`                  |
| `sql.t:c=v`       | reads the rows where `c = v`       | for each row's old and new value     |
| `sql.t:c?`        | reads by `c`                       | if it lacks some row's value of `c`  |
| `sql.t:#0`..`#15` | reads by a column other than `id`  | to reach readers with other keys     |

**Names** are folded to lower case and carry no schema, so tables of one name share their tags.

**Values** that any database may find equal have one spelling: only letters and digits count, case
and leading zeros do not, and `7`, `"7"` and `Decimal("7.0")` are alike, as are a UUID, its text and
its bytes. Other values have no spelling: text outside ASCII, where collations differ, fractions,
dates. A reader of such a value depends on the table, and a writer invalidates the column.

**Different keys.** A writer cannot name a column that it has never heard of. So each side's set of
key columns picks 4 of the table's 16 marks. A reader depends on its four, and a writer invalidates
the twelve that are not its own: none of the reader's if the sets are equal, and otherwise at least
one. One key more or less always picks other marks. Sets that differ in more pick the same marks
once in 1,811, which is the price of a bounded number of tags. Every writer accounts for `id`, so
reading by it needs no marks. Nor does a writer that sees every column, as change capture does.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from functools import lru_cache
from itertools import combinations
from uuid import UUID
from zlib import crc32

ALL = "sql:all"
ANY = "sql:any"

MOST_VALUES = 500
"""Of one column in one write. Beyond it, the whole column is invalidated."""

_MARKS = range(16)
_CHOICES = list(combinations(_MARKS, 4))[:1811]  # A prime number of them.
_IGNORED = re.compile("[^a-z0-9]")
_LONGEST = 64


def spelling(value: object) -> str | None:
    """The text that stands for this value and all that may equal it. None if there is none."""
    if isinstance(value, float | Decimal) and Decimal(value).is_finite():
        value = int(value) if -(2**53) < value < 2**53 and value == int(value) else None
    if isinstance(value, int):
        return str(abs(int(value))).lstrip("0") if value.bit_length() < 200 else None
    if isinstance(value, UUID):
        value = value.hex
    elif isinstance(value, bytes | bytearray | memoryview):
        raw = bytes(value)
        value = raw.hex() if len(raw) == 16 and not raw.isascii() else None
    if isinstance(value, str) and value.isascii():
        return _IGNORED.sub("", value.lower()).lstrip("0")[:_LONGEST]
    return None


# For writers


def rows_changed(
    table: str,
    columns: Iterable[str],
    rows: Iterable[Mapping[str, object]],
    *,
    every_column: bool = False,
) -> set[str]:
    """The tags to invalidate when these rows of a table were inserted, updated or deleted.

    Args:
        table: Its bare name, with no schema and no quotes.
        columns: The columns of its primary and foreign keys.
        rows: Values by column name, spelt as in `columns`. An update gives two: the old row and
            the new one. None is NULL. Leave out a value that is not known.
        every_column: `columns` are all that the table has at this moment, keys or not. That is
            exact whatever the readers take for keys.
    """
    start, rows = _start(table), list(rows)
    names = {column: column.lower() for column in columns}
    tags = {ANY, f"{start}any"}
    for column, name in names.items():
        known = (row.get(column, ...) for row in rows)
        values = {spelling(value) for value in known if value is not None}
        if None in values or len(values) > MOST_VALUES:
            tags.add(f"{start}{name}?")
        else:
            tags.update(f"{start}{name}={value}" for value in values)
    if not every_column:
        keys = frozenset(names.values())
        tags.update(_marks(start, keys)[1])
        if "id" not in keys:
            tags.add(f"{start}id?")
    return tags


def table_changed(table: str) -> set[str]:
    """The tags to invalidate when any row of the table may have changed."""
    start = _start(table)
    return {ANY, f"{start}any", f"{start}id?", *(f"{start}#{mark}" for mark in _MARKS)}


def anything_changed() -> set[str]:
    """The tags to invalidate when any table may have changed."""
    return {ALL}


def bounded(tags: set[str]) -> set[str]:
    """Several writes' tags, with a column's own in place of more than `MOST_VALUES` values."""
    columns: dict[str, list[str]] = defaultdict(list)
    for tag in tags:
        if tag.startswith("sql.") and "=" in tag:
            columns[f"{tag.rpartition('=')[0]}?"].append(tag)
    wide = {tag for tag, values in columns.items() if tag in tags or len(values) > MOST_VALUES}
    return tags.difference(*(columns[tag] for tag in wide)) | wide


# For readers


def rows_read(
    table: str, keys: Collection[str], column: str, values: Iterable[object]
) -> set[str] | None:
    """The tags of the rows in which `column`, one of the table's `keys`, has one of the values.

    None if a value has no spelling.
    """
    start, name = _start(table), column.lower()
    spellings = {spelling(value) for value in values if value is not None}
    if None in spellings:
        return None
    tags = {ALL, f"{start}{name}?", *(f"{start}{name}={value}" for value in spellings)}
    if name != "id":
        tags.update(_marks(start, frozenset(map(str.lower, keys)))[0])
    return tags


def table_read(table: str) -> set[str]:
    """The tags of a result that any row of the table may affect."""
    return {ALL, f"{_start(table)}any"}


def anything_read() -> set[str]:
    """The tags of a result that any table may affect."""
    return {ALL, ANY}


def _start(table: str) -> str:
    return f"sql.{table.lower()}:"


@lru_cache(4096)
def _marks(start: str, keys: frozenset[str]) -> tuple[list[str], list[str]]:
    """The marks that these keys pick, and the others. Each key adds a step that is never zero."""
    steps = (1 + crc32(key.encode()) % (len(_CHOICES) - 1) for key in keys - {"id"})
    own = _CHOICES[sum(steps) % len(_CHOICES)]
    return [f"{start}#{n}" for n in own], [f"{start}#{n}" for n in _MARKS if n not in own]
