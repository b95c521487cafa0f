"""The stored form of an entry."""

import random

from asynccache._values.entry import Entry, Packed, pack_body, parse, with_deadline


def test_any_entry_is_parsed_as_it_was_packed():
    rng = random.Random(0)
    for _ in range(500):
        label, tokens, payload = (rng.randbytes(rng.randrange(40)) for _ in range(3))
        value, until = Packed(rng.randrange(5), rng.randbytes(8), payload), rng.randrange(2**33)
        raw = with_deadline(pack_body(value, label, tokens), until)
        assert parse(raw) == Entry(until, label, tokens, value)


def test_a_cut_or_a_flipped_bit_in_the_body_is_noticed():
    raw = with_deadline(pack_body(Packed(0, b"12345678", b'"payload"'), b"all", b"token"), 1)
    assert parse(raw)
    assert not any(parse(raw[:size]) for size in range(len(raw)))
    assert parse(raw + b" ") is None
    for bit in range(8 * 8, 8 * len(raw)):
        damaged = bytearray(raw)
        damaged[bit // 8] ^= 1 << bit % 8
        assert parse(bytes(damaged)) is None
