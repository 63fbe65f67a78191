"""uWSGI's master forks without Python's knowledge, just after it has loaded the application.

If another thread holds the GIL then, or is asking for it, the new worker hangs. If one so much as exists, a
worker on Python 3.14 crashes, since its own threads reuse a stack that the interpreter still refers to. The
master runs no exit hook either. So there each call sees its items written, and then ends our threads.
"""

from __future__ import annotations

import os
import sys

PATIENCE = 5.0


def is_here() -> bool:
    """With no master, the first worker loads the application and forks the rest."""
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is None or not hasattr(uwsgi, "worker_id"):
        return False
    return uwsgi.worker_id() == 0 and uwsgi.masterpid() in (0, os.getpid())
