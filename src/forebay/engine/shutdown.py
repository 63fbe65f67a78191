"""The end of a batcher: drain, give up if need be, save what is left, and close the sink last.

Workers do the draining and close the sink, and a thread of its own does the saving. A caller of `close` only
starts these steps and watches them, so cancelling it harms nothing. `core.closing` makes the decisions.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from forebay.engine.callers import Caller, current_job
from forebay.engine.core.pending.lifecycle import FINISHED, SAVING, STOPPED, SinkState
from forebay.engine.core.pending_batch import FailedItems
from forebay.engine.dead_letters import DeadLetterWriter
from forebay.engine.durability.spool_manager import SpoolManager
from forebay.engine.locked_core import LockedCore
from forebay.engine.pool import InlineWaiter, WorkerPool
from forebay.engine.worker import JobRunner
from forebay.errors import Unwritten
from forebay.model.deadlines import DEADLINES
from forebay.model.stats import Stats
from forebay.waiting import TaskWaiter, ThreadWaiter, Waiter, run_blocking, start_thread

LOOP_POLL = 0.05
"""A loop that has cancelled its workers is about to stop, and nothing announces that."""
LIMIT_POLL = 0.5
"""A failure can bring a drain's limit nearer, and wakes nobody."""
CHUNK_ITEMS = 5000
CHUNK_BYTES = 16 * 2**20
"""The most in one commit, so that a process which is killed while it saves keeps most of its work."""


