"""Checks of a MySQL or MariaDB server and its tables."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import UUID

import pymysql

from asynccache.cdc import _spellings as spellings
from asynccache.cdc._config import Config
from asynccache.cdc._mysql.connection import DENIED, code
from asynccache.cdc._mysql.statements import Name
from asynccache.cdc._patterns import Found, expand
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

_NO_SUCH_TABLE = (1049, 1146, 1102, 1103)
"""The last two say that nothing can be so named."""
_TABLES = """
SELECT table_name FROM information_schema.tables
WHERE table_schema = %s AND table_type IN ('BASE TABLE', 'SYSTEM VERSIONED') ORDER BY 1
"""
_REQUIRED = {
    "binlog_format": "ROW",
    "binlog_row_image": "FULL",
    "binlog_row_metadata": "FULL",
    "log_bin_compress": "OFF",
    "binlog_transaction_compression": "OFF",
}
_VARIABLES = (
    *_REQUIRED,
    *("log_bin", "gtid_mode", "log_slave_updates", "log_replica_updates", "wsrep_on"),
    *("lower_case_table_names", "sync_binlog", "innodb_flush_log_at_trx_commit"),
)
_GTID_MODES = ["OFF", "OFF_PERMISSIVE", "ON_PERMISSIVE", "ON"]
_AS_READ = {
    *("tinyint", "smallint", "mediumint", "int", "bigint", "date"),
    *("char", "varchar", "tinytext", "text", "mediumtext", "longtext"),
}
_READABLE = re.compile("utf8|latin1|ascii|binary|$")
"""The library misreads some others, such as UTF-16, without an error."""
_PLAIN_COLLATION = re.compile(
    r"(utf8(mb[34])?|latin1|ascii)_(bin|nopad_bin|general_|unicode_|0900_|uca1400_(nopad_)?a[is]_)"
    r"|latin1_swedish_|binary|$"
)
"""Some languages' collations find different ASCII letters equal, as Latin's does I and J."""
_QUOTED = "`(?:[^`]|``)+`"
_FOREIGN_KEY = re.compile(
    rf"^ *(?P<plain>CONSTRAINT (?P<name>{_QUOTED}) FOREIGN KEY \((?P<own>(?:{_QUOTED}|[, ])+)\) "
    rf"REFERENCES (?P<parent>(?:{_QUOTED}\.)?{_QUOTED}) \((?P<columns>(?:{_QUOTED}|[, ])+)\))"
    r"(?P<actions>.*)$",
    re.MULTILINE,
)


class Column(NamedTuple):
    kind: str
    collation: str
    extra: str


class Cascade(NamedTuple):
    """Changes in a parent table that InnoDB passes on to the rule's without logging them."""

    rule: Rule
    on_delete: bool
    on_update_of: tuple[str, ...]


@dataclass
class Watch:
    """What to do with the row events of one table."""

    rules: list[tuple[Rule, Mapping[str, spellings.Spell]]] = field(default_factory=list)
    cascades: list[Cascade] = field(default_factory=list)
    layout: Layout | None = None
    """None for a table that is watched only for its cascades."""

    @property
    def tables(self) -> list[str]:
        return [rule.table for rule, _ in self.rules] + [c.rule.table for c in self.cascades]


def log_status(query: Query, mariadb: bool, version: tuple[int, ...]) -> Any:
    renamed = not mariadb and version >= (8, 2)
    return query("SHOW BINARY LOG STATUS" if renamed else "SHOW MASTER STATUS")[0]


