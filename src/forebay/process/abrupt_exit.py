"""Finishes a `close` that a signal handler could not wait for, if that handler goes on to end the process.

The call that the signal interrupted holds the batcher's lock, so the drain must wait for the handler to
end. One that ends in `os._exit` or a fatal signal would lose the items that it meant to save. But then the
interrupted call never resumes, so its lock can be taken from it. Only a profile function sees that coming.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable

from forebay.waiting import InterruptSafeLock


def close_before(lock: InterruptSafeLock, close: Callable[[], None]) -> None:
    """Call `close` if this thread is about to end the process while it still holds `lock`."""

    def watch(frame: object, event: str, function: object) -> None:
        if not lock.held_here():
            sys.setprofile(None)
        elif event == "c_call" and _ends_the_process(function):
            sys.setprofile(None)
            lock.force_release()
            close()

    if sys.getprofile() is None:
        sys.setprofile(watch)


def _ends_the_process(function: object) -> bool:
    if function in (os.kill, os.killpg, signal.raise_signal):  # their arguments cannot be seen
        return signal.SIG_DFL in map(signal.getsignal, (signal.SIGTERM, signal.SIGHUP, signal.SIGINT))
    return function is os._exit
