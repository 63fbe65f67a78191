"""One batcher in one process. It builds every part, hands each what it needs, and starts them."""

from __future__ import annotations

import copy
import itertools
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from random import Random

from forebay.engine.callers import current_job
from forebay.engine.core import figures
from forebay.engine.core.draining.flush import Flush
from forebay.engine.core.pending.lifecycle import DRAINING, FINISHED, OPEN, STOPPED
from forebay.engine.dead_letters import DeadLetterWriter
from forebay.engine.durability.spool_manager import SpoolManager
from forebay.engine.host import Host
from forebay.engine.locked_core import LockedCore
from forebay.engine.log import RateLimitedLog, describe_hold
from forebay.engine.loop_end import LoopEnd
from forebay.engine.pool import InlineWaiter, WorkerPool
from forebay.engine.producer import Producer
from forebay.engine.shutdown import Shutdown
from forebay.engine.stall_watch import StallWatch
from forebay.engine.worker import JobRunner
from forebay.errors import StillPending, StorageError
from forebay.model.callables import is_async
from forebay.model.options import Options
from forebay.model.stats import Histograms, Stats
from forebay.model.traits import SinkTraits
from forebay.storage.letters.renaming import former_name_of
from forebay.waiting import InterruptSafeLock, ThreadWaiter, Waiter, run_blocking, seconds_allowed

_serials = itertools.count()


