"""Which paths are cached, and under which keys and tags."""

import re
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any, TypeAlias
from uuid import UUID

from asynccache import Cache, TagTemplate
from asynccache._entries import Address, Entries
from asynccache._support.durations import Duration
from asynccache.asgi._names import Keying, Names
from asynccache.asgi._page import PageCodec
from asynccache.asgi._patterns import Pattern
from asynccache.asgi._protocol import Scope, route_path
from asynccache.asgi._request import Request, digest
from asynccache.asgi._rule import Rule

Rules: TypeAlias = Mapping[str, Rule | Duration | None]

_CODEC = PageCodec()
_MOST_REMEMBERED = 4096
_LONGEST_REMEMBERED = 2048
_REMEMBER_UNSHAREABLE = 60.0


class Unshareable(dict[bytes, float]):
    """The pages whose last render in this process was for its own client, and until when.

    They go by the name in their address.
    """

    def note(self, address: Address) -> None:
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        self[address[0]] = time.monotonic() + _REMEMBER_UNSHAREABLE

    def has(self, address: Address) -> bool:
        return self.get(address[0], 0) > time.monotonic()

    def forget(self, address: Address) -> None:
        self.pop(address[0], None)


class Route:
    def __init__(
        self, pattern: Pattern, rule: Rule, names: Names, cache: Cache, loader: Callable[..., Any]
    ) -> None:
        """`names` has the middleware's options, which the rule's overrule."""
        self.name = pattern.source
        self.rule = rule
        self.keying = Keying(rule.names, names)
        self.entries = Entries(
            *(cache, self.name, loader, _CODEC, attrgetter("lifetime")),
            stale_on=rule.stale_on,
            soft_timeout=rule.soft_timeout,
            detach=rule.detach,
        )
        self.unshareable = Unshareable()
        self._match = pattern.match
        self._known: dict[Hashable, Address] = {}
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

    def address(self, request: Request, variant: str = "") -> Address:
        """Where the request's page is. That takes longer to work out than the rest of a hit."""
        identity = request.identity(), variant
        if address := self._known.get(identity):
            return address
        text, scope = ascii(identity), request.scope
        readings = self._readings(scope)
        tags = _with_prefixes(_render([self._path_tag], readings), scope)
        for reading in readings if self.rule.user else ():
            reading["user"] = request.user or ""
        tags += _render(self.rule.tags, readings)
        address = self.entries.address(f"page:{self.name}:{digest(text)}", tags)
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        if len(text) <= _LONGEST_REMEMBERED:
            self._known[identity] = address
        return address

    def path_tags(self, scope: Scope) -> list[str]:
        """The tags on every response for one path, whatever its host, query, user or variant."""
        return _with_prefixes(_render([self._path_tag], self._readings(scope)), scope)

    def _readings(self, scope: Scope) -> list[dict[str, str]]:
        """The path's parameters, in each combination of their spellings."""
        readings: list[dict[str, str]] = [{}]
        match = self._match(route_path(scope))
        for name, text in match.groupdict().items() if match else ():
            readings = [{**known, name: it} for known in readings for it in _spellings(text)]
        return readings


class Routes:
    """A route without parameters wins; of the others, the first that matches."""

    def __init__(self, rules: Rules, make: Callable[[Pattern, Rule], Route]) -> None:
        if not isinstance(rules, Mapping):
            raise TypeError('routes must map paths to rules, as in {"/products/{id}": 60}')
        self._exact: dict[str, Route | None] = {}
        self._patterns: list[tuple[Pattern, Route | None]] = []
        for source, rule in rules.items():
            pattern, route = Pattern(source), None
            if rule is not None:
                route = make(pattern, rule if isinstance(rule, Rule) else Rule(rule))
            if pattern.names:
                self._patterns.append((pattern, route))
            else:
                self._exact[source] = route

    def find(self, path: str) -> Route | None:
        if path in self._exact:
            return self._exact[path]
        for pattern, route in self._patterns:
            if pattern.match(path):
                return route
        return None


def _render(templates: list[TagTemplate], readings: list[dict[str, str]]) -> list[str]:
    return [tag for template in templates for it in readings if (tag := template.render(it))]


def _with_prefixes(tags: list[str], scope: Scope) -> list[str]:
    """A path's tags, and the same under its mount's prefix, with and without a proxy's part."""
    if not (root := scope.get("root_path")):
        return tags
    inner = root.removeprefix(scope.get("app_root_path", ""))
    prefixes = [f"page:{prefix}" for it in (root, inner) if (prefix := it.rstrip("/"))]
    mounted = [prefix + tag.removeprefix("page:") for prefix in prefixes for tag in tags]
    return tags + mounted + (prefixes if tags == ["page:/"] else [])


def _spellings(text: str) -> set[str]:
    """A parameter as it was sent, and as the application will spell it if it parses it.

    `/products/007` shows product 7, so invalidating `product:7` has to reach it.
    """
    found = {text}
    whole, _, fraction = text.strip().partition(".")
    if whole[-1:].isdigit() and not fraction.strip("0"):
        with suppress(ValueError):
            found.add(str(int(whole)))
    if len(text) >= 32:
        with suppress(ValueError):
            found.add(str(UUID(text)))
    return found
