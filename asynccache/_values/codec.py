"""Values to bytes and back, such that a hit equals a miss."""

import json
import pickle
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, Literal, Protocol, TypeAlias, runtime_checkable

import orjson

from asynccache._keys.identity import qualified_name
from asynccache._support.errors import Unserializable
from asynccache._values.check import is_plain, is_small_and_plain, refusal
from asynccache._values.entry import Packed
from asynccache._values.fidelity import Differs, Mends, compare, mend
from asynccache._values.shape import fingerprint

ABSENT: Any = object()
"""Stands for no value, since None is one."""

PLAIN = 0
"""JSON that needs no type to be read."""
TYPED = 1
"""JSON for pydantic to validate."""
MENDED = 2
"""A line of JSON that holds mends, then a TYPED payload."""
CUSTOM = 3
"""Whatever the user's codec wrote."""
MARKED = 4
"""A line of mends, then JSON in which bytes are marked, for pydantic to validate as Python data.

A model's own settings decide its JSON, and by default they lose NaN and refuse binary data."""


@runtime_checkable
class Codec(Protocol):
    """Your own serialization. `decode(encode(value))` must be an exact copy of `value`."""

    def encode(self, value: Any, /) -> bytes: ...

    def decode(self, data: bytes, /) -> Any: ...


CodecOption: TypeAlias = Codec | Literal["pickle"] | None


class _Pickle:
    def encode(self, value: Any, /) -> bytes:
        return pickle.dumps(value, protocol=5)

    def decode(self, data: bytes, /) -> Any:
        return pickle.loads(data)


def check_codec(codec: object) -> Codec | None:
    if codec == "pickle":
        return _Pickle()
    if codec is None or (isinstance(codec, Codec) and not isinstance(codec, type)):
        return codec
    raise TypeError('codec must be "pickle", or an instance with encode() and decode() methods')


