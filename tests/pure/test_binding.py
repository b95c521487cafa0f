"""Binding a call gives what Python itself would give the function."""

import inspect
import random

import pytest

from asynccache._keys.binding import Parameters


def everything(a, b=2, /, c=3, *rest, d, bind=5, **more):
    return a, b, c, rest, d, bind, more


parameters = Parameters("everything", inspect.signature(everything))


def test_random_calls_bind_or_fail_as_python_does():
    rng, accepted = random.Random(0), 0
    for _ in range(1000):
        args = range(10, 10 + rng.randrange(6))
        kwargs = dict.fromkeys(rng.sample(["a", "c", "d", "bind", "self"], rng.randrange(4)), "k")
        try:
            expected = everything(*args, **kwargs)
        except TypeError as error:
            with pytest.raises(TypeError) as caught:
                parameters.values_of(*args, **kwargs)
            assert str(caught.value) == str(error)
            continue
        accepted += 1
        assert parameters.values_of(*args, **kwargs) == expected
        assert tuple(parameters.bind_partial(args, kwargs).values()) == expected
        by_position, by_name = parameters.call_of(expected)
        assert everything(*by_position, **by_name) == expected
    assert accepted > 100


def test_a_partial_call_has_what_is_given_and_the_defaults():
    bound = parameters.bind_partial((), {"d": 4})
    assert bound == {"b": 2, "c": 3, "rest": (), "d": 4, "bind": 5, "more": {}}