class SchemaCheck:
    """One look at the server."""

    def __init__(
        self, config: Config, query: Query, schema: str, mariadb: bool, version: tuple[int, ...]
    ) -> None:
        self.inspection = Inspection()
        self.watches: dict[Name, Watch] = defaultdict(Watch)
        self._query, self._schema, self._mariadb, self._version = query, schema, mariadb, version
        found = dict(query("SHOW GLOBAL VARIABLES WHERE Variable_name IN %s", _VARIABLES))
        self._variables = found
        self.durable = found["sync_binlog"] == found["innodb_flush_log_at_trx_commit"] == "1"
        self.logging = found["log_bin"] == "ON"
        self.folds_case = found["lower_case_table_names"] != "0"
        user, _, host = query("SELECT CURRENT_USER()")[0][0].rpartition("@")
        self._account = f"{_quote(user)}@{_quote(host)}"
        self._definitions: dict[Name, str] = {}
        self.inspection.check(expand(config, self._tables_in), self._check_table)
        self.inspection.problems[:0] = self._check_server()
        self.watched_names = {name.lower() for _, name in self.watches}

    def _check_server(self) -> Iterator[Problem]:
        variables = self._variables
        if "binlog_row_metadata" not in variables:
            yield Problem("The server is too old.", "Use MySQL 8.0.22 or MariaDB 10.5, or later.")
            return
        for name, wanted in _REQUIRED.items():
            if variables.get(name, wanted) != wanted:
                fix = f"SET PERSIST {name} = '{wanted}';"
                if self._mariadb:
                    fix = f"SET GLOBAL {name} = '{wanted}';  -- and {name}={wanted} in my.cnf"
                yield Problem(f"{name} is {variables[name]}, and must be {wanted}.", fix)
        if not self._mariadb and variables["gtid_mode"] != "ON":
            steps = _GTID_MODES[_GTID_MODES.index(variables["gtid_mode"]) + 1 :]
            yield Problem(
                "gtid_mode is not ON, so MySQL cannot tell when a logged commit is visible. If it "
                'has replicas, follow "Enabling GTID Transactions Online" in its manual.',
                "SET PERSIST enforce_gtid_consistency = ON;\n"
                + "\n".join(f"SET PERSIST gtid_mode = {step};" for step in steps),
            )
        if not self.logging:
            yield Problem("The binary log is off.", _option("Add log_bin and server_id=1 to"))
            return
        try:
            yield from self._check_log()
        except pymysql.MySQLError as error:
            if code(error) not in DENIED:
                raise
            yield self._may_not_read_the_log()

    def _check_log(self) -> Iterator[Problem]:
        query, variables = self._query, self._variables
        _, _, only, ignored, *_ = log_status(query, self._mariadb, self._version)
        for schema in sorted({schema for schema, _ in self.watches}):
            if schema not in only.split(",") if only else schema in ignored.split(","):
                fix = f"Add binlog_do_db={schema} to" if only else "Remove binlog_ignore_db from"
                yield Problem(f"The binary log leaves out the database {schema}.", _option(fix))
        if variables.get("log_replica_updates", variables.get("log_slave_updates")) != "ON":
            if self._mariadb:
                running = query("SHOW GLOBAL STATUS LIKE 'Slaves_running'")[0][1] != "0"
            else:
                running = bool(query("SHOW REPLICA STATUS"))
            if running or variables.get("wsrep_on") == "ON":
                cause = "The server does not log the changes that it replicates from others."
                yield Problem(cause, _option("Add log_slave_updates to"))
        grants = (grant for (grant,) in query("SHOW GRANTS"))
        if not any(re.search(r"(REPLICATION SLAVE|ALL PRIVILEGES).* ON \*\.\*", g) for g in grants):
            yield self._may_not_read_the_log()

    def _may_not_read_the_log(self) -> Problem:
        return Problem(
            f"The account {self._account} may not read the binary log.",
            f"GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {self._account};",
            hides_changes=False,
        )

    def _tables_in(self, schema: str) -> Iterator[Found | Problem]:
        schema = schema or self._schema
        try:
            # Only an account that can see every table of a schema is told that one is absent.
            self._query(f"SHOW CREATE TABLE {_qualified((schema, 'asynccache: no such table'))}")
        except pymysql.MySQLError as error:
            if code(error) in DENIED:
                yield Problem(
                    f"The account {self._account} cannot see every table in {schema}.",
                    f"GRANT SELECT ON {_quote(schema)}.* TO {self._account};",
                    hides_changes=False,
                )
            elif code(error) not in _NO_SUCH_TABLE:
                raise
        for (name,) in self._query(_TABLES, schema):
            yield Found(schema, name, schema == self._schema)

    def _check_table(self, table: Table) -> Iterator[Problem]:
        rule = table.rule
        name = self._fold(rule.locate(self._schema))
        definition = self._definition(rule, name)
        if isinstance(definition, Problem):
            self.watches[name].cascades.append(Cascade(rule, True, ()))
            yield definition
            return
        described = self._query(f"SHOW FULL COLUMNS FROM {_qualified(name)}")
        columns = {row[0]: Column(row[1], row[2] or "", row[6]) for row in described}
        spells = {}
        for column in rule.columns:
            if column not in columns:
                yield missing_column(rule, column, columns)
            elif "VIRTUAL" in columns[column].extra:
                yield unusable_column(rule, column, "virtual")
            elif not _READABLE.match(columns[column].collation):
                yield Problem(
                    f"The character set of {rule.table}.{column} cannot be read from the log.",
                    f"ALTER TABLE {_qualified(name)} CONVERT TO CHARACTER SET utf8mb4;",
                    rule.table,
                )
            elif spell := _spell(columns[column].kind):
                spells[column] = spell
            else:
                yield unusable_column(rule, column, columns[column].kind)
        self.watches[name].rules.append((rule, spells))
        declared = {row[0] for row in described if row[4] == "PRI"}
        declared.update(*(_unquoted(key["own"]) for key in _FOREIGN_KEY.finditer(definition)))
        keys = [column for column in columns if is_key(column, column in declared)]
        readers = {key: reader for key in keys if (reader := _reader(columns[key]))}
        self.watches[name].layout = layout = Layout(table.names, frozenset(columns), readers)
        table.notes += explain(layout, keys)
        parents: set[Name] = set()
        yield from self._check_cascades(table, name, definition, parents)
        table.shape = digest(
            rule.summary, [columns.get(column) for column in sorted(rule.columns)], sorted(parents)
        )
        cascades = [
            (parent, cascade.on_delete, cascade.on_update_of)
            for parent in sorted(parents)
            for cascade in self.watches[parent].cascades
            if cascade.rule is rule
        ]
        table.tracked_shape = digest(columns, cascades)

    def _definition(self, rule: Rule, name: Name) -> str | Problem:
        """Unlike information_schema, this shows foreign keys to an account with only SELECT."""
        table, correct = _qualified(name), "Correct the name in the config."
        if name in self._definitions:
            return self._definitions[name]
        try:
            definition: str = self._query(f"SHOW CREATE TABLE {table}")[0][1]
        except pymysql.MySQLError as error:
            if code(error) in DENIED:
                cause = f"The account {self._account} cannot see a table {table}."
                return Problem(cause, f"GRANT SELECT ON {table} TO {self._account};", rule.table)
            if code(error) not in _NO_SUCH_TABLE:
                raise
            hint = suggestion(name[1], [known for (known,) in self._query("SHOW TABLES")])
            return Problem(f"There is no table {table}.{hint}", correct, rule.table)
        if not definition.startswith("CREATE TABLE"):
            cause = f"{table} is a view, so it has no changes in the log."
            return Problem(cause, "List the tables that it reads instead.", rule.table)
        self._definitions[name] = definition
        return definition

    def _check_cascades(
        self, followed: Table, child: Name, definition: str, seen: set[Name]
    ) -> Iterator[Problem]:
        rule = followed.rule
        for key in _FOREIGN_KEY.finditer(definition):
            events = re.findall(r"ON (DELETE|UPDATE) (?:CASCADE|SET)", key["actions"])
            if not events:
                continue
            *schema, table = _unquoted(key["parent"])
            parent = self._fold((schema[0] if schema else child[0], table))
            columns = tuple(_unquoted(key["columns"])) if "UPDATE" in events else ()
            self.watches[parent].cascades.append(Cascade(rule, "DELETE" in events, columns))
            causes = ["a delete"] * ("DELETE" in events) + [f"a change of {c}" for c in columns]
            followed.notes.append(
                f"In {table}, {' or '.join(causes)} invalidates all of {rule.table}: the foreign "
                f"key {key['name']} leaves no trace in the log."
            )
            if not rule.follow_cascades:
                yield Problem(
                    f"The foreign key {key['name']} changes rows of {rule.table} with no trace in "
                    f"the log. Add follow_cascades = true to [tables.{rule.table}], so that such "
                    f"a change in {table} invalidates all of {rule.table}. Or have the "
                    "application change these rows itself, and then run:",
                    f"ALTER TABLE {_qualified(child)} DROP FOREIGN KEY {key['name']};\n"
                    f"ALTER TABLE {_qualified(child)} ADD {key['plain']};",
                    rule.table,
                )
            elif parent not in seen:
                seen.add(parent)
                above = self._definition(rule, parent)
                if isinstance(above, Problem):
                    yield above
                else:
                    yield from self._check_cascades(followed, parent, above, seen)

    def _fold(self, name: Name) -> Name:
        return (name[0].lower(), name[1].lower()) if self.folds_case else name


