"""A waiter for a thread and a waiter for a task, behind one interface."""

from __future__ import annotations

import asyncio
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from forebay.model.checks import check_seconds
from forebay.waiting.threads import start_thread

R = TypeVar("R")

FOREVER = math.inf
_LONGEST_WAIT = 86_400.0  # locks and selectors overflow on huge timeouts


def seconds_allowed(timeout: float | None) -> float:
    """Check a caller's timeout, in which None means for ever."""
    if timeout is None:
        return FOREVER
    if type(timeout) is not float or not timeout >= 0:
        check_seconds("timeout", timeout)
    return timeout


class Waiter:
    """Lets one thread or task sleep until it is woken. A wake-up that comes early is remembered."""

    __slots__ = ()

    @property
    def owner(self) -> int:
        """Tells the thread or task that waits from all others. Ask it from that thread or task."""
        raise NotImplementedError

    async def wait(self, seconds: float) -> None:
        """Return when woken or after `seconds`. It may return sooner, so always look again."""
        raise NotImplementedError

    def wake(self) -> bool:
        """Wake it, from any thread or a signal handler. False if it can never run again."""
        raise NotImplementedError

    async def offload(self, work: Callable[[], R]) -> R:
        """Run blocking `work` where it holds up no event loop."""
        return work()


class ThreadWaiter(Waiter):
    __slots__ = ("_asleep", "_thread")

    def __init__(self) -> None:
        # Looked up on each use, so that a library which patches `threading` later is obeyed.
        self._thread = threading.get_ident()
        self._asleep = threading.Lock()
        self._asleep.acquire()

    @property
    def owner(self) -> int:
        return self._thread

    def block(self, seconds: float) -> None:
        self._asleep.acquire(True, -1 if seconds == FOREVER else min(max(seconds, 0), _LONGEST_WAIT))

    async def wait(self, seconds: float) -> None:
        self.block(seconds)

    def wake(self) -> bool:
        try:  # noqa: SIM105 - this is a hot path
            self._asleep.release()
        except RuntimeError:
            pass  # already woken
        return True


class TaskWaiter(Waiter):
    __slots__ = ("_future", "_timer", "_woken", "loop")

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._future: asyncio.Future[None] | None = None
        self._timer: _SharedTimer | None = None
        self._woken = False

    @property
    def owner(self) -> int:
        return id(asyncio.current_task(self.loop))

    async def wait(self, seconds: float) -> None:
        if self._woken:
            self._woken = False
            return
        try:
            await self.begin_wait(seconds)
        finally:
            self.end_wait()

    def begin_wait(self, seconds: float) -> asyncio.Future[None]:
        """The first half of `wait`, for a caller that cannot spare a coroutine. Await it, then `end_wait`."""
        loop = self.loop
        future: asyncio.Future[None] = asyncio.Future(loop=loop)
        self._future = future
        timer = _latest_timer[0]()
        if (
            timer is None
            or not -0.001 < seconds - timer.seconds < 0.5
            or timer.loop is not loop
            or not timer.waiters
        ):
            timer = _SharedTimer(loop, seconds)
        timer.waiters[self] = None
        self._timer = timer
        return future

    def end_wait(self) -> None:
        self._future, self._woken = None, False
        if (timer := self._timer) is not None:
            self._timer = None
            del timer.waiters[self]
            if not timer.waiters and timer.handle is not None:
                timer.handle.cancel()

    def wake(self) -> bool:
        return _wake_on_loop(self.loop, [self])

    async def offload(self, work: Callable[[], R]) -> R:
        # Not the loop's executor: it refuses work at exit, and a call that hangs there holds up the exit.
        outcome: Future[R] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)
            self.wake()

        if start_thread(run, "forebay-offload") is None:
            return work()
        while not outcome.done():
            await self.wait(FOREVER)
        return outcome.result()


class _SharedTimer:
    """One timer for the tasks whose long waits end at about the same time, since a timer for each is slow.

    It fires when the first of those waits ends. Whoever joined later wakes early, and waits again.
    """

    __slots__ = ("__weakref__", "handle", "loop", "seconds", "waiters")

    def __init__(self, loop: asyncio.AbstractEventLoop, seconds: float) -> None:
        self.loop, self.seconds = loop, seconds
        self.waiters: dict[TaskWaiter, None] = {}
        self.handle = None if seconds == FOREVER else loop.call_later(min(seconds, _LONGEST_WAIT), self._fire)
        if 2 < seconds < FOREVER:
            _latest_timer[0] = weakref.ref(self)

    def _fire(self) -> None:
        self.seconds = math.nan  # so that nobody joins it
        _wake_tasks(self.waiters)


_latest_timer: list[Callable[[], _SharedTimer | None]] = [lambda: None]


def _wake_tasks(waiters: Iterable[TaskWaiter]) -> None:
    for waiter in waiters:
        waiter._woken = True
        if (future := waiter._future) is not None and not future.done():
            future.set_result(None)


def _wake_on_loop(loop: asyncio.AbstractEventLoop, waiters: list[TaskWaiter]) -> bool:
    # Outside a task this may be a signal handler, and then the loop is asleep and must be woken too.
    if asyncio._get_running_loop() is loop and asyncio.current_task(loop) is not None:
        _wake_tasks(waiters)
        return True
    try:
        loop.call_soon_threadsafe(_wake_tasks, waiters)
    except RuntimeError:
        return False  # the loop is closed
    return True


def wake_all(waiters: Iterable[Waiter]) -> None:
    """Wake many, at the price of one system call for each event loop."""
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[TaskWaiter]] = defaultdict(list)
    for waiter in waiters:
        if type(waiter) is TaskWaiter:
            by_loop[waiter.loop].append(waiter)
        else:
            waiter.wake()
    for loop, group in by_loop.items():
        _wake_on_loop(loop, group)


def run_blocking(operation: Coroutine[Any, Any, R]) -> R:
    """Run to its end an operation that waits only through `ThreadWaiter`s."""
    try:
        operation.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    finally:
        operation.close()
    raise RuntimeError("a blocking operation tried to suspend")
