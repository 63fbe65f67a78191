"""The failure rule: what one key sends next, and what becomes of items whose call has failed.

A `Lane` is all that one key has in flight. Without `key` there is one lane, or with `partition_by` one for
each worker. Each batch in it is a `Delivery`, whose parts are sent in order, one at a time.

    the call failed with     several items                         one item
    a clear outage           back off, and keep the batch whole    the same
    BadItem                  halve the batch                       a dead letter
    a refusal, or too large  halve the batch                       a dead letter, or held if all are refused
    an unclear error         send it whole three times, then halve  held as a suspect

An error is *unclear* if it may mean an outage or a bad item: it is unrecognised, or is a server error that
has come three times and lasted 10 s. A batch whose reply was lost must keep its id, so it is held whole.
For `batched`, an unclear error, a refusal and `Broken` count as `BadItem` at once, so nothing is ever held.

A suspect's own failures prove nothing, since the sink may be down. Only another item can show that the sink
works. So while a lane has suspects, it makes one call at a time, chosen by `Lane.plan`:

1. A new suspect is retried 10 ms apart until it has *failed enough*, and after that with backoff.
2. Right after the oldest suspect fails, the next items are sent singly, as *probes*, for a small share of the
   time waited. A probe that fails joins the suspects.
3. After any success, every suspect is *retested*, in order, and then one more probe is sent. A suspect that
   gets in releases those behind it, since what they met was an outage.
4. A suspect that fails between two successes has a *strike*. With two, and failed enough, it is dead.
5. If the user asked for order, a suspect is dead as soon as a later item of its key or value passes it.
6. With nothing to probe with, a suspect waits for the retry limit. `Lane._verdict` has the exceptions.

The probes' share of the time is the chance that an outage ends between the oldest suspect's call and a
probe's, so that the probe lands early. tests/engine/test_rule.py holds the rule to what the manual promises.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, NamedTuple

from forebay.engine.core.pending_batch import FailedItems, PendingBatch, rejoin
from forebay.engine.core.sending.batch_limit import BatchLimit
from forebay.engine.core.sending.failure import Answer, Failure
from forebay.engine.core.sending.rate import Usage
from forebay.engine.core.sending.retry import Backoff, RetryBudget
from forebay.model.dead_letter import Cause
from forebay.model.options import Options
from forebay.model.traits import SinkTraits

WHOLE_TRIES = 3
SERVER_ERRORS_LAST = 10.0
REFUSALS_TO_HOLD = 100
LONE_FAILURES = 8
"""For `batched`: after so many, and no success, the rest of the batch gets the last error."""
LONG_WAIT = 900.0
"""How long order, or the lack of a retry limit, may keep the other items waiting."""

ENOUGH_FAILURES, ENOUGH_FAILURES_IF_FLAKY = 12, 30
FLAKY_FOR_CALLS = 1000
STRIKES, STRIKES_IF_FLAKY = 2, 4
BEYOND_CHANCE = 8
"""Failures in a row that a flaky sink would seldom give one good item."""
MOST_BLAMED_FOR_CALLER = 7

FIRST_SHARE, PROBE_SHARE, CAREFUL_SHARE, LAST_SHARE = 1 / 10, 1 / 15, 1 / 50, 1 / 500
"""Of the time waited, for probes. `Lane._probe_share` chooses among them."""
LAST_SHARE_AFTER = 180.0
SHORTEST_CALL = 0.001
"""A probe counts as taking at least this long, or a sink that fails at once would be flooded."""
LONGEST_PROBE_GAP = 1.0

AT_ONCE = -math.inf


class Situation(NamedTuple):
    """What a lane with suspects needs to know of the rest of the batcher."""

    has_probe: bool
    caller_waits: bool
    is_full: bool
    """No probe can come until a suspect makes room."""


@dataclass(eq=False, slots=True)
class Call:
    """One sink call, from when it is chosen until its answer is recorded."""

    lane: Lane
    batch: PendingBatch
    source: Delivery
    is_test: bool
    """It was chosen while the lane had suspects, so its result is evidence about them."""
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
        self.calls = self.retries = self.splits = self.out_of_order = 0
        self.last_successful_call = 0
        """Calls are numbered as they begin."""
        self.flaky_until_call = 0
        self.blamed_since_success = 0
        self.probes_paid_until = self.made_room_at = -math.inf
        self.refusing_since = math.inf
        self.refusing = False
        """The destination refuses every item alike, and the items are held."""
        self._may_hold = options.hold_refusals
        self._like_refusals: tuple[object, int] = (None, 0)
        self._calls_before_mended = 0

    @property
    def is_flaky(self) -> bool:
        """Whether items have lately failed with an unclear error and then got in."""
        return self.calls < self.flaky_until_call

    def has_failed_enough(self, suspect: Suspect) -> bool:
        """Whether chance is ruled out. A timeout is too slow to repeat for that, unless the sink is flaky."""
        if self.is_flaky:
            return suspect.batch.failures >= ENOUGH_FAILURES_IF_FLAKY
        return suspect.batch.failures >= ENOUGH_FAILURES or suspect.held_for.timed_out

    def has_strikes(self, suspect: Suspect) -> bool:
        """Bad and good items that alternate never give a strike, so enough retests count as well."""
        if self.is_flaky:
            return suspect.strikes >= STRIKES_IF_FLAKY or suspect.retests >= ENOUGH_FAILURES_IF_FLAKY
        return suspect.strikes >= STRIKES or suspect.retests >= ENOUGH_FAILURES

    def begin_call(self, call: Call) -> None:
        self.calls += 1
        call.number, call.success_before = self.calls, self.last_successful_call

    def succeeded(self, call: Call) -> None:
        if self.refusing:
            self._calls_before_mended = self.calls
        if call.batch.failures and call.batch.attempt > 1:
            self.flaky_until_call = self.calls + FLAKY_FOR_CALLS
        self.last_successful_call = max(self.last_successful_call, call.number)
        self.blamed_since_success, self._like_refusals = 0, (None, 0)
        self.refusing, self.refusing_since = False, math.inf
        self.batch_limit.fitted(len(call.batch))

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

    def holds_refusal(self, failure: Failure, longest_hold: float, now: float) -> bool:
        """Count one refused item, and say whether to hold it. Once begun, a hold covers every refusal."""
        kind, (last_kind, count) = (type(failure.error), failure.code), self._like_refusals
        self._like_refusals = kind, count + 1 if kind == last_kind else 1
        if self._like_refusals[1] >= REFUSALS_TO_HOLD and self._may_hold:
            self.refusing_since = min(self.refusing_since, now)
        self.refusing = self.refusing_since <= now < self.refusing_since + longest_hold
        return self.refusing


class Delivery:
    """Owns the unsettled parts of one batch, and retries or splits them. It needs the lock."""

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
        self.partly_written = False
        self._history = history
        self._backoff = backoff
        self._limit_before = history.batch_limit.items
        self._lone_failures = 0
        self._server_errors, self._server_errors_last_at = 0, math.inf

    @property
    def can_probe(self) -> bool:
        """Whether its next item can be sent alone."""
        return len(self.parts[0]) == 1 or not self.parts[0].keeps_id

    def next_part(self, most: int) -> PendingBatch:
        """The first part, cut to `most` items unless it must keep its id."""
        if len(part := self.parts[0]) > most and not part.keeps_id:
            self._split(most)
        return self.parts[0]

    def longest_hold(self, part: PendingBatch) -> float:
        """A stream of refused items must not block for ever, unless its source keeps them."""
        limit = self.budget.limits.give_up_after
        return limit if limit is not None else math.inf if part.is_kept() else LONG_WAIT

    def succeeded(self, results: Sequence[Any] | None, outcome: Outcome) -> None:
        outcome.written.append((self.parts.popleft(), results))
        self.note_success(outcome)

    def note_success(self, outcome: Outcome) -> None:
        self.budget.renew()
        self.partly_written, self.failure, self.resume_at = True, None, AT_ONCE
        self.reject_refused(outcome)

    def reject_refused(self, outcome: Outcome) -> None:
        for part, failure in self.refused:
            outcome.mark_dead(part, "bad_item", failure)
        self.refused.clear()

    def answered(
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
            self.note_success(outcome)
        if again:
            self.parts.appendleft(part.part(again))
            outage = _longest_outage([failures[index] for index in again])
            self.parts[0].maybe_written |= outage.maybe_written
            self._back_off(outage, now, outcome)

    def failed(self, failure: Failure, now: float, outcome: Outcome, *, server_errors_last: bool) -> None:
        """The first part has failed. `server_errors_last` says that the lane has already found so."""
        part = self.parts[0]
        part.maybe_written |= failure.maybe_written
        part.keeps_id |= failure.reply_lost and not self._history.sink.drops_repeats
        if failure.server_error or failure.kind == "unrecognised":
            self._failed_unclear(part, failure, now, outcome, server_errors_last)
        elif failure.is_outage:
            self._back_off(failure, now, outcome)
        elif len(part) > 1:
            self._halve(failure)
        elif self._history.sink.answers_callers:
            outcome.mark_dead(self._take_first(failure), "bad_item", failure)
            self._lone_failures += 1
            while self.parts and self._lone_failures >= LONE_FAILURES and not self.partly_written:
                outcome.mark_dead(self.parts.popleft(), "gave_up", failure)
        else:
            self._take_first(failure)
            if failure.is_refusal and self._history.holds_refusal(failure, self.longest_hold(part), now):
                outcome.to_hold += [*self.refused, (part, failure)]
                self.refused.clear()
            elif failure.is_refusal and not part.is_awaited():
                self.refused.append((part, failure))
            else:
                outcome.mark_dead(part, "bad_item", failure)

    def _failed_unclear(
        self, part: PendingBatch, failure: Failure, now: float, outcome: Outcome, server_errors_last: bool
    ) -> None:
        part.failures += 1
        self.budget.start(now)
        if failure.server_error:
            self._server_errors += 1
            self._server_errors_last_at = min(self._server_errors_last_at, now + SERVER_ERRORS_LAST)
            has_lasted = self._server_errors >= WHOLE_TRIES and now >= self._server_errors_last_at
            should_narrow = has_lasted or server_errors_last
        else:
            should_narrow = part.failures >= WHOLE_TRIES or len(part) == 1
        # If one item is the likely cause, the retry limit must cost that item and not its batch.
        should_narrow |= self.budget.is_last_try(now) and (
            failure.server_error or failure.typical_of_bad_item
        )
        if not should_narrow:
            self._back_off(failure, now, outcome)
            if failure.server_error and now < self._server_errors_last_at:
                self.resume_at = min(self.resume_at, self._server_errors_last_at)
        elif len(part) > 1 and (failure.typical_of_bad_item or not part.keeps_id):
            self._halve(failure)
        else:
            self.reject_refused(outcome)
            outcome.to_hold.append((self._take_first(failure), failure))

    def _back_off(self, failure: Failure, now: float, outcome: Outcome) -> None:
        outcome.retry_cause = self.failure = failure
        if self.budget.spend(now):
            self._history.retries += 1
            self.resume_at = min(now + self._backoff.delay(self.budget.failures, now), self.budget.deadline)
        else:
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


class Suspect(Delivery):
    """One item that has failed alone, or a batch that may not be split, with the evidence against it."""

    def __init__(self, batch: PendingBatch, failure: Failure, source: Delivery, now: float) -> None:
        super().__init__(batch, replace(source.budget), source._history, source._backoff)
        self.batch = batch
        self.held_for, self.failed_at = failure, now
        """Its last refusal or unclear error. A clear outage says nothing of it."""
        self.partly_written = source.partly_written
        self.strikes = self.retests = 0
        self.failures_while_sink_worked = 0
        """Those that followed a new success in any lane."""
        self._calls_before_failure = self._history.calls

    @property
    def sink_worked(self) -> bool:
        return self.partly_written or self.failures_while_sink_worked > 0

    @property
    def is_quick_to_retry(self) -> bool:
        return not (self.held_for.is_refusal or self.held_for.timed_out)

    def failed_again(self, failure: Failure, call: Call, now: float) -> None:
        self.parts.append(self.batch)
        self.held_for, self.failed_at = failure, now
        self.failures_while_sink_worked += call.success_before > self._calls_before_failure
        self._calls_before_failure = self._history.calls


class Step(NamedTuple):
    at: float
    source: Delivery | None
    """None for a probe, which is the lane's next item."""


