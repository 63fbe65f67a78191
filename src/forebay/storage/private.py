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


def make_private(folder: str | Path) -> None:
    """Make `folder`, or check the one that is there."""
    try:
        _make(Path(folder), 0o700)
    except FileExistsError as error:
        raise StorageError(f"{error.filename} is not a folder; move it, or choose another path") from None
    check_private(folder)


def _make(folder: Path, mode: int) -> None:
    if not folder.is_dir():
        _make(folder.parent, 0o755)  # whatever the umask, nobody else may swap what is inside
        folder.mkdir(mode, exist_ok=True)
