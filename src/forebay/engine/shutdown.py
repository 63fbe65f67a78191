"""The end of a batcher: drain, give up if need be, save what is left, and close the sink last.

Workers do the draining and close the sink, and a thread of its own does the saving. A caller of `close` only
starts these steps and watches them, so cancelling it harms nothing. `core.closing` makes the decisions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from forebay.engine.callers import Caller, current_job
from forebay.engine.core.lifecycle import FINISHED, SAVING, STOPPED, SinkState
from forebay.engine.core.pending_batch import FailedItems
from forebay.engine.dead_letters import DeadLetterWriter
from forebay.engine.durability.spool_manager import SpoolManager
from forebay.engine.locked_core import LockedCore
from forebay.engine.pool import InlineWaiter, WorkerPool
from forebay.engine.worker import JobRunner
from forebay.errors import Unwritten
from forebay.model.deadlines import DEADLINES
from forebay.model.stats import Stats
from forebay.waiting import TaskWaiter, Waiter, run_blocking, start_thread

LOOP_POLL = 0.05
"""A loop that has cancelled its workers is about to stop, and nothing announces that."""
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

    async def stop_writing(self, waiter: Waiter, deadline: float, *, unconditional: bool) -> None:
        """The first half of `close`. What is left is being saved when it returns."""
        core = self._core
        if await core.wait_until(waiter, self._stopped, lambda: self._look_again_at(deadline, unconditional)):
            return

        def give_up_and_save() -> None:  # both on that thread, or Ctrl-C could come between them
            if (failed := core.run(core.closing.give_up)) is not None:
                run_blocking(self._save(failed))

        if self._pool.inline_worker is not None or start_thread(give_up_and_save, "forebay-save") is None:
            give_up_and_save()
        await core.wait_until(waiter, self._stopped, lambda: math.inf)

    async def close(
        self,
        waiter: Waiter,
        deadline: float,
        *,
        unconditional: bool,
        last_moment: float = math.inf,
        at_exit: bool = False,
    ) -> Stats:
        """Drain until `deadline`, or sooner if the sink fails and it is not `unconditional`."""
        core, state = self._core, self._core.state
        await self.stop_writing(waiter, deadline, unconditional=unconditional)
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
        items, why = core.run(lambda: (core.closing.take_unwritten(), self._what_became_of_them(at_exit)))
        if items:
            lead = f"batcher {core.options.name!r} closed with {len(items)} items unwritten"
            raise Unwritten(
                f"{lead}, {why or 'which are now dead letters; ' + self._dead_letters.where}",
                items,
                self._stats(),
            )
        return self._stats()

    def _stopped(self) -> bool:
        return self._core.state.phase in STOPPED

    def _look_again_at(self, deadline: float, unconditional: bool) -> float:
        core, pool, now = self._core, self._pool, self._core.clock()
        if pool.loop_stopped or self._stopped():
            return now
        limit = deadline if unconditional else core.closing.give_up_at(deadline)
        # No limit that arises meanwhile is nearer than `failing_sink`.
        return min(limit, now + (LOOP_POLL if pool.needs_workers and pool.loop else DEADLINES.failing_sink))

    def _sink_is_closed_or_busy(self) -> bool:
        core, pool = self._core, self._pool
        closed = core.state.sink is SinkState.CLOSED
        return closed or bool(core.scheduler.running) or pool.loop_stopped or pool.needs_workers

    async def _save(self, failed: list[FailedItems]) -> None:
        core = self._core
        caller = Caller(lambda: loop if (loop := self._pool.loop) and loop.is_running() else None)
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

    def _what_became_of_them(self, at_exit: bool) -> str | None:
        """None if they were all saved."""
        state = self._core.state
        if not (unsaved := sum(len(each.batch) for each in state.failed)):
            return None
        if self._core.options.dir is not None:
            return f"which could not be saved ({state.error_summary}), and stay in dir for the next start"
        if state.phase is SAVING and not at_exit:
            return f"and {unsaved} are still being saved as dead letters; they are on this error's items"
        why = "storing them takes too long" if state.phase is SAVING else state.error_summary
        where = "lost" if at_exit else "on this error's items"
        return f"and {unsaved} could not be saved ({why}); they are {where}"


def _in_chunks(failed: list[FailedItems]) -> Iterator[list[FailedItems]]:
    chunk: list[FailedItems] = []
    filled = 0.0
    for each in failed:
        batch = each.batch
        share = max(
            1 / CHUNK_ITEMS, (batch.estimate or batch.bytes) / len(batch) / CHUNK_BYTES
        )  # of a chunk, for one item
        step = max(round(1 / share), 1)
        for start in range(0, len(batch), step):
            chunk.append(each._replace(batch=batch.part(slice(start, start + step))))
            filled += len(chunk[-1].batch) * share
            if filled + share / 2 >= 1:
                yield chunk
                chunk, filled = [], 0
    if chunk:
        yield chunk