class Shutdown:
    """Owns the thread that saves what is left. Call it without the lock.

    Args:
        conclude: Runs a last operation of `core.closing`, and tells the log and the host.
    """

    def __init__(
        self,
        core: LockedCore,
        pool: WorkerPool,
        runner: JobRunner,
        spool: SpoolManager,
        dead_letters: DeadLetterWriter,
        *,
        stats: Callable[[], Stats],
        conclude: Callable[[Callable[[], None]], None],
    ) -> None:
        self._core = core
        self._pool = pool
        self._runner = runner
        self._spool = spool
        self._dead_letters = dead_letters
        self._stats = stats
        self._conclude = conclude
        self._saved_some_at = -math.inf

    async def drain(self, waiter: Waiter, deadline: float) -> bool:
        """Flush, with the time limits of `close`."""
        core = self._core
        flush = core.run_now(core.closing.begin_drain)
        return await core.wait_until(waiter, flush.is_done, lambda: self._look_again_at(deadline, False))

    async def drain_as_loop_ends(self) -> None:
        """The loop has cancelled the workers. What is left waits for another loop, or is saved at exit."""
        core, pool = self._core, self._pool
        if core.is_here() and pool.shares_this_thread and self._stats().pending and not self._stopped():
            pool.ensure()
            await self.drain(TaskWaiter(), core.clock() + DEADLINES.after_loop)
            await pool.cancel_tasks()

    async def save_pending(self, deadline: float) -> None:
        """Store what is pending as dead letters, and stay open. The workers may be hung, so it helps them."""
        core = self._core
        core.run(core.closing.give_up_and_stay_open)
        await core.wait_until(InlineWaiter(self._pool), lambda: not core.state.failed, lambda: deadline)

    async def close(self, waiter: Waiter, deadline: float, *, unconditional: bool) -> Stats:
        """Drain until `deadline`, or sooner if the sink fails and it is not `unconditional`."""
        await self._stop_writing(waiter, deadline, unconditional=unconditional)
        await self._wait_until_saved(waiter, math.inf, unconditional=unconditional)
        items, message = self._core.run(self._take_unwritten, False)
        if items:
            raise Unwritten(message, items, self._stats())
        return self._stats()

    async def stop_writing_at_exit(self, waiter: Waiter, deadline: float) -> None:
        """The first half of a close at the end of the process."""
        core = self._core
        blocks_workers = self._pool.shares_this_thread or current_job.owner() is core
        await self._stop_writing(waiter, -math.inf if blocks_workers else deadline, unconditional=False)
        if core.options.dead_letters is not None:  # that function may feed a batcher that is about to close
            until = min(deadline + DEADLINES.handing_over, core.clock() + DEADLINES.one_call)
            await core.wait_until(ThreadWaiter(), lambda: core.state.phase in FINISHED, lambda: until)

    async def report_at_exit(self, waiter: Waiter, deadline: float) -> None:
        """The second half. Nobody is left to catch an error, so it prints what is unwritten."""
        options = self._core.options
        await self._wait_until_saved(waiter, deadline, unconditional=False)
        items, message = self._core.run(self._take_unwritten, True)
        if not items and (left := self._stats().on_disk):
            message = f"batcher {options.name!r} left {left} items in {options.dir} for its next start"
        elif not items:
            return
        with suppress(Exception):  # stderr may be closed by now
            print(f"forebay: {message}", file=sys.stderr, flush=True)

    async def _stop_writing(self, waiter: Waiter, deadline: float, *, unconditional: bool) -> None:
        """What is left is being saved when it returns."""
        core = self._core
        if await core.wait_until(waiter, self._stopped, lambda: self._look_again_at(deadline, unconditional)):
            return

        def give_up_and_save() -> None:  # one thread does both, or Ctrl-C could come between the steps
            if (failed := core.run(core.closing.give_up)) is not None:
                run_blocking(self._save(failed))

        if self._pool.inline_worker is not None or start_thread(give_up_and_save, "forebay-save") is None:
            give_up_and_save()
        await core.wait_until(waiter, self._stopped, lambda: math.inf)

    async def _wait_until_saved(self, waiter: Waiter, last_moment: float, *, unconditional: bool) -> None:
        """Wait for that, and then for the sink to be closed."""
        core, state = self._core, self._core.state
        grace = DEADLINES.one_call
        if unconditional:
            to_store = core.options.dead_letters is None
            grace = DEADLINES.saving_to_store if to_store else DEADLINES.saving_to_function
        until = min(core.clock() + grace, last_moment)
        overtime = -math.inf if unconditional or state.terminating else DEADLINES.failing_sink
        await core.wait_until(
            waiter, lambda: state.phase in FINISHED, lambda: max(until, self._saved_some_at + overtime)
        )
        until = min(
            core.clock() + (DEADLINES.closing_sink if unconditional else DEADLINES.failing_sink), until
        )
        await core.wait_until(waiter, self._sink_is_closed_or_busy, lambda: until)
        if state.sink is SinkState.CLOSED:
            self._pool.join(0.1)

    def _stopped(self) -> bool:
        return self._core.state.phase in STOPPED

    def _look_again_at(self, deadline: float, unconditional: bool) -> float:
        core, pool, now = self._core, self._pool, self._core.clock()
        if pool.loop_stopped or self._stopped():
            return now
        limit = deadline if unconditional else core.closing.give_up_at(deadline)
        return min(limit, now + (LOOP_POLL if pool.needs_workers and pool.loop else LIMIT_POLL))

    def _sink_is_closed_or_busy(self) -> bool:
        core, pool = self._core, self._pool
        closed = core.state.sink is SinkState.CLOSED
        return closed or bool(core.scheduler.running) or pool.loop_stopped or pool.needs_workers

    async def _save(self, failed: list[FailedItems]) -> None:
        core = self._core
        caller = Caller(lambda: loop if (loop := self._pool.loop) and loop.is_running() else None)
        self._dead_letters.hurry_after(
            (DEADLINES.saving if core.state.terminating else DEADLINES.one_call) / 3
        )
        marker = current_job.begin(core)
        try:
            for chunk in _in_chunks(failed):
                count, failure = await self._runner.store_dead_letters(chunk, caller)
                self._runner.tell_parcels(core.run(core.results.settle_dead, count))
                if failure is not None:
                    core.run(core.state.note_error, failure)
                    break
                self._saved_some_at = core.clock()
            self._spool.close()
        finally:
            marker.clear()
            caller.close()
            self._conclude(core.closing.saved)

    def _take_unwritten(self, at_exit: bool) -> tuple[list[Any], str]:
        """The items that were not written, and what became of them. It needs the lock."""
        state, options, items = self._core.state, self._core.options, self._core.closing.take_unwritten()
        unsaved = sum(len(each.batch) for each in state.failed)
        why = "storing them takes too long" if state.phase is SAVING else state.error_summary
        if not unsaved:
            fate = "which are now dead letters; " + self._dead_letters.where if items else ""
        elif options.dir is not None:
            fate = f"which could not be saved ({why}), and stay in dir for the next start"
        elif state.phase is SAVING and not at_exit:
            fate = f"and {unsaved} are still being saved as dead letters; they are on this error's items"
        else:
            where = "lost" if at_exit else "on this error's items"
            fate = f"and {unsaved} could not be saved ({why}); they are {where}"
        return items, f"batcher {options.name!r} closed with {len(items)} items unwritten, {fate}"


def _in_chunks(failed: list[FailedItems]) -> Iterator[list[FailedItems]]:
    chunk: list[FailedItems] = []
    filled = 0.0
    for each in failed:
        batch = each.batch
        # What one item takes of a chunk.
        share = max(1 / CHUNK_ITEMS, (batch.estimate or batch.bytes) / len(batch) / CHUNK_BYTES)
        step = max(round(1 / share), 1)
        for start in range(0, len(batch), step):
            chunk.append(each._replace(batch=batch.part(slice(start, start + step))))
            filled += len(chunk[-1].batch) * share
            if filled + share / 2 >= 1:
                yield chunk
                chunk, filled = [], 0
    if chunk:
        yield chunk
