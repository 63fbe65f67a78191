"""Where each item of one batcher is, the counters, and who is waiting.

A pending item is in exactly one of these places:

    window, nested   accepted without the lock. `gather` moves it to the accumulator
    accumulator      queued
    lanes            in flight: with the sink, waiting for a retry, or held as a suspect
    failed           in flight: waiting to be stored as a dead letter
    backlog          on disk alone

What must stay true: `accepted + recovered == written + dead + dropped + pending`.

Producers run on the main thread, where a KeyboardInterrupt can land between any two bytecodes. So each
change that they make has one step that decides it, such as the append to a batch's `items`, and `repair`
works out everything else again from that.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import InitVar, dataclass, field
from itertools import chain, repeat
from typing import Any

from forebay.engine.core.pending.accumulator import Accumulator
from forebay.engine.core.pending.backlog import Backlog
from forebay.engine.core.pending.failing_keys import FailingKeys
from forebay.engine.core.pending.fast_path import Window
from forebay.engine.core.pending.lifecycle import OPEN, STOPPED, TRANSITIONS, Event, Phase, SinkState
from forebay.engine.core.pending.watchers import Goal, Watchers
from forebay.engine.core.pending_batch import FailedItems, PendingBatch, Tag
from forebay.engine.core.sending.delivery import Call
from forebay.engine.core.sending.failure import Failure
from forebay.engine.core.sending.lane import Lane
from forebay.model.dead_letter import Cause
from forebay.model.options import Options
from forebay.model.stats import Health, Histograms
from forebay.waiting import Waiter, WaitQueue, wake_all
from forebay.waiting.receipt import resolve_all


@dataclass(slots=True)
class Counters:
    accepted: int = 0
    recovered: int = 0
    written: int = 0
    dead: int = 0
    dropped: int = 0
    rejected: int = 0
    timed_out: int = 0
    spilled: int = 0
    high_watermark: int = 0
    put_wait_max: float = 0
    triggers: Counter[str] = field(default_factory=Counter)
    histograms: Histograms = field(default_factory=Histograms)


@dataclass(slots=True)
class NestedPut:
    """An item put by a signal handler or destructor that interrupted the lock's holder."""

    item: Any
    key: Hashable
    size: int
    tag: Tag | None
    estimate: float
    time: float
    accepted_before: float = math.inf


