"""Tells a bad item from an outage, when the error does not say which it is.

An item that fails alone is a *suspect*. Its failures prove nothing, since the sink may be down. Only another
item can show that the sink works, so the next items of the same key are sent as *probes*. While a key has
suspects, its calls carry one item each, and run one at a time. This module chooses those calls. `probing`
says when a probe is due, and `blame` when a suspect is shown to be bad. One with no verdict is given up at
the retry limit.

    state       the next call                               until
    retrying    the suspect, 50 ms apart                    8 calls that held it have failed (30 if flaky)
    probing     the oldest suspect, then the probes earned  one gets in. A probe that fails is a suspect too
    rechecking  each suspect once, in order                 one gets in: it was an outage, and the rest go on
    confirming  the next item, then a suspect, in turn      each suspect is blamed or gets in

A recognised outage says nothing of any item, and only pauses all this. Items that are held because the
destination refuses everything start at *probing*. Where the user asked for order, a suspect that is overtaken
is a dead letter (`key`), or the items with its value wait behind it (`partition_by`). If only such items are
left, and `blame` finds that they cannot wait, the search goes on as with `key`.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from forebay.engine.core.blame import Blame, Situation
from forebay.engine.core.delivery import Delivery, Outcome
from forebay.engine.core.failure import Failure
from forebay.engine.core.pending_batch import FailedItems, PendingBatch
from forebay.engine.core.probing import PROBE_SHARE, PROBE_SHARE_WITH_KEY, SHORTEST_CALL, Probing
from forebay.engine.core.retry import Backoff
from forebay.engine.core.sink_history import FAILURES_TO_BLAME, SinkHistory
from forebay.engine.core.suspects import Suspect, Suspects
from forebay.model.dead_letter import Cause
from forebay.model.options import Options

AT_ONCE = -math.inf


class Step(NamedTuple):
    at: float
    suspect: Suspect | None
    """None for the key's next item."""


