"""The `rate` option: how much may be sent now, given the calls of the last `per` seconds."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

from forebay.model.limits import Rate

LATEST_ARRIVAL = 0.05
"""A server counts a call when it arrives, some time between its start and its end. So a call is counted here
from its end, or from this share of `per` after its start if that is sooner."""
LONGEST_CONNECTING = 0.25
"""A cold call must connect first. It gets as much more as it outlasts the fastest, up to this share."""


@dataclass(slots=True)
class Usage:
    began: float
    items: int
    size: int
    cold: bool
    """It is among the first calls, or the first after a pause."""
    seconds: float = math.inf


class RateWindow:
    """Owns the record of recent calls. It needs the lock."""

    def __init__(self, rate: Rate) -> None:
        self._per = rate.per
        self._limits = (rate.calls or math.inf, rate.items or math.inf, rate.size or math.inf)
        self._recent: deque[Usage] = deque()
        self._items = self._size = 0
        self._last_ended, self._fastest = -math.inf, math.inf

    def room(self, now: float) -> tuple[float, float]:
        """How many items, of what total size, a call may carry now."""
        while self._recent and self._expires(self._recent[0]) <= now:
            usage = self._recent.popleft()
            self._items, self._size = self._items - usage.items, self._size - usage.size
        return self._limits[1] - self._items, self._limits[2] - self._size

    def allowed_at(self, items: int, size: int) -> float:
        """When one more call of this size fits. One that is over a limit by itself waits for all the rest."""
        most_calls, most_items, most_size = self._limits
        calls, items, size, moment = len(self._recent) + 1, self._items + items, self._size + size, -math.inf
        for usage in self._recent:
            if calls <= most_calls and items <= most_items and size <= most_size:
                break
            calls, items, size = calls - 1, items - usage.items, size - usage.size
            moment = max(moment, self._expires(usage))
        return moment

    def begin(self, items: int, size: int, now: float) -> Usage:
        self.room(now)
        self._recent.append(Usage(now, items, size, cold=now > self._last_ended + 2 * self._per))
        self._items, self._size = self._items + items, self._size + size
        return self._recent[-1]

    def end(self, usage: Usage, now: float) -> None:
        usage.seconds, self._last_ended = now - usage.began, now
        self._fastest = min(self._fastest, usage.seconds)

    def _expires(self, usage: Usage) -> float:
        latest = self._per * LATEST_ARRIVAL
        if usage.cold and usage.seconds < math.inf:
            latest += min(usage.seconds - self._fastest, self._per * LONGEST_CONNECTING)
        return usage.began + min(usage.seconds, latest) + self._per
