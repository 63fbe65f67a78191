"""The rule for unclear errors: is the sink down, or are these items bad?

A *suspect* is an item that has failed alone, or a batch that may not be split. Its own failures prove
nothing, since the sink may be down. Only another item can show that the sink works. So while a lane has
suspects, its `Search` has it make one call at a time:

1. A new suspect is retried 10 ms apart until it has failed 12 times, and after that with backoff.
2. If the oldest suspect gets in, it was an outage, and all are released in order.
3. Right after the oldest fails, the next items are sent singly, as *probes*, for a small share of the time.
   A probe that fails joins the suspects.
4. After any success, every suspect is *retested*, and one more probe is sent.
5. A suspect that fails between two successes has a *strike*. With two, and 12 failures, it is dead.
6. If the user asked for order, a suspect is dead as soon as a later item of its key or value passes it. So
   for 15 minutes nothing passes an item that drew a server error, or refusals that have lasted.
7. With nothing to probe with, a suspect waits for the retry limit. `Search._verdict` has the exceptions.

The probes' share of the time is the chance that an outage ends between the oldest suspect's call and a
probe's, so that the probe lands early. tests/engine/test_rule.py holds the rule to what the manual promises.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from forebay.engine.core.pending_batch import PendingBatch, rejoin
from forebay.engine.core.sending.delivery import AT_ONCE, LONG_WAIT, Call, Delivery, Outcome, SinkHistory
from forebay.engine.core.sending.failure import Failure
from forebay.engine.core.sending.retry import Backoff
from forebay.model.dead_letter import Cause
from forebay.model.options import Options


class Proof(NamedTuple):
    """What it takes to blame a suspect."""

    failures: int
    strikes: int


USUAL_PROOF, PROOF_IF_FLAKY = Proof(failures=12, strikes=2), Proof(failures=30, strikes=4)
FLAKY_FOR_CALLS = 1000
BEYOND_CHANCE = 8
"""Failures in a row that a flaky sink would seldom give one good item."""
MOST_BLAMED_FOR_CALLER = 7

# The share of the time that probes may take is smaller with order, where an early probe costs items, and
# where the error is more likely an outage.
PROBE_SHARE, ORDERED_PROBE_SHARE = 1 / 15, 1 / 50
OUTAGE_PROBE_SHARE, ORDERED_OUTAGE_PROBE_SHARE = 1 / 50, 1 / 500
FIRST_PROBE_SHARE = 1 / 10
"""For a server error's first probe, so that later items wait for few timeouts."""
REFUSALS_MEAN_OUTAGE_AFTER = OUTAGE_RETURNS_WITHIN = 180.0

SHORTEST_CALL = 0.001
"""A call counts as taking at least this long, or a sink that fails at once would be flooded with probes."""
LONGEST_PROBE_GAP = 1.0
LONGEST_SUSPECT_DELAY = 3.0
"""For the first 15 minutes, so that a sink that works only now and then is found working in time."""


class Situation(NamedTuple):
    """What a search needs to know of the rest of the batcher."""

    has_probe: bool
    caller_waits: bool
    is_full: bool
    """No probe can come until a suspect makes room."""


class Step(NamedTuple):
    """The next call of a lane."""

    at: float
    source: Delivery | None
    """None for a probe, which is the lane's next item."""


class SharedBySearches:
    """What the searches of all lanes share, so that more keys do not mean more risk. It needs the lock."""

    def __init__(self, history: SinkHistory) -> None:
        self.history = history
        self.out_of_order = self.blamed_since_success = 0
        self.probes_paid_until = self.made_room_at = -math.inf
        self._flaky_until_call = 0

    @property
    def is_flaky(self) -> bool:
        """Whether items have lately failed with an unclear error and then got in."""
        return self.history.calls < self._flaky_until_call

    def note_success(self, batch: PendingBatch) -> None:
        self.blamed_since_success = 0
        if batch.failures and batch.attempt > 1:
            self._flaky_until_call = self.history.calls + FLAKY_FOR_CALLS


