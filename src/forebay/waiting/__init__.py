"""Waiting, written once for threads and for asyncio.

Code that may have to wait is an `async def` that takes a `Waiter`. With a `TaskWaiter` it is awaited as
usual. A `ThreadWaiter` blocks instead of suspending, so `run_blocking` runs the same code with no loop.

A wake-up is only a hint to look again. Nothing is handed over with it, so a waiter that is cancelled or
times out just after one has taken nothing, and need only pass the hint on.
"""

from __future__ import annotations

import _thread
import asyncio
import math
import os
import signal
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextvars import Context
from operator import indexOf
from typing import Any, TypeVar

from forebay.model.options import check_seconds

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


def start_thread(work: Callable[[], object], name: str) -> threading.Thread | None:
    """Run `work` on a daemon thread with no context variables set. None if no thread can be started."""
    if sys.is_finalizing():
        return None  # it would never run, and on Python 3.11 `start` would wait for it
    pid = os.getpid()

    def run() -> None:
        if "uwsgi" in sys.modules and "gevent" not in sys.modules:
            # Its handlers run the exit hooks on the thread that takes the signal, and wait for this one.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP, signal.SIGINT, signal.SIGTERM])
        Context().run(work)
        if os.getpid() != pid and "gevent" in sys.modules:
            threading.Event().wait()  # a fork copied this greenlet, and `threading` would fail to end it

    thread = threading.Thread(target=run, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


class Waiter:
    """Lets one thread or task sleep until it is woken. A wake-up that comes early is remembered."""

    __slots__ = ("owner",)
    owner: int
    """Tells the thread or task that waits from all others."""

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
    __slots__ = ("_asleep",)

    def __init__(self) -> None:
        # Looked up on each use, so that gevent's patches apply whenever they were made.
        self.owner = threading.get_ident()
        self._asleep = threading.Lock()
        self._asleep.acquire()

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
    __slots__ = ("_future", "_woken", "loop")

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.owner = id(asyncio.current_task(self.loop))
        self._future: asyncio.Future[None] | None = None
        self._woken = False

    async def wait(self, seconds: float) -> None:
        if self._woken:
            self._woken = False
            return
        self._future = self.loop.create_future()
        alarm = None if seconds == FOREVER else _Alarm.set(self, seconds)
        try:
            await self._future
        finally:
            self._future, self._woken = None, False
            if alarm is not None:
                alarm.clear(self)

    def wake(self) -> bool:
        return _ring_on(self.loop, [self])

    def _ring(self) -> None:
        self._woken = True
        if self._future is not None and not self._future.done():
            self._future.set_result(None)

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


class _Alarm:
    """One timer for the tasks whose long waits end at about the same time, since a timer each is dear.

    It rings up to a second early, and whoever still waits then sets an exact one.
    """

    __slots__ = ("__weakref__", "_loop", "_timer", "_waiters", "_when")

    def __init__(self, loop: asyncio.AbstractEventLoop, when: float) -> None:
        self._loop, self._when = loop, when
        self._waiters: dict[TaskWaiter, None] = {}
        self._timer = loop.call_at(when, _ring_all, self._waiters)

    @classmethod
    def set(cls, waiter: TaskWaiter, seconds: float) -> _Alarm:
        loop = waiter.loop
        when = loop.time() + (seconds if seconds < _LONGEST_WAIT else _LONGEST_WAIT)
        alarm = _latest_alarm[0]() if seconds > 2 else None
        if alarm is None or alarm._loop is not loop or not alarm._waiters or not 0 <= when - alarm._when < 1:
            alarm = cls(loop, when)
            _latest_alarm[0] = weakref.ref(alarm)
        alarm._waiters[waiter] = None
        return alarm

    def clear(self, waiter: TaskWaiter) -> None:
        del self._waiters[waiter]
        if not self._waiters:
            self._timer.cancel()


_latest_alarm: list[Callable[[], _Alarm | None]] = [lambda: None]


def _ring_all(waiters: Iterable[TaskWaiter]) -> None:
    for waiter in waiters:
        waiter._ring()


def _ring_on(loop: asyncio.AbstractEventLoop, waiters: list[TaskWaiter]) -> bool:
    # Outside a task this may be a signal handler, and then the loop is asleep and must be woken too.
    if asyncio._get_running_loop() is loop and asyncio.current_task(loop) is not None:
        _ring_all(waiters)
        return True
    try:
        loop.call_soon_threadsafe(_ring_all, waiters)
    except RuntimeError:
        return False  # the loop is closed
    return True


def wake_all(waiters: Iterable[Waiter]) -> None:
    """Wake many, at the price of one system call for each event loop."""
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[TaskWaiter]] = defaultdict(list)
    for waiter in waiters:
        if isinstance(waiter, TaskWaiter):
            by_loop[waiter.loop].append(waiter)
        else:
            waiter.wake()
    for loop, group in by_loop.items():
        _ring_on(loop, group)


