"""Starts workers where the sink must run, and replaces those whose event loop has gone.

A plain sink gets threads. An async sink gets tasks, on the user's event loop or else on a private one. Where
no thread can be started, an *inline worker* does the jobs on the thread of whoever is waiting.

What must stay true: there are at most `concurrency` workers, a job whose worker is gone is given back to the
core, and exactly one worker closes the sink.
"""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable
from contextvars import Context
from functools import partial

from forebay.engine.callers import Caller, TaskCaller
from forebay.engine.core.pending.lifecycle import DRAINING
from forebay.engine.locked_core import LockedCore
from forebay.engine.log import RateLimitedLog
from forebay.engine.worker import WORKER_STOPPED, JobRunner
from forebay.model.callables import is_async
from forebay.waiting import ThreadWaiter, run_blocking, start_thread

REPLACE_AFTER = 0.1


class Worker:
    """One thread or task of the pool."""

    __slots__ = ("caller", "task")

    def __init__(self) -> None:
        self.caller: Caller | None = None
        self.task: asyncio.Task[None] | None = None


class WorkerPool:
    """Owns the workers' threads and tasks, and guards its list of them with the engine's lock.

    Call it without the lock.
    """

    def __init__(
        self,
        core: LockedCore,
        runner: JobRunner,
        log: RateLimitedLog,
        closed: Callable[[], None],
    ) -> None:
        """`closed` is called once the last worker has closed the sink."""
        self.loop: asyncio.AbstractEventLoop | None = None
        """The event loop of an `AsyncBatcher`, once it is known."""
        self.needs_workers = True
        """Whether `ensure` may have something to do, a closed loop aside."""
        self.inline_worker: Caller | None = None
        """Set when no thread can be started. Those who wait then do the jobs."""
        self._core = core
        self._runner = runner
        self._log = log
        self._closed = closed
        self._async = is_async(core.sink.sink)
        self._sink_opens = core.sink.open is not None
        self._wait_for_loop = False
        self._threads_allowed = True
        self._workers: set[Worker] = set()
        self._threads: list[threading.Thread] = []
        self._sink_closing = False

    @property
    def alive(self) -> bool:
        return bool(self._workers) or (self.inline_worker is not None and not self._sink_closing)

    @property
    def loop_stopped(self) -> bool:
        """The sink can run only on a loop that is not running."""
        return self._async and self.loop is not None and not self.loop.is_running()

    @property
    def shares_this_thread(self) -> bool:
        """A blocking wait here would hold up the workers."""
        return self._async and self.loop is not None and asyncio._get_running_loop() is self.loop

    def expect_loop(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """Run an async sink on the user's event loop, which is `loop` or one that is not known yet."""
        self.loop, self._wait_for_loop = loop, True

    def stop_expecting_loop(self) -> None:
        """If no loop has come by now, an async sink runs on a private one."""
        self._wait_for_loop &= self.loop is not None

    def allow_threads(self, allowed: bool) -> None:
        """Even if not allowed, threads start for callers on an event loop, who cannot do the jobs inline."""
        if allowed and self.inline_worker is not None and self._sink_opens:
            self._core.run(self._core.scheduler.reopen_sink)
        self._threads_allowed = allowed

    def work_inline(self) -> None:
        """Start no worker, ever."""
        self.inline_worker, self.needs_workers = self.inline_worker or self.new_caller(), False

    def use_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        """Note the loop of a caller, and move there if the old one has stopped."""
        if self.loop is None or not self.loop.is_running():
            self._core.run_soon(partial(self._move_to, loop))

    def ensure(self) -> None:
        if self._async and self._wait_for_loop and (self.loop is None or self.loop.is_closed()):
            return
        workers: list[Worker] = []
        try:
            self._core.run(self._add_workers, workers)
            self._start_all(workers)
        except RuntimeError:
            pass  # the loop closed just now
        finally:
            for worker in workers:
                self._core.run(self._remove_unless_running, worker)
        if workers and not self._workers and self.loop is None and self.inline_worker is None:
            self.inline_worker = self.new_caller()
            if self._threads_allowed:
                self._log.write(logging.WARNING, "no thread can start; items leave only while someone waits")

    def new_caller(self) -> Caller:
        return Caller(lambda: self.loop)

    async def run_inline(self) -> float | None:
        """As `JobRunner.run_next`, on this thread."""
        caller = self.new_caller() if self.inline_worker is None else self.inline_worker
        try:
            pause = await self._runner.run_next(caller)
        finally:
            self._core.run(self._core.scheduler.forget_worker, caller.waiter)
        if pause is None and self._core.run(self._is_last):
            await self._finish(caller)
            caller.close()
        return pause

    async def cancel_tasks(self) -> None:
        """End the workers of a loop that is about to close. Call it on that loop."""
        if tasks := [worker.task for worker in list(self._workers) if worker.task and worker.task.cancel()]:
            await asyncio.wait(tasks, timeout=REPLACE_AFTER)

    def join(self, seconds: float) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(seconds)

    async def _finish(self, caller: Caller) -> None:
        try:
            await self._runner.close_sink(caller)
        finally:
            self._closed()

    def _start_all(self, workers: list[Worker]) -> None:
        """Start them, and leave in the list those that did not start."""
        if not self._async:
            while workers and self._start_thread(partial(self._serve_on_thread, workers[-1])):
                workers.pop()
        elif workers and self.loop is not None:
            self.loop.call_soon_threadsafe(self._spawn, workers[:], context=Context())
            workers.clear()
        elif workers and self._start_thread(partial(self._serve_on_private_loop, workers[:])):
            workers.clear()

    def _start_thread(self, serve: Callable[[], None]) -> bool:
        if not self._threads_allowed and self.loop is None:
            return False
        if (thread := start_thread(serve, f"forebay-{self._core.options.name}")) is None:
            return False
        self._threads.append(thread)
        self.inline_worker = None
        return True

    def _serve_on_thread(self, worker: Worker) -> None:
        run_blocking(self._serve(worker, self.new_caller()))

    def _serve_on_private_loop(self, workers: list[Worker]) -> None:
        async def serve_all() -> None:
            await asyncio.gather(*(self._serve_as_task(worker) for worker in workers))

        asyncio.run(serve_all())

    def _spawn(self, workers: list[Worker]) -> None:
        for worker in workers:
            name = f"forebay-{self._core.options.name}"
            # Stepping the coroutine once avoids a "never awaited" warning if the loop ends before it runs.
            (serving := self._serve_as_task(worker)).send(None)
            worker.task = asyncio.create_task(serving, name=name, context=Context())
            # If the task's loop closes, the next loop or the exit hook takes over, so no warning is needed.
            worker.task._log_destroy_pending = False  # type: ignore[attr-defined]
            # A task that is cancelled before its first step runs none of its own code.
            worker.task.add_done_callback(partial(self._task_done, worker))

    def _task_done(self, worker: Worker, task: object) -> None:
        if worker.caller is None or self.needs_workers:
            self._core.run_soon(partial(self._remove, worker))
            # The replacement waits, since a cancelled worker most often means that the loop is ending.
            asyncio.get_running_loop().call_later(REPLACE_AFTER, self._replace)

    def _replace(self) -> None:
        if self._core.state.pending or self._core.state.phase is DRAINING:
            self.ensure()

    async def _serve_as_task(self, worker: Worker) -> None:
        await asyncio.sleep(0)  # `_spawn` steps the coroutine this far, outside its task
        await self._serve(worker, TaskCaller())

    async def _serve(self, worker: Worker, caller: Caller) -> None:
        core = self._core
        if core.is_here():
            core.run(self._note_running, worker, caller)
        # A worker that is a greenlet outlives a fork, and must leave the parent's items alone.
        while worker in self._workers and core.is_here():
            try:
                pause = await self._runner.run_next(caller)
                if pause is None:
                    if core.run(self._remove_finished, worker):
                        await self._finish(caller)
                    break
                await (caller.sleep(pause) if pause else caller.yield_to_others())
            except GeneratorExit:
                raise
            except BaseException:
                core.run(self._remove, worker)
                raise
        caller.close()

    # Steps under the lock.

    def _add_workers(self, workers: list[Worker]) -> None:
        while not self._sink_closing and len(self._workers) < self._core.options.concurrency:
            workers.append(Worker())
            self._workers.add(workers[-1])
        self.needs_workers = False

    def _note_running(self, worker: Worker, caller: Caller) -> None:
        worker.caller = caller

    def _remove_unless_running(self, worker: Worker) -> None:
        """Its start failed or was interrupted. If it is running all the same, it stays."""
        if worker.caller is None:
            self._remove(worker)

    def _remove(self, worker: Worker) -> None:
        if worker in self._workers:
            self.needs_workers = True
            self._workers.discard(worker)
            self._core.state.close_window()  # so that the next put takes the lock and starts a worker
            if worker.caller is not None:
                self._core.results.worker_stopped(worker.caller.waiter, WORKER_STOPPED, self._core.clock())
            self._core.state.wake_worker()
            self._core.state.wake_watchers()

    def _remove_finished(self, worker: Worker) -> bool:
        self._workers.discard(worker)
        return self._is_last()

    def _is_last(self) -> bool:
        last = not self._workers and not self._sink_closing
        self._sink_closing |= last
        return last

    def _move_to(self, loop: asyncio.AbstractEventLoop) -> None:
        old, scheduler = self.loop, self._core.scheduler
        if old is loop:
            return
        if old is not None and self._async:
            # A call on a stopped loop may yet finish. But `batched` may repeat calls, and its callers wait.
            keeps_call = scheduler.running and not (old.is_closed() or self._core.sink.answers_callers)
            if old.is_running() or keeps_call:
                return
            for worker in list(self._workers):
                self._remove(worker)
                if worker.caller is not None:
                    worker.caller.waiter.wake()
            if self._sink_opens:
                scheduler.reopen_sink()
        self.loop, self.needs_workers = loop, True


class InlineWaiter(ThreadWaiter):
    """Does a job in place of sleeping, for a pool that has no thread."""

    __slots__ = ("_pool",)

    def __init__(self, pool: WorkerPool) -> None:
        super().__init__()
        self._pool = pool

    async def wait(self, seconds: float) -> None:
        if pause := await self._pool.run_inline():
            self.block(min(pause, seconds))
