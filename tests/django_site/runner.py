"""Runs a file of checks in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path


def run_checks(name, tmp_path, database=None, **environment):
    path = Path(__file__).with_name(f"check_{name}.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", path]
    if database:
        environment["ASYNCCACHE_TEST_DATABASE"] = json.dumps(database)
    done = subprocess.run(
        [*command, f"--basetemp={tmp_path / 'checks'}"],
        cwd=path.parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