class Suspect(Delivery):
    """A part that is held, with the evidence against it."""

    def __init__(self, batch: PendingBatch, failure: Failure, source: Delivery, now: float) -> None:
        super().__init__(batch, replace(source.budget), source._history, source._backoff)
        self.batch = batch
        self.held_for = failure
        """Its last refusal or unclear error. A clear outage says nothing of it."""
        self.partly_written, self.failing_since = source.partly_written, min(source.failing_since, now)
        self.strikes = self.failed_retests = 0
        self.failures_while_sink_worked = 0
        """Those that followed a new success in any lane."""
        self._calls_before_failure = self._history.calls

    @property
    def is_quick_to_retry(self) -> bool:
        return not (self.held_for.is_refusal or self.held_for.timed_out)

    @property
    def long_wait_ends(self) -> float:
        return self.failing_since + LONG_WAIT

    def failed_again(self, failure: Failure, call: Call) -> None:
        self.parts.append(self.batch)
        self.held_for = failure
        self.failures_while_sink_worked += call.success_before > self._calls_before_failure
        self._calls_before_failure = self._history.calls

    def has_failed_enough(self, is_flaky: bool) -> bool:
        """Whether chance is ruled out. A timeout is too slow to repeat for that, unless the sink is flaky."""
        if is_flaky:
            return self.batch.failures >= PROOF_IF_FLAKY.failures
        return self.batch.failures >= USUAL_PROOF.failures or self.held_for.timed_out

    def has_strikes(self, is_flaky: bool) -> bool:
        """Bad and good items that alternate never give a strike, so enough failed retests count as well."""
        proof = PROOF_IF_FLAKY if is_flaky else USUAL_PROOF
        return self.strikes >= proof.strikes or self.failed_retests >= proof.failures


