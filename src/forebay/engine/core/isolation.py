"""Tells a bad item from an outage, when the error does not say which it is.

An item that fails alone is a *suspect*. Its failures prove nothing, since the sink may be down. Only another
item can show that the sink works, so the next items of the same key are sent as *probes*. A probe that gets
in just as an outage ends has overtaken good items, so probes may take only a small share of the time. While a
key has suspects, its calls carry one item each, and run one at a time.

    state       the next call                               until
    retrying    the suspect, 50 ms apart                    8 calls that held it have failed (30 if flaky)
    probing     the oldest suspect, then the probes earned  one gets in. A probe that fails is a suspect too
    rechecking  each suspect once, in order                 one gets in: it was an outage, and the rest go on
    confirming  the next item, then a suspect, in turn      each suspect is blamed or gets in

A suspect is blamed once it has failed its 8 (or 30) times, twice of them directly after a success. Any
success since its last try will do if its error is typical of a bad item, or another suspect was just blamed
for the same. Otherwise a run of bad items would need twice as many good ones behind it. Without evidence a
suspect is blamed only for a caller who waits (`_to_blame_for_waiter`), or else given up at the retry limit.

Items that are held because the destination refuses everything start at *probing*. Where the user asked for
order, a suspect that is overtaken is a dead letter (`key`), or nothing may overtake it (`partition_by`).
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from forebay.engine.core.delivery import Outcome
from forebay.engine.core.failure import Failure
from forebay.engine.core.pending_batch import FailedItems, PendingBatch
from forebay.engine.core.retry import PATIENCE, Backoff, RetryBudget
from forebay.engine.core.sink_history import SinkHistory
from forebay.model.dead_letter import Cause
from forebay.model.options import Options

PROBE_SHARE = 1 / 10
PROBE_SHARE_WITH_KEY = 1 / 50
SHORTEST_CALL = 0.001
"""Probes are counted as taking at least this long, or a sink that fails at once would be flooded."""
EVIDENCE_TO_BLAME = 2
MOST_BLAMED_FOR_WAITER = 7
AT_ONCE = -math.inf


@dataclass(eq=False, slots=True)
class Suspect:
    """One item. A probe is a suspect that has not failed yet."""

    batch: PendingBatch
    budget: RetryBudget
    batch_partly_written: bool
    successes_before: int
    failure: Failure | None = None
    failed_at: float = -math.inf
    failed_in_call: int = 0
    """Counted among this key's calls."""
    calls_before_first_failure: float = math.inf
    calls_before_last_failure: float = math.inf
    """These two are counted among all calls."""
    evidence: int = 0


class Step(NamedTuple):
    at: float
    suspect: Suspect | None
    """None for the key's next item."""


class Situation(NamedTuple):
    """What isolation needs to know of the rest of the batcher."""

    has_more: bool
    """The key has another item to send."""
    someone_waits: bool
    """A caller waits in `flush` or `close`."""
    is_full: bool
    """No other item can come until a suspect makes room."""


