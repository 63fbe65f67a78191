"""What gevent changes: workers are greenlets, and a fork copies them.

A child would finish a copied call, on its parent's connection. So a fork waits until no call is under way.
"""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from functools import cache
from typing import Any

from forebay.engine import lifecycle

FORK_PATIENCE = 10.0

_paused: dict[int, list[lifecycle.Running]] = {}
"""By the greenlet that is forking."""


def unpatched(module: str, name: str) -> Any:
    if (monkey := sys.modules.get("gevent.monkey")) is not None:
        return monkey.get_original(module, name)
    return getattr(sys.modules[module], name)


def watch() -> None:
    if (monkey := sys.modules.get("gevent.monkey")) is not None and monkey.is_module_patched("threading"):
        _hook_fork()


@cache
def _hook_fork() -> None:
    # This late, it runs ahead of the hooks that take locks, which must not be held while others run.
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_paused.clear)


def _pause() -> None:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    if "gevent.subprocess" in modules:
        return  # that child runs another program at once
    batchers = _paused[threading.get_ident()] = lifecycle.running()
    for batcher in batchers:
        batcher.pause(+1)
    deadline = time.monotonic() + FORK_PATIENCE
    while any(batcher.is_busy() for batcher in batchers) and time.monotonic() < deadline:
        time.sleep(0.001)


def _resume() -> None:
    for batcher in _paused.pop(threading.get_ident(), ()):
        batcher.pause(-1)
