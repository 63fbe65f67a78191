"""Flushes as gunicorn's own ASGI worker or granian shuts down, while the event loop still runs.

Both stop their loop without closing its asynchronous generators, so `engine.loop_end` is never told, and by
the exit hooks an async sink can no longer run. Neither offers a library a hook, so their methods are wrapped.
Without a lifespan granian has no such method, but it leaves its loop open, so that is run once more at exit.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any, TypeAlias
from weakref import WeakSet

from forebay.model.per_process import PerProcess
from forebay.process import exit, gunicorn, registry
from forebay.waiting import TaskWaiter

Shutdown: TypeAlias = Callable[[], Awaitable[object]]

_wrapped: WeakSet[type] = WeakSet()
_granian_loops = PerProcess[set[asyncio.AbstractEventLoop]]()


def install() -> None:
    """Wrap the servers that have been imported. Doing it again adds nothing."""
    _wrap("gunicorn.workers.gasgi", "ASGIWorker", "_shutdown", _end_gunicorn_worker)
    _wrap("gunicorn.asgi.lifespan", "LifespanManager", "shutdown", _end_lifespan)
    _wrap("granian.asgi", "LifespanProtocol", "shutdown", _end_lifespan)
    if "granian.server" in sys.modules and (loop := asyncio._get_running_loop()) is not None:
        _granian_loops.get(set).add(loop)
        exit.call_first(_drain_on_granian_loops)


def _drain_on_granian_loops() -> None:
    for loop in list(_granian_loops.get(set)):
        if not (loop.is_running() or loop.is_closed()):
            loop.run_until_complete(_drain())


def _wrap(
    module: str, class_name: str, name: str, around: Callable[[Any, Shutdown], Awaitable[None]]
) -> None:
    owner: Any = getattr(sys.modules.get(module), class_name, None)
    if (method := getattr(owner, name, None)) is None or owner in _wrapped:
        return
    _wrapped.add(owner)

    @wraps(method)
    async def wrapper(self: object, *args: Any, **kwargs: Any) -> None:
        await around(self, partial(method, self, *args, **kwargs))

    setattr(owner, name, wrapper)


async def _end_lifespan(_lifespan: object, shutdown: Shutdown) -> None:
    await _drain()  # the application is about to close what its sinks use
    try:
        await shutdown()
    finally:
        await _drain()  # what the application put as it shut down


async def _end_gunicorn_worker(worker: object, shutdown: Shutdown) -> None:
    gunicorn.note_worker(worker)
    try:
        await shutdown()
    finally:
        await _drain()  # gunicorn skips the lifespan in a quick stop, or if the application has none


async def _drain() -> None:
    await TaskWaiter().offload(partial(registry.drain_all, exit.writing_deadline()))
