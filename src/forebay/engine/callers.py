"""Calls users' code, plain or async, from a worker thread or a worker task."""

from __future__ import annotations

import asyncio
import inspect
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from contextvars import Context, ContextVar
from typing import Any, cast

from forebay.errors import Unavailable
from forebay.model.callables import is_async
from forebay.waiting import TaskWaiter, ThreadWaiter, Waiter


class _CurrentJob:
    """Knows which batcher's sink or callback is running in this context. Such code must not wait for it.

    Tasks that the sink starts inherit this, but only for as long as the worker's job lasts.
    """

    def __init__(self) -> None:
        self._job: ContextVar[list[object] | None] = ContextVar("forebay_current_job", default=None)
        self.marker = self._job.get
        """Gives something true inside any batcher's job. It is quicker than `owner`."""

    def owner(self) -> object | None:
        return next(iter(job), None) if (job := self._job.get()) else None

    def begin(self, owner: object) -> list[object]:
        """Clear what this gives when the job ends."""
        self._job.set(job := [owner])
        return job


current_job = _CurrentJob()


def is_interrupt(error: BaseException) -> bool:
    """Whether a signal raised `error` in code that happened to be running, which must not swallow it."""
    if isinstance(error, Exception) or threading.get_native_id() != threading.main_thread().native_id:
        return False
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    if isinstance(error, KeyboardInterrupt) and signal.default_int_handler in handlers:
        return True
    code = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in code for frame, _ in traceback.walk_tb(error.__traceback__))


class Caller:
    """Makes one worker's calls from its thread. It owns the worker's waiter, and needs no lock."""

    def __init__(self, users_loop: Callable[[], asyncio.AbstractEventLoop | None]) -> None:
        self.waiter: Waiter = ThreadWaiter()
        self._users_loop = users_loop
        self._runner: asyncio.Runner | None = None

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        result = function(*args)
        # A plain function can return a coroutine, as `lambda rows: pool.insert(rows)` does.
        return self._finish(result) if result is not None and inspect.isawaitable(result) else result

    async def call_blocking(self, function: Callable[..., Any], *args: Any) -> Any:
        """As `call`, for code that may block."""
        return await self.call(function, *args)

    def must_stop(self, error: BaseException) -> bool:
        """Whether `error` was aimed at the worker, rather than raised by the code that it called."""
        return is_interrupt(error)

    async def sleep(self, seconds: float) -> None:
        await self.waiter.wait(seconds)

    async def yield_to_others(self) -> None:
        """Let others run, between two jobs."""

    def set_timer(self, seconds: float, callback: Callable[[Caller], None]) -> bool:
        """Have `callback` called later, unless a timer is set already. False if there is no loop to do it."""
        return False

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
            self._runner = None

    def _finish(self, result: Awaitable[Any]) -> Any:
        async def wait() -> Any:
            return await result

        loop = self._users_loop()
        if loop is None:
            self._runner = self._runner or asyncio.Runner()
            return self._runner.run(wait())
        if not loop.is_running():
            getattr(result, "close", lambda: None)()
            raise Unavailable("the event loop is not running")
        return asyncio.run_coroutine_threadsafe(wait(), loop).result()


class TaskCaller(Caller):
    """Makes one worker's calls from its task."""

    LONGEST_WITHOUT_YIELDING = 0.002

    def __init__(self) -> None:
        self.waiter = waiter = TaskWaiter()
        self._runner = None
        self._loop = waiter.loop
        self._task = cast("asyncio.Task[None]", asyncio.current_task())
        self._yielded_at = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        result = function(*args)
        return await result if result is not None and inspect.isawaitable(result) else result

    async def call_blocking(self, function: Callable[..., Any], *args: Any) -> Any:
        if is_async(function):
            return await function(*args)
        owner = current_job.owner()

        def call() -> Any:
            current_job.begin(owner)
            return function(*args)

        result = await self.waiter.offload(call)
        return await result if inspect.isawaitable(result) else result

    def set_timer(self, seconds: float, callback: Callable[[Caller], None]) -> bool:
        if self._timer is None:
            self._timer = self._loop.call_later(seconds, self._fire, callback, context=Context())
        return True

    async def sleep(self, seconds: float) -> None:
        self.close()  # an idle worker leaves no timer on the loop
        await self.waiter.wait(seconds)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _fire(self, callback: Callable[[Caller], None]) -> None:
        self._timer = None
        callback(self)

    def must_stop(self, error: BaseException) -> bool:
        if isinstance(error, asyncio.CancelledError):
            return self._task.cancelling() > 0
        if isinstance(error, BaseExceptionGroup) and sys.version_info < (3, 13):
            self._task.uncancel()  # a TaskGroup whose child failed leaves its parent marked as cancelling
        return not self._loop.is_running() if isinstance(error, GeneratorExit) else is_interrupt(error)

    async def yield_to_others(self) -> None:
        if self._task.cancelling():
            raise asyncio.CancelledError  # the sink swallowed the cancellation; the pool replaces the worker
        if self._loop.time() - self._yielded_at > self.LONGEST_WITHOUT_YIELDING:
            await asyncio.sleep(0)
            self._yielded_at = self._loop.time()