class Search:
    """Owns one lane's suspects, and lasts for as long as there are any. It needs the lock."""

    def __init__(self, since: float, options: Options, shared: SharedBySearches, backoff: Backoff) -> None:
        self.suspects: deque[Suspect] = deque()
        """Oldest first. All of them are older than the items that probe for them."""
        self.outage: Failure | None = None
        """The clear outage that the last test met, if it did."""
        self.probe_is_next = False
        """A probe must follow at once, or an outage could end unseen after the suspect's call."""
        self.test: Call | None = None
        self._options = options
        self._shared = shared
        self._backoff = backoff
        self._passed = 0
        """Items that have got in ahead of the suspects. They were early if a suspect gets in after all."""
        self._last_ended, self._last_seconds = since, SHORTEST_CALL
        self._oldest_failed_last = False

        # A success resets the fields below.
        self._waiting_since = since
        self._to_retest: deque[Suspect] = deque()
        self._only_retests_failed = False
        """If so, the next success gives each suspect a strike."""
        self._retries = self._failed_probes = 0
        self._retry_at = self._next_run_of_probes = AT_ONCE

    @property
    def oldest(self) -> Suspect:
        return self.suspects[0]

    def held_until(self) -> float:
        """When the oldest suspect stops waiting for evidence. It may be never."""
        if self.oldest.held_for.is_refusal:
            return self._shared.history.refusing_since + self.oldest.longest_hold(self.oldest.batch)
        return self.oldest.budget.deadline

    def no_probe_before(self) -> float:
        """With order, a probe that lands as an outage ends would cost every suspect that it passes."""
        return (
            self.oldest.long_wait_ends if self._options.ordered and self._is_likely_an_outage() else AT_ONCE
        )

    def has_work(self, situation: Situation) -> bool:
        """Whether there is more to do than to wait for the sink."""
        return bool(self._to_retest) or situation.has_probe or self._retries_quickly(situation)

    def retry_now(self) -> None:
        self._retry_at = AT_ONCE

    def set_test(self, call: Call | None) -> None:
        self.test = call

    # What to send next.

    def plan(self, situation: Situation) -> Step:
        if self._to_retest:
            return Step(AT_ONCE, self._to_retest[0])
        if self.probe_is_next:
            if (suspect := self._suspect_to_probe_with(situation)) is not None or situation.has_probe:
                return Step(AT_ONCE, suspect)
            self.probe_is_next = False  # an item that comes later must wait until the oldest has failed again
        at = self._retry_at
        if self._retries_quickly(situation):
            at = min(at, self._last_ended + self._backoff.quick_delay)
        elif situation.has_probe and self.outage is None:
            at = min(at, max(self._probe_earned_at(), self._next_run_of_probes))
        return Step(at, self.oldest)

    def _suspect_to_probe_with(self, situation: Situation) -> Suspect | None:
        suspects, ordered = self.suspects, self._options.ordered
        if len(suspects) < 2:
            return None
        if ordered and self._shared.is_flaky and suspects[-1].batch.attempt < BEYOND_CHANCE:
            return suspects[-1]  # the newest may have failed by chance, and the next probe could pass it
        if situation.has_probe or not self._oldest_failed_last:
            return None
        # There is no new item, and the oldest suspect may be the only bad one.
        if not ordered:
            return suspects[1 + self._retries % (len(suspects) - 1)]
        must_wait = self.oldest.held_for.is_refusal and self._last_ended < self.oldest.long_wait_ends
        return None if must_wait else suspects[1]

    def _retries_quickly(self, situation: Situation) -> bool:
        if self.outage is not None or self.oldest.held_for.is_refusal:
            return False
        return self._may_be_chance() or self._is_blamed_for_caller(self.oldest, situation)

    def _may_be_chance(self) -> bool:
        """Whether it is too soon for probes, since the oldest suspect has not failed often enough."""
        oldest = self.oldest
        is_untested = not (oldest.failed_retests or oldest.has_failed_enough(self._shared.is_flaky))
        return is_untested and oldest.is_quick_to_retry

    def _is_likely_an_outage(self) -> bool:
        if self.oldest.held_for.is_refusal:
            return self._shared.history.new_items_refused_for >= REFUSALS_MEAN_OUTAGE_AFTER
        return self.oldest.held_for.server_error

    def _probe_share(self) -> float:
        if self.oldest.held_for.server_error and not self._failed_probes:
            return FIRST_PROBE_SHARE
        if self._is_likely_an_outage():
            return ORDERED_OUTAGE_PROBE_SHARE if self._options.ordered else OUTAGE_PROBE_SHARE
        if not self._options.ordered:
            return PROBE_SHARE
        comes_and_goes = self._last_ended < self._shared.history.outage_ended_at + OUTAGE_RETURNS_WITHIN
        return ORDERED_OUTAGE_PROBE_SHARE if comes_and_goes else ORDERED_PROBE_SHARE

    def _probes_paid_until(self) -> float:
        return max(self._waiting_since, self._shared.probes_paid_until)

    def _probe_earned_at(self) -> float:
        earned_at = self._probes_paid_until() + self._last_seconds / self._probe_share()
        return max(earned_at, self.no_probe_before())

    # What came of a call.

    def hold(self, source: Delivery, now: float, outcome: Outcome) -> None:
        """Make suspects of the parts that `source` has given up sending."""
        for batch, failure in outcome.to_hold:
            self.suspects.append(suspect := Suspect(batch, failure, source, now))
            self._count_failure(suspect, now, outcome)

    def record(self, call: Call, now: float, situation: Situation, outcome: Outcome) -> list[PendingBatch]:
        """Apply a test, or the call that begins the search. Gives the parts that are suspects no longer."""
        source, released = call.source, []
        is_retest = bool(self._to_retest)
        is_probe = call.is_test and not is_retest and source is not self.oldest
        failure = outcome.to_hold[-1][1] if outcome.to_hold else outcome.retry_cause
        if is_probe and failure is not None:
            self._pay_for_probe(now)
        if outcome.retry_cause and not self.outage:
            self._retries = 0  # a clear outage begins its own backoff
        self.test, self.probe_is_next, self.outage = None, False, outcome.retry_cause
        self._last_seconds = max(0 if call.began_at is None else now - call.began_at, SHORTEST_CALL)
        self._last_ended = now

        if self._options.ordered and call.is_test and (outcome.written or self._may_have_got_in(failure)):
            self._overtake(call, outcome)
        if not isinstance(source, Suspect):
            self.hold(source, now, outcome)
        elif outcome.to_hold:
            source.failed_again(outcome.to_hold[0][1], call)
            self._judge(source, now, situation, outcome)
        elif call.batch not in source.parts:
            released = self._release(source, outcome)

        if self.suspects and outcome.written:
            self._begin_retests(source, now, outcome)
        elif self.suspects and failure is None and not is_retest:
            self._retry_at = AT_ONCE  # a clear answer about one item says nothing of the suspects
        elif self.suspects:
            self._oldest_failed_last = self.oldest.batch is call.batch
            self._schedule(now, is_retest)
        return released

    def _may_have_got_in(self, failure: Failure | None) -> bool:
        """A probe whose reply was lost may have got in, unless every reply is being lost in that way."""
        return failure is not None and failure.reply_lost and not self.oldest.held_for.server_error

    def _pay_for_probe(self, now: float) -> None:
        """A probe is charged from the end of the call before, since an outage could end at any time after."""
        cost = max(now - self._last_ended, SHORTEST_CALL) / self._probe_share()
        self._shared.probes_paid_until = self._probes_paid_until() + self._backoff.jitter(cost)
        self._failed_probes += 1
        self._only_retests_failed = False
        # Probes come in runs, ever further apart, so that few calls go to the oldest suspect.
        self._next_run_of_probes = now + min((now - self._waiting_since) / 10, LONGEST_PROBE_GAP)

    def _schedule(self, now: float, is_retest: bool) -> None:
        """Decide what follows a test that failed."""
        if self.outage is not None:
            self._to_retest.clear()
            self._only_retests_failed = False
            self._retries += 1
        elif not self._may_be_chance():
            is_retry = self._oldest_failed_last and not is_retest
            self._retries += is_retry
            # The probe after a retest is free, since it is the second success that a strike needs.
            self.probe_is_next = (is_retest and not self._failed_probes) or self._probe_earned_at() <= now
            if self.probe_is_next and is_retry and self._second_must_fail_too():
                self._to_retest.append(self.suspects[1])
        self._retry_at = self._next_retry(now)

    def _second_must_fail_too(self) -> bool:
        """With order, an oldest suspect that looks bad cannot show that an outage is over. The second can."""
        if not self._options.ordered or len(self.suspects) < 2:
            return False
        oldest, second = self.suspects[0], self.suspects[1]
        return oldest.partly_written or type(oldest.held_for.error) is not type(second.held_for.error)

    def _next_retry(self, now: float) -> float:
        """When backoff has the oldest suspect tried. Backoff never overshoots the end of a wait."""
        oldest, seconds = self.oldest, self._last_seconds
        has_tries_to_spare = oldest.budget.limits.attempts is None
        is_retried_often = has_tries_to_spare and self.outage is None and now < oldest.long_wait_ends
        longest = LONGEST_SUSPECT_DELAY if is_retried_often else math.inf
        at = now + self._backoff.delay(self._retries, now, 2 * seconds, longest)
        last_try_at = oldest.long_wait_ends - 0.99 * seconds  # a slow call then ends just after the wait does
        if now < last_try_at < at + seconds:
            at = last_try_at
        return min([at, *(end for end in (oldest.long_wait_ends, self.held_until()) if end > now)])

    def _begin_retests(self, source: Delivery, now: float, outcome: Outcome) -> None:
        """An item has got in ahead of the suspects."""
        # If a suspect got in, an outage has just ended, and the other suspects' failures mean nothing.
        if self._only_retests_failed and not isinstance(source, Suspect):
            is_flaky = self._shared.is_flaky
            for suspect in list(self.suspects):
                suspect.strikes += 1
                if suspect.has_strikes(is_flaky) and suspect.has_failed_enough(is_flaky):
                    self._mark_dead(suspect, "bad_item", outcome)
        self._passed += sum(len(batch) for batch, _ in outcome.written)
        self._waiting_since, self._next_run_of_probes = now, AT_ONCE
        self._retries = self._failed_probes = 0
        self._to_retest, self._only_retests_failed = self.suspects.copy(), True

    # What becomes of a suspect.

    def _judge(self, suspect: Suspect, now: float, situation: Situation, outcome: Outcome) -> None:
        """A suspect has failed again."""
        is_retest = bool(self._to_retest)
        suspect.failed_retests += is_retest and not self._failed_probes
        if (cause := self._verdict(suspect, now, situation)) is not None:
            self._mark_dead(suspect, cause, outcome)
            return
        if is_retest and not (suspect.is_quick_to_retry and suspect.has_strikes(self._shared.is_flaky)):
            self._to_retest.popleft()  # a suspect with its strikes stays, until it has failed enough
        # The wait for order and the default retry limit end together, and the probe goes first.
        has_waited_for_probe = AT_ONCE < self.no_probe_before() <= now and not self._failed_probes
        if has_waited_for_probe and situation.has_probe:
            outcome.retry_cause = suspect.held_for
        else:
            self._count_failure(suspect, now, outcome)

    def _verdict(self, suspect: Suspect, now: float, situation: Situation) -> Cause | None:
        """Why a suspect that has just failed is a dead letter, if it is."""
        if suspect.held_for.is_refusal:
            return None  # a refusal becomes final once the sink has taken an item, or the hold has ended
        shared = self._shared
        is_blamed = suspect.has_strikes(shared.is_flaky) or self._is_blamed_for_caller(suspect, situation)
        if is_blamed and suspect.has_failed_enough(shared.is_flaky):
            shared.blamed_since_success += 1
            return "bad_item"
        if suspect.budget.deadline < math.inf or now < suspect.long_wait_ends:
            return None
        # There is no retry limit, and 15 minutes have gone. Other keys now count as evidence.
        if suspect.failures_while_sink_worked >= BEYOND_CHANCE:
            return "bad_item"
        if situation.is_full and now >= shared.made_room_at + LONG_WAIT:
            shared.made_room_at = now
            return "gave_up"
        return None

    def _is_blamed_for_caller(self, suspect: Suspect, situation: Situation) -> bool:
        """Whether a suspect that looks bad needs no strikes, since a caller waits and there is no probe."""
        must_wait_for_order = self._options.ordered and suspect.held_for.server_error
        if situation.has_probe or len(suspect.batch) > 1 or must_wait_for_order:
            return False
        most = MOST_BLAMED_FOR_CALLER
        if not (suspect.partly_written or suspect.failures_while_sink_worked):
            if not suspect.held_for.typical_of_bad_item:
                return False
            most -= self._shared.blamed_since_success  # a mistake in the sink's code fails every item alike
        if len(self.suspects) > most:
            return situation.caller_waits and suspect.failed_retests >= USUAL_PROOF.strikes
        return situation.caller_waits or any(each.batch.is_awaited() for each in self.suspects)

    def _count_failure(self, suspect: Suspect, now: float, outcome: Outcome) -> None:
        """At the retry limit, give up this suspect and those that are as old."""
        outcome.retry_cause = suspect.held_for
        if suspect.held_for.is_refusal:
            suspect.budget.renew()  # the hold has a limit of its own
        elif not suspect.may_retry(now):
            self._mark_dead(suspect, "gave_up", outcome)
            while self.suspects and self.test is None and now >= self.oldest.budget.deadline:
                self._mark_dead(self.oldest, "gave_up", outcome)

    def _overtake(self, call: Call, outcome: Outcome) -> None:
        values = call.batch.partition_values
        for suspect in list(takewhile(lambda each: each is not call.source, self.suspects)):
            if not values or not values.isdisjoint(suspect.batch.partition_values):
                is_bad = self._options.key is None and suspect.has_failed_enough(self._shared.is_flaky)
                self._mark_dead(suspect, "bad_item" if is_bad else "overtaken", outcome)

    def _release(self, suspect: Suspect, outcome: Outcome) -> list[PendingBatch]:
        """A suspect has had a clear answer. Unless that made it a dead letter, those behind it go free."""
        if not (outcome.written or suspect.parts):
            self._remove(suspect)
            return []
        if not self._options.ordered:
            self._shared.out_of_order += self._passed
        self._passed = 0
        behind = []
        while (last := self.suspects.pop()) is not suspect:
            last.batch.failures = 0
            behind.append(last.batch)
        self._to_retest.clear()
        return [*suspect.parts, *rejoin(behind)]

    def _mark_dead(self, suspect: Suspect, cause: Cause, outcome: Outcome) -> None:
        outcome.mark_dead(suspect.batch, cause, suspect.held_for)
        if len(suspect.batch) > 1 and suspect.held_for.timed_out:
            self._shared.history.batch_limit.cost_letters(len(suspect.batch))
        self._remove(suspect)

    def _remove(self, suspect: Suspect) -> None:
        if self.suspects[-1] is suspect:
            self.suspects.pop()
        else:
            self.suspects.remove(suspect)
        if suspect in self._to_retest:
            self._to_retest.remove(suspect)
