"""What can be told of a statement without parsing it. In doubt it writes, to all that it names."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

Boundary: TypeAlias = Literal["begin", "commit", "rollback", "release", "lock"]
"""A statement that may end a transaction."""

LONGEST = 30_000
"""A longer text is neither remembered nor parsed."""

_VERB = re.compile(r"(?:[\s(;]|(?:--|#)[^\n]*+|/\*(?!M?!).*?\*/|/\*M?!\d*)*+(\w*)", re.DOTALL)
_OPTIONS = re.compile(r"\s*set\s+statement\s.*?\sfor\s", re.DOTALL | re.IGNORECASE)
"""What MariaDB allows before any statement."""
_TEXT_OR_COMMENT = re.compile(r"""('[^']*+'|"[^"]*+")|--\s[^\n]*+|/\*(?!M?!).*?\*/""", re.DOTALL)
_BOUNDARIES: dict[str, Boundary] = {
    "begin": "begin",
    "start": "begin",
    "commit": "commit",
    "end": "commit",
    "abort": "rollback",
    "rollback": "rollback",
    "release": "release",
    "lock": "lock",
}
_READS = re.compile("select|table|values|with|declare|")
_NO_ROWS = re.compile(
    "analyze|checkpoint|close|deallocate|desc|describe|discard|explain|fetch|listen|move"
    "|notify|pragma|prepare|reset|savepoint|set|show|unlisten|unlock|use|vacuum|xa"
)
_MAY_ENCLOSE_A_WRITE = ("analyze", "explain", "with")
_DEFINITIONS = ("alter", "attach", "create", "detach", "drop", "rename")
_TEMPORARY = re.compile(r"\s+temp(?:orary)?\s+table\b", re.IGNORECASE)
_WRITE = re.compile(
    r"\b(?:insert\s+[\w\"`]|(?:merge|replace)\s+into\b|delete\s+(?:[\w.,]+\s+){0,9}from\b"
    r"|truncate\s|(?<!for )(?<!key )update[\s\"`])",
    re.IGNORECASE,
)
_END_OF_TARGETS = {
    verb: re.compile(rf"\s(?:{words})[\s(]", re.IGNORECASE)
    for verb, words in {"insert": "select|values", "update": "set", "delete": "where"}.items()
}
_LAST_IS_COMMIT = re.compile(r";\s*commit[\s;]*$", re.IGNORECASE)
_WORD = re.compile(r"\w+")
_CALL = re.compile(r"\b(\w++)[\"`]?\s*+\(")


class Outline(NamedTuple):
    words: frozenset[str]
    calls: frozenset[str]
    """They include the name of every function that it calls."""
    reads: bool
    targets: frozenset[str] | None
    """They include the name of every table that it writes to. None if it does not write."""
    may_delete: bool
    defines: bool
    """It changes the schema."""
    boundary: Boundary | None
    sets_isolation: bool
    is_call: bool
    """It only calls a procedure."""

    @property
    def commits(self) -> bool:
        """MySQL may commit the transaction before it."""
        return self.defines or "truncate" in self.words

    @property
    def only_reads(self) -> bool:
        return self.targets is None and not self.boundary and not self.sets_isolation


def outline_of(sql: str) -> Outline:
    return _remembered(sql) if len(sql) <= LONGEST else _outline(sql)


def _outline(sql: str) -> Outline:
    options = _OPTIONS.match(sql)
    start = _VERB.match(sql, options.end() if options else 0)
    assert start, "the pattern matches the empty string"
    verb, words = start[1].lower(), words_of(sql)
    several = ";" in sql.rstrip("; \t\r\n")
    reads = bool(_READS.fullmatch(verb))
    harmless = reads or verb in _BOUNDARIES or bool(_NO_ROWS.fullmatch(verb))
    targets: frozenset[str] | None = words
    if harmless and not ((several or verb in _MAY_ENCLOSE_A_WRITE) and writes(sql)):
        targets = None
    elif verb in _END_OF_TARGETS and not several:
        end = _END_OF_TARGETS[verb].search(sql, start.end())
        targets = words_of(sql[: end.start()]) if end else words
    elif verb == "create" and not several and _TEMPORARY.match(sql, start.end()):
        targets = frozenset()
    later = re.findall(r";\s*(\w+)", sql.lower()) if several else []
    boundary = _BOUNDARIES.get(verb)
    if several and (boundary != "begin" or "atomic" in words):
        boundary = None
    if several and _LAST_IS_COMMIT.search(sql):
        boundary = "commit"
    return Outline(
        words,
        frozenset(_CALL.findall(sql.lower())),
        reads or several,
        targets,
        may_delete=not (targets or words).isdisjoint(("delete", "replace", "truncate")),
        defines=bool(targets) and any(one in _DEFINITIONS for one in (verb, *later)),
        boundary=None if boundary == "rollback" and "to" in words else boundary,
        sets_isolation=verb in ("set", "begin", "start", "reset") and "isolation" in sql.lower(),
        is_call=verb == "call" and not several,
    )


_remembered = lru_cache(2048)(_outline)


def writes(code: str) -> bool:
    """Whether a statement or a routine's body seems to have a write anywhere in it."""
    if not _WRITE.search(code):
        return False
    # With backslashes or dollar quotes, it is not certain where a comment begins.
    plain = code if "\\" in code or "$$" in code else _TEXT_OR_COMMENT.sub(r"\1 ", code)
    return bool(_WRITE.search(plain))


def words_of(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text.lower()))
