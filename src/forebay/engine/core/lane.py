"""All that one key has in flight: its deliveries and its suspects. Without `key` there is one lane."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace

from forebay.engine.core.blame import Situation
from forebay.engine.core.delivery import Delivery, Outcome
from forebay.engine.core.failure import Answer, Failure
from forebay.engine.core.isolation import Isolation
from forebay.engine.core.pending_batch import PendingBatch, rejoin
from forebay.engine.core.rate import Usage
from forebay.engine.core.retry import Backoff
from forebay.engine.core.sink_history import SinkHistory
from forebay.engine.core.suspects import Suspect
from forebay.model.options import Options


@dataclass(eq=False, slots=True)
class Call:
    """One sink call, from when it is chosen until its answer is recorded."""

    lane: Lane
    batch: PendingBatch
    source: Delivery | Suspect
    began_at: float | None = None
    number: int = 0
    usage: Usage | None = None


class Lane:
    """Owns one key's deliveries and isolation, and passes items between them. It needs the lock.

    While it has suspects, its isolation chooses every call, and takes items from the deliveries one by one.
    """

    def __init__(self, key: Hashable, options: Options, history: SinkHistory, backoff: Backoff) -> None:
        self.key = key
        self.deliveries: list[Delivery] = []
        self.isolation: Isolation | None = None
        self.retry_after = -math.inf
        self._options = options
        self._history = history
        self._backoff = backoff

    def batches(self) -> Iterator[PendingBatch]:
        if self.isolation is not None:
            yield from self.isolation.suspects.batches()
        for delivery in self.deliveries:
            for batch, _ in delivery.refused:
                yield batch
            yield from delivery.parts

    def failures(self) -> Iterator[Failure]:
        """Why its items wait."""
        if self.isolation is not None and self.isolation.last_failure is not None:
            yield self.isolation.last_failure
        yield from (delivery.failure for delivery in self.deliveries if delivery.failure is not None)

    def is_isolating(self, answer: Answer, situation: Callable[[Lane], Situation]) -> bool:
        """Whether the call that gave `answer` was a step in a search for bad items that can still go on."""
        if self.isolation is not None:
            return self.isolation.is_making_progress(situation(self))
        return answer.failure is not None and not answer.failure.is_outage

    def add(self, batch: PendingBatch) -> Delivery:
        limits = self._options.retry.for_stored_items() if batch.is_kept() else self._options.retry
        self.deliveries.append(Delivery(batch, limits, self._history, self._backoff))
        return self.deliveries[-1]

    def next_delivery(self) -> Delivery | None:
        """The one that is due first, among those that make their own calls."""
        first = None
        for each in self.deliveries:
            may_call = each.parts and not each.calling and (self.isolation is None or each.reply_lost)
            if may_call and (first is None or each.resume_at < first.resume_at):
                first = each
        return first

    def source_of_probes(self) -> Delivery | None:
        return next(
            (each for each in self.deliveries if each.parts and not (each.calling or each.reply_lost)), None
        )

    def call_for(self, source: Delivery | Suspect) -> Call:
        if isinstance(source, Delivery):
            source.calling = True
            return Call(self, source.next_part(), source)
        assert self.isolation is not None
        self.isolation.begin_call(source)
        return Call(self, source.batch, source)

    def take_probe(self, delivery: Delivery) -> Suspect | None:
        """None if the next items must wait behind a suspect."""
        assert self.isolation is not None
        part = delivery.parts[0]
        count = part.partition_run() if self.isolation.suspects.blocks(part) else 1
        suspect = self.isolation.add(delivery.take_first(count), delivery)
        if not delivery.parts and not delivery.refused:
            self.deliveries.remove(delivery)
        return suspect

    def record(
        self, call: Call, answer: Answer, now: float, situation: Callable[[Lane], Situation]
    ) -> Outcome:
        outcome, source, batch = Outcome(), call.source, call.batch
        began = now if call.began_at is None else call.began_at
        if (failure := answer.failure) is not None and self._history.is_outdated(failure, call.number):
            failure = replace(failure, kind="unavailable")
        if isinstance(source, Suspect):
            assert self.isolation is not None
            self.isolation.called = None
            if (failure := failure or (answer.failures or {}).get(0)) is not None:
                self.isolation.failed(source, failure, began, now, situation(self), outcome)
            else:
                outcome.written.append((batch, answer.results))
                self.isolation.succeeded(source, now, outcome)
                for delivery in self.deliveries:
                    if not (delivery.calling or delivery.reply_lost):
                        delivery.note_success(outcome)
        else:
            source.calling = False
            if failure is not None:
                source.failed(batch, failure, now, outcome)
            elif answer.failures:
                source.answered(batch, answer.results or (), answer.failures, now, outcome)
            else:
                source.succeeded(batch, answer.results, outcome)
            if outcome.suspects:
                self._isolate(source, began, now, situation(self), outcome)
        if outcome.written:
            self._history.succeeded(len(batch), call.number)
        else:
            self._history.failed(call.number)
        self._tidy(outcome)
        return outcome

    def _isolate(
        self, source: Delivery, began: float, now: float, situation: Situation, outcome: Outcome
    ) -> None:
        if self.isolation is None:
            self.isolation = Isolation(self._options, self._history, self._backoff)
        for delivery in self.deliveries if self._history.refusing else ():
            outcome.suspects += delivery.refused
            delivery.refused.clear()
        self.isolation.add_failed(source, began, now, situation, outcome)

    def _tidy(self, outcome: Outcome) -> None:
        suspects = None if self.isolation is None else self.isolation.suspects
        if suspects is not None and suspects.released:
            batches = rejoin(suspects.released)
            if (delivery := self.source_of_probes()) is None:
                delivery = self.add(batches.pop())
            delivery.parts.extendleft(reversed(batches))
            delivery.resume_at = -math.inf
            suspects.released.clear()
        if not suspects:
            self.isolation = None
        for delivery in self.deliveries[:]:
            if not delivery.parts:
                delivery.reject_refused(outcome)
                self.deliveries.remove(delivery)
