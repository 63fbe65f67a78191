"""gunicorn kills a worker that takes too long to exit, by default no later than a hung sink is given up."""

from __future__ import annotations

import math
import signal
import sys


def seconds_for_writing() -> float:
    """Half of what this worker is allowed, which leaves time for its last request and for saving."""
    worker = getattr(signal.getsignal(signal.SIGUSR1), "__self__", None)  # every kind handles that signal
    if (base := sys.modules.get("gunicorn.workers.base")) is None or not isinstance(worker, base.Worker):
        return math.inf
    return float(min(worker.cfg.graceful_timeout, worker.cfg.timeout or math.inf)) / 2
