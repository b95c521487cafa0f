"""From the patterns in `database.tables` to a rule for each table that they match just now."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from asynccache.cdc._config import Config
from asynccache.cdc._rules import Rule
from asynccache.cdc._source import Problem

Listing = Callable[[str], Iterable[tuple[str, str] | Problem]]
"""The tables of a schema, or with "" of the default one, each by its shortest and its full name."""


def expand(config: Config, tables_in: Listing) -> Iterator[Rule | Problem]:
    yield from config.rules
    taken = {rule.table for rule in config.rules}
    for pattern in config.patterns:
        matched = []
        for found in tables_in(pattern.locate("")[0]):
            if isinstance(found, Problem):
                yield found
            elif _matches([pattern.table], found):
                matched.append(found)
        if not matched:
            yield Problem(
                f"No table matches {pattern.table}.",
                "Correct it in database.tables, or create the tables first.",
                hides_changes=False,
            )
        for names in matched:
            if taken.isdisjoint(names) and not _matches(config.excluded, names):
                taken.update(names)
                yield replace(pattern, table=names[0])


def _matches(patterns: Iterable[str], names: tuple[str, str]) -> bool:
    shortest, full = names
    for pattern in patterns:
        expression = "[^.]*".join(map(re.escape, pattern.split("*")))
        if re.fullmatch(expression, full if "." in pattern else shortest):
            return True
    return False
