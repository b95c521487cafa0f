"""Where Redis is, and how to connect. No message here repeats a password."""

import asyncio
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from redis.asyncio.connection import AbstractConnection, UnixDomainSocketConnection
from redis.exceptions import RedisError

_OURS = {"protocol": 2, "socket_timeout": None, "socket_connect_timeout": None}
"""Deadlines are kept by `IoTimeout`, and messages are read as RESP2 arrays."""


class Endpoint:
    """One server, and redis-py connections to it."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """`settings` come from `connection_settings`."""
        place = {} if "path" in settings else {"host": "localhost", "port": 6379}
        self.settings: dict[str, Any] = {**place, **settings}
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
        return _abrupt(settings.pop("connection_class"))(**settings)

    def check(self) -> None:
        """Have redis-py check the settings."""
        for name in ("sentinel_username", "sentinel_password"):
            if name in self.settings:
                raise ValueError(f"{name} is only for a redis+sentinel:// URL")
        try:
            int(self.connection().db)
        except (TypeError, ValueError, RedisError) as error:
            raise ValueError(f"The URL or redis_options has a bad setting: {error}") from None


class _UnixConnection(UnixDomainSocketConnection):
    async def _connect(self) -> None:
        """Only connect. Older redis-py also logs in here, and reports a refusal as an outage."""
        self._reader, self._writer = await asyncio.open_unix_connection(self.path)


@functools.cache
def _abrupt(kind: Any) -> type[AbstractConnection]:
    """Drops its socket if the login fails or is cancelled. A TLS goodbye can outlast the loop."""
    base: Any = _UnixConnection if kind is UnixDomainSocketConnection else kind

    class Abrupt(base):  # type: ignore[misc]
        async def connect(self) -> None:
            try:
                await super().connect()
            except BaseException:
                await self.disconnect(nowait=True)
                raise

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
    seeds: tuple[Endpoint, ...] = ()
    service: str = ""

    def __post_init__(self) -> None:
        for endpoint in (self.endpoint, *self.seeds):
            endpoint.check()

    @property
    def db(self) -> int:
        return int(self.endpoint.settings.get("db", 0))
