"""Checks of a PostgreSQL server and its tables."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from typing import Any

from asynccache.cdc import _spellings as spellings
from asynccache.cdc._config import Config
from asynccache.cdc._patterns import Found, expand
from asynccache.cdc._postgres import queries
from asynccache.cdc._postgres.pgoutput import Watch
from asynccache.cdc._rules import Rule
from asynccache.cdc._source import (
    Inspection,
    Problem,
    Table,
    digest,
    missing_column,
    suggestion,
    unusable_column,
)
from asynccache.cdc._tracking import Layout, explain, is_key

Query = Callable[..., list[Any]]

_SPELLS: dict[str, spellings.Spell] = {
    **dict.fromkeys(["int2", "int4", "int8", "oid"], lambda text: (int(text),)),
    # PostgreSQL writes a UUID as Python does.
    **dict.fromkeys(["name", "enum", "uuid"], spellings.itself),
    **dict.fromkeys(["text", "varchar", "citext"], spellings.text_or_uuid),
    "bpchar": spellings.padded,
    "bool": lambda text: (text == "t",),
    "bytea": lambda text: spellings.bytes_or_uuid(bytes.fromhex(text[2:])),
    "numeric": lambda text: spellings.decimal(Decimal(text)),
    "date": lambda text: (date.fromisoformat(text),),
    "timestamp": lambda text: spellings.moment(datetime.fromisoformat(text)),
}
_COMPARABLE = _SPELLS.keys() - {"bool", "date", "timestamp"}
"""Of these, a query and the log spell a value alike."""

_WITH_GENERATED = "(publish_generated_columns = stored)"


class SchemaCheck:
    """One look at the catalogs."""

    def __init__(self, config: Config, query: Query) -> None:
        self.inspection = Inspection()
        self.watches: dict[int, list[Watch]] = defaultdict(list)
        self.set_up: list[str] = []
        """Statements that the worker may run itself, and that cannot make a write fail."""
        self.tidy_up: list[str] = []
        """Statements that withdraw tables which are not followed, or must not be published."""
        self._wanted: list[int] = []
        self._query = query
        self._name = config.server_name
        (self._server,) = query(queries.SERVER, name=self._name)
        self.publication = next(iter(query(queries.PUBLICATION, name=self._name)), None)
        self._unpublished: dict[str, bool] = {}
        self._awaiting_publication: list[str] = []
        self._untrusted: list[tuple[Rule, str, bool]] = []
        problems = self.inspection.problems
        problems += self._check_server()
        self.inspection.check(expand(config, self._tables_in), self._check_table)
        problems += self._check_trust()
        problems += self._check_publication()

    def for_unpublished(self, problem: Problem) -> list[Problem]:
        """A problem with adding tables to the publication leaves those that it has alone."""
        tables = self._awaiting_publication if self.publication else []
        return [problem._replace(table=table) for table in tables] or [problem]

    def _check_server(self) -> Iterator[Problem]:
        server, restart = self._server, "  -- then restart PostgreSQL"
        if server.standby:
            yield Problem("The server is a standby.", "Point database.url at the primary.")
        if server.wal_level != "logical":
            yield Problem(
                f"wal_level is {server.wal_level}, so the log holds no rows.",
                f"ALTER SYSTEM SET wal_level = logical;{restart}",
            )
        if server.keep == "-1":
            yield Problem(
                "max_slot_wal_keep_size has no limit, so the slot of a stopped worker would fill "
                "the disk. Choose a size that the disk can spare.",
                "ALTER SYSTEM SET max_slot_wal_keep_size = '10GB';\nSELECT pg_reload_conf();",
                hides_changes=False,
            )
        if {"*", self._name} & set(re.findall(r"[\w*]+", server.standbys.lower())):
            yield Problem(
                "synchronous_standby_names matches the worker, so commits would wait for it. "
                "Name the real standbys in place of standby1.",
                "ALTER SYSTEM SET synchronous_standby_names = 'standby1';\n"
                "SELECT pg_reload_conf();",
                hides_changes=False,
            )
        if not server.senders:
            yield Problem(
                "max_wal_senders is 0.", f"ALTER SYSTEM SET max_wal_senders = 10;{restart}"
            )
        if server.taken >= server.slots:
            yield Problem(
                "No replication slot is free.",
                f"ALTER SYSTEM SET max_replication_slots = {server.taken + 10};{restart}",
                hides_changes=False,
            )
        if server.clash:
            yield Problem(
                f"The slot {self._name} belongs to another database or plugin.",
                "Give this config another name.",
            )
        if not server.replicates:
            yield Problem(
                f"The role {server.role} may not read the log.",
                f"ALTER ROLE {server.role} REPLICATION;",
                hides_changes=False,
            )

    def _tables_in(self, schema: str) -> list[Found]:
        return [Found(*row) for row in self._query(queries.TABLES, schema=schema)]

    def _check_table(self, table: Table) -> Iterator[Problem]:
        rule = table.rule
        schema, name = rule.locate("")
        if not (found := self._query(queries.FIND, schema=schema, table=name)):
            hint = suggestion(rule.table, [row.name for row in self._query(queries.NAMES)])
            yield Problem(
                f"There is no table {rule.table}.{hint}",
                "Correct the name in the config; it may be schema.table.",
                rule.table,
            )
            return
        columns = {column.name: column for column in self._query(queries.COLUMNS, oid=found[0].oid)}
        spells = {}
        for name in rule.columns:
            if not (column := columns.get(name)):
                yield missing_column(rule, name, columns)
            elif column.generated or column.type not in _SPELLS:
                yield unusable_column(rule, name, "generated" if column.generated else column.type)
            else:
                spells[name] = _SPELLS[column.type]
        publication = self.publication
        members = self._query(
            queries.MEMBERS, oid=found[0].oid, publication=publication and publication.oid
        )
        keys = [name for name, column in columns.items() if is_key(name, column.key)]
        layout = Layout(table.names, frozenset(columns), _readers(keys, columns))
        table.notes += explain(layout, keys)
        for member in members:
            table.relatives.update(member.names)
            watch = Watch(rule, spells, replace(layout, names=member.names))
            self.watches[member.oid].append(watch)
            yield from self._check_member(rule, member, set(spells))
            absent = [key for key in layout.keys if not member.whole and key not in member.identity]
            if absent:
                table.notes.append(
                    f"Without REPLICA IDENTITY FULL, each update or delete in {member.name} "
                    f"invalidates all that were read by {', '.join(absent)}."
                )
        table.shape = digest(
            rule.summary,
            publication and publication.version,
            [column[:5] for column in columns.values()],
            [(member.oid, member.listing, member.settled) for member in members],
        )
        table.tracked_shape = digest(table.shape, sorted(table.names))

    def _check_member(self, rule: Rule, member: Any, needed: set[str]) -> Iterator[Problem]:
        name, publication = member.name, self.publication
        full = f"ALTER TABLE {name} REPLICA IDENTITY FULL;"
        obstacle = "a virtual column" if member.virtual else None
        if member.narrowed_by:
            obstacle = f"the publication {member.narrowed_by}, which omits some columns,"
        if obstacle:
            full = (
                f"With REPLICA IDENTITY FULL, {obstacle} would make updates fail. Change that, or "
                f"name only columns of a primary key in [tables.{rule.table}]."
            )
        if member.kind != "r":
            cause = f"{name} is a view or a foreign table, so it has no changes in the log."
            yield Problem(cause, "List the tables that it reads instead.", rule.table)
        elif not member.logged:
            yield Problem(f"{name} is unlogged.", f"ALTER TABLE {name} SET LOGGED;", rule.table)
        elif not member.whole and not member.identity:
            cause = f"{name} has no replica identity; while published, it could not be updated."
            yield Problem(cause, full, rule.table)
        elif member.whole and member.virtual:
            cause = f"{name} has a virtual column; while published, it could not be updated."
            yield Problem(cause, f"ALTER TABLE {name} REPLICA IDENTITY DEFAULT;", rule.table)
        elif member.filtered:
            self._wanted.append(member.listing)
            cause = f"The publication {self._name} leaves out rows or columns of {name}."
            yield Problem(cause, f"DROP PUBLICATION {self._name};", rule.table)
        else:
            if not member.whole and (absent := needed - set(member.identity)):
                cause = f"The log lacks the old values of {', '.join(sorted(absent))} in {name}."
                yield Problem(cause, full, rule.table)
            elif not (member.whole or obstacle or rule.trust_primary_key):
                # Invalidating it at each check is the lesser harm, unless that may be a clear().
                withheld = not (member.listing or rule.has_templates)
                self._untrusted.append((rule, full, withheld))
                if withheld:
                    return
            if member.listing:
                self._wanted.append(member.listing)
            elif not (publication and publication.everything):
                self._unpublished[name] = member.own
                self._awaiting_publication.append(rule.table)

    def _check_trust(self) -> Iterator[Problem]:
        cause = (
            "Once a table is published, its updates would fail if a migration dropped its primary "
            "key. If none will, add trust_primary_key = true to [database], or to the table's "
            "section. Or log whole old rows, which takes more WAL and invalidates more precisely:"
        )
        fix = "\n".join(dict.fromkeys(statement for _, statement, _ in self._untrusted))
        for rule, _, withheld in self._untrusted:
            yield Problem(cause, fix, rule.table, hides_changes=withheld)

    def _check_publication(self) -> Iterator[Problem]:
        publication, name = self.publication, self._name
        if publication and not publication.complete:
            yield Problem(
                f"The publication {name} leaves out some changes.",
                f"ALTER PUBLICATION {name} SET (publish = 'insert, update, delete, truncate', "
                "publish_via_partition_root = false);",
            )
        if publication and publication.omits_generated:
            statement = f"ALTER PUBLICATION {name} SET {_WITH_GENERATED}"
            if publication.own:
                self.set_up.append(statement)
            else:
                cause = f"The publication {name} makes updates fail if a column is generated."
                yield Problem(cause, f"{statement};", hides_changes=False)
        if publication and publication.own:
            for row in self._query(
                queries.UNWANTED, publication=publication.oid, wanted=self._wanted
            ):
                self.tidy_up.append(f"ALTER PUBLICATION {name} DROP TABLE ONLY {row.name}")
        tables = ", ".join(f"ONLY {table}" for table in self._unpublished)
        if publication is None:
            statement = f"CREATE PUBLICATION {name}" + (f" FOR TABLE {tables}" if tables else "")
            statement += f" WITH {_WITH_GENERATED}" if self._server.version >= 18 else ""
        elif tables:
            statement = f"ALTER PUBLICATION {name} ADD TABLE {tables}"
        else:
            return
        allowed = publication.own if publication else self._server.creates
        if allowed and all(self._unpublished.values()):
            self.set_up.append(statement)
        else:
            cause = f"The role {self._server.role} may not publish the tables. As their owner, run:"
            yield from self.for_unpublished(Problem(cause, f"{statement};"))


def _readers(keys: list[str], columns: Mapping[str, Any]) -> dict[str, spellings.Spell]:
    return {
        column.name: partial(_read, _SPELLS[column.type])
        for column in (columns[key] for key in keys)
        if column.type in _COMPARABLE and not (column.generated or column.loosely_compared)
    }


def _read(spell: spellings.Spell, cell: bytes) -> Sequence[Any]:
    return spell(cell.decode())
