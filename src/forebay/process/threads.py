"""What uWSGI and gevent need of each thread that forebay starts."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def thread_scope() -> Iterator[None]:
    pid = os.getpid()
    if "uwsgi" in sys.modules and "gevent" not in sys.modules:
        # Its handlers run the exit hooks on the thread that takes the signal, and wait for this one.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP, signal.SIGINT, signal.SIGTERM])
    yield
    if os.getpid() != pid and "gevent" in sys.modules:
        threading.Event().wait()  # a fork copied this greenlet, and `threading` would fail to end it
