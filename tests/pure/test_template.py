"""Key and tag templates, through the public classes."""

import random
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID

import pytest

from asynccache import KeyTemplate, TagTemplate, UnstableKey
from asynccache._keys.identity import MAX_TEXT
from tests.pure.samples import Color, Level, tricky_text


@pytest.mark.parametrize(
    ("source", "value", "key", "tag"),
    [
        ("p:{a}", 7, "p:7", "p:7"),
        ("p:{a}", "7", "p:7", "p:7"),
        ("p:{a}", -7, "p:-7", "p:-7"),
        ("p-{a}", -7, "p-%2D7", "p--7"),
        ("p:{a}", "x:y", "p:x%3Ay", "p:x:y"),
        ("p:{a}", "50%", "p:50%25", "p:50%"),
        ("p:{a}", "ü@x.org/é", "p:ü@x.org/é", "p:ü@x.org/é"),
        ("p/{a}.json", "x/y.z", "p/x%2Fy%2Ez.json", "p/x/y.z.json"),
        ("p:{a}", None, "p:%none", "p:None"),
        ("p:{a}", "%none", "p:%25none", "p:%none"),
        ("p:{a}", "{a}", "p:{a}", "p:{a}"),
        ("{{p}}:{a}", True, "{p}:True", "{p}:True"),
        ("{a}", "", "%empty", ""),
        ("p:{a}", Color.RED, "p:red", "p:red"),
        ("p:{a}", Level.HIGH, "p:2", "p:2"),
        ("p:{a}", Decimal("1.50"), "p:1.50", "p:1.50"),
        ("p:{a}", b"\xff", "p:ff", "p:ff"),
        ("p:{a}", UUID(int=1), f"p:{UUID(int=1)}", f"p:{UUID(int=1)}"),
        ("p:{a.b.c}", SimpleNamespace(b=SimpleNamespace(c=7)), "p:7", "p:7"),
    ],
)
def test_rendering(source, value, key, tag):
    assert KeyTemplate(source).render({"a": value}) == key
    assert TagTemplate(source).render({"a": value}) == tag


@pytest.mark.parametrize(
    "source",
    ["{a}:{b}", "{a}-{b}", "x_{a}_{b}_y", "{a}1.a/{b}", "{a}%,{b}", "{a}}}{{{b}", "{a} é {b}"],
)
def test_different_values_never_render_one_key(source):
    rng, template, owners = random.Random(source), KeyTemplate(source), {}
    for _ in range(6000):
        a, b = (rng.choice([tricky_text(rng), tricky_text(rng), None, -1, 1]) for _ in "ab")
        texts = tuple(None if value is None else str(value) for value in (a, b))
        assert owners.setdefault(template.render({"a": a, "b": b}), texts) == texts
    assert len(owners) > 1000


def test_a_container_is_keyed_whole_but_is_no_tag():
    key = KeyTemplate("p:{ids}")
    assert len({key.render({"ids": ids}) for ids in ([1, 2], [12], ["1", "2"], ["1,2"])}) == 4
    with pytest.raises(UnstableKey, match=r"'ids' is a list\. A tag takes one short value"):
        TagTemplate("p:{ids}").render({"ids": [1, 2]})


@pytest.mark.parametrize("kind", [KeyTemplate, TagTemplate])
@pytest.mark.parametrize(
    "source",
    ["", "p:{", "p:}", "{}", "{0}", "{a[0]}", "{a!r}", "{a:>5}", "{a.}", "{ a }", "{a()}", "{a-b}"],
)
def test_a_malformed_template_is_refused(kind, source):
    with pytest.raises(ValueError, match="template"):
        kind(source)


@pytest.mark.parametrize("source", ["{a}{b}", "{a}x{b}", "{a}%{b}"])
def test_fields_in_a_key_need_a_separator(source):
    with pytest.raises(ValueError, match=r"separator such as ':' after \{a\}"):
        KeyTemplate(source)


@pytest.mark.parametrize("kind", [KeyTemplate, TagTemplate])
def test_values_that_cannot_be_rendered(kind):
    template = kind("{user.id}:{user.name}:{page}")
    assert template.fields == ("user", "page")
    with pytest.raises(KeyError, match="needs a value for 'page'"):
        template.render({"user": None})
    with pytest.raises(TypeError, match="dict of values"):
        template.render([1, 2])
    with pytest.raises(UnstableKey, match=r"cannot read \{user.name\}"):
        template.render({"user": SimpleNamespace(id=1), "page": 1})
    for bad in (object(), "x" * (MAX_TEXT + 1)):
        with pytest.raises(UnstableKey, match="'page'"):
            template.render({"user": SimpleNamespace(id=1, name="a"), "page": bad})
