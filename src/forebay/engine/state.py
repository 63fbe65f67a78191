"""Everything that one batcher holds in one process, the lock that guards it, and the books.

Producers run on the main thread, where a KeyboardInterrupt can land between any two bytecodes. So each
change that they make has one step that decides it, such as the append to a lot's `items`, and `_repair`
works out everything else again from that.
"""

from __future__ import annotations

import math
import os
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from random import Random
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from forebay.engine.backlog import Backlog
from forebay.engine.cutting import Queue
from forebay.engine.flight import Experience, Flight
from forebay.engine.lot import Doom, Lot, Tag
from forebay.engine.window import Window
from forebay.model.options import Options
from forebay.model.stats import Health, Histograms, Stats
from forebay.waiting import InterruptSafeLock, Waiter, WaitQueue, wake_all
from forebay.waiting.receipt import Receipt

if TYPE_CHECKING:
    from forebay.storage.spool import Spool

R = TypeVar("R")


@dataclass(slots=True)
class Books:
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
    accepted_before: float = math.inf


class State:
    """Methods need the lock, which `run` takes."""

    def __init__(self, options: Options, clock: Callable[[], float], random: Random) -> None:
        self.options = options
        self.clock = clock
        self.pid = os.getpid()
        self.stream = os.urandom(16).hex()
        self.guard = InterruptSafeLock(self._repair)
        self.books = Books()
        self.experience = Experience(options, random)

        # Where pending items are. `held` counts those in memory, but not yet those in `window` or `nested`.
        self.window: Window | None = None
        self.nested: deque[NestedPut] = deque()
        self.queue = Queue(options, self.stream, self.nudge)
        self.flights: list[Flight] = []
        self.doomed: list[Doom] = []
        self.backlog = Backlog(self.stream)
        self.held = 0
        self.held_bytes = 0
        self.claimed = 0
        """Room that the lock's holder may be about to use, and a nested put must leave alone."""
        self.next_number = 0
        self.spool: Spool | None = None

        # Who waits.
        self.line = WaitQueue()
        self.idle: dict[Waiter, None] = {}
        self.watchers: dict[Waiter, None] = {}

        self.phase: Literal["open", "draining", "ended"] = "open"
        self.accepting = True
        self.dying = False
        """SIGTERM has come. The program is held at its next put, and saving gets no overtime."""
        self.pressed = False
        """A producer waits for room, so lots should not sit out `max_wait` while the sink is free."""
        self.workers = 0
        self.troubles: dict[str, Health] = {}
        self.last_error: str | None = None
        self.deferred: deque[Callable[[], None]] = deque()
        """Steps asked for by a signal handler or destructor."""
        self.redo: Callable[[], None] | None = None
        """Finishes or undoes a change that `_repair` cannot work out."""

    def is_here(self) -> bool:
        """False in a forked child, where all this is the parent's and the lock may be held for ever."""
        return self.pid == os.getpid()

    def run(self, step: Callable[..., R], *args: Any) -> R:
        """Call `step` under the lock."""
        result = self.guard.run(step, *args)
        while self.nested or self.deferred:
            self.guard.run(self.gather)
        return result

    def run_soon(self, step: Callable[[], None]) -> None:
        """As `run`, from code that may have interrupted the lock's holder."""
        if self.guard.held_here():
            self.deferred.append(step)
        else:
            self.run(step)

    def gather(self) -> None:
        """Bring in what was accepted without the lock."""
        self.close_window()
        while self.nested:
            put = self.nested[0]
            if self.books.accepted <= put.accepted_before:  # or else it got in before an interrupt
                put.accepted_before = self.books.accepted
                number = self.next_number
                self.next_number = number + 1
                lot = self.queue.open_lot(self.stream, put.key, put.size, self.clock, number)
                self.hold(lot, put.item, number, put.size, put.tag)
                self.books.accepted += 1
            self.nested.popleft()
        while self.deferred:
            self.deferred.popleft()()

    def close_window(self) -> None:
        if (window := self.window) is not None:
            self.next_number = window.first + window.close()
            count = len(window.lot.items) - window.start
            self.books.accepted = window.accepted_before + count
            self.grow(count, 0)
            self.window = None

    def hold(self, lot: Lot, item: Any, number: int, size: int, tag: Tag | None) -> None:
        """Add an item to the lot that the queue has opened for it."""
        if type(lot.numbers) is list:
            lot.numbers.append(number)
        else:
            lot.number_from(len(lot.items), number, 1)
        if tag is not None:
            lot.tags[number] = tag
        if self.options.size is not None:
            lot.sizes.append(size)
            lot.bytes += size
        lot.items.append(item)
        self.grow(1, size)
        self.queue.grew(lot)

    def condemn(self, item: Any, stream: str, number: int, tag: Tag | None, text: str) -> None:
        """Hold an item that goes straight to the dead letters."""
        lot = self.queue.new_lot(stream, None, self.clock(), number)
        lot.items, lot.numbers, lot.tags = [item], [number], {} if tag is None else {number: tag}
        self.doomed.append(Doom(lot, "bad_item", text))
        self.grow(1, 0)
        self.nudge()

    def split_doom(self, count: int) -> None:
        """Leave at most `count` items in the first doomed lot."""
        doom = self.doomed[0]
        if len(doom.lot) > count:
            self.doomed[:1] = [
                doom._replace(lot=doom.lot.part(each)) for each in (slice(count), slice(count, None))
            ]

    def grow(self, count: int, size: int) -> None:
        self.held += count
        self.held_bytes += size
        if self.held > self.books.high_watermark:
            self.books.high_watermark = self.held

    def release(self, lot: Lot, fate: str, details: Sequence[Any] | None = None) -> None:
        """Free the room of a lot that has met its `fate`, and tell whoever waits. The caller counts it."""
        self.held -= len(lot)
        self.held_bytes -= sum(lot.sizes)
        self.pressed = False
        if self.spool is not None:
            self.spool.settle(lot.stream, lot.numbers)
        self.resolve(lot, fate, details)
        self.line.wake_first()
        self.tell_watchers()

    def resolve(self, lot: Lot, fate: str, details: Sequence[Any] | None = None) -> None:
        if lot.tags:
            waiters: list[Waiter] = []
            for tag, detail in zip(lot.each_tag(), details or repeat(None), strict=False):
                if type(tag) is Receipt:
                    waiters += tag._resolve(fate, detail)
            wake_all(waiters)

    def nudge(self) -> None:
        """Wake one idle worker. If there is work for more, it wakes the next."""
        for waiter in self.idle:
            if waiter.wake():
                break

    def tell_watchers(self) -> None:
        if self.watchers:
            wake_all(self.watchers)

    def lots_out(self) -> Iterator[Lot]:
        """The lots in flight. One that waits to be stored as dead letters still is."""
        for flight in self.flights:
            yield from flight.lots
        for doom in self.doomed:
            yield doom.lot

    def oldest_lots(self) -> list[Lot]:
        """Pending lots, among which is the oldest."""
        first = self.queue.oldest()
        return [*self.lots_out()] if first is None else [first, *self.lots_out()]

    def health(self) -> Health:
        if self.phase == "ended":
            return "closed"
        troubles = {*self.troubles.values(), *(flight.trouble for flight in self.flights)}
        return "broken" if "broken" in troubles else "retrying" if "retrying" in troubles else "ok"

    def stats(self) -> Stats:
        self.gather()
        return self.snapshot(self.books.accepted)

    def snapshot(self, accepted: int) -> Stats:
        books, now = self.books, self.clock()
        in_flight = sum(map(len, self.lots_out()))
        births = [lot.born for lot in self.oldest_lots()] + [each.born() for each in self.backlog.shelves()]
        return Stats(
            accepted=accepted,
            recovered=books.recovered,
            written=books.written,
            dead=books.dead,
            dropped=books.dropped,
            rejected=books.rejected,
            timed_out=books.timed_out,
            spilled=books.spilled,
            retries=self.experience.retries,
            splits=self.experience.splits,
            batches=books.triggers.total(),
            pending=self.held + self.backlog.count,
            queued=self.held - in_flight,
            in_flight=in_flight,
            on_disk=self.backlog.count,
            disk_bytes=0 if self.spool is None else self.spool.size,
            blocked_producers=len(self.line),
            high_watermark=books.high_watermark,
            oldest_age=now - min(births, default=now),
            put_wait_max=books.put_wait_max,
            triggers=dict(books.triggers),
            worker_alive=self.workers > 0,
            last_error=self.last_error,
            health=self.health(),
        )

    def implied_accepted(self) -> int:
        books = self.books
        return books.written + books.dead + books.dropped + self.held + self.backlog.count - books.recovered

    def _repair(self) -> None:
        self.claimed = 0
        self.close_window()
        if self.redo is not None:
            self.redo()
            self.redo = None
        if self.phase != "ended":
            for lot in self.lots_out():
                self.queue.lots.pop(lot, None)
            self.queue.rebuild(busy={key for flight in self.flights for key in flight.keys})
            lots = [*self.queue.lots, *self.lots_out()]
            self.held = self.held_bytes = 0
            self.grow(sum(map(len, lots)), sum(sum(lot.sizes) for lot in lots))
            self.backlog.recount()
            self.books.accepted = self.implied_accepted()
            self.gather()
        wake_all([*self.line.waiters, *self.idle, *self.watchers])
