"""Matching a call's arguments to a function's parameters."""

from collections.abc import Callable, Collection, Sequence
from inspect import Parameter, Signature
from typing import Any, TypeAlias

Arguments: TypeAlias = tuple[Any, ...]
Keywords: TypeAlias = dict[str, Any]

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Parameters:
    """A signature, and conversions between a call and one value for each parameter."""

    def __init__(self, name: str, signature: Signature) -> None:
        self._name = name
        self._signature = signature
        self._all = list(signature.parameters.values())
        self.names = list(signature.parameters)
        self.values_of: Callable[..., tuple[Any, ...]]
        self.values_of = self.compile(f"({''.join(f'{name},' for name in self.names)})")
        """Takes the call's arguments and returns their values, defaults included."""

    def compile(self, expression: str, scope: dict[str, Any] | None = None) -> Callable[..., Any]:
        """A function with these parameters, that returns an expression over them."""
        # `Signature.bind` costs more than a cache hit, so the interpreter binds instead. Of the
        # user's text only the parameters' names, all identifiers, reach the source.
        bare = [p.replace(default=p.empty, annotation=p.empty) for p in self._all]
        exec(f"def bind{Signature(bare)}: return {expression}", scope := dict(scope or {}))
        bind = scope["bind"]
        optional = [p for p in self._all if p.default is not p.empty]
        bind.__defaults__ = tuple(p.default for p in optional if p.kind is not p.KEYWORD_ONLY)
        bind.__kwdefaults__ = {p.name: p.default for p in optional if p.kind is p.KEYWORD_ONLY}
        bind.__qualname__ = self._name
        return bind  # type: ignore[no-any-return]

    def partial_values(
        self, args: Sequence[Any], kwargs: dict[str, Any], needed: Collection[str]
    ) -> tuple[Any, ...]:
        """Like `values_of`, but a parameter that is not `needed` may be left out, as None."""
        try:
            bound = self._signature.bind_partial(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self._name}: {error}") from None
        bound.apply_defaults()
        for name in self.names:
            if name in needed and name not in bound.arguments:
                raise TypeError(
                    f"{self._name}: missing the argument {name!r}. Arguments bind as in a call, "
                    f"so when you leave an earlier one out, pass {name}=... by name."
                )
        return tuple(bound.arguments.get(name) for name in self.names)

    def call_of(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The call that has these values, with as many passed by position as can be."""
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for parameter, value in zip(self._all, values, strict=False):
            if parameter.kind is parameter.VAR_POSITIONAL:
                args += value
            elif parameter.kind is parameter.VAR_KEYWORD:
                kwargs |= value
            elif parameter.kind is parameter.KEYWORD_ONLY:
                kwargs[parameter.name] = value
            else:
                args.append(value)
        return args, kwargs

    def check_accepted_by(self, option: str, function: Callable[..., Any]) -> None:
        """Raise unless `function` can be called as `call_of` would call it."""
        args, kwargs = self.call_of([{} if p.kind in _VARIADIC else None for p in self._all])
        try:
            Signature.from_callable(function).bind(*args, **kwargs)
        except ValueError:
            return  # A built-in that does not tell its signature.
        except TypeError as error:
            raise TypeError(
                f"{option} must take the arguments of {self._name}({', '.join(self.names)}): "
                f"{error}"
            ) from None
