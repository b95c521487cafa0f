"""Copying an exception, so that several callers can each raise their own."""

import copy
from contextlib import suppress
from functools import partial
from types import MemberDescriptorType
from typing import Any

_DEEPEST = 20


def copy_error(
    error: BaseException | None, without: BaseException | None = None, depth: int = 0
) -> BaseException | None:
    """A copy with its own notes and its own chain of causes, or None if none can be made.

    The chain ends before `without`.
    """
    if error is None or error is without or depth > _DEEPEST:
        return None
    with suppress(Exception):
        twin = _twin(error, without, depth)
        cause = context = copy_error(error.__cause__, without, depth + 1)
        if error.__context__ is not error.__cause__:
            context = copy_error(error.__context__, without, depth + 1)
        assign = partial(BaseException.__setattr__, twin)  # Also for a frozen dataclass.
        assign("__cause__", cause)
        assign("__context__", context)
        assign("__suppress_context__", error.__suppress_context__)
        if hasattr(error, "__notes__"):
            assign("__notes__", list(error.__notes__))
        return twin.with_traceback(error.__traceback__)
    return None


def _twin(error: BaseException, without: BaseException | None, depth: int) -> BaseException:
    """`copy.copy` calls the class with `args`, which many classes do not take. This does not."""
    kind = type(error)
    base: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    args = base.__reduce__(error)[1]
    if isinstance(error, BaseExceptionGroup):
        args = error.message, [copy_error(part, without, depth + 1) for part in error.exceptions]
    try:
        twin: BaseException = base.__new__(kind, *args)
    except TypeError:  # A class from an extension, which only it can make.
        twin = copy.copy(error)
    else:
        base.__init__(twin, *args)
    if type(twin) is not kind or twin is error:
        raise TypeError("This is no copy")
    vars(twin).update(vars(error))
    slots = (it for owner in kind.__mro__ for it in vars(owner).values())
    for slot in (it for it in slots if type(it) is MemberDescriptorType):
        with suppress(AttributeError):
            # Unset, the fields of an `OSError` read as None. Set to None, they are printed.
            if (value := slot.__get__(error)) is not None or slot.__objclass__ is not OSError:
                slot.__set__(twin, value)
    return twin
