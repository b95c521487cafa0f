"""Telling an origin that says no from one that has failed."""

from collections.abc import Iterator
from contextlib import suppress

_STATUS_ATTRIBUTES = ("status_code", "status", "http_status", "code")
_TRY_AGAIN = (408, 429)
_CLASSES = frozenset(
    ["PermissionError", "PermissionDenied", "Http404", "ObjectDoesNotExist", "NoResultFound"]
)
"""By name, so that none of Django and SQLAlchemy has to be imported."""
_GRPC_CODES = (
    *("INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS", "PERMISSION_DENIED"),
    *("FAILED_PRECONDITION", "OUT_OF_RANGE", "UNAUTHENTICATED"),
)
_DEEPEST = 20


def is_failure(status: int) -> bool:
    """Whether an HTTP status says that the origin could not answer."""
    return status >= 500 or status in _TRY_AGAIN


def is_refusal(error: BaseException | None, depth: int = 0) -> bool:
    """Whether an error, or one that it was raised from, is an answer such as 401 or 404."""
    if error is None or depth > _DEEPEST:
        return False
    for status in _statuses_of(error):
        if isinstance(status, int) and 400 <= status < 600:
            return not is_failure(status)
    if isinstance(error, BaseExceptionGroup):
        return any(is_refusal(part, depth + 1) for part in error.exceptions)
    if isinstance(error, PermissionError) and error.errno:  # From the system, as for a socket.
        return False
    names = {kind.__name__ for kind in type(error).__mro__}
    if "RpcError" in names:
        with suppress(Exception):
            return error.code().name in _GRPC_CODES  # type: ignore[attr-defined]
    return not names.isdisjoint(_CLASSES) or is_refusal(error.__cause__, depth + 1)


def _statuses_of(error: BaseException) -> Iterator[object]:
    """Where web frameworks and HTTP clients keep a status."""
    response = getattr(error, "response", None)
    for holder in (error, response):
        yield from (getattr(holder, name, None) for name in _STATUS_ATTRIBUTES)
    if isinstance(response, dict):  # botocore's, which says 400 when it means 429.
        throttled = "Thr" in str(response.get("Error", {}).get("Code"))
        yield 429 if throttled else response.get("ResponseMetadata", {}).get("HTTPStatusCode")
