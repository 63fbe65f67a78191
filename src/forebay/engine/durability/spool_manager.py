"""Looks after a batcher's `dir`: the spool, the items of processes that ended, and the status file.

Opening counts what earlier processes left, which means reading it all. A large spool is counted on this
manager's thread instead. New items wait on disk meanwhile, so they are accepted at once and keep their order.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, SupportsIndex

from forebay.engine.callers import Caller
from forebay.engine.classify import classify
from forebay.engine.core.pending.fast_path import SpooledWindow
from forebay.engine.core.pending.lifecycle import RUNNING
from forebay.engine.core.pending_batch import PendingBatch
from forebay.engine.core.scheduling.jobs import Load
from forebay.engine.dead_letters import DeadLetterWriter
from forebay.engine.durability.allocator import Allocator
from forebay.engine.durability.crashes import CrashNotes
from forebay.engine.durability.replayer import Replayer
from forebay.engine.durability.syncer import Syncer
from forebay.engine.locked_core import LockedCore
from forebay.engine.log import RateLimitedLog
from forebay.errors import StorageError
from forebay.model.stats import Stats
from forebay.storage import status
from forebay.storage.codec import encode
from forebay.storage.spool.spool import Spool
from forebay.waiting import SingleThread, ThreadWaiter, Waiter

POLL = 1.0
IDLE_POLL = 5.0
"""Another process can start and die at any time, and nothing announces it."""
COUNTED_AT_OPEN = 2**20
"""How many bytes of earlier processes' items `open` reads itself."""


