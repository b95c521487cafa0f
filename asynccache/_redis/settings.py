"""Turning connection options, as people write them, into what redis-py's connections take."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from redis.asyncio.connection import (
    URL_QUERY_ARGUMENT_PARSERS,
    Connection,
    SSLConnection,
    UnixDomainSocketConnection,
)

_IGNORED = {
    # Pools, of redis-py and others. A cache keeps a few connections of its own.
    *("max_connections", "min_connections", "timeout", "pool_timeout", "pool_size", "queue_class"),
    *("single_connection_client", "auto_close_connection_pool", "check_connection"),
    # Replies, deadlines and retries, which the cache handles itself.
    *("protocol", "decode_responses", "legacy_responses", "parser_class"),
    *("socket_timeout", "socket_connect_timeout", "connect_timeout", "health_check_interval"),
    *("retry", "retry_on_timeout", "retry_on_error", "maint_notifications_config"),
    # Routing: a cache uses only primaries.
    *("is_master", "read_from_replicas", "load_balancing_strategy", "reinitialize_steps"),
    *("require_full_coverage", "skip_full_coverage_check", "dynamic_startup_nodes"),
    *("cluster_error_retry_attempts", "connection_error_retry_attempts"),
    # Of Celery and ioredis, with which a URL is often shared.
    *("visibility_timeout", "family"),
}
_SYNONYMS = {"tls": "ssl", "virtual_host": "db"}
_TLS_FILES = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")

_YES, _NO = ("true", "t", "yes", "y", "on", "1"), ("false", "f", "no", "n", "off", "0")
_VERIFY_MODES = {
    **dict.fromkeys(("none", "0", "false"), "none"),
    **dict.fromkeys(("optional", "1"), "optional"),
    **dict.fromkeys(("required", "2", "true"), "required"),
}


def _flag(text: str) -> bool:
    if (word := text.strip().lower()) not in _YES + _NO:
        raise ValueError
    return word in _YES


_PARSERS: dict[str, Callable[[str], object]] = {
    **URL_QUERY_ARGUMENT_PARSERS,
    **dict.fromkeys(("port", "socket_read_size", "ssl_min_version"), int),
    **dict.fromkeys(("ssl", "ssl_check_hostname"), _flag),
}


def connection_settings(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for a connection, and its `connection_class`. Later layers win."""
    given = {_SYNONYMS.get(name, name): value for each in layers for name, value in each.items()}
    settings = {name: _parsed(name, value) for name, value in given.items() if name not in _IGNORED}
    wants_tls = settings.pop("ssl", None)
    kind = settings.setdefault("connection_class", Connection)
    if not isinstance(kind, type):
        raise ValueError("connection_class must be a class, given in redis_options and not the URL")
    if wants_tls and kind is Connection:
        kind = settings["connection_class"] = SSLConnection
    has_tls = issubclass(kind, SSLConnection)
    if wants_tls is not None and bool(wants_tls) != has_tls:
        raise ValueError(
            f"ssl is {bool(wants_tls)}, but the URL or client is for "
            f"{'TLS' if has_tls else 'a connection without TLS'}. Remove ssl, or change the other."
        )
    if not has_tls and kind not in (Connection, UnixDomainSocketConnection):
        return settings  # The user's own class, which knows what it takes.
    tls = {name: settings.pop(name) for name in list(settings) if name.startswith("ssl_")}
    if has_tls:
        return settings | _verified(tls)
    if wants_tls is None:
        # An option that only relaxes TLS is often given whatever the URL, as for Heroku.
        for name, value in tls.items():
            if value and (name, value) != ("ssl_cert_reqs", "none"):
                raise ValueError(
                    f"{name} is set, but the URL asks for no TLS. Start it with rediss"
                )
    return settings


def _parsed(name: str, value: Any) -> Any:
    if name == "ssl_cert_reqs":  # As text, the only form that every redis-py understands.
        word = str(getattr(value, "name", value)).strip().lower().rpartition("cert_")[2]
        if word not in _VERIFY_MODES:
            raise ValueError(
                "ssl_cert_reqs, in the URL or redis_options, must be required, optional or none"
            )
        return _VERIFY_MODES[word]
    if not (isinstance(value, str) and (parse := _PARSERS.get(name))):
        return value
    try:
        return parse(value)
    except (TypeError, ValueError):
        hint = {_flag: ": write true or false", int: ": write a whole number"}.get(parse, "")
        raise ValueError(f"The URL or redis_options has a bad value for {name!r}{hint}") from None


def _verified(options: Mapping[str, Any]) -> dict[str, Any]:
    """TLS options that mean the same on every redis-py. Before 6 it checks no host name."""
    tls = {name: value for name, value in options.items() if value}
    for name in _TLS_FILES:
        if name in tls and not os.path.exists(str(tls[name])):
            raise ValueError(f"{name} names a file that does not exist")
    if "ssl_certfile" in tls:
        tls.setdefault("ssl_keyfile", tls["ssl_certfile"])
    declined = options.get("ssl_check_hostname") in (False, 0)
    tls["ssl_check_hostname"] = not declined and tls.get("ssl_cert_reqs") != "none"
    return tls
