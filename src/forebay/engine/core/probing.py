"""When the next probe may be sent.

A probe that gets in just as an outage ends has overtaken good items. So probes may take only a small share of
the time, and each waits until its time is earned. They go in *rounds*: the oldest suspect is tried, and if it
fails, the probes that have been earned follow it at once.
"""

from __future__ import annotations

import math

from forebay.engine.core.sink_history import SinkHistory

PROBE_SHARE = 1 / 10
PROBE_SHARE_WITH_KEY = 1 / 50
SHORTEST_CALL = 0.001
"""Probes are counted as taking at least this long, or a sink that fails at once would be flooded."""


class Probing:
    """Owns the rounds of one key, from the first until an item gets in. It needs the lock."""

    def __init__(self, history: SinkHistory, share: float, now: float, *, first_is_free: bool) -> None:
        self.in_round = False
        self.probes_in_round = 0
        self.next_round_at = -math.inf
        self._history = history
        self._share = share
        self._since = now
        self._next_is_free = first_is_free

    def earned_at(self, call_seconds: float) -> float:
        """When a probe that takes this long has been earned."""
        return -math.inf if self._next_is_free else self._paid_until() + self._cost(call_seconds)

    def begin_round(self) -> None:
        self.in_round, self.probes_in_round = True, 0

    def pay(self, seconds: float, now: float, longest_gap: float) -> None:
        """Charge for a probe that failed."""
        if not self._next_is_free:
            self._history.probes_paid_until = self._paid_until() + self._cost(seconds)
        self._next_is_free = False
        self.probes_in_round += 1
        # Rounds grow further apart and longer, so that few calls go to the oldest suspect.
        self.next_round_at = now + min((now - self._since) / 10, longest_gap)

    def _paid_until(self) -> float:
        return max(self._since, self._history.probes_paid_until)

    def _cost(self, seconds: float) -> float:
        return max(seconds, SHORTEST_CALL) / self._share
