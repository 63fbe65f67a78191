"""Queued items: how they are cut into lots, and which lot leaves next.

Decisions only. This module has no I/O, lock or clock, and knows nothing of capacity or of failure.
"""

from __future__ import annotations

import heapq
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable

from forebay.engine.lot import Lot
from forebay.model.batch import Trigger
from forebay.model.options import Options


class Queue:
    """Lots that wait for the sink, in one lane per key.

    `lots` is the truth. All the rest follows from it, and `rebuild` makes it again after an interrupt.
    """

    def __init__(self, options: Options, stream: str, stir: Callable[[], None]) -> None:
        """`stir` is called when a lot becomes ready or `next_due` moves closer."""
        self._batch_size = options.batch_size
        self._batch_bytes = options.batch_bytes or math.inf
        self._max_wait = options.max_wait
        self._keyed = options.key is not None
        self._stream = stream
        self._stir = stir
        self.serial = 0
        self.lots: OrderedDict[Lot, None] = OrderedDict()
        self.lanes: dict[Hashable, deque[Lot]] = {}
        self._unripe: OrderedDict[Lot, None] = OrderedDict()
        self._ready: OrderedDict[Hashable, None] = OrderedDict()
        self._busy: set[Hashable] = set()

    def new_lot(self, stream: str, key: Hashable, born: float, number: int) -> Lot:
        """An empty lot that is not queued."""
        self.serial += 1
        return Lot(self.serial, stream, key, born, number if stream == self._stream else 0)

    def open_lot(self, stream: str, key: Hashable, size: int, born: Callable[[], float], number: int) -> Lot:
        """The lot that the next item of `key` belongs in. Add to it, then call `grew`."""
        lane = self.lanes.get(key)
        if lane and not (last := lane[-1]).sealed:
            if last.stream == stream and last.bytes + size <= self._batch_bytes:
                return last
            self._seal(last, "bytes" if last.stream == stream else "time")
        lot = self.new_lot(stream, key, born(), number)
        self.lots[lot] = None
        self._enlist(lot)
        return lot

    def grew(self, lot: Lot) -> None:
        if len(lot.items) >= self._batch_size:
            self._seal(lot, "size")
        elif lot.bytes >= self._batch_bytes:
            self._seal(lot, "bytes")

    def ripen(self, lot: Lot, trigger: Trigger) -> None:
        """Let `lot` leave as soon as the sink is free."""
        if lot.trigger is None:
            lot.trigger = trigger
            self._unripe.pop(lot, None)
            self._review(lot.key)

    def ripen_all(self, trigger: Trigger) -> None:
        for lot in list(self._unripe):
            self.ripen(lot, trigger)

    def next_due(self) -> float:
        return next(iter(self._unripe)).born + self._max_wait if self._unripe else math.inf

    def next_ready(self, now: float) -> Lot | None:
        while self._unripe and self.next_due() <= now:
            self.ripen(next(iter(self._unripe)), "time")
        return self.lanes[next(iter(self._ready))][0] if self._ready else None

    def next_probe(self, own_keys: Collection[Hashable]) -> Lot | None:
        """A lot, ripe or not, whose first item can test the sink. Another key's overtakes nothing."""
        free = (key for key in self.lanes if key not in self._busy)
        for keys in (self._ready, free, own_keys):
            for key in keys:
                if key in self.lanes:
                    return self.lanes[key][0]
        return None

    def oldest(self) -> Lot | None:
        return next(iter(self.lots), None)

    def take(self, lot: Lot, limit: int) -> Lot:
        """Take up to `limit` items from the head of a lane. With `key`, the lane then waits for `release`."""
        if self._keyed:
            self._busy.add(lot.key)
        if len(lot) <= limit:
            self.remove(lot)
            return lot
        head = lot.part(slice(limit))
        lot.keep_last(len(lot) - limit)
        lot.sealed = True
        self._review(lot.key)
        return head

    def remove(self, lot: Lot) -> None:
        """Remove the lot at the head of a lane."""
        del self.lots[lot]
        self._unripe.pop(lot, None)
        lane = self.lanes[lot.key]
        lane.popleft()
        if not lane:
            del self.lanes[lot.key]
        self._review(lot.key)

    def release(self, key: Hashable) -> None:
        self._busy.discard(key)
        self._review(key)

    def rebuild(self, busy: Collection[Hashable]) -> None:
        """Make all else agree with `lots`. An item is in if it reached its lot's `items`."""
        for table in (self.lanes, self._unripe, self._ready):
            table.clear()
        self._busy = set(busy) if self._keyed else set()
        for lot in list(self.lots):
            lot.numbers = lot.numbers[: len(lot)]
            del lot.sizes[len(lot) :]
            lot.bytes = sum(lot.sizes)
            if lot.items:
                self._enlist(lot)
                self.grew(lot)
            else:
                del self.lots[lot]

    def _enlist(self, lot: Lot) -> None:
        lane = self.lanes.get(lot.key)
        if lane is None:
            lane = self.lanes[lot.key] = deque()
        lane.append(lot)
        if lot.trigger is None:
            self._unripe[lot] = None
            if len(self._unripe) == 1:
                self._stir()
        else:
            self._review(lot.key)

    def _seal(self, lot: Lot, trigger: Trigger) -> None:
        self.ripen(lot, trigger)
        lot.trigger, lot.sealed = trigger, True

    def _review(self, key: Hashable) -> None:
        """List the lane of `key` as ready, or unlist it."""
        lane = self.lanes.get(key)
        if not lane or lane[0].trigger is None or key in self._busy:
            self._ready.pop(key, None)
        elif key not in self._ready:
            self._ready[key] = None
            self._stir()


class Oldest:
    """Finds the lot that starts with the oldest queued item. With keys, that is not always the oldest lot."""

    def __init__(self, queue: Queue, stream: str) -> None:
        self._queue = queue
        self._stream = stream
        self._heap: list[tuple[int, int, Hashable]] = []
        self._horizon = -1
        """Every item up to this number was queued when the heap was made, so none can be missing from it."""

    def lot(self) -> Lot | None:
        first, lanes = self._queue.oldest(), self._queue.lanes
        if first is None or len(lanes) == 1 or first.stream != self._stream:
            return first
        while True:
            if not self._heap or self._heap[0][0] > self._horizon:
                heads = [lane[0] for lane in lanes.values()]
                self._heap = sorted((lot.numbers[0], lot.serial, lot.key) for lot in heads)
                self._horizon = max(lot.numbers[-1] for lot in heads)
            number, serial, key = self._heap[0]
            if key not in lanes:
                heapq.heappop(self._heap)
            elif (head := lanes[key][0]).numbers[0] != number:
                heapq.heapreplace(self._heap, (head.numbers[0], serial, key))
            else:
                return head
