"""Unpickling runs code, so whatever forebay loads items from must be writable by its user alone."""

from __future__ import annotations

import os
import shlex
import stat
from pathlib import Path

from forebay.errors import StorageError


def check_private(path: str | Path) -> None:
    """Refuse a file or folder that another user owns or can write."""
    status = os.stat(path)
    if status.st_uid != os.geteuid():
        raise StorageError(
            f"{path} belongs to another user (uid {status.st_uid}), who could make this process run code; "
            "run as that user, or choose a folder of your own"
        )
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise StorageError(
            f"others can write to {path}, and so could make this process run code; "
            f"run chmod go-w {shlex.quote(str(path))}, or choose a folder of your own"
        )


def make_private(folder: str | Path) -> list[str]:
    """Make `folder` or check the one that is there. Gives the folders that a sync must cover to keep it."""
    folder = os.path.abspath(folder)
    parents = []
    if not os.path.isdir(folder):
        parents = [os.path.dirname(folder)]
        if not os.path.isdir(parents[0]):
            parents += _make_parents(parents[0])
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
        except FileExistsError:
            raise StorageError(f"{folder} is not a folder; move it, or choose another path") from None
    check_private(folder)
    return parents


def _make_parents(folder: str) -> list[str]:
    parent = os.path.dirname(folder)
    above = [] if os.path.isdir(parent) else _make_parents(parent)
    os.makedirs(folder, 0o755, exist_ok=True)  # whatever the umask, nobody else may swap what is inside
    return [parent, *above]


def sync_folder(folder: str | Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
