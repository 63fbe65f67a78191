"""How many sink calls may run at once. It starts at `concurrency`, which is the ceiling.

When the sink turns a call away, the limit falls to the number of calls that the sink did take. A timeout
lowers it by one, since the batch may be the cause. The failure may be chance, so the next success undoes the
fall, unless one of these shows that load is the cause:

- Many calls are turned away: at least three, and a third of the limit. Five successes cancel one of them.
- It asks for a pause with `Retry-After`, other than on a 503.
- Two *tries* in a row fail. A try is the first call to bring back the number that was last too many.
- A batch times out for the first time. With keys it must be the key's first timeout since its last success.

The limit then rises by one after each *round*: as many successes as the limit. A try waits for several
rounds, and for more each time that it fails. So a server with a fixed number of slots sees few calls that it
must refuse, failures at random cost little, and a sink that is back from an outage soon gets the ceiling.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable

from forebay.engine.core.sending.delivery import Call
from forebay.engine.core.sending.failure import Failure
from forebay.engine.core.sending.retry import SEVERAL_KEYS
from forebay.model.options import Options

ROUNDS_BEFORE_TRY = (1, 1, 4, 16, 64)
"""By the number of tries that have failed."""
LOAD_IS_SHOWN = 2
"""The failed tries that show it. Any other evidence counts as that many."""
SEVERAL_CALLS, SUCCESSES_TO_CANCEL = 3, 5
RETRY_AFTERS_BETWEEN_TRIES = 10
"""A try that draws a `Retry-After` pauses the other calls too, so tries are spaced further apart."""
LONGEST_BETWEEN_TRIES = 60.0
MOST_KEYS_REMEMBERED = 1000


class ConcurrencyLimit:
    """Owns `limit`. It needs the lock."""

    def __init__(self, options: Options) -> None:
        self.limit = self._ceiling = options.concurrency
        self._lasting_limit = self.limit
        """What the next success restores."""
        self._keyed = options.keyed
        self._keys_to_fall = 1 if options.key is None else SEVERAL_KEYS
        """One key's failures may be its own, so the limit falls only once several keys fail in a row."""
        self._failed_keys: set[Hashable] = set()
        self._timed_out_keys: dict[Hashable, None] = {}
        self._taken = 0
        """The calls that were running when the latest began, less those turned away since."""
        self._turned_away = 0.0
        self._successes = self._too_many = self._failed_tries = 0
        self._number_of_try = math.inf
        self._no_try_until = -math.inf

    def has_room_for_new(self, running: Collection[Call]) -> bool:
        """Keys that keep timing out are not counted here, or they would take every place from the others."""
        if not self._timed_out_keys:
            return len(running) < self.limit
        return sum(call.batch.key not in self._timed_out_keys for call in running) < self._lasting_limit

    def call_began(self, call: Call, running: int) -> None:
        """`running` includes this call."""
        self._taken = running
        if running == self._too_many:
            self._number_of_try = min(self._number_of_try, call.number)

    def succeeded(self, call: Call, now: float) -> None:
        self._failed_keys.clear()
        self._timed_out_keys.pop(call.batch.key, None)
        if self._turned_away:
            self._turned_away = max(self._turned_away - 1 / SUCCESSES_TO_CANCEL, 0)
        self.limit = self._lasting_limit
        if self.limit == self._ceiling:
            return
        self._successes += 1
        is_try = self._lasting_limit + 1 == self._too_many
        rounds = ROUNDS_BEFORE_TRY[self._failed_tries] if is_try else 1
        if self._successes >= rounds * self._lasting_limit and not (is_try and now < self._no_try_until):
            self.limit = self._lasting_limit = self.limit + 1
            self._successes = 0

    def pushed_back(self, call: Call, failure: Failure, now: float) -> None:
        is_first_timeout = failure.timed_out and self._note_timeout(call)
        self._taken = max((self.limit if failure.timed_out else self._taken) - 1, 0)
        if len(self._failed_keys) < self._keys_to_fall:
            self._failed_keys.add(call.batch.key)
        if len(self._failed_keys) < self._keys_to_fall or self._taken >= self.limit:
            return
        self.limit = max(self._taken, 1)
        if is_first_timeout:
            self._failed_tries, self._too_many = LOAD_IS_SHOWN, self._lasting_limit
            self._lasting_limit, self._successes = max(self._lasting_limit - 1, 1), 0
        elif not failure.timed_out:
            self._chance_or_load(call, failure, now)

    def _chance_or_load(self, call: Call, failure: Failure, now: float) -> None:
        """A call was turned away, and the limit has fallen. Make that last if load is shown."""
        many = max(SEVERAL_CALLS, self._lasting_limit / 3)
        self._turned_away = min(self._turned_away + 1, many)
        # Calls that begin together reach the sink in any order, so a try's neighbour may fail in its place.
        if abs(call.number - self._number_of_try) <= self._keys_to_fall:
            self._failed_tries = min(self._failed_tries + 1, len(ROUNDS_BEFORE_TRY) - 1)
        else:
            self._failed_tries = max(self._failed_tries - 1, 0)
        self._too_many, self._number_of_try = self._taken + 1, math.inf
        if self._turned_away == many or (failure.retry_after and failure.code != "503"):
            self._failed_tries = max(self._failed_tries, LOAD_IS_SHOWN)
        if self._failed_tries >= LOAD_IS_SHOWN:
            self._lasting_limit, self._successes = self.limit, 0
            pause = RETRY_AFTERS_BETWEEN_TRIES * failure.retry_after
            self._no_try_until = now + min(pause, LONGEST_BETWEEN_TRIES)

    def _note_timeout(self, call: Call) -> bool:
        """True if it is the first of its batch or, with keys, the first since its key's last success."""
        if not self._keyed:
            return call.batch.calls == 1
        is_first = call.batch.key not in self._timed_out_keys
        self._timed_out_keys[call.batch.key] = None
        if len(self._timed_out_keys) > MOST_KEYS_REMEMBERED:
            del self._timed_out_keys[next(iter(self._timed_out_keys))]
        return is_first