class SpoolManager:
    """Owns the spool and the thread that polls it. Call it without the lock.

    Until `open`, and always without `dir`, it has no spool and its methods do nothing.
    """

    def __init__(
        self,
        core: LockedCore,
        dead_letters: DeadLetterWriter,
        log: RateLimitedLog,
        stats: Callable[[], Stats],
    ) -> None:
        self.spool: Spool | None = None
        self.syncer: Syncer | None = None
        self.allocator: Allocator | None = None
        self.replayer: Replayer | None = None
        self.idle = False
        """Nothing has changed lately, so the thread needs `wake` to show the next change promptly."""
        self.encode = partial(encode, core.options.codec)
        self._core = core
        self._dir = core.options.dir or ""
        self._dead_letters = dead_letters
        self._log = log
        self._stats = stats
        self._waiter = ThreadWaiter()
        self._thread = SingleThread("forebay-spool")
        self._has_thread = self._closed = False

    def open(self, former_name: str | None, *, use_threads: bool) -> None:
        core, options = self._core, self._core.options
        if options.dir is None or self.spool is not None:
            return
        self._waiter = ThreadWaiter()  # a new waiter, since `threading` may have been patched meanwhile
        spool = Spool(
            options.dir,
            name=options.name,
            stream=core.state.stream,
            max_disk=options.max_disk,
            fsync=options.fsync,
            lock=core.lock.lock,
            codec=options.codec,
            former_name=former_name,
            records_last_put=core.sink.updates,
        )
        try:
            if options.key is not None:
                spool.note_keyed()
            self.syncer = Syncer(core, spool, self._log) if options.fsync else None
            core.run(core.admission.use_spool, spool, partial(_SpooledSlots, core, self.encode))
            self.replayer = Replayer(core, spool, self._dead_letters, self._log, self.wake)
            self.spool, self.allocator = spool, Allocator(core, spool)
            self.replayer.adopt(COUNTED_AT_OPEN if use_threads else math.inf)
            core.run(core.replay.set_counting, spool.more_to_adopt)
        except BaseException:
            self.spool = None
            spool.close()
            raise

    def start_threads(self) -> None:
        if self.spool is not None and self.allocator is not None and self.replayer is not None:
            self._has_thread = self._thread.start(partial(self._poll, self.spool, self.replayer))
            if self._has_thread:
                self.allocator.allow_threads()
            else:
                self._finish_counting(self.replayer)
        if self.syncer is not None:
            self.syncer.start()

    def wake(self) -> None:
        self.idle = False
        self._waiter.wake()

    @property
    def busy_here(self) -> bool:
        """True in a signal handler that interrupted the spool's I/O, which the workers would wait for."""
        return self.spool is not None and self.spool.busy_here

    def floor(self, stream: str) -> float:
        """The number below which no item of `stream` can be replayed."""
        return math.inf if self.spool is None else self.spool.floor(stream)

    async def settle(self, batches: Iterable[PendingBatch], caller: Caller) -> None:
        """Mark items as never to be replayed. Do it before telling the core, which lets `flush` return."""
        if self.spool is not None:
            for batch in batches:
                self.spool.note_settled(batch.stream, batch.numbers)
            await self._write_marks(self.spool, caller)

    async def settle_already_dead(self, load: Load, caller: Caller) -> None:
        """Mark the loaded items that the core skipped, because they were dead letters already."""
        backlog = load.backlog
        if self.spool is not None and backlog.already_dead:
            numbers = sorted(number for number in backlog.already_dead if number < backlog.start)
            self.spool.note_settled(backlog.stream, numbers)
            await self._write_marks(self.spool, caller)

    def settle_dropped(self, batch: PendingBatch) -> None:
        """As `settle`, for a producer."""
        if (spool := self.spool) is not None:
            self._core.run(spool.note_settled, batch.stream, batch.numbers)
            if spool.marks_need_io and self._on_loop():
                self._waiter.wake()
            else:
                self._mark_and_delete(spool)

    async def free_space(self, waiter: Waiter) -> None:
        """Delete every settled segment now. Otherwise the last one stays until the next poll."""
        if self.spool is not None and self.spool.can_delete(tail=True):
            await waiter.offload(partial(self.spool.delete_settled, tail=True))

    def remove_finished(self) -> None:
        """Remove the adopted parts that have been written."""
        if self.spool is not None:
            self._core.run(self._core.replay.note_finished, self.spool.finished())

    def after_fork(self) -> None:
        if self.spool is not None:
            self.spool.abandon()

    def close(self) -> list[str]:
        """Let go of the dir. Gives the streams of which nothing is left."""
        if self._closed or self.spool is None:
            return []
        self._closed = True
        self.spool.stop_adopting()
        self.wake()
        if self.syncer is not None:
            self.syncer.close()
        self._thread.join(POLL)
        if self.replayer is not None:  # A call that `close` has abandoned did not kill the process.
            self.replayer.crashes.refresh(math.inf)
        status.remove(self._dir, self._core.state.stream)
        return self.spool.close()

    async def _write_marks(self, spool: Spool, caller: Caller) -> None:
        if not spool.marks_need_io:
            self._mark_and_delete(spool)
            return
        # If the worker is cancelled here, it must still report its result. It stops after this job.
        with suppress(asyncio.CancelledError):
            await caller.call_blocking(self._mark_and_delete, spool)

    def _mark_and_delete(self, spool: Spool) -> None:
        spool.write_marks()
        if not self._on_loop():
            spool.delete_settled()
        elif spool.can_delete():
            self._waiter.wake()

    def _on_loop(self) -> bool:
        """Whether I/O would block an event loop, and this manager's thread can do it instead."""
        return self._has_thread and asyncio._get_running_loop() is not None

    def _poll(self, spool: Spool, replayer: Replayer) -> None:
        core, shown = self._core, None
        self._finish_counting(replayer)
        while not self._closed and core.is_here():
            try:
                if core.state.phase in RUNNING and spool.take_turn_to_poll(POLL):
                    replayer.adopt()
                if core.sink.updates:
                    replayer.peers.beat()
                self.remove_finished()
                spool.delete_settled(tail=True)
                self._log.recovered("the spool")
            except (OSError, StorageError) as error:
                self._log.failing("the spool", replace(classify(error), kind="broken"), core.state.held)
            self.idle = True  # first, so that a put which the figures miss wakes this thread
            stats = self._stats()
            idle = stats == shown and not stats.pending and not spool.peers
            if not idle:
                self.idle = False
            if stats != shown:
                with suppress(OSError):  # on a full disk the figures go stale, and nothing else does
                    status.write(self._dir, core.state.stream, core.options.name, stats)
                shown = stats
            self._sleep(spool, replayer.crashes, idle)

    def _sleep(self, spool: Spool, crashes: CrashNotes, idle: bool) -> None:
        """Wait for the next poll, and meanwhile clear old notes and do the I/O that event loops leave."""
        clock = self._core.clock
        until = time.monotonic() + (IDLE_POLL if idle else POLL)
        while not self._closed and self.idle == idle and (left := until - time.monotonic()) > 0:
            self._waiter.block(max(min(left, crashes.refresh(clock()) - clock()), 0))
            if self._core.is_here():
                self._mark_and_delete(spool)

    def _finish_counting(self, replayer: Replayer) -> None:
        if self._core.state.backlog.counting:
            try:
                replayer.adopt()
            finally:
                self._core.run(self._core.replay.set_counting, False)


class _SpooledSlots:
    """What producers store into while a `SpooledWindow` is open."""

    __slots__ = ("_core", "_encode", "_lock", "_store")

    def __init__(self, core: LockedCore, encode: Callable[[Any], bytes], window: SpooledWindow) -> None:
        self._core, self._lock, self._encode, self._store = core, core.lock, encode, window.store

    def __setitem__(self, ticket: SupportsIndex, item: Any) -> None:
        if self._lock.held_here() or not self._lock.run(self._store, item, self._encode(item)):
            raise IndexError  # the caller falls back to the locked path
        if self._core.deferred:
            self._core.catch_up()
