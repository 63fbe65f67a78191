"""Turns the default action of SIGTERM and SIGHUP, which is death at once, into a drain and the same death.

A signal that is ignored, or that has another handler, is left alone. Otherwise it is caught in up to three
ways, each because the one before does not always work:

1. The constructor installs a Python handler. That is less sure than the default action, since it waits for
   the main thread. So beneath Python the default stays in force until a batcher starts in this process,
   and any thread can then `arm` the handler.
2. Only the main thread can install a Python handler. If none has by the time a batcher starts, `faulthandler`
   catches the signal, and writes to a pipe that a thread reads. Nothing else catches one from any thread.
3. In a child of `multiprocessing`, `faulthandler` is put in front of the Python handler. A pool sends one
   SIGTERM and then waits for ever, and a signal that lands between two of a worker's waits wakes nobody.

A handler that the program installs displaces `faulthandler`, so a signal on the pipe is always forebay's.
"""

from __future__ import annotations

import faulthandler
import logging
import math
import os
import signal
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from signal import SIGHUP, SIGTERM
from weakref import WeakSet

from forebay.model.deadlines import DEADLINES
from forebay.model.per_process import Process, on_fork, this_process
from forebay.process import c_handlers, registry, termination, uwsgi
from forebay.process.gevent import unpatched

_SIGNALS = (SIGTERM, SIGHUP)

_wanted_by: WeakSet[object] = WeakSet()
_pythons_c_handler = _faulthandlers_c_handler = -1
_armed_in: Process | None = None
_pipes: dict[int, tuple[int, int]] = {}
"""By the signal that `faulthandler` announces on it."""
_readers: dict[int, object] = {}
_masks_before_fork: dict[int, Iterable[int]] = {}


def install(owner: object) -> None:
    """Install the handler where there is none, if this is the main thread."""
    global _pythons_c_handler
    _wanted_by.add(owner)
    for number in filter(_has_default_action, _SIGNALS):
        with suppress(ValueError):
            signal.signal(number, _handle)
            _pythons_c_handler = c_handlers.get(number)
            _disarm(number)
    if _armed_in is this_process():
        arm()


def arm() -> None:
    """A batcher has started, so from now on there may be something to drain."""
    global _armed_in
    _armed_in = this_process()
    for number in _SIGNALS:
        if _is_installed(number):
            if c_handlers.get(number) == c_handlers.DEFAULT:
                c_handlers.set(number, _pythons_c_handler)
            if _is_multiprocessing_child():
                _announce_on_pipe(number, before_handler=True)
        elif _has_default_action(number) and c_handlers.available():
            _announce_on_pipe(number, before_handler=False)


def uninstall(owner: object) -> None:
    _wanted_by.discard(owner)
    if not _wanted_by and not termination.has_begun():
        for number in filter(_is_installed, _SIGNALS):
            with suppress(ValueError):
                signal.signal(number, signal.SIG_DFL)


def is_fatal(handler: object) -> bool:
    """Whether a signal would end the process if this were its handler."""
    return handler is signal.SIG_DFL or handler is _handle


def _handle(number: int = SIGTERM, frame: object = None) -> None:
    # Python calls a handler on top of the frame that it interrupted, and passes that frame.
    if frame is sys._getframe().f_back:
        termination.begin(number)
    else:
        # The program's handler has replaced this one and is calling it. That handler decides when the process
        # ends, so this only starts a flush.
        termination.start_native_thread(_flush_and_explain, number)


def _flush_and_explain(number: int) -> None:
    """A handler that exits only if there is no previous one now never exits, so its author must be told."""
    registry.drain_all(-math.inf)
    unpatched("time", "sleep")(DEADLINES.sigterm_writing)
    if number == SIGTERM and threading.main_thread().is_alive() and not termination.has_begun():
        logging.getLogger("forebay").warning(
            "still running after SIGTERM: the program's handler called the previous one, which is forebay's "
            "and only starts a flush; a handler that means to end the process must do so itself"
        )


def _has_default_action(number: int) -> bool:
    if uwsgi.is_host() or (number == SIGHUP and this_process().pid == 1):
        return False  # uWSGI sets its handlers in C, perhaps only later, and process 1 ignores SIGHUP
    return signal.getsignal(number) is signal.SIG_DFL and c_handlers.get(number) == c_handlers.DEFAULT


def _is_installed(number: int) -> bool:
    ours = c_handlers.DEFAULT, _pythons_c_handler, _faulthandlers_c_handler
    return signal.getsignal(number) is _handle and c_handlers.get(number) in ours


def _is_caught(number: int) -> bool:
    return _is_installed(number) or (number in _pipes and c_handlers.get(number) == _faulthandlers_c_handler)


def _is_multiprocessing_child() -> bool:
    if (module := sys.modules.get("multiprocessing.process")) is None:
        return False
    # A spawned child imports the main module before it learns of its parent.
    return module.parent_process() is not None or hasattr(module.current_process(), "_inheriting")


def _disarm(number: int) -> None:
    if _is_caught(number) and this_process().pid != 1:  # for process 1 the default is to ignore it
        c_handlers.set(number, c_handlers.DEFAULT)


def _announce_on_pipe(number: int, *, before_handler: bool) -> None:
    global _faulthandlers_c_handler
    if _start_reader(number):
        faulthandler.unregister(number)  # a displaced `faulthandler` would not install itself again
        if before_handler:
            c_handlers.set(number, _pythons_c_handler)  # `unregister` may have restored the default action
        faulthandler.register(number, _pipes[number][1], all_threads=False, chain=before_handler)
        _faulthandlers_c_handler = c_handlers.get(number)


def _pipe(number: int) -> tuple[int, int]:
    if number not in _pipes:
        os.set_blocking((pipe := os.pipe())[1], False)
        _pipes.setdefault(number, pipe)
    return _pipes[number]


def _start_reader(number: int) -> bool:
    """Start the one thread that reads a signal's pipe. False if there can be none."""
    descriptor = _pipe(number)[0]
    first = _readers.setdefault(number, claim := object()) is claim
    if first and not termination.start_native_thread(_read, number, descriptor):
        del _readers[number]
    return number in _readers


def _read(number: int, descriptor: int) -> None:
    with suppress(OSError):
        while os.read(descriptor, 4096):
            if not termination.has_begun():
                termination.begin(number)


# A new child forgets the signals that it has already caught, and at first shares its parent's pipes. So these
# signals are blocked until the child has been put in order.


def _before_fork() -> None:
    if caught := list(filter(_is_caught, _SIGNALS)):
        _masks_before_fork[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, caught)


def _restore_mask() -> None:
    if (mask := _masks_before_fork.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _after_fork_in_child() -> None:
    for number in _SIGNALS:
        _disarm(number)
    for reader, writer in _pipes.values():
        os.close(reader)
        os.close(writer)
    _pipes.clear()
    _readers.clear()
    _restore_mask()
    _masks_before_fork.clear()


on_fork(before=_before_fork, in_parent=_restore_mask, in_child=_after_fork_in_child)
