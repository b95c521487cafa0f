"""A remembered address is always the one that would be worked out."""

import enum
import inspect
import random
from datetime import UTC, date, datetime
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID

import pytest

from asynccache._keys import addresses as module
from asynccache._keys.addresses import Addresses
from asynccache._keys.binding import Parameters
from asynccache._keys.names import entry_name
from asynccache._keys.scheme import KeyScheme


class Level(enum.IntEnum):
    ONE = 1


class Colour(enum.StrEnum):
    RED = "red"


# Many of these are equal, or hash alike, and have different keys.
SCALARS = [
    *(0, False, 0.0, -0.0, Decimal(0), 1, True, 1.0, Decimal("1.0"), Level.ONE, -1, -2, 2**70),
    *("", "1", "True", "None", "a:b", "red", Colour.RED, b"red", "x" * 300, None),
    *(UUID(int=1), str(UUID(int=1)), date(2024, 1, 1), "2024-01-01", datetime(2024, 1, 1)),
    datetime(2024, 1, 1, tzinfo=UTC),
]
CONTAINERS = [(), (1,), (True,), (1, 1), (1, True), [1], {"a": 1}, frozenset({1})]


def scheme_of(function, key=None, tags=(), ignore=(), vary=None):
    parameters = Parameters("f", inspect.signature(function))
    return KeyScheme("f", parameters, key=key, tags=tags, ignore=ignore, vary=vary or {})


def look_up(addresses, *args, **kwargs):
    """As a cached call does."""
    known = addresses.known.get(addresses.handle_of(*args, **kwargs))
    name, tags, _ = known or addresses.work_out(args, kwargs)
    return name, tags.label


def worked_out(scheme, *args, **kwargs):
    values = scheme.values_of(*args, **kwargs)
    key = scheme.key(values)
    return entry_name(key), scheme.tags(values, key).label


@pytest.mark.parametrize(
    ("function", "options", "values"),
    [
        (lambda a=1: 0, {}, SCALARS + CONTAINERS),
        (lambda a=1: 0, {"key": "k:{a}"}, SCALARS + CONTAINERS),
        (lambda b=0, a=True: 0, {}, SCALARS + CONTAINERS),
        (lambda b=0, a=True: 0, {"key": "{a}-{b}", "tags": ["t:{b}"]}, SCALARS),
        (lambda a=0, b=0: 0, {"key": "k:{a}", "ignore": ["b"], "tags": ["t:{b}"]}, SCALARS),
        (lambda a=0, b=0: 0, {"ignore": ["a", "b"]}, SCALARS + CONTAINERS),
    ],
)
def test_a_remembered_address_equals_a_worked_out_one(function, options, values):
    chance = random.Random(8)
    scheme = scheme_of(function, **options)
    addresses, names = Addresses(scheme), scheme.parameters.names
    for _ in range(3000):
        by_position = chance.randint(0, len(names))
        args = chance.choices(values, k=by_position)
        kwargs = {n: chance.choice(values) for n in names[by_position:] if chance.random() < 0.7}
        assert look_up(addresses, *args, **kwargs) == worked_out(scheme, *args, **kwargs)
    assert addresses.known


@pytest.mark.parametrize("annotation", [int, str, bool, Level, float, int | str])
@pytest.mark.parametrize(
    "options",
    [
        *({}, {"key": "{{0}}:{b}:{a}"}, {"key": "{a}-{b}"}, {"key": "{a}:{b}:{a}"}),
        *({"key": "{a.real}:{b.denominator}"}, {"tags": ["t"]}, {"tags": ["t:{a}"]}),
        *({"key": "x" * 195 + ":{a}:{b}"}, {"ignore": ["a"]}, {"ignore": ["a"], "tags": ["{a}"]}),
    ],
    ids=lambda options: str(options)[-30:],
)
def test_the_form_for_ints_gives_what_would_be_worked_out(options, annotation):
    parameters = Parameters("m.f", inspect.signature(lambda b, a: 0))
    given = {"key": None, "tags": (), "ignore": (), "vary": {}} | options
    scheme = KeyScheme("m.f", parameters, **given, annotation=lambda _: annotation)
    addresses = Addresses(scheme)
    for args in [(5, 7), (0, 1), (1, 0), (-3, 2**70), (12, 12)]:
        assert look_up(addresses, *args) == worked_out(scheme, *args)


@pytest.mark.parametrize(
    "function",
    [lambda *a: 0, lambda a, *b, **c: 0, lambda _type_, _simple_=0: 0, lambda type, bind=0: 0],
)
def test_unusual_signatures(function):
    scheme = scheme_of(function)
    addresses = Addresses(scheme)
    for args in [(1,), (True,), (1, 1), (1, True), ((1, 1),)] * 2:
        assert look_up(addresses, *args) == worked_out(scheme, *args)


def test_an_attribute_is_read_on_every_call():
    addresses = Addresses(scheme_of(lambda user: 0, key="user:{user.id}"))
    user = SimpleNamespace(id=1)
    assert look_up(addresses, user)[0] == entry_name("user:1")
    user.id = 2
    assert look_up(addresses, user)[0] == entry_name("user:2")


def test_vary_is_asked_on_every_call():
    vary = {"tenant": iter("ab").__next__}
    addresses = Addresses(scheme_of(lambda id: 0, key="{tenant}:{id}", vary=vary))
    assert [look_up(addresses, 1)[0] for _ in "ab"] == [entry_name("a:1"), entry_name("b:1")]


def test_classes_that_share_a_method_do_not_share_its_addresses():
    addresses = Addresses(scheme_of(lambda self, id: 0, ignore=["self"]))
    assert look_up(addresses, object(), 1) != look_up(addresses, SimpleNamespace(), 1)


def test_what_is_remembered_is_bounded():
    addresses = Addresses(scheme_of(lambda a: 0))
    look_up(addresses, "x" * (module._LONGEST_TEXT + 1))
    assert not addresses.known
    for number in range(module._REMEMBERED + 10):
        look_up(addresses, number)
    assert 0 < len(addresses.known) <= module._REMEMBERED
