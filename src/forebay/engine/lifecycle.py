"""Drains every batcher of a process, however the process ends, and keeps a child off its parent's items.

No one hook runs everywhere, so there are several. docs/deployment.md says which serves whom.
"""

from __future__ import annotations

import atexit
import importlib
import math
import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any, Protocol

from forebay.engine import sigterm
from forebay.waiting import TaskWaiter

SIGTERM_DRAIN_SECONDS = 6.0
SIGTERM_SECONDS = 7.8


class Running(Protocol):
    def is_here(self) -> bool: ...
    def disown(self) -> None: ...
    def hold_producers(self) -> None: ...
    def write_through(self) -> None: ...
    def drain_unasked(self, deadline: float) -> bool: ...
    def close_unasked(self, deadline: float, last_moment: float) -> None: ...


_running: dict[Running, None] = {}
_inherited: list[Running] = []
"""A parent's batchers. Collecting them could close its connections."""
_hooked_pids: set[int] = set()
_exited_pids: set[int] = set()
_first_pid = os.getpid()


def enrol(batcher: Running) -> None:
    _running[batcher] = None
    if os.getpid() not in _hooked_pids:
        _hook_process()
        _hooked_pids.add(os.getpid())
    _hook_uvicorn()
    if sigterm.is_dying():
        batcher.hold_producers()
    elif os.getpid() in _exited_pids:
        batcher.write_through()


def forget(batcher: Running) -> None:
    _running.pop(batcher, None)


def running() -> list[Running]:
    return [batcher for batcher in list(_running) if batcher.is_here()]


def drain_all(deadline: float = math.inf) -> None:
    """Flush them all at once, so that they share the time. One batcher's sink may start or feed another."""
    for batcher in running():
        batcher.drain_unasked(-math.inf)
    drained: set[Running] = set()
    while waiting := [batcher for batcher in running() if batcher not in drained]:
        drained.add(waiting[0])
        waiting[0].drain_unasked(deadline)


def close_all(deadline: float = math.inf, last_moment: float = math.inf) -> None:
    drain_all(deadline)
    while batchers := running():
        try:
            batchers[0].close_unasked(deadline, last_moment)
        finally:
            forget(batchers[0])


def terminate() -> None:
    """Save all that can be saved within the time that SIGTERM allows."""
    now = time.monotonic()
    for batcher in running():
        batcher.hold_producers()
    close_all(now + SIGTERM_DRAIN_SECONDS, now + SIGTERM_SECONDS)


def _at_exit(**_: object) -> None:
    sigterm.await_death()
    try:
        close_all()
    except KeyboardInterrupt:
        close_all(deadline=-math.inf)  # the user will not wait for the sink, so only save
    _exited_pids.add(os.getpid())
    sigterm.await_death()


def _before_threads_end() -> None:
    # An exception here would skip the other hooks and the wait for other threads.
    with suppress(KeyboardInterrupt):
        sigterm.await_death()
        drain_all()


def _at_end_of_child() -> None:
    """A `multiprocessing` child that was forked ends without `atexit`."""
    multiprocessing = sys.modules["multiprocessing"]
    if multiprocessing.parent_process() is not None:
        if multiprocessing.get_start_method(allow_none=True) == "spawn":
            return
        # Before Python 3.13 this comes ahead of the wait for other threads, which may still put.
        threading._shutdown()  # type: ignore[attr-defined]
    elif os.getpid() == _first_pid:
        return
    _at_exit()


def _after_fork() -> None:
    for batcher in list(_running):
        batcher.disown()
        _inherited.append(batcher)
    _running.clear()


def _hook_process() -> None:
    if not _hooked_pids:
        # Executors, which name lookups need, still work in this hook if their own was registered first.
        with suppress(RuntimeError, AttributeError):
            importlib.import_module("concurrent.futures.thread")
            threading._register_atexit(_before_threads_end)  # type: ignore[attr-defined]
    if (util := sys.modules.get("multiprocessing.util")) is not None:

        def finalize(_: object = None) -> None:
            util.Finalize(None, _at_end_of_child, exitpriority=-1000)

        finalize()
        util.register_after_fork(_at_end_of_child, finalize)  # a child drops those made while it imports
    if (signals := sys.modules.get("celery.signals")) is not None:
        signals.worker_process_shutdown.connect(_at_exit, weak=False)


def _hook_uvicorn() -> None:
    """Once it has shut down, uvicorn restores SIGTERM's default and raises it again, so no exit hook runs."""
    server: Any = sigterm.owner()
    if not type(server).__module__.startswith("uvicorn.") or "shutdown" in vars(server):
        return
    shutdown = server.shutdown

    async def shutdown_then_drain(*args: Any, **kwargs: Any) -> None:
        try:
            await shutdown(*args, **kwargs)
        finally:
            terminated = sigterm.SIGTERM in getattr(server, "_captured_signals", ())
            await TaskWaiter().offload(terminate if terminated else drain_all)

    server.shutdown = shutdown_then_drain


# On import, so that the exit hooks which a program registers later run first and can still put.
atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork)
