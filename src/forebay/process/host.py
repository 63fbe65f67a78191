"""What this process does at each step of an engine's life. It implements `forebay.engine.host.Host`."""

from __future__ import annotations

import math
from typing import Literal

from forebay.process import (
    abrupt_exit,
    asgi_servers,
    exit,
    gevent,
    registry,
    signals,
    termination,
    uvicorn,
    uwsgi,
)
from forebay.process.registry import Managed
from forebay.waiting import InterruptSafeLock
from forebay.waiting.threads import thread_scopes

thread_scopes.extend([uwsgi.thread_scope, gevent.thread_scope])


class ProcessHost:
    """It has no state of its own."""

    def forks_run_hooks(self) -> bool:
        return not uwsgi.is_host()

    def threads_allowed(self) -> Literal["all", "workers", "none"]:
        # The spool's thread wakes on a timer, and could hold a lock when uWSGI's master forks.
        return "all" if not uwsgi.in_master() else "none" if uwsgi.MASTER_FORBIDS_THREADS else "workers"

    def created(self, engine: Managed) -> None:
        if engine.options.handle_sigterm:
            signals.install(engine)
            uvicorn.install()
            asgi_servers.install()

    def starting(self, engine: Managed) -> None:
        def flush_or_close() -> None:
            if not engine.drain(math.inf):
                registry.close([engine])

        registry.add(engine)
        exit.install()
        gevent.install()
        self.created(engine)
        if engine.options.handle_sigterm:
            signals.arm()
        if termination.has_begun():
            engine.hold_producers()
        elif exit.hooks_have_run():
            engine.call_after_each_put(flush_or_close)

    def started(self, engine: Managed) -> None:
        if uwsgi.in_master():
            uwsgi.EngineInMaster(engine).begin()

    def finished(self, engine: Managed) -> None:
        registry.remove(engine)

    def close_returned(self, engine: Managed) -> None:
        signals.uninstall(engine)

    def close_interrupted(self, engine: Managed, lock: InterruptSafeLock, deadline: float) -> None:
        abrupt_exit.close_before(lock, lambda: registry.close([engine], deadline))
