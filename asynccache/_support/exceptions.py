"""Copying an exception, so that several callers can each raise their own."""

import copy
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

_DEEPEST = 20


def copy_error(
    error: BaseException, without: BaseException | None = None, depth: int = 0
) -> BaseException | None:
    """A copy with its own notes and its own chain of causes, or None if none can be made.

    The chain ends before `without`.
    """
    if error is without or depth > _DEEPEST or (twin := _twin(error, without, depth)) is None:
        return None
    for link in ("__cause__", "__context__"):
        if (linked := getattr(error, link)) is not None:
            same = link == "__context__" and linked is error.__cause__
            setattr(twin, link, twin.__cause__ if same else copy_error(linked, without, depth + 1))
    twin.__suppress_context__ = error.__suppress_context__
    if hasattr(error, "__notes__"):
        vars(twin)["__notes__"] = list(error.__notes__)
    return twin.with_traceback(error.__traceback__)


def _twin(error: BaseException, without: BaseException | None, depth: int) -> BaseException | None:
    """`copy.copy` calls the class with `args`, which many classes do not take. This does not."""
    kind = type(error)
    base: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    args = base.__reduce__(error)[1]
    if isinstance(error, BaseExceptionGroup):
        args = error.message, [copy_error(part, without, depth + 1) for part in error.exceptions]
    with suppress(Exception):
        try:
            twin: BaseException = base.__new__(kind, *args)
        except TypeError:  # A class from an extension, which only it can make.
            twin = copy.copy(error)
        else:
            base.__init__(twin, *args)
        vars(twin).update(vars(error))
        for owner in kind.__mro__:
            for name, slot in vars(owner).items():
                # Unset, the fields of an `OSError` read as None, and set to None they are printed.
                if type(slot) is MemberDescriptorType and getattr(error, name, None) is not None:
                    with suppress(AttributeError):
                        slot.__set__(twin, slot.__get__(error))
        return twin if type(twin) is kind and twin is not error else None
    return None
