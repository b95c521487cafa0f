"""Which paths are cached, for how long, and under which tags."""

import itertools
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import TypeAlias
from uuid import UUID

from asynccache import TagTemplate
from asynccache._support.durations import Duration, as_seconds
from asynccache.asgi._protocol import Namer

_LONGEST = timedelta(days=365).total_seconds()
_SEGMENT = re.compile(r"([^{}<>]*)(?:\{([A-Za-z_]\w*)(?::(\w+))?\}([^{}<>]*))?")
_CONVERTORS = {
    "str": "[^/]+",
    "int": "[0-9]+",
    "float": r"[0-9]+(?:\.[0-9]+)?",
    "uuid": "[0-9a-fA-F-]{32,36}",
    "path": ".*",
}


class Rule:
    """How one route is cached.

    Args:
        ttl: How long a response is fresh, at most. Its own `Cache-Control` may shorten that.
        stale_for: How long after expiry it is still served while one request renders a new one.
        tags: Templates over the path's parameters, and over `{user}` if there is a `user`.
        user: Names the authenticated user of an ASGI scope, or returns None. Each user then has
            entries of their own. It may be async.
    """

    def __init__(
        self,
        ttl: Duration,
        *,
        stale_for: Duration = 0,
        tags: Iterable[str] = (),
        user: Namer | None = None,
    ) -> None:
        self.ttl = _seconds("ttl", ttl)
        self.stale_for = _seconds("stale_for", stale_for)
        if not self.ttl:
            raise ValueError("ttl must be positive; to leave a route uncached, give it None")
        if isinstance(tags, str):
            raise TypeError("tags must be a list, not a bare string; put it in [brackets]")
        if user is not None and not callable(user):
            raise TypeError(f"user must be a function of the ASGI scope, not {type(user).__name__}")
        self.tags = [TagTemplate(tag) for tag in tags]
        self.user = user


Rules: TypeAlias = Mapping[str, Rule | Duration | None]


class Pattern:
    """A path with parameters, such as `/products/{id}`. It matches in linear time."""

    def __init__(self, source: str, *, typed: bool = True) -> None:
        """Unless `typed`, `{id:int}` also matches what a lenient parser accepts, such as `+7`."""
        if not isinstance(source, str) or not source.startswith("/") or "?" in source:
            raise ValueError(
                f"A route must be a path with no query, as in '/products/{{id}}', not {source!r}"
            )
        self.source = source
        self._typed = typed
        self.names: list[str] = []
        segments = source.split("/")
        parts = [self._compile(text, at == len(segments)) for at, text in enumerate(segments, 1)]
        self.match = re.compile("/".join(parts), re.DOTALL).fullmatch

    def _compile(self, segment: str, last: bool) -> str:
        if not (parsed := _SEGMENT.fullmatch(segment)):
            raise ValueError(
                f"In the route {self.source!r}, write a parameter as {{id}} or {{id:int}}, "
                "with at most one between two slashes"
            )
        before, name, kind, after = parsed.groups()
        if not name:
            return re.escape(before)
        if name in self.names:
            raise ValueError(f"The route {self.source!r} names {name!r} twice")
        if (kind or "str") not in _CONVERTORS or (kind == "path" and not last):
            raise ValueError(
                f"In the route {self.source!r}, the type of {name!r} must be str, int, float or "
                "uuid, or in the last segment, path"
            )
        self.names.append(name)
        value = _CONVERTORS[kind if kind == "path" or (kind and self._typed) else "str"]
        return f"{re.escape(before)}(?P<{name}>{value}){re.escape(after)}"


class Route:
    def __init__(self, pattern: Pattern, rule: Rule) -> None:
        self.name = pattern.source
        self.rule = rule
        self._path_tag = TagTemplate("page:" + re.sub(r":\w+\}", "}", pattern.source))
        known = pattern.names + ["user"] * (rule.user is not None)
        if known.count("user") > 1:
            raise ValueError(f"The route {self.name!r} has a user function; rename its {{user}}")
        for tag in rule.tags:
            if unknown := set(tag.fields) - set(known):
                raise ValueError(
                    f"The tag {tag.source!r} names {min(unknown)!r}, which is not a parameter of "
                    f"the route {self.name!r}"
                )

    def path_tags(self, parameters: Mapping[str, str]) -> list[str]:
        """The tags on every response for one path, whatever its host, query, user or variant."""
        return _render([self._path_tag], {name: _spellings(v) for name, v in parameters.items()})

    def tags(self, parameters: Mapping[str, str], user: str | None) -> list[str]:
        values = {"user": [user or ""]} | {name: _spellings(v) for name, v in parameters.items()}
        return _render([self._path_tag, *self.rule.tags], values)


class Routes:
    """A route without parameters wins; of the others, the first that matches."""

    def __init__(self, rules: Rules) -> None:
        if not isinstance(rules, Mapping):
            raise TypeError('routes must map paths to rules, as in {"/products/{id}": 60}')
        self._exact: dict[str, Route | None] = {}
        self._patterns: list[tuple[Pattern, Route | None]] = []
        for source, rule in rules.items():
            pattern, route = Pattern(source), None
            if rule is not None:
                route = Route(pattern, rule if isinstance(rule, Rule) else Rule(rule))
            if pattern.names:
                self._patterns.append((pattern, route))
            else:
                self._exact[source] = route

    def find(self, path: str) -> tuple[Route | None, dict[str, str]]:
        if path in self._exact:
            return self._exact[path], {}
        for pattern, route in self._patterns:
            if match := pattern.match(path):
                return route, match.groupdict()
        return None, {}


def _render(templates: list[TagTemplate], values: Mapping[str, list[str]]) -> list[str]:
    tags = (
        template.render(dict(zip(template.fields, choice, strict=True)))
        for template in templates
        for choice in itertools.product(*(values[name] for name in template.fields))
    )
    return [tag for tag in tags if tag]


def _spellings(text: str) -> list[str]:
    """A parameter as it was sent, and as the application will spell it if it parses it.

    `/products/007` shows product 7, so invalidating `product:7` has to reach it.
    """
    found = {text}
    whole, _, fraction = text.strip().partition(".")
    if not fraction.strip("0"):
        with suppress(ValueError):
            found.add(str(int(whole)))
    if len(text) >= 32:
        with suppress(ValueError):
            found.add(str(UUID(text)))
    return list(found)


def _seconds(name: str, value: object) -> float:
    seconds = as_seconds(name, value)
    if not 0 <= seconds <= _LONGEST:  # Clients choose the URLs, so every entry has to expire.
        raise ValueError(f"{name} must be between zero and a year, not {value}")
    return seconds
