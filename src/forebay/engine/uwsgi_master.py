"""uWSGI's master forks without Python's knowledge, just after it has loaded the application.

If one of our threads holds the GIL then, or is asking for it, the new worker hangs. The master runs no exit
hook either. So there each call sees its items written, and returns only when our threads are asleep.
"""

from __future__ import annotations

import os
import sys
import threading
import time

PATIENCE = 5.0
_POLL = 0.002


def is_here() -> bool:
    """With no master, the first worker loads the application and forks the rest."""
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is None or not hasattr(uwsgi, "worker_id"):
        return False
    return uwsgi.worker_id() == 0 and uwsgi.masterpid() in (0, os.getpid())


def await_sleeping_threads() -> None:
    deadline, quiet_looks = time.monotonic() + PATIENCE, 0
    # One that has just been woken still looks asleep.
    while quiet_looks < 2 and time.monotonic() < deadline:
        time.sleep(_POLL)
        quiet_looks = quiet_looks + 1 if _all_asleep() else 0


def _all_asleep() -> bool:
    ours = {thread.ident for thread in threading.enumerate() if thread.name.startswith("forebay-")}
    frames = (frame for ident, frame in sys._current_frames().items() if ident in ours)
    return all(frame.f_code.co_name in ("block", "select") for frame in frames)
