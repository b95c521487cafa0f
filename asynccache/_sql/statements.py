"""The tables that a statement uses and changes. Each text is parsed once."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from sqlglot import Dialect, TokenType, exp

from asynccache._sql.bounds import Bound, Value, bounds_in, value_of
from asynccache._sql.outline import LONGEST
from asynccache._sql.placeholders import Slot, unified

_REPLACE = re.compile(r"\s*replace\b", re.IGNORECASE)
_PARSEABLE = re.compile(r"[\s(]*(?:select|with|values|table|insert|update|delete)\b", re.IGNORECASE)
_MODIFIED = re.compile(
    r"\s*(?:\w+\s+(?:low_priority|high_priority|delayed|quick)|(?:update|delete)\s+ignore)\s",
    re.IGNORECASE,
)
"""MySQL's, which the parser may take for the table."""
_ROW_IDS = frozenset(["rowid", "oid", "_rowid_", "_rowid"])
"""Other names for an integer primary key."""
_PLACEHOLDER = re.compile(r" :p(\d+) ")


class Use(NamedTuple):
    table: str
    bounds: dict[str, Bound]
    may_be_cte: bool


class Source(NamedTuple):
    """An `UPDATE`'s or `DELETE`'s own words for its rows, with which they can be read first."""

    table: str
    where: list[str | int]
    """Text, and the numbers of placeholders."""


@dataclass
class Write:
    table: str
    inserts: bool = False
    deletes: bool = False
    old: dict[str, Bound] | None = None
    """What is known of the existing rows that it changes. None if there are none."""
    new: dict[str, Sequence[Value] | None] | None = field(default_factory=dict)
    """The columns that it gives values to, with those that are plain. None if they are unknown."""
    source: Source | None = None


class Parsed(NamedTuple):
    uses: list[Use]
    writes: list[Write]
    names: frozenset[str]
    """Its tables, and the functions that the parser has never heard of."""


class Statement(NamedTuple):
    parsed: Parsed | None
    """None if it is not understood."""
    slots: list[Slot]


def parse(sql: str, dialect: str, style: str) -> Statement:
    """`dialect` is sqlglot's name for the database, and `style` the driver's `paramstyle`."""
    return _statement(sql, dialect, style) if len(sql) <= LONGEST else Statement(None, [])


@lru_cache(2048)
def _statement(sql: str, dialect: str, style: str) -> Statement:
    text, slots = unified(sql, dialect, style)
    return Statement(_parsed(text, dialect, len(slots)), slots)


@lru_cache(2048)  # Again, for texts that differ only in a comment, such as a trace's id.
def _parsed(text: str, dialect: str, placeholders: int) -> Parsed | None:
    text, replaces = _REPLACE.subn("INSERT", text, 1) if _REPLACE.match(text) else (text, 0)
    # sqlglot logs the text of a statement that it gives up on, so it sees only these kinds.
    if not _PARSEABLE.match(text) or _MODIFIED.match(text) or re.search(r"/\*M?!|;\s*\S", text):
        return None
    try:
        reader = Dialect.get_or_raise(dialect)
        tokens = reader.tokenize(text)
        (tree,) = reader.parser().parse(tokens, text)
        found = {node.name for node in tree.find_all(exp.Placeholder)} if tree else None
        if not tree or found != {f"p{number}" for number in range(placeholders)}:
            return None
        # MySQL's modes decide what double quotes mean, and the parser ranks XOR otherwise.
        trusted = not (dialect == "mysql" and ('"' in text or tree.find(exp.Xor)))
        return _Analysis(tree, dialect, trusted).result(text, tokens, bool(replaces))
    except Exception:  # Also a RecursionError, or a tree of a shape that is not expected.
        return None


