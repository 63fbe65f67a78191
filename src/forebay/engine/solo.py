"""A background thread of which there must be only one."""

from __future__ import annotations

import threading
from collections.abc import Callable

from forebay.waiting import start_thread


class Solo:
    """Ctrl-C can cut `start` short with the thread already running, so it is safe to call again."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._threads: list[threading.Thread] = []
        self._winner: dict[None, threading.Thread] = {}

    def start(self, work: Callable[[], None]) -> bool:
        """False if no thread can be started."""

        def run() -> None:
            me = threading.current_thread()
            if self._winner.setdefault(None, me) is me:
                work()

        if (thread := start_thread(run, self._name)) is not None:
            self._threads.append(thread)
        return thread is not None

    def join(self, seconds: float) -> None:
        for thread in {*self._threads, *self._winner.copy().values()}:
            thread.join(seconds)
