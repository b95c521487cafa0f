"""Where a redis-py client or pool points. Only its settings are read, never its connections."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeAlias

import redis
import redis.asyncio
import redis.asyncio.sentinel
import redis.sentinel
from redis.asyncio import Connection, SSLConnection, UnixDomainSocketConnection

from asynccache._redis.endpoint import Endpoint, Target
from asynccache._redis.settings import connection_settings

_Cluster: TypeAlias = redis.asyncio.RedisCluster | redis.RedisCluster
_Pool: TypeAlias = redis.asyncio.ConnectionPool | redis.ConnectionPool
Client: TypeAlias = redis.asyncio.Redis | redis.Redis | _Cluster | _Pool

_CLASSES: dict[type, type] = {
    Connection: Connection,
    redis.Connection: Connection,
    redis.sentinel.SentinelManagedConnection: Connection,
    redis.asyncio.sentinel.SentinelManagedConnection: Connection,
    SSLConnection: SSLConnection,
    redis.SSLConnection: SSLConnection,
    redis.sentinel.SentinelManagedSSLConnection: SSLConnection,
    redis.asyncio.sentinel.SentinelManagedSSLConnection: SSLConnection,
    UnixDomainSocketConnection: UnixDomainSocketConnection,
    redis.UnixDomainSocketConnection: UnixDomainSocketConnection,
}
_TAKEN = {
    *("host", "port", "path", "db", "client_name", "socket_type", "socket_keepalive"),
    *("username", "password", "credential_provider", "encoding", "encoding_errors"),
}
"""With the TLS options. The rest is about replies, retries and pooling."""

_CHECKS_HOST_NAMES = all(
    inspect.signature(kind.__init__).parameters["ssl_check_hostname"].default
    for kind in (redis.asyncio.Redis, redis.asyncio.RedisCluster)
)
"""Whether this redis-py does by default. If not, a client's False is not its user's choice."""


def read_client(client: Client, options: Mapping[str, Any]) -> Target:
    if isinstance(client, _Cluster):
        return _cluster(client, options)
    pool: Any = client if isinstance(client, _Pool) else client.connection_pool
    if hasattr(pool, "sentinel_manager"):
        return _sentinel(pool, options)
    return Target("single", _endpoint(pool, options))


def _sentinel(pool: Any, options: Mapping[str, Any]) -> Target:
    manager, options = pool.sentinel_manager, dict(options)
    if getattr(manager, "_force_master_ip", None):
        raise _unsupported("force_master_ip", "Have the Sentinels announce a reachable address")
    if not manager.sentinels:
        raise ValueError("The client's Sentinel lists no servers")
    login = {
        name: options.pop(f"sentinel_{name}")
        for name in ("username", "password")
        if f"sentinel_{name}" in options
    }
    tls = {name: value for name, value in options.items() if name.startswith("ssl_")}
    seeds = tuple(
        _endpoint(
            each, login | (tls if _CLASSES.get(each.connection_class) is SSLConnection else {})
        )
        for each in (sentinel.connection_pool for sentinel in manager.sentinels)
    )
    return Target("sentinel", _endpoint(pool, options), seeds, pool.service_name)


def _cluster(client: Any, options: Mapping[str, Any]) -> Target:
    manager, given = client.nodes_manager, client.get_connection_kwargs()
    if manager.address_remap:
        raise _unsupported("address_remap", "Have the nodes announce reachable addresses")
    kind = given.get("connection_class") or (SSLConnection if given.get("ssl") else Connection)
    endpoint = Endpoint(connection_settings(_taken(kind, given), options))
    # Once it has connected, the manager lists the nodes that it found in place of those given.
    nodes = getattr(client, "startup_nodes", None) or list(manager.startup_nodes.values())
    return Target("cluster", endpoint, tuple(endpoint.at(n.host, int(n.port)) for n in nodes))


def _endpoint(pool: Any, options: Mapping[str, Any]) -> Endpoint:
    settings = _taken(pool.connection_class, pool.connection_kwargs)
    if log_in := pool.connection_kwargs.get("redis_connect_func"):
        if not inspect.iscoroutinefunction(log_in):
            raise _unsupported("synchronous redis_connect_func", "Pass a redis.asyncio client")
        settings["redis_connect_func"] = log_in
    return Endpoint(connection_settings(settings, options))


def _taken(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    if kind not in _CLASSES:  # A fake's settings name a real server, which is not what was meant.
        raise _unsupported(
            f"connection_class, {getattr(kind, '__name__', type(kind).__name__)}",
            'In tests, write Cache("memory://"). For a class that opens a real socket, write '
            'Cache(url, redis_options={"connection_class": ...})',
        )
    tls = _CLASSES[kind] is SSLConnection
    settings = {
        name: value
        for name, value in given.items()
        if (name in _TAKEN and value is not None) or (tls and name.startswith("ssl_"))
    }
    if isinstance(keepalive := given.get("socket_keepalive_options"), Mapping):
        settings["socket_keepalive_options"] = dict(keepalive)
    if not _CHECKS_HOST_NAMES:
        settings.pop("ssl_check_hostname", None)
    return settings | {"connection_class": _CLASSES[kind]}


def _unsupported(setting: str, fix: str) -> ValueError:
    return ValueError(f"A cache cannot connect with this client's {setting}. {fix}.")
