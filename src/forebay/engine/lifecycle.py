"""The batchers that run in this process, and how they are drained together when it ends.

`exits`, `sigterm` and `uvicorn_exit` say when. This module keeps a forked child off its parent's items.
"""

from __future__ import annotations

import math
import os
import time
from typing import Protocol

SIGTERM_DRAIN_SECONDS = 6.0
HAND_OVER_SECONDS = 0.3
"""Past the deadline, for a `dead_letters` function to run before the next batcher stops."""
LAST_WRITE_SECONDS = 1.0
"""Past the deadline, for what a batcher that gave up has handed to a healthy one."""
SAVING_SECONDS = 1.6
"""Past the deadline, for everything."""


class Running(Protocol):
    serial: int
    """Greater for one that was constructed later."""

    def is_here(self) -> bool: ...
    def has_pending(self) -> bool: ...
    def unsaved(self) -> int: ...
    def is_busy(self) -> bool: ...
    def pause(self, change: int) -> None: ...
    def disown(self) -> None: ...
    def hold_producers(self) -> None: ...
    def write_through(self) -> None: ...
    def drain_unasked(self, deadline: float) -> bool: ...
    def stop_writing(self, deadline: float, hand_over_by: float) -> None: ...
    def see_saved(self, last_moment: float) -> None: ...


_running: dict[Running, None] = {}
_inherited: list[Running] = []
"""A parent's batchers. Collecting them could close its connections."""


def enrol(batcher: Running) -> None:
    _running[batcher] = None


def forget(batcher: Running) -> None:
    _running.pop(batcher, None)


def running() -> list[Running]:
    """Newest first, since a batcher that feeds another is usually made after it."""
    here = [batcher for batcher in list(_running) if batcher.is_here()]
    return sorted(here, key=lambda batcher: -batcher.serial)


def drain_all(deadline: float = math.inf) -> list[Running]:
    """Flush them all, and give those that could not be flushed."""
    stuck: dict[Running, None] = {}
    rounds = 0
    # One batcher's sink may feed another. No chain is longer than this, and a daemon thread may never stop.
    while rounds < len(batchers := running()):
        busy = [batcher for batcher in batchers if batcher not in stuck and batcher.has_pending()]
        if not busy:
            break
        for batcher in busy:
            batcher.drain_unasked(-math.inf)  # only to start them all, so that they share the time
        stuck |= {batcher: None for batcher in busy if not batcher.drain_unasked(deadline)}
        rounds += 1
    return list(stuck)


def secure_all(deadline: float = math.inf) -> None:
    """Leave no item in memory alone: flush them all, and close those that fail, to save what they hold."""
    if stuck := drain_all(deadline):
        close(stuck, deadline)
        drain_all(deadline + LAST_WRITE_SECONDS)


def close_all(deadline: float = math.inf) -> None:
    secure_all(deadline)
    while batchers := running():
        close(batchers, deadline, grace=LAST_WRITE_SECONDS)


def terminate(seconds: float = SIGTERM_DRAIN_SECONDS) -> None:
    """Save all that can be saved before the process is killed."""
    deadline = time.monotonic() + seconds
    for batcher in running():
        batcher.hold_producers()
    close_all(deadline)


def close(batchers: list[Running], deadline: float = math.inf, grace: float = 0) -> None:
    """Stop them one by one, while they all save at once. `grace` is more time to write, but not to save."""
    for batcher in batchers:
        batcher.stop_writing(deadline + grace, hand_over_by=deadline + grace + HAND_OVER_SECONDS)
    for batcher in batchers:
        batcher.see_saved(deadline + SAVING_SECONDS)
        forget(batcher)


def _after_fork() -> None:
    for batcher in list(_running):
        batcher.disown()
        _inherited.append(batcher)
    _running.clear()


os.register_at_fork(after_in_child=_after_fork)
