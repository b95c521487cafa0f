"""Callers that share a failed load each raise an exception of their own."""

import asyncio
import errno
import json
import threading
from dataclasses import dataclass

import httpx
import pydantic
import pytest

from asynccache._support.exceptions import copy_error
from tests.helpers import Origin, joined, outcomes, running


class NotFound(Exception):
    def __init__(self, kind, *, id):
        super().__init__(f"no {kind} {id}")
        self.id, self.lock = id, threading.Lock()


class Slotted(Exception):
    __slots__ = ("status",)

    def __init__(self, status):
        self.status = status


@dataclass(frozen=True)
class Frozen(Exception):
    code: int


def raised(call):
    try:
        call()
    except Exception as error:
        return error


ERRORS = [
    NotFound("user", id=7),
    Slotted(404),
    Frozen(3),
    KeyError("k"),
    OSError(errno.ENOENT, "gone", "a.txt"),
    ConnectionResetError("reset"),
    ImportError("no", name="module"),
    ExceptionGroup("both", [KeyError(1), NotFound("order", id=2)]),
    raised(b"\xff".decode),
    raised(lambda: json.loads("{")),
    raised(lambda: pydantic.TypeAdapter(int).validate_python("x")),
    raised(httpx.Response(503, request=httpx.Request("GET", "http://origin")).raise_for_status),
]


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_a_copy_is_like_its_original(error):
    copy = copy_error(error)
    assert copy is not error
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    for name in ("status", "errno", "filename", "name", "start", "__traceback__"):
        assert getattr(copy, name, None) == getattr(error, name, None)


@pytest.mark.parametrize("detach", [True, False])
async def test_nobody_sees_anothers_notes_or_context(cache, cached_row, detach):
    origin = Origin()
    origin.error = error = NotFound("user", id=7)
    error.__cause__ = OSError("refused")
    error.add_note("from the loader")
    row = cached_row(cache, origin, detach=detach)

    async def request(name):
        try:
            raise KeyError(name)
        except KeyError:
            try:
                await row()
            except NotFound as caught:
                caught.add_note(name)
                caught.__cause__.add_note(name)
                return caught

    async def plain():
        return (await outcomes([row()]))[0]

    first, gate = await running(origin, request("first"))
    others = [await joined(cache, call) for call in (request("second"), plain())]
    gate.set()
    own, second, third = await outcomes([first, *others])
    assert own is error
    assert (second.__notes__, second.__cause__.__notes__) == (
        ["from the loader", "second"],
        ["second"],
    )
    assert second.__context__.args == ("second",)
    assert (third.id, third.__notes__, third.__context__) == (7, ["from the loader"], None)
    assert (str(third.__cause__), origin.loads) == ("refused", 1)


async def test_an_error_that_cannot_be_copied_is_not_shared(cache, cached_row, monkeypatch):
    monkeypatch.setattr("asynccache._support.exceptions._twin", lambda *_: 1 / 0)
    row = cached_row(cache, origin := Origin())
    origin.error = error = KeyError("gone")
    first, gate = await running(origin, row())
    other = await joined(cache, row())
    origin.error = None
    gate.set()
    assert await asyncio.gather(first, other, return_exceptions=True) == [error, 1]
