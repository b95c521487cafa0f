"""Whatever bytes are stored, reading them gives a value or a miss, and runs nothing of theirs."""

import dataclasses
import enum
import random
import struct
import sys
import tracemalloc
import types
from typing import Any

import orjson
import pytest
from pydantic import BaseModel, ImportString

from asynccache._values import wrappers
from asynccache._values.annotated import TYPED
from asynccache._values.classes import reference
from asynccache._values.codec import ABSENT, BYTES, EXACT
from asynccache._values.entry import Packed
from asynccache._values.forms import FORMS
from tests.pure.values import RECORDS, STANDARD, Cat, Dog, serializer

calls = []


@dataclasses.dataclass
class Watched:
    name: str = ""

    def __post_init__(self):
        calls.append(self)


class Open(enum.Enum):
    A = 1

    @classmethod
    def _missing_(cls, value):
        calls.append(value)


class Plain:
    def __new__(cls):
        calls.append(cls)


def forged(schema, columns, annotation=Any):
    reader = serializer(annotation)
    payload = orjson.dumps(schema) + b"\n" + orjson.dumps(columns)
    return reader.read(EXACT, reader.fingerprint, payload, False)


def an_object(name):
    return ["object", name, [], [], []], [[{"name": "x"}]]


def test_only_a_record_that_the_annotation_admits_is_made_and_none_of_its_code_runs():
    assert type(forged(*an_object(reference(Watched)))) is Watched
    assert forged(*an_object(reference(Dog)), list[Dog | None]) == Dog("x")
    assert forged(*an_object(reference(Dog)), list[Cat]) is ABSENT
    assert forged(*an_object(reference(Plain))) is ABSENT
    assert forged(["value", reference(Open)], [[2]]) is ABSENT
    for factory in (["factory", reference(Watched)], ["plain"]):
        assert forged(["defaultdict", *factory, "plain"], [["eval"], [{}]]) is ABSENT
    assert not calls


def test_nothing_is_imported(monkeypatch):
    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = calls.append
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    monkeypatch.delitem(sys.modules, "bson")

    class Hook(BaseModel):
        target: ImportString

    hook = serializer(Hook)
    assert hook.read(TYPED, hook.fingerprint, b'{"target":"this"}', False) is ABSENT
    for name in ("this:Thing:0", "lazy:Thing:0", "os:system:0"):
        assert forged(*an_object(name)) is ABSENT
    assert forged(["bson.ObjectId", "plain"], [["0" * 24]]) is ABSENT
    assert not calls and not {"this", "bson"} & sys.modules.keys()


@pytest.mark.parametrize("name", ["/etc/passwd", "../../../etc/localtime", "Nowhere/Town"])
def test_a_time_zone_is_not_read_from_any_path(name):
    for form in ("ZoneInfo", "dateutil.tzfile", "pendulum.Timezone"):
        assert forged([form, "plain"], [[name]]) is ABSENT


ENDLESS = ["range", "plain", "plain", "plain"], [["0"], [str(10**15)], ["1"]]
COLLIDING = [hex(n * (2**61 - 1)) for n in range(50_000)]


@pytest.mark.parametrize(
    ("schema", "columns"),
    [
        (["bytearray", "plain"], [[10**12]]),
        (["set", *ENDLESS[0]], ENDLESS[1]),
        (["Fraction", "plain", "plain"], [["1e999999999"], ["1"]]),
        (["Decimal", "int", "plain"], [["f" * 10**6]]),
        (["mixed", 10**15], [[0]]),
        (["tuple"] * 10**5, [[[]]]),
        (["set", "list", "int", "plain"], [[len(COLLIDING)], COLLIDING]),
        (["dict", "int", "plain", "plain"], [[len(COLLIDING)], COLLIDING, COLLIDING]),
        (["set", "list", "frozenset", "list", "int", "plain"], [[2], [9, 9], COLLIDING[:18]]),
        (["ndarray", "plain", "bytes", "plain", "plain"], [["|O8"], ["AAAAAAAAAAA="], [[1]]]),
    ],
    ids=lambda part: str(part[0])[:12],
)
def test_a_payload_that_would_not_finish_is_a_miss(schema, columns):
    assert forged(schema, columns) is ABSENT


def test_a_compressed_payload_cannot_grow_past_its_bound():
    reader, bomb = serializer(), orjson.dumps("a" * 10**7)
    honest = wrappers.compressed(Packed(0, reader.fingerprint, bomb))
    assert len(reader.read(*honest, False)) == 10**7
    unpadded = honest._replace(payload=honest.payload[:2000])
    understated = unpadded.payload[:9] + struct.pack(">I", 1000) + unpadded.payload[13:]
    assert reader.read(*unpadded, False) is ABSENT
    assert reader.read(*unpadded._replace(payload=understated), False) is ABSENT


def test_an_unknown_encoding_is_a_miss():
    reader = serializer(list)
    for encoding in range(BYTES + 1, 256):
        for fingerprint in (reader.fingerprint, bytes(8)):
            assert reader.read(encoding, fingerprint, b"{}\n[]", True) is ABSENT


ODD = [0, -1, 10**18, 1.5, None, True, "", "9" * 50, [], {}, [[]], {"a": 1}]
WORDS = ["plain", "mixed", "list", "dict", "object", "fields", "member", "value", *FORMS]


def mutated(rng, data, others):
    """The JSON with one of its parts replaced, removed or repeated."""
    if not (isinstance(data, list) and data) or rng.random() < 0.1:
        return rng.choice(others)
    at = rng.randrange(len(data))
    middle = rng.choice([[], [data[at]] * 2, *[[mutated(rng, data[at], others)]] * 4])
    return data[:at] + middle + data[at + 1 :]


@pytest.mark.parametrize("seed", range(3))
def test_fuzzed_payloads_give_a_value_or_a_miss_in_little_memory(seed):
    rng, reader = random.Random(seed), serializer()
    sound = [reader.pack([value, (value,)]) for value in [*STANDARD, *(v for _, v in RECORDS)]]
    modules, outcomes = set(sys.modules), []
    tracemalloc.start()
    try:
        for _ in range(3000):
            packed = rng.choice(sound)
            schema, columns = map(orjson.loads, packed.payload.split(b"\n"))
            if rng.random() < 0.5:
                schema = mutated(rng, schema, WORDS + ODD)
            else:
                columns = mutated(rng, columns, ODD)
            packed = packed._replace(payload=orjson.dumps(schema) + b"\n" + orjson.dumps(columns))
            if rng.random() < 0.2:
                encoding, fingerprint, payload = wrappers.several([wrappers.compressed(packed)] * 2)
                at = rng.randrange(len(payload))
                packed = encoding, fingerprint, payload[:at] + rng.randbytes(2) + payload[at + 1 :]
            outcomes.append(reader.read(*packed, False) is ABSENT)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2**20
    assert min(outcomes.count(True), outcomes.count(False)) > 100
    assert not {name for name in sys.modules.keys() - modules if not name.startswith("tzdata")}
