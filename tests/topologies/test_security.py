"""TLS, passwords, ACL users and Unix sockets."""

import asyncio
import logging
import tempfile
from pathlib import Path
from urllib.parse import quote

import pytest
import redis.asyncio
from redis.credentials import CredentialProvider

from asynccache import Misconfigured
from tests.helpers import Origin, cached_row, copied, running, sleeping, soon, state, until
from tests.support.servers import HOST
from tests.support.topologies import wait_for
from tests.topologies.secured import PASSWORD, SENTINEL_PASSWORD, make_certificate, start_secured

KINDS = ["tls", "unix", "sentinel", "cluster"]


@pytest.fixture(scope="module")
def secured():
    # A socket's path must be short, which pytest's directories are not.
    with tempfile.TemporaryDirectory() as directory, start_secured(Path(directory)) as secured:
        yield secured


@pytest.fixture
def url():
    return None


@pytest.fixture(autouse=True)
def no_secret_is_logged(caplog):
    caplog.set_level(logging.DEBUG, "asynccache")
    yield
    assert "s3cret" not in "".join(map(logging.Formatter().format, caplog.get_records("call")))


@pytest.fixture
def connect(secured, make_cache):
    def connect(kind, password=PASSWORD, extra=None, namespace="shop", host=HOST, **options):
        login = f"app:{quote(password, safe='')}@" if password else ""
        watcher = f"sentinel_username=watcher&sentinel_password={SENTINEL_PASSWORD}"
        url = {
            "tls": f"rediss://{login}{host}:{secured.primary}/1",
            "unix": f"unix://{login}{secured.socket}?db=2",
            "sentinel": f"rediss+sentinel://{login}{host}:{secured.sentinel}/main/3?{watcher}",
            "cluster": f"rediss+cluster://{login}{host}:{secured.nodes[0]}",
        }[kind]
        settings = ({} if kind == "unix" else secured.tls) | (extra or {})
        return make_cache(url, namespace=namespace, redis_options=settings, **options)

    return connect


@pytest.mark.parametrize("kind", KINDS)
async def test_the_documented_user_can_use_every_feature(secured, connect, kind, caplog):
    for admin in secured.admins.values():
        admin.execute_command("ACL", "LOG", "RESET")
    cache, other = connect(kind, load_lease=60), connect(kind, load_lease=60, local=True)
    origin = Origin()
    row, same_row = cached_row(cache, origin), cached_row(other, origin)

    loader, gate = await running(origin, row())
    waiter = asyncio.create_task(same_row())
    await sleeping(other)
    gate.set()
    assert (await loader, await soon(waiter), await copied(other, same_row)) == (1, 1, 1)
    assert (await cache.inspect("row:1")) is not None
    for invalidate in (row.invalidate, row.invalidate_all, cache.clear):
        origin.version += 1
        assert await invalidate()
        assert await row() == origin.version
    assert await cache.invalidate_tags("rows")
    await asyncio.to_thread(cache.invalidate_sync, "row:1")
    assert await cached_row(cache, origin, stale_for=float("inf"))(2) == origin.version

    @cache.cached_many(60, over="ids", key="many:{ids}")
    async def many(ids: list[int]) -> dict[int, int]:
        return {id: id for id in ids}

    assert await many([1, 2]) == {1: 1, 2: 2}
    assert await cache.set("large", large := "x" * 2**20, ttl=60)
    assert await cache.get("large") == large
    assert await cache.add("count", 1, ttl=60)
    assert await cache.incr("count", ttl=60) == 2
    assert await cache.compare_and_set("count", 2, 3, ttl=60)
    assert (await cache.rate_limiter("api", rate=1, per=60).hit("someone")).allowed
    known = cache.bloom("known", capacity=10)
    await known.rebuild(["a"])
    await known.add(*range(100))
    assert await known.might_contain_many(["a", 99, "b"]) == [True, True, False]

    async def take_turn():
        async with other.lock("order") as lock:
            return lock.token

    async def queued():
        return [lock.waiters for lock in await cache.held_locks()] == [1]

    async with cache.lock("order") as lock:
        fence, rival = lock.token, asyncio.create_task(take_turn())
        await until(queued)
    assert await soon(rival) > fence

    assert [check for check in await cache.diagnose() if check.verdict == "error"] == []
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    logs = [admin.execute_command("ACL", "LOG") for admin in secured.admins.values()]
    refused = {dict(zip(e[::2], e[1::2], strict=True))[b"object"] for log in logs for e in log}
    # redis-py tells its version where it may.
    assert {name for name in refused if not name.startswith(b"client")} == set()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"password": "s3cret-but-wrong"}, "password"),
        ({"password": ""}, "password"),
        ({"namespace": "another"}, "permission"),
    ],
)
async def test_a_wrong_login_raises(connect, kind, options, cause):
    cache = connect(kind, **options)
    with pytest.raises(Misconfigured, match=cause) as raised:
        await cached_row(cache, Origin())()
    assert "s3cret" not in "".join(map(str, [raised.value, raised.value.__cause__]))
    assert cache.status().redis == "up"