class Lane:
    """Owns one key's deliveries and suspects. It needs the lock."""

    def __init__(self, key: Hashable, options: Options, history: SinkHistory, backoff: Backoff) -> None:
        self.key = key
        self.deliveries: list[Delivery] = []
        self.suspects: deque[Suspect] = deque()
        """Oldest first. All of them are older than the deliveries that their probes come from."""
        self.retry_after = -math.inf
        self._options = options
        self._ordered = options.key is not None or options.partition_by is not None
        self._history = history
        self._backoff = backoff

        # The rest matters only while there are suspects.
        self.probe_is_next = False
        """A probe must follow at once, or an outage could end unseen after the suspect's call."""
        self._test: Call | None = None
        self._outage: Failure | None = None
        """The clear outage that the last test met, if it did."""
        self._to_retest: deque[Suspect] = deque()
        self._only_retests_failed = False
        """Since the last success. If so, the next success gives each suspect a strike."""
        self._waiting_since = self._last_ended = AT_ONCE
        self._retry_at = self._no_probes_until = AT_ONCE
        """When backoff next has the oldest suspect tried, and the soonest that a probe may have it tried."""
        self._call_seconds = SHORTEST_CALL
        self._retries = self._failed_probes = 0
        self._passed = 0
        """Items that have got in ahead of the suspects. They were early if a suspect gets in after all."""

    def batches(self) -> Iterator[PendingBatch]:
        yield from (suspect.batch for suspect in self.suspects)
        for delivery in self.deliveries:
            yield from (batch for batch, _ in delivery.refused)
            yield from delivery.parts

    def failures(self) -> Iterator[Failure]:
        """Why its items wait."""
        if self.suspects:
            yield self._outage or self.suspects[0].held_for
        yield from (delivery.failure for delivery in self.deliveries if delivery.failure is not None)

    def held_until(self) -> float:
        """When the oldest suspect stops waiting for evidence. It may be never."""
        oldest = self.suspects[0]
        if oldest.held_for.is_refusal:
            return self._history.refusing_since + oldest.longest_hold(oldest.batch)
        return oldest.budget.deadline

    def no_probe_before(self) -> float:
        """With order, nothing passes an item that is held for a server error until it has waited long."""
        if self._ordered and self._holds_server_error():
            return self.suspects[0].budget.since + LONG_WAIT
        return AT_ONCE

    def add(self, batch: PendingBatch) -> Delivery:
        self.deliveries.append(self._new_delivery(batch))
        return self.deliveries[-1]

    def clear(self) -> None:
        self.deliveries.clear()
        self.suspects.clear()

    def forget_empty_parts(self, delivery: Delivery) -> None:
        delivery.parts, delivery.calling = deque(filter(len, delivery.parts)), False
        if not delivery.parts:
            self.deliveries.remove(delivery)

    def retry_now(self) -> None:
        self._retry_at = AT_ONCE
        for delivery in self.deliveries:
            delivery.resume_at = AT_ONCE

    def keep_only(self, calls: Sequence[Call]) -> None:
        """After an interrupt, forget any other call that was chosen."""
        for delivery in self.deliveries:
            delivery.calling = any(call.source is delivery for call in calls)
        if self._test not in calls:
            self._test = None

    # What to send next.

    def plan(self, situation: Callable[[Lane], Situation]) -> Step:
        step = Step(math.inf, None)
        if self.suspects and self._test is None:
            step = self._plan_test(situation(self))
        for each in self.deliveries:
            if each.resume_at < step.at and not each.calling and not (self.suspects and each.can_probe):
                step = Step(each.resume_at, each)
        return step

    def source_of_probes(self) -> Delivery | None:
        return next((each for each in self.deliveries if each.can_probe and not each.calling), None)

    def call_for(self, source: Delivery) -> Call:
        source.calling = True
        if self.suspects and (source.can_probe or isinstance(source, Suspect)):
            self._test = Call(self, source.next_part(1), source, is_test=True)
            return self._test
        part = (
            source.parts[0] if source.parts[0].attempt else source.next_part(self._history.batch_limit.items)
        )
        return Call(self, part, source, is_test=False)

    def is_searching(self, failure: Failure | None, situation: Callable[[Lane], Situation]) -> bool:
        """Whether a call that ended so was a step in a search for bad items, which `close` waits for."""
        may_be_an_item = (
            failure is not None and failure.server_error and not (failure.timed_out or self._ordered)
        )
        if failure is not None and failure.is_outage and not may_be_an_item:
            return False
        if not self.suspects:
            return failure is not None
        around = situation(self)
        return bool(self._to_retest) or around.has_probe or self._retries_quickly(around)

    def _plan_test(self, around: Situation) -> Step:
        if self._to_retest:
            return Step(AT_ONCE, self._to_retest[0])
        if self.probe_is_next:
            if (again := self._suspect_as_probe(around)) is not None or around.has_probe:
                return Step(AT_ONCE, again)
            self.probe_is_next = False  # an item that comes later must wait until the oldest has failed again
        at = self._retry_at
        if self._retries_quickly(around):
            at = min(at, self._last_ended + self._backoff.quick_delay)
        elif around.has_probe and self._outage is None:
            at = min(at, max(self._probe_earned_at(), self._no_probes_until))
        return Step(at, self.suspects[0])

    def _suspect_as_probe(self, around: Situation) -> Suspect | None:
        suspects = self.suspects
        if len(suspects) < 2:
            return None
        if self._ordered and self._history.is_flaky and suspects[-1].batch.attempt < BEYOND_CHANCE:
            return suspects[-1]  # it may have failed by chance, and would be dead if the next probe got in
        if not around.has_probe and suspects[0].failed_at == self._last_ended:
            # The oldest suspect may be the only bad item.
            return suspects[1 if self._ordered else 1 + self._retries % (len(suspects) - 1)]
        return None

    def _retries_quickly(self, around: Situation) -> bool:
        oldest = self.suspects[0]
        if self._outage is not None or oldest.held_for.is_refusal:
            return False
        return self._is_new(oldest) or self._is_blamed_for_caller(oldest, around)

    def _is_new(self, oldest: Suspect) -> bool:
        """Whether it is too soon for probes, since the oldest suspect may have failed by chance."""
        is_untested = not (self._failed_probes or oldest.retests or self._history.has_failed_enough(oldest))
        return is_untested and oldest.is_quick_to_retry

    def _probe_earned_at(self) -> float:
        earned_at = self._paid_until() + self._call_seconds / self._probe_share()
        return max(earned_at, self.no_probe_before())

    def _paid_until(self) -> float:
        """Lanes share the time for probes, so that more keys do not mean more risk."""
        return max(self._waiting_since, self._history.probes_paid_until)

    def _probe_share(self) -> float:
        """The share is smaller where an early probe costs more, or the error more likely means an outage."""
        failure = self.suspects[0].held_for
        if failure.server_error and not self._failed_probes:
            return FIRST_SHARE  # so that later items wait for few timeouts
        if not self._ordered:
            return CAREFUL_SHARE if failure.server_error else PROBE_SHARE
        is_lasting = self._last_ended > self._waiting_since + LAST_SHARE_AFTER
        return LAST_SHARE if is_lasting and failure.kind != "unrecognised" else CAREFUL_SHARE

    def _holds_server_error(self) -> bool:
        return bool(self.suspects) and self.suspects[0].held_for.server_error

    # What came of a call.

    def record(
        self, call: Call, answer: Answer, now: float, situation: Callable[[Lane], Situation]
    ) -> Outcome:
        outcome, source, failure = Outcome(), call.source, _whole_failure(answer, len(call.batch))
        source.calling = False
        call.batch.partition_values = answer.partition_values or call.batch.partition_values
        if failure is not None:
            failure = self._history.interpret(failure, call)
            source.failed(failure, now, outcome, server_errors_last=self._holds_server_error())
        elif answer.failures:
            source.answered(answer.results or (), answer.failures, now, outcome)
        else:
            source.succeeded(answer.results, outcome)
        if outcome.written:
            self._history.succeeded(call)
        self._drop_finished(outcome)
        if call.is_test or (outcome.to_hold and not self.suspects):
            self._tested(call, failure, now, situation, outcome)
        else:
            self._hold(source, now, outcome)  # a call that was already running is no evidence
        return outcome

    def _drop_finished(self, outcome: Outcome) -> None:
        for delivery in [each for each in self.deliveries if not each.parts]:
            delivery.reject_refused(outcome)
            self.deliveries.remove(delivery)

    def _tested(
        self,
        call: Call,
        failure: Failure | None,
        now: float,
        situation: Callable[[Lane], Situation],
        outcome: Outcome,
    ) -> None:
        """Apply the result of a test, or of the call that makes the lane's first suspect."""
        source, began = call.source, now if call.began_at is None else call.began_at
        if not self.suspects:
            self._begin_waiting(min(source.budget.since, began))
            self._passed = 0
        is_retest = bool(self._to_retest)
        is_probe = call.is_test and not is_retest and source is not self.suspects[0]
        if outcome.retry_cause and not self._outage:
            self._retries = 0  # a clear outage begins its own backoff
        self._outage = outcome.retry_cause
        if is_probe and (outcome.to_hold or self._outage):
            self._pay_for_probe(now)
        self._test, self.probe_is_next = None, False
        self._call_seconds, self._last_ended = max(now - began, SHORTEST_CALL), now

        # A probe whose reply was lost may have got in, unless every reply is being lost in that way.
        may_be_in = failure is not None and failure.reply_lost and not self._holds_server_error()
        if self._ordered and (outcome.written or may_be_in):
            self._overtake(call, outcome)
        if not isinstance(source, Suspect):
            self._hold(source, now, outcome)
        elif outcome.to_hold:
            self._failed_again(source, call, now, situation(self), outcome)
        elif call.batch not in source.parts:
            self._stop_holding(source, outcome)

        if self.suspects and outcome.written:
            self._succeeded(call, now, outcome)
        elif self.suspects:
            self._schedule(call, now, is_probe=is_probe, is_retest=is_retest, was_held=bool(outcome.to_hold))

    def _begin_waiting(self, since: float) -> None:
        self._waiting_since, self._no_probes_until = since, AT_ONCE
        self._retries = self._failed_probes = 0
        self._to_retest.clear()

    def _pay_for_probe(self, now: float) -> None:
        """A probe is charged from the end of the call before, since an outage could end at any time after."""
        cost = max(now - self._last_ended, SHORTEST_CALL) / self._probe_share()
        self._history.probes_paid_until = self._paid_until() + self._backoff.jitter(cost)
        self._failed_probes += 1
        self._only_retests_failed = False
        # Probes come in runs, ever further apart, so that few calls go to the oldest suspect.
        self._no_probes_until = now + min((now - self._waiting_since) / 10, LONGEST_PROBE_GAP)

    def _schedule(self, call: Call, now: float, *, is_probe: bool, is_retest: bool, was_held: bool) -> None:
        """Decide what follows a test that wrote nothing."""
        oldest = self.suspects[0]
        if self._outage is not None:
            self._to_retest.clear()
            self._only_retests_failed = False
        elif not (is_retest or was_held):
            self._retry_at = AT_ONCE  # a clear answer about one item says nothing of the suspects
            return
        is_new = self._outage is None and self._is_new(oldest)
        if self._outage is not None or not (is_new or is_probe or self._to_retest):
            self._retries += 1
        limits = self.held_until(), oldest.budget.since + LONG_WAIT
        after_backoff = now + self._backoff.delay(self._retries, now, 2 * self._call_seconds)
        self._retry_at = min([after_backoff, *(each for each in limits if each > now)])
        if self._outage is not None or is_new:
            return
        # The probe after a retest is free, since it is the second success that a strike needs.
        is_free = is_retest and not self._failed_probes
        self.probe_is_next = is_free or self._probe_earned_at() <= now
        if self.probe_is_next and call.source is oldest and not is_retest and self._oldest_cannot_tell():
            self._to_retest.append(self.suspects[1])

    def _oldest_cannot_tell(self) -> bool:
        """With order, whether the oldest suspect looks bad, so that the second must show an outage's end."""
        if not self._ordered or len(self.suspects) < 2:
            return False
        oldest, second = self.suspects[0], self.suspects[1]
        return oldest.partly_written or type(oldest.held_for.error) is not type(second.held_for.error)

    def _hold(self, source: Delivery, now: float, outcome: Outcome) -> None:
        for batch, failure in outcome.to_hold:
            self.suspects.append(suspect := Suspect(batch, failure, source, now))
            self._only_retests_failed = False
            self._spend(suspect, now, outcome)

    def _failed_again(
        self, suspect: Suspect, call: Call, now: float, around: Situation, outcome: Outcome
    ) -> None:
        is_retest = bool(self._to_retest)
        suspect.failed_again(outcome.to_hold[0][1], call, now)
        suspect.retests += is_retest and not self._failed_probes
        if not suspect.held_for.is_refusal and (cause := self._verdict(suspect, now, around)) is not None:
            self._mark_dead(suspect, cause, outcome)
            return
        if is_retest and not (suspect.is_quick_to_retry and self._history.has_strikes(suspect)):
            self._to_retest.popleft()  # a suspect with its strikes is tried until it has failed enough
        self._spend(suspect, now, outcome)

    def _verdict(self, suspect: Suspect, now: float, around: Situation) -> Cause | None:
        """Why a suspect that has just failed with an unclear error is a dead letter, if it is."""
        history = self._history
        is_blamed = history.has_strikes(suspect) or self._is_blamed_for_caller(suspect, around)
        if is_blamed and history.has_failed_enough(suspect):
            history.blamed_since_success += 1
            return "bad_item"
        if suspect.budget.deadline < math.inf or now < suspect.budget.since + LONG_WAIT:
            return None
        # There is no retry limit, and 15 minutes have gone. Other keys now count as evidence.
        if suspect.failures_while_sink_worked >= BEYOND_CHANCE:
            return "bad_item"
        if around.is_full and now >= history.made_room_at + LONG_WAIT:
            history.made_room_at = now
            return "gave_up"
        return None

    def _is_blamed_for_caller(self, suspect: Suspect, around: Situation) -> bool:
        """Whether a suspect that looks bad is dead once it has failed enough, since a caller waits for it."""
        if around.has_probe or len(suspect.batch) > 1 or (self._ordered and suspect.held_for.server_error):
            return False
        few = MOST_BLAMED_FOR_CALLER
        if suspect.held_for.typical_of_bad_item and not suspect.sink_worked:
            few -= self._history.blamed_since_success  # a mistake in the sink's code fails every item alike
        elif not suspect.sink_worked:
            return False
        if len(self.suspects) > few:
            return around.caller_waits and suspect.retests >= STRIKES
        return around.caller_waits or any(each.batch.is_awaited() for each in self.suspects)

    def _spend(self, suspect: Suspect, now: float, outcome: Outcome) -> None:
        """Count a suspect's failed try. If it was the last, give up this suspect and those as old."""
        outcome.retry_cause = suspect.held_for
        if suspect.held_for.is_refusal:
            suspect.budget.renew()  # the hold has a limit of its own
        elif suspect.budget.spend(now):
            self._history.retries += 1
        else:
            self._mark_dead(suspect, "gave_up", outcome)
            while self.suspects and self._test is None and now >= self.suspects[0].budget.deadline:
                self._mark_dead(self.suspects[0], "gave_up", outcome)

    def _overtake(self, call: Call, outcome: Outcome) -> None:
        values = call.batch.partition_values
        for suspect in list(takewhile(lambda each: each is not call.source, self.suspects)):
            if not values or not values.isdisjoint(suspect.batch.partition_values):
                is_bad = self._options.key is None and self._history.has_failed_enough(suspect)
                self._mark_dead(suspect, "bad_item" if is_bad else "overtaken", outcome)

    def _succeeded(self, call: Call, now: float, outcome: Outcome) -> None:
        """An item has got in ahead of the suspects."""
        # If that item was a suspect, an outage has just ended, and the others' failures mean nothing.
        if self._only_retests_failed and not isinstance(call.source, Suspect):
            for suspect in list(self.suspects):
                suspect.strikes += 1
                if self._history.has_strikes(suspect) and self._history.has_failed_enough(suspect):
                    self._mark_dead(suspect, "bad_item", outcome)
        self._passed += len(call.batch)
        self._begin_waiting(now)
        self._to_retest.extend(self.suspects)
        self._only_retests_failed = True

    def _stop_holding(self, suspect: Suspect, outcome: Outcome) -> None:
        """A suspect has got in, been given up, or had a clear answer."""
        suspect.reject_refused(outcome)
        if not (outcome.written or suspect.parts):
            self._remove(suspect)
            return
        if not self._ordered:
            self._history.out_of_order += self._passed
        self._passed = 0
        behind = []
        while (last := self.suspects.pop()) is not suspect:
            last.batch.failures = 0
            behind.append(last.batch)
        self._to_retest.clear()
        if parts := [*suspect.parts, *rejoin(behind)]:
            if (delivery := self.source_of_probes()) is None:
                self.deliveries.append(delivery := self._new_delivery(parts.pop()))
            delivery.parts.extendleft(reversed(parts))
            delivery.note_success(outcome)

    def _mark_dead(self, suspect: Suspect, cause: Cause, outcome: Outcome) -> None:
        outcome.mark_dead(suspect.batch, cause, suspect.held_for)
        if len(suspect.batch) > 1 and suspect.held_for.timed_out:
            self._history.batch_limit.cost_letters(len(suspect.batch))
        self._remove(suspect)

    def _remove(self, suspect: Suspect) -> None:
        if self.suspects[-1] is suspect:
            self.suspects.pop()
        else:
            self.suspects.remove(suspect)
        if suspect in self._to_retest:
            self._to_retest.remove(suspect)

    def _new_delivery(self, batch: PendingBatch) -> Delivery:
        limits = self._options.retry.for_stored_items() if batch.is_kept() else self._options.retry
        return Delivery(batch, RetryBudget(limits), self._history, self._backoff)


def _whole_failure(answer: Answer, count: int) -> Failure | None:
    """What the call raised, or the outage that is the result of its every item."""
    failures = list((answer.failures or {}).values())
    if len(failures) == count and all(each.is_outage for each in failures):
        return _longest_outage(failures)
    return answer.failure


def _longest_outage(outages: Sequence[Failure]) -> Failure:
    longest = max(outages, key=lambda each: each.retry_after)
    return replace(longest, maybe_written=any(each.maybe_written for each in outages))
