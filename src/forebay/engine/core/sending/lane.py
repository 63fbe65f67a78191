"""All that one key has in flight, and which of it is sent next.

Without `key` there is one lane, or with `partition_by` one for each worker. Each batch in a lane is a
`Delivery`. While the lane has suspects it also has a `Search`, which then chooses its calls. Only a batch
that cannot be split for a probe is still resent beside them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence

from forebay.engine.core.pending_batch import PendingBatch
from forebay.engine.core.sending.delivery import Call, Delivery, Outcome
from forebay.engine.core.sending.failure import Answer, Failure
from forebay.engine.core.sending.retry import Backoff, RetryBudget
from forebay.engine.core.sending.suspects import Search, SharedBySearches, Situation, Step, Suspect
from forebay.model.options import Options


class Lane:
    """Owns one key's deliveries and search. It needs the lock."""

    def __init__(self, key: Hashable, options: Options, shared: SharedBySearches, backoff: Backoff) -> None:
        self.key = key
        self.deliveries: list[Delivery] = []
        self.search: Search | None = None
        self.retry_after = -math.inf
        self._options = options
        self._shared = shared
        self._backoff = backoff

    @property
    def probe_is_next(self) -> bool:
        return self.search is not None and self.search.probe_is_next

    def batches(self) -> Iterator[PendingBatch]:
        if self.search:
            yield from (suspect.batch for suspect in self.search.suspects)
        for delivery in self.deliveries:
            for batch, _ in delivery.refused:
                yield batch
            yield from delivery.parts

    def failures(self) -> Iterator[Failure]:
        """Why its items wait."""
        if self.search:
            yield self.search.outage or self.search.oldest.held_for
        yield from (delivery.failure for delivery in self.deliveries if delivery.failure is not None)

    def add(self, batch: PendingBatch) -> Delivery:
        limits = self._options.retry.for_stored_items() if batch.is_kept() else self._options.retry
        self.deliveries.append(Delivery(batch, RetryBudget(limits), self._shared.history, self._backoff))
        return self.deliveries[-1]

    def clear(self) -> None:
        self.deliveries, self.search = [], None

    def forget_empty_parts(self, delivery: Delivery) -> None:
        delivery.cancel_call()
        delivery.forget_empty_parts()
        if not delivery.parts:
            self.deliveries.remove(delivery)

    def retry_now(self) -> None:
        if self.search:
            self.search.retry_now()
        for delivery in self.deliveries:
            delivery.retry_now()

    def keep_only(self, calls: Sequence[Call]) -> None:
        """After an interrupt, forget any other call that was chosen."""
        for delivery in self.deliveries:
            if not any(call.source is delivery for call in calls):
                delivery.cancel_call()
        if self.search and self.search.test not in calls:
            self.search.set_test(None)

    def plan(self, situation: Callable[[Lane], Situation]) -> Step:
        search, step = self.search, Step(math.inf, None)
        if search and search.test is None:
            step = search.plan(situation(self))
        for each in self.deliveries:
            if each.resume_at < step.at and not each.calling and not (search and each.can_probe):
                step = Step(each.resume_at, each)
        return step

    def source_of_probes(self) -> Delivery | None:
        return next((each for each in self.deliveries if each.can_probe and not each.calling), None)

    def call_for(self, source: Delivery) -> Call:
        if self.search and (source.can_probe or isinstance(source, Suspect)):
            self.search.set_test(call := source.next_call(is_test=True))
            return call
        return source.next_call(is_test=False)

    def record(
        self, call: Call, answer: Answer, now: float, situation: Callable[[Lane], Situation]
    ) -> Outcome:
        source, search = call.source, self.search
        holds_server_error = search is not None and search.oldest.held_for.server_error
        outcome = source.record(call, answer, now, is_unclear_at_once=holds_server_error)
        if outcome.written:
            self._shared.note_success(call.batch)
        if not source.parts and not isinstance(source, Suspect):
            self.deliveries.remove(source)
        if search and not call.is_test:
            search.hold(source, now, outcome)  # a call that was already running is no evidence
        elif search or outcome.to_hold:
            since = min(source.budget.since, now if call.began_at is None else call.began_at)
            self.search = search = search or Search(since, self._options, self._shared, self._backoff)
            if released := search.record(call, now, situation(self), outcome):
                (self.source_of_probes() or self.add(released.pop())).put_first(released, outcome)
        if search and not search.suspects:
            self.search = None
        return outcome

    def is_searching(self, failure: Failure | None, situation: Callable[[Lane], Situation]) -> bool:
        """Whether a call that ended so was a step in a search for bad items, which `close` waits for."""
        if failure is not None and failure.is_outage:
            may_be_an_item = failure.server_error and not (failure.timed_out or self._options.ordered)
            if not may_be_an_item:
                return False
        return self.search.has_work(situation(self)) if self.search else failure is not None
