"""gunicorn kills a worker that takes too long to exit, by default no later than a hung sink is given up."""

from __future__ import annotations

import math
import signal
import sys

from forebay.model.per_process import PerProcess

_workers = PerProcess[object]()


def note_worker(worker: object) -> None:
    """For a worker whose event loop handles its signals, so that no handler leads to it."""
    _workers.get(lambda: worker)


def seconds_for_writing() -> float:
    """Half of what this worker is allowed, which leaves time for its last request and for saving."""
    worker = _workers.peek() or getattr(signal.getsignal(signal.SIGUSR1), "__self__", None)
    if (base := sys.modules.get("gunicorn.workers.base")) is None or not isinstance(worker, base.Worker):
        return math.inf
    return float(min(worker.cfg.graceful_timeout, worker.cfg.timeout or math.inf)) / 2
