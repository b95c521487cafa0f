"""What a server's clock showed at a moment on ours, within bounds that are certain."""

import math
from typing import NamedTuple

from asynccache._support.clock import monotonic

_DRIFT = 1e-3
"""How fast two clocks may part. NTP slews each by at most half of this."""


class Reading(NamedTuple):
    """At `at`, the server's clock less `monotonic()` was between `low` and `high`."""

    at: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    steady_since: float = -math.inf
    """When the server's clock was last found to have jumped."""

    def updated(self, asked_at: float, shown: float) -> "Reading":
        """With the time in a reply that has just come."""
        now = monotonic()
        drift, low, high = (now - self.at) * _DRIFT, shown - now, shown - asked_at
        if low > self.high + drift or high < self.low - drift:
            return Reading(now, low, high, now)
        low, high = max(low, self.low - drift), min(high, self.high + drift)
        return Reading(now, low, high, self.steady_since)

    def earliest(self, moment: float) -> float:
        """The least that the server's clock can have shown then, if it has not jumped since."""
        return moment + self.low - abs(moment - self.at) * _DRIFT
