"""Looks after a batcher's `dir`: the spool, the items of processes that ended, and the status file."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from forebay.engine.classify import classify
from forebay.engine.core.fast_path import SpooledWindow
from forebay.engine.core.jobs import Load, Loaded
from forebay.engine.core.lifecycle import RUNNING
from forebay.engine.core.pending_batch import PendingBatch
from forebay.engine.dead_letters import DeadLetterWriter
from forebay.engine.durability.syncer import Syncer
from forebay.engine.locked_core import LockedCore
from forebay.engine.log import RateLimitedLog
from forebay.engine.measure import measure
from forebay.errors import StorageError
from forebay.model.parcel import Unreadable
from forebay.model.stats import Stats
from forebay.redaction import full_text
from forebay.storage import status
from forebay.storage.codec import decode, encode
from forebay.storage.spool import Spool
from forebay.waiting import SingleThread, ThreadWaiter

POLL = 1.0
IDLE_POLL = 5.0
"""Another process can start and die at any time, and nothing announces it."""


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
        self._closed = False

    def open(self) -> None:
        core, options = self._core, self._core.options
        if options.dir is None or self.spool is not None:
            return
        self._waiter = ThreadWaiter()  # anew, since `threading` may have been patched since construction
        spool = Spool(
            options.dir,
            name=options.name,
            stream=core.state.stream,
            max_disk=options.max_disk,
            fsync=options.fsync,
            lock=core.lock.lock,
            codec=options.codec,
        )
        try:
            self.syncer = Syncer(core, spool, self._log) if options.fsync else None
            core.run(core.admission.use_spool, spool, partial(_SpooledSlots, core, self.encode))
            self.spool = spool
            self._adopt(spool)
        except BaseException:
            self.spool = None
            spool.close()
            raise

    def start_threads(self) -> None:
        if self.spool is not None:
            self._thread.start(partial(self._poll, self.spool))
        if self.syncer is not None:
            self.syncer.start()

    def wake(self) -> None:
        self.idle = False
        self._waiter.wake()

    def floor(self, stream: str) -> float:
        """The number below which no item of `stream` can be replayed."""
        return math.inf if self.spool is None else self.spool.floors().get(stream, 0)

    def read(self, load: Load) -> list[Loaded]:
        assert self.spool is not None
        options, backlog = self._core.options, load.backlog
        found, room = [], load.free_bytes
        for number, payload in self.spool.read(backlog.stream, backlog.start, load.limit):
            item: Any = Unreadable(payload, "")
            try:
                item = decode(options.codec, payload)
                found.append(Loaded(number, item, *measure(options, item)))
            except BaseException as error:
                found.append(Loaded(number, item, error=f"cannot be read back: {full_text(error)}"))
            if (room := room - found[-1].size) < 0:
                break
        return found

    def settle(self, batches: Iterable[PendingBatch]) -> None:
        """Mark items as never to be replayed. Do it before telling the core, which lets `flush` return."""
        if self.spool is not None:
            for batch in batches:
                self.spool.settle(batch.stream, batch.numbers)

    def settle_already_dead(self, load: Load) -> None:
        """Mark the loaded items that the core skipped, because they were dead letters already."""
        backlog = load.backlog
        if self.spool is not None and backlog.already_dead:
            self.spool.settle(backlog.stream, sorted(n for n in backlog.already_dead if n < backlog.start))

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
        self.wake()
        if self.syncer is not None:
            self.syncer.close()
        self._thread.join(POLL)
        status.remove(self._dir, self._core.state.stream)
        return self.spool.close()

    def _poll(self, spool: Spool) -> None:
        core, shown = self._core, None
        while not self._closed and core.is_here():
            try:
                if core.state.phase in RUNNING:
                    self._adopt(spool)
                self.remove_finished()
                self._log.recovered("the spool")
            except (OSError, StorageError) as error:
                self._log.failing("the spool", replace(classify(error), kind="broken"), core.state.held)
            self.idle = True  # first, so that a put which the figures miss wakes this thread
            stats = self._stats()
            if stats != shown or stats.pending or spool.peers:
                self.idle = False
            if stats != shown:
                with suppress(OSError):  # on a full disk the figures go stale, and nothing else does
                    status.write(self._dir, core.state.stream, core.options.name, stats)
                shown = stats
            self._waiter.block(IDLE_POLL if self.idle else POLL)

    def _adopt(self, spool: Spool) -> None:
        for stream, count in spool.adopt():
            try:
                store = self._dead_letters.store
                pin, already_dead = store.pins().get(stream), store.numbers(stream)
            except (OSError, StorageError):
                pin, already_dead = 0, set()  # so the ledger keeps all that it knows of this stream
            self._core.run_now(self._core.replay.adopt, stream, count, pin, already_dead)
            status.remove(self._dir, stream)
            if count:
                self._log.write(logging.INFO, "recovered %d unwritten items from %s", count, self._dir)


class _SpooledSlots:
    """What producers store into while a `SpooledWindow` is open."""

    __slots__ = ("_encode", "_lock", "_store")

    def __init__(self, core: LockedCore, encode: Callable[[Any], bytes], window: SpooledWindow) -> None:
        self._lock, self._encode, self._store = core.lock, encode, window.store

    def __setitem__(self, ticket: int, item: Any) -> None:
        if self._lock.held_here() or not self._lock.run(self._store, item, self._encode(item)):
            raise IndexError
