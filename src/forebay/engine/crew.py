"""Starts workers where the sink must run, and replaces those whose event loop has gone."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from contextvars import Context
from functools import partial

from forebay.engine.calling import Caller, TaskCaller, is_async
from forebay.engine.worker import STOPPED, Work
from forebay.waiting import ThreadWaiter, run_blocking, start_thread

REPLACE_AFTER = 0.1


class Member:
    """One worker's place in the crew."""

    __slots__ = ("caller", "runner")

    def __init__(self) -> None:
        self.caller: Caller | None = None
        self.runner: threading.Thread | asyncio.Task[None] | None = None


class Crew:
    """A plain sink gets threads. An async one gets tasks, on the user's loop or else on a private one."""

    def __init__(self, work: Work, finish: Callable[[Caller], Awaitable[None]]) -> None:
        """The last worker to run out of jobs calls `finish`."""
        self.work = work
        self.state = work.state
        self.loop: asyncio.AbstractEventLoop | None = None
        """The event loop of an `AsyncBatcher`, once it is known."""
        self.wait_for_loop = False
        self.short = True
        """Whether `ensure` may have something to do, a closed loop aside."""
        self.stand_in: Caller | None = None
        """Set when no thread can be started. Those who wait then do the work."""
        self.barred = False
        """No thread may be started, unless callers wait on a loop and so cannot stand in."""
        self._finish = finish
        self._async = is_async(work.sink)
        self._members: set[Member] = set()
        self._threads: list[threading.Thread] = []
        self._retired = False

    @property
    def stranded(self) -> bool:
        """The sink can run only on a loop that is not running."""
        return self._async and self.loop is not None and not self.loop.is_running()

    @property
    def shares_this_thread(self) -> bool:
        """A blocking wait here would hold up the workers."""
        return self._async and self.loop is not None and asyncio._get_running_loop() is self.loop

    def use_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        """Note the loop of a caller, and move there if the old one has stopped."""
        if self.loop is None or not self.loop.is_running():
            self.state.run_soon(partial(self._move_to, loop))

    def ensure(self) -> None:
        if self._async and self.wait_for_loop and (self.loop is None or self.loop.is_closed()):
            return
        members: list[Member] = []
        try:
            self.state.run(self._enlist, members)
            self._put_to_work(members)
        except RuntimeError:
            pass  # the loop closed just now
        finally:
            for member in members:
                self.state.run(self._withdraw, member)
        if members and not self._members and self.loop is None and self.stand_in is None:
            self.stand_in = self.new_caller()
            if not self.barred:
                self.work.story.say(
                    logging.WARNING, "no thread can start; items leave only while someone waits"
                )

    def new_caller(self) -> Caller:
        return Caller(lambda: self.loop)

    async def stand_in_turn(self) -> float | None:
        """Do one worker's turn on this thread."""
        caller = self.new_caller() if self.stand_in is None else self.stand_in
        try:
            pause = await self.work.turn(caller)
        finally:
            self.state.run(self._rest, caller)
        if pause is None and self.state.run(self._claim_finish):
            await self._finish(caller)
            caller.close()
        return pause

    def join(self, seconds: float) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(seconds)

    def _rest(self, caller: Caller) -> None:
        self.state.idle.pop(caller.waiter, None)
        self.work.dispatch.busy.pop(caller.waiter, None)

    def _put_to_work(self, members: list[Member]) -> None:
        """Start them, and leave in the list those that did not start."""
        if not self._async:
            while members and self._start_thread(partial(self._serve_on_thread, members[-1])):
                members.pop()
        elif members and self.loop is not None:
            self.loop.call_soon_threadsafe(self._spawn, members[:], context=Context())
            members.clear()
        elif members and self._start_thread(partial(self._serve_on_private_loop, members[:])):
            members.clear()

    def _start_thread(self, serve: Callable[[], None]) -> bool:
        if self.barred and self.loop is None:
            return False
        if (thread := start_thread(serve, f"forebay-{self.state.options.name}")) is None:
            return False
        self._threads.append(thread)
        self.stand_in = None
        return True

    def _serve_on_thread(self, member: Member) -> None:
        run_blocking(self._serve(member, self.new_caller()))

    def _serve_on_private_loop(self, members: list[Member]) -> None:
        async def serve_all() -> None:
            await asyncio.gather(*(self._serve_as_task(member) for member in members))

        asyncio.run(serve_all())

    def _spawn(self, members: list[Member]) -> None:
        for member in members:
            name = f"forebay-{self.state.options.name}"
            member.runner = asyncio.create_task(self._serve_as_task(member), name=name, context=Context())
            # If its loop closes under it, the next loop or the exit hook takes over, so that is no news.
            member.runner._log_destroy_pending = False  # type: ignore[attr-defined]
            # A task that is cancelled before its first step runs none of its own code.
            member.runner.add_done_callback(partial(self._task_done, member))

    def _task_done(self, member: Member, task: object) -> None:
        if member.caller is None or self.short:
            self.state.run_soon(partial(self._leave, member))
            # Not at once, since a cancelled worker most often means that the loop is about to end.
            asyncio.get_running_loop().call_later(REPLACE_AFTER, self._replace)

    def _replace(self) -> None:
        if self.state.held or self.state.backlog.count or self.state.phase == "draining":
            self.ensure()

    async def _serve_as_task(self, member: Member) -> None:
        await self._serve(member, TaskCaller())

    async def _serve(self, member: Member, caller: Caller) -> None:
        state = self.state
        if state.is_here():
            state.run(setattr, member, "caller", caller)
        # Under gevent a worker outlives a fork, and must leave the parent's items alone.
        while member in self._members and state.is_here():
            try:
                pause = await self.work.turn(caller)
                if pause is None:
                    if state.run(self._retire, member):
                        await self._finish(caller)
                    break
                await (caller.waiter.wait(pause) if pause else caller.breathe())
            except GeneratorExit:
                raise
            except BaseException:
                state.run(self._leave, member)
                raise
        caller.close()

    # Steps under the lock.

    def _enlist(self, members: list[Member]) -> None:
        while not self._retired and len(self._members) < self.state.options.concurrency:
            members.append(Member())
            self._members.add(members[-1])
        self.state.workers = len(self._members)
        self.short = False

    def _withdraw(self, member: Member) -> None:
        """Its start failed or was interrupted. If it is at work all the same, it stays."""
        if member.caller is None:
            self._leave(member)

    def _leave(self, member: Member) -> None:
        if member in self._members:
            self.short = True
            self._members.discard(member)
            self.state.workers = len(self._members)
            self.state.close_window()  # so that the next put finds out
            if member.caller is not None:
                self.work.dispatch.reclaim(member.caller.waiter, STOPPED)
            self.state.nudge()
            self.state.tell_watchers()

    def _retire(self, member: Member) -> bool:
        self._members.discard(member)
        return self._claim_finish()

    def _claim_finish(self) -> bool:
        self.state.workers = len(self._members)
        last = not self._members and not self._retired
        self._retired |= last
        return last

    def _move_to(self, loop: asyncio.AbstractEventLoop) -> None:
        old, dispatch = self.loop, self.work.dispatch
        if old is loop:
            return
        if old is not None and self._async:
            if old.is_running() or (dispatch.busy and not old.is_closed()):
                return  # a call there may yet finish
            for member in list(self._members):
                self._leave(member)
                if member.caller is not None:
                    member.caller.waiter.wake()
            if dispatch.sink_opens:
                dispatch.sink = "untried"  # what it opened belongs to the old loop
        self.loop, self.short = loop, True


class WorkingWaiter(ThreadWaiter):
    """Does a worker's turn in place of sleeping, for a crew that has no thread."""

    __slots__ = ("_crew",)

    def __init__(self, crew: Crew) -> None:
        super().__init__()
        self._crew = crew

    async def wait(self, seconds: float) -> None:
        if pause := await self._crew.stand_in_turn():
            self.block(min(pause, seconds))
