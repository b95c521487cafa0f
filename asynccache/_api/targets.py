"""What a cache is pointed at: a URL, something that holds one, or a redis-py client."""

import re
from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias, runtime_checkable

from asynccache._redis.clients import Client, read_client
from asynccache._redis.endpoint import Target
from asynccache._redis.urls import parse_redis_url
from asynccache._store.memory.url import InMemory, parse_memory_url


@runtime_checkable
class Dsn(Protocol):
    """Such as pydantic's `RedisDsn`."""

    def unicode_string(self) -> str: ...


@runtime_checkable
class Secret(Protocol):
    """Such as pydantic's `SecretStr`."""

    def get_secret_value(self) -> str | Dsn: ...


Url: TypeAlias = str | Dsn | Secret | Client


def check_url(url: Url, redis_options: Mapping[str, Any] | None) -> Target | InMemory:
    if isinstance(url, Client):
        return read_client(url, redis_options or {})
    text = _text_of(url.get_secret_value() if isinstance(url, Secret) else url)
    text = text.removeprefix("\ufeff").strip()
    if quoted := re.fullmatch(r"""(["'])(.*)\1""", text):  # As `docker --env-file` leaves them.
        text = quoted[2].strip()
    if not text:
        raise ValueError("url must not be empty. If it comes from a variable, check that it is set")
    if text.lower().startswith("memory://"):
        return parse_memory_url(text)
    return parse_redis_url(text, redis_options or {})


def _text_of(url: object) -> str:
    if isinstance(url, str):
        return url
    if re.match(r"[\w+]+://", text := str(url)):  # The URL class of any library.
        return text
    hint = '. Pass sentinel.master_for("service")' if hasattr(url, "master_for") else ""
    raise TypeError(
        f"url must be a str, a RedisDsn, or a redis-py client or pool, not {type(url).__name__}"
        + hint
    )
