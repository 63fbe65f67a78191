"""uWSGI's master forks without Python's knowledge, just after it has loaded the application.

If one of our threads holds the GIL then, or is asking for it, the new worker hangs. The master runs no exit
hook either. So there each call sees its items written, and returns only when our threads are asleep.

From Python 3.14 even a sleeping thread crashes the worker, whose own threads reuse a stack that the
interpreter still refers to. So the master then has none, and each call does the writing itself.
"""

from __future__ import annotations

import logging
import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from forebay.errors import StorageError
from forebay.process.hosts import in_uwsgi_master

if TYPE_CHECKING:
    from forebay.engine.core import Engine

PATIENCE = 5.0
BARS_THREADS = sys.version_info >= (3, 14)
_POLL = 0.002


class Stay:
    """One batcher's time in the master."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._failed = False
        """A sink that is down must not cost every put the wait."""

    def begin(self) -> None:
        _stays.append(self)
        self._engine.putter.after_each = self._come_to_rest
        self._engine.putter.see_out()

    def _come_to_rest(self) -> None:
        if not in_uwsgi_master():
            self._become_worker()
        elif self._write_out():
            # The sink may have fed the others, and theirs may feed this one.
            for stay in sorted(_stays, key=lambda each: -each._engine.serial):
                stay._write_out()
            _await_sleeping_threads()

    def _write_out(self) -> bool:
        engine, crew = self._engine, self._engine.crew
        if self._failed or crew.shares_this_thread or crew.stranded or engine.closer.finished:
            return False
        self._failed = not engine.drain_unasked(time.monotonic() + PATIENCE)
        if self._failed and crew.barred:
            message = "uWSGI's master cannot retry what is put during import; set lazy-apps = true"
            engine.work.story.say(logging.ERROR, message)
        if engine.closer.disk is not None:
            with suppress(OSError, StorageError):  # the next start clears them
                engine.closer.disk.clear_finished()
        return not self._failed

    def _become_worker(self) -> None:
        engine = self._engine
        engine.putter.after_each = None
        if engine.crew.stand_in is not None and engine.dispatch.sink_opens:
            engine.dispatch.sink = "untried"  # what it opened belongs to this thread
        engine.crew.barred = False
        if engine.closer.disk is not None:
            engine.closer.disk.start()
        engine.start()
        engine.tell_listeners()


_stays: list[Stay] = []


def _await_sleeping_threads() -> None:
    deadline, quiet_looks = time.monotonic() + PATIENCE, 0
    # One that has just been woken still looks asleep.
    while quiet_looks < 2 and time.monotonic() < deadline:
        time.sleep(_POLL)
        quiet_looks = quiet_looks + 1 if _all_asleep() else 0


def _all_asleep() -> bool:
    ours = {thread.ident for thread in threading.enumerate() if thread.name.startswith("forebay-")}
    ours.discard(threading.get_ident())
    frames = (frame for ident, frame in sys._current_frames().items() if ident in ours)
    return all(frame.f_code.co_name in ("block", "select") for frame in frames)
