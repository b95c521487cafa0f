"""What the benchmarks take from their user: trace files, and the names of cases."""

import gzip
import lzma
import struct

import pytest

from benchmarks.harness.options import BadInput, choose
from benchmarks.harness.trace import read_trace

NUMBERS = struct.pack(">4i", -268435455, 7, -268435455, 2**31 - 1)
LINES = "tea\ncafé au lait\ntea\n7\n".encode()


@pytest.mark.parametrize(
    ("name", "data", "form"),
    [
        ("shop.trace", NUMBERS, None),
        ("shop.trace.xz", lzma.compress(NUMBERS), None),
        ("shop.dat", NUMBERS, "int32"),
        ("shop.txt", LINES, None),
        ("shop", LINES.rstrip(), None),
        ("shop.log.GZ", gzip.compress(LINES, mtime=0), None),
        ("shop.trace", LINES, "text"),
        ("windows.txt", b"\xef\xbb\xbf" + LINES.replace(b"\n", b" \r\n\r\n"), None),
        ("latin.txt", "é\nè\né\n7".encode("latin-1"), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_keys_are_numbered_as_they_appear(tmp_path, name, data, form):
    (path := tmp_path / name).write_bytes(data)
    assert list(read_trace(path, 100, form)) == [0, 1, 0, 2]
    assert list(read_trace(path, 2, form)) == [0, 1]


@pytest.mark.parametrize(
    ("name", "data", "problem"),
    [
        ("absent.txt", None, "No such file"),
        ("blank.txt", b"\n \n", "has no keys"),
        ("short.trace", NUMBERS[:-1], "ends inside a 32-bit key"),
        ("text.trace", b"1\n2\n3\n4\n", "looks like text"),
        ("numbers.txt", NUMBERS, "line 1 has a zero byte"),
        ("wide.txt", LINES.decode().encode("utf-16"), "Save text as UTF-8"),
        ("long.txt", b"1\n" + b"2," * 6000, "line 2 has over 10,000 characters"),
        ("plain.txt.xz", LINES, "not supported"),
        ("cut.txt.gz", gzip.compress(LINES, mtime=0)[:-12], "ended before"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_trace_is_refused_by_name(tmp_path, name, data, problem):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(BadInput, match=f"{name}.*{problem}"):
        read_trace(tmp_path / name, 100)


def test_a_whole_name_is_chosen_before_a_part():
    names = ["set", "set_many, 1,000 keys", "get_many, 1,000 keys"]
    assert choose(names, []) == names
    assert choose(names, ["set"]) == names[:1]
    assert choose(names, ["1000-keys"]) == names[1:]
    with pytest.raises(BadInput, match="choose from set, set_many-1000-keys"):
        choose(names, ["put"])
