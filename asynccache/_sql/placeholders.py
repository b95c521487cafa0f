"""Each driver's placeholders, to and from the one form that is parsed: `:p0`, `:p1` and so on."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

Slot: TypeAlias = int | str
"""Where a placeholder's value is in the driver's parameters."""
Parameters: TypeAlias = Sequence[Any] | Mapping[str, Any]

Piece: TypeAlias = str | tuple[Any]
"""Text, or a value in a tuple of one."""

_PERCENT = r"%\((?P<name>[^)]*)\)s|(?P<next>%s)|%%"
_STYLES = {
    "qmark": r"\?(?P<number>\d+)|(?P<next>\?)|(?<!:)[:@$](?P<name>\w+)",
    "format": _PERCENT,
    "pyformat": _PERCENT,
    "named": r"(?<!:):(?P<name>\w+)",
    "numeric": r"(?<!:):(?P<number>\d+)",
    "numeric_dollar": r"\$(?P<number>\d+)",
}
_QUOTED = {
    "mysql": r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|`[^`]*+`|\#[^\n]*+""",
    "postgres": r"""\b[eE]'(?:[^'\\]|\\.)*+'|'[^']*+'|"[^"]*+"|(?P<end>\$\w*\$).*?(?P=end)""",
}
_OTHER_QUOTED = r"""'[^']*+'|"[^"]*+"|`[^`]*+`|\[[^\]]*+\]"""
# Only those that every database takes for one. The parser deals with the rest.
_COMMENT = r"--\s[^\n]*+|/\*(?!M?!)(?:[^*/]|\*(?!/)|/(?!\*))*+\*/"


@cache
def _pattern(dialect: str, style: str) -> re.Pattern[str]:
    quoted = _QUOTED.get(dialect, _OTHER_QUOTED)
    return re.compile(f"{quoted}|(?P<comment>{_COMMENT})|{_STYLES[style]}", re.DOTALL)


def unified(sql: str, dialect: str, style: str) -> tuple[str, list[Slot]]:
    """The text, without comments, and the slot of each placeholder in turn."""
    slots: list[Slot] = []

    def replace(found: re.Match[str]) -> str:
        match found.lastgroup:
            case "name":
                slots.append(found["name"])
            case "number":
                slots.append(int(found["number"]) - 1)
            case "next":
                slots.append(len(slots))
            case "comment":
                return " "
            case _:
                return found[0].replace("%%", "%") if "format" in style else found[0]
        return f" :p{len(slots) - 1} "

    return _pattern(dialect, style).sub(replace, sql), slots


def for_driver(pieces: Iterable[Piece], style: str) -> tuple[str, Parameters]:
    """A statement and its parameters, from pieces. A piece that is repeated keeps its number."""
    form = {"qmark": "?", "named": ":p{}", "numeric": ":{}", "numeric_dollar": "${}"}.get(style)
    text: list[str] = []
    values: list[Any] = []
    numbers: dict[int, int] = {}
    for piece in pieces:
        if isinstance(piece, str):
            text.append(piece if form else piece.replace("%", "%%"))
        elif style == "numeric_dollar" and id(piece) in numbers:
            text.append(f"${numbers[id(piece)]}")
        else:
            values += piece
            numbers[id(piece)] = len(values)
            text.append(form.format(len(values)) if form else "%s")
    if style == "named":
        return "".join(text), {f"p{number}": value for number, value in enumerate(values, 1)}
    return "".join(text), tuple(values) if values or form else ()
