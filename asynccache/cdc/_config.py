"""The TOML file. A mistake in it is reported with the file, the key and the fix."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import Formatter
from typing import Any, Literal, NoReturn, TypeVar
from urllib.parse import urlsplit

from asynccache import Cache, CacheError, KeyTemplate, TagTemplate
from asynccache.cdc._errors import ConfigError
from asynccache.cdc._rules import Rule
from asynccache.cdc._source import suggestion

T = TypeVar("T", bound=KeyTemplate)
Kind = Literal["mysql", "postgres"]

_MOST_CHARACTERS = 2**20

_KINDS: dict[str, Kind] = {
    "mysql": "mysql",
    "mariadb": "mysql",
    "postgres": "postgres",
    "postgresql": "postgres",
}
_ADDRESS = ("url", "url_env", "password_env")
_LIST = 'tables = ["products", "orders"]'


@dataclass(frozen=True)
class Database:
    kind: Kind
    url: str = field(repr=False)
    password: str | None = field(repr=False)
    origin: str
    """The file and key that gave the URL, for messages."""


@dataclass(frozen=True)
class Config:
    """A checked config file, from `load_config`."""

    path: Path
    name: str
    database: Database
    rules: tuple[Rule, ...]
    patterns: tuple[Rule, ...]
    """Rules with a `*` in the table's name."""
    excluded: tuple[str, ...]
    _cache: Mapping[str, Any] | None = field(repr=False)

    @property
    def server_name(self) -> str:
        """The name of the worker's slot, publication and lock in the database."""
        return f"asynccache_{self.name}"

    def cache(self) -> Cache:
        """A new `Cache`, as the `[cache]` section describes it."""
        if self._cache is None:
            raise ConfigError(
                f"{self.path}: cache: is missing. Add a [cache] section with the url and "
                "namespace that the application uses."
            )
        return Cache(**self._cache)


def load_config(path: str | os.PathLike[str]) -> Config:
    """Read and check a config file. Raises `ConfigError`."""
    path = Path(path)
    top = _Section(path, "", _parse(path))
    top.allow("name", "cache", "database", "tables")
    name = top.required("name", 'name = "shop", above the first [section]')
    if not re.fullmatch("[a-z0-9_]{1,40}", name):
        top.fail("name", 'must be at most 40 of a-z, 0-9 and _, as in name = "shop".')
    section = top.section("database", "[database]")
    database = _database(section)
    plain = _plain_rule(section, database.kind)
    if isinstance(top.values.get("tables"), list | str):
        top.fail("tables", f"must be sections. A list goes under [database]: {_LIST}.")
    rules = {}
    if "tables" in top.values:
        tables = top.section("tables", "[tables.products]")
        rules = {rule.table: rule for rule in _rules(tables, database.kind, plain)}
    patterns = []
    for table in section.table_names("tables"):
        if "*" in table:
            patterns.append(replace(plain, table=table))
        else:
            rules.setdefault(table, replace(plain, table=table))
    if not rules and not patterns:
        top.fail("tables", f"none is given. Add {_LIST} to [database], or [tables.products].")
    excluded = section.table_names("exclude")
    if excluded and not patterns:
        section.fail("exclude", 'applies only to patterns, as in tables = ["*"]. Remove it.')
    for table in rules.keys() & excluded:
        section.fail("exclude", f"has {table}, which is also listed by name. Remove one.")
    cache = _cache(top.section("cache", "[cache]")) if "cache" in top.values else None
    return Config(path, name, database, tuple(rules.values()), tuple(patterns), excluded, cache)


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
        if len(text) > _MOST_CHARACTERS:
            raise ConfigError(f"{path}: is over 1 MiB, too large for a config. Check the path.")
        return tomllib.loads(text)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(
            f"{path}: is not valid TOML: {error}. Each line is a [section] or key = value, with "
            'text in straight "quotes" and no non-breaking spaces.'
        ) from None


