"""What gevent changes: workers are greenlets, and a fork copies them.

A child would finish a copied call, on its parent's connection. So a fork waits until no call is under way.
"""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from forebay.model.per_process import on_fork, this_process
from forebay.process import registry

FORK_PATIENCE = 10.0

_paused: dict[int, list[registry.Managed]] = {}
"""By the greenlet that is forking."""


def unpatched(module: str, name: str) -> Any:
    if (monkey := sys.modules.get("gevent.monkey")) is not None:
        return monkey.get_original(module, name)
    return getattr(sys.modules[module], name)


def install() -> None:
    if (monkey := sys.modules.get("gevent.monkey")) is not None and monkey.is_module_patched("threading"):
        _hook_fork()


@contextmanager
def thread_scope() -> Iterator[None]:
    process = this_process()
    yield
    if not process.is_current() and "gevent" in sys.modules:
        threading.Event().wait()  # a fork copied this greenlet, and `threading` would fail to end it


@cache
def _hook_fork() -> None:
    # Added this late, `_pause` runs before the hooks that take locks, which the workers may need to finish.
    on_fork(before=_pause, in_parent=_resume, in_child=_paused.clear)


def _pause() -> None:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    if "gevent.subprocess" in modules:
        return  # that child runs another program at once
    engines = _paused[threading.get_ident()] = registry.running()
    for engine in engines:
        engine.pause(+1)
    deadline = time.monotonic() + FORK_PATIENCE
    while any(engine.is_busy() for engine in engines) and time.monotonic() < deadline:
        time.sleep(0.001)


def _resume() -> None:
    for engine in _paused.pop(threading.get_ident(), ()):
        engine.pause(-1)
