"""What is under our keys in Redis: damage is a miss that repairs it; format 1 stays readable."""

import math
import struct
from datetime import UTC, datetime
from decimal import Decimal
from zlib import crc32
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel

from asynccache._values.codec import Serializer
from asynccache._values.entry import Entry, Packed, pack_body, parse, with_deadline
from tests.helpers import Origin
from tests.pure.samples import spelled

FOREIGN = {
    "text": lambda raw, key: raw.set(key, "garbage"),
    "empty": lambda raw, key: raw.set(key, ""),
    "zeros": lambda raw, key: raw.set(key, bytes(100)),
    "binary": lambda raw, key: raw.set(key, bytes(range(256)) * 100),
    "hash": lambda raw, key: raw.hset(key, "a", 1),
    "list": lambda raw, key: raw.rpush(key, "a"),
    "set": lambda raw, key: raw.sadd(key, "a"),
    "stream": lambda raw, key: raw.xadd(key, {"a": 1}),
}


@pytest.fixture
def origin():
    return Origin()


@pytest.fixture
def product(cache, origin):
    @cache.cached(ttl=60, key="product:{id}", tags=["products"], load_timeout=10)
    async def product(id) -> Decimal:
        return Decimal(await origin.query())

    return product


@pytest.mark.parametrize("write", FOREIGN.values(), ids=FOREIGN)
@pytest.mark.parametrize("name", ["v:{product:7}", "t:{products}", "all"])
async def test_foreign_data_is_a_miss_that_repairs_the_entry(
    cache, product, origin, raw, namespace, name, write
):
    assert await product(7) == 1
    assert raw.delete(f"{namespace}:{name}")
    write(raw, f"{namespace}:{name}")
    origin.version = 2
    assert await cache.get("product:7", "absent", type=Decimal) == "absent"
    assert await product(7) == await product(7) == 2
    assert origin.loads == 2
    assert raw.ttl(f"{namespace}:{name}") > 0


@pytest.mark.parametrize("write", FOREIGN.values(), ids=FOREIGN)
async def test_foreign_data_is_not_taken_for_a_lease(product, origin, raw, namespace, write):
    write(raw, lease := f"{namespace}:l:{{product:7}}")
    assert await product(7) == await product(7) == origin.loads == 1
    assert not raw.exists(lease)


@pytest.mark.parametrize("write", FOREIGN.values(), ids=FOREIGN)
async def test_set_and_invalidate_replace_foreign_data(cache, raw, namespace, write):
    for name in ("v:{a}", "l:{a}", "v:{b}", "l:{b}"):
        write(raw, f"{namespace}:{name}")
    assert await cache.set("a", 1, ttl=60)
    assert await cache.get_many(["a", "b"]) == {"a": 1}
    assert await cache.invalidate("b")
    assert not raw.exists(f"{namespace}:v:{{b}}")


def of_format_2(stored):
    checked = b"\x02" + stored[13:]
    return stored[:8] + crc32(checked).to_bytes(4) + checked


def with_payload(payload):
    def damage(stored):
        until, label, tokens, value = parse(stored)
        return with_deadline(pack_body(value._replace(payload=payload), label, tokens), until)

    return damage


DAMAGE = {
    "cut short": lambda stored: stored[:-1],
    "another value": lambda stored: stored[:-2] + b'9"',
    "no deadline": lambda stored: struct.pack(">d", math.nan) + stored[8:],
    "a later format": of_format_2,
    "intact but not JSON": with_payload(b"{"),
    "intact but of another type": with_payload(b'"not a number"'),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
async def test_a_damaged_entry_is_a_miss_that_repairs_it(product, origin, raw, namespace, damage):
    key = f"{namespace}:v:{{product:7}}"
    await product(7)
    raw.set(key, damage(raw.get(key)))
    origin.version = 2
    assert await product(7) == await product(7) == 2
    assert origin.loads == 2


# The samples below are what servers hold. If one stops passing, add a format: do not edit it.

FORMAT_1 = bytes.fromhex(
    "427977420ddf4000 7c203f76 01 00 0102030405060708 00000010 0000002a"
    "616c6c0a743a7b70726f64756374737d 31616161614141414141414141 31616161614242424242424242"
    "7b226964223a377d"
)


def test_format_1_is_read_and_written():
    value = Packed(0, bytes(range(1, 9)), b'{"id":7}')
    label, tokens = b"all\nt:{products}", b"1aaaaAAAAAAAA1aaaaBBBBBBBB"
    assert parse(FORMAT_1) == Entry(1_750_000_000.5, label, tokens, value)
    assert with_deadline(pack_body(value, label, tokens), 1_750_000_000.5) == FORMAT_1


class Image(BaseModel):
    data: bytes
    at: datetime
    score: float = 0


@pytest.mark.parametrize(
    ("encoding", "payload", "annotation", "value"),
    [
        (0, b'[1,1.0,"1",null]', list, [1, 1.0, "1", None]),
        (1, b'["1.10","_w=="]', tuple[Decimal, bytes], (Decimal("1.10"), b"\xff")),
        (
            2,
            b'{"0":{"zone":"Asia/Tokyo","fold":0}}\n["2025-06-01T21:00:00+09:00"]',
            list[datetime],
            [datetime(2025, 6, 1, 21, tzinfo=ZoneInfo("Asia/Tokyo"))],
        ),
        (
            4,
            b'{"1":{"zone":[],"fold":0},"unset":["score"]}\n'
            b'{"data":{"$bytes":"/w=="},"at":"2025-06-01T00:00:00Z","score":0.0}',
            Image,
            Image.model_construct(
                {"data", "at"}, data=b"\xff", at=datetime(2025, 6, 1, tzinfo=UTC), score=0.0
            ),
        ),
    ],
    ids=["plain", "typed", "mended", "marked"],
)
def test_the_payloads_of_format_1_are_read(encoding, payload, annotation, value):
    serializer = Serializer(lambda: annotation)
    assert spelled(serializer.unpack(Packed(encoding, b"", payload))) == spelled(value)