@dataclass(frozen=True)
class _Section:
    path: Path
    prefix: str
    values: dict[str, Any]

    def where(self, key: str) -> str:
        return f"{self.path}: {self.prefix}{key}"

    def fail(self, key: str, message: str) -> NoReturn:
        raise ConfigError(f"{self.where(key)}: {message}") from None

    def allow(self, *known: str) -> None:
        for key in self.values:
            if key == "name" and key not in known:
                self.fail(key, "belongs at the top of the file, above the first [section].")
            if key in ("tables", "exclude") and key not in known:
                self.fail(key, "belongs in the [database] section. Move it there.")
            if key not in known:
                hint = suggestion(key, known)
                self.fail(key, f"is not a setting.{hint} Here they are: {', '.join(known)}.")

    def section(self, key: str, example: str) -> "_Section":
        if key not in self.values:
            self.fail(key, f"is missing. Add a section {example}.")
        if not isinstance(self.values[key], dict):
            self.fail(key, f"must be a section, in single brackets: {example}.")
        return _Section(self.path, f"{self.prefix}{key}.", self.values[key])

    def text(self, key: str) -> str | None:
        return self.tidy(key, self.values[key]) if key in self.values else None

    def tidy(self, key: str, value: object) -> str:
        if not isinstance(value, str) or not value:
            self.fail(key, 'must be text in "quotes", and not empty.')
        if value != value.strip() or not value.isprintable():
            self.fail(key, "has a space at one end, or an invisible character. Remove it.")
        return value

    def required(self, key: str, example: str) -> str:
        return self.text(key) or self.fail(key, f"is missing. Add it, as in {example}.")

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values.get(key, default)
        return value if isinstance(value, bool) else self.fail(key, "must be true or false.")

    def texts(self, key: str, example: str) -> tuple[str, ...]:
        if not isinstance(values := self.values.get(key, []), list):
            self.fail(key, f"must be a list in brackets, as in {key} = [{example}].")
        return tuple(self.tidy(key, value) for value in values)

    def table_names(self, key: str) -> tuple[str, ...]:
        names = self.texts(key, example := '"products", "sales.*"')
        for name in names:
            if "," in name:
                self.fail(key, f"each name needs its own quotes, as in {key} = [{example}].")
            if "*" in name.rpartition(".")[0]:
                self.fail(key, f'{name}: a schema cannot have a *. List each, as in "sales.*".')
        return names

    def from_environment(self, key: str) -> str | None:
        if (variable := self.text(key)) is None:
            return None
        if value := os.environ.get(variable):
            return value
        message = f"the environment variable {variable} is empty or not set. Set it."
        if not re.fullmatch("[A-Z_][A-Z0-9_]*", variable):  # It may be the secret itself.
            message = f'must name an environment variable that is set, as in {key} = "SECRET".'
        return self.fail(key, message)

    def url(self, example: str) -> tuple[str, str]:
        """The key that gives the URL, and the URL."""
        if "url" in self.values and "url_env" in self.values:
            self.fail("url_env", "cannot be used together with url. Remove one.")
        if url := self.from_environment("url_env"):
            return "url_env", url.strip()
        url = self.required("url", f'url = "{example}"')
        if "${" in url or url.startswith("$"):
            self.fail("url", "variables are not expanded. Name one in url_env or password_env.")
        return "url", url


def _database(section: _Section) -> Database:
    section.allow(*_ADDRESS, "tables", "exclude", "trust_primary_key")
    key, url = section.url("postgresql://user@host/database")
    scheme, _, rest = url.partition("://")
    scheme = scheme.partition("+")[0].lower()  # SQLAlchemy's URLs also name a driver.
    if scheme not in _KINDS:
        section.fail(key, "must start with postgresql://, mysql:// or mariadb://.")
    try:
        parts = urlsplit(url := f"{scheme}://{rest}")
        garbled = "#" in url or "@" in parts.path or parts.netloc.count("@") > 1
        garbled |= "@" in parts.query and not parts.path
    except ValueError:
        garbled = True
    if garbled:
        section.fail(key, "is malformed. Percent-encode the password, or use password_env.")
    password = section.from_environment("password_env")
    if password and parts.password:
        section.fail("password_env", "cannot be used with a password in the URL. Remove one.")
    return Database(_KINDS[scheme], url, password, section.where(key))


