"""Starting background threads."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from contextvars import Context

thread_scopes: list[Callable[[], AbstractContextManager[None]]] = []
"""Every thread of forebay's runs inside these. `forebay.process` adds what particular servers need."""


def start_thread(work: Callable[[], object], name: str) -> threading.Thread | None:
    """Run `work` on a daemon thread with no context variables set. None if no thread can be started."""
    if sys.is_finalizing():
        return None  # it would never run, and on Python 3.11 `start` would wait for it

    def run() -> None:
        with ExitStack() as scopes:
            for scope in thread_scopes:
                scopes.enter_context(scope())
            Context().run(work)

    thread = threading.Thread(target=run, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


class SingleThread:
    """Owns a background thread of which there must be only one. It needs no lock.

    Ctrl-C can interrupt `start` with the thread already running. So `start` may be called again, and only
    the first thread to run does the work.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._threads: list[threading.Thread] = []
        self._first: dict[None, threading.Thread] = {}

    def start(self, work: Callable[[], None]) -> bool:
        """False if no thread can be started."""

        def run() -> None:
            this = threading.current_thread()
            if self._first.setdefault(None, this) is this:
                work()

        if (thread := start_thread(run, self._name)) is not None:
            self._threads.append(thread)
        return thread is not None

    def join(self, seconds: float) -> None:
        for thread in {*self._threads, *self._first.copy().values()}:
            thread.join(seconds)