class Engine:
    """Owns the parts, and the lock that lets only one caller start them. Call it without the core's lock.

    Args:
        listeners: Called when it has started, and when it has closed.
        parent: In a forked child, the engine that the parent process used.
    """

    def __init__(
        self,
        sink: SinkTraits,
        options: Options,
        host: Host,
        clock: Callable[[], float],
        random: Random,
        listeners: list[Callable[[], object]],
        parent: Engine | None = None,
    ) -> None:
        self.options = options
        self.serial: int = next(_serials) if parent is None else parent.serial
        self.started = False
        self.core = core = LockedCore(options, clock, random, sink)
        self.is_here = core.is_here
        self._log = log = RateLimitedLog(options.name, clock)
        self._dead_letters = dead_letters = DeadLetterWriter(options, sink, self._stopped)
        self._spool = spool = SpoolManager(core, dead_letters, log, self.stats)
        self._stalls = StallWatch(core, log)
        self._runner = runner = JobRunner(core, spool, dead_letters, log, self._stalls)
        self.producer = Producer(core, spool, log)
        self.pool = WorkerPool(core, runner, log, lambda: self._conclude(core.closing.sink_closed))
        self._shutdown = Shutdown(
            core, self.pool, runner, spool, dead_letters, stats=self.stats, conclude=self._conclude
        )
        self._sink_is_async = is_async(sink.sink)
        self._loop_end = LoopEnd(self._shutdown.drain_as_loop_ends)
        # A sink may hold a resource from its constructor. After a fork, that resource is the parent's.
        self._close_even_if_unused = sink.close is not None and sink.open is None and parent is None
        self._former_name = former_name_of(options.name, sink)
        self._host = host
        self._listeners = listeners
        self._starting = InterruptSafeLock(self._after_interrupted_start)
        self._starter = 0
        """The last thread to hold that lock, which by itself cannot tell greenlets apart."""
        if parent is not None and parent.core.state.phase is not OPEN:
            self.stop_accepting()
        if not host.forks_run_hooks():  # nothing would close a window that a child inherits
            core.run(core.admission.forbid_windows)
        host.created(self)

    def start(self) -> None:
        """Start whatever is not running. It costs little when all is."""
        if self.core.lock.held_here() or self._starting.held_here():
            return  # the interrupted call, or the next one, does the starting
        if not self.started and self.core.state.phase is OPEN:
            try:
                self._starting.run(self._as_starter, self._open)
            finally:
                self._finish_if_unused()  # a `close` during the start leaves its work to the starter
            self._tell_listeners()
            if self.started:
                self._host.started(self)
                self.producer.flush_after_put()
        if self.started:
            self._starting.run(self._as_starter, self.pool.ensure)
            if self._sink_is_async and self.pool.loop is not None and not self._stopped():
                self._loop_end.watch(self.pool.loop)

    async def wait_until_recovered(self, waiter: Waiter) -> None:
        """Wait until all that earlier processes left in `dir` has been counted."""
        state = self.core.state
        if state.backlog.counting and not self._cannot_wait():
            await self.core.wait_until(waiter, lambda: not state.backlog.counting, lambda: math.inf)

    def new_waiter(self) -> Waiter:
        """A waiter for a blocking call."""
        return ThreadWaiter() if self.pool.inline_worker is None else InlineWaiter(self.pool)

    def stats(self) -> Stats:
        core, state, spool = self.core, self.core.state, self._spool.spool

        def read(accepted: int) -> Stats:
            return figures.stats(
                core.scheduler,
                core.clock(),
                accepted=accepted,
                disk_bytes=0 if spool is None else spool.size,
                worker_alive=self.pool.alive,
            )

        def gather_and_read() -> Stats:
            state.gather()
            return read(state.counters.accepted)

        if core.lock.held_here():
            return read(state.implied_accepted())
        stats = core.run(gather_and_read)
        if stats.suspects and (hold := core.run_now(figures.hold, core.scheduler)):
            return replace(stats, holding=describe_hold(hold))
        return stats

    def histograms(self) -> Histograms:
        return self.core.run(lambda: copy.deepcopy(self.core.state.counters.histograms))

    def stored_dead_letters(self) -> int:
        return self._dead_letters.count_stored()

    def stop_accepting(self) -> None:
        self.core.run_soon(self.core.closing.stop_intake)

    async def flush(self, waiter: Waiter, timeout: float | None) -> Stats:
        core = self.core
        deadline = core.clock() + seconds_allowed(timeout)
        if self._cannot_wait():
            core.run_soon(Flush, core.results)
            raise StillPending("flush cannot wait inside the batcher's own sink or calls", stats=self.stats())
        flush = core.run(Flush, core.results)
        done = await core.wait_until(
            waiter, flush.is_done, lambda: -math.inf if self._finished() else deadline, flush.next_goal
        )
        if not done:
            stats = self.stats()
            raise StillPending(
                f"{stats.pending} items are pending, and health is {stats.health!r}", stats=stats
            )
        await self._spool.free_space(waiter)
        self.producer.flush_after_put()
        return self.stats()

    def begin_close(self) -> None:
        """Stop intake, and let the workers drain and close the sink. Any code may call it, at any time."""
        if not self.is_here():
            return
        self.core.run_soon(self.core.closing.begin, self.core.clock())
        self._finish_if_unused()
        if self.started:
            self.pool.stop_expecting_loop()
            self.start()

    async def close(self, waiter: Waiter, timeout: float | None) -> Stats:
        """Wait for what `begin_close` began."""
        deadline = self.core.clock() + seconds_allowed(timeout)
        if self.core.lock.held_here():
            self._host.close_interrupted(self, self.core.lock, deadline)
        if self._cannot_wait():
            return self.stats()  # the drain goes on as soon as the caller has returned
        try:
            return await self._shutdown.close(waiter, deadline, unconditional=timeout is not None)
        finally:
            if self._stopped():
                self._host.close_returned(self)
                self._tell_listeners()

    def abandon(self) -> None:
        """The batcher has been garbage-collected, so nobody is left to close it."""
        if self.started and self.is_here():
            self.core.run_soon(self.core.closing.begin, self.core.clock())

    # What the host asks of an engine. `forebay.process.registry.Managed` describes each method.

    def can_drain(self) -> bool:
        pool = self.pool
        return not (self._cannot_wait() or pool.shares_this_thread or pool.loop_stopped or self._finished())

    def drain(self, deadline: float) -> bool:
        if self._cannot_wait() or self.pool.shares_this_thread:
            return False
        self.pool.stop_expecting_loop()
        self.start()
        drained = run_blocking(self._shutdown.drain(self.new_waiter(), deadline))
        if self._host.threads_allowed() != "all":  # no spool thread removes the finished parts
            with suppress(OSError, StorageError):  # the next start removes what is left
                self._spool.remove_finished()
        return drained

    def save_pending(self, deadline: float) -> None:
        if self.options.dir is None and not self._cannot_wait():
            run_blocking(self._shutdown.save_pending(deadline))

    def stop_writing(self, deadline: float) -> None:
        self.begin_close()
        if not self.core.lock.held_here():
            run_blocking(self._shutdown.stop_writing_at_exit(self.new_waiter(), deadline))

    def wait_until_saved(self, deadline: float) -> None:
        if not self.core.lock.held_here():
            run_blocking(self._shutdown.report_at_exit(self.new_waiter(), deadline))
            self._tell_listeners()

    def pause(self, change: int) -> None:
        self.core.run_soon(self.core.scheduler.pause, change)

    def is_busy(self) -> bool:
        return len(self.core.scheduler.running) > (current_job.owner() is self.core)

    def after_fork(self) -> None:
        self.core.state.forget_window()
        self._spool.after_fork()

    def hold_producers(self) -> None:
        self.core.closing.note_sigterm()
        self.core.run_soon(self.core.admission.forbid_windows)

    def call_after_each_put(self, hook: Callable[[], None] | None) -> None:
        self.producer.set_after_put(hook)
        self.core.run_soon(self.core.admission.forbid_windows)

    def start_threads(self) -> None:
        self.pool.allow_threads(True)
        self._spool.start_threads()
        self._stalls.allow_thread()
        self.start()
        self._tell_listeners()

    def _as_starter(self, step: Callable[[], None]) -> None:
        self._starter = threading.get_ident()
        step()

    def _cannot_wait(self) -> bool:
        """Also true in a signal handler that keeps the workers from being started."""
        return self.producer.cannot_wait() or (
            self._starting.held_here() and self._starter == threading.get_ident()
        )

    def _open(self) -> None:
        if self.started or self.core.state.phase is not OPEN:
            return
        threads = self._host.threads_allowed()
        self._spool.open(self._former_name, use_threads=threads == "all")
        self._dead_letters.adopt_former(self._log)
        self._dead_letters.log_stored(self._log)
        self.pool.allow_threads(threads != "none")
        if threads == "all":
            self._spool.start_threads()
            self._stalls.allow_thread()
        self._host.starting(self)
        self.started = True

    def _after_interrupted_start(self) -> None:
        if self.core.lock.held_here():  # Ctrl-C can defeat the spool's plain `with` on this lock
            self.core.lock.force_release()

    def _finish_if_unused(self) -> None:
        """Finish a close that finds nothing started. If a start is under way, that does it."""
        if self.started or self.core.state.phase is not DRAINING or self._starting.held_here():
            return
        if self._starting.lock.acquire(blocking=False):
            self._starting.lock.release()  # intake has stopped, so no later start does anything
            if self._close_even_if_unused:
                self.started = True
            elif not self.started:
                self._conclude(self.core.closing.sink_closed)

    def _conclude(self, last_operation: Callable[[], None]) -> None:
        def run_and_tell_host() -> None:
            last_operation()
            if self._finished():
                self._host.finished(self)

        self._stalls.stop()
        self._loop_end.stop()
        counters = self.core.state.counters
        if not self.core.sink.answers_callers:  # the callers of `batched` have each been given their error
            if counters.dead:
                self._log.dead(counters.dead, self._dead_letters.where, last=True)
            self._log.dropped(counters.dropped, last=True)
        self._log.out_of_order(self.core.scheduler.searches.out_of_order, last=True)
        self.core.run_soon(run_and_tell_host)

    def _stopped(self) -> bool:
        return self.core.state.phase in STOPPED

    def _finished(self) -> bool:
        return self.core.state.phase in FINISHED

    def _tell_listeners(self) -> None:
        for listener in self._listeners[:]:
            with suppress(Exception):
                listener()
