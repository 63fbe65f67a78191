"""After a fatal signal: drain every batcher, then die of that signal, in time whatever hangs.

The drain runs on a thread of its own, because the code that the signal interrupted may hold a lock, or run
the event loop, that a sink needs. A second thread kills the process when the time is up.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable

from forebay.model.deadlines import DEADLINES
from forebay.model.per_process import PerProcess, this_process
from forebay.process import c_handlers, registry
from forebay.process.gevent import unpatched

_claims = PerProcess[object]()
"""Made by the first signal. It needs no lock, so a signal handler may use it."""
_drained = False


def begin(number: int) -> None:
    """Start the drain and return. Signals after the first change nothing."""
    claim = object()
    if _claims.get(lambda: claim) is claim:
        start_native_thread(_die, number, DEADLINES.sigterm_total)
        if not start_native_thread(_drain_and_die, number):
            _drain_and_die(number)
    elif _drained and not c_handlers.available():  # only a handler can bring back the default action then
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def has_begun() -> bool:
    return _claims.peek() is not None


def wait_if_begun() -> None:
    """Keep a program that ends by itself during the drain from exiting with another status."""
    while has_begun():
        time.sleep(1)


def start_native_thread(work: Callable[..., object], *args: object) -> bool:
    """A real thread even under gevent, since the greenlet that was interrupted may never yield."""
    try:
        unpatched("_thread", "start_new_thread")(work, args)
    except RuntimeError:
        return False
    return True


def _drain_and_die(number: int) -> None:
    try:
        registry.terminate(DEADLINES.sigterm_writing)
    finally:
        _die(number, 0)


def _die(number: int, after: float) -> None:
    global _drained
    sleep = unpatched("time", "sleep")
    sleep(after)
    _drained = True
    c_handlers.set(number, c_handlers.DEFAULT)
    os.kill(this_process().pid, number)
    if not c_handlers.available():
        sleep(1)  # for the main thread to run the handler
    os._exit(128 + number)  # the kernel drops the signal for process 1
