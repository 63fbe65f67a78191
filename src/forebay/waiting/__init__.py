"""Waiting, written once for threads and for asyncio.

Code that may have to wait is an `async def` that takes a `Waiter`. With a `TaskWaiter` it is awaited as
usual. A `ThreadWaiter` blocks instead of suspending, so `run_blocking` runs the same code with no loop.

Waking a waiter only tells it to check again. No item or slot is passed to it, so a waiter that is cancelled
or times out loses nothing. It need only wake the next waiter.
"""

from forebay.waiting.lock import InterruptSafeLock
from forebay.waiting.threads import SingleThread, start_thread
from forebay.waiting.wait_queue import WaitQueue
from forebay.waiting.waiters import (
    FOREVER,
    TaskWaiter,
    ThreadWaiter,
    Waiter,
    run_blocking,
    seconds_allowed,
    wake_all,
)

__all__ = [
    "FOREVER",
    "InterruptSafeLock",
    "SingleThread",
    "TaskWaiter",
    "ThreadWaiter",
    "WaitQueue",
    "Waiter",
    "run_blocking",
    "seconds_allowed",
    "start_thread",
    "wake_all",
]
