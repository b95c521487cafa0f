"""Values to bytes that only this project can have written, and back.

Unpickling runs code. So a value is stored after a keyed hash of its key, its serializer's name and
itself, and nothing else is unpickled. An integer is stored as it is, for Redis to add to.
"""

import logging
import pickle
from functools import cache, lru_cache
from hashlib import blake2b
from hmac import compare_digest
from types import ModuleType
from typing import Any

from django.conf import settings
from django.core.signals import setting_changed
from django.utils.encoding import force_bytes

log = logging.getLogger("asynccache")

MISSING: Any = object()
LARGEST = 2**63 - 1
"""Of the integers that Redis counts with."""
_SIZE = 20
_SMALL = 1024


class Pickler:
    """What Django's `serializer` option stands in for."""

    @staticmethod
    def dumps(value: Any) -> bytes:
        return pickle.dumps(value, 5)

    loads = staticmethod(pickle.loads)


def dumps(key: str, value: Any, serializer: Any) -> int | bytes:
    if type(value) is int and abs(value) <= LARGEST:
        return value
    payload: bytes = force_bytes(serializer.dumps(value))
    return _signature(_signers()[0], _name(serializer), key, payload) + payload


def loads(key: str, stored: object, serializer: Any) -> Any:
    """`MISSING` for what is not signed, or can no longer be read."""
    if type(stored) is not bytes:
        return stored if type(stored) is int else MISSING
    if (_is_signed if len(stored) > _SMALL else _was_signed)(_name(serializer), key, stored):
        try:
            return serializer.loads(stored[_SIZE:])
        except Exception as error:  # A deploy has moved its class, for one.
            log.warning("A stored value could not be read (%s)", type(error).__name__)
    return MISSING


def _name(serializer: Any) -> str:
    """One that stores its bytes as they are must not sign a pickle. It may be a module."""
    return type(serializer).__name__ if type(serializer) is not ModuleType else serializer.__name__


def _is_signed(name: str, key: str, stored: bytes) -> bool:
    signature, payload = stored[:_SIZE], stored[_SIZE:]
    return any(compare_digest(_signature(one, name, key, payload), signature) for one in _signers())


_was_signed = lru_cache(4096)(_is_signed)
"""For hot values, whose check would be a fifth of a local hit."""


def _signature(signer: blake2b, name: str, key: str, payload: bytes) -> bytes:
    signer = signer.copy()
    signer.update(f"{name} {key}".encode("utf-8", "surrogatepass") + b"\xff")  # In no text.
    signer.update(payload)
    return signer.digest()


@cache
def _signers() -> list[blake2b]:
    """Their keys are derived, so a signature is of no use to anything else that has the secret."""
    secrets = [settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS]
    keys = (blake2b(force_bytes(one), person=b"asynccache").digest() for one in secrets)
    return [blake2b(key=key, digest_size=_SIZE) for key in keys]


def _forget_signers(**_: object) -> None:
    _signers.cache_clear()
    _was_signed.cache_clear()


setting_changed.connect(_forget_signers)