def run_blocking(operation: Coroutine[Any, Any, R]) -> R:
    """Run to its end an operation that waits only through `ThreadWaiter`s."""
    try:
        operation.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    finally:
        operation.close()
    raise RuntimeError("a blocking operation tried to suspend")


class Line:
    """Those who wait for the same thing, in arrival order. Its owner's lock guards it.

    Only the first is woken, and whoever leaves wakes the next if there is more to be had.
    """

    __slots__ = ("_last_served", "waiters")

    def __init__(self) -> None:
        self.waiters: OrderedDict[Waiter, int] = OrderedDict()
        """With the bytes that each waits for, where that matters."""
        self._last_served: int | None = None

    def __len__(self) -> int:
        return len(self.waiters)

    def ahead_of(self, waiter: Waiter | None) -> float:
        """How many places must be left for others before `waiter` takes one.

        A newcomer may take none: it must join. A caller that cannot wait (None) may take what the line does
        not need. So may the one served last, or each item of a busy producer would cost a context switch.
        """
        if not self.waiters or waiter is None:
            return len(self.waiters)
        if waiter in self.waiters:
            return indexOf(self.waiters, waiter)
        return len(self.waiters) if waiter.owner == self._last_served else FOREVER

    def served_caller_last(self) -> bool:
        loop = asyncio._get_running_loop()
        return self._last_served == (id(asyncio.current_task(loop)) if loop else threading.get_ident())

    def join(self, waiter: Waiter, size: int = 0) -> None:
        self.waiters[waiter] = size

    def leave(self, waiter: Waiter, *, served: bool = False) -> None:
        if served:
            self._last_served = waiter.owner
        self.waiters.pop(waiter, None)

    def wake_first(self) -> None:
        while self.waiters and not (first := next(iter(self.waiters))).wake():
            del self.waiters[first]

    def wake_all(self) -> None:
        wake_all(list(self.waiters))


class Guard:
    """A lock that Ctrl-C cannot leave held, and that knows when its own thread has come back for it.

    Never wait, log or call users' code while holding it. It is a native lock even under gevent, which is
    safe for that reason.
    """

    __slots__ = ("_repair", "held_here", "lock")

    def __init__(self, repair: Callable[[], None] = lambda: None) -> None:
        self.lock = _thread.RLock()
        self.held_here: Callable[[], bool] = self.lock._is_owned  # type: ignore[attr-defined]
        """True in a signal handler or destructor that interrupted `run`."""
        self._repair = repair

    def run(self, step: Callable[..., R], *args: Any) -> R:
        """Call `step` under the lock, which this thread must not hold. If it is cut short, repair."""
        lock = self.lock
        try:
            lock.acquire()
            result = step(*args)
            lock.release()
            return result
        except BaseException:
            # An interrupt can land on either side of `acquire` and of `release`, so ask.
            if self.held_here():
                try:
                    self._repair()
                finally:
                    while self.held_here():  # the step may have taken it again
                        lock.release()
            raise

    def break_open(self) -> None:
        """Treat the step that this thread interrupted as cut short. It must never resume."""
        self._repair()
        while self.held_here():
            self.lock.release()
