"""The values to which a statement's conditions confine the columns of its tables."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from sqlglot import exp

_Type = exp.DataType.Type
_CASTS: dict[object, type] = {
    **dict.fromkeys((_Type.SMALLINT, _Type.INT, _Type.BIGINT), int),
    **dict.fromkeys((_Type.VARCHAR, _Type.TEXT, _Type.UUID), str),
}
_PLAIN_TABLE = {"this", "db", "catalog", "alias", "only", "hints", "indexed"}


class Value(NamedTuple):
    """A literal, or the placeholder with this number."""

    literal: object = None
    placeholder: int | None = None
    cast: type | None = None
    is_list: bool = False


class Bound(NamedTuple):
    """In every row that matters, the column has one of these values."""

    values: tuple[Value, ...]
    through: tuple[tuple[str, str], ...] = ()
    """The tables and columns of the join that the values came by. Their types must be alike."""


_Column: TypeAlias = tuple[str, str]
"""An alias, which is empty if the column has none, and a name."""


def value_of(node: object) -> Value | None:
    match node:
        case exp.Paren():
            return value_of(node.this)
        case exp.Null():
            return Value()
        case exp.Placeholder():
            return Value(placeholder=int(node.name[1:]))
        case exp.Literal() if node.is_string:
            return Value(node.name)
        case exp.Literal() if node.name.isdecimal():
            return Value(int(node.name))
        case exp.Cast() if not node.to.expressions and (kind := _CASTS.get(node.to.this)):
            inner = value_of(node.this)
            return inner._replace(cast=kind) if inner and not inner.cast else None
    return None


def bounds_in(statement: exp.Select | exp.Update | exp.Delete) -> dict[int, dict[str, Bound]]:
    """For the `id` of each table in the statement's own `FROM`, or for its target."""
    joins = statement.args.get("joins") or []
    clause = statement.args.get("from_")
    if isinstance(statement, exp.Select):
        sources = [clause.this, *(join.this for join in joins)] if clause else []
        alone = not any(join.args.get("using") or join.method for join in joins)
    else:
        sources, alone = [statement.this], not (clause or statement.args.get("using"))
    aliases = [source.alias_or_name.lower() for source in sources]
    tables = {source.alias_or_name: source for source in sources if _is_plain(source)}
    if len(set(aliases)) < len(aliases) or statement.args.get("connect"):
        return {}

    # WHERE holds in every row of the result. So does an inner join's condition, unless a later
    # join keeps the rows that fail it.
    where = list(_conjuncts(statement.args.get("where")))
    ordinary = all(join.side in ("", "LEFT") and join.kind != "ANTI" for join in joins)
    inner = [join for join in joins if ordinary and not join.side]
    always = [*where, *(term for join in inner for term in _conjuncts(join.args.get("on")))]
    known = _spread({}, always, tables)
    for join in joins if ordinary else ():
        if join.side:  # A left join's condition confines only the table that it brings in.
            terms = list(_conjuncts(join.args.get("on")))
            known = _spread(known, terms, tables, only=join.this.alias_or_name)

    # A bare name that one of these tables has cannot mean another's column.
    bare = _confined(where) if alone else {}
    return {
        id(table): {name: Bound(values) for (owner, name), values in bare.items() if not owner}
        | {name: bound for (owner, name), bound in known.items() if owner == alias}
        for alias, table in tables.items()
    }


def _is_plain(source: object) -> bool:
    return (
        isinstance(source, exp.Table)
        and isinstance(source.this, exp.Identifier)
        and not source.alias_column_names
        and all(name in _PLAIN_TABLE for name, value in source.args.items() if value)
    )


def _spread(
    known: dict[_Column, Bound],
    terms: list[exp.Expr],
    tables: dict[str, exp.Table],
    only: str | None = None,
) -> dict[_Column, Bound]:
    """Add what the terms confine, also by way of `a.x = b.y`."""
    open_to = tables.keys() if only is None else tables.keys() & {only}
    direct = {at: Bound(values) for at, values in _confined(terms).items() if at[0] in open_to}
    known = direct | known
    sides = [(_column(t.this), _column(t.expression)) for t in terms if isinstance(t, exp.EQ)]
    links = [pair for a, b in sides if a and b for pair in ((a, b), (b, a))]
    while found := {
        to: Bound(known[at].values, (*known[at].through, (tables[at[0]].name.lower(), at[1])))
        for at, to in links
        if at in known and to not in known and to[0] in open_to
    }:
        known |= found
    return known


def _conjuncts(node: exp.Expr | None) -> Iterator[exp.Expr]:
    if isinstance(node, exp.Where | exp.Paren):
        yield from _conjuncts(node.this)
    elif isinstance(node, exp.And):
        for term in node.flatten(unnest=False):
            yield from _conjuncts(term)
    elif node:
        yield node


def _confined(terms: Iterable[exp.Expr]) -> dict[_Column, tuple[Value, ...]]:
    """What holds if all the terms do."""
    found: dict[_Column, tuple[Value, ...]] = {}
    for term in terms:
        for column, values in _confined_by(term).items():
            found[column] = min(found.get(column, values), values, key=len)
    return found


def _confined_by(term: exp.Expr) -> dict[_Column, tuple[Value, ...]]:
    match term:
        case exp.Or():
            first, *others = (_confined(_conjuncts(side)) for side in term.flatten(unnest=False))
            return {
                column: (*values, *(value for other in others for value in other[column]))
                for column, values in first.items()
                if all(column in other for other in others)
            }
        case exp.EQ() if isinstance(term.expression, exp.Any):
            column, value = _column(term.this), value_of(term.expression.this)
            if column and value and value.placeholder is not None:
                return {column: (value._replace(is_list=True),)}
        case exp.EQ():
            return _among(term.this, [term.expression]) or _among(term.expression, [term.this])
        case exp.In() if term.expressions:
            return _among(term.this, term.expressions)
    return {}


def _among(left: exp.Expr, options: list[exp.Expr]) -> dict[_Column, tuple[Value, ...]]:
    if isinstance(left, exp.Tuple):
        width = len(left.expressions)
        if not all(isinstance(row, exp.Tuple) and len(row.expressions) == width for row in options):
            return {}
        return {
            column: values
            for index, part in enumerate(left.expressions)
            for column, values in _among(part, [row.expressions[index] for row in options]).items()
        }
    column, values = _column(left), tuple(filter(None, map(value_of, options)))
    return {column: values} if column and len(values) == len(options) else {}


def _column(node: object) -> _Column | None:
    if isinstance(node, exp.Column) and isinstance(node.this, exp.Identifier):
        # With a schema, it may mean an outer query's table of the same name.
        outer = node.db and (query := node.parent_select) and query.parent_select
        return None if outer else (node.table, node.name.lower())
    return None
