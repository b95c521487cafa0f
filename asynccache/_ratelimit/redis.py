"""Token buckets on Redis."""

from asynccache._ratelimit.store import Verdict
from asynccache._redis.batch import Call
from asynccache._redis.router import Router
from asynccache._store.redis.scripts import script

_TAKE = script(__name__, "bucket", stores=True)


class RedisBuckets:
    def __init__(self, router: Router) -> None:
        self._router = router

    async def take(self, name: bytes, rate: float, burst: float, cost: int) -> Verdict:
        call = Call(_TAKE, (name,), (b"%.17g" % rate, b"%d" % burst, b"%d" % cost))
        ((allowed, level),) = await self._router.run([call])
        return Verdict(bool(allowed), float(level))
