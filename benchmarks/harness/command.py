"""Run benchmarks one after another. A wrong count or an error fails the run; timing never does."""

import sys
from collections.abc import Sequence
from importlib import import_module

import redis

from benchmarks.harness.options import BadInput, parse, without_passwords
from benchmarks.harness.workers import WorkerFailed
from tests.support.servers import NoRedis


def main(command: str, benchmarks: Sequence[str]) -> int:
    names, options = parse(command, benchmarks)
    correct = True
    for name in names:
        try:
            report = import_module(f"benchmarks.{name}").run(options)
        except (BadInput, NoRedis, WorkerFailed, redis.RedisError) as error:
            print(without_passwords(f"\n{name} stopped: {error}"), file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
        report.publish(name, options)
        correct &= report.correct
    return 0 if correct else 1
