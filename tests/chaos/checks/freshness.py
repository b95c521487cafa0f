"""Promises 2 and 7: no call that starts after an invalidation gets a value from before it."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator

from tests.chaos.checks.facts import Change, Facts
from tests.chaos.history import FROM_A_COPY, Kind, Outcome, Record, Violation
from tests.chaos.terms import MAX_STALENESS, REDIS_TIMEOUT


def check(facts: Facts) -> Iterator[Violation]:
    sources = {r.start: r for kind in (Kind.LOAD, Kind.SET) for r in facts.of[kind]}
    born = {start: _born(source) for start, source in sources.items()}
    calls, first_return, first_confirmed = {}, {}, {}
    for key, changes in facts.changes.items():
        calls[key] = [change.record.start for change in changes]
        ends = [math.inf, *(change.record.end for change in reversed(changes))]
        first_return[key] = list(itertools.accumulate(ends, min))[::-1]
        first_confirmed[key] = min((change.confirmed for change in changes), default=math.inf)

    hits = local = tested = 0
    for read in facts.of[Kind.READ]:
        _, _, key, start, _, outcome, since, _, _ = read
        if not since:
            continue
        if sources[since].end < start:
            hits += 1
            local += outcome == Outcome.LEASED
            tested += first_confirmed[key] < start
        later = bisect_right(calls[key], born[since])
        if first_return[key][later] < start:
            overtaken = facts.changes[key][later : bisect_right(calls[key], start)]
            yield from _judge(facts, read, overtaken, sources)
    facts.tally.update(
        {"hits": hits, "local hits": local, "hits after a confirmed invalidation": tested}
    )


def _born(source: Record) -> float:
    """An invalidation that is called after this must beat the value."""
    if source.kind == Kind.LOAD:
        return source.start
    # A `set` acts at some time during its call, or if unconfirmed, until its deadline.
    return source.end + (0 if source.outcome == Outcome.OK else REDIS_TIMEOUT)


def _judge(
    facts: Facts, read: Record, overtaken: list[Change], sources: dict[float, Record]
) -> Iterator[Violation]:
    relay = sources.get(read.relay)
    excuse = None
    for change in overtaken:
        own = change.record.worker == read.worker
        binding = change.record.end if own else change.confirmed
        if binding >= read.start:
            continue
        local = read.outcome in FROM_A_COPY
        if local and not own and read.start < binding + MAX_STALENESS:
            excuse = excuse or "old values excused: local copy"
        elif _deposed(facts, read, change, relay):
            excuse = "old values excused: deposed primary"
        else:
            text = (
                f"worker {read.worker} got version {read.number} of key {read.key}, "
                f"{read.start - binding:.3f} s after {'it' if own else 'another'} invalidated it"
            )
            evidence = filter(None, (sources[read.since], relay, change.record, read))
            yield Violation("stale", read.start, text, tuple(evidence))
            return
    if excuse:
        facts.tally[excuse] += 1


def _deposed(facts: Facts, read: Record, change: Change, relay: Record | None) -> bool:
    """Whether the reader, the writer, or the maker of a page was talking to a deposed primary."""
    copied = MAX_STALENESS if read.outcome in FROM_A_COPY else 0
    return (
        facts.deposed[read.worker].touch(read.start - copied, read.end)
        or facts.deposed[change.record.worker].touch(change.record.start, change.settled)
        or (relay is not None and facts.deposed[relay.worker].touch(relay.start, relay.end))
    )
