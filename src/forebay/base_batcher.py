"""What `Batcher` and `AsyncBatcher` have in common: all but the way they wait."""

from __future__ import annotations

import asyncio
import time
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Iterable
from contextlib import suppress
from random import Random
from typing import Any, Generic, TypeVar, Unpack

from forebay.engine.callers import current_job
from forebay.engine.core.intake.admission import NO_ROOM, Entry
from forebay.engine.engine import Engine
from forebay.engine.runs import Run, runs_of
from forebay.errors import Closed, Full
from forebay.model.batch import Batch, Sink
from forebay.model.callables import check_callables
from forebay.model.options import OptionArguments, Options, resolve
from forebay.model.parcel import Parcel
from forebay.model.per_process import PerProcess
from forebay.model.stats import Histograms, Stats
from forebay.model.traits import SinkTraits
from forebay.process.host import ProcessHost
from forebay.waiting import Waiter, run_blocking, seconds_allowed
from forebay.waiting.receipt import Receipt

T = TypeVar("T")


class _PutTimeoutOption:
    def __repr__(self) -> str:
        return "put_timeout"


DEFAULT: Any = _PutTimeoutOption()
_MOST_REMEMBERED = 1000

all_batchers: weakref.WeakSet[BaseBatcher[Any]] = weakref.WeakSet()
on_creation: list[Callable[[BaseBatcher[Any]], None]] = []
"""Both are for `forebay.testing`, which gives batchers another engine for the length of a test."""


def _abandon(reference: weakref.ref[Engine]) -> None:
    if (engine := reference()) is not None:
        engine.abandon()


def _copy_and_check(
    snapshot: Callable[[Any], Any] | None, partition_by: Callable[[Any], Hashable] | None
) -> Callable[[Any], Any] | None:
    """A worker may call `partition_by` only much later. What it raises should come out of `put`."""
    if partition_by is None:
        return snapshot

    def copy_and_check(item: Any) -> Any:
        copy = item if snapshot is None else snapshot(item)
        hash(partition_by(copy))
        return copy

    return copy_and_check


def note_accepted(error: Exception, count: int) -> None:
    with suppress(AttributeError):
        error.accepted = count  # type: ignore[attr-defined]


