"""One batcher in one process: its parts put together, started on first use."""

from __future__ import annotations

import copy
import itertools
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from random import Random
from typing import Any

from forebay.engine import exits, greenlets, lifecycle, sigterm, sudden_death, uvicorn_exit, uwsgi_master
from forebay.engine.calling import working_for
from forebay.engine.closing import CALL_SECONDS, Closer
from forebay.engine.crew import WorkingWaiter
from forebay.engine.disk import Disk
from forebay.engine.dispatch import Dispatch
from forebay.engine.flushing import Barrier, watch
from forebay.engine.graveyard import Graveyard
from forebay.engine.intake import Intake
from forebay.engine.loading import Loader
from forebay.engine.putting import Putter
from forebay.engine.state import State
from forebay.engine.story import Story
from forebay.engine.worker import Work
from forebay.errors import StillPending, Unwritten
from forebay.model.batch import Sink
from forebay.model.options import Options
from forebay.model.stats import Histograms, Stats
from forebay.process.hosts import in_uwsgi_master
from forebay.waiting import InterruptSafeLock, ThreadWaiter, Waiter, run_blocking, seconds_allowed

_serials = itertools.count()


class Engine:
    def __init__(self, sink: Sink[Any], options: Options, clock: Callable[[], float], random: Random) -> None:
        self.state = state = State(options, clock, random)
        self.is_here = state.is_here
        story, loader = Story(options.name, clock), Loader(state)
        self.dispatch = Dispatch(state, loader, sink_opens=callable(getattr(sink, "open", None)))
        self.work = Work(sink, self.dispatch, Graveyard(options), story)
        self.putter = Putter(Intake(state, loader.tags), story)
        self.closer = Closer(self.work, when_done=self._done)
        self.crew = self.closer.crew
        self.serial = next(_serials)
        self.started = False
        self.inherited = False
        """The sink was made in another process, so it is this one's to close only if it is used here."""
        self.listeners: list[Callable[[], object]] = []
        self._starting = InterruptSafeLock(self._after_interrupted_start)
        self._want_sigterm()

    def start(self) -> None:
        """Start whatever is not running. It costs little when all is."""
        if self.state.guard.held_here() or self._starting.held_here():
            return  # the call that was interrupted, or the next, will
        if not self.started and self.state.accepting:
            try:
                self._starting.run(self._open)
            finally:
                self._end_if_unused()  # a close may have come meanwhile, and left this to us
            self.tell_listeners()
            if self.started and in_uwsgi_master():
                uwsgi_master.Stay(self).begin()
        if self.started:
            self.crew.ensure()

    def new_waiter(self) -> Waiter:
        """A waiter for a blocking call."""
        return ThreadWaiter() if self.crew.stand_in is None else WorkingWaiter(self.crew)

    def stats(self) -> Stats:
        state = self.state
        return state.snapshot(state.implied_accepted()) if state.guard.held_here() else state.run(state.stats)

    def histograms(self) -> Histograms:
        return self.state.guard.run(lambda: copy.deepcopy(self.state.books.histograms))

    def stop_accepting(self) -> None:
        self.state.run_soon(self.closer.stop_accepting)

    async def flush(self, waiter: Waiter, timeout: float | None) -> Stats:
        state = self.state
        deadline = state.clock() + seconds_allowed(timeout)
        if self.putter.cannot_wait():
            state.run_soon(lambda: state.queue.ripen_all("flush"))
            raise StillPending("flush cannot wait inside the batcher's own sink or calls", stats=self.stats())
        barrier = state.run(Barrier, self.dispatch)
        if not await watch(state, waiter, barrier.passed, lambda: self._time_to_flush(deadline)):
            stats = self.stats()
            raise StillPending(
                f"{stats.pending} items are pending, and health is {stats.health!r}", stats=stats
            )
        self.putter.see_out()
        return self.stats()

    def begin_close(self) -> None:
        """Stop intake, and let the workers drain and close the sink. Any code may call it, at any time."""
        if not self.is_here():
            return
        self.state.run_soon(self.closer.begin)
        self._end_if_unused()
        if self.started:
            self.crew.wait_for_loop &= self.crew.loop is not None
            self.start()

    async def close(self, waiter: Waiter, timeout: float | None) -> Stats:
        """Wait for `begin_close` to run its course."""
        deadline = self.state.clock() + seconds_allowed(timeout)
        if self.state.guard.held_here():
            sudden_death.forestall(self.state.guard, lambda: lifecycle.close([self], deadline))
        if self.putter.cannot_wait():
            return self.stats()  # the drain goes on as soon as the caller has returned
        try:
            return await self.closer.close(waiter, deadline, unconditional=timeout is not None)
        finally:
            if self.state.phase == "ended":
                sigterm.unwant(self)
                self.tell_listeners()

    def abandon(self) -> None:
        """The batcher has been collected, so nobody is left to close it."""
        if self.started and self.is_here():
            self.state.run_soon(self.closer.begin)

    def tell_listeners(self) -> None:
        for listener in self.listeners[:]:
            with suppress(Exception):
                listener()

    # What `lifecycle` asks of it.

    def has_pending(self) -> bool:
        return self.stats().pending > 0

    def unsaved(self) -> int:
        return self.state.held if self.state.spool is None else 0

    def is_busy(self) -> bool:
        """Whether a worker other than the caller is in the middle of a job."""
        return len(self.dispatch.busy) > (working_for.get() is self.state)

    def pause(self, change: int) -> None:
        """Add or remove a reason for workers to start no job."""
        self.state.run_soon(lambda: self.dispatch.pause(change))

    def disown(self) -> None:
        self.state.window = None
        if self.state.spool is not None:
            self.state.spool.abandon()

    def hold_producers(self) -> None:
        self.state.dying = True
        self._shut_windows()

    def write_through(self) -> None:
        """The exit hook has already run, so each put must see its item out."""

        def see_out() -> None:
            if not self.drain_unasked(math.inf):
                lifecycle.close([self])

        self.putter.after_each = see_out
        self._shut_windows()

    def drain_unasked(self, deadline: float) -> bool:
        if self.putter.cannot_wait() or self.crew.shares_this_thread:
            return False
        self.crew.wait_for_loop &= self.crew.loop is not None
        self.start()
        return run_blocking(self.closer.drain(self.new_waiter(), deadline))

    def stop_writing(self, deadline: float, hand_over_by: float) -> None:
        self.begin_close()
        state, closer = self.state, self.closer
        if state.guard.held_here():
            return
        if self.crew.shares_this_thread or working_for.get() is state:
            deadline = -math.inf
        run_blocking(closer.stop_writing(self.new_waiter(), deadline, unconditional=False))
        if state.options.dead_letters is not None:  # it may feed a batcher that is about to be closed
            until = min(hand_over_by, state.clock() + CALL_SECONDS)
            run_blocking(watch(state, ThreadWaiter(), lambda: closer.finished, lambda: until - state.clock()))

    def see_saved(self, last_moment: float) -> None:
        if self.state.guard.held_here():
            return
        closing = self.closer.close(
            self.new_waiter(), -math.inf, unconditional=False, last_moment=last_moment, unasked=True
        )
        try:
            stats = run_blocking(closing)
        except Unwritten as error:
            _report(str(error))
        else:
            if stats.on_disk:
                options = self.state.options
                _report(
                    f"batcher {options.name!r} left {stats.on_disk} items in {options.dir} for its next start"
                )
        self.tell_listeners()

    def _open(self) -> None:
        if self.started or not self.state.accepting:
            return
        if self.state.options.dir is not None and self.closer.disk is None:
            self.putter.disk = self.closer.disk = Disk(self.dispatch, self.work.graveyard, self.work.story)
        in_master = in_uwsgi_master()
        self.crew.barred = in_master and uwsgi_master.BARS_THREADS
        if self.closer.disk is not None and not in_master:  # its keeper wakes unasked
            self.closer.disk.start()
        self._enrol()
        self.started = True

    def _after_interrupted_start(self) -> None:
        if self.state.guard.held_here():  # the spool takes it with a plain `with`, which Ctrl-C can defeat
            self.state.guard.force_release()

    def _end_if_unused(self) -> None:
        """Finish a close that finds nothing started. If a start is under way, that does it."""
        if self.started or self.state.phase != "draining" or self._starting.held_here():
            return
        if self._starting.lock.acquire(blocking=False):
            self._starting.lock.release()  # intake has stopped, so no later start does anything
            if hasattr(self.work.sink, "close") and not (self.inherited or self.dispatch.sink_opens):
                self.started = True  # it may hold something from its own constructor
            elif not self.started:
                self.state.run_soon(self.closer.end)

    def _enrol(self) -> None:
        lifecycle.enrol(self)
        exits.watch()
        greenlets.watch()
        self._want_sigterm()
        if self.state.options.handle_sigterm:
            sigterm.arm()
        if sigterm.is_dying():
            self.hold_producers()
        elif exits.are_over():
            self.write_through()

    def _time_to_flush(self, deadline: float) -> float:
        return 0 if self.closer.finished else deadline - self.state.clock()

    def _shut_windows(self) -> None:
        self.putter.intake.windows_allowed = False
        self.state.run_soon(self.state.close_window)

    def _want_sigterm(self) -> None:
        if self.state.options.handle_sigterm:
            sigterm.want(self)
            uvicorn_exit.watch()

    def _done(self) -> None:
        lifecycle.forget(self)


def _report(message: str) -> None:
    with suppress(Exception):  # stderr may be closed by now
        print(f"forebay: {message}", file=sys.stderr, flush=True)
