"""Adds one process's metrics to those of the other workers of its server.

A thread in each worker publishes its figures to a shared folder twice a second, and a scrape adds up all the
files there. Counters must never go backwards, whichever worker is scraped. A process that has no other
workers uses no thread and no folder.
"""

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

from forebay.base_batcher import BaseBatcher
from forebay.batched_calls import batcher_behind
from forebay.errors import StorageError
from forebay.integrations.metrics import server_detection
from forebay.integrations.metrics.figures import Figures, Measured
from forebay.integrations.metrics.registry import SourceRegistry
from forebay.integrations.metrics.shared_files import WorkerFile
from forebay.model.per_process import PerProcess, ToldOfForks, this_process
from forebay.process import uwsgi
from forebay.redaction import public_text
from forebay.storage.private import make_private
from forebay.waiting import start_thread

PUBLISH_SECONDS = 0.5

log = logging.getLogger("forebay")


@dataclass(slots=True)
class _ProcessState:
    lock: threading.RLock = field(default_factory=threading.RLock)
    file: WorkerFile | None = None
    publisher: threading.Thread | None = None
    failing: bool = False


class SharedMetrics:
    """Owns a collector's sources, and its file and thread in each process. Each process has its own lock.

    Args:
        group: Processes that give the same one are added up.
        folder: Where they share files. None means a temporary folder for this server, or for this process
            and the children that it forks.
    """

    def __init__(self, group: str, folder: Path | None) -> None:
        self._registry = SourceRegistry()
        self._group = group
        self._folder = folder
        self._address = (folder, group)
        self._creator = this_process()
        self._fork_token = os.urandom(8).hex()  # known only to this object and its forked copies
        self._server = server_detection.server_pid()
        self._processes = PerProcess[_ProcessState]()
        _instances.add(self)

    def add(self, source: Measured, name: str | None) -> None:
        source = batcher_behind(source)
        same_folder = [other for other in _instances if other is not self and other._address == self._address]
        if (self._folder or self._server) and any(
            source in other._registry.sources() for other in same_folder
        ):
            raise ValueError(
                "another Collector has this source, so it would be counted twice; "
                "make one Collector, and register it with each registry"
            )
        if not self._registry.add(source, name):
            return
        if isinstance(source, BaseBatcher):
            source.add_listener(partial(_publish_if_alive, weakref.ref(self)))
        if self._server != this_process().pid:  # a master that is about to fork should have no threads
            self.publish()

    def publish(self) -> None:
        """Write this process's figures for the others, and start the thread that keeps doing so."""
        if self._is_shared():
            self._exchange(read=False)
        else:
            self._registry.read()  # keeps a closed batcher's last counts, in case it is garbage collected

    def total(self) -> Figures | None:
        """The figures of all the processes, or None if they cannot be had."""
        return self._exchange(read=True) if self._is_shared() else self._registry.read()

    def after_fork(self) -> None:
        """Start publishing in a new worker that has channels. A batcher calls its listener when it starts."""
        sources = self._registry.sources()
        if self._server == os.getppid() and not all(isinstance(source, BaseBatcher) for source in sources):
            self.publish()

    def at_exit(self) -> None:
        if self._processes.peek() is not None:
            self.publish()

    def _is_shared(self) -> bool:
        self._server = self._server or server_detection.server_pid()
        if self._folder or self._server or not self._creator.is_current():
            return True
        try:
            return self._shared_folder().is_dir()  # a child process has made the folder
        except OSError:
            return False  # a process that is alone needs no temporary folder

    def _shared_folder(self) -> Path:
        if self._folder:
            return self._folder / self._group
        if self._server:
            return server_detection.server_folder(self._server) / self._group
        return server_detection.server_folder(self._creator.pid) / self._fork_token

    def _exchange(self, read: bool) -> Figures | None:
        process = self._processes.get(_ProcessState)
        try:
            with process.lock:
                # The uWSGI master must have no thread when it forks.
                if process.publisher is None and not uwsgi.in_master():
                    process.publisher = start_thread(
                        partial(_keep_publishing, weakref.ref(self)), "forebay-metrics"
                    )
                # This process publishes before it reads, or the next scrape of another worker could be lower.
                file = self._publish(process)
                total = file.total() if read else None
                if read:
                    file.compact()
        except (OSError, StorageError) as error:
            if not process.failing:
                log.error(
                    "workers cannot share their metrics (%s); give the Collector another folder=",
                    public_text(error),
                )
            process.failing = True
            return None
        process.failing = False
        return total

    def _publish(self, process: _ProcessState) -> WorkerFile:
        figures = self._registry.read()
        if process.file is not None:
            try:
                process.file.publish(figures)
                return process.file
            except FileNotFoundError:
                pass  # someone has emptied the folder
        if self._folder is None:
            make_private(server_detection.root())
            server_detection.remove_stale_folders()
        make_private(self._shared_folder())
        process.file = WorkerFile(self._shared_folder())
        process.file.publish(figures)
        process.file.compact()
        return process.file


_instances = ToldOfForks(SharedMetrics.after_fork)


def _publish_if_alive(reference: weakref.ref[SharedMetrics]) -> bool:
    if (shared := reference()) is not None:
        shared.publish()
    return shared is not None


def _keep_publishing(reference: weakref.ref[SharedMetrics]) -> None:
    process = this_process()
    time.sleep(PUBLISH_SECONDS)
    while process.is_current() and _publish_if_alive(reference):  # gevent copies this loop in a fork
        time.sleep(PUBLISH_SECONDS)


@atexit.register
def _at_exit() -> None:
    for shared in _instances:
        shared.at_exit()
