"""A simulated database that can be slow or down, and that measures whatever writes to it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from forebay.errors import Full
from forebay.model.dead_letter import DeadLetter

SAMPLE_SECONDS = 0.01


class Contender(Protocol):
    def put(self, item: int) -> None: ...
    def close(self) -> object: ...


@dataclass(slots=True)
class DemoResult:
    """What one writer did. `held` is the items put and not yet written or set aside, over time."""

    figures: dict[str, float]
    held: list[tuple[float, int]] = field(default_factory=list)


@dataclass
class SimulatedDatabase:
    """Owns the record of what was put and written in one run. Items are the numbers from 0.

    Attributes:
        latency: Seconds per write.
        stall, outage: From when to when writes hang, or are refused.
        bad: An item that fails any write that holds it.
        dropped: How many items the writer says it has dropped.
    """

    latency: float = 0.005
    stall: tuple[float, float] = (0, 0)
    outage: tuple[float, float] = (0, 0)
    bad: int | None = None
    dropped: Callable[[], int] = int

    written: list[int] = field(default_factory=list)
    dead: list[DeadLetter] = field(default_factory=list)
    put_at: dict[int, float] = field(default_factory=dict)
    largest_batch: int = 0
    longest_wait: float = 0
    producer_seconds: float = 0
    _began: float = field(default_factory=time.monotonic)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def now(self) -> float:
        return time.monotonic() - self._began

    def write(self, batch: list[int]) -> None:
        if self.outage[0] <= self.now < self.outage[1]:
            raise ConnectionRefusedError("the database is restarting")
        time.sleep(self.latency + (max(self.stall[1] - self.now, 0) if self.now >= self.stall[0] else 0))
        if self.bad in batch:
            raise ValueError("invalid input syntax for type integer")
        with self._lock:
            self.written += batch
            self.largest_batch = max(self.largest_batch, len(batch))
            self.longest_wait = max(self.longest_wait, self.now - self.put_at.get(batch[0], self.now))

    def measure(self, writer: Contender, items: int, seconds: float) -> DemoResult:
        """Offer `items` evenly over `seconds`, close the writer, and count what became of them."""
        self._began, held, done = time.monotonic(), [(0.0, 0)], threading.Event()

        def sample() -> None:
            while not done.wait(SAMPLE_SECONDS):
                held.append((self.now, self._held()))

        sampler = threading.Thread(target=sample, daemon=True)
        sampler.start()
        try:
            for item in self._paced(items, seconds):
                try:
                    writer.put(item)
                except Full:
                    continue
                self.put_at[item] = self.now
            self.producer_seconds = self.now
        finally:
            writer.close()
            done.set()
        sampler.join()
        held.append((self.now, self._held()))
        return DemoResult(
            {
                "accepted": len(self.put_at),
                "refused": items - len(self.put_at),
                "written": len(self.written),
                "dropped": self.dropped(),
                "dead_letters": len(self.dead),
                "lost": len(self.put_at.keys() - set(self.written)) - len(self.dead) - self.dropped(),
                "largest_batch": self.largest_batch,
                "most_held": max(count for _, count in held),
                "longest_wait": self.longest_wait,
                "producer_seconds": self.producer_seconds,
            },
            held,
        )

    def _paced(self, items: int, seconds: float) -> Iterator[int]:
        for item in range(items):
            if (early := item / items * seconds - self.now) > 0:
                time.sleep(early)
            yield item

    def _held(self) -> int:
        # Puts are read first, so that a change between two readings cannot inflate the count.
        return max(len(self.put_at) - len(self.written) - len(self.dead) - self.dropped(), 0)
