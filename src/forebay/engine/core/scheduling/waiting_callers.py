"""For `batched`: drops the inputs whose callers would not get a result, and hands errors to their callers.

An input is *live* until its caller is cancelled or its deadline passes. It is *late* if its deadline would
pass before a usual call ends. Under overload the oldest inputs are always about to expire, so to send late
ones would spend every call on callers who then leave.

How long a call takes is known only from calls. So with no call running, the newest live input is sent even if
it is late, and the estimate begins again from that call. Calls that began before the first success are left
out of the estimate, since they often load a model or connect.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter

from forebay.engine.core.pending.state import State
from forebay.engine.core.pending_batch import FailedItems, PendingBatch
from forebay.engine.core.sending.delivery import Delivery
from forebay.engine.core.sending.lane import Lane

CALLS_REMEMBERED = 16
QUANTILE = 0.9
SIMILAR_SIZE = 0.75
MARGIN, TIME_TO_WAKE = 1.05, 0.002
"""A result must also reach its caller, so the estimate is raised by this factor and by these seconds."""

_deadline_of = attrgetter("_deadline")


class WaitingCallers:
    """Owns the durations of recent calls. Every item has a receipt with a deadline. It needs the lock."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._recent: deque[tuple[float, int]] = deque(maxlen=CALLS_REMEMBERED)
        """The seconds and the number of inputs of each call that succeeded."""

    def call_succeeded(self, seconds: float, inputs: int) -> None:
        self._recent.append((seconds, inputs))

    def usual_call(self, inputs: int) -> float:
        """Seconds within which most calls have ended. Much smaller batches are left out, as being quicker."""
        if not self._recent:
            return 0
        least = SIMILAR_SIZE * min(inputs, max(size for _, size in self._recent))
        times = sorted(seconds for seconds, size in self._recent if size >= least)
        return times[int(QUANTILE * (len(times) - 1))] * MARGIN + TIME_TO_WAKE

    def usual_wait_when_full(self) -> float:
        """Seconds from when an input takes the last free place until its result."""
        options = self._state.options
        rounds = options.capacity / (options.batch_size * options.concurrency) + 1
        return rounds * self.usual_call(options.batch_size)

    def next_batch(self, now: float, *, is_idle: bool) -> PendingBatch | None:
        """The next ready batch, with its late inputs replaced by those behind them."""
        accumulator = self._state.accumulator
        while (batch := accumulator.first_ready()) is not None:
            accumulator.refill(batch)
            if not self._drop(batch, self._late(batch, now, is_idle)):
                return batch
            if not batch.items:
                accumulator.remove(batch)
        return None

    def trim_next_part(self, lane: Lane, delivery: Delivery, now: float, *, is_idle: bool) -> bool:
        """Drop the late inputs of a part that has waited in a lane. False if none is left to send."""
        part = delivery.parts[0]
        self._drop(part, self._late(part, now, is_idle), delivery)
        if not part.items:
            lane.forget_empty_parts(delivery)
        return bool(part.items)

    def drop_abandoned(self, now: float) -> list[Lane]:
        """Drop the inputs that are not live, so that a drain can end. Gives the lanes to reschedule."""
        state = self._state
        for batch in list(state.accumulator.batches):
            if self._drop(batch, _due_by(batch, now)) and not batch.items:
                state.accumulator.remove(batch)
        for lane in state.lanes.values():
            for delivery in [each for each in lane.deliveries if not each.calling]:
                for part in delivery.parts:
                    self._drop(part, _due_by(part, now), delivery)
                lane.forget_empty_parts(delivery)
        return list(state.lanes.values())

    def raise_to_callers(self, failed: Iterable[FailedItems]) -> None:
        """Each raise lengthens an error's traceback, so callers who share an error get the original too."""
        for batch, _, _, error in failed:
            assert error is not None
            self._state.counters.dead += len(batch)
            self._state.release(batch, "raised", [(error, error.__traceback__)] * len(batch))

    def _late(self, batch: PendingBatch, now: float, is_idle: bool) -> list[int]:
        # A quick test for the common case. `tags` may also hold inputs that have left, which is harmless.
        longest = max(self._recent, default=(0, 0))[0] * MARGIN + TIME_TO_WAKE
        if min(map(_deadline_of, batch.tags.values())) > now + longest:
            return []
        late = _due_by(batch, now + self.usual_call(len(batch)))
        if is_idle and len(late) == len(batch):
            live = set(late).difference(_due_by(batch, now))
            if live and not self._has_live_input_after(batch.numbers[max(live)], now):
                late.remove(max(live))
                self._recent.clear()
        return late

    def _has_live_input_after(self, number: int, now: float) -> bool:
        state = self._state
        return bool(state.producers.waiters) or any(
            later > number and _deadline_of(tag) > now
            for batch in chain(reversed(state.accumulator.batches), state.in_flight())
            for later, tag in zip(batch.numbers, batch.each_tag(), strict=True)
        )

    def _drop(self, batch: PendingBatch, indexes: list[int], delivery: Delivery | None = None) -> bool:
        """The callers are told of the outage that their `delivery` was waiting out, if there was one."""
        if indexes:
            outage = delivery.failure.error if delivery is not None and delivery.failure else None
            self._state.counters.dropped += len(indexes)
            self._state.release(batch.remove(indexes), "late", [outage] * len(indexes))
        return bool(indexes)


def _due_by(batch: PendingBatch, moment: float) -> list[int]:
    """The indexes of the inputs whose deadlines are no later than `moment`."""
    return [index for index, tag in enumerate(batch.each_tag()) if _deadline_of(tag) <= moment]