def _spell(kind: str) -> spellings.Spell | None:
    base, _, rest = kind.partition("(")
    base = base.split()[0]
    if kind.startswith("tinyint(1)"):
        return spellings.flag
    if kind in ("char(32)", "varchar(32)", "char(36)", "varchar(36)"):
        return spellings.text_or_uuid
    # The binlog drops the zero bytes at the end of a value of fixed length.
    if base == "binary":
        length = int(rest.partition(")")[0])
        return lambda value: spellings.bytes_or_uuid(value.ljust(length, b"\0"))
    if base == "uuid":
        return lambda value: (UUID(bytes=value.ljust(16, b"\0")),)
    if base in _AS_READ:
        return spellings.itself
    others: dict[str, spellings.Spell] = {
        "enum": _label,
        "decimal": spellings.decimal,
        "datetime": spellings.moment,
        "varbinary": spellings.bytes_or_uuid,
    }
    return others.get(base)


def _reader(column: Column) -> spellings.Spell | None:
    """None unless a query and the log spell the column's values alike."""
    if "VIRTUAL" in column.extra or column.kind.startswith("date"):
        return None
    return _spell(column.kind) if _PLAIN_COLLATION.match(column.collation) else None


def _label(value: str) -> tuple[str]:
    if not value:
        raise ValueError("The library gives an empty label for one that is not UTF-8")
    return (value,)


def _option(action: str) -> str:
    return f"{action} the [mysqld] section of my.cnf, and restart the server."


def _quote(identifier: str) -> str:
    return f"`{identifier.replace('`', '``')}`"


def _qualified(name: Name) -> str:
    return ".".join(map(_quote, name))


def _unquoted(text: str) -> list[str]:
    return [name[1:-1].replace("``", "`") for name in re.findall(_QUOTED, text)]
