"""From the patterns in `database.tables` to a rule for each table that they match just now."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from asynccache.cdc._config import Config
from asynccache.cdc._rules import Rule
from asynccache.cdc._source import Problem


class Found(NamedTuple):
    schema: str
    table: str
    visible: bool
    """Whether a query finds it without its schema."""

    @property
    def names(self) -> list[str]:
        """What a config may call it, the shortest first."""
        return [self.table] * self.visible + [f"{self.schema}.{self.table}"]

    def matches(self, pattern: str) -> bool:
        schema, _, table = pattern.rpartition(".")
        if not (schema == self.schema if schema else self.visible):
            return False
        return bool(re.fullmatch(".*".join(map(re.escape, table.split("*"))), self.table))


def expand(
    config: Config, tables_in: Callable[[str], Iterable[Found | Problem]]
) -> Iterator[Rule | Problem]:
    """`tables_in` lists the tables of a schema, or with "" the visible ones."""
    yield from config.rules
    taken = {rule.table for rule in config.rules}
    for pattern in config.patterns:
        matched = []
        for found in tables_in(pattern.locate("")[0]):
            if isinstance(found, Problem):
                yield found
            elif found.matches(pattern.table):
                matched.append(found)
        if not matched:
            yield Problem(
                f"No table matches {pattern.table}.",
                "Correct it in database.tables, or create the tables first.",
                hides_changes=False,
            )
        for found in matched:
            if taken.isdisjoint(found.names) and not any(map(found.matches, config.excluded)):
                taken.update(found.names)
                yield replace(pattern, table=found.names[0], place=(found.schema, found.table))
