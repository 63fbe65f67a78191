"""What `Batcher` and `AsyncBatcher` have in common: all but the way they wait."""

from __future__ import annotations

import asyncio
import inspect
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from os import getpid
from random import Random
from typing import Any, Generic, TypeVar, Unpack

from forebay.engine.calling import working_for
from forebay.engine.core import Engine
from forebay.engine.intake import NO_ROOM, Entry
from forebay.errors import Closed, Full
from forebay.model.batch import Sink
from forebay.model.options import OptionArguments, Options, resolve
from forebay.model.parcel import Parcel
from forebay.model.stats import Histograms, Stats
from forebay.waiting import Waiter, run_blocking, seconds_allowed
from forebay.waiting.receipt import Receipt

T = TypeVar("T")


class _PutTimeoutOption:
    def __repr__(self) -> str:
        return "put_timeout"


DEFAULT: Any = _PutTimeoutOption()


def _abandon(reference: weakref.ref[Engine]) -> None:
    if (engine := reference()) is not None:
        engine.abandon()


def note_accepted(error: Exception, count: int) -> None:
    with suppress(AttributeError):
        error.accepted = count  # type: ignore[attr-defined]


class Face(Generic[T]):
    """Holds one engine for each process that uses it.

    Attributes:
        name: Its name in logs, metrics and paths.
        options: Its options, with every default filled in.
    """

    name: str
    options: Options

    def __init__(self, sink: Sink[T], **options: Unpack[OptionArguments]) -> None:
        self.options = resolve(sink, options)
        for call in (sink, type(sink).__call__):
            if inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call):
                raise ValueError("sink is a generator, so calling it would write nothing; remove the yield")
        self.name = self.options.name
        self._sink = sink
        self._snapshot = self.options.snapshot
        self._listeners: list[Callable[[], object]] = []
        self._engine = self._new_engine()
        self._state = self._engine.state
        self._engines = {getpid(): self._engine}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def stats(self) -> Stats:
        """Where every item that this process accepted is. It returns at once, from any thread."""
        return self._here().stats()

    def histograms(self) -> Histograms:
        """Batch sizes, write times and waits for room in this process."""
        return self._here().histograms()

    def stop_accepting(self) -> None:
        """Make later and blocked puts raise `Closed`. What was accepted is still written."""
        self._here().stop_accepting()

    def add_listener(self, listener: Callable[[], object]) -> None:
        """Have `listener` called when the batcher starts in a process, and again when it has closed there."""
        self._listeners.append(listener)

    def is_calling(self) -> bool:
        """Whether the code that asks is running inside this batcher's sink or one of its callbacks."""
        return working_for.get() is self._state

    def _make_engine(self) -> Engine:
        return Engine(self._sink, self.options, time.monotonic, Random())

    def _new_engine(self) -> Engine:
        engine = self._make_engine()
        engine.listeners = self._listeners
        # Weakly, or a sink that refers back to its batcher would keep both for ever.
        weakref.finalize(self, _abandon, weakref.ref(engine)).atexit = False
        return engine

    def _here(self) -> Engine:
        """This process's engine. Not every fork runs Python's hooks, so the pid is the test."""
        engine = self._engine
        if engine.state.pid == getpid():
            return engine
        fresh = self._new_engine()
        fresh.inherited, fresh.state.accepting = True, engine.state.accepting
        fresh.serial = engine.serial
        engine.disown()
        engine = self._engines.setdefault(getpid(), fresh)
        self._state, self._engine = engine.state, engine
        return engine

    def _ready(self) -> Engine:
        engine = self._engine
        if engine.crew.short or engine.state.pid != getpid():
            engine = self._here()
            engine.start()
        return engine

    def _ready_if_used(self) -> Engine:
        """As `_ready`, but it starts nothing that would have nothing to write."""
        engine = self._here()
        return self._ready() if engine.started or self.options.dir is not None else engine

    def _seconds(self, timeout: float | None) -> float:
        return seconds_allowed(self.options.put_timeout if timeout is DEFAULT else timeout)

    def _copy(self, item: T) -> Any:
        return item if self._snapshot is None else self._snapshot(item)

    def _receipt(self, engine: Engine, copy: Any) -> Receipt[T]:
        return Receipt(copy, engine.state.clock, engine.new_waiter)

    async def _put(self, engine: Engine, item: T, entry: Entry, waiter: Waiter, seconds: float) -> None:
        if not (self.options.fsync and engine.putter.try_put(entry, then_sync=False)):
            await engine.putter.put(item, entry, waiter, seconds)
        await engine.putter.sync(waiter, seconds)

    def _put_nowait(self, item: T) -> None:
        copy = self._copy(item)
        if self._slip_in(copy):
            return
        engine = self._ready()
        putter = engine.putter
        entry = putter.prepare(copy)
        if not putter.try_put(entry):
            run_blocking(putter.put(item, entry, None, 0))
            run_blocking(putter.sync(None if asyncio._get_running_loop() else engine.new_waiter(), 0))

    def _slip_in(self, item: T) -> bool:
        """Store `item` in the open window, if it has a slot. `put` spells this out to save the call."""
        if (window := self._state.window) is not None:
            try:
                window.slots[window.tickets.pop()] = item
            except IndexError:
                return False
        return window is not None

    def _try_submit(self, engine: Engine, receipt: Receipt[T], urgent: bool) -> Entry | None:
        """Accept an item with its receipt if that takes no waiting. Otherwise give its entry, to be put."""
        window, copy = engine.state.window, receipt.item
        # Only the intake can hurry a lot.
        if window is not None and (window.lot.trigger or not urgent) and window.store_with(copy, receipt):
            return None
        entry = engine.putter.prepare(copy, receipt)
        return None if engine.putter.try_put(entry, urgent, then_sync=not urgent) else entry

    async def _write(self, engine: Engine, item: T, copy: Any, waiter: Waiter, timeout: float | None) -> Any:
        putter, seconds = engine.putter, seconds_allowed(timeout)
        deadline = engine.state.clock() + seconds
        if putter.cannot_wait():
            putter.refuse(item, NO_ROOM, "write cannot wait inside the batcher's own sink or calls; use put")
        receipt = self._receipt(engine, copy)
        if entry := self._try_submit(engine, receipt, urgent=True):
            await putter.put(item, entry, waiter, seconds, urgent=True)
        result = await receipt._wait(waiter, deadline)
        putter.see_out()
        return result

    async def _put_parcel(
        self, engine: Engine, parcel: Parcel[T], waiter: Waiter, timeout: float | None
    ) -> None:
        seconds, before = self._seconds(timeout), parcel.accepted
        try:
            await engine.putter.put_parcel(parcel, waiter, seconds)
        except (Full, Closed):
            if parcel.accepted > before and not parcel.kept:
                await engine.putter.sync(waiter, seconds)
            raise
        if not parcel.kept:
            await engine.putter.sync(waiter, seconds)

    async def _put_many(
        self,
        items: Iterable[T],
        waiter: Waiter,
        timeout: float | None,
        between: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Put each item, calling `between` before each that takes the lock, and sync once at the end."""
        seconds, count, snapshot = self._seconds(timeout), 0, self._snapshot
        try:
            for item in items:
                copy = item if snapshot is None else snapshot(item)
                if not self._slip_in(copy):
                    if between is not None:
                        await between()
                    putter = self._ready().putter
                    entry = putter.prepare(copy)
                    if not putter.try_put(entry, then_sync=False):
                        await putter.put(item, entry, waiter, seconds)
                count += 1
        except Exception as error:
            note_accepted(error, count)
            if count:
                await self._engine.putter.sync(waiter, seconds)
            raise
        if count:
            await self._engine.putter.sync(waiter, seconds)
