"""What the database does behind a statement: views, routines, triggers and cascades.

Their code is not parsed. It is taken to read every table that it names, and if it has a write
anywhere, to change them all.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from importlib.resources import files
from typing import Any, NamedTuple

from asynccache._sql.outline import words_of, writes

_DYNAMIC = "execute"
"""Code with this word may touch anything. It also stands for code that is hidden."""
_WHOLE_ROW = re.compile(
    r"\bnew\s*:?=|\binto\s+(?:strict\s+)?new\b(?!\.)|\breturn\s+(?!new\b|old\b|null\b)"
)


class Cascade(NamedTuple):
    """A foreign key under which the database changes the child's rows by itself."""

    on_delete: bool
    column: str
    child: str
    child_column: str
    action: str


class Reach(NamedTuple):
    """What some code leads to."""

    tables: frozenset[str]
    words: frozenset[str]
    writes: bool
    replaces_row: bool
    """As a trigger, it may change columns that it does not name."""

    @property
    def is_unknown(self) -> bool:
        return _DYNAMIC in self.words


@cache
def catalog_query(dialect: str) -> str | None:
    """The query whose rows make a `Catalog`. None for a database that has none."""
    path = files(__package__) / "catalogs" / f"{dialect}.sql"
    return path.read_text() if path.is_file() else None


class Catalog:
    """Built from rows of six texts, of which the first is one of these kinds.

    | Kind               | Then                                                                  |
    |--------------------|-----------------------------------------------------------------------|
    | `table`            | Its name; how many tables have that name                              |
    | `column`           | Table; column; in how many of those it may be read and locked         |
    | `default`          | Table; a column that is not NULL when an insert leaves it out         |
    | `view`, `routine`  | Name; the code that reading or calling it runs                        |
    | `trigger`          | Table; the code that a write runs                                     |
    | `parent`           | Table; the one that it is a partition of, or inherits from            |
    | `delete`, `update` | Parent; its column; child; its column; `cascade` or `set ...`         |
    """

    def __init__(self, rows: Iterable[Sequence[Any]]) -> None:
        self.tables: Counter[str] = Counter()
        self.defaults: set[tuple[str, str]] = set()
        self.cascades: dict[str, list[Cascade]] = defaultdict(list)
        self.parents: dict[str, list[str]] = defaultdict(list)
        self.code: dict[str, dict[str, str]] = {"view": {}, "routine": {}, "trigger": {}}
        self.absent: set[str] = set()
        """Names that were looked for in vain, so that they do not cause another query."""
        self._columns: Counter[tuple[str, str]] = Counter()
        self._reaches: dict[tuple[str, str], Reach] = {}
        for row in rows:
            kind, name, a, b, c, d = map(_text, row)
            if kind == "table":
                self.tables[name] += int(a)
            elif kind == "column":
                self._columns[name, a] += int(b)
            elif kind == "default":
                self.defaults.add((name, a))
            elif kind == "parent":
                self.parents[name].append(a)
            elif kind in self.code:
                self.code[kind][name] = f"{self.code[kind].get(name, '')}\n{a or _DYNAMIC}"
            else:
                self.cascades[name].append(Cascade(kind == "delete", a, b, c, d))

    def has(self, name: str) -> bool:
        return name in self.tables or name in self.code["view"]

    def lacks(self, names: Iterable[str]) -> set[str]:
        """Those that may have been created since it was read."""
        routines = self.code["routine"]
        return {n for n in names if not (self.has(n) or n in routines or n in self.absent)}

    def has_column(self, table: str, column: str) -> bool:
        return self._columns[table, column] == self.tables[table] > 0

    def named_in(self, words: frozenset[str]) -> set[str]:
        """The tables and views."""
        return {name for name, parts in self._names if parts <= words}

    @cached_property
    def writing_routines(self) -> frozenset[str]:
        return frozenset(n for n in self.code["routine"] if self.reach("routine", n).writes)

    def reach(self, kind: str, name: str) -> Reach:
        """Where a view, a routine or a table's triggers lead, through further views and calls."""
        if (kind, name) not in self._reaches:
            tables: set[str] = set()
            seen: set[tuple[str, str]] = set()
            found, whole = {(kind, name)}, ""
            while found := found - seen:
                seen |= found
                code = "\n".join(self.code[at].get(one, "") for at, one in found)
                new, whole = words_of(code), f"{whole}\n{code}"
                tables |= self.named_in(new) if new else set()
                found = {("view", table) for table in tables}
                found.update(("routine", word) for word in new if word in self.code["routine"])
            self._reaches[kind, name] = Reach(
                frozenset(tables), words_of(whole), writes(whole), bool(_WHOLE_ROW.search(whole))
            )
        return self._reaches[kind, name]

    @cached_property
    def _names(self) -> list[tuple[str, frozenset[str]]]:
        return [(name, words_of(name)) for name in {*self.tables, *self.code["view"]}]


def _text(value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes | bytearray) else value
    return str(text or "").lower()
