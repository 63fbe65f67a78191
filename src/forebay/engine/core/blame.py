"""Decides when enough is known to make a suspect a dead letter.

A suspect is blamed once it has failed its 8 times (30 if the sink is flaky) and two of those failures are
*evidence*. A success counts towards a failure only if it began after the suspect's last failure and ended
before the new try began, since an outage may end while a call runs.

    a failure is evidence if it follows       provided that
    a success of its key, directly
    a success of its key, however long after  its error is like ValueError, or like one just blamed
    a success of another partition, directly
    a success of another key                  it has no retry limit, and has failed for 15 minutes

Without the second row, a run of bad items would need twice as many good ones behind it. With nothing left to
probe with, a few suspects may be blamed on weaker grounds (`for_waiter`), or overtaken (`must_be_passed`),
or one given up (`must_make_room`).
"""

from __future__ import annotations

import math
from typing import NamedTuple

from forebay.engine.core.failure import Failure
from forebay.engine.core.retry import WEAK_EVIDENCE_AFTER
from forebay.engine.core.sink_history import SinkHistory
from forebay.engine.core.suspects import Suspect, Suspects

EVIDENCE_TO_BLAME = 2
MOST_BLAMED_FOR_WAITER = 7


class Situation(NamedTuple):
    """What one key's isolation needs to know of the rest of the batcher."""

    has_more: bool
    """The key has another item to send."""
    someone_waits: bool = False
    """A caller waits in `flush` or `close`."""
    is_full: bool = False
    """No other item can come until a suspect makes room."""


class Blame:
    """Owns the evidence against one key's suspects, which are called one at a time. It needs the lock."""

    def __init__(self, suspects: Suspects, history: SinkHistory, *, partitions_have_lanes: bool) -> None:
        self._suspects = suspects
        self._history = history
        self._partitions_have_lanes = partitions_have_lanes
        self._calls = self._successful_call = 0
        self._blamed_for: type | None = None
        """The class of error for which a suspect here has been shown to be bad."""
        # Of the call that is running, as things stood when it began.
        self._follows_success = self._is_evidence = False

    @property
    def directly_followed_success(self) -> bool:
        """Whether this key's call before the latest was a success."""
        return self._successful_call == self._calls - 1

    def next_failure_is_evidence(self, suspect: Suspect) -> bool:
        """By the successes of its own key."""
        if (failure := suspect.failure) is None:
            return False
        typical = failure.typical_of_bad_item or type(failure.error) is self._blamed_for
        return self._successful_call > suspect.key_calls_before_last_failure and (
            typical or self._successful_call == self._calls
        )

    def begin_call(self, suspect: Suspect) -> None:
        last_success = self._history.last_successful_call
        suspect.sink_worked |= last_success > suspect.calls_before_first_failure
        self._follows_success = last_success > suspect.calls_before_last_failure
        self._is_evidence = self.next_failure_is_evidence(suspect) or (
            self._partitions_have_lanes
            and self._follows_success
            and last_success > self._history.last_failed_call
        )
        self._calls += 1

    def note_success(self) -> None:
        self._successful_call = self._calls

    def weigh_failure(self, suspect: Suspect, failure: Failure, now: float) -> None:
        """The call that began last has failed with an unrecognised error."""
        suspect.batch.failures += 1
        suspect.failures_after_success += self._follows_success
        # The other keys may have fallen idle long before the 15 minutes are over.
        others_got_in = (
            self._follows_success or suspect.failures_after_success >= self._history.failures_to_blame
        )
        suspect.evidence += self._is_evidence or (others_got_in and suspect.budget.is_overdue(now))
        if self.is_proven(suspect):
            self._blamed_for = type(failure.error)

    def note_failure(self, suspect: Suspect) -> None:
        """No call that has begun by now can count towards its next failure."""
        suspect.key_calls_before_last_failure = self._calls
        suspect.calls_before_last_failure = calls = self._history.calls
        suspect.calls_before_first_failure = min(suspect.calls_before_first_failure, calls)

    def is_proven(self, suspect: Suspect) -> bool:
        return suspect.evidence >= EVIDENCE_TO_BLAME

    def has_failed_enough(self, suspect: Suspect) -> bool:
        return suspect.batch.failures >= self._history.failures_to_blame

    def is_to_blame(self, suspect: Suspect, situation: Situation) -> bool:
        return self.has_failed_enough(suspect) and (
            self.is_proven(suspect) or suspect is self.for_waiter(situation)
        )

    def for_waiter(self, situation: Situation) -> Suspect | None:
        """The suspect to blame if it keeps failing, because no probe is left and someone waits."""
        suspects, history = self._suspects, self._history
        if situation.has_more or len(suspects) > MOST_BLAMED_FOR_WAITER:
            return None
        suspect = suspects.first()
        if suspect.failure is None or suspect.failure.is_refusal:
            return None
        # A mistake in the sink's own code fails every item in the same way. It may cost only a few.
        few = history.blamed_since_success + len(suspects) <= MOST_BLAMED_FOR_WAITER
        if not (self._sink_worked(suspect) or (suspect.failure.typical_of_bad_item and few)):
            return None
        return suspect if self._someone_waits(situation) else None

    def must_be_passed(self, suspect: Suspect, failure: Failure, situation: Situation, now: float) -> bool:
        """With `partition_by`, whether the items that wait behind suspects must serve as probes after all.

        That needs a sign that this suspect is bad, which a clean outage does not give.
        """
        return (
            self._suspects.by_partition
            and not (situation.has_more or failure.is_refusal or self._suspects.proven)
            and (self._sink_worked(suspect) or type(failure.error) is self._history.last_fatal_error)
            and self.has_failed_enough(suspect)
            and not self.is_proven(suspect)
            and (situation.is_full or self._someone_waits(situation) or suspect.budget.is_overdue(now))
            and self._suspects.hold_up_others()
        )

    def _sink_worked(self, suspect: Suspect) -> bool:
        return (
            suspect.batch_partly_written
            or suspect.sink_worked
            or self._history.last_successful_call > suspect.calls_before_last_failure
        )

    def _someone_waits(self, situation: Situation) -> bool:
        return situation.someone_waits or self._suspects.is_awaited()

    def must_make_room(self, suspect: Suspect, situation: Situation, now: float) -> bool:
        """With no retry limit, suspects that fill the capacity give way to a probe, one every 15 minutes."""
        history, suspects = self._history, self._suspects
        if not situation.is_full or suspect.budget.deadline < math.inf:
            return False
        history.full_since = min(history.full_since, now)
        is_first = suspects.is_oldest_new(suspect) or suspects.is_first_unproven(suspect)
        if now < history.full_since + WEAK_EVIDENCE_AFTER or not is_first:
            return False
        history.full_since = math.inf
        return True
