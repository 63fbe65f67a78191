"""Makes one process's census part of its server's, and does nothing in a process that is alone."""

from __future__ import annotations

import atexit
import logging
import os
import threading
import time
import weakref
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from forebay.base_batcher import Face
from forebay.errors import StorageError
from forebay.integrations.metrics import server_detection
from forebay.integrations.metrics.figures import Figures, Source
from forebay.integrations.metrics.registry import Census
from forebay.integrations.metrics.shared_files import Board
from forebay.process.hosts import in_uwsgi_master
from forebay.storage.private import make_private
from forebay.waiting import start_thread

TICK = 0.5

log = logging.getLogger("forebay")

_all: weakref.WeakSet[Sharing] = weakref.WeakSet()


@dataclass(slots=True)
class _Process:
    lock: threading.RLock = field(default_factory=threading.RLock)
    board: Board | None = None
    poster: threading.Thread | None = None
    failing: bool = False


class Sharing:
    """Processes that give the same `topic` are added up.

    Args:
        folder: Where they meet. None means a temporary folder of this server's, or of this process and the
            children that it forks.
    """

    def __init__(self, topic: str, folder: Path | None) -> None:
        self._census = Census()
        self._topic = topic
        self._folder = folder
        self._address = (folder, topic)
        self._creator = os.getpid()
        self._heirloom = os.urandom(8).hex()  # known only to this object and its forked copies
        self._server = server_detection.server_pid()
        self._processes: dict[int, _Process] = {}
        _all.add(self)

    def add(self, source: Source, name: str | None) -> None:
        twins = [other for other in _all if other is not self and other._address == self._address]
        if (self._folder or self._server) and any(source in twin._census.sources() for twin in twins):
            raise ValueError(
                "another Collector has this source, so it would be counted twice; "
                "make one Collector, and register it with each registry"
            )
        if not self._census.add(source, name):
            return
        if isinstance(source, Face):
            source.add_listener(partial(_tell, weakref.ref(self)))
        if self._server != os.getpid():  # a master that is about to fork should have no threads
            self.post()

    def post(self) -> None:
        """Show this process's figures to the others, now and from now on."""
        if self._has_company():
            self._exchange(read=False)
        else:
            self._census.take()  # or a batcher that is closed and dropped would take its last counts along

    def total(self) -> Figures | None:
        """The figures of all the processes, or None if they cannot be had."""
        return self._exchange(read=True) if self._has_company() else self._census.take()

    def after_fork(self) -> None:
        """A batcher says when it starts in a worker. A channel does not."""
        sources = self._census.sources()
        if self._server == os.getppid() and not all(isinstance(source, Face) for source in sources):
            self.post()

    def at_exit(self) -> None:
        if os.getpid() in self._processes:
            self.post()

    def _has_company(self) -> bool:
        self._server = self._server or server_detection.server_pid()
        if self._folder or self._server or self._creator != os.getpid():
            return True
        try:
            return self._place().is_dir()  # a child has made it
        except OSError:
            return False  # a process that is alone needs no temporary folder

    def _place(self) -> Path:
        if self._folder:
            return self._folder / self._topic
        if self._server:
            return server_detection.meeting_place(self._server) / self._topic
        return server_detection.meeting_place(self._creator) / self._heirloom

    def _exchange(self, read: bool) -> Figures | None:
        process = self._processes.setdefault(os.getpid(), _Process())
        try:
            with process.lock:
                if process.poster is None and not in_uwsgi_master():  # it must fork with no thread
                    process.poster = start_thread(
                        partial(_keep_posting, weakref.ref(self)), "forebay-metrics"
                    )
                # Even its own figures go by way of the folder, or another worker could next report less.
                board = self._post(process)
                total = board.total() if read else None
                if read:
                    board.fold()
        except (OSError, StorageError) as error:
            if not process.failing:
                log.error(
                    "workers cannot share their metrics (%s); give the Collector another folder=", error
                )
            process.failing = True
            return None
        process.failing = False
        return total

    def _post(self, process: _Process) -> Board:
        figures = self._census.take()
        if process.board is not None:
            try:
                process.board.post(figures)
                return process.board
            except FileNotFoundError:
                pass  # someone has emptied the folder
        if self._folder is None:
            make_private(server_detection.root())
            server_detection.sweep()
        make_private(self._place())
        process.board = Board(self._place())
        process.board.post(figures)
        process.board.fold()
        return process.board


def _tell(reference: weakref.ref[Sharing]) -> bool:
    if (sharing := reference()) is not None:
        sharing.post()
    return sharing is not None


def _keep_posting(reference: weakref.ref[Sharing]) -> None:
    pid = os.getpid()
    time.sleep(TICK)
    while pid == os.getpid() and _tell(reference):  # under gevent this outlives a fork
        time.sleep(TICK)


@atexit.register
def _at_exit() -> None:
    for sharing in list(_all):
        sharing.at_exit()


def _after_fork() -> None:
    for sharing in list(_all):
        sharing.after_fork()


os.register_at_fork(after_in_child=_after_fork)