class _Analysis:
    def __init__(self, tree: exp.Expr, dialect: str, trusted: bool) -> None:
        self._tree = tree
        self._dialect = dialect
        self._trusted = trusted
        self._bounds: dict[int, dict[str, Bound]] = {}
        for node in tree.walk() if trusted else ():
            if isinstance(node, exp.Select | exp.Update | exp.Delete):
                self._bounds |= bounds_in(node)

    def result(self, text: str, tokens: list[Any], replaces: bool) -> Parsed | None:
        tree = self._tree
        if tree.find(exp.Merge, exp.Command):
            return None
        ctes = {cte.alias.lower() for cte in tree.find_all(exp.CTE)}
        named: list[exp.Expr] = [t for t in tree.find_all(exp.Table) if t.name]
        fields = (node.args.get("field") for node in tree.find_all(exp.In))  # SQLite's `x IN t`.
        named += [node for node in fields if isinstance(node, exp.Column)]
        uses = [
            Use(name := node.name.lower(), self._bounds.get(id(node), {}), name in ctes)
            for node in named
        ]
        writes = []
        for node in tree.walk():
            if isinstance(node, exp.Insert | exp.Update | exp.Delete):
                write = self._insert(node) if isinstance(node, exp.Insert) else self._change(node)
                if not write:
                    return None
                if replaces or str(node.args.get("alternative")).upper() == "REPLACE":
                    write.deletes, write.old = True, {}  # Any unique index may pick a victim.
                elif node is tree and write.old:
                    write.source = self._source(text, tokens)
                if not self._trusted or (self._dialect == "mysql" and node.args.get("ignore")):
                    write.new = None  # With IGNORE, MySQL alters the values that do not fit.
                if not _ROW_IDS.isdisjoint(write.new or ()):
                    write.new = None
                writes.append(write)
        names = {node.name.lower() for node in tree.find_all(exp.Anonymous)}
        names.update(use.table for use in uses if not use.may_be_cte)
        return Parsed(uses, writes, frozenset(names))

    def _change(self, node: exp.Update | exp.Delete) -> Write | None:
        """None if more than one table may be its target."""
        target, args = node.this, node.args
        joined = args.get("from_") or args.get("using")
        if not isinstance(target, exp.Table) or target.args.get("joins") or args.get("tables"):
            return None
        if joined and self._dialect not in ("postgres", "sqlite"):
            return None
        old, deletes = self._bounds.get(id(target), {}), isinstance(node, exp.Delete)
        new = {} if deletes else _assigned(node.expressions)
        return Write(target.name.lower(), deletes=deletes, old=old, new=new)

    def _insert(self, node: exp.Insert) -> Write:
        target = node.this.this if isinstance(node.this, exp.Schema) else node.this
        write = Write(target.name.lower(), inserts=True)
        listed = node.this.expressions if isinstance(node.this, exp.Schema) else []
        if names := [column.name.lower() for column in listed]:
            rows = _rows(node.expression, len(names))
            write.new = {
                name: _all([row[index] for row in rows]) if rows else None
                for index, name in enumerate(names)
            }
        elif not node.args.get("default"):
            write.new = None
        if (conflict := node.args.get("conflict")) and conflict.expressions:
            # Only in the columns that conflict is the row that it updates like the one given.
            given = write.new or {}
            assigned = _assigned([one for one in conflict.expressions if not _is_copy(one)])
            keys = [key.this for key in conflict.args.get("conflict_keys") or ()]
            alike = {key.name.lower() for key in keys if isinstance(key, exp.Column)}
            write.old = {name: Bound(tuple(new)) for name in alike if (new := given.get(name))}
            unknown = assigned is None or write.new is None
            write.new = None if unknown else given | dict.fromkeys(assigned or ())
        return write

    def _source(self, text: str, tokens: list[Any]) -> Source | None:
        """Only where the condition picks the same rows when it is asked twice."""
        tree = self._tree
        where = tree.args.get("where")
        extras = ("from_", "using", "with_", "order", "limit")
        if not where or tree.find(exp.Query, exp.Filter) or any(map(tree.args.get, extras)):
            return None
        plain = exp.Cast | exp.Connector
        if any(not isinstance(call, plain) for call in where.find_all(exp.Func)):
            return None
        ends = (TokenType.RETURNING, TokenType.SEMICOLON)
        start = next(token.end + 1 for token in tokens if token.token_type is TokenType.WHERE)
        end = next((token.start for token in tokens if token.token_type in ends), len(text))
        pieces = _PLACEHOLDER.split(f"{text[start:end]}\n")  # It may end in a comment.
        if len(pieces) // 2 != len(list(where.find_all(exp.Placeholder))):
            return None  # Some quoted text looks like a placeholder.
        numbered = [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
        return Source(tree.this.sql(self._dialect, comments=False), numbered)


def _assigned(assignments: list[exp.Expr]) -> dict[str, Sequence[Value] | None] | None:
    if not all(isinstance(one, exp.EQ) and isinstance(one.this, exp.Column) for one in assignments):
        return None
    return {one.this.name.lower(): _all([value_of(one.expression)]) for one in assignments}


def _is_copy(assignment: exp.Expr) -> bool:
    """`x = excluded.x`, which gives the row no value that an insert would not."""
    value = assignment.expression
    excluded = isinstance(value, exp.Column) and value.table.lower() == "excluded"
    return excluded and value.name == assignment.this.name


def _all(values: Sequence[Value | None]) -> list[Value] | None:
    return None if None in values else [value for value in values if value]


def _rows(source: exp.Expr | None, width: int) -> list[list[Value | None]]:
    """The rows that an `INSERT` is given. Empty if they cannot be listed."""
    rows: list[list[exp.Expr]] = []
    if isinstance(source, exp.Values):
        rows = [row.expressions for row in source.expressions]
    elif isinstance(source, exp.Select) and not source.args.get("joins"):
        # SQLAlchemy's form for several rows: SELECT p0::INT FROM (VALUES ...) AS v (p0).
        values = clause.this if (clause := source.args.get("from_")) else None
        if isinstance(values, exp.Unnest) and source.is_star:
            return _arrays(values, width) if len(source.expressions) == 1 else []
        if not isinstance(values, exp.Values):
            rows = [source.expressions]
        else:
            for row in values.expressions:
                cells = dict(zip(values.alias_column_names, row.expressions, strict=True))
                rows.append([_cell(output, cells) for output in source.expressions])
    complete = all(len(row) == width and not any(cell.is_star for cell in row) for row in rows)
    return [list(map(value_of, row)) for row in rows] if complete else []


def _arrays(unnest: exp.Unnest, width: int) -> list[list[Value | None]]:
    """Django's form for several rows: SELECT * FROM UNNEST((p0)::INT[], (p1)::TEXT[])."""
    row: list[Value | None] = []
    for array in unnest.expressions:
        is_cast = isinstance(array, exp.Cast) and array.to.is_type(exp.DataType.Type.ARRAY)
        item = (
            exp.Cast(this=array.this.copy(), to=array.to.expressions[0].copy()) if is_cast else None
        )
        value = value_of(item)
        row.append(
            value._replace(is_list=True) if value and value.placeholder is not None else None
        )
    return [row] if len(row) == width and not unnest.args.get("offset") else []


def _cell(output: exp.Expr, cells: dict[str, exp.Expr]) -> exp.Expr:
    column = output.this if isinstance(output, exp.Cast) else output
    if not isinstance(column, exp.Column) or not (cell := cells.get(column.name)):
        return output
    if not isinstance(output, exp.Cast) or (isinstance(cell, exp.Cast) and cell.to == output.to):
        return cell
    return exp.Cast(this=cell.copy(), to=output.to.copy())
