"""What `@cache.cached_many` returns."""

import dataclasses
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, cast

from asynccache._api.function import CachedFunction, Host
from asynccache._core.many import Many, Part
from asynccache._core.policy import Policy
from asynccache._keys.binding import Arguments, Keywords
from asynccache._keys.names import entry_name
from asynccache._keys.scheme import KeyScheme
from asynccache._support import checks
from asynccache._support.tasks import paced

P = ParamSpec("P")
R = TypeVar("R")


class CachedBatch(CachedFunction[P, R]):
    """A function from many ids to a dict, with an entry for each id.

    `invalidate` and `refresh` take the ids as a call does. `key` and `set` are about one entry, so
    they take one id in their place.
    """

    def __init__(
        self, over: str, host: Host, policy: Policy, scheme: KeyScheme, kind: type[Any] | None
    ) -> None:
        super().__init__(host, policy, scheme, kind)
        self._over = over
        self._index = scheme.parameters.names.index(over)

    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await self._run(Many.get, args, kwargs)

    async def refresh(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Load and store these ids now, and return the result."""
        return await self._run(Many.refresh, args, kwargs)

    async def invalidate(self, /, *args: Any, **kwargs: Any) -> bool:
        """Remove these ids' entries. True once confirmed, False if queued for retry."""
        values = list(self._values(args, kwargs))
        ids = checks.collection(self._over, values[self._index])
        return await self._invalidate([self._name(values, id) for id in ids])

    def key(self, /, *args: Any, **kwargs: Any) -> str:
        """The key of one id."""
        values = self._values(args, kwargs)
        if isinstance(id := values[self._index], list | set):
            raise TypeError(f"Here {self._over} is one id, not a {type(id).__name__}")
        return self._scheme.key(values)

    async def set(self, value: Any, /, *args: Any, **kwargs: Any) -> bool:
        """Store `value` for one id. False if it was not stored."""
        self.key(*args, **kwargs)  # Refuses a list, whose entry no call would read.
        return await super().set(value, *args, **kwargs)

    async def _run(
        self,
        method: Callable[[Many], Awaitable[dict[bytes, Any]]],
        args: Arguments,
        kwargs: Keywords,
    ) -> R:
        scheme, policy = self._scheme, self._policy
        values = list(scheme.values_of(*args, **kwargs))
        ids = dict.fromkeys(checks.collection(self._over, values[self._index]), b"")
        if policy.detach:
            values[self._index] = ()
            values = scheme.copy_keyed(values)
        parts: dict[bytes, Part] = {}
        shared_tags = None if self._over in scheme.tagged else scheme.tags(values)
        async for id in paced(ids):
            ids[id] = name = self._name(values, id)
            parts.setdefault(name, Part(id, shared_tags or scheme.tags(values)))

        per_call = dataclasses.replace(
            policy,
            loader=self._over_ids(policy.loader, values, self._in_order),
            exists=policy.exists and self._over_ids(policy.exists, values, _one_answer_each),
            fallback=policy.fallback and self._over_ids(policy.fallback, values, self._in_order),
            detach=False,
            snapshot=None,
        )
        loads = self._host._lifetime.engine().loads
        found = await method(Many(loads, per_call, parts, policy.detach))
        return cast(R, {id: found[name] for id, name in ids.items() if found[name] is not None})

    def _name(self, values: list[Any], id: Any) -> bytes:
        values[self._index] = id
        return entry_name(self._scheme.key(values))

    def _over_ids(
        self,
        function: Callable[..., Any],
        values: list[Any],
        arrange: Callable[[Any, Sequence[Any]], list[Any]],
    ) -> Callable[[list[Any]], Awaitable[list[Any]]]:
        """`function` with this call's other arguments, from a list of ids to a list of results."""

        async def call(ids: list[Any]) -> list[Any]:
            own = [*values[: self._index], list(ids), *values[self._index + 1 :]]
            args, kwargs = self._scheme.parameters.call_of(own)
            result = function(*args, **kwargs)
            return arrange(await result if inspect.isawaitable(result) else result, ids)

        return call

    def _in_order(self, result: Any, ids: Sequence[Any]) -> list[Any]:
        if not isinstance(result, Mapping):
            raise TypeError(
                f"{self.__qualname__} must return a dict from id to value, "
                f"not a {type(result).__name__}"
            )
        # Otherwise a row that exists would be cached as absent.
        strangers = {str(id): id for id in result.keys() - set(ids)}
        for id in ids if strangers else ():
            if id not in result and str(id) in strangers:
                raise TypeError(
                    f"{self.__qualname__} was asked for a {type(id).__name__} id, and answered for "
                    f"the same id as a {type(strangers[str(id)]).__name__}. Use one type for both."
                )
        return [result.get(id) for id in ids]


def _one_answer_each(answers: Any, ids: Sequence[Any]) -> list[Any]:
    if not isinstance(answers, Sequence) or len(answers) != len(ids):
        raise TypeError("exists must return a bool for each id, as might_contain_many does")
    return list(answers)
