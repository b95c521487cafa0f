"""The forms of numbers, bytes, ids and other single values."""

import ipaddress
import pathlib
import re
import sys
from binascii import a2b_base64, b2a_base64
from decimal import Decimal
from fractions import Fraction
from operator import attrgetter
from typing import Any
from uuid import UUID, SafeUUID

from asynccache._values.forms import Form, Unfit, define, from_library

_NUMPY_TYPE = re.compile(r"[<>|][biufcmMSU]\d+(\[\w+\])?")
_set_number, _set_safety = vars(UUID)["int"].__set__, vars(UUID)["is_safe"].__set__
_UNKNOWN = SafeUUID.unknown


def _base64(data: Any) -> str:
    return b2a_base64(data, newline=False).decode()


def _uuid(text: str) -> UUID:
    """`UUID(text)` takes three times as long."""
    if (number := int(text, 16)) >> 128:
        raise ValueError
    value = object.__new__(UUID)
    _set_number(value, number)
    _set_safety(value, _UNKNOWN)
    return value


def _integers(name: str, kind: type, *attributes: str) -> Form:
    """As decimal text, whose length Python limits: arithmetic on huge numbers is slow."""
    parts = [(lambda value, part=part: str(getattr(value, part)), str) for part in attributes]
    return define(name, lambda *texts: kind(*map(int, texts)), *parts)


def _view_format(view: memoryview) -> str:
    if view.ndim != 1 or view.format not in ("B", "c"):
        raise Unfit(view, "Return bytes(...) of it")
    return view.format


def _numpy_type(value: Any) -> str:
    if not _NUMPY_TYPE.fullmatch(value.dtype.str):
        raise Unfit(value, "Its items are objects or structures: return its .tolist()")
    return str(value.dtype.str)


def _array(kind: str, data: bytes, shape: Any = ()) -> Any:
    if not _NUMPY_TYPE.fullmatch(kind):
        raise ValueError
    return sys.modules["numpy"].frombuffer(bytearray(data), kind).reshape(shape)


def _by_text(name: str, build: Any) -> tuple[str, Form]:
    return name, define(name, build, (str, str))


_NUMPY_PARTS = (_numpy_type, str), (lambda value: value.tobytes(), bytes)
NUMPY_SCALAR = define("numpy", lambda kind, data: _array(kind, data)[()], *_NUMPY_PARTS)

ESCAPED: dict[type, Form] = {
    int: define("int", lambda text: int(text, 16), (hex, str)),
    float: define("float", float, (repr, str)),
    str: define(
        "str",
        lambda data: data.decode("utf-8", "surrogatepass"),
        (lambda text: text.encode("utf-8", "surrogatepass"), bytes),
    ),
}
"""For what JSON cannot hold: an int past 64 bits, NaN and infinity, and a lone surrogate."""

SCALARS: dict[str, Form] = {
    "builtins.bytes": define("bytes", a2b_base64, (_base64, str)),
    "builtins.bytearray": define("bytearray", bytearray, (bytes, bytes)),
    "builtins.memoryview": define(
        "memoryview",
        lambda data, format: memoryview(data).cast(format) if data else memoryview(data),
        (bytes, bytes),
        (_view_format, str),
    ),
    "builtins.complex": define(
        "complex", complex, (attrgetter("real"), float), (attrgetter("imag"), float)
    ),
    "builtins.range": _integers("range", range, "start", "stop", "step"),
    "fractions.Fraction": _integers("Fraction", Fraction, "numerator", "denominator"),
    "decimal.Decimal": define("Decimal", Decimal, (str, str)),
    "uuid.UUID": define("UUID", _uuid, (attrgetter("hex"), str)),
    "numpy.ndarray": define(
        "ndarray", _array, *_NUMPY_PARTS, (lambda array: list(array.shape), list)
    ),
    "numpy.bytes_": define("numpy.bytes_", from_library("numpy", "bytes_"), (bytes, bytes)),
    "msgspec.UnsetType": define(
        "msgspec.UNSET", lambda _: sys.modules["msgspec"].UNSET, (lambda _: 0, int)
    ),
} | dict(
    [
        _by_text("numpy.str_", from_library("numpy", "str_")),
        _by_text("bson.ObjectId", from_library("bson", "ObjectId")),
        _by_text("bson.Decimal128", from_library("bson", "Decimal128")),
        _by_text("yarl.URL", lambda text: sys.modules["yarl"].URL(text, encoded=True)),
        _by_text("httpx.URL", from_library("httpx", "URL")),
        _by_text("pydantic_core.MultiHostUrl", from_library("pydantic_core", "MultiHostUrl")),
        _by_text("pydantic_core.Url", from_library("pydantic_core", "Url")),
        *(
            _by_text(f"pathlib.{pure}{system}Path", getattr(pathlib, f"{pure}{system}Path"))
            for pure in ("", "Pure")
            for system in ("Posix", "Windows")
        ),
        *(
            _by_text(f"ipaddress.IPv{version}{kind}", getattr(ipaddress, f"IPv{version}{kind}"))
            for version in (4, 6)
            for kind in ("Address", "Network", "Interface")
        ),
    ]
)
"""By `library_name`."""
