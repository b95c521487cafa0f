"""Promise 6: calls answer, the cap holds, and service recovers."""

from collections import defaultdict
from collections.abc import Iterator

from tests.chaos.checks.facts import Facts
from tests.chaos.checks.spans import Spans
from tests.chaos.history import Kind, Violation
from tests.chaos.terms import LOAD_TIMEOUT, OLD, OUTAGE_LOADS, PAGE, RECOVERY

HUNG = LOAD_TIMEOUT / 2
_CALLS = (Kind.READ, Kind.INVALIDATE, Kind.SET, Kind.INVALIDATE_TAG, Kind.CLEAR, Kind.HOLD)


def check(facts: Facts) -> Iterator[Violation]:
    yield from _hung(facts)
    yield from _over_the_cap(facts)
    yield from _unrecovered(facts)


def _hung(facts: Facts) -> Iterator[Violation]:
    for kind in _CALLS:
        for call in facts.of[kind]:
            took = call.end - call.start
            if took > HUNG and took - facts.stalls[call.worker].total(call.start, call.end) > HUNG:
                yield Violation("hung", call.end, f"a call took {took:.1f} s", (call,))


def _over_the_cap(facts: Facts) -> Iterator[Violation]:
    """A batch is one load, and a page lends its place to the load that it waits for.

    The record of a load from a snapshot starts before the load, so those are left out.
    """
    runs = defaultdict(dict)
    for load in facts.of[Kind.LOAD]:
        counts = load.key not in PAGE.keys and load.key not in OLD.keys
        if counts and not facts.outages[load.worker].gaps(load.since, load.start):
            runs[load.worker][load.start] = load
    for worker, loads in runs.items():
        facts.tally["loads in an outage"] += len(loads)
        running = []
        for start, load in sorted(loads.items()):
            outages = facts.outages[worker]
            running = [r for r in running if r.end > start and not outages.gaps(r.start, start)]
            running.append(load)
            if len(running) == OUTAGE_LOADS + 1:
                text = f"worker {worker} ran more than {OUTAGE_LOADS} loads at once in an outage"
                yield Violation("over-cap", start, text, (running[0], load))


def _unrecovered(facts: Facts) -> Iterator[Violation]:
    for outage in facts.of[Kind.OUTAGE]:
        facts.tally["outages"] += 1
        worker = outage.worker
        cause = Spans([*facts.harmed[worker], *facts.stalls[worker]])
        for start, end in cause.gaps(outage.start, outage.end):
            if end - start > RECOVERY:
                text = f"worker {worker} did without Redis for {end - start:.1f} s of calm"
                yield Violation("recovery", start + RECOVERY, text, (outage,))
