"""Backoff, and when to give up.

A batch that fails in an outage is kept whole. It waits `initial` seconds, then twice as long after each
further failure, up to `max_delay`. Each delay is shortened at random by up to half, and is never shorter than
the sink's `Retry-After`.

    state        a call fails                          a call succeeds
    sending      -> backing off                        done
    backing off  -> backing off, for twice as long     -> sending, with both limits renewed
    at a limit   dead letters with the cause "gave_up"

With keys, each key backs off alone, so that one tenant's outage delays no other. But when several keys fail
in a row the destination is probably down, and trying each of 10,000 keys would flood it. They then also share
one backoff, until any call succeeds.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from random import Random

from forebay.model.deadlines import DEADLINES
from forebay.model.limits import Retry

QUICK_DELAY = 0.01
SEVERAL_KEYS = 4


class Backoff:
    """Owns the delays of one batcher. It needs the lock."""

    def __init__(self, retry: Retry, random: Random) -> None:
        self.quick_delay = min(retry.initial, QUICK_DELAY)
        self._max_delay = math.inf if retry.max_delay is None else retry.max_delay
        self.all_keys_until = -math.inf
        self._initial = retry.initial
        self._random = random
        self._hurry_until = -math.inf
        self._failed_keys: set[Hashable] = set()
        self._shared_failures = 0

    def delay(
        self, failures: int, now: float, shortest_initial: float = 0, longest: float = math.inf
    ) -> float:
        initial = max(self._initial, shortest_initial)
        delay = min(initial * 2.0 ** min(failures - 1, 60), max(longest, initial), self._max_delay)
        delay *= self._random.uniform(0.5, 1)
        return min(delay, DEADLINES.longest_backoff) if self.is_hurried(now) else delay

    def is_hurried(self, now: float) -> bool:
        return now < self._hurry_until

    def jitter(self, seconds: float) -> float:
        """About as long, so that probes do not fall in step with an outage that lasts a round time."""
        return seconds * self._random.uniform(0.9, 1.1)

    def hurry(self, until: float) -> None:
        """Keep delays short, since someone waits to shut down."""
        self._hurry_until, self.all_keys_until = max(self._hurry_until, until), -math.inf

    def key_succeeded(self) -> None:
        self._failed_keys.clear()
        self._shared_failures, self.all_keys_until = 0, -math.inf

    def key_failed(self, key: Hashable, now: float, longest: float) -> None:
        """`longest` limits the pause that all keys may have to take."""
        self._failed_keys.add(key)
        if len(self._failed_keys) >= SEVERAL_KEYS:
            self._failed_keys.clear()
            self._shared_failures += 1
            self.all_keys_until = now + min(self.delay(self._shared_failures, now), longest)


@dataclass(slots=True)
class RetryBudget:
    """How much of its limits one batch or one suspect has used."""

    limits: Retry
    since: float = math.inf
    failures: int = 0

    @property
    def deadline(self) -> float:
        return math.inf if self.limits.give_up_after is None else self.since + self.limits.give_up_after

    def is_last_try(self, now: float) -> bool:
        """Whether a try that fails now reaches a limit."""
        seconds, attempts = self.limits.give_up_after, self.limits.attempts
        is_late = seconds is not None and now >= min(self.since, now) + seconds
        return is_late or self.failures + 1 >= (attempts or math.inf)

    def start(self, now: float) -> None:
        self.since = min(self.since, now)

    def spend(self, now: float) -> bool:
        """Count a failed try, and say whether another is allowed."""
        was_last = self.is_last_try(now)
        self.start(now)
        self.failures += 1
        return not was_last

    def renew(self) -> None:
        self.since, self.failures = math.inf, 0