class BaseBatcher(Generic[T]):
    """Owns one engine for each process that uses it. It takes no lock.

    Attributes:
        name: Its name in logs, metrics and paths.
        options: Its options, with every default filled in.
        sink: What it writes to.
    """

    name: str
    options: Options
    sink: Sink[T]
    _engine: Engine

    def __init__(self, sink: Sink[T], **options: Unpack[OptionArguments]) -> None:
        self._traits = SinkTraits.of(sink)
        self.options = resolve(self._traits, options)
        check_callables(sink, self.options)
        self.name = self.options.name
        self.sink = sink
        self._snapshot = _copy_and_check(self.options.snapshot, options.get("partition_by"))
        self._taken_from: OrderedDict[str, int] = OrderedDict()
        """For another batcher's batches that `put_many` took only in part, how many items it took."""
        self._listeners: list[Callable[[], object]] = []
        self._engine = self._new_engine()
        self._swap_engine(self._engine)
        self._engines = PerProcess[Engine]()
        self._engines.get(lambda: self._engine)
        all_batchers.add(self)
        for hook in on_creation:
            hook(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def stats(self) -> Stats:
        """Counts of where this process's items are. It returns at once, from any thread."""
        return self._engine_for_pid().stats()

    def histograms(self) -> Histograms:
        """Batch sizes, write times and waits for room in this process."""
        return self._engine_for_pid().histograms()

    def stored_dead_letters(self) -> int:
        """How many dead letters its store holds, from every run and process. It may read the disk."""
        return self._engine_for_pid().stored_dead_letters()

    def stop_accepting(self) -> None:
        """Make later and blocked puts raise `Closed`. What was accepted is still written."""
        self._engine_for_pid().stop_accepting()

    def add_listener(self, listener: Callable[[], object]) -> None:
        """Have `listener` called when the batcher starts in a process, and again when it has closed there."""
        self._listeners.append(listener)

    def is_calling(self) -> bool:
        """Whether the code that asks is running inside this batcher's sink or one of its callbacks."""
        return current_job.owner() is self._engine.core

    def _make_engine(self, parent: Engine | None) -> Engine:
        return Engine(
            self._traits, self.options, ProcessHost(), time.monotonic, Random(), self._listeners, parent
        )

    def _new_engine(self, parent: Engine | None = None) -> Engine:
        engine = self._make_engine(parent)
        # Weakly, or a sink that refers back to its batcher would keep both for ever.
        weakref.finalize(self, _abandon, weakref.ref(engine)).atexit = False
        return engine

    def _swap_engine(self, engine: Engine) -> Engine:
        before, self._state, self._engine = self._engine, engine.core.state, engine
        return before

    def _engine_for_pid(self) -> Engine:
        """This process's engine. A forked child makes its own on first use."""
        engine = self._engine
        if engine.is_here():
            return engine
        fresh = self._new_engine(parent=engine)
        engine.after_fork()
        self._swap_engine(engine := self._engines.get(lambda: fresh))
        return engine

    def _started_engine(self) -> Engine:
        engine = self._engine
        if engine.pool.needs_workers or not engine.is_here():
            engine = self._engine_for_pid()
            engine.start()
        return engine

    def _started_if_used(self) -> Engine:
        """As `_started_engine`, but it starts nothing that would have nothing to write."""
        engine = self._engine_for_pid()
        return self._started_engine() if engine.started or self.options.dir is not None else engine

    def _seconds(self, timeout: float | None) -> float:
        return seconds_allowed(self.options.put_timeout if timeout is DEFAULT else timeout)

    def _copy(self, item: T) -> Any:
        return item if self._snapshot is None else self._snapshot(item)

    def _receipt(self, engine: Engine, copy: Any) -> Receipt[T]:
        return Receipt(copy, engine.core.clock, engine.new_waiter)

    async def _put(self, engine: Engine, item: T, entry: Entry, waiter: Waiter, seconds: float) -> None:
        if not (self.options.fsync and engine.producer.try_put(entry, then_sync=False)):
            await engine.producer.put(item, entry, waiter, seconds)
        await engine.producer.sync(waiter, seconds)

    def _put_nowait(self, item: T) -> None:
        copy = self._copy(item)
        if self._try_fast_put(copy):
            return
        engine = self._started_engine()
        producer = engine.producer
        entry = producer.prepare(copy)
        if not producer.try_put(entry):
            run_blocking(producer.put(item, entry, None, 0))
            run_blocking(producer.sync(None if asyncio._get_running_loop() else engine.new_waiter(), 0))

    def _try_fast_put(self, item: T) -> bool:
        """Store `item` in the open window, if it has a slot. The hottest paths spell this out."""
        if (window := self._state.window) is not None:
            try:
                window.slots[window.tickets.pop()] = item
            except IndexError:
                return False
        return window is not None

    def _try_submit(self, engine: Engine, receipt: Receipt[T], urgent: bool) -> Entry | None:
        """Accept an item with its receipt if that takes no waiting. Otherwise give its entry, to be put."""
        window, copy = engine.core.state.window, receipt.item
        # Only admission can make a batch leave early.
        if window is not None and (window.batch.trigger or not urgent) and window.store_with(copy, receipt):
            return None
        entry = engine.producer.prepare(copy, receipt)
        return None if engine.producer.try_put(entry, urgent, then_sync=not urgent) else entry

    def _set_source_waits(self, source: object, waits: bool) -> None:
        """Say whether `source` can give no more items until some that are pending are settled."""
        core = self._engine_for_pid().core
        core.run(core.state.set_source_waits, source, waits)

    async def _write(self, engine: Engine, item: T, copy: Any, waiter: Waiter, timeout: float | None) -> Any:
        producer, seconds = engine.producer, seconds_allowed(timeout)
        deadline = engine.core.clock() + seconds
        if producer.cannot_wait():
            producer.refuse(
                item, NO_ROOM, "write cannot wait inside the batcher's own sink or calls; use put"
            )
        receipt = self._receipt(engine, copy)
        receipt._awaited = True
        if entry := self._try_submit(engine, receipt, urgent=True):
            await producer.put(item, entry, waiter, seconds, urgent=True)
        result = await receipt._wait(waiter, deadline)
        producer.flush_after_put()
        return result

    async def _put_parcel(
        self, engine: Engine, parcel: Parcel[T], waiter: Waiter, timeout: float | None
    ) -> None:
        seconds, before = self._seconds(timeout), parcel.accepted
        try:
            await engine.producer.put_parcel(parcel, waiter, seconds)
        except (Full, Closed):
            if parcel.accepted > before and not parcel.kept:
                await engine.producer.sync(waiter, seconds)
            raise
        if not parcel.kept:
            await engine.producer.sync(waiter, seconds)

    async def _put_many(
        self,
        items: Iterable[T],
        waiter: Waiter,
        timeout: float | None,
        between: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Put each item, calling `between` before each that takes the lock, and sync once at the end."""
        seconds, snapshot = self._seconds(timeout), self._snapshot
        # Another batcher sends a batch again whole, if this raises or is cancelled part of the way in.
        batch_id = items.id if isinstance(items, Batch) else None
        run = Run(items, None, 0 if batch_id is None else self._taken_from.pop(batch_id, 0), [])
        try:
            try:
                for run in runs_of(run, snapshot):  # noqa: B020 - its count is read below
                    if run.copies is None:
                        for item in run.items:
                            copy = item if snapshot is None else snapshot(item)
                            if (window := self._state.window) is not None:
                                try:
                                    window.slots[window.tickets.pop()] = copy
                                except IndexError:
                                    window = None
                            if window is None:
                                await self._put_with_lock(item, copy, waiter, seconds, between)
                            run.counted += 1
                        continue
                    while len(run.stored) < len(run.copies):
                        if (window := self._state.window) is not None:
                            window.store_many(run.copies, run.stored)
                        if (place := len(run.stored)) < len(run.copies):
                            await self._put_with_lock(
                                run.items[place], run.copies[place], waiter, seconds, between
                            )
                            run.stored.append(None)
            except Exception as error:
                note_accepted(error, run.accepted)
                if run.accepted:
                    await self._engine.producer.sync(waiter, seconds)
                raise
            if run.accepted:
                await self._engine.producer.sync(waiter, seconds)
        except BaseException:
            if run.accepted and batch_id is not None:
                self._remember_taken(batch_id, run.accepted)
            raise

    async def _put_with_lock(
        self, item: T, copy: Any, waiter: Waiter, seconds: float, before: Callable[[], Awaitable[None]] | None
    ) -> None:
        if before is not None:
            await before()
        producer = self._started_engine().producer
        entry = producer.prepare(copy)
        if not producer.try_put(entry, then_sync=False):
            await producer.put(item, entry, waiter, seconds)

    def _remember_taken(self, batch_id: str, count: int) -> None:
        self._taken_from[batch_id] = count
        if len(self._taken_from) > _MOST_REMEMBERED:
            self._taken_from.popitem(last=False)
