"""Lets a worker have the GIL ahead of a producer that is faster than the sink.

A producer that waits for room is woken as a batch is settled, and takes the GIL at the worker's next I/O. It
would keep the GIL until the batcher was full again, with the destination idle and the next batch unsent. So
for a short time after such a wait, the producer gives up the GIL now and then. The worker sends its batch
first, and the producer fills the room while the destination works.

A producer that has not had to wait is never paused.
"""

from __future__ import annotations

import threading
import time

from forebay.engine.locked_core import LockedCore

OFFER_EVERY = 0.00025
"""An offer takes a fifth of this if no thread wants the GIL."""
OFFER_FOR = 0.01


class WorkerTurns:
    """Owns the times of the offers. All producers share one, with no lock: a race only moves an offer.

    Attributes:
        due: The threads that have lately waited for room. While there are any, producers should call `offer`.
    """

    def __init__(self, core: LockedCore) -> None:
        self._core = core
        self.due: set[int] = set()
        self._next = self._until = 0.0

    def note_wait(self) -> None:
        now = time.perf_counter()
        self._next, self._until = now + OFFER_EVERY, now + OFFER_FOR
        self.due.add(threading.get_ident())

    def offer(self) -> None:
        if (now := time.perf_counter()) >= self._until:
            self.due.clear()
        elif (
            now >= self._next
            and threading.get_ident() in self.due
            and self._core.scheduler.running
            and not self._core.lock.held_here()
        ):
            time.sleep(0)
            self._next = time.perf_counter() + OFFER_EVERY
