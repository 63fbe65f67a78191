"""The engines that run in this process, and how they are drained together when it ends.

One batcher's sink or `dead_letters` function may feed another, so they are drained newest first, and again
until none holds anything. Deadlines are moments on the monotonic clock.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from typing import Protocol

from forebay.model.deadlines import DEADLINES
from forebay.model.options import Options
from forebay.model.per_process import on_fork
from forebay.model.stats import Stats


class Managed(Protocol):
    """All that this package may ask of an engine."""

    options: Options
    serial: int
    """Greater for one that was constructed later."""

    def is_here(self) -> bool: ...
    def stats(self) -> Stats: ...

    # Drain.
    def can_drain(self) -> bool:
        """Whether this thread could wait for the workers."""

    def drain(self, deadline: float) -> bool:
        """Flush, with the time limits of `close`. False if items are left."""

    def save_pending(self, deadline: float) -> None:
        """Stay open, but store what is in memory alone as dead letters."""

    def call_after_each_put(self, hook: Callable[[], None] | None) -> None: ...

    # Close.
    def hold_producers(self) -> None:
        """Make every later put block, since the process is about to be killed."""

    def stop_writing(self, deadline: float) -> None:
        """Close, and start saving what is not written by `deadline`."""

    def wait_until_saved(self, deadline: float) -> None: ...

    # Pause.
    def pause(self, change: int) -> None:
        """Add or remove a reason for workers to start no job."""

    def is_busy(self) -> bool:
        """Whether a worker other than the caller is in the middle of a job."""

    # After a fork.
    def after_fork(self) -> None:
        """In the child: leave the parent's items and files alone."""

    def start_threads(self) -> None:
        """Start the threads that were not allowed before."""


_running: dict[Managed, None] = {}
_inherited: list[Managed] = []
"""A parent's engines. Collecting them could close its connections."""


def add(engine: Managed) -> None:
    _running[engine] = None


def remove(engine: Managed) -> None:
    _running.pop(engine, None)


def running() -> list[Managed]:
    """Newest first, since a batcher that feeds another is usually made after it."""
    return sorted((engine for engine in list(_running) if engine.is_here()), key=lambda each: -each.serial)


def drain_all(deadline: float = math.inf) -> list[Managed]:
    """Flush them all, and give those that could not be flushed."""
    stuck: dict[Managed, None] = {}
    rounds = 0
    # No chain of batchers is longer than this, and a daemon thread may never stop putting.
    while rounds < len(engines := running()):
        busy = [engine for engine in engines if engine not in stuck and engine.stats().pending]
        if not busy:
            break
        for engine in busy:
            engine.drain(-math.inf)  # only to start them all, so that they share the time
        stuck |= {engine: None for engine in busy if not engine.drain(deadline)}
        rounds += 1
    return list(stuck)


def flush_or_save_all(deadline: float = math.inf) -> None:
    """Leave no item in memory alone: flush them all, and close those that fail, to save what they hold."""
    if stuck := drain_all(deadline):
        close(stuck, deadline)
        drain_all(deadline + DEADLINES.last_write)


def close_all(deadline: float = math.inf) -> None:
    flush_or_save_all(deadline)
    while engines := running():
        close(engines, deadline, grace=DEADLINES.last_write)


def terminate(seconds: float) -> None:
    """Write for up to `seconds`, then save all that can be saved before the process is killed."""
    deadline = time.monotonic() + seconds
    # Saving gives up the GIL at each statement, and a busy main thread would keep it for 5 ms each time.
    sys.setswitchinterval(0.0001)
    for engine in running():
        engine.hold_producers()
    close_all(deadline)


def close(engines: list[Managed], deadline: float = math.inf, grace: float = 0) -> None:
    """Stop them one by one, while they all save at once. `grace` is more time to write, but not to save."""
    for engine in engines:
        engine.stop_writing(deadline + grace)
    for engine in engines:
        engine.wait_until_saved(deadline + DEADLINES.saving)
        remove(engine)


def _after_fork() -> None:
    for engine in list(_running):
        engine.after_fork()
        _inherited.append(engine)
    _running.clear()


on_fork(in_child=_after_fork)
