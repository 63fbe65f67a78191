"""The batching loops that people write by hand. Each has the `put` and `close` of a batcher.

Each works while nothing fails. They differ from each other only where it matters to one scenario.
"""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

Write: TypeAlias = Callable[[list[int]], object]

BATCH_SIZE = 100
MAX_WAIT = 0.1
CAPACITY = 500

log = logging.getLogger("hand_rolled")
log.addHandler(logging.NullHandler())


class Loop:
    """A queue and a daemon thread, which sends a batch when it is full or its time is up."""

    def __init__(self, write: Write, maxsize: int = 0) -> None:
        self.write = write
        self.queue: queue.Queue[int] = queue.Queue(maxsize)
        self.running = True
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.start()

    def put(self, item: int) -> None:
        self.queue.put(item)

    def close(self) -> None:
        self.running = False
        self.thread.join()

    def run(self) -> None:
        while self.running or not self.queue.empty():
            if batch := self.collect():
                self.send(batch)

    def collect(self) -> list[int]:
        batch: list[int] = []
        deadline = time.monotonic() + MAX_WAIT
        while len(batch) < BATCH_SIZE and (left := deadline - time.monotonic()) > 0:
            try:
                batch.append(self.queue.get(timeout=left))
            except queue.Empty:
                break
        return batch

    def send(self, batch: list[int]) -> None:
        try:
            self.write(batch)
        except Exception:
            log.exception("failed to write %d items", len(batch))


class TakeEverything(Loop):
    """Wakes on a timer, and writes whatever has gathered."""

    def collect(self) -> list[int]:
        time.sleep(MAX_WAIT)
        batch = []
        while not self.queue.empty():
            batch.append(self.queue.get_nowait())
        return batch


class FireAndForget(Loop):
    """Has a bounded queue, and hands batches to a pool so that a slow write holds nothing up."""

    def __init__(self, write: Write, workers: int) -> None:
        self.pool = ThreadPoolExecutor(workers)
        super().__init__(write, maxsize=CAPACITY)

    def send(self, batch: list[int]) -> None:
        self.pool.submit(self.write, batch)

    def close(self) -> None:
        super().close()
        self.pool.shutdown()


class TimeoutPerGet(Loop):
    """Sends a batch when it is full, or when `get` times out."""

    def collect(self) -> list[int]:
        batch: list[int] = []
        while len(batch) < BATCH_SIZE:
            try:
                batch.append(self.queue.get(timeout=MAX_WAIT))
            except queue.Empty:
                break
        return batch


class ThreeTries(Loop):
    """Tries each batch three times, backing off in between."""

    def send(self, batch: list[int]) -> None:
        for attempt in range(3):
            try:
                self.write(batch)
                return
            except Exception:
                time.sleep(0.1 * 2**attempt)
        log.error("giving up on %d items", len(batch))
