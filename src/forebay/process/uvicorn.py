"""Drains as uvicorn shuts down, while its event loop still runs.

uvicorn handles SIGTERM itself. When it has shut down it restores the handler that it found and raises the
signal again, so no exit hook runs. It offers a library no hook either, so three methods are wrapped: `serve`
to learn whether that signal will be fatal, the lifespan's `shutdown` to flush while the application's
connections are open, and the server's `shutdown` to close the batchers last.
"""

from __future__ import annotations

import math
import signal
import sys
import time
from collections.abc import Callable
from functools import partial, wraps
from signal import SIGTERM
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from forebay.model.deadlines import DEADLINES
from forebay.model.per_process import this_process
from forebay.process import registry, signals
from forebay.waiting import TaskWaiter

_wrapped: WeakSet[type] = WeakSet()
_handler_found_by: WeakKeyDictionary[object, object] = WeakKeyDictionary()


def install() -> None:
    """Wrap uvicorn's server, if it has been imported. Doing it again adds nothing."""
    server_class = getattr(sys.modules.get("uvicorn.server"), "Server", None)
    if server_class is None or server_class in _wrapped:
        return
    _wrapped.add(server_class)
    serve, shutdown = server_class.serve, server_class.shutdown

    @wraps(serve)
    async def note_handler_then_serve(server: Any, *args: Any, **kwargs: Any) -> Any:
        _handler_found_by[server] = signal.getsignal(SIGTERM)
        return await serve(server, *args, **kwargs)

    @wraps(shutdown)
    async def shut_down_and_drain(server: Any, *args: Any, **kwargs: Any) -> Any:
        if server is not _handling_server():
            return await shutdown(server, *args, **kwargs)  # a server on a thread leaves the process running
        return await _Shutdown(server).run(partial(shutdown, server, *args, **kwargs))

    server_class.serve, server_class.shutdown = note_handler_then_serve, shut_down_and_drain
    if isinstance(server := _handling_server(), server_class):
        # A shutdown that has begun cannot be wrapped. Without the signal it ends through the exit hooks.
        captured = _captured(server)
        captured[:] = [number for number in captured if number != SIGTERM]


def _handling_server() -> Any:
    return getattr(signal.getsignal(SIGTERM), "__self__", None)


def _captured(server: Any) -> list[int]:
    return getattr(server, "_captured_signals", [])


class _Shutdown:
    """Owns the time that one server's shutdown has spent draining."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self._spent = 0.0

    async def run(self, shutdown: Callable[[], Any]) -> Any:
        lifespan = self._server.lifespan
        end_lifespan = lifespan.shutdown

        async def drain_then_end_lifespan() -> None:
            await TaskWaiter().offload(self._drain)  # the application is about to close what its sinks use
            await end_lifespan()

        lifespan.shutdown = drain_then_end_lifespan
        try:
            return await shutdown()
        finally:
            await TaskWaiter().offload(self._finish)

    def _is_fatal(self) -> bool:
        # A server that was serving before it was wrapped was started by uvicorn's command, or by gunicorn.
        found = _handler_found_by.get(self._server, signal.SIG_DFL)
        return SIGTERM in _captured(self._server) and signals.is_fatal(found)

    def _seconds_left(self) -> float:
        return max(DEADLINES.sigterm_writing - self._spent, 0) if self._is_fatal() else math.inf

    def _drain(self) -> None:
        began = time.monotonic()
        registry.drain_all(began + self._seconds_left())
        self._spent += time.monotonic() - began

    def _finish(self) -> None:
        if not self._is_fatal():
            self._drain()
        elif this_process().pid == 1:  # the kernel will drop the signal, so the program goes on
            registry.flush_or_save_all(time.monotonic() + self._seconds_left())
        else:
            registry.terminate(self._seconds_left())
