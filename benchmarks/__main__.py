"""Run benchmarks one after another. A wrong count or an error fails the run; timing never does."""

import sys
from importlib import import_module

import redis

from benchmarks.harness.options import parse, without_passwords
from benchmarks.harness.workers import WorkerFailed
from tests.support.servers import NoRedis

USUAL = (
    *("storm", "trouble", "hits", "surge", "paths", "overhead", "penetration", "expiry"),
    *("outage", "locks", "scripts", "batches", "values", "staleness", "tenants", "capture"),
)
BENCHMARKS = (*USUAL, "compare")
"""Each is a module with a `run`. Workers import this one too, so it imports none of them."""


def main() -> int:
    names, options = parse(BENCHMARKS, USUAL)
    correct = True
    for name in names:
        try:
            report = import_module(f"benchmarks.{name}").run(options)
        except (NoRedis, WorkerFailed, redis.RedisError) as error:
            print(without_passwords(f"\n{name} stopped: {error}"), file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
        report.publish(name, options)
        correct &= report.correct
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