@dataclass(eq=False, repr=False, slots=True)  # without slots, so many attributes would slow every put
class State:
    """Owns every pending item. Only `core/` changes it, and every method needs the lock."""

    options: Options
    stream: str
    sink_opens: InitVar[bool]
    counters: Counters = field(default_factory=Counters)
    phase: Phase = OPEN
    sink: SinkState = field(init=False)
    terminating: bool = False
    """True after SIGTERM. `put` then blocks for good, and saving items may not run past the deadline."""

    window: Window | None = None
    nested: deque[NestedPut] = field(default_factory=deque)
    accumulator: Accumulator = field(init=False)
    lanes: dict[Hashable, Lane] = field(default_factory=dict)
    failing_lanes: set[Lane] = field(default_factory=set)
    """Those whose items wait because of a failure."""
    failing_keys: FailingKeys = field(init=False)
    failed: list[FailedItems] = field(default_factory=list)
    backlog: Backlog = field(init=False)
    held: int = 0
    """Items in memory, not yet counting those in `window` and `nested`."""
    held_bytes: float = 0
    """Their `size` if `capacity_bytes` is given, and otherwise their estimated memory."""
    window_polled_until: float = -math.inf
    """Until then an idle worker will close a `MeasuredWindow` without being woken."""
    reserved: int = 0
    """Room that the lock's holder may be about to use, and that a nested put must leave alone."""
    next_number: int = 0

    producers: WaitQueue = field(default_factory=WaitQueue)
    producers_of_failing_keys: set[Waiter] = field(default_factory=set)
    """These wait apart from `producers`, or they would hold up the other keys' puts."""
    waiting_sources: set[Hashable] = field(default_factory=set)
    """Sources that can give no more items until some that are pending are settled."""
    idle_workers: dict[Waiter, None] = field(default_factory=dict)
    watchers: Watchers = field(default_factory=Watchers)
    producer_blocked: bool = False
    """A producer waits for room, so batches should not wait out `max_wait` while the sink is free."""
    out_of_room: bool = False
    """An item has found no room since room was last freed, whether or not its producer waits."""

    problems: dict[str, Health] = field(default_factory=dict)
    """Parts other than the sink's calls that are failing, each with the health that this means."""
    last_error: str | None = None
    error_summary: str | None = None
    error_class: str | None = None
    redo: Callable[[], None] | None = None
    """Finishes or undoes a change that `repair` cannot work out."""

    def __post_init__(self, sink_opens: bool) -> None:
        self.sink = SinkState.UNOPENED if sink_opens else SinkState.OPEN
        self.accumulator = Accumulator(self.options, self.stream, self.wake_worker)
        self.failing_keys = FailingKeys(self.options.capacity, self.options.most_bytes)
        self.backlog = Backlog(self.stream)

    def advance(self, event: Event) -> bool:
        """Apply an event of the life cycle. False if it changes nothing in this phase."""
        before = self.phase
        self.phase = TRANSITIONS[before].get(event, before)
        return self.phase is not before

    def gather(self) -> None:
        """Bring in what was accepted without the lock."""
        self.close_window()
        while self.nested:
            put = self.nested[0]
            if self.counters.accepted <= put.accepted_before:  # or else the item got in before an interrupt
                put.accepted_before = self.counters.accepted
                number = self.next_number
                self.next_number = number + 1
                batch = self.accumulator.open_batch(self.stream, put.key, put.size, put.time, number)
                self.hold(batch, put.item, number, put.size, put.tag, put.estimate)
                self.counters.accepted += 1
            self.nested.popleft()

    def close_window(self) -> None:
        if (window := self.window) is not None:
            opening, stored = window.opening, window.close()
            items = stored.items
            self.next_number = opening.first + stored.numbers_used
            self.counters.accepted = opening.accepted_before + len(items)
            self.grow(len(items), stored.bytes)
            self.accumulator.grew(window.batch)
            self.window = None

    def forget_window(self) -> None:
        """In a forked child, keep items out of the parent's window. This alone needs no lock."""
        self.window = None

    def hold(
        self, batch: PendingBatch, item: Any, number: int, size: int, tag: Tag | None, estimate: float
    ) -> None:
        """Add an item to the batch that the accumulator has opened for it."""
        if type(batch.numbers) is list:
            batch.numbers.append(number)
        else:
            batch.number_from(len(batch.items), number, 1)
        if tag is not None:
            batch.tags[number] = tag
        if self.options.size is not None:
            batch.sizes.append(size)
            batch.bytes += size
        batch.estimate += estimate
        batch.items.append(item)
        counted = size if self.options.capacity_bytes else estimate
        self.grow(1, counted)
        self.accumulator.grew(batch)
        if self.failing_keys.held:
            self.failing_keys.change(batch.key, 1, counted)

    def mark_dead(
        self, item: Any, stream: str, number: int, tag: Tag | None, cause: Cause, text: str, now: float
    ) -> None:
        """Hold an item that goes straight to the dead letters."""
        batch = self.accumulator.new_batch(stream, None, now, number)
        batch.items, batch.numbers, batch.tags = [item], [number], {} if tag is None else {number: tag}
        self.failed.append(FailedItems(batch, cause, text))
        self.grow(1, 0)
        self.wake_worker()

    def split_failed(self, count: int) -> None:
        """Leave at most `count` items in the first entry of `failed`."""
        first = self.failed[0]
        if len(first.batch) > count:
            parts = slice(count), slice(count, None)
            self.failed[:1] = [first._replace(batch=first.batch.part(each)) for each in parts]

    def lane_of(self, call: Call) -> Lane:
        return self.lanes[call.batch.key]

    def bytes_of(self, batch: PendingBatch) -> float:
        return sum(batch.sizes) if self.options.capacity_bytes else batch.estimate

    def grow(self, count: int, size: float) -> None:
        self.held += count
        self.held_bytes += size
        if self.held > self.counters.high_watermark:
            self.counters.high_watermark = self.held

    def correct_estimate(self, batch: PendingBatch, estimate: float) -> None:
        change, batch.estimate = estimate - batch.estimate, estimate
        self.grow(0, change)
        self.failing_keys.change(batch.key, 0, change)

    def settle_written(self, batch: PendingBatch, results: Sequence[Any] | None) -> None:
        self.counters.written += len(batch.items)
        self.release(batch, "written", results)

    def settle_dead(self, most: int) -> PendingBatch:
        """Settle up to `most` items of the first entry of `failed`, whose dead letters are stored."""
        self.split_failed(most)
        batch, cause, _, error = self.failed.pop(0)
        self.counters.dead += len(batch)
        self.release(batch, f"became a dead letter ({cause})", [error] * len(batch))
        return batch

    def note_opened(self, *, worked: bool) -> None:
        self.sink = SinkState.OPEN if worked else SinkState.OPEN_FAILED

    def release(self, batch: PendingBatch, outcome: str, details: Sequence[Any] | None = None) -> None:
        """Free the room of a settled or dropped batch, and wake whoever waits. The caller counts it."""
        self.held -= len(batch.items)
        self.held_bytes = self.held_bytes - self.bytes_of(batch) if self.held else 0
        self.producer_blocked = self.out_of_room = False
        if self.failing_keys.held:
            self.failing_keys.change(batch.key, -len(batch), -self.bytes_of(batch))
        resolve_receipts(batch, outcome, details)
        self.producers.wake_first()
        self.wake_watchers()

    def note_error(self, failure: Failure, part: str | None = None, health: Health = "broken") -> None:
        """Record a failure. If it names a `part`, that affects health until `note_working`."""
        self.last_error, self.error_summary = failure.text, failure.summary
        self.error_class = type(failure.error).__name__
        if part is not None:
            self.problems[part] = health

    def note_working(self, part: str) -> bool:
        """True if `part` had been failing."""
        return self.problems.pop(part, None) is not None

    def set_failing(self, lane: Lane, is_failing: bool) -> None:
        if is_failing == (lane in self.failing_lanes):
            return
        if not is_failing:
            self.failing_keys.discard(lane.key)
            self.failing_lanes.discard(lane)
        else:
            self.failing_lanes.add(lane)
            if self.options.key is not None and self.options.overflow != "spill":
                dead = (each.batch for each in self.failed if each.batch.key == lane.key)
                batches = [*lane.batches(), *self.accumulator.lanes.get(lane.key, ()), *dead]
                self.failing_keys.add(lane.key, sum(map(len, batches)), sum(map(self.bytes_of, batches)))

    def set_source_waits(self, source: Hashable, waits: bool) -> None:
        (self.waiting_sources.add if waits else self.waiting_sources.discard)(source)
        self.accumulator.review_isolated(self.accumulator.isolated)

    def wake_worker(self) -> None:
        """Wake one idle worker. If there is work for more, it wakes the next."""
        for waiter in self.idle_workers:
            if waiter.wake():
                break

    def add_watcher(self, waiter: Waiter, goal: Goal | None = None) -> None:
        if waiter not in self.watchers:  # suspects are treated differently while someone waits
            self.accumulator.review_isolated(self.accumulator.isolated)
        self.watchers.add(waiter, goal)

    def remove_watcher(self, waiter: Waiter) -> None:
        self.watchers.remove(waiter)

    def wake_watchers(self) -> None:
        if self.watchers:
            self.watchers.wake(self.has_reached)

    def has_reached(self, goal: Goal) -> bool:
        """Also true once nothing more will be written."""
        kind, mark = goal
        if self.phase in STOPPED:
            return True
        if kind == "loaded":
            return self.backlog.loaded >= mark
        return all(batch.serial > mark or not batch.items for batch in self.oldest_batches())

    @property
    def pending(self) -> int:
        return self.held + self.backlog.count

    def in_flight(self) -> Iterator[PendingBatch]:
        for lane in self.lanes.values():
            yield from lane.batches()
        for each in self.failed:
            yield each.batch

    def oldest_batches(self) -> Iterator[PendingBatch]:
        """Some pending batches, among which is the oldest."""
        first = self.accumulator.oldest()
        return chain(() if first is None else [first], self.in_flight())

    def implied_accepted(self) -> int:
        counters = self.counters
        return counters.written + counters.dead + counters.dropped + self.pending - counters.recovered

    def repair(self) -> None:
        """Make everything consistent after a change was interrupted."""
        self.reserved = 0
        if self.window is not None:
            self.accumulator.rebuild()
        self.close_window()
        if self.redo is not None:
            self.redo()
            self.redo = None
        if self.phase not in STOPPED:
            for batch in self.in_flight():
                self.accumulator.batches.pop(batch, None)
            self.accumulator.rebuild()
            batches = [*self.accumulator.batches, *self.in_flight()]
            self.held = self.held_bytes = 0
            self.grow(sum(map(len, batches)), sum(map(self.bytes_of, batches)))
            self.backlog.recount()
            self.counters.accepted = self.implied_accepted()
            self.gather()
        wake_all([*self.producers.waiters, *self.idle_workers, *self.watchers])


def resolve_receipts(batch: PendingBatch, outcome: str, details: Sequence[Any] | None = None) -> None:
    if batch.may_have_receipts():
        resolve_all(batch.each_tag(), outcome, details or repeat(None))
