"""The end of a batcher: drain, give up if need be, save what is left, and close the sink last.

A caller of `close` only starts these steps and watches them, so cancelling it harms nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from forebay.engine import lifecycle
from forebay.engine.calling import Caller, working_for
from forebay.engine.crew import Crew
from forebay.engine.disk import Disk
from forebay.engine.dispatch import Bury
from forebay.engine.flushing import Barrier, watch
from forebay.engine.lot import Doom, Lot, is_kept
from forebay.engine.worker import Work
from forebay.errors import Unwritten
from forebay.model.parcel import Unreadable
from forebay.model.stats import Stats
from forebay.waiting import Waiter, run_blocking, start_thread
from forebay.waiting.receipt import Receipt

FAILING_SECONDS = 5
CALL_SECONDS = 30
LOOP_POLL = 0.05
"""A loop that has cancelled its workers is about to stop, and nothing announces that."""
SINK_CLOSE_SECONDS = 0.2
SAVING_SECONDS = {"store": 2.0, "function": 0.5}
"""How far past a hard deadline `close` waits for what is left to be saved. Saving then goes on unwatched."""
SAVING_CHUNK = 5000
"""Items to a commit, so that a process which is killed while it saves keeps most of its work."""
SAVING_RATE = 15_000
"""Items a second, on a slow machine. A large backlog must start to be saved that much before a kill."""
TRIAL_SECONDS = 1.0


class Closer:
    def __init__(self, work: Work, when_done: Callable[[], None]) -> None:
        self.work = work
        self.state = work.state
        self.dispatch = work.dispatch
        self.crew = Crew(work, self._finish)
        self.disk: Disk | None = None
        self._when_done = when_done
        self._draining_since = math.inf
        self._written_before = 0
        self._gave_up = False
        self._saved = True
        self._saved_some_at = -math.inf
        self._sink_closed = False
        self._left: list[Lot] | None = None

    @property
    def finished(self) -> bool:
        """No more items will be settled."""
        return self.state.phase == "ended" and self._saved

    async def drain(self, waiter: Waiter, deadline: float) -> bool:
        """Flush, with the patience of `close`. A `close` that follows counts the time as already spent."""
        barrier = self.state.run(self._begin_drain)
        patience = self._patience(deadline, unconditional=False)
        return await watch(self.state, waiter, barrier.passed, patience)

    async def close(
        self,
        waiter: Waiter,
        deadline: float,
        *,
        unconditional: bool,
        last_moment: float = math.inf,
        unasked: bool = False,
    ) -> Stats:
        """Drain until `deadline`, or sooner if the sink fails and it is not `unconditional`."""
        state = self.state
        await self.stop_writing(waiter, deadline, unconditional=unconditional)
        if unconditional:
            grace = SAVING_SECONDS["store" if state.options.dead_letters is None else "function"]
        else:
            grace = CALL_SECONDS
        until = min(state.clock() + grace, last_moment)
        overtime = -math.inf if unconditional or state.dying else FAILING_SECONDS

        def time_to_save() -> float:
            return max(until, self._saved_some_at + overtime) - state.clock()

        await watch(state, waiter, lambda: self._saved, time_to_save)
        until = min(state.clock() + (SINK_CLOSE_SECONDS if unconditional else FAILING_SECONDS), until)
        await watch(state, waiter, self._sink_dealt_with, lambda: until - state.clock())
        if self._sink_closed:
            self.crew.join(0.1)
        stats, items, unsaved = state.run(self._account)
        if items:
            raise Unwritten(self._explain(len(items), unsaved, unasked), items, stats)
        return stats

    async def stop_writing(self, waiter: Waiter, deadline: float, *, unconditional: bool) -> None:
        """The first half of `close`. What is left is being saved when it returns."""
        state = self.state
        await watch(state, waiter, lambda: state.phase == "ended", self._patience(deadline, unconditional))
        if (dooms := state.run(self._give_up)) is not None:
            self._start_saving(dooms)

    def begin(self) -> None:
        """Under the lock: stop intake, and have the workers drain and then close the sink."""
        state = self.state
        self.stop_accepting()
        if state.phase == "open":
            state.phase = "draining"
            state.queue.ripen_all("close")
            self._note_draining()
            self.dispatch.hurry(math.inf)

    def stop_accepting(self) -> None:
        self.state.accepting = False
        self.state.gather()
        self.state.line.wake_all()

    def end(self) -> None:
        """Under the lock: the sink has been closed, or there is none to close."""
        self._sink_closed, self.state.phase = True, "ended"
        if self._saved:
            self._when_done()
        self.state.tell_watchers()

    def _begin_drain(self) -> Barrier:
        self._note_draining()
        self.dispatch.hurry(self.state.clock() + FAILING_SECONDS)
        return Barrier(self.dispatch)

    def _patience(self, deadline: float, unconditional: bool) -> Callable[[], float]:
        def seconds_left() -> float:
            dispatch, now = self.dispatch, self.state.clock()
            if self.crew.stranded or self.state.phase == "ended":
                return 0
            limits = [deadline]
            if not unconditional:
                if dispatch.failing_since is not None:
                    limits.append(max(dispatch.failing_since, self._draining_since) + FAILING_SECONDS)
                for began, _ in dispatch.busy.values():
                    limits.append(max(began + CALL_SECONDS, dispatch.last_success + FAILING_SECONDS))
                limits.append(self._time_to_start_saving(deadline))
            if self.crew.short and self.crew.loop is not None:
                limits.append(now + LOOP_POLL)
            return min(min(limits) - now, FAILING_SECONDS)  # no limit that arises meanwhile is nearer

        return seconds_left

    def _time_to_start_saving(self, deadline: float) -> float:
        """Early enough for all that this process holds, unless writing is proving quicker than saving."""
        unsaved = sum(batcher.unsaved() for batcher in lifecycle.running())
        written = self.state.books.written - self._written_before
        return TRIAL_SECONDS + max(
            deadline - unsaved / SAVING_RATE, self._draining_since + written / SAVING_RATE
        )

    def _note_draining(self) -> None:
        if self._draining_since == math.inf:
            self._draining_since, self._written_before = self.state.clock(), self.state.books.written

    def _sink_dealt_with(self) -> bool:
        """It is closed, or it cannot be yet."""
        return self._sink_closed or bool(self.dispatch.busy) or self.crew.stranded or self.crew.short

    async def _finish(self, caller: Caller) -> None:
        """What the last worker does. After an abandoned call, that is when the call returns."""
        state, dispatch = self.state, self.dispatch
        if not self._gave_up:
            state.run(dispatch.busy.update, {caller.waiter: (state.clock(), None)})
        shift = working_for.begin(state)
        try:
            gone = [] if self._gave_up else [state.stream]
            if self.disk is not None and self._saved:
                gone = await caller.call_apart(self.disk.close)
            if dispatch.sink == "open":
                if state.books.written:
                    await self.work.forget([*dispatch.obsolete, *gone], caller)
                await self.work.call_hook("close", caller)
        finally:
            shift.clear()
            self._last_words()
            state.run(self.end)

    def _give_up(self) -> list[Doom] | None:
        """Under the lock: account for all that is left. Gives the dead letters to save, once."""
        state = self.state
        if state.phase == "ended":
            return None
        state.gather()
        state.phase, self._gave_up, self._saved, self._left = "ended", True, False, []
        if self.dispatch.doing(Bury) and state.options.dead_letters is not None:
            stuck, state.doomed = state.doomed[:1], state.doomed[1:]  # the function has it
        else:
            stuck = []
        for flight in state.flights:
            if flight.called_at is not None:
                flight.current.maybe_written = True
        errors = {lot: flight.failure for flight in state.flights for lot in flight.lots}
        lots = sorted([*errors, *state.queue.lots], key=lambda lot: lot.serial)
        state.flights.clear()
        state.queue.lots.clear()
        text = "not written before close" + (f"; last error: {state.last_error}" if state.last_error else "")
        for lot in lots:
            self._leave(lot, text, failure.error if (failure := errors.get(lot)) else None)
        for tag in self.dispatch.loader.tags.values():
            if type(tag) is Receipt:
                for waiter in tag._resolve("left"):
                    waiter.wake()
        state.queue.rebuild(busy=())
        dooms = state.doomed[:]
        state.doomed += stuck
        state.nudge()
        state.tell_watchers()
        return dooms

    def _leave(self, lot: Lot, text: str, error: BaseException | None) -> None:
        state = self.state
        kept = [is_kept(tag) for tag in lot.each_tag()]
        if any(kept):
            state.queue.lots[lot.part([index for index, each in enumerate(kept) if each])] = None
            lot = lot.part([index for index, each in enumerate(kept) if not each])
        if not lot.items:
            return
        if state.spool is None:
            state.doomed.append(Doom(lot, "shutdown", text, error))
            assert self._left is not None
            self._left.append(lot)
        else:
            state.grow(-len(lot), -sum(lot.sizes))
            state.backlog.adopt(lot.stream, len(lot), set(), lot.born)
            state.resolve(lot, "left")

    def _start_saving(self, dooms: list[Doom]) -> None:
        def save() -> None:
            run_blocking(self._save(dooms))

        if self.crew.stand_in is not None or start_thread(save, "forebay-save") is None:
            save()

    async def _save(self, dooms: list[Doom]) -> None:
        state = self.state
        caller = Caller(lambda: loop if (loop := self.crew.loop) and loop.is_running() else None)
        shift = working_for.begin(state)
        try:
            for chunk in _in_chunks(dooms):
                count, failure = await self.work.graveyard.bury(chunk, caller)
                self.work.report(state.run(self.dispatch.settle_dead, count))
                if failure is not None:
                    state.last_error = failure.text
                    break
                self._saved_some_at = state.clock()
            if self.disk is not None:
                self.disk.close()
        finally:
            shift.clear()
            caller.close()
            self._last_words()
            state.run(self._note_saved)

    def _note_saved(self) -> None:
        self._saved = True
        self._when_done()
        for doom in self.state.doomed:
            self.state.resolve(doom.lot, "left")
        self.state.tell_watchers()

    def _last_words(self) -> None:
        books, story = self.state.books, self.work.story
        if books.dead:
            story.dead(books.dead, self.work.graveyard.where, last=True)
        story.dropped(books.dropped, last=True)

    def _account(self) -> tuple[Stats, list[Any], int]:
        """Under the lock: the final figures and, for the first to ask, the items that were not written."""
        state = self.state
        if self._left is None:
            return state.stats(), [], 0
        unsaved = [doom.lot for doom in state.doomed if doom.cause != "shutdown"]
        items = [
            item.data if type(item) is Unreadable else item
            for lot in (*unsaved, *self._left)
            for item, tag in zip(lot.items, lot.each_tag(), strict=True)
            if not is_kept(tag)
        ]
        self._left = None
        return state.stats(), items, sum(len(doom.lot) for doom in state.doomed)

    def _explain(self, count: int, unsaved: int, unasked: bool) -> str:
        lead = f"batcher {self.state.options.name!r} closed with {count} items unwritten"
        if not unsaved:
            return f"{lead}, which are now dead letters; {self.work.graveyard.where}"
        if not self._saved and not unasked:
            return (
                f"{lead}, and {unsaved} are still being saved as dead letters; they are on this error's items"
            )
        why = self.state.last_error if self._saved else "storing them takes too long"
        fate = "lost" if unasked else "on this error's items"
        return f"{lead}, and {unsaved} could not be saved ({why}); they are {fate}"


def _in_chunks(dooms: list[Doom]) -> Iterator[list[Doom]]:
    start = size = 0
    for stop, doom in enumerate(dooms, 1):
        size += len(doom.lot)
        if size >= SAVING_CHUNK or stop == len(dooms):
            yield dooms[start:stop]
            start, size = stop, 0
