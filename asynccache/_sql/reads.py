"""The tags that a loader's reads depend on."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from asynccache._sql import tags
from asynccache._sql.catalog import Reach
from asynccache._sql.schema import NO_KEYS, Arguments, Schema
from asynccache._sql.statements import Parsed

_MOST_TAGS = 110
"""Of one table in one load. Each costs every hit a key, so beyond it the whole table counts."""


class Reader:
    """For one run of a loader."""

    def __init__(self) -> None:
        self._tags: dict[str, set[str]] = defaultdict(set)

    def statement(
        self, schema: Schema, parsed: Parsed, calls: Iterable[str], arguments: Arguments
    ) -> set[str]:
        found: set[str] = set()
        for table, bounds, may_be_cte in parsed.uses:
            if not may_be_cte:
                found |= self.rows(schema, table, arguments.confined(schema, table, bounds))
            elif schema.catalog.has(table):
                found |= self.rows(schema, table, {})
        for name in schema.catalog.code["routine"].keys() & calls:
            found |= _behind(schema.catalog.reach("routine", name))
        return found

    def rows(self, schema: Schema, name: str, known: Mapping[str, list[object]]) -> set[str]:
        """For the rows of a table or view in which each of these keys has one of its values."""
        catalog, table = schema.catalog, schema.tables.get(name, NO_KEYS)
        if not catalog.has(name):
            return tags.anything_read()
        if name in catalog.code["view"]:
            reach = catalog.reach("view", name)
            if name not in catalog.tables or reach.tables or reach.is_unknown:
                return tags.table_read(name) | _behind(reach)
        unique = ("id", *table.primary[: len(table.primary) == 1])
        for column in sorted(known, key=lambda one: (one not in unique, len(known[one]))):
            found = tags.rows_read(name, table.keys, column, known[column])
            if found and len(found | self._tags[name]) <= _MOST_TAGS:
                self._tags[name] |= found
                return found
        return tags.table_read(name)


def _behind(reach: Reach) -> set[str]:
    if reach.is_unknown:
        return tags.anything_read()
    return {tags.ALL}.union(*map(tags.table_read, reach.tables))
