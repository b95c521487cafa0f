"""From a call to its key and tags."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from asynccache._keys.binding import Parameters
from asynccache._keys.identity import identify_argument, qualified_name
from asynccache._keys.names import Tags, function_tag, tag_name
from asynccache._keys.template import Template

_STAND_IN = -random.SystemRandom().getrandbits(128)
"""An id that is in no other text. Its place in a key is that of any other int."""


class KeyScheme:
    """How one function's calls are named. Built once, when the function is decorated.

    Its methods take "values": one for each parameter, then one for each `vary` field.
    """

    def __init__(
        self,
        identity: str,
        parameters: Parameters,
        *,
        key: str | None,
        tags: Sequence[str],
        ignore: Sequence[str],
        vary: Mapping[str, Callable[[], Any]],
    ) -> None:
        self._identity = identity
        self.parameters = parameters
        self._getters = list(vary.values())
        names = [*parameters.names, *vary]
        _check_names(parameters.names, ignore, vary)

        self.receiver = names[0] if parameters.names[:1] in (["self"], ["cls"]) else None
        """The parameter that holds a method's instance or class."""
        self.key: Callable[[Sequence[Any]], str]
        self.automatic = key is None
        if key is None:
            whole = self.keyed = set(names) - set(ignore)
            self._automatic = [(index, n) for index, n in enumerate(names) if n in whole]
            self.key = self._automatic_key
            # Decorated twice with other options, a function has other fields in the same places.
            options = [f"-{name}" for name in sorted(set(ignore) - {self.receiver})]
            self._identity += "".join([*options, *(f"+{name}" for name in vary)])
            self.tag = function_tag(identity)
        else:
            template = Template(key, exact=True)
            self.key = template.bind(names)
            self.keyed = {field.root for field in template.fields}
            whole = {field.root for field in template.fields if not field.attribute}
            _check_coverage(key, names, self.keyed, ignore, vary)
            self.tag = function_tag(template.family)
        self.keys_everything = whole.issuperset(parameters.names)

        templates = [Template(tag, exact=False) for tag in tags]
        self.tagged = {field.root for template in templates for field in template.fields}
        self._tag_texts = [template.bind(names) for template in templates]
        by_class = key is None and self.receiver and self.receiver not in self.keyed
        self.inputs: list[str] | None = sorted(self.keyed | self.tagged)
        """The parameters that decide the key and tags, or None if other things do too."""
        if vary or by_class:
            self.inputs = None
        self.fixed_tags = None if self.tagged else self.tags(())
        """The tags, if they are the same for every call."""
        self.values_of = self._varied_values_of if vary else parameters.values_of

    def _varied_values_of(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return (*self.parameters.values_of(*args, **kwargs), *(get() for get in self._getters))

    def partial_values(
        self, args: Sequence[Any], kwargs: dict[str, Any], *, with_tags: bool = False
    ) -> list[Any]:
        """The values for a call that may leave out what is not in the key, or the tags."""
        needed = self.keyed | self.tagged if with_tags else self.keyed
        values = self.parameters.partial_values(args, kwargs, needed)
        return [*values, *(get() for get in self._getters)]

    def keys(self, values: Sequence[Any], index: int, ids: Sequence[Any]) -> list[str]:
        """The key with each of the `ids` in the place of one value."""
        own, key = list(values), self.key
        if {int}.issuperset(map(type, ids)):
            own[index] = _STAND_IN
            if len(around := key(own).split(str(_STAND_IN))) == 2:
                before, after = around
                return [f"{before}{id}{after}" for id in ids]
        return [key(own) for own[index] in ids]

    def tags(self, values: Sequence[Any]) -> Tags:
        return Tags([self.tag, *(tag_name(text(values)) for text in self._tag_texts)])

    def _automatic_key(self, values: Sequence[Any]) -> str:
        parts = [
            str(value) if type(value := values[index]) is int else identify_argument(name, value)
            for index, name in self._automatic
        ]
        if self.receiver and self.receiver not in self.keyed:
            # Subclasses that inherit the method may answer differently.
            owner = values[0]
            parts.insert(0, qualified_name(owner if isinstance(owner, type) else type(owner)))
        return f"{self._identity}({','.join(parts)})"


def _check_names(names: Sequence[str], ignore: Sequence[str], vary: Mapping[str, Any]) -> None:
    for name in ignore:
        if name not in names:
            raise ValueError(
                f"ignore names {name!r}, which is not a parameter; they are: {', '.join(names)}"
            )
    for name in vary:
        if name in names or not name.isidentifier():
            raise ValueError(f"vary needs a name that no parameter has, such as 'tenant': {name!r}")


def _check_coverage(
    key: str, names: Sequence[str], keyed: set[str], ignore: Sequence[str], vary: Mapping[str, Any]
) -> None:
    for name in names:
        if name in keyed and name in ignore:
            raise ValueError(f"{name!r} is in both the key {key!r} and ignore; drop one of them")
        if name in keyed or name in ignore:
            continue
        fix = f"Add {{{name}}} to the key"
        if name == "self":
            fix = "Key the attribute that sets instances apart, as in {self.tenant_id}"
        if name not in vary:
            fix += f", or, only if the result does not depend on it, pass ignore=[{name!r}]"
        raise ValueError(
            f"The key {key!r} leaves out {name!r}, so different calls would share an entry. {fix}."
        )
