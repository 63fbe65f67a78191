"""Turns SIGTERM's default, which is death at once, into a drain followed by the same death."""

from __future__ import annotations

import _thread
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from signal import SIGTERM as SIGTERM
from weakref import WeakKeyDictionary

_wanted_by: WeakKeyDictionary[object, Callable[[], None]] = WeakKeyDictionary()
_dying_pids: set[int] = set()


def want(owner: object, drain: Callable[[], None]) -> None:
    """Install the handler if there is none. Only the main thread can."""
    _wanted_by[owner] = drain
    if signal.getsignal(SIGTERM) is signal.SIG_DFL and not _native("getsig"):
        with suppress(ValueError):
            signal.signal(SIGTERM, _handle)


def unwant(owner: object) -> None:
    _wanted_by.pop(owner, None)
    if not _wanted_by and not is_dying() and signal.getsignal(SIGTERM) is _handle:
        with suppress(ValueError):
            signal.signal(SIGTERM, signal.SIG_DFL)


def owner() -> object:
    """The object whose method handles SIGTERM, if it is a method."""
    return getattr(signal.getsignal(SIGTERM), "__self__", None)


def is_dying() -> bool:
    return os.getpid() in _dying_pids


def await_death() -> None:
    """Keep a program that ends by itself during the drain from exiting with another status."""
    while is_dying():
        time.sleep(1)


def _handle(number: int, frame: object) -> None:
    if signal.getsignal(SIGTERM) is not _handle or is_dying():
        return  # a later handler is calling the one that it replaced, or this is a second signal
    drains = set(_wanted_by.values())
    _dying_pids.add(os.getpid())

    def drain_and_die() -> None:
        try:
            for drain in drains:
                drain()
        finally:
            _native("setsig", None)
            os.kill(os.getpid(), SIGTERM)
            os._exit(128 + SIGTERM)  # the kernel drops the signal for process 1

    # Not on this thread: the code that was interrupted may hold a lock, or run the loop, that the sink needs.
    try:
        _thread.start_new_thread(drain_and_die, ())
    except RuntimeError:
        drain_and_die()


def _native(call: str, *args: None) -> int:
    """Get or reset the handler in C. `signal` cannot see one that a host such as uWSGI set after start-up,
    and can reset one only from the main thread."""
    import ctypes

    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, *(ctypes.c_void_p for _ in args))
    return signature((f"PyOS_{call}", ctypes.pythonapi))(SIGTERM, *args) or 0
