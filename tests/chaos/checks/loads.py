"""Promise 1: one load, and a prompt successor to a loader that dies."""

import itertools
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator

from tests.chaos.checks.facts import Facts
from tests.chaos.checks.spans import Spans
from tests.chaos.history import Harm, Kind, Outcome, Record, Violation
from tests.chaos.terms import FAMILY_OF, LEASE, OLD, REDIS_TIMEOUT, STALL

_TAKEOVER = 1.5 * LEASE
"""One lease, and time to claim it."""
_CLOCK_SAMPLE = 6.0


def check(facts: Facts) -> Iterator[Violation]:
    loads, reads = defaultdict(list), defaultdict(list)
    for load in sorted(facts.of[Kind.LOAD], key=lambda load: load.start):
        if load.key not in OLD.keys:  # Its record starts at its snapshot, before the real load.
            loads[load.key].append(load)
    for read in facts.of[Kind.READ]:
        reads[read.key].append(read)
    lost = _entries_lost(facts)
    for key, own in loads.items():
        yield from _needless(facts, key, own, reads[key], lost)
        yield from _not_taken_over(facts, own, reads[key], lost)
        by_start = {load.start: load for load in own}
        facts.tally["loads"] += len(own)
        facts.tally["loads that another process waited for"] += len(
            {
                load.start
                for read in reads[key]
                if (load := by_start.get(read.since))
                and read.start < load.end
                and read.worker != load.worker
            }
        )


def _entries_lost(facts: Facts) -> Spans:
    """A process repeats its recent invalidations when it meets a new primary, however late.

    That takes a while: on a cluster, a `clear()` among them goes to every partition first.
    """
    spans = list(facts.harm(Harm.ENTRIES))
    for worker in facts.workers:
        away = Spans([*facts.harmed[worker], *facts.outages[worker], *facts.stalls[worker]])
        for start, end in facts.promotions:
            spans += [(a, b + LEASE) for a, b in away if a <= end and start <= b]
    return Spans(spans)


def _needless(
    facts: Facts, key: int, loads: list[Record], reads: list[Record], lost: Spans
) -> Iterator[Violation]:
    changed = Spans((change.record.start, change.settled) for change in facts.changes[key])
    quitters = [r for r in (*loads, *reads) if r.outcome in (Outcome.FAILED, Outcome.CANCELLED)]
    calls = [change.record.start for change in facts.changes[key]]
    quitters += [  # A holder that was overtaken by an invalidation brings nothing either.
        load
        for load in loads
        if load.outcome == Outcome.OK and bisect(calls, load.since) < bisect(calls, load.end)
    ]
    for first, second in itertools.pairwise(loads):
        window = min(first.since, second.since), second.start
        stored_by = min(first.end + LEASE, second.start)
        if (
            lost.touch(*window)
            or facts.troubled(first.worker, first.since, stored_by)
            or facts.troubled(second.worker, second.since, second.start)
        ):
            continue
        # A client's idea of the server's clock is ahead by as much as its last sample was delayed.
        stalled = facts.stalls[second.worker].total(second.since - _CLOCK_SAMPLE, second.start)
        fresh_for = FAMILY_OF[key].ttl - REDIS_TIMEOUT - stalled
        facts.tally["loads with no fault to excuse them"] += 1
        if (
            first.outcome == Outcome.FAILED
            or second.start > first.end + fresh_for
            or changed.touch(*window)
            or any(_waited_in_vain(facts, load, quitters) for load in (first, second))
        ):
            continue
        text = f"key {key} was loaded again, though nothing had removed its entry or lease"
        yield Violation("second-load", second.start, text, (first, second))


def _waited_in_vain(facts: Facts, load: Record, quitters: list[Record]) -> bool:
    """After two holders of the lease have brought nothing, a caller loads without one."""
    gone = sum(load.since - STALL <= r.end and r.start < load.start for r in quitters)
    wait = load.since - LEASE, load.start
    if load.start - load.since > STALL:  # The lease of a troubled process has to run out.
        gone += sum(facts.troubled(other, *wait) for other in _alive(facts, wait[0]))
    return gone >= 2


def _alive(facts: Facts, at: float) -> set[int]:
    return {w for w in facts.workers if w not in facts.deaths or facts.deaths[w].end > at}


def _not_taken_over(
    facts: Facts, loads: list[Record], reads: list[Record], lost: Spans
) -> Iterator[Violation]:
    for dead in loads:
        if dead.outcome != Outcome.OPEN or dead.worker not in facts.deaths:
            continue
        window = dead.end, dead.end + _TAKEOVER
        # Any other process may have been the successor, and been held up before it could load.
        changed = any(
            c.record.start < window[1] and c.settled > dead.since for c in facts.changes[dead.key]
        )
        free = dead.end + (0 if changed else LEASE / 2)
        rivals = _alive(facts, free) - {
            w for w, f in facts.deaths.items() if f.name == "kill-client" and f.start < free
        }
        if (
            lost.touch(*window)
            or facts.stalls[dead.worker].total(dead.end - LEASE, dead.end) > LEASE / 6
            or any(facts.troubled(rival, free, window[1]) for rival in rivals)
        ):
            continue
        facts.tally["deaths of a loader with no other fault"] += 1
        if any(load.start < window[1] and load.end > window[0] for load in loads):
            continue
        for read in reads:
            if read.start < dead.end + LEASE and read.end > window[1]:
                text = f"nobody took over key {dead.key} within a lease of its loader's death"
                yield Violation("takeover", window[1], text, (dead, read))
                break