def _cache(section: _Section) -> dict[str, Any]:
    section.allow(*_ADDRESS, "namespace", "redis_timeout", "trust_replicas")
    key, url = section.url("redis://localhost:6379/0")
    if re.match(r"\W*memory:", url, re.IGNORECASE):
        section.fail(key, "memory:// is private to one process. Use the application's Redis URL.")
    options = {
        "namespace": section.required("namespace", 'namespace = "cache", like the application'),
        "redis_timeout": section.values.get("redis_timeout", 1),
        "trust_replicas": section.flag("trust_replicas"),
    }
    password = section.from_environment("password_env")
    address = {"url": url, "redis_options": {"password": password} if password else None}
    trials: dict[str, Any] = {name: {name: value} for name, value in options.items()}
    for name, arguments in (trials | {key: address}).items():
        try:
            Cache(**arguments)  # It checks its options, and connects only when used.
        except (TypeError, ValueError, CacheError) as error:
            section.fail(name, str(error))
    return options | address


def _plain_rule(database: _Section, kind: Kind) -> Rule:
    """The rule of a table with no settings of its own."""
    if kind == "mysql" and "trust_primary_key" in database.values:
        database.fail("trust_primary_key", "is only for PostgreSQL. Remove it.")
    return Rule("", follow_cascades=True, trust_primary_key=database.flag("trust_primary_key"))


def _rules(tables: _Section, kind: Kind, plain: Rule) -> Iterator[Rule]:
    for name in tables.values:
        if isinstance(tables.values[name], list) and not any(
            isinstance(item, dict) for item in tables.values[name]
        ):
            tables.fail(name, f"must be a section. A list goes under [database]: {_LIST}.")
        section = tables.section(name, "[tables.products]")
        # TOML reads [tables.sales.orders] as a section within a section.
        if section.values and all(isinstance(inner, dict) for inner in section.values.values()):
            for inner in section.values:
                if f"{name}.{inner}" in tables.values:
                    section.fail(inner, "is given twice. Merge the two sections.")
                yield _rule(f"{name}.{inner}", section.section(inner, ""), kind, plain)
        else:
            yield _rule(name, section, kind, plain)


def _rule(table: str, section: _Section, kind: Kind, plain: Rule) -> Rule:
    flag = "follow_cascades" if kind == "mysql" else "trust_primary_key"
    section.allow("keys", "tags", "table_tag", flag)
    keys, tags = _templates(section, "keys", KeyTemplate), _templates(section, "tags", TagTemplate)
    if "*" in table:
        raise ConfigError(
            f"{section.where('').removesuffix('.')}: a section is for one table. "
            f'A pattern goes under [database]: tables = ["{table}"].'
        )
    table_tag = section.text("table_tag")
    if table_tag and not (keys or tags):
        section.fail(
            "table_tag",
            f'does nothing for single rows. Add keys, or use tags = ["{table_tag}"] instead.',
        )
    if table_tag and "{" in table_tag:
        section.fail("table_tag", "stands for every row, so it can have no {field}. Use tags.")
    # A cascade invalidates the whole table, which with templates may clear the namespace.
    follow_cascades = section.flag("follow_cascades", default=not (keys or tags))
    trust_primary_key = section.flag("trust_primary_key", default=plain.trust_primary_key)
    return Rule(table, keys, tags, table_tag, follow_cascades, trust_primary_key)


def _templates(section: _Section, key: str, kind: type[T]) -> tuple[T, ...]:
    templates = []
    for source in section.texts(key, '"product:{id}"'):
        try:
            templates.append(kind(source))
        except ValueError as error:
            section.fail(key, str(error))
        for _, path, _, _ in Formatter().parse(source):
            if path and "." in path:
                section.fail(key, f"{{{path}}} is not a column. Put the column's name in braces.")
    return tuple(templates)
