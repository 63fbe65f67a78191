"""Does the I/O of replay, as `core.replay` asks: adopts the parts of ended processes, and reads items."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from forebay.engine.callers import Caller
from forebay.engine.core.pending.lifecycle import STOPPED
from forebay.engine.core.pending_batch import PendingBatch
from forebay.engine.core.scheduling.jobs import Load, Loaded, LookForPeers
from forebay.engine.dead_letters import DeadLetterWriter
from forebay.engine.durability.crashes import CRASHED, CrashNotes
from forebay.engine.durability.peers import Peers
from forebay.engine.locked_core import LockedCore
from forebay.engine.log import RateLimitedLog
from forebay.engine.measure import measure
from forebay.engine.memory import memory_of_decoded
from forebay.errors import StorageError
from forebay.model.parcel import Unreadable
from forebay.redaction import full_text
from forebay.storage import status
from forebay.storage.codec import decode
from forebay.storage.frames import Record
from forebay.storage.spool.notes import Note
from forebay.storage.spool.spool import Spool
from forebay.waiting import InterruptSafeLock

SHORT_POLL = 0.02


class Replayer:
    """Owns the crash notes, and the record of ended peers that are waited for. Call it without the lock."""

    def __init__(
        self,
        core: LockedCore,
        spool: Spool,
        dead_letters: DeadLetterWriter,
        log: RateLimitedLog,
        on_adopted: Callable[[], None],
    ) -> None:
        self.crashes = CrashNotes(spool, log, core.clock)
        self.peers = Peers(core, spool, log)
        self._core = core
        self._spool = spool
        self._dead_letters = dead_letters
        self._log = log
        self._on_adopted = on_adopted
        self._adopting = InterruptSafeLock()
        """Held during an adoption or a look for ended peers, until the core knows the outcome."""
        if core.sink.updates:
            core.run(core.replay.put_ended_peers_first)

    def adopt(self, max_bytes: float = math.inf) -> None:
        self._adopting.run(self._adopt, max_bytes)

    async def look_for_peers(self, look: LookForPeers, caller: Caller) -> None:
        if look.again:
            await caller.waiter.wait(SHORT_POLL)
        await caller.call_blocking(self._adopting.run, self._look, look.below)

    async def load(self, load: Load, caller: Caller) -> list[Loaded]:
        # The pause is taken in steps, since `close` may give up meanwhile, and wakes only idle workers.
        for _ in range(round(self.crashes.take_pause(load.backlog.stream) / SHORT_POLL)):
            if self._core.state.phase not in STOPPED:
                await caller.waiter.wait(SHORT_POLL)
        found: list[Loaded] = await caller.call_blocking(self._read, load)
        return found

    async def note_call(self, batch: PendingBatch, caller: Caller) -> Note | None:
        """Note on disk that an adopted batch is about to be sent, unless it has been sent before."""
        if batch.stream == self._core.state.stream or batch.attempt > 1:
            return None
        note: Note = await caller.call_blocking(
            self.crashes.add, batch.stream, batch.numbers[0], batch.numbers[-1]
        )
        return note

    async def clear_note(self, batch: PendingBatch, note: Note, caller: Caller) -> None:
        # A worker that is cancelled here must still report its result. It stops after this job.
        with suppress(asyncio.CancelledError):
            await caller.call_blocking(self.crashes.clear, batch.stream, note)

    def _adopt(self, max_bytes: float) -> None:
        core, folder = self._core, self._core.options.dir or ""
        adopted = self._spool.adopt(max_bytes)
        if is_ordered := bool(adopted) and core.sink.updates:
            # No part may be loaded until the core knows every adopted part, here and in other processes.
            core.run_now(core.replay.looked, 0, -math.inf)
        for stream, count in adopted:
            try:
                store = self._dead_letters.store
                pin, already_dead = store.pins().get(stream), store.numbers(stream)
            except (OSError, StorageError):
                pin, already_dead = 0, set()  # so the ledger keeps all that it knows of this stream
            if count:
                self._log.write(logging.INFO, "recovered %d unwritten items from %s", count, folder)
            crashed_below, order = self.crashes.adopt(stream), self._spool.order(stream)
            core.run_now(core.replay.adopt, stream, count, pin, already_dead, crashed_below, order)
            status.remove(folder, stream)
            self._on_adopted()
        if is_ordered:
            core.run_now(core.replay.looked, 0, self.peers.first_awaited())

    def _look(self, below: int) -> None:
        if (first := self.peers.first_awaited()) < math.inf:
            self._adopt(math.inf)
            first = self.peers.first_awaited()
        self._core.run_now(self._core.replay.looked, below, first)

    def _read(self, load: Load) -> list[Loaded]:
        crashes, stream = self.crashes, load.backlog.stream
        records = self._spool.read(stream, load.backlog.start, load.limit)
        if not records or stream == self._core.state.stream:
            return self._decode(records, load.free_bytes)
        first, payload = records[0]
        verdict = crashes.verdict(stream, first)
        if verdict is not None and verdict.decoding:
            return [Loaded(first, Unreadable(payload, ""), error=CRASHED, cause="crashed")]
        end = crashes.piece_end(stream, first)
        records = [record for record in records if record[0] < end]
        with crashes.decoding(stream, first, records[-1][0]):
            found = self._decode(records, load.free_bytes)
        return found if verdict is None else [found[0]._replace(error=CRASHED, cause="crashed")]

    def _decode(self, records: list[Record], room: float) -> list[Loaded]:
        options, found = self._core.options, []
        for number, payload in records:
            item: Any = Unreadable(payload, "")
            try:
                item = decode(options.codec, payload)
                estimate = memory_of_decoded(item, len(payload))
                found.append(Loaded(number, item, *measure(options, item), estimate))
            except BaseException as error:
                found.append(Loaded(number, item, error=f"cannot be read back: {full_text(error)}"))
            room -= found[-1].size if options.capacity_bytes else found[-1].estimate or len(payload)
            if room < 0:
                break
        return found
