"""An `asyncio.TaskGroup` with a limit, so that "take one, spawn one" cannot defeat a bounded queue."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from types import TracebackType
from typing import Any, Literal, ParamSpec, Self, TypeAlias, TypeVar, get_args

from forebay.channels import ExecutorStats, Permit, bounded
from forebay.channels.executor import ShutDown
from forebay.errors import Closed, Full, PutTimeout
from forebay.model.checks import check_choice, check_count, check_seconds

P = ParamSpec("P")
R = TypeVar("R")

Overflow: TypeAlias = Literal["block", "reject"]


class BoundedTaskGroup:
    """Runs at most `limit` tasks at once. Use it with `async with`.

    As in `asyncio.TaskGroup`, leaving the block waits for the tasks, and one that fails cancels the rest.

    Args:
        overflow: What `spawn` does at the limit: "block" waits for room, and "reject" raises `Full`.
        put_timeout: How long "block" waits before `PutTimeout`. By default it waits for as long as the tasks
            take, since an error that left the block would cancel them all.
    """

    def __init__(self, limit: int, overflow: Overflow = "block", *, put_timeout: float | None = None) -> None:
        check_count("limit", limit)
        check_choice("overflow", overflow, get_args(Overflow))
        if put_timeout is not None:
            check_seconds("put_timeout", put_timeout)
        self._limit = limit
        self._put_timeout = put_timeout
        self._slots, self._receiver = bounded(limit, overflow)
        self._group = asyncio.TaskGroup()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._tasks_in_spawn = 0

    async def __aenter__(self) -> Self:
        await self._group.__aenter__()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._receiver:
            await self._group.__aexit__(kind, error, traceback)

    async def spawn(
        self, fn: Callable[P, Coroutine[Any, Any, R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Task[R]:
        """Wait until fewer than `limit` tasks run, then start `fn(*args, **kwargs)` as one.

        If the call is refused or cancelled, `fn` has not been called.

        Raises:
            Full: The policy is "reject", or every task of the group waits in `spawn`, so that none could
                end. Like the others, this error's `item` is the call, as a `partial`.
            PutTimeout: No task ended in time.
            Closed: The group is not open, or is cancelling its tasks. It is a `RuntimeError` too.
        """
        if asyncio.iscoroutine(fn):
            fn.close()
            raise TypeError("spawn takes a function and its arguments; write spawn(fn, x), not spawn(fn(x))")
        call = partial(fn, *args, **kwargs)
        try:
            slot = await self._reserve()
        except Closed:
            raise ShutDown("the task group has finished", call) from None
        except PutTimeout:
            message = f"no task ended in {self._put_timeout:g} s; raise the limit or put_timeout"
            raise PutTimeout(message, call) from None
        except Full:
            raise Full(f"the task group is at its limit of {self._limit}; spawn later", call) from None
        try:
            task = self._start(call)
        except BaseException:
            slot.close()
            raise
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: slot.close())
        return task

    async def _reserve(self) -> Permit[None]:
        from_within = asyncio.current_task() in self._tasks
        if from_within and self._tasks_in_spawn + 1 == self._limit:
            return self._slots.reserve_nowait()  # waiting would be a deadlock
        self._tasks_in_spawn += from_within
        try:
            return await self._slots.areserve(self._put_timeout)
        finally:
            self._tasks_in_spawn -= from_within

    def _start(self, call: Callable[[], Coroutine[Any, Any, R]]) -> asyncio.Task[R]:
        coroutine = call()
        try:
            return self._group.create_task(coroutine)
        except RuntimeError as error:
            coroutine.close()
            raise ShutDown("the task group is not open; spawn inside its `async with`", call) from error

    def stats(self) -> ExecutorStats:
        """The current stats, from any thread."""
        slots = self._slots.stats()
        return ExecutorStats(
            rejected=slots.rejected,
            timed_out=slots.timed_out,
            running=slots.reserved,
            high_watermark=slots.high_watermark,
            send_wait_max=slots.send_wait_max,
            blocked_senders=slots.blocked_senders,
        )
