"""What a URL says: where Redis is, and how to connect. No message here repeats a password."""

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from redis.asyncio.connection import AbstractConnection, Connection, parse_url
from redis.exceptions import RedisError

_OURS = {"protocol": 2, "socket_timeout": None, "socket_connect_timeout": None}
"""Deadlines are kept by `IoTimeout`, and messages are read as RESP2 arrays."""

_MANY = re.compile(r"(rediss?)\+(sentinel|cluster)://([^/?#]*@)?([^/?#]*)([^?]*)(\?.*)?", re.I)
_FORMS = {
    "sentinel": "redis+sentinel://user:password@host1:26379,host2:26379/service/0",
    "cluster": "redis+cluster://user:password@host1:6379,host2:6379",
}
_STRAY = re.compile(r"#|^redis[^/]*//[^/?]*[/?].*@", re.I | re.S)
"""What a password with a raw `#`, `/` or `?` leaves behind. Its start would pass for the host."""
_TLS_FILES = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")


class Endpoint:
    """One server, and redis-py connections to it."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = {"host": "localhost", "port": 6379} if "path" not in settings else {}
        self.settings |= settings
        self.host: str = str(self.settings.get("host", ""))
        self.address = str(settings.get("path") or f"{self.host}:{self.settings['port']}")

    def at(self, host: str, port: int) -> "Endpoint":
        """Another server, with the same credentials and TLS settings."""
        return Endpoint({**self.settings, "host": host, "port": port})

    async def locate(self) -> "Endpoint":
        """For those that ask where to connect: this server does not move."""
        return self

    def connection(self) -> AbstractConnection:
        settings: dict[str, Any] = {**self.settings, **_OURS}
        return _abrupt(settings.pop("connection_class", Connection))(**settings)


@functools.cache
def _abrupt(kind: Any) -> type[AbstractConnection]:
    """Drops its socket if the login fails or is cancelled. A TLS goodbye can outlast the loop."""

    class Abrupt(kind):  # type: ignore[misc]
        async def disconnect(self, *args: Any, **kwargs: Any) -> None:
            if self._writer:
                self._writer.transport.abort()
            await super().disconnect(*args, **kwargs)

    return Abrupt


@dataclass(frozen=True)
class Target:
    kind: Literal["single", "sentinel", "cluster"]
    endpoint: Endpoint
    """The server, or the pattern for those that the seeds tell of."""
    db: int
    seeds: tuple[Endpoint, ...] = ()
    service: str = ""


def parse_target(url: str, options: Mapping[str, Any]) -> Target:
    if _STRAY.search(url):
        raise ValueError(
            "The Redis URL is malformed: it has a # or a misplaced @. Percent-encode special "
            "characters in a password or option, as urllib.parse.quote(text, safe='') does."
        )
    if not (many := _MANY.fullmatch(url)):
        endpoint = Endpoint(_settings(url, options))
        return Target("single", endpoint, _check(endpoint))

    scheme, kind, user, hosts, path, query = many.groups("")
    kind = kind.lower()
    steps = path.strip("/").split("/")
    service, db = (steps[0], "/".join(steps[1:])) if kind == "sentinel" else ("", "/".join(steps))
    try:
        seeds = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
        places = [(s.hostname, s.port or (26379 if service else 6379)) for s in seeds]
    except ValueError:
        places = []
    well_formed = service and re.fullmatch(r"\d*", db) if kind == "sentinel" else db in ("", "0")
    if not (well_formed and places and all(host for host, _ in places)):
        raise ValueError(
            f"The Redis URL is malformed. Write {_FORMS[kind]}, "
            "with special characters in the password percent-encoded."
        )
    settings = _settings(f"{scheme.lower()}://{user}host/{db}{query}", options)
    own = {}
    if kind == "sentinel":  # Sentinels have users of their own, and no databases.
        own = {name: settings.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        own |= {"db": 0, "credential_provider": None}
    endpoint, seed = Endpoint(settings), Endpoint(settings | own)
    found = tuple(seed.at(str(host), port) for host, port in dict.fromkeys(places))
    return Target(
        "sentinel" if service else "cluster", endpoint, _check(endpoint), found, unquote(service)
    )


def _settings(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    try:
        parts = urlsplit(url)
        several = "," in parts.netloc.rpartition("@")[2]
        settings: dict[str, Any] = {} if several else {**parse_url(url), **options}
    except ValueError as error:
        detail = str(error) if "connection URL" in str(error) else "Its host or port is bad."
        raise ValueError(
            f"The Redis URL is malformed. {detail} Write redis://user:password@host:6379/0, "
            "with special characters in the password percent-encoded."
        ) from None
    if parts.scheme == "unix":
        if not parts.path or parts.hostname not in (None, "localhost"):
            raise ValueError("A unix:// URL needs an absolute path, as in unix:///run/redis.sock")
    elif several:
        raise ValueError(
            "A URL with several hosts starts with redis+sentinel:// or redis+cluster://"
        )
    elif not parts.hostname or not re.fullmatch(r"/?\d*/?", parts.path):
        raise ValueError(
            "A Redis URL needs a host and may end in a database number, as in "
            "redis://host:6379/0. Percent-encode special characters in a password."
        )
    return settings


def _check(endpoint: Endpoint) -> int:
    """Have redis-py check the settings. Returns the database number."""
    for name, value in endpoint.settings.items():
        if name.startswith("sentinel_") and name[9:] in ("username", "password"):
            raise ValueError(f"{name} is only for a redis+sentinel:// URL")
        if name.startswith("ssl") and "connection_class" not in endpoint.settings:
            raise ValueError(f"{name} is set, but the URL asks for no TLS. Start it with rediss")
        if name in _TLS_FILES and value and not os.path.exists(str(value)):
            raise ValueError(f"{name} names a file that does not exist")
    try:
        return int(endpoint.connection().db)
    except (TypeError, ValueError, RedisError) as error:
        raise ValueError(f"The URL or redis_options has a bad setting: {error}") from None
