"""Turning a function and the options of `cached` into a policy and a key scheme."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, get_args, get_origin

from asynccache._api import options
from asynccache._api.introspect import (
    Identities,
    check_coroutine_function,
    innermost,
    return_annotation,
)
from asynccache._core.calls import Expiry, Policy
from asynccache._keys.binding import Parameters
from asynccache._keys.identity import qualified_name
from asynccache._keys.scheme import KeyScheme
from asynccache._support import checks
from asynccache._support.events import Observers
from asynccache._values.codec import Codec, Serializer, check_codec


@dataclass(frozen=True)
class Recipe:
    """The options of `cached`, each checked by itself, waiting for their function."""

    expiry: Expiry
    key: str | None
    ignore: list[str]
    vary: dict[str, Callable[[], Any]]
    tags: list[str]
    exists: Callable[..., Any] | None
    fallback: Callable[..., Any] | None
    codec: Codec | None
    detach: bool | None
    load_timeout: float | None
    over: str | None
    """For `cached_many`: the parameter that holds the ids."""

    @classmethod
    def checked(
        cls,
        expiry: Expiry,
        key: str | None,
        ignore: object,
        vary: object,
        tags: object,
        exists: Callable[..., Any] | None,
        fallback: Callable[..., Any] | None,
        codec: object,
        detach: object,
        load_timeout: checks.Duration | EllipsisType | None,
        over: str | None = None,
    ) -> "Recipe":
        options.check_hooks(exists=exists, fallback=fallback)
        return cls(
            expiry,
            None if key is None else checks.text("key", key),
            checks.texts("ignore", ignore),
            _check_vary(vary),
            checks.texts("tags", tags),
            exists,
            fallback,
            check_codec(codec),
            None if detach is None else checks.flag("detach", detach),
            options.check_load_timeout(load_timeout),
            over,
        )

    def prepare(
        self,
        function: Any,
        frame: Mapping[str, Any],
        observers: Observers,
        identities: Identities,
    ) -> tuple[Policy, KeyScheme]:
        check_coroutine_function(function)
        inner = innermost(function)
        name = qualified_name(inner)
        parameters = Parameters(inner.__qualname__, inspect.signature(function))
        scheme = KeyScheme(
            name if self.key else identities.claim(function),
            parameters,
            key=self.key,
            tags=self.tags,
            ignore=self.ignore,
            vary=self.vary,
        )
        annotation = return_annotation(function, frame)
        if self.over:
            self._check_over(self.over, function, scheme)
            annotation = functools.partial(_value_type, annotation)
        policy = Policy(
            function,
            Serializer(annotation, self.codec),
            observers.meter(name),
            self.expiry,
            scheme.keys_everything if self.detach is None else self.detach,
            self.load_timeout,
            _with_plain_arguments("exists", self.exists, parameters),
            _with_plain_arguments("fallback", self.fallback, parameters),
        )
        return policy, scheme

    def _check_over(self, over: str, function: Any, scheme: KeyScheme) -> None:
        parameter = inspect.signature(function).parameters.get(over)
        if not parameter or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise ValueError(f"over must name the parameter that takes a list of ids, not {over!r}")
        if over not in scheme.keyed:
            raise ValueError(f"The key must have {{{over}}} in it, where each entry's id goes")


def _value_type(annotation: Callable[[], Any]) -> Any:
    """The `V` of `dict[Id, V]`."""
    kind = annotation()
    origin, args = get_origin(kind), get_args(kind)
    if isinstance(origin, type) and issubclass(origin, Mapping) and len(args) == 2:
        return args[1]
    return kind if isinstance(kind, str) else Any


def _check_vary(vary: object) -> dict[str, Callable[[], Any]]:
    if not isinstance(vary, Mapping | None):
        raise TypeError('vary must map names to functions, as in {"tenant": tenant_var.get}')
    for name, getter in (vary or {}).items():
        checks.function(f"vary[{checks.text('each name in vary', name)!r}]", getter)
        if inspect.iscoroutinefunction(getter):
            raise TypeError(f"vary[{name!r}] must be a plain function, not an async one")
    return dict(vary or {})


def _with_plain_arguments(
    option: str, hook: Callable[..., Any] | None, parameters: Parameters
) -> Callable[..., Any] | None:
    """Call the hook in one way however the call was spelled, so its own names do not matter."""
    if hook is None:
        return None
    parameters.check_accepted_by(option, hook)

    def call(*args: Any, **kwargs: Any) -> Any:
        by_position, by_name = parameters.call_of(parameters.values_of(*args, **kwargs))
        return hook(*by_position, **by_name)

    return call
