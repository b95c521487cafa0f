"""Keys and fingerprints are the same in every process."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import dataclasses, enum, random
from typing import Literal
from asynccache import Cache
from asynccache._values.shape import fingerprint
from tests.pure.samples import argument, typed

cache = Cache("memory://")

@dataclasses.dataclass
class Filter:
    words: set[str]
    order: Literal["new", "old", "cheap"]

def make(tables):
    @cache.cached(ttl=60)
    async def search(x, **more): return tables
    return search

@cache.cached(ttl=60, key="templated:{x}")
async def templated(x): ...

rng, search = random.Random(0), make(frozenset("abcdef"))
for value in [Filter(set("abcdef"), "new"), Filter, *(argument(rng) for _ in range(300))]:
    print(ascii([search.key(value, **dict.fromkeys(set("abc"))), templated.key(value)]))
for annotation in [Filter, *(typed(rng)[0] for _ in range(30))]:
    print(fingerprint(annotation).hex())
"""


def test_neither_the_hash_seed_nor_how_the_module_is_started_matters(tmp_path, pytestconfig):
    (tmp_path / "app.py").write_text(PROGRAM)
    outputs = [
        subprocess.run(
            [sys.executable, *command],
            cwd=tmp_path,
            env=os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(pytestconfig.rootpath)},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout.splitlines()
        for seed, command in [("1", ["app.py"]), ("2", ["-m", "app"]), ("3", ["-c", "import app"])]
    ]
    assert len(outputs[0]) == 333
    assert outputs[0] == outputs[1] == outputs[2]


SCRIPT = """
from asynccache import Cache
@Cache().cached(ttl=60)
async def price(id): ...
print(price.key(1))
"""


@pytest.mark.parametrize(
    ("packages", "start_in", "path", "name"),
    [
        (["shop", "shop/web"], "", None, "shop.web.app"),
        (["shop", "shop/web"], "shop/web", "", "shop.web.app"),
        (["shop", "shop/web"], "shop/web", None, "app"),
        (["shop/web"], "", "", "shop.web.app"),
        (["shop/web"], "", "shop", "web.app"),
        ([], "", "", "shop.web.app"),
        ([], "", "shop/web", "app"),
        ([], "", None, "app"),
    ],
)
def test_a_script_has_the_name_that_it_is_imported_by(tmp_path, packages, start_in, path, name):
    script = tmp_path / "shop/web/app.py"
    script.parent.mkdir(parents=True)
    script.write_text(SCRIPT)
    for package in packages:
        (tmp_path / package / "__init__.py").touch()
    env = os.environ | {"PYTHONPATH": "" if path is None else str(tmp_path / path)}
    key = subprocess.check_output([sys.executable, script], cwd=tmp_path / start_in, env=env)
    assert key.decode().strip() == f"{name}.price(1)"
