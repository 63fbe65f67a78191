"""uWSGI's master forks without Python's knowledge, just after it has loaded the application.

If one of our threads holds the GIL then, or is asking for it, the new worker hangs. The master runs no exit
hook either. So there each call waits until its items are written, or else saved as dead letters, and our
threads are asleep.

From Python 3.14 even a sleeping thread crashes the worker, whose own threads reuse a stack that the
interpreter still refers to. So the master then has none, and each call does the writing itself.
"""

from __future__ import annotations

import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from forebay.model.per_process import this_process
from forebay.process.registry import Managed

PATIENCE = 5.0
TRY_AGAIN_AFTER = 60.0
"""A sink that is down must not make every put wait. Until then, items are saved at once."""
MASTER_FORBIDS_THREADS = sys.version_info >= (3, 14)
_POLL = 0.002
_STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def is_host() -> bool:
    return "uwsgi" in sys.modules


def in_master() -> bool:
    """With no master, the first worker loads the application and forks the rest."""
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is None or not hasattr(uwsgi, "worker_id"):
        return False
    return uwsgi.worker_id() == 0 and uwsgi.masterpid() in (0, this_process().pid)


def ignore_stop_signals() -> None:
    """Its handlers call `exit` in C, even in a worker that is already leaving and is half drained."""
    if is_host():
        with suppress(ValueError):
            for number in _STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)


@contextmanager
def thread_scope() -> Iterator[None]:
    if is_host() and "gevent" not in sys.modules:
        # uWSGI's handlers run the exit hooks on the thread that takes the signal, and wait for this thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    yield


class EngineInMaster:
    """Has each of one engine's puts wait for its write, for as long as the process is the master."""

    def __init__(self, engine: Managed) -> None:
        self._engine = engine
        self._failed_at = -math.inf

    def begin(self) -> None:
        _in_master.append(self)
        self._engine.call_after_each_put(self._after_put)

    def is_hung(self) -> bool:
        return time.monotonic() < self._failed_at + TRY_AGAIN_AFTER and self._engine.is_busy()

    def _after_put(self) -> None:
        if not in_master():  # the master has become the first worker
            self._engine.call_after_each_put(None)
            self._engine.start_threads()
        elif self._engine.can_drain():
            # This batcher's sink may feed other batchers, and their sinks may feed this batcher.
            for each in [self, *sorted(_in_master, key=lambda each: -each._engine.serial)]:
                each._write_or_save()
            _await_sleeping_threads()

    def _write_or_save(self) -> None:
        engine, now = self._engine, time.monotonic()
        if not engine.can_drain():
            return
        if now >= self._failed_at + TRY_AGAIN_AFTER:
            if engine.drain(now + PATIENCE):
                return
            self._failed_at = time.monotonic()
        engine.save_pending(time.monotonic() + PATIENCE)


_in_master: list[EngineInMaster] = []


def _await_sleeping_threads() -> None:
    deadline, quiet_looks = time.monotonic() + PATIENCE, 0
    # A thread that has just been woken still looks asleep.
    while quiet_looks < 2 and time.monotonic() < deadline:
        if any(each.is_hung() for each in _in_master):
            return
        time.sleep(_POLL)
        quiet_looks = quiet_looks + 1 if _all_asleep() else 0


def _all_asleep() -> bool:
    ours = {thread.ident for thread in threading.enumerate() if thread.name.startswith("forebay-")}
    ours.discard(threading.get_ident())
    frames = (frame for ident, frame in sys._current_frames().items() if ident in ours)
    return all(frame.f_code.co_name in ("block", "select") for frame in frames)
