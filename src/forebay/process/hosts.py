"""What can be told of the server that runs this process."""

import os
import sys


def in_uwsgi_master() -> bool:
    """With no master, the first worker loads the application and forks the rest."""
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is None or not hasattr(uwsgi, "worker_id"):
        return False
    return uwsgi.worker_id() == 0 and uwsgi.masterpid() in (0, os.getpid())
