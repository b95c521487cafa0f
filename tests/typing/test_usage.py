"""Type checkers accept right calls to cached functions and report wrong ones."""

import subprocess
import sys
from pathlib import Path

import pytest

USAGE = [Path(__file__).with_name(name) for name in ("usage.py", "blocking_usage.py")]


@pytest.mark.parametrize(
    "checker",
    [["mypy", "--strict", "--follow-imports=silent"], ["pyright", "--pythonpath", sys.executable]],
    ids=lambda checker: checker[0],
)
def test_just_the_marked_mistakes_are_reported(checker, pytestconfig, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Or it looks for a newer release.
    checked = subprocess.run(
        [sys.executable, "-m", *checker, *USAGE],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
