"""Which errors are an answer of "no", with the classes that libraries really raise."""

import errno
import urllib.error
from types import SimpleNamespace

import fastapi
import httpx
import pytest
from django.core.exceptions import PermissionDenied
from django.http import Http404
from litestar.exceptions import NotAuthorizedException
from sqlalchemy.exc import NoResultFound, OperationalError

from asynccache._support.refusals import is_refusal


def from_httpx(status):
    request = httpx.Request("GET", "http://origin.test")
    return httpx.HTTPStatusError("", request=request, response=httpx.Response(status))


def from_urllib(status):
    with urllib.error.HTTPError("", status, "", {}, None) as error:
        return error


def having(base=Exception, **attributes):
    return type("Error", (base,), attributes)()


def from_botocore(status, code="Denied"):
    return having(
        response={"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    )


def from_grpc(name):
    return having(type("RpcError", (Exception,), {}), code=lambda _: SimpleNamespace(name=name))


def caused_by(cause, error=None):
    error = error or RuntimeError()
    error.__cause__ = cause
    return error


@pytest.mark.parametrize("make", [fastapi.HTTPException, from_httpx, from_urllib, from_botocore])
def test_a_status_decides(make):
    statuses = 400, 401, 403, 404, 408, 410, 429, 500, 503
    assert [status for status in statuses if is_refusal(make(status))] == [400, 401, 403, 404, 410]


def test_answers_of_no():
    errors = [
        *(PermissionError("revoked"), PermissionDenied(), Http404(), NoResultFound()),
        *(NotAuthorizedException(), from_grpc("UNAUTHENTICATED"), caused_by(from_httpx(401))),
        ExceptionGroup("", [OSError(), from_httpx(403)]),
    ]
    assert [error for error in errors if not is_refusal(error)] == []


def test_failures():
    circular = RuntimeError()
    errors = [
        *(OSError(), TimeoutError(), KeyError(404), PermissionError(errno.EACCES, "socket")),
        *(OperationalError("", (), OSError()), from_grpc("UNAVAILABLE"), httpx.ConnectError("")),
        *(from_botocore(400, "ThrottlingException"), caused_by(circular, circular)),
        caused_by(from_httpx(404), fastapi.HTTPException(502)),
    ]
    assert [error for error in errors if is_refusal(error)] == []