async def test_a_wrong_password_for_the_sentinels_names_its_option(connect):
    cache = connect("sentinel", extra={"sentinel_password": "s3cret-but-wrong"})
    with pytest.raises(Misconfigured, match="sentinel_password"):
        await cache.get("a")


class Provider(CredentialProvider):
    error = None

    async def get_credentials_async(self):
        if self.error:
            raise self.error
        return "app", PASSWORD


@pytest.mark.parametrize("kind", KINDS)
async def test_a_credential_provider_that_fails_is_an_outage_until_it_answers(connect, kind):
    provider, secret = Provider(), f"No route to vault?token={SENTINEL_PASSWORD}"
    provider.error = OSError(secret)
    cache, errors = connect(kind, "", {"credential_provider": provider}), []
    cache.on_event(lambda event: event.error and errors.append(event.error))
    assert await cache.get("provided") is None
    assert cache.status().redis == "down"
    assert "s3cret" not in str(errors[0])
    provider.error = None
    await state(cache, "up")
    assert await cache.set("provided", kind, ttl=60)
    assert await cache.get("provided") == kind


@pytest.mark.parametrize("kind", ["tls", "sentinel", "cluster"])
async def test_a_certificate_that_is_not_trusted_is_an_outage(connect, kind, tmp_path, caplog):
    stranger, _ = make_certificate(tmp_path, "stranger")
    cache = connect(kind, extra={"ssl_ca_certs": stranger})
    assert await cached_row(cache, Origin())() == 1
    assert cache.status().redis == "down"
    assert "certificate verify failed" in caplog.text.lower()


@pytest.fixture
def client_of(secured):
    def client_of(kind, host=HOST, library=redis.asyncio, **login):
        login, tls = (
            login or {"username": "app", "password": PASSWORD},
            {"ssl": True, **secured.tls},
        )
        if kind == "unix":
            return library.Redis(unix_socket_path=secured.socket, db=2, **login)
        if kind == "cluster":
            node = redis.asyncio.cluster.ClusterNode(HOST, secured.nodes[0])
            client = library.RedisCluster(startup_nodes=[node], **login, **tls)
            for each in (node, *client.nodes_manager.startup_nodes.values()):
                each.host = host  # redis-py would turn localhost into its address.
            return client
        if kind == "sentinel":
            watcher = {"username": "watcher", "password": SENTINEL_PASSWORD, **tls}
            manager = library.Sentinel([(host, secured.sentinel)], sentinel_kwargs=watcher)
            return manager.master_for("main", db=3, **login, **tls)
        return library.Redis(host=host, port=secured.primary, db=1, **login, **tls)

    return client_of


@pytest.mark.parametrize("kind", KINDS)
async def test_a_client_gives_its_login_database_and_tls(connect, client_of, make_cache, kind):
    clients = [client_of(kind), client_of(kind, credential_provider=Provider())]
    if kind != "cluster":  # A synchronous one would connect, with commands that the user lacks.
        clients.append(client_of(kind, library=redis))
    for number, client in enumerate(clients):
        assert await make_cache(client, namespace="shop").set("lent", number, ttl=60)
        assert await connect(kind).get("lent") == number


@pytest.mark.parametrize("kind", ["tls", "sentinel", "cluster"])
@pytest.mark.parametrize("form", ["url", "client"])
async def test_a_certificate_for_another_name_is_refused(
    connect, client_of, make_cache, kind, form, caplog
):
    """The certificate is trusted, and names only the address that localhost leads to."""

    def at_localhost(**extra):
        if form == "url":
            return connect(kind, extra=extra, host="localhost")
        return make_cache(client_of(kind, "localhost"), namespace="shop", redis_options=extra)

    assert not await at_localhost().get("named")
    assert "not valid for 'localhost'" in caplog.text
    assert await at_localhost(ssl_check_hostname=False).set("named", 1, ttl=60)
    unverified = at_localhost(ssl_cert_reqs="CERT_NONE", ssl_ca_certs=None)
    assert await unverified.get("named") == 1


async def test_without_info_or_channels_it_caches_and_warns(secured, connect, caplog):
    admin = secured.admins[secured.primary]
    admin.execute_command("ACL", "SETUSER", "app", "-info", "resetchannels")
    try:
        cache, origin = connect("unix", local=True), Origin()
        row = cached_row(cache, origin)
        assert [await row(9), await row.invalidate(9), await row(9), await row(9)] == [1] * 4
        assert origin.loads <= 2
        await until(lambda: "Allow the ACL user the channels" in caplog.text)
        assert "does not answer INFO" in caplog.text
    finally:
        admin.execute_command("ACL", "SETUSER", "app", "+info", "&shop:*")


async def test_a_manual_failover_is_followed_over_tls(secured, connect):
    """The last test, since it moves the primary."""
    cache, sentinel = connect("sentinel"), secured.admins[secured.sentinel]
    assert await cache.set("moved", 0, ttl=60)
    await asyncio.to_thread(
        wait_for, lambda: sentinel.execute_command("SENTINEL", "FAILOVER", "main"), "it starts"
    )

    async def cold():
        return await cache.get("moved") is None

    await until(cold, timeout=5)
    assert await cache.set("after", 1, ttl=60)
    assert await cache.get("after") == 1
