"""How many sink calls may run at once. It starts at `concurrency`, which is the ceiling.

When the sink turns a call away, the limit falls to the number of calls that the sink did take. A timeout
lowers it only by one, since the batch may be the cause, and its retries would then fill the few places left.
The limit rises by one after each *round*: as many successes as the limit.

The number of calls that was last too many is tried again only after several rounds, and after more each
time that it is still too many. So a server with a fixed number of slots sees few calls that it must refuse,
while a sink that is back from an outage soon gets the ceiling again.
"""

from __future__ import annotations

import math
from collections.abc import Hashable

from forebay.engine.core.sending.failure import Failure
from forebay.engine.core.sending.retry import SEVERAL_KEYS

FIRST_ROUNDS, MOST_ROUNDS = 4, 64
RETRY_AFTERS_BETWEEN_TRIES = 10
"""A try that draws a `Retry-After` pauses the other calls too, so tries are spaced further apart."""
LONGEST_BETWEEN_TRIES = 60.0


class ConcurrencyLimit:
    """Owns `limit`. It needs the lock.

    Args:
        by_key: One key's failures may be its own, so the limit falls only once several keys fail in a row.
    """

    def __init__(self, ceiling: int, *, by_key: bool) -> None:
        self.limit = self._ceiling = ceiling
        self._keys_to_fall = SEVERAL_KEYS if by_key else 1
        self._failed_keys: set[Hashable] = set()
        self._taken = 0
        """The calls that were running when the latest began, less those turned away since."""
        self._successes = 0
        self._too_many = 0
        self._rounds_before_try = FIRST_ROUNDS
        self._no_try_until = -math.inf

    def call_began(self, running: int) -> None:
        """`running` includes this call."""
        self._taken = running

    def succeeded(self, now: float) -> None:
        self._failed_keys.clear()
        if self.limit == self._ceiling:
            return
        self._successes += 1
        is_try = self.limit + 1 == self._too_many
        rounds = self._rounds_before_try if is_try else 1
        if self._successes >= rounds * self.limit and not (is_try and now < self._no_try_until):
            self.limit, self._successes = self.limit + 1, 0

    def pushed_back(self, key: Hashable, failure: Failure, now: float) -> None:
        self._taken = max((self.limit if failure.timed_out else self._taken) - 1, 0)
        if len(self._failed_keys) < self._keys_to_fall:
            self._failed_keys.add(key)
        if len(self._failed_keys) < self._keys_to_fall or self._taken >= self.limit:
            return
        is_same_again = self._taken + 1 == self._too_many
        longer = min(self._rounds_before_try * FIRST_ROUNDS, MOST_ROUNDS)
        self._rounds_before_try = longer if is_same_again else FIRST_ROUNDS
        self._no_try_until = now + min(
            RETRY_AFTERS_BETWEEN_TRIES * failure.retry_after, LONGEST_BETWEEN_TRIES
        )
        self.limit, self._too_many, self._successes = max(self._taken, 1), self._taken + 1, 0
