"""The lock that guards a batcher's or a channel's state."""

from __future__ import annotations

import _thread
from collections.abc import Callable
from typing import Any, TypeVar

R = TypeVar("R")


class InterruptSafeLock:
    """A lock that Ctrl-C cannot leave held, and that can tell whether the calling thread holds it.

    Never wait, log or call users' code while holding it. It is always a native lock, even where `threading`
    has been patched to run greenlets. That is safe only because its holder never yields.

    Args:
        repair: Called with the lock held after a step was interrupted, to make the state consistent.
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

    def force_release(self) -> None:
        """Treat the step that this thread interrupted as cut short. It must never resume."""
        self._repair()
        while self.held_here():
            self.lock.release()
