"""Queued items: how they are grouped into batches, and which batch leaves next.

Each key has a lane, which is its batches in order. Only the last batch of a lane takes more items, and only
the first can leave. A batch is *ready* once it is full, has waited `max_wait` or is flushed. A ready batch
goes on growing until it is full (*sealed*) or a worker takes it. Batches that were adopted from an ended
process go ahead of this process's own.

This module knows nothing of capacity or of failure.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_right
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate
from typing import Any

from forebay.engine.core.pending_batch import PendingBatch
from forebay.model.batch import Trigger
from forebay.model.limits import Rate
from forebay.model.options import Options


class Accumulator:
    """Owns the queued batches. Every method needs the lock.

    All its other tables are derived from `batches`, and `rebuild` derives them again after an interrupt.
    """

    def __init__(self, options: Options, stream: str, on_ready: Callable[[], None]) -> None:
        """`on_ready` is called when a batch becomes ready or `next_due` moves closer."""
        rate = options.rate or Rate(calls=1)
        self.batch_size = min(options.batch_size, rate.items or options.batch_size)
        self._batch_bytes = min(options.batch_bytes or math.inf, rate.size or math.inf)
        self._max_wait = options.max_wait
        self._keyed = options.keyed
        self._stream = stream
        self._on_ready = on_ready
        self._own_must_wait = False
        self.serial = 0
        self.batches: OrderedDict[PendingBatch, None] = OrderedDict()
        self.lanes: dict[Hashable, deque[PendingBatch]] = {}
        self._waiting: OrderedDict[PendingBatch, None] = OrderedDict()
        self._ready: OrderedDict[Hashable, None] = OrderedDict()
        self._busy: set[Hashable] = set()
        self.isolated: set[Hashable] = set()
        """Keys that have suspects. Their items leave one by one, as the scheduler asks for them."""
        self.changed_keys: set[Hashable] = set()
        """Those among them that the scheduler should look at again."""

    def new_batch(self, stream: str, key: Hashable, opened_at: float, number: int) -> PendingBatch:
        """An empty batch that is not queued."""
        self.serial += 1
        return PendingBatch(self.serial, stream, key, opened_at, number if stream == self._stream else 0)

    def open_batch(self, stream: str, key: Hashable, size: int, now: float, number: int) -> PendingBatch:
        """The batch that the next item of `key` belongs in. Add to it, then call `grew`."""
        lane = self.lanes.get(key)
        end = self._place_for(stream, lane) if lane else 0
        if lane and end and not (last := lane[end - 1]).sealed:
            if last.stream == stream and last.bytes + size <= self._batch_bytes:
                return last
            self._seal(last, "bytes" if last.stream == stream else "time")
        batch = self.new_batch(stream, key, now, number)
        self.batches[batch] = None
        self._add_to_lane(batch)
        return batch

    def extend(
        self,
        key: Hashable,
        items: Sequence[Any],
        numbers: Sequence[int],
        sizes: Sequence[int],
        estimate: float,
        floor: int,
        now: float,
    ) -> None:
        """Queue many items of one key. After an interrupt and `rebuild`, it skips those that got in."""
        last = lane[-1] if (lane := self.lanes.get(key)) else None
        at = bisect_right(numbers, last.numbers[-1]) if last and last.stream == self._stream else 0
        while at < len(items):
            batch = self.open_batch(self._stream, key, sizes[at] if sizes else 0, now, floor)
            stop = min(len(items), at + self.batch_size - len(batch))
            if sizes and self._batch_bytes < math.inf:
                totals = list(accumulate(sizes[at:stop]))
                stop = at + max(bisect_right(totals, self._batch_bytes - batch.bytes), 1)
            if type(numbers) is range:
                batch.number_from(len(batch), numbers[at], stop - at)
            else:
                batch.numbers = [*batch.numbers, *numbers[at:stop]]
            batch.sizes += sizes[at:stop]
            batch.bytes += sum(sizes[at:stop])
            batch.estimate += estimate * (stop - at)
            batch.items += items[at:stop]
            self.grew(batch)
            at = stop

    def grew(self, batch: PendingBatch) -> None:
        if len(batch.items) >= self.batch_size:
            self._seal(batch, "size")
        elif batch.bytes >= self._batch_bytes:
            self._seal(batch, "bytes")

    def mark_ready(self, batch: PendingBatch, trigger: Trigger) -> None:
        """Let `batch` leave as soon as the sink is free."""
        if batch.trigger is None:
            batch.trigger = trigger
            self._waiting.pop(batch, None)
            self._update_ready(batch.key)

    def mark_all_ready(self, trigger: Trigger) -> None:
        for batch in list(self._waiting):
            self.mark_ready(batch, trigger)

    def next_due(self) -> float:
        return next(iter(self._waiting)).opened_at + self._max_wait if self._waiting else math.inf

    def next_ready(self, now: float) -> PendingBatch | None:
        while self._waiting and self.next_due() <= now:
            self.mark_ready(next(iter(self._waiting)), "time")
        return self.first_ready()

    def first_ready(self) -> PendingBatch | None:
        return self.lanes[next(iter(self._ready))][0] if self._ready else None

    def first_of(self, key: Hashable) -> PendingBatch | None:
        """The batch of `key` that leaves next, ready or not, unless it must wait for adopted batches."""
        lane = self.lanes.get(key)
        return None if not lane or (self._own_must_wait and lane[0].stream == self._stream) else lane[0]

    def oldest(self) -> PendingBatch | None:
        return next(iter(self.batches), None)

    def take(self, batch: PendingBatch, limit: int) -> PendingBatch:
        """Take up to `limit` items from the head of a lane."""
        if len(batch.items) <= limit:
            self.remove(batch)
            return batch
        head = batch.part(slice(limit))
        batch.keep_last(len(batch) - limit)
        batch.sealed = True
        self._update_ready(batch.key)
        return head

    def refill(self, batch: PendingBatch) -> None:
        """Fill a batch that has lost items, at the head of its lane, from the batches behind it."""
        lane = self.lanes[batch.key]
        while len(lane) > 1 and (count := self.batch_size - len(batch)):
            behind, was_sealed = lane[1], lane[1].sealed
            if behind.sizes:
                count = bisect_right(list(accumulate(behind.sizes[:count])), self._batch_bytes - batch.bytes)
            if not count:
                return
            moved = self.take(behind, count)
            behind.sealed = was_sealed
            batch.tags.update(
                (number, moved.tags[number]) for number in moved.numbers if number in moved.tags
            )
            batch.numbers = [*batch.numbers, *moved.numbers]
            batch.sizes += moved.sizes
            batch.bytes += sum(moved.sizes)
            batch.estimate += moved.estimate
            batch.items += moved.items

    def remove(self, batch: PendingBatch) -> None:
        """Remove a batch at or near the head of a lane."""
        del self.batches[batch]
        self._waiting.pop(batch, None)
        lane = self.lanes[batch.key]
        lane.remove(batch)
        if not lane:
            del self.lanes[batch.key]
        self._update_ready(batch.key)

    def set_in_flight(self, key: Hashable, in_flight: bool, *, isolated: bool) -> None:
        """With keys, no batch leaves while another of its key is in flight."""
        (self._busy.add if in_flight and self._keyed else self._busy.discard)(key)
        (self.isolated.add if isolated else self.isolated.discard)(key)
        self._update_ready(key)

    def make_own_wait(self, must_wait: bool) -> None:
        """While true, only adopted batches leave."""
        if must_wait != self._own_must_wait:
            self._own_must_wait = must_wait
            for key in self.lanes:
                self._update_ready(key)
            self.review_isolated(self.isolated)

    def review_isolated(self, keys: Iterable[Hashable]) -> None:
        self.changed_keys.update(keys)
        if self.changed_keys:
            self._on_ready()

    def rebuild(self) -> None:
        """Make all else agree with `batches`. An item is in if it reached its batch's `items`."""
        for table in (self.lanes, self._waiting, self._ready):
            table.clear()
        for batch in list(self.batches):
            batch.numbers = batch.numbers[: len(batch)]
            del batch.sizes[len(batch) :]
            batch.bytes = sum(batch.sizes)
            if batch.items:
                self._add_to_lane(batch)
                self.grew(batch)
            else:
                del self.batches[batch]

    def _add_to_lane(self, batch: PendingBatch) -> None:
        lane = self.lanes.get(batch.key)
        if lane is None:
            lane = self.lanes[batch.key] = deque()
        if batch.key in self.isolated and (not lane or batch.stream != self._stream):
            self.review_isolated([batch.key])
        lane.insert(self._place_for(batch.stream, lane) if lane else 0, batch)
        if batch.trigger is None:
            self._waiting[batch] = None
            if len(self._waiting) == 1:
                self._on_ready()
        else:
            self._update_ready(batch.key)

    def _place_for(self, stream: str, lane: deque[PendingBatch]) -> int:
        """Where in `lane` a new batch of `stream` goes."""
        if stream == self._stream:
            return len(lane)
        return bisect_right(lane, False, key=lambda batch: batch.stream == self._stream)

    def _seal(self, batch: PendingBatch, trigger: Trigger) -> None:
        self.mark_ready(batch, trigger)
        batch.trigger, batch.sealed = trigger, True

    def _update_ready(self, key: Hashable) -> None:
        """List the lane of `key` as ready, or unlist it."""
        first = None if key in self._busy or key in self.isolated else self.first_of(key)
        if first is None or first.trigger is None:
            self._ready.pop(key, None)
        elif key not in self._ready:
            self._ready[key] = None
            self._on_ready()


class OldestItemFinder:
    """Finds the batch that starts with the oldest queued item, for `drop_oldest`. It needs the lock.

    With keys, that is not always the oldest batch, so it owns a heap of each lane's first item.
    """

    def __init__(self, accumulator: Accumulator, stream: str) -> None:
        self._accumulator = accumulator
        self._stream = stream
        self._heap: list[tuple[int, int, Hashable]] = []
        self._horizon = -1
        """Every item up to this number was queued when the heap was made, so none can be missing from it."""

    def find(self) -> PendingBatch | None:
        first, lanes = self._accumulator.oldest(), self._accumulator.lanes
        if first is None or len(lanes) == 1 or first.stream != self._stream:
            return first
        while True:
            if not self._heap or self._heap[0][0] > self._horizon:
                heads = [lane[0] for lane in lanes.values()]
                self._heap = sorted((batch.numbers[0], batch.serial, batch.key) for batch in heads)
                self._horizon = max(batch.numbers[-1] for batch in heads)
            number, serial, key = self._heap[0]
            if key not in lanes:
                heapq.heappop(self._heap)
            elif (head := lanes[key][0]).numbers[0] != number:
                heapq.heapreplace(self._heap, (head.numbers[0], serial, key))
            else:
                return head
