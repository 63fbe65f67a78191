"""Finds the multi-process server that this process belongs to, and the folder that its workers share."""

from __future__ import annotations

import os
import shutil
import socket
import sys
import tempfile
import traceback
from pathlib import Path

from forebay.model.per_process import this_process

# A server's worker has one of these modules at the bottom of its stack.
_WORKERS = ("gunicorn.workers.", "uvicorn._subprocess")
_MASTERS = ("gunicorn.arbiter",)


def server_pid() -> int | None:
    """The master of the gunicorn, uWSGI or `uvicorn --workers` that this process belongs to, if any."""
    if (uwsgi := sys.modules.get("uwsgi")) is not None:
        return int(uwsgi.masterpid()) or (this_process().pid if uwsgi.worker_id() <= 1 else os.getppid())
    modules = {
        str(frame.f_globals.get("__name__"))
        for top in [sys._getframe(), *sys._current_frames().values()]
        for frame, _ in traceback.walk_stack(top)
    }
    if any(module.startswith(_WORKERS) for module in modules):
        return os.getppid()
    return this_process().pid if modules.intersection(_MASTERS) else None


def root() -> Path:
    return Path(tempfile.gettempdir(), f"forebay-metrics-{os.geteuid()}")


def server_folder(master_pid: int) -> Path:
    """The folder has the host's name, because containers may share a temporary folder, and their pids."""
    return root() / f"{socket.gethostname()}@{master_pid}"


def remove_stale_folders() -> None:
    """Remove the folders of servers that have ended."""
    for folder in root().iterdir():
        host, _, pid = folder.name.rpartition("@")
        if host == socket.gethostname() and pid.isdecimal() and not _exists(int(pid)):
            shutil.rmtree(folder, ignore_errors=True)


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass  # the process exists, and belongs to another user
    return True