class Serializer:
    """Packs and unpacks the values of one type.

    `annotation` is asked for at first use, when a class defined below the function exists.
    """

    def __init__(self, annotation: Callable[[], Any], codec: Codec | None = None) -> None:
        self._get_annotation = annotation
        self._codec = codec

    @cached_property
    def annotation(self) -> Any:
        return self._get_annotation()

    @cached_property
    def fingerprint(self) -> bytes:
        codec = self._codec
        if codec is None:
            return fingerprint(self.annotation)
        name = "pickle" if type(codec) is _Pickle else qualified_name(type(codec))
        return fingerprint(self.annotation, name)

    def pack(self, value: Any) -> Packed:
        """Encode `value`, having proved that it decodes to an exact copy."""
        if self._codec is None and is_small_and_plain(value):
            try:
                return _new(Packed, (PLAIN, self.fingerprint, orjson.dumps(value)))
            except orjson.JSONEncodeError:  # A key that is not exactly a str, for one.
                pass
        try:
            if self._codec is not None and value is not None:
                return self._pack_custom(self._codec, value)
            if is_plain(value):
                with suppress(orjson.JSONEncodeError):  # An int past 64 bits, for one.
                    return Packed(PLAIN, self.fingerprint, orjson.dumps(value))
            return self._pack_typed(value)
        except Differs as error:
            problem = f"at result{error.where}, {error.how}"
        except Unserializable:
            raise
        except Exception as error:
            # The message may quote the value, so it stays in the cause, out of our logs.
            problem = f"encoding or decoding it raised {type(error).__name__}"
            raise refusal(problem, self._fix()) from error
        raise refusal(problem, self._fix())

    def read(self, encoding: int, fingerprint: bytes, payload: bytes, adopt: bool) -> Any:
        """A stored value, or `ABSENT` if it is not of this type. With `adopt`, see `adopts`."""
        try:
            if fingerprint == self.fingerprint and encoding == PLAIN:
                return orjson.loads(payload)
            value = Packed(encoding, fingerprint, payload)
            if fingerprint == self.fingerprint or (adopt and self.adopts(value)):
                return self.unpack(value)
        except Exception:  # A validator or codec no longer accepts what an earlier version wrote.
            pass
        return ABSENT

    def unpack(self, value: Packed) -> Any:
        """A new copy of the value. It may raise anything if the payload is not this type's."""
        encoding, _, payload = value
        if encoding == PLAIN:
            return orjson.loads(payload)
        if self._codec is not None:
            return self._codec.decode(payload)
        if encoding == TYPED:
            return self._validate(payload)
        mends, _, payload = payload.partition(b"\n")
        decode = self._validate if encoding == MENDED else self._validate_marked
        return mend(decode(payload), orjson.loads(mends))

    def adopts(self, value: Packed) -> bool:
        """Whether a value that was written for another type is plain JSON of this type too."""
        if value.encoding != PLAIN:
            return False
        if self.annotation is not Any:
            try:
                compare(orjson.loads(value.payload), self._validate(value.payload))
            except (Differs, ValueError):
                return False
        return True

    def _pack_custom(self, codec: Codec, value: Any) -> Packed:
        payload = codec.encode(value)
        if not isinstance(payload, bytes):
            raise Unserializable(f"The codec returned {type(payload).__name__}; return bytes.")
        if compare(value, codec.decode(payload)):
            raise Differs("the codec loses a time zone or which fields were set")
        return Packed(CUSTOM, self.fingerprint, payload)

    def _pack_typed(self, value: Any) -> Packed:
        if self.annotation is Any:
            raise Differs(
                f"a {type(value).__qualname__} that is not plain JSON has no type to follow"
            )
        if isinstance(self.annotation, str):
            raise Unserializable(
                f"The return annotation {self.annotation!r} cannot be resolved at run time. "
                "Import or define what it names in the module, outside `if TYPE_CHECKING`."
            )
        adapter = self._adapter
        try:
            payload = adapter.dump_json((value,), **_DUMP)[1:-1]
            if not (mends := compare(value, self._validate(payload))):
                return Packed(TYPED, self.fingerprint, payload)
            return self._with_mends(MENDED, value, mends, payload)
        except (Differs, ValueError):
            with suppress(Differs, ValueError, TypeError):  # The first error says it better.
                return self._pack_marked(value)
            raise

    def _pack_marked(self, value: Any) -> Packed:
        from pydantic_core import to_json

        (data,) = self._adapter.dump_python((value,), **_DUMP)
        payload = to_json(_marked(data), inf_nan_mode="constants")
        mends = compare(value, self._validate_marked(payload))
        return self._with_mends(MARKED, value, mends, payload)

    def _with_mends(self, encoding: int, value: Any, mends: Mends, payload: bytes) -> Packed:
        packed = Packed(encoding, self.fingerprint, b"%b\n%b" % (orjson.dumps(mends), payload))
        if mends and compare(value, self.unpack(packed)):
            raise Differs("a time zone or an unset field would be lost")
        return packed

    def _validate(self, payload: bytes) -> Any:
        return self._adapter.validate_json(b"[%b]" % payload, by_alias=False, by_name=True)[0]

    def _validate_marked(self, payload: bytes) -> Any:
        data = json.loads(payload, object_hook=_unmarked)
        return self._adapter.validate_python((data,), strict=False, by_alias=False, by_name=True)[0]

    @cached_property
    def _adapter(self) -> Any:
        from pydantic import ConfigDict, TypeAdapter  # Slow to import, and often not needed.

        config = ConfigDict(
            ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants"
        )
        try:
            # In a tuple, because pydantic takes no config for a bare dataclass or model.
            adapter = TypeAdapter(tuple[self.annotation], config=config)  # type: ignore[name-defined]
            adapter.rebuild()  # Raises for a name that is not defined.
        except Exception as error:
            # No value is involved yet, so the message is safe to repeat.
            reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
            raise refusal(
                f"pydantic cannot follow the type {self.annotation!r} ({reason})",
                "Use dataclasses, pydantic models or typing_extensions.TypedDict, defined at the "
                "top of a module, or choose a codec",
            ) from error
        return adapter

    def _fix(self) -> str:
        if self._codec is not None:
            return "Return a value that the codec restores exactly"
        if self.annotation is Any:
            return "Annotate the return type (or pass type=), or return only JSON values"
        return "Make the annotation say exactly what is returned, or choose a codec"


_new = tuple.__new__  # Skips the named tuple's Python-level constructor.
_DUMP = {"by_alias": False, "round_trip": True, "warnings": False}
_BYTES = "$bytes"


def _marked(data: Any) -> Any:
    if isinstance(data, bytes):
        return {_BYTES: b64encode(data).decode()}
    if isinstance(data, dict):
        return {key: _marked(item) for key, item in data.items()}
    if isinstance(data, list | tuple | set | frozenset | deque):
        return [_marked(item) for item in data]
    return data


def _unmarked(data: dict[str, Any]) -> Any:
    return b64decode(data[_BYTES]) if data.keys() == {_BYTES} else data


def serializer_for(annotation: Any, codec: object = None) -> Serializer:
    """For the `type=` and `codec=` of a single call. Building one is slow, so they are kept."""
    if isinstance(annotation, str):
        raise TypeError(f"type must be the type itself, not its name {annotation!r}")
    try:
        hash((annotation, codec))
    except TypeError:
        return _serializer.__wrapped__(annotation, codec)
    return _serializer(annotation, codec)


@lru_cache(maxsize=1024)
def _serializer(annotation: Any, codec: object) -> Serializer:
    return Serializer(lambda: Any if annotation is None else annotation, check_codec(codec))
