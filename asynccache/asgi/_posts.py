"""Requests that are cached by their body, as for search and GraphQL."""

import json
import re
from collections import deque
from typing import Any
from urllib.parse import unquote_plus

from asynccache.asgi._freshness import number
from asynccache.asgi._protocol import Message, Receive, Scope, fields_of

_TOKENS = re.compile(
    r'"""(?:\\"""|[^"]|"(?!""))*+(?:""")?|"(?:[^"\\\r\n]|\\.)*+"?|#[^\r\n]*+'
    r"|[{}]|\b(?:mutation|subscription)\b"
)
"""Of GraphQL: strings and comments, which hide what is in them, braces, and two keywords."""
_PERSISTED = ("operationName", "variables", "extensions", "documentId", "doc_id")
"""With no `query` beside them, these show a persisted one."""


async def read_body(scope: Scope, receive: Receive, limit: int) -> tuple[bytes | None, Receive]:
    """The body, or None if it is too large, cut short or packed; and a `receive` to read it by."""
    fields = fields_of(scope["headers"])
    if (
        (number(fields.get(b"content-length", b"")) or 0) > limit
        or b"content-encoding" in fields
        or fields.get(b"content-type", b"").lower().startswith(b"multipart/")
    ):
        return None, receive
    body, more, again = bytearray(), True, deque[Message]()
    while more and len(body) <= limit and not again:
        if (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            more = message.get("more_body", False)
        else:
            again.append(message)
    again.appendleft({"type": "http.request", "body": bytes(body), "more_body": more})

    async def receive_again() -> Message:
        return again.popleft() if again else await receive()

    return None if more or len(body) > limit else again[0]["body"], receive_again


def only_reads(body: bytes) -> bool:
    """False for what may be a GraphQL mutation, which a persisted query's id can stand for too."""
    if (parsed := _parsed(body)) is None:
        text = body.decode(errors="replace")
        return not any(map(_writes, [text, *map(unquote_plus, text.split("&"))]))
    for operation in parsed if isinstance(parsed, list) else [parsed]:
        if not isinstance(operation, dict):
            continue
        if isinstance(query := operation.get("query"), str) and query:
            if _writes(query):
                return False
        elif not operation.keys().isdisjoint(_PERSISTED):
            return False
    return True


def _writes(document: str) -> bool:
    """Whether any of its operations is not a query."""
    if "mutation" not in document and "subscription" not in document:
        return False
    depth, named = 0, False
    for token in _TOKENS.findall(document):
        if token == "{" and named:
            return True
        depth += (token == "{") - (token == "}")
        named |= depth <= 0 and token in ("mutation", "subscription")
    return False


def reports_errors(body: bytes) -> bool:
    """Whether a response is one of GraphQL's failures, which come with the status 200."""
    parsed = _parsed(body) if b'"errors"' in body else None
    results = parsed if isinstance(parsed, list) else [parsed]
    return any(isinstance(result, dict) and result.get("errors") for result in results)


def _parsed(body: bytes) -> Any:
    """As lenient as the parsers of applications are, which take UTF-16 and NaN, for example."""
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return None
