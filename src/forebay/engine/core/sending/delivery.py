"""How one batch is delivered: it is retried or split, by the kind of error, until each part is settled.

    the call failed with     several items                           one item
    a clear outage           back off, and keep the batch whole      the same
    BadItem                  halve the batch                         a dead letter
    a refusal, or too large  halve the batch                         a dead letter, or held if all are refused
    an unclear error         send it whole three times, then halve   held

An error is *unclear* if it may mean an outage or a bad item: it is unrecognised, or is a server error that
has come three times and lasted 10 s. A batch whose reply was lost must keep its id, so it is held whole.
What is held leaves its delivery, and `suspects` decides what becomes of it.

For `batched`, an unclear error, a refusal and `Broken` count as `BadItem` at once, so nothing is ever held.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from forebay.engine.core.pending_batch import FailedItems, PendingBatch
from forebay.engine.core.sending.batch_limit import BatchLimit
from forebay.engine.core.sending.failure import Answer, Failure
from forebay.engine.core.sending.rate import Usage
from forebay.engine.core.sending.retry import Backoff, RetryBudget
from forebay.model.dead_letter import Cause
from forebay.model.options import Options
from forebay.model.traits import SinkTraits

WHOLE_TRIES = 3
SERVER_ERROR_UNCLEAR_AFTER = 10.0
REFUSALS_TO_HOLD = 100
FAIR_TRIES = 300
"""Enough for a good item to get in, though the sink works only a twenty-fifth of the time."""
LONE_FAILURES = 8
"""For `batched`: after so many, and no success, the rest of the batch gets the last error."""
LONG_WAIT = 900.0
"""How long order, or the lack of a retry limit, may keep the other items waiting."""

AT_ONCE = -math.inf


@dataclass(eq=False, slots=True)
class Call:
    """One sink call, from when it is chosen until its answer is recorded."""

    batch: PendingBatch
    source: Delivery
    is_test: bool
    """It was chosen while its lane had suspects, so its result is evidence about them."""
    began_at: float | None = None
    number: int = 0
    success_before: int = 0
    """The number of the last call that had succeeded when this one began."""
    usage: Usage | None = None


@dataclass(slots=True)
class Outcome:
    """What one call led to."""

    written: list[tuple[PendingBatch, Sequence[Any] | None]] = field(default_factory=list)
    failed: list[FailedItems] = field(default_factory=list)
    to_hold: list[tuple[PendingBatch, Failure]] = field(default_factory=list)
    """The parts that are suspects from now on."""
    retry_cause: Failure | None = None
    """Why items must wait to be sent again, or were given up."""

    def mark_dead(self, batch: PendingBatch, cause: Cause, failure: Failure) -> None:
        self.failed.append(FailedItems(batch, cause, failure.text, failure.error))


class SinkHistory:
    """Owns what the calls so far, of every lane, have shown about the sink. It needs the lock."""

    def __init__(self, options: Options, sink: SinkTraits) -> None:
        self.sink = sink
        self.batch_limit = BatchLimit(options.batch_size)
        self.calls = self.retries = self.splits = 0
        self.last_successful_call = 0
        """Calls are numbered as they begin."""
        self.outage_ended_at = -math.inf
        """When items last got in after unclear errors that had lasted 10 s."""
        self.refusing = False
        """The destination refuses every item alike, and the items are held."""
        self.refusing_since = math.inf
        self.new_items_refused_for = 0.0
        """Seconds from the first refusal since a success to the last refusal of an item not tried before."""
        self._first_refusal_at = math.inf
        self._may_hold = options.hold_refusals
        self._like_refusals: tuple[object, int] = (None, 0)
        self._calls_before_mended = 0

    def begin_call(self, call: Call) -> None:
        self.calls += 1
        call.number, call.success_before = self.calls, self.last_successful_call

    def succeeded(self, call: Call, now: float, *, ends_outage: bool) -> None:
        if ends_outage:
            self.outage_ended_at = now
        if self.refusing:
            self._calls_before_mended = self.calls
        self.last_successful_call = max(self.last_successful_call, call.number)
        self.refusing, self._like_refusals, self.new_items_refused_for = False, (None, 0), 0
        self.refusing_since = self._first_refusal_at = math.inf
        self.batch_limit.fitted(len(call.batch.items))

    def interpret(self, failure: Failure, call: Call) -> Failure:
        """The failure as it applies to this sink and this call."""
        if self.sink.answers_callers and call.began_at is not None:  # a call that never began blames no input
            is_clear = failure.kind in ("unavailable", "too_large") and not failure.server_error
            if not is_clear:
                return replace(failure, kind="bad_item", server_error=False)
        if failure.is_refusal and call.number <= self._calls_before_mended:
            return replace(failure, kind="unavailable")  # the call began before the destination was mended
        if failure.server_error and not self.sink.items_cause_server_errors:
            failure = replace(failure, server_error=False)
        if failure.kind == "unrecognised" and len(call.batch) == 1 and call.batch.was_blamed():
            return replace(failure, kind="bad_item")
        if failure.over_limit and call.batch.attempt >= WHOLE_TRIES:
            return replace(failure, kind="too_large")
        return failure

    def holds_refusal(self, item: PendingBatch, failure: Failure, longest_hold: float, now: float) -> bool:
        """Count one refused item, and say whether to hold it. Once begun, a hold covers every refusal."""
        kind, (last_kind, count) = (type(failure.error), failure.code), self._like_refusals
        self._like_refusals = kind, count + 1 if kind == last_kind else 1
        self._first_refusal_at = min(self._first_refusal_at, now)
        if item.attempt == 1:
            self.new_items_refused_for = now - self._first_refusal_at
        if self._like_refusals[1] >= REFUSALS_TO_HOLD and self._may_hold:
            self.refusing_since = min(self.refusing_since, now)
        self.refusing = self.refusing_since <= now < self.refusing_since + longest_hold
        return self.refusing


class Delivery:
    """Owns the unsettled parts of one batch, which are sent in order, one at a time. It needs the lock."""

    def __init__(
        self, batch: PendingBatch, budget: RetryBudget, history: SinkHistory, backoff: Backoff
    ) -> None:
        self.parts = deque([batch])
        self.refused: list[tuple[PendingBatch, Failure]] = []
        """These become dead letters once an item gets in or the batch ends. Until then they can be held."""
        self.budget = budget
        self.calling = False
        self.resume_at = AT_ONCE
        self.failure: Failure | None = None
        """Why it waits, unless the sink has taken an item since."""
        self.failing_since = math.inf
        """When the first call that met an unclear error began, unless the sink has taken an item since."""
        self.partly_written = False
        self._history = history
        self._backoff = backoff
        self._limit_before = history.batch_limit.items
        self._lone_failures = self._server_errors = 0
        self._server_errors_unclear_at = math.inf

    @property
    def can_probe(self) -> bool:
        """Whether its next item can be sent alone."""
        return len(self.parts[0]) == 1 or not self.parts[0].keeps_id

    def longest_hold(self, part: PendingBatch) -> float:
        """A stream of refused items must not block for ever, unless its source keeps them."""
        limit = self.budget.limits.give_up_after
        return limit if limit is not None else math.inf if part.is_kept() else LONG_WAIT

    def next_call(self, *, is_test: bool) -> Call:
        """A test has one item. A part is resent whole, and so is one that must keep its id."""
        part = self.parts[0]
        most = 1 if is_test else len(part) if part.attempt else self._history.batch_limit.items
        if len(part.items) > most and not part.keeps_id:
            self._split(most)
        self.calling = True
        return Call(self.parts[0], self, is_test)

    def cancel_call(self) -> None:
        self.calling = False

    def retry_now(self) -> None:
        self.resume_at = AT_ONCE

    def forget_empty_parts(self) -> None:
        self.parts = deque(filter(len, self.parts))

    def put_first(self, parts: Sequence[PendingBatch], outcome: Outcome) -> None:
        """Take parts that were held, now that the sink works."""
        self.parts.extendleft(reversed(parts))
        self._note_success(outcome)

    def record(self, call: Call, answer: Answer, now: float, *, is_unclear_at_once: bool) -> Outcome:
        """`is_unclear_at_once` says that server errors have already lasted, for another batch of the lane."""
        outcome, part = Outcome(), call.batch
        has_lasted = part.attempt > 1 and now >= self.failing_since + SERVER_ERROR_UNCLEAR_AFTER
        self.calling = False
        part.partition_values = answer.partition_values or part.partition_values
        if answer.failure is None and not answer.failures:
            outcome.written.append((self.parts.popleft(), answer.results))
            self._note_success(outcome)
        elif (failure := answer.whole_failure(len(part))) is not None:
            failure = self._history.interpret(failure, call)
            part.maybe_written |= failure.maybe_written
            part.keeps_id |= failure.reply_lost and not self._history.sink.drops_repeats
            if failure.server_error or failure.kind == "unrecognised":
                self.failing_since = min(self.failing_since, now if call.began_at is None else call.began_at)
                self._failed_unclear(failure, now, outcome, is_unclear_at_once)
            else:
                self._failed_clear(failure, now, outcome)
        else:
            self._partly_failed(answer.results or (), answer.failures or {}, now, outcome)
        if outcome.written:
            self._history.succeeded(call, now, ends_outage=has_lasted)
        if self.refused and not self.parts:
            self._reject_refused(outcome)
        return outcome

    def may_retry(self, now: float) -> bool:
        """Count a failed try against the retry limit, and say whether another is allowed."""
        is_allowed = self.budget.spend(now)
        self._history.retries += is_allowed
        return is_allowed

    def _note_success(self, outcome: Outcome) -> None:
        self.budget.renew()
        self.partly_written, self.failure, self.resume_at, self.failing_since = True, None, AT_ONCE, math.inf
        self._reject_refused(outcome)

    def _reject_refused(self, outcome: Outcome) -> None:
        for part, failure in self.refused:
            outcome.mark_dead(part, "bad_item", failure)
        self.refused.clear()

    def _partly_failed(
        self, results: Sequence[Any], failures: Mapping[int, Failure], now: float, outcome: Outcome
    ) -> None:
        """The sink gave a result for each item of the first part. Some are errors, and not all outages."""
        part = self.parts.popleft()
        again = [index for index, failure in failures.items() if failure.is_outage]
        for index in sorted(failures.keys() - again):
            alone = part.part([index])
            alone.maybe_written |= failures[index].maybe_written
            outcome.mark_dead(alone, "bad_item", failures[index])
        if good := [index for index in range(len(part)) if index not in failures]:
            outcome.written.append((part.part(good), [results[index] for index in good]))
            self._note_success(outcome)
        if again:
            self.parts.appendleft(part.part(again))
            outage = Failure.longest([failures[index] for index in again])
            self.parts[0].maybe_written |= outage.maybe_written
            self._back_off(outage, now, outcome)

    def _failed_clear(self, failure: Failure, now: float, outcome: Outcome) -> None:
        if failure.is_outage:
            self._back_off(failure, now, outcome)
        elif len(self.parts[0]) > 1:
            self._halve(failure)
        elif self._history.sink.answers_callers:
            outcome.mark_dead(self._take_first(failure), "bad_item", failure)
            self._lone_failures += 1
            if self._lone_failures >= LONE_FAILURES and not self.partly_written:
                self._give_up(failure, outcome)
        elif failure.is_refusal:
            self._refused(self._take_first(failure), failure, now, outcome)
        else:
            outcome.mark_dead(self._take_first(failure), "bad_item", failure)

    def _refused(self, item: PendingBatch, failure: Failure, now: float, outcome: Outcome) -> None:
        if self._history.holds_refusal(item, failure, self.longest_hold(item), now):
            outcome.to_hold += [*self.refused, (item, failure)]
            self.refused.clear()
        elif item.is_awaited():
            outcome.mark_dead(item, "bad_item", failure)
        else:
            self.refused.append((item, failure))

    def _failed_unclear(self, failure: Failure, now: float, outcome: Outcome, at_once: bool) -> None:
        part = self.parts[0]
        part.failures += 1
        self.budget.start(now)
        # Other items have got in after an outage, so the sink comes and goes. With many keys, this key may
        # have had few tries, and its time limits start again.
        if part.failures < FAIR_TRIES and (ended_at := self._history.outage_ended_at) > self.failing_since:
            self.failing_since = self.budget.since = ended_at
        if failure.server_error:
            self._server_errors += 1
            unclear_at = min(self._server_errors_unclear_at, now + SERVER_ERROR_UNCLEAR_AFTER)
            self._server_errors_unclear_at = unclear_at
            is_tried_enough = at_once or (self._server_errors >= WHOLE_TRIES and now >= unclear_at)
        else:
            is_tried_enough = part.failures >= WHOLE_TRIES or len(part) == 1
        # If one item is the likely cause, the retry limit must cost that item and not its batch.
        is_last_chance = (failure.server_error or failure.typical_of_bad_item) and self.budget.is_last_try(
            now
        )
        if not (is_tried_enough or is_last_chance):
            self._back_off(failure, now, outcome)
            if failure.server_error and now < self._server_errors_unclear_at:
                self.resume_at = min(self.resume_at, self._server_errors_unclear_at)
        elif len(part) > 1 and (failure.typical_of_bad_item or not part.keeps_id):
            self._halve(failure)
        else:
            self._reject_refused(outcome)
            outcome.to_hold.append((self._take_first(failure), failure))

    def _back_off(self, failure: Failure, now: float, outcome: Outcome) -> None:
        outcome.retry_cause = self.failure = failure
        if self.may_retry(now):
            self.resume_at = min(now + self._backoff.delay(self.budget.failures, now), self.budget.deadline)
        else:
            self._give_up(failure, outcome)

    def _give_up(self, failure: Failure, outcome: Outcome) -> None:
        while self.parts:
            outcome.mark_dead(self.parts.popleft(), "gave_up", failure)

    def _take_first(self, failure: Failure) -> PendingBatch:
        if failure.may_be_too_large and len(self.parts[0]) == 1:
            self._history.batch_limit.restore(self._limit_before)
        return self.parts.popleft()

    def _halve(self, failure: Failure) -> None:
        if failure.may_be_too_large:
            self._history.batch_limit.too_large(len(self.parts[0]))
        self._split((len(self.parts[0]) + 1) // 2)

    def _split(self, at: int) -> None:
        part = self.parts.popleft()
        self.parts.extendleft([part.part(slice(at, None)), part.part(slice(at))])
        self._history.splits += 1
