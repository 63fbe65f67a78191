"""One batch on its way out: when to retry, split, probe, blame an item or give up.

Decisions only. This module has no I/O, lock or clock: it is told what each call did, and when.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, Literal

from forebay.engine.core.failure import Failure
from forebay.engine.core.pending_batch import FailedItems, PendingBatch
from forebay.model.options import Options, Retry

WHOLE_RETRIES = 2
"""Times a batch that fails in an unknown way is resent whole, before its items are suspected."""
GUESS_LIMIT = 8
"""Items that fail alone in a row, after which the sink is likelier at fault than they are."""
QUICK_RETRIES = 20
QUICK_DELAY = 0.05
"""A first suspect is resent this often, this far apart, before any probe. Most blips end meanwhile."""
MOST_PROBES = 4
"""Untried items that are sent past a suspect in one round."""
LONG_RUN = 256
"""Where a run of bad items is likelier than an outage, probes double each round until this many fail."""
PROBE_SHARE = 0.05
"""Most of an outage spent on probes. If the sink comes back during one, good items have been overtaken."""


class SinkHistory:
    """What all deliveries have learnt of the sink."""

    def __init__(self, options: Options, random: Random) -> None:
        self.retry = options.retry
        self.ordered = options.key is not None or options.concurrency == 1
        self.batch_limit = self._batch_size = options.batch_size
        self.successes = 0
        self.guesses_in_a_row = 0
        self.retries = 0
        self.splits = 0
        self._random = random
        self._fitted = 0

    def delay(self, failures: int) -> float:
        ceiling = math.inf if self.retry.max_delay is None else self.retry.max_delay
        return min(self.retry.initial * 2.0 ** min(failures - 1, 60), ceiling) * self._random.uniform(0.5, 1)

    def took(self, count: int) -> None:
        self.successes += 1
        self.guesses_in_a_row = 0
        if self.batch_limit <= count < self._batch_size:
            self._fitted += 1
            if self._fitted % 10 == 0:
                self.batch_limit = min(self.batch_limit + 1 + self.batch_limit // 10, self._batch_size)

    def too_large(self, count: int) -> None:
        self.batch_limit = min(self.batch_limit, (count + 1) // 2)
        self._fitted = 0


@dataclass(slots=True)
class Suspicion:
    """An item failed alone, and nothing yet shows whether it or the sink is at fault."""

    failure: Failure
    successes: int
    guessed: bool


@dataclass(slots=True)
class Outcome:
    """What left a delivery after one call."""

    written: list[tuple[PendingBatch, Sequence[Any] | None]] = field(default_factory=list)
    failed: list[FailedItems] = field(default_factory=list)


class Delivery:
    """The unsettled parts of one batch, in order. One of them is with the sink at a time.

    The first `_passed` parts are lone suspects, which this round has passed over in search of evidence.
    """

    def __init__(self, batch: PendingBatch, history: SinkHistory, retry: Retry) -> None:
        self.batches = [batch]
        self.keys: set[Hashable] = {batch.key}
        self.resume_at = 0.0
        self.called_at: float | None = None
        """When the call now running began."""
        self.failure: Failure | None = None
        """Why it last backed off, unless the sink has taken something since."""
        self.setbacks = 0
        """How often it has backed off or given up."""
        self._history = history
        self._retry = retry
        self._limit_before = history.batch_limit
        self._quick_retries = 0
        self._bad_run = False
        self._suspects: dict[PendingBatch, Suspicion] = {}
        self._borrowed: set[PendingBatch] = set()
        self._passed = 0
        self._passed_last_round = 0
        self._failures = 0
        self._failing_since = 0.0
        self._unknowns = 0
        self._wrote = False
        self._probes = 0
        self._probe_limit = 1
        self._probe_after = 0.0
        self._outcome = Outcome()

    @property
    def trouble(self) -> Literal["retrying", "broken"] | None:
        if self.failure is None:
            return None
        return "broken" if self.failure.kind == "broken" else "retrying"

    @property
    def current(self) -> PendingBatch:
        return self.batches[self._passed]

    @property
    def wants_probe(self) -> bool:
        """All its items are suspects: it must `borrow` another, or else `rest`."""
        return 0 < len(self.batches) == self._passed

    def borrow(self, batch: PendingBatch) -> None:
        self.batches.append(batch)
        self.keys.add(batch.key)
        self._borrowed.add(batch)

    def begin(self, now: float) -> PendingBatch:
        """Start the next call."""
        if self._passed and self._searching and len(self.current) > 1:
            self._split(1)  # a failed probe must say something about one item
        while not self.current.attempt and len(self.current) > self._history.batch_limit:
            self._split(self._history.batch_limit)
        self.current.attempt += 1
        self.current.calls += 1
        self.called_at = now
        return self.current

    def succeeded(self, results: Sequence[Any] | None = None) -> Outcome:
        batch = self._end()
        self._outcome.written.append((self.batches.pop(self._passed), results))
        self._progress(batch)
        return self._outcome

    def answered(self, results: Sequence[Any], failures: dict[int, Failure], now: float) -> Outcome:
        """The sink gave an outcome for each item. `failures` has those that are errors, by index."""
        batch = self._end()
        self._passed_last_round = 0
        again = [index for index, failure in failures.items() if failure.kind in ("unavailable", "broken")]
        rest = batch if len(again) == len(batch) else batch.part(again)
        rest.maybe_written |= any(failures[index].maybe_written for index in again)
        self.batches[self._passed : self._passed + 1] = [rest] if again else []
        for index in sorted(failures.keys() - again):
            failure, alone = failures[index], batch.part([index])
            alone.maybe_written |= failure.maybe_written
            self._outcome.failed.append(FailedItems(alone, "bad_item", failure.text, failure.error))
        if good := [index for index in range(len(batch)) if index not in failures]:
            self._outcome.written.append((batch.part(good), [results[index] for index in good]))
            self._progress(batch)
        if again:
            self._outage(max((failures[index] for index in again), key=lambda f: f.retry_after), now)
        return self._outcome

    def garbled(self, failure: Failure) -> Outcome:
        """The sink's answer does not say which items it wrote, so none can safely be sent again."""
        batch = self._end()
        batch.maybe_written = True
        self._blame(batch, failure)
        return self._outcome

    def failed(self, failure: Failure, now: float) -> Outcome:
        if self._passed and self.called_at is not None:
            self._probe_after = max(self._probe_after, now) + (now - self.called_at) / PROBE_SHARE
        batch = self._end()
        batch.maybe_written |= failure.maybe_written
        kind = failure.kind
        if kind == "guess" and self._history.guesses_in_a_row >= GUESS_LIMIT:
            kind = "unknown"
        if kind == "unknown":
            self._unknowns += 1
        if kind in ("unavailable", "broken") or (kind == "unknown" and not self._searching):
            self._outage(failure, now)
        elif len(batch) > 1:
            if kind == "too_large":
                self._history.too_large(len(batch))
            self._split((len(batch) + 1) // 2)
        elif kind in ("bad_item", "too_large") or self._outdone(batch):
            if kind == "too_large":
                self._history.batch_limit = self._limit_before  # it was this item, and not the batch's size
            self._blame(batch, failure)
        elif kind == "guess":
            self._guess(batch, failure, now)
        else:
            self._suspect(batch, failure, now)
        return self._outcome

    def rest(self, now: float) -> Outcome:
        """No other item can be had to probe with."""
        self._outcome = Outcome()
        self._let_guesses_stand()
        if self.batches:
            self._end_round(self._suspects[self.batches[0]].failure, now)
        return self._outcome

    @property
    def only_guesses(self) -> bool:
        return all(self._suspects[batch].guessed for batch in self.batches[: self._passed])

    @property
    def _searching(self) -> bool:
        return self._unknowns > WHOLE_RETRIES

    def _end(self) -> PendingBatch:
        self.called_at = None
        self._outcome = Outcome()
        return self.current

    def _split(self, at: int) -> None:
        batch = self.current
        self.batches[self._passed : self._passed + 1] = [batch.part(slice(at)), batch.part(slice(at, None))]
        self._history.splits += 1

    def _progress(self, taken: PendingBatch) -> None:
        """The sink took `taken`, which is the evidence against the suspects that it overtook."""
        self._history.took(len(taken))
        self._wrote = True
        self._failures, self.failure = 0, None
        self._probes, self._probe_limit, self._probe_after = 0, 1, 0
        if not self._passed:
            self._suspects.clear()  # it was an outage, so their failures say nothing about them
        for batch in self.batches[: self._passed]:
            suspicion = self._suspects[batch]
            if suspicion.guessed or (self._history.ordered and batch.key == taken.key):
                self._blame(batch, suspicion.failure)
        self._passed = self._passed_last_round = 0  # the others may still be written, so they try again

    def _blame(self, batch: PendingBatch, failure: Failure) -> None:
        index = self.batches.index(batch)
        del self.batches[index]
        self._passed -= index < self._passed
        self._passed_last_round = 0
        self._suspects.pop(batch, None)
        self._outcome.failed.append(FailedItems(batch, "bad_item", failure.text, failure.error))

    def _outdone(self, batch: PendingBatch) -> bool:
        """Whether the sink has taken another item since this one last failed alone."""
        return batch in self._suspects and self._suspects[batch].successes < self._history.successes

    def _guess(self, batch: PendingBatch, failure: Failure, now: float) -> None:
        self._history.guesses_in_a_row += 1
        if self._history.guesses_in_a_row < GUESS_LIMIT:
            # Blame waits for the next success or the batch's end, in case the guess is withdrawn.
            self._suspects[batch] = Suspicion(failure, self._history.successes, guessed=True)
            self._passed += 1
            self._passed_last_round = 0
            return
        for suspicion in self._suspects.values():
            suspicion.guessed = False
        self._unknowns, self._probe_limit, self._probe_after = WHOLE_RETRIES + 1, GUESS_LIMIT, 0
        self._quick_retries, self._bad_run = QUICK_RETRIES, self._history.successes > 0
        self._suspect(batch, failure, now)

    def _let_guesses_stand(self) -> None:
        for batch in self.batches[: self._passed]:
            if self._suspects[batch].guessed:
                self._blame(batch, self._suspects[batch].failure)

    def _suspect(self, batch: PendingBatch, failure: Failure, now: float) -> None:
        before = self._suspects.get(batch)
        skip, self._passed_last_round = self._passed_last_round, 0
        if self._wrote and len(self.batches) == 1:
            self._blame(batch, failure)
            return
        self._suspects[batch] = Suspicion(failure, self._history.successes, guessed=False)
        if self._passed:
            self._probes += 1
            self._passed += 1
        elif self._too_soon_to_probe(now):
            self._quick_retries += 1
            self._note_setback(failure)
            self._history.retries += 1
            self.resume_at = now + min(self._retry.initial, QUICK_DELAY)
            return
        else:
            # A new kind of error means that what the last round saw of the other suspects is out of date.
            unchanged = before is not None and before.failure.site == failure.site
            self._passed = max(skip, 1) if unchanged else 1
        if self._probes >= self._probe_limit or (not self._probes and now < self._probe_after):
            self._end_round(failure, now)

    def _too_soon_to_probe(self, now: float) -> bool:
        if self._wrote or self._quick_retries >= QUICK_RETRIES or self._retry.attempts is not None:
            return False
        return now - self._failing_since < (self._retry.give_up_after or math.inf) / 4

    def _end_round(self, failure: Failure, now: float) -> None:
        most = LONG_RUN - self._passed if self._bad_run or self._wrote else 0
        self._probes, self._probe_limit = 0, min(2 * self._probe_limit, max(most, MOST_PROBES))
        self._passed_last_round, self._passed = self._passed, 0
        self._back_off(failure, now)

    def _note_setback(self, failure: Failure) -> None:
        self.setbacks += 1
        self.failure = failure

    def _outage(self, failure: Failure, now: float) -> None:
        self._let_guesses_stand()
        self._passed_last_round = 0
        if not self.current.maybe_written:  # or else it may have overtaken the suspects, and must go first
            self._passed = 0
        self._back_off(failure, now)

    def _back_off(self, failure: Failure, now: float) -> None:
        retry = self._retry
        if not self._failures:
            self._failing_since = now
        self._failures += 1
        self._note_setback(failure)
        limit = math.inf if retry.give_up_after is None else self._failing_since + retry.give_up_after
        if now >= limit or self._failures >= (retry.attempts or math.inf):
            self._give_up(failure)
        else:
            self._history.retries += 1
            self.resume_at = min(now + max(self._history.delay(self._failures), failure.retry_after), limit)

    def _give_up(self, failure: Failure) -> None:
        spent = [batch for batch in self.batches if batch not in self._borrowed] or self.batches
        self._outcome.failed += [
            FailedItems(batch, "gave_up", failure.text, failure.error) for batch in spent
        ]
        self.batches = [
            batch for batch in self.batches if batch not in spent
        ]  # probes have a budget of their own
        self._borrowed.clear()
        self._suspects.clear()
        self._failures = self._passed = self._passed_last_round = 0
        self._wrote = False
