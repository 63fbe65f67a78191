"""Turns SIGTERM's default, which is death at once, into a drain followed by the same death.

Only the main thread can install a handler, so the constructor does. But a Python handler is less sure than
the default: it waits for the main thread, which can miss its wake-up or sit in a long C call. So beneath
Python the default stays in force until a batcher starts in this process, and any thread can then `arm` it.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from signal import SIGTERM
from typing import Any
from weakref import WeakSet

from forebay.model.deadlines import DEADLINES
from forebay.process import registry, uwsgi
from forebay.process.gevent import unpatched

_wanted_by: WeakSet[object] = WeakSet()
_pythons_c_handler = 0
_armed_pid: int | None = None
_terminating: dict[int, object] = {}
_drained = False
_pipe: tuple[int, int] | None = None
_readers: dict[int, object] = {}
_forking_threads: set[int] = set()


def install(owner: object) -> None:
    """Install the handler if there is none, and if this is the main thread."""
    global _pythons_c_handler
    _wanted_by.add(owner)
    # `signal` cannot see a handler that was set in C. uWSGI sets one, perhaps only later.
    if signal.getsignal(SIGTERM) is signal.SIG_DFL and not _c_handler() and not uwsgi.is_host():
        with suppress(ValueError):
            signal.signal(SIGTERM, _handle)
            _pythons_c_handler = _c_handler()
            _disarm()
    listen()
    if _armed_pid == os.getpid():
        arm()


def arm() -> None:
    """A batcher has started, so from now on there may be something to drain."""
    global _armed_pid
    _armed_pid = os.getpid()
    if _is_installed() and not _c_handler():
        _set_c_handler(_pythons_c_handler)
    if _pipe is not None and _is_first(_readers):
        _start_thread(_read_signals, _pipe[0])


def uninstall(owner: object) -> None:
    _wanted_by.discard(owner)
    if not _wanted_by and not is_terminating() and _is_installed():
        with suppress(ValueError):
            signal.signal(SIGTERM, signal.SIG_DFL)


def listen() -> None:
    """In a child of `multiprocessing`, have signals announced on a pipe too. Only the main thread can.

    A pool sends one SIGTERM and then waits for ever, just as its workers are contending for a semaphore.
    A signal that lands between two of a worker's waits wakes nobody.
    """
    global _pipe
    if _pipe is not None or not _is_installed() or not _is_multiprocessing_child():
        return
    pipe = os.pipe()
    os.set_blocking(pipe[1], False)
    with suppress(ValueError):
        if (other := signal.set_wakeup_fd(pipe[1], warn_on_full_buffer=False)) == -1:
            _pipe = pipe
            return
        signal.set_wakeup_fd(other)
    _close_pipe(pipe)


def is_fatal(handler: object) -> bool:
    """Whether SIGTERM would end the process if this were its handler."""
    return handler is signal.SIG_DFL or handler is _handle


def is_terminating() -> bool:
    return os.getpid() in _terminating


def wait_if_terminating() -> None:
    """Keep a program that ends by itself during the drain from exiting with another status."""
    while is_terminating():
        time.sleep(1)


def _is_installed() -> bool:
    return signal.getsignal(SIGTERM) is _handle and _c_handler() in (0, _pythons_c_handler)


def _is_first(claims: dict[int, object]) -> bool:
    """True once in each process. It takes no lock, so a signal handler may ask."""
    return claims.setdefault(os.getpid(), claim := object()) is claim


def _is_multiprocessing_child() -> bool:
    if (module := sys.modules.get("multiprocessing.process")) is None:
        return False
    # A spawned child imports the main module before it learns of its parent.
    return module.parent_process() is not None or hasattr(module.current_process(), "_inheriting")


def _disarm() -> None:
    if _is_installed() and os.getpid() != 1:  # for process 1 the default is to ignore it
        _set_c_handler(0)


# Terminating.


def _handle(number: int = SIGTERM, frame: object = None) -> None:
    if signal.getsignal(SIGTERM) is not _handle:
        return  # a later handler is calling the one that it replaced, and will decide what happens
    if _is_first(_terminating):
        # Not on this thread: the interrupted code may hold a lock, or run the loop, that the sink needs.
        _start_thread(_die, DEADLINES.sigterm_total)
        if not _start_thread(_drain_and_die):
            _drain_and_die()
    elif _drained:
        signal.signal(SIGTERM, signal.SIG_DFL)
        signal.raise_signal(SIGTERM)


def _read_signals(descriptor: int) -> None:
    with suppress(OSError):
        while numbers := os.read(descriptor, 512):
            if SIGTERM in numbers and not is_terminating():
                _handle()


def _drain_and_die() -> None:
    try:
        registry.terminate(DEADLINES.sigterm_writing)
    finally:
        _die(0)


def _die(after: float) -> None:
    global _drained
    sleep = unpatched("time", "sleep")
    sleep(after)
    _drained = True
    _set_c_handler(0)
    os.kill(os.getpid(), SIGTERM)
    if _c_calls() is None:
        sleep(1)  # only the handler, on the main thread, can bring back the default
    os._exit(128 + SIGTERM)  # the kernel drops the signal for process 1


def _start_thread(work: Callable[..., None], *args: object) -> bool:
    """A real thread even under gevent, since the greenlet that was interrupted may never yield."""
    try:
        unpatched("_thread", "start_new_thread")(work, args)
    except RuntimeError:
        return False
    return True


# The handler beneath Python's, in C. Zero is the default.


@cache
def _c_calls() -> tuple[Any, Any] | None:
    try:
        from ctypes import PYFUNCTYPE, c_int, c_void_p, pythonapi

        getter = PYFUNCTYPE(c_void_p, c_int)(("PyOS_getsig", pythonapi))
        return getter, PYFUNCTYPE(c_void_p, c_int, c_void_p)(("PyOS_setsig", pythonapi))
    except (ImportError, AttributeError):
        return None  # this Python has no ctypes, or is linked statically


def _c_handler() -> int:
    return (calls[0](SIGTERM) or 0) if (calls := _c_calls()) else 0


def _set_c_handler(address: int) -> None:
    if calls := _c_calls():
        calls[1](SIGTERM, address)


# Forking. A new child forgets the signals that it has already caught, so SIGTERM must wait until after that.


def _before_fork() -> None:
    if _is_installed() and SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM]):
        _forking_threads.add(threading.get_ident())


def _unblock() -> None:
    if (thread := threading.get_ident()) in _forking_threads:
        _forking_threads.remove(thread)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])


def _after_fork_in_child() -> None:
    global _pipe, _drained
    if _pipe is not None:  # or the child's signals would reach the parent
        if (other := signal.set_wakeup_fd(-1)) != _pipe[1]:
            signal.set_wakeup_fd(other)
        _close_pipe(_pipe)
    _pipe, _drained = None, False
    _disarm()
    _unblock()
    _forking_threads.clear()


def _close_pipe(pipe: tuple[int, int]) -> None:
    for descriptor in pipe:
        os.close(descriptor)


os.register_at_fork(before=_before_fork, after_in_parent=_unblock, after_in_child=_after_fork_in_child)
