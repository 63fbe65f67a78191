"""The `rate` option: how much may be sent now, given the calls of the last `per` seconds.

A `RateWindow` counts those calls itself. With `shared`, the count is outside the process, and a `SharedRate`
stands in: a worker asks the count before each call, and the call then begins on the *permit* that came back.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from forebay.model.limits import Rate, RateReply, RateRequest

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
        self._limits = rate.limits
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


class SharedRate:
    """Owns the latest request to a shared count, and what came of it. It needs the lock.

    A call is charged before it begins, so the margin for its arrival is fixed then. A permit that is not used
    within that margin lapses, since the count would forget the call too soon.
    """

    def __init__(self, rate: Rate) -> None:
        self.is_reachable = True
        self._rate = rate
        self._request = RateRequest(0, 0, (), 0)
        self._permitted_items = 0
        self._asked_at = self._ask_again_at = self._last_ended = -math.inf
        self._delay = 0.0
        """How long the last request took. The next margin allows for twice that."""

    def has_permit(self, now: float) -> bool:
        if self._permitted_items and now > self._asked_at + self._request.margin:
            self._permitted_items, self._delay = 0, max(self._delay, self._request.margin)
        return self._permitted_items > 0

    def request(self, sizes: Sequence[int], least: int, most: int, now: float) -> RateRequest | None:
        """What to ask before a call with `least` to `most` items of these sizes. None if it may begin."""
        totals = [float(total) for total in accumulate(sizes[:most])] if self._rate.size else []
        items, size = self.room(now)
        if self.has_permit(now) and least <= items and not (totals and totals[least - 1] > size):
            return None
        per = self._rate.per
        is_cold = now > self._last_ended + 2 * per
        margin = max(per * LATEST_ARRIVAL, 2 * self._delay) + is_cold * min(per, 1) * LONGEST_CONNECTING
        self._request = RateRequest(least, most, totals, margin)
        self._asked_at, self._permitted_items = now, 0
        return self._request

    def answered(self, reply: RateReply | None, now: float) -> None:
        """None means that the count could not be reached."""
        self.is_reachable = reply is not None
        if reply is not None:
            self._permitted_items, self._ask_again_at = reply.items, now + reply.wait
            self._delay = now - self._asked_at

    def room(self, now: float) -> tuple[float, float]:
        """How many items, of what total size, the permit allows. Without a permit nothing is known."""
        if not self.has_permit(now):
            return math.inf, math.inf
        items, size = self._permitted_items, self._request.size_of(self._permitted_items)
        return items if self._rate.items else math.inf, size if self._rate.size else math.inf

    def allowed_at(self, items: int, size: int) -> float:
        """When to ask."""
        return self._ask_again_at

    def begin(self, items: int, size: int, now: float) -> Usage:
        self._permitted_items = 0
        return Usage(now, items, size, cold=False)

    def end(self, usage: Usage, now: float) -> None:
        self._last_ended = now


def rate_counter(rate: Rate | None) -> RateWindow | SharedRate | None:
    if rate is None:
        return None
    return RateWindow(rate) if rate.shared is None else SharedRate(rate)