class Isolation:
    """Owns the suspects of one key, and the items that wait behind them. It needs the lock."""

    def __init__(self, options: Options, history: SinkHistory, backoff: Backoff) -> None:
        self.called: Suspect | None = None
        """The one that is with the sink now."""
        self.last_failure: Failure | None = None
        self.released: list[PendingBatch] = []
        """Items that should go back to the front of the key's queue."""
        self._history = history
        self._backoff = backoff
        self.by_partition = options.partition_by is not None and options.key is None
        self._keeps_order = options.key is not None
        self._share = PROBE_SHARE_WITH_KEY if self._keeps_order else PROBE_SHARE

        self._new: deque[Suspect] = deque()
        """No item has got in since these were last tried."""
        self._unproven: deque[Suspect] = deque()
        """These failed a recheck, and need more evidence."""
        self._proven: deque[Suspect] = deque()
        """These have enough evidence against them, and only need to fail more often."""
        self._behind: dict[Hashable, list[PendingBatch]] = {}
        """With `partition_by`: each suspect's value, and the later items that have it."""

        self._rechecking = False
        self._probing_since: float | None = None
        self.in_round = self._free_probe = False
        self._rounds = self._probes_in_round = 0
        self._retry_at = self._round_at = self._resume_at = AT_ONCE
        self._paid_until = self._last_ended = AT_ONCE
        self._call_seconds = SHORTEST_CALL
        self._calls = self._successful_call = self._successes = self._counted_early = 0
        self._outages = 0
        self._blamed_for: type | None = None
        """The class of error for which a suspect here has been shown to be bad."""
        self._maybe_ahead: Suspect | None = None
        """With `key`, a probe whose reply was lost. It may have overtaken the others, so it goes first."""

    def __len__(self) -> int:
        return len(self._new) + len(self._unproven) + len(self._proven)

    def suspects(self) -> Iterator[Suspect]:
        return chain(self._proven, self._unproven, self._new)

    def batches(self) -> Iterator[PendingBatch]:
        return chain((each.batch for each in self.suspects()), *self._behind.values(), self.released)

    def add(self, batch: PendingBatch, budget: RetryBudget, partly_written: bool) -> Suspect | None:
        """Take one item. None if it must wait behind a suspect that has the same partition value."""
        if self.by_partition:
            if (value := batch.partition_value()) in self._behind:
                self._behind[value].append(batch)
                return None
            self._behind[value] = []
        self._new.append(Suspect(batch, replace(budget), partly_written, self._successes))
        return self._new[-1]

    def retry_now(self) -> None:
        self._retry_at = self._round_at = self._resume_at = AT_ONCE

    # What to send next.

    def plan(self, situation: Situation) -> Step:
        if self._maybe_ahead is not None:
            step = Step(AT_ONCE, self._maybe_ahead)
        elif self._new and (self._rechecking or self._new[0].failure is None):
            step = Step(AT_ONCE, self._new[0])
        elif (suspect := self._to_blame_for_waiter(situation)) is not None:
            step = Step(suspect.failed_at + self._backoff.quick_delay, suspect)
        elif not self._new:
            step = self._plan_confirming(situation)
        elif self._probing_since is None:
            step = Step(self._new[0].failed_at + self._backoff.quick_delay, self._new[0])
        else:
            step = self._plan_probing(situation)
        return step._replace(at=max(step.at, self._resume_at))

    def is_making_progress(self, situation: Situation) -> bool:
        """False once all that is left is to wait for the sink to come back."""
        waiting_only = self._probing_since is not None if self._new else not self._proven
        more_to_try = situation.has_more or self._rechecking or self._to_blame_for_waiter(situation)
        return not self._outages and bool(more_to_try or not waiting_only)

    def _plan_probing(self, situation: Situation) -> Step:
        paid_until = max(self._paid_until, self._history.probes_paid_until)
        earned_at = AT_ONCE if self._free_probe else paid_until + self._call_seconds / self._share
        if self.in_round and earned_at <= self._last_ended:
            if situation.has_more:
                return Step(AT_ONCE, None)
            if len(self._new) > 1 and not self._probes_in_round:  # the oldest may be the only bad one
                return Step(AT_ONCE, self._new[1 + self._rounds % (len(self._new) - 1)])
        self.in_round = False  # an item that comes later must not be sent before the oldest is tried again
        probe_at = max(earned_at, self._round_at) if situation.has_more else math.inf
        return Step(min(self._retry_at, probe_at), self._new[0])

    def _plan_confirming(self, situation: Situation) -> Step:
        if self._unproven and self._would_be_evidence(self._unproven[0], self._calls + 1):
            return Step(AT_ONCE, self._unproven[0])
        steps = [Step(each.failed_at + self._backoff.quick_delay, each) for each in _first(self._proven)]
        if situation.has_more:
            steps.append(Step(self._last_ended, None))
        steps += [Step(max(self._retry_at, self._last_ended), each) for each in _first(self._unproven)]
        return min(steps, key=lambda step: step.at)

    def _would_be_evidence(self, suspect: Suspect, call: int) -> bool:
        failure = suspect.failure
        typical = failure is not None and (
            failure.typical_of_bad_item or type(failure.error) is self._blamed_for
        )
        return self._successful_call > suspect.failed_in_call and (
            typical or self._successful_call == call - 1
        )

    def _to_blame_for_waiter(self, situation: Situation) -> Suspect | None:
        """With no item left to probe with, a few suspects are blamed on weaker grounds, if someone waits."""
        history = self._history
        if situation.has_more or len(self) > MOST_BLAMED_FOR_WAITER or self._outages:
            return None
        suspect = next(self.suspects())
        if suspect.failure is None or suspect.failure.is_refusal:
            return None
        behind = chain((each.batch for each in self.suspects()), *self._behind.values())
        if not situation.someone_waits and not any(batch.is_awaited() for batch in behind):
            return None
        sink_worked = (
            suspect.batch_partly_written or history.last_successful_call > suspect.calls_before_first_failure
        )
        # A mistake in the sink's own code fails every item in the same way. It may cost only a few.
        few = history.blamed_since_success + len(self) <= MOST_BLAMED_FOR_WAITER
        return suspect if sink_worked or (suspect.failure.typical_of_bad_item and few) else None

    # What came of a call.

    def begin_call(self, suspect: Suspect) -> None:
        self.called = suspect
        self._calls += 1

    def succeeded(self, suspect: Suspect, now: float, outcome: Outcome) -> None:
        history = self._history
        if suspect.failure is not None and not suspect.failure.is_refusal:
            history.note_flaky()
        if not self.by_partition:
            history.out_of_order += self._successes - max(suspect.successes_before, self._counted_early)
            if suspect.successes_before < self._successes:
                self._counted_early = self._successes
        while self._keeps_order and (oldest := self._new[0]) is not suspect:
            self._mark_dead(oldest, "overtaken", oldest.failure or suspect.failure, outcome)
        was_oldest = bool(self._new) and self._new[0] is suspect
        self._remove(suspect)
        while was_oldest and self._new:  # it was an outage, so their failures say nothing about them
            self.released.append(self._new[0].batch)
            self._remove(self._new[0])
        self._successes += 1
        self._successful_call, self._last_ended, self._outages, self._rounds = self._calls, now, 0, 0
        self._rechecking, self._probing_since, self.in_round = bool(self._new), None, False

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
        is_probe = self._probing_since is not None and bool(self._new) and suspect is not self._new[0]
        self._call_seconds = max(now - began, SHORTEST_CALL)
        if is_probe:
            self._pay_for_probe(now)
        self._last_ended, self._maybe_ahead = now, None
        if failure.is_outage and not (failure.server_error and self._is_about_5xx()):
            self._outages, self.in_round = self._outages + 1, False
            self._resume_at = now + self._backoff.delay(self._outages, now)
            if is_probe and self._keeps_order and suspect.batch.maybe_written:
                self._maybe_ahead = suspect
            self._spend(suspect, failure, now, outcome)
            return
        self._outages = 0
        limits, kept = suspect.budget.limits, suspect.batch.is_kept()
        if failure.kind == "bad_item" or (
            failure.is_refusal and not self._history.holds_refusal(failure, limits, kept, now)
        ):
            self._mark_dead(suspect, "bad_item", failure, outcome)
            return
        if not failure.is_refusal:
            suspect.batch.failures += 1
            another_key_since = self._history.last_successful_call > suspect.calls_before_last_failure
            suspect.evidence += suspect.failure is not None and (
                self._would_be_evidence(suspect, self._calls)
                or (another_key_since and suspect.budget.is_overdue(now))
            )
            if suspect.evidence >= EVIDENCE_TO_BLAME:
                self._blamed_for = type(failure.error)
        self.note_failure(suspect, failure, now, situation, outcome, is_probe=is_probe)

    def note_failure(
        self,
        suspect: Suspect,
        failure: Failure,
        now: float,
        situation: Situation,
        outcome: Outcome,
        *,
        is_probe: bool = False,
    ) -> None:
        """Decide about a suspect that has just failed alone, with a refusal or an unrecognised error."""
        history = self._history
        suspect.failure, suspect.failed_at, suspect.failed_in_call = failure, now, self._calls
        suspect.calls_before_first_failure = min(suspect.calls_before_first_failure, history.calls)
        suspect.calls_before_last_failure, self._last_ended = history.calls, now
        outcome.setback = self.last_failure = failure
        failed_enough = failure.is_refusal or suspect.batch.failures >= history.failures_to_blame
        if failure.is_refusal:
            suspect.budget.renew()
            self._rechecking = False
        elif failed_enough and (
            suspect.evidence >= EVIDENCE_TO_BLAME or suspect is self._to_blame_for_waiter(situation)
        ):
            history.blamed_since_success += 1
            self._mark_dead(suspect, "bad_item", failure, outcome)
            return
        elif self._must_make_room(suspect, situation, now):
            self._mark_dead(suspect, "gave_up", failure, outcome)
            return
        elif not self._spend(suspect, failure, now, outcome):
            return
        if (
            self._rechecking
            or not self._new
            or (suspect not in (self._new[0], self._new[-1]) and not is_probe)
        ):
            self._file_as_rechecked(suspect, now)
        elif suspect is self._new[0] and (failed_enough or self._probing_since is not None or len(self) > 1):
            self._begin_round(suspect, now)

    def note_call_seconds(self, seconds: float) -> None:
        self._call_seconds = max(seconds, SHORTEST_CALL)

    def _begin_round(self, oldest: Suspect, now: float) -> None:
        if self._probing_since is None:
            self._probing_since = self._paid_until = now
            self._free_probe = oldest.batch_partly_written or self._successes > 0
            self._round_at = AT_ONCE
        self.in_round, self._probes_in_round = True, 0
        self._schedule_retry(oldest, now)

    def _file_as_rechecked(self, suspect: Suspect, now: float) -> None:
        """Put it last among those in its position, unless the next success should go to it again."""
        stays_first = suspect in _first(self._unproven) and self._successful_call == self._calls - 1
        self._take_out(suspect)
        if suspect.evidence >= EVIDENCE_TO_BLAME:
            self._proven.append(suspect)
        elif stays_first:
            self._unproven.appendleft(suspect)
        else:
            self._unproven.append(suspect)
        if self._unproven:
            self._schedule_retry(self._unproven[0], now)

    def _schedule_retry(self, suspect: Suspect, now: float) -> None:
        self._rounds += 1
        limits = (
            suspect.budget.deadline,
            self._history.hold_ends(suspect.budget.limits, suspect.batch.is_kept()),
        )
        self._retry_at = min(
            now + self._backoff.delay(self._rounds, now, 2 * self._call_seconds),
            *(each for each in limits if each > now),
            math.inf,
        )

    def _pay_for_probe(self, now: float) -> None:
        """It is charged from the end of the call before, since an outage could end at any time after."""
        assert self._probing_since is not None
        if not self._free_probe:
            cost = max(now - self._last_ended, SHORTEST_CALL) / self._share
            self._paid_until = max(self._paid_until, self._history.probes_paid_until) + cost
            self._history.probes_paid_until = self._paid_until
        self._free_probe, self._probes_in_round = False, self._probes_in_round + 1
        # Rounds grow further apart and longer, so that few calls go to the oldest suspect.
        self._round_at = now + min((now - self._probing_since) / 10, self._backoff.max_delay)

    def _spend(self, suspect: Suspect, failure: Failure, now: float, outcome: Outcome) -> bool:
        """Count a failed try. If it was its last, give up this suspect and those that are as old."""
        outcome.setback = self.last_failure = failure
        suspect.budget.spend(now)
        if not suspect.budget.is_spent(now):
            self._history.retries += 1
            return True
        self._mark_dead(suspect, "gave_up", failure, outcome)
        while self._new and self._new[0] is not self.called and now >= self._new[0].budget.deadline:
            self._mark_dead(self._new[0], "gave_up", self._new[0].failure or failure, outcome)
        return False

    def _must_make_room(self, suspect: Suspect, situation: Situation, now: float) -> bool:
        history = self._history
        if not situation.is_full or suspect.budget.deadline < math.inf:
            return False
        history.full_since = min(history.full_since, now)
        if now < history.full_since + PATIENCE or suspect not in (
            *_first(self._new),
            *_first(self._unproven),
        ):
            return False
        history.full_since = math.inf
        return True

    def _is_about_5xx(self) -> bool:
        first = next(self.suspects()).failure
        return first is not None and first.server_error

    def _mark_dead(self, suspect: Suspect, cause: Cause, failure: Failure | None, outcome: Outcome) -> None:
        text, error = (failure.text, failure.error) if failure else ("a later item was written first", None)
        outcome.failed.append(FailedItems(suspect.batch, cause, text, error))
        if suspect in _first(self._new):
            self._retry_at, self.in_round = AT_ONCE, False
        self._remove(suspect)

    def _remove(self, suspect: Suspect) -> None:
        self._take_out(suspect)
        if suspect is self._maybe_ahead:
            self._maybe_ahead = None
        if self.by_partition:
            self.released += self._behind.pop(suspect.batch.partition_value())

    def _take_out(self, suspect: Suspect) -> None:
        if self._new and self._new[-1] is suspect:
            self._new.pop()
        else:
            groups = self._proven, self._unproven, self._new
            next((group for group in groups if group and group[0] is suspect), self._new).remove(suspect)
        if not self._new:
            self._rechecking, self._probing_since, self.in_round = False, None, False


def _first(suspects: deque[Suspect]) -> tuple[Suspect, ...]:
    return (suspects[0],) if suspects else ()
