"""Drains every batcher when a process ends by itself. No one hook runs everywhere, so there are several.

A process that ends in good order passes three moments. When its main code returns, batchers are flushed,
because executors, and so asyncio's name lookups, still work. Once its threads and the program's own exit
hooks have ended, what cannot be written is saved. After every other exit hook, batchers are closed.

Two of these use `threading`'s private names, because Python offers no public hook for the first moment, and
none at all in a forked child of `multiprocessing`.
"""

from __future__ import annotations

import atexit
import importlib
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from forebay.model.deadlines import DEADLINES
from forebay.model.per_process import PerProcess, on_fork
from forebay.process import gunicorn, registry, termination, uwsgi


@dataclass(slots=True)
class _Exit:
    deadline: float | None = None
    hooks_have_run: bool = False
    first_steps: set[Callable[[], object]] = field(default_factory=set)


_exits = PerProcess[_Exit]()


def install() -> None:
    """Add the hooks that are needed only once a batcher runs. Doing it again adds nothing."""
    _hook_threading()
    if (celery := sys.modules.get("celery.signals")) is not None:
        celery.worker_process_shutdown.connect(_close, weak=False)


def call_first(step: Callable[[], object]) -> None:
    """Call `step` when this process's main code returns, before its batchers are flushed."""
    _exits.get(_Exit).first_steps.add(step)


def hooks_have_run() -> bool:
    """Whether the last hook has run, so that none will drain a batcher that starts now."""
    return _exits.get(_Exit).hooks_have_run


def writing_deadline() -> float:
    """When writing must end. The first step of this process's exit sets it, and the later steps share it."""
    state = _exits.get(_Exit)
    state.deadline = state.deadline or time.monotonic() + gunicorn.seconds_for_writing()
    return state.deadline


def _run(step: Callable[[float], object]) -> None:
    """Take a step to its end. Ctrl-C, or a handler that raises, shortens the wait but loses nothing."""
    termination.wait_if_begun()
    uwsgi.ignore_stop_signals()
    try:
        step(max(writing_deadline(), time.monotonic() + DEADLINES.after_interrupt))
    except Exception:
        raise
    except BaseException:
        deadline = _exits.get(_Exit).deadline = time.monotonic() + DEADLINES.after_interrupt
        step(deadline)
    termination.wait_if_begun()


def _drain_at_exit() -> None:
    # An exception here would skip the other hooks and the wait for other threads.
    for step in list(_exits.get(_Exit).first_steps):
        with suppress(BaseException):
            step()
    with suppress(BaseException):
        _run(registry.drain_all)


def _close(**_: object) -> None:
    _run(registry.close_all)
    _exits.get(_Exit).hooks_have_run = True
    _run(registry.close_all)  # for a batcher that another thread started in between


class _ExitHook:
    """`atexit` runs its hooks and then lets go of them, which is the only moment after them all."""

    called = False

    def __call__(self) -> None:
        self.called = True
        _run(registry.flush_or_save_all)

    def __del__(self) -> None:
        # If forebay was first imported by another exit hook, this hook is dropped without a call.
        if self.called or not threading.main_thread().is_alive():
            _close()


@cache
def _hook_threading() -> None:
    # Executors still work in this hook only if their own was registered first.
    with suppress(RuntimeError, ImportError, AttributeError):
        importlib.import_module("concurrent.futures.thread")
        threading._register_atexit(_drain_at_exit)  # type: ignore[attr-defined]


def _hook_multiprocessing() -> None:
    """A forked child of `multiprocessing` runs none of its parent's exit hooks, but does run finalizers."""
    if (util := sys.modules.get("multiprocessing.util")) is None:
        return
    if util.is_exiting():
        _exits.get(_Exit).hooks_have_run = True

    def finalize(_: object = None) -> None:
        util.Finalize(None, _at_end_of_child, exitpriority=-1000)

    finalize()
    util.register_after_fork(_at_end_of_child, finalize)  # a child drops those made before it bootstraps


def _at_end_of_child() -> None:
    multiprocessing = sys.modules["multiprocessing"]
    is_child, threads_ended = (
        multiprocessing.parent_process() is not None,
        not threading.main_thread().is_alive(),
    )
    if is_child and not threads_ended:
        # Before Python 3.13 the wait for other threads, which may still put, comes next.
        if multiprocessing.get_start_method(allow_none=True) != "spawn":
            _close_after(threading, "_shutdown")
    elif is_child or not threads_ended:  # or a child of billiard, which waits for no thread
        _close()


def _close_after(module: Any, name: str) -> None:
    function = getattr(module, name)

    def then_close() -> None:
        try:
            function()
        finally:
            _close()

    setattr(module, name, then_close)


# On import, so that the exit hooks which a program registers later run first.
atexit.register(_ExitHook())
_hook_multiprocessing()
on_fork(in_child=_hook_multiprocessing)
