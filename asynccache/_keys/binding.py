"""Matching a call's arguments to a function's parameters."""

import sys
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature, signature
from typing import Any, TypeAlias

Arguments: TypeAlias = tuple[Any, ...]
Keywords: TypeAlias = dict[str, Any]

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def signature_of(function: Callable[..., Any]) -> Signature:
    """Like `inspect.signature`, but an annotation that cannot be evaluated does no harm."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        try:
            return signature(function, annotation_format=Format.FORWARDREF)
        except Exception:  # That format forgives only names that are not defined.
            return signature(function, annotation_format=Format.STRING)
    return signature(function)


class Parameters:
    """A signature, and conversions between a call and one value for each parameter."""

    def __init__(self, name: str, signature: Signature) -> None:
        self.name = name
        self.signature = signature
        self._all = list(signature.parameters.values())
        self.names = list(signature.parameters)
        self.positional = [p.name for p in self._all if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.defaults = {p.name: p.default for p in self._all if p.default is not p.empty}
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
        bind.__qualname__ = self.name
        return bind  # type: ignore[no-any-return]

    def bind_partial(self, args: Arguments, kwargs: Keywords) -> dict[str, Any]:
        """The values by name, defaults included, of a call that may leave arguments out."""
        bound = self.signature.bind_partial(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def spelling(self, name: str) -> str:
        """How a call passes this parameter, for messages."""
        parameter = self.signature.parameters[name]
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            return name if name == "self" else f"{name}=..."
        return str(parameter.replace(default=parameter.empty, annotation=parameter.empty))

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
            signature_of(function).bind(*args, **kwargs)
        except ValueError:
            return  # A built-in that does not tell its signature.
        except TypeError as error:
            raise TypeError(
                f"{option} must take the arguments of {self.name}({', '.join(self.names)}): {error}"
            ) from None