class Isolation:
    """Owns the search for bad items among one key's suspects. It needs the lock."""

    def __init__(self, options: Options, history: SinkHistory, backoff: Backoff) -> None:
        self._by_partition = by_partition = options.partition_by is not None and options.key is None
        self.suspects = Suspects(by_partition=by_partition)
        self.called: Suspect | None = None
        """The one that is with the sink now."""
        self.last_failure: Failure | None = None
        self._history = history
        self._backoff = backoff
        self._blame = Blame(self.suspects, history, partitions_have_lanes=by_partition and options.keyed)
        self._overtaking_is_final = options.key is not None

        self._probing: Probing | None = None
        self._rechecking = False
        self._retries, self._retry_at = 0, AT_ONCE
        """The backoff of the oldest suspect, for when no probe is due."""
        self._outages, self._resume_at = 0, AT_ONCE
        """The backoff of every call, after recognised outages in a row."""
        self._last_ended, self._call_seconds = AT_ONCE, SHORTEST_CALL
        self._successes = self._counted_as_early = 0
        self._maybe_ahead: Suspect | None = None
        """With `key`, a probe whose reply was lost. It may have overtaken the others, so it goes first."""

    @property
    def in_round(self) -> bool:
        return self._probing is not None and self._probing.in_round

    def add(self, batch: PendingBatch, source: Delivery) -> Suspect | None:
        """Take one item. None if it must wait behind a suspect that has the same partition value."""
        suspect = Suspect(batch, replace(source.budget), source.partly_written, self._successes)
        return suspect if self.suspects.add(suspect) else None

    def add_failed(
        self, source: Delivery, began: float, now: float, situation: Situation, outcome: Outcome
    ) -> None:
        """Take `outcome.suspects`, which have failed alone."""
        self._call_seconds, self._last_ended = max(now - began, SHORTEST_CALL), now
        for batch, failure in outcome.suspects:
            if (suspect := self.add(batch, source)) is not None:
                suspect.calls_before_first_failure = source.calls_before_first_failure
                self._decide(suspect, failure, now, situation, outcome)

    def retry_now(self) -> None:
        self._retry_at = self._resume_at = AT_ONCE
        if self._probing is not None:
            self._probing.next_round_at = AT_ONCE

    # What to send next.

    def plan(self, situation: Situation) -> Step:
        new, unproven, proven = self.suspects.new, self.suspects.unproven, self.suspects.proven
        if self._maybe_ahead is not None:
            step = Step(AT_ONCE, self._maybe_ahead)
        elif self._rechecking and unproven and self._blame.next_failure_is_evidence(unproven[0]):
            step = Step(AT_ONCE, unproven[0])  # or else, if good and bad items alternate, none is ever blamed
        elif new and (self._rechecking or new[0].failure is None):
            step = Step(AT_ONCE, new[0])
        elif not self._outages and (suspect := self._blame.for_waiter(situation)) is not None:
            step = self._quick_retry(suspect)
        elif not new:
            step = self._plan_confirming(situation)
        elif self._probing is None:
            step = self._quick_retry(new[0])
        else:
            step = self._plan_probing(self._probing, situation)
        if proven and not self.in_round and self._quick_retry(proven[0]).at <= step.at:
            step = self._quick_retry(proven[0])
        return Step(max(step.at, self._resume_at), step.suspect)

    def is_making_progress(self, situation: Situation) -> bool:
        """False once all that is left is to wait for the sink to come back."""
        retries_left = bool(self.suspects.proven or (self.suspects.new and self._probing is None))
        return not self._outages and (
            retries_left or situation.has_more or self._blame.for_waiter(situation) is not None
        )

    def _quick_retry(self, suspect: Suspect) -> Step:
        return Step(suspect.failed_at + self._backoff.quick_delay, suspect)

    def _plan_probing(self, probing: Probing, situation: Situation) -> Step:
        new, earned_at = self.suspects.new, probing.earned_at(self._call_seconds)
        untested = new[-1] if new[-1].failure is None else None  # it met an outage. No later item may pass it
        may_be_chance = self._history.is_flaky and new[-1].budget.failures < FAILURES_TO_BLAME
        if self._overtaking_is_final and len(new) == 2 and may_be_chance:
            untested = new[-1]  # the first probe is tried again before it is passed
        has_probe = untested is not None or situation.has_more
        if probing.in_round and (second := self._second_in_round()) is not None:
            return Step(AT_ONCE, second)
        if probing.in_round and earned_at <= self._last_ended:
            if has_probe:
                return Step(AT_ONCE, untested)
            if len(new) > 1 and not probing.probes_in_round:  # the oldest may be the only bad one
                return Step(AT_ONCE, new[1 + self._retries % (len(new) - 1)])
        probing.in_round = False  # an item that comes later must not be sent before the oldest is tried again
        probe_at = max(earned_at, probing.next_round_at) if has_probe else math.inf
        return Step(min(self._retry_at, probe_at), new[0])

    def _second_in_round(self) -> Suspect | None:
        """If the oldest suspect looks bad, it cannot show that an outage has ended. The next one can."""
        if not self._overtaking_is_final or len(self.suspects.new) < 2:
            return None
        oldest, second = islice(self.suspects.new, 2)
        if oldest.failure is None or second.failure is None:
            return None
        alike = type(oldest.failure.error) is type(second.failure.error)
        is_due = second.key_calls_before_last_failure < oldest.key_calls_before_last_failure
        return second if is_due and (oldest.batch_partly_written or not alike) else None

    def _plan_confirming(self, situation: Situation) -> Step:
        unproven = self.suspects.unproven
        if unproven and self._blame.next_failure_is_evidence(unproven[0]):
            return Step(AT_ONCE, unproven[0])
        if situation.has_more or not unproven:
            return Step(self._last_ended if situation.has_more else math.inf, None)
        return Step(max(self._retry_at, self._last_ended), unproven[0])

    # What came of a call.

    def begin_call(self, suspect: Suspect) -> None:
        self.called = suspect
        self._blame.begin_call(suspect)

    def succeeded(self, suspect: Suspect, now: float, outcome: Outcome) -> None:
        suspects, history = self.suspects, self._history
        if suspect.failure is not None and not suspect.failure.is_refusal:
            history.note_flaky()
        keeps_order = self._by_partition or self._overtaking_is_final
        if not keeps_order and suspect.successes_before < self._successes:
            history.out_of_order += self._successes - max(suspect.successes_before, self._counted_as_early)
            self._counted_as_early = self._successes
        while self._overtaking_is_final and (oldest := suspects.first()) is not suspect:
            is_bad = self._by_partition and self._blame.has_failed_enough(oldest)
            cause: Cause = "bad_item" if is_bad else "overtaken"
            self._mark_dead(oldest, cause, oldest.failure or suspect.failure, outcome)
        was_oldest = suspects.is_oldest_new(suspect)
        suspects.remove(suspect)
        if was_oldest:
            suspects.release_new()  # it was an outage, so their failures say nothing about them
        self._blame.note_success()
        self._successes += 1
        self._last_ended, self._outages, self._retries = now, 0, 0
        self._rechecking, self._probing, self._maybe_ahead = bool(suspects.new), None, None

    def failed(
        self,
        suspect: Suspect,
        failure: Failure,
        began: float,
        now: float,
        situation: Situation,
        outcome: Outcome,
    ) -> None:
        suspect.batch.maybe_written |= failure.maybe_written
        is_probe = not (suspect.rechecked or self.suspects.is_oldest_new(suspect))
        if is_probe and self._probing is not None and suspect is not self._second_in_round():
            # It is charged from the end of the call before, since an outage could end at any time after.
            self._probing.pay(now - self._last_ended, now, self._backoff.max_delay)
        self._call_seconds, self._last_ended = max(now - began, SHORTEST_CALL), now
        first = self.suspects.first().failure
        if failure.is_outage and not (failure.server_error and first is not None and first.server_error):
            if is_probe and self._overtaking_is_final and failure.maybe_written:
                self._maybe_ahead = suspect
            self._pause(suspect, failure, now, outcome)
            return
        self._outages, self._maybe_ahead = 0, None
        limits, kept = suspect.budget.limits, suspect.batch.is_kept()
        if failure.kind == "bad_item" or (
            failure.is_refusal and not self._history.holds_refusal(failure, limits, kept, now)
        ):
            self._mark_dead(suspect, "bad_item", failure, outcome)
            return
        if not failure.is_refusal:
            self._blame.weigh_failure(suspect, failure, now)
        self._decide(suspect, failure, now, situation, outcome)

    def _pause(self, suspect: Suspect, outage: Failure, now: float, outcome: Outcome) -> None:
        self._outages += 1
        self._resume_at = now + self._backoff.delay(self._outages, now)
        self._end_round()
        self._spend(suspect, outage, now, outcome)

    def _decide(
        self, suspect: Suspect, failure: Failure, now: float, situation: Situation, outcome: Outcome
    ) -> None:
        """A suspect has failed alone, with a refusal that is held or an unrecognised error."""
        suspect.failure, suspect.failed_at = failure, now
        self._blame.note_failure(suspect)
        outcome.retry_cause = self.last_failure = failure
        if not self._rechecking and self._blame.must_be_passed(suspect, failure, situation, now):
            self.suspects.release_all_but(suspect)
            self._overtaking_is_final, self._probing, situation = True, None, Situation(has_more=True)
        if failure.is_refusal:
            suspect.budget.renew()
            self._rechecking = False
            self._keep(suspect, now, failed_enough=True)
        elif self._blame.is_to_blame(suspect, situation):
            self._history.blamed_since_success += 1
            self._mark_dead(suspect, "bad_item", failure, outcome)
        elif self._blame.must_make_room(suspect, situation, now):
            self._mark_dead(suspect, "gave_up", failure, outcome)
        elif self._spend(suspect, failure, now, outcome):
            self._keep(suspect, now, failed_enough=self._blame.has_failed_enough(suspect))

    def _keep(self, suspect: Suspect, now: float, *, failed_enough: bool) -> None:
        suspects = self.suspects
        if self._rechecking or suspect.rechecked:
            # The one that the last success was spent on gets the next too, so that one verdict comes soon.
            stays_first = suspects.is_first_unproven(suspect) and self._blame.directly_followed_success
            suspects.file_as_rechecked(
                suspect, proven=self._blame.is_proven(suspect), stays_first=stays_first
            )
            self._rechecking &= bool(suspects.new)
            if suspects.unproven:
                self._schedule_retry(suspects.unproven[0], now)
        elif suspects.is_oldest_new(suspect) and (failed_enough or self._probing or len(suspects) > 1):
            if self._probing is None:
                share = PROBE_SHARE_WITH_KEY if self._overtaking_is_final else PROBE_SHARE
                sink_worked = suspect.batch_partly_written or self._successes > 0
                self._probing = Probing(self._history, share, now, first_is_free=sink_worked)
            self._probing.begin_round()
            self._schedule_retry(suspect, now)

    def _end_round(self) -> None:
        if self._probing is not None:
            self._probing.in_round = False

    def _schedule_retry(self, suspect: Suspect, now: float) -> None:
        self._retries += 1
        budget = suspect.budget
        limits = budget.deadline, self._history.hold_ends(budget.limits, suspect.batch.is_kept())
        after_backoff = now + self._backoff.delay(self._retries, now, 2 * self._call_seconds)
        self._retry_at = min([after_backoff, *(each for each in limits if each > now)])

    def _spend(self, suspect: Suspect, failure: Failure, now: float, outcome: Outcome) -> bool:
        """Count a failed try. If it was its last, give up this suspect and those as old, and give False."""
        outcome.retry_cause = self.last_failure = failure
        suspect.budget.spend(now)
        if not suspect.budget.is_spent(now):
            self._history.retries += 1
            return True
        self._mark_dead(suspect, "gave_up", failure, outcome)
        new = self.suspects.new
        while new and new[0] is not self.called and now >= new[0].budget.deadline:
            self._mark_dead(new[0], "gave_up", new[0].failure or failure, outcome)
        return False

    def _mark_dead(self, suspect: Suspect, cause: Cause, failure: Failure | None, outcome: Outcome) -> None:
        text, error = (failure.text, failure.error) if failure else ("a later item was written first", None)
        outcome.failed.append(FailedItems(suspect.batch, cause, text, error))
        self._history.last_fatal_error = type(error)
        if self.suspects.is_oldest_new(suspect):
            self._retry_at = AT_ONCE
            self._end_round()
        self.suspects.remove(suspect)
        if suspect is self._maybe_ahead:
            self._maybe_ahead = None
        if not self.suspects.new:
            self._rechecking, self._probing = False, None
