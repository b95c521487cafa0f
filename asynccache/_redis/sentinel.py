"""One primary, wherever the Sentinels say that it is."""

import asyncio
import re
from contextlib import suppress
from contextvars import Context
from typing import Any, NamedTuple

from asynccache._redis.batch import Call
from asynccache._redis.breaker import Breakers
from asynccache._redis.endpoint import Endpoint, Target
from asynccache._redis.nodes import ask, query_nodes
from asynccache._redis.pipeline import Pipeline
from asynccache._redis.router import SingleRouter
from asynccache._redis.subscription import Subscription
from asynccache._redis.timeout import TICKS
from asynccache._support.errors import CacheError, CacheUnavailable, Misconfigured

_CHANNELS = (b"+selected-slave", b"+promoted-slave", b"+switch-master")
"""The steps of a failover. Only the Sentinel that leads it sends the first two."""
_PROMOTING = (b"select_slave", b"send_slaveof_noone", b"wait_promotion")


class View(NamedTuple):
    epoch: int
    primary: Endpoint
    promoting: bool
    """A replica is being promoted, and may have stopped following this primary."""


class Sentinels:
    """What this process knows of a service. Shared by all loops and threads."""

    def __init__(self, target: Target, timeout: float) -> None:
        self.target = target
        self.followed = ""
        """The primary that some loop turned to last."""
        self._timeout = timeout
        self._known: View | None = None

    async def view(self) -> View:
        """The newest configuration. If no Sentinel answers, the last one that any gave."""
        seeds, before = self.target.seeds, self._known
        try:
            answers = await query_nodes(seeds, self._ask, self._timeout / 2)
        except Misconfigured as error:
            if not re.search("password|permission", str(error)):
                raise
            hint = "Sentinels get sentinel_username and sentinel_password, not the URL's own."
            raise Misconfigured(f"{error} {hint}") from None
        except CacheUnavailable:
            if not self._known:
                raise
            return self._known._replace(promoting=False)
        newest, known = max(answers, key=lambda view: (view.epoch, view.promoting)), self._known
        # A majority with an older epoch means that the Sentinels were set up anew, unless it
        # answered before we learned of the newer one.
        anew = known is before and 2 * len(answers) > len(seeds)
        if not known or newest.epoch >= known.epoch or anew:
            self._known = known = newest
        return known

    async def _ask(self, sentinel: Endpoint) -> View:
        service = self.target.service.encode()
        # During a failover the first reply has the new epoch, but only the second the new address.
        pairs, (host, port) = await ask(
            sentinel,
            (b"SENTINEL", b"MASTER", service),
            (b"SENTINEL", b"GET-MASTER-ADDR-BY-NAME", service),
        )
        state = dict(zip(pairs[::2], pairs[1::2], strict=True))
        primary = self.target.endpoint.at(host.decode(), int(port))
        return View(
            int(state[b"config-epoch"]), primary, state.get(b"failover-state") in _PROMOTING
        )


class SentinelRouter(SingleRouter):
    """A primary that is failed over by hand goes on taking writes for seconds, and loses them.

    So it does not wait for an error: it listens to every Sentinel, and leaves at the first word.
    """

    def __init__(
        self, sentinels: Sentinels, prefix: bytes, timeout: float, breakers: Breakers
    ) -> None:
        super().__init__(sentinels.target.endpoint, prefix, timeout, breakers)
        self._sentinels = sentinels
        self._watches: list[Subscription] = []
        self._checking: asyncio.Task[None] | None = None
        self._check_again = False
        self._address = ""
        self._promoting = False
        self._shard.pipeline.server.least_replicas = 1  # So every lock comes to `run_replicated`.

    async def run_replicated(self, call: Call) -> Any:
        """A primary whose replica is being promoted has none to wait for, and would say yes.

        So the call, which must be safe to repeat, waits for the outcome of the failover.
        """
        for _ in range(3 * TICKS):
            if not self._promoting:
                address, reply = self._address, await super().run_replicated(call)
                if not self._promoting and address == self._address:
                    return reply
            await asyncio.sleep(self._timeout / TICKS)
        raise CacheUnavailable("Redis is changing its primary, which could lose the lock")

    async def _locate(self) -> Endpoint:
        if not self._watches:
            self._watches = [self._watch(seed) for seed in self._sentinels.target.seeds]
        view = await self._sentinels.view()
        self._follow(view.primary.address)
        if view.promoting:
            self._promoting = True
            self._check_soon()
        return view.primary

    def _watch(self, sentinel: Endpoint) -> Subscription:
        def hear(message: bytes) -> None:
            self._on_announcement(watch.channel, message)

        watch = Subscription(sentinel.locate, _CHANNELS, self._timeout, hear, self._on_watch)
        return watch

    def _on_announcement(self, channel: bytes, message: bytes) -> None:
        match message.decode(errors="replace").split():
            case [name, _, _, host, port] | [_, _, host, port, "@", name, _, _]:
                if name != self._sentinels.target.service:
                    return
                if channel == b"+selected-slave":
                    self._promoting = True
                else:
                    self._follow(f"{host}:{port}")
                self._check_soon()  # Also for a connection that is asking the Sentinels just now.

    def _on_watch(self, up: bool) -> None:
        if up:  # An announcement may have been missed while the watch was down.
            self._check_soon()

    def _check_soon(self) -> None:
        self._check_again = True
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._check(), context=Context())

    async def _check(self) -> None:
        while self._check_again or self._promoting:
            self._check_again, view = False, None
            with suppress(CacheError):
                view = await self._sentinels.view()
            if self._check_again:  # The answer is older than the latest announcement.
                continue
            if view:
                self._follow(view.primary.address)
            self._promoting = bool(view and view.promoting)
            if self._promoting:
                await asyncio.sleep(self._timeout / TICKS)

    def _follow(self, address: str) -> None:
        """Leave any other server. Each connection then asks the Sentinels for itself."""
        if address != self._address:
            earlier, self._sentinels.followed = self._sentinels.followed, address
            if earlier not in ("", address):  # Now, as an idle process may not connect for long.
                self._shard.breaker.deposed()
        self._address = address
        users: list[Pipeline | Subscription] = [self._shard.pipeline, self._shard.aside]
        for user in (*users, *self._subscriptions):
            if user.connected_to not in ("", address):
                user.move()

    def shut_down(self) -> None:
        super().shut_down()
        for watch in self._watches:
            watch.shut_down()

    async def aclose(self) -> None:
        await super().aclose()
        for watch in self._watches:
            await watch.aclose()
        if self._checking:
            self._checking.cancel()
            await asyncio.wait([self._checking])
