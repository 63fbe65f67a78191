"""One batch on its way out: when to send it again, split it, or give up.

    the call failed with     several items                        one item
    an outage                back off, and keep it whole          the same
    BadItem                  split                                a dead letter
    a refusal, or too large  split                                refused (see below)
    an unrecognised error    send it whole twice more, then split  a suspect
    5xx, to the retry limit  split                                a suspect

An error like ValueError also splits a batch that reaches its retry limit first.

Parts are sent in order, one at a time. A refused item becomes a dead letter once another item gets in or the
batch ends. Until then it can still be held, should it turn out that the destination refuses everything.
`isolation` takes over suspects and held items.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from forebay.engine.core.failure import Failure
from forebay.engine.core.pending_batch import FailedItems, PendingBatch
from forebay.engine.core.retry import Backoff, RetryBudget
from forebay.engine.core.sink_history import SinkHistory
from forebay.model.dead_letter import Cause
from forebay.model.limits import Retry

WHOLE_RETRIES = 2


@dataclass(slots=True)
class Outcome:
    """What one call led to."""

    written: list[tuple[PendingBatch, Sequence[Any] | None]] = field(default_factory=list)
    failed: list[FailedItems] = field(default_factory=list)
    suspects: list[tuple[PendingBatch, Failure]] = field(default_factory=list)
    retry_cause: Failure | None = None
    """Why items must wait to be sent again, or were given up."""

    def mark_dead(self, batch: PendingBatch, cause: Cause, failure: Failure) -> None:
        self.failed.append(FailedItems(batch, cause, failure.text, failure.error))


class Delivery:
    """Owns the unsettled parts of one batch. It needs the lock."""

    def __init__(self, batch: PendingBatch, limits: Retry, history: SinkHistory, backoff: Backoff) -> None:
        self.parts = deque([batch])
        self.refused: list[tuple[PendingBatch, Failure]] = []
        self.calling = False
        self.resume_at = -math.inf
        self.budget = RetryBudget(limits)
        self.failure: Failure | None = None
        """Why it last backed off, unless the sink has taken something since."""
        self.partly_written = False
        self.reply_lost = False
        """Its first part may have been written, and only its unchanged id keeps that from happening twice."""
        self.searching = False
        """It is being split to find the item behind an unrecognised error or a lasting 5xx."""
        self.calls_before_first_failure = math.inf
        """How many calls, of all keys, had begun when it first failed with an unrecognised error."""
        self._history = history
        self._backoff = backoff
        self._limit_before = history.batch_limit
        self._unrecognised = 0
        self._splits_on_5xx = False
        self._found_item = False

    def next_part(self) -> PendingBatch:
        while not self.parts[0].attempt and len(self.parts[0].items) > self._history.batch_limit:
            self._split(self.parts[0], self._history.batch_limit)
        return self.parts[0]

    def take_first(self, count: int) -> PendingBatch:
        if len(self.parts[0]) > count:
            self._split(self.parts[0], count)
        self._found_item = True
        return self.parts.popleft()

    def succeeded(self, part: PendingBatch, results: Sequence[Any] | None, outcome: Outcome) -> None:
        outcome.written.append((part, results))
        self.parts.remove(part)
        self.note_success(outcome)
        if self._unrecognised and not self.parts and not self._found_item:
            self._history.note_flaky()

    def note_success(self, outcome: Outcome) -> None:
        """An item of this batch or of its key got in."""
        self.budget.renew()
        self.partly_written, self.failure = True, None
        self.reply_lost = self.reply_lost and bool(self.parts) and self.parts[0].attempt > 0
        self.reject_refused(outcome)

    def reject_refused(self, outcome: Outcome) -> None:
        for part, failure in self.refused:
            outcome.mark_dead(part, "bad_item", failure)
        self.refused.clear()

    def answered(
        self,
        part: PendingBatch,
        results: Sequence[Any],
        failures: Mapping[int, Failure],
        now: float,
        outcome: Outcome,
    ) -> None:
        """The sink gave a result for each item, and some are errors."""
        again = [index for index, failure in failures.items() if failure.is_outage]
        outage = max((failures[index] for index in again), key=lambda each: each.retry_after, default=None)
        rest = part if len(again) == len(part) else part.part(again)
        rest.maybe_written |= any(failures[index].maybe_written for index in again)
        if rest is part and outage is not None:
            self.failed(part, outage, now, outcome)
            return
        self._replace(part, [rest] if again else [])
        for index in sorted(failures.keys() - again):
            alone = part.part([index])
            alone.maybe_written |= failures[index].maybe_written
            outcome.mark_dead(alone, "bad_item", failures[index])
            self._found_item = True
        if good := [index for index in range(len(part)) if index not in failures]:
            outcome.written.append((part.part(good), [results[index] for index in good]))
            self.note_success(outcome)
        if outage is not None:
            self._back_off(outage, now, outcome, may_split=False)

    def failed(self, part: PendingBatch, failure: Failure, now: float, outcome: Outcome) -> None:
        part.maybe_written |= failure.maybe_written
        if failure.is_outage and not (failure.server_error and self._splits_on_5xx):
            self.reply_lost |= failure.reply_lost and not self._history.has_ledger
            self._back_off(failure, now, outcome, may_split=failure.server_error and not self.reply_lost)
            return
        if failure.kind == "unrecognised" or failure.is_outage:
            self._failed_unrecognised(part, failure, now, outcome)
            return
        self._found_item = True
        if len(part) > 1:
            if failure.kind == "too_large":
                self._history.too_large(len(part))
            self._halve(part)
            return
        self.parts.remove(part)
        self.reply_lost = False
        if failure.kind == "too_large":
            self._history.batch_limit = self._limit_before  # it was this item, and not the batch's size
        if not failure.is_refusal:
            outcome.mark_dead(part, "bad_item", failure)
        elif self._history.holds_refusal(failure, self.budget.limits, part.is_kept(), now):
            outcome.suspects += [*self.refused, (part, failure)]
            self.refused.clear()
        elif part.is_awaited():
            outcome.mark_dead(part, "bad_item", failure)
        else:
            self.refused.append((part, failure))

    def _failed_unrecognised(
        self, part: PendingBatch, failure: Failure, now: float, outcome: Outcome
    ) -> None:
        part.failures += 1
        self.calls_before_first_failure = min(self.calls_before_first_failure, self._history.calls)
        self._unrecognised += 1
        self.searching |= self._unrecognised > WHOLE_RETRIES
        if self._found_item and now >= self.budget.deadline:
            self._give_up(failure, outcome)
        elif len(part) == 1:
            self.parts.remove(part)
            self.reject_refused(outcome)
            self._found_item, self.reply_lost = True, False
            outcome.suspects.append((part, failure))
        elif self.searching:
            self._halve(part)
        else:
            self._back_off(failure, now, outcome, may_split=failure.typical_of_bad_item)
            if failure.typical_of_bad_item:
                self.resume_at = min(self.resume_at, now + self._backoff.quick_delay)

    def _back_off(self, failure: Failure, now: float, outcome: Outcome, *, may_split: bool) -> None:
        budget = self.budget
        budget.spend(now)
        outcome.retry_cause = self.failure = failure
        if may_split and (budget.is_spent(now) or budget.is_overdue(now)):
            budget.renew()  # one item may be the cause, so find out before any is given up
            self.searching = True
            if failure.server_error:
                self._splits_on_5xx = True
                self._failed_unrecognised(self.parts[0], failure, now, outcome)
            else:
                self._halve(self.parts[0])
        elif budget.is_spent(now):
            self._give_up(failure, outcome)
        else:
            self._history.retries += 1
            self.resume_at = min(now + self._backoff.delay(budget.failures, now), budget.deadline)

    def _give_up(self, failure: Failure, outcome: Outcome) -> None:
        outcome.retry_cause = failure
        for part in self.parts:
            outcome.mark_dead(part, "gave_up", failure)
        self.parts.clear()

    def _halve(self, part: PendingBatch) -> None:
        self._split(part, (len(part) + 1) // 2)

    def _split(self, part: PendingBatch, at: int) -> None:
        self._replace(part, [part.part(slice(at)), part.part(slice(at, None))])
        self._history.splits += 1

    def _replace(self, part: PendingBatch, parts: list[PendingBatch]) -> None:
        self.parts = deque(new for old in self.parts for new in (parts if old is part else [old]))
        self.reply_lost = False
