"""Interleaved rounds, and the figures taken from them."""

import bisect
import math
import random
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def progress(message: str) -> None:
    print(f"  {message}", file=sys.stderr, flush=True)


def interleave(
    rows: Sequence[str], measure: Callable[[str], T], *, rounds: int, seed: int
) -> dict[str, list[T]]:
    """Measure every row once a round, in a new order each time, so that drift favours none."""
    rng = random.Random(seed)
    results: dict[str, list[T]] = {row: [] for row in rows}
    for number in range(1, rounds + 1):
        print(f"  round {number} of {rounds} ", end="", file=sys.stderr, flush=True)
        for row in rng.sample(rows, len(rows)):
            results[row].append(measure(row))
            print(".", end="", file=sys.stderr, flush=True)
        print(file=sys.stderr)
    return results


def median(values: Iterable[float]) -> float:
    """With an even count this is the higher of the middle two, so it was really measured."""
    return statistics.median_high(values)


def medians_of(rounds: int) -> str:
    return f"Medians of {rounds} interleaved rounds" if rounds > 1 else "One round"


def with_spread(values: Sequence[float]) -> str:
    """The median, and half the range as a share of it if there is a range."""
    middle = median(values)
    if len(values) == 1:
        return f"{middle:,.0f}"
    return f"{middle:,.0f} ±{(max(values) - min(values)) / 2 / max(middle, 1):.0%}"


def typical(results: Sequence[T], figure: Callable[[T], float]) -> T:
    """The round in which `figure` had its median."""
    return sorted(results, key=figure)[len(results) // 2]


def percentile(ordered: Sequence[float], percent: float) -> float:
    """By nearest rank."""
    return ordered[max(0, math.ceil(len(ordered) * percent / 100) - 1)]


def busiest_second(ordered: Sequence[float]) -> int:
    """The most instants that lie in any one second."""
    return max((bisect.bisect_left(ordered, at + 1) - i for i, at in enumerate(ordered)), default=0)


def per_second(instants: Iterable[float], step: float, end: float) -> list[float]:
    """The rate in each `step` seconds from zero to `end`."""
    counts = [0] * math.ceil(end / step)
    for instant in instants:
        if 0 <= (slot := math.floor(instant / step)) < len(counts):
            counts[slot] += 1
    return [round(count / step, 1) for count in counts]
