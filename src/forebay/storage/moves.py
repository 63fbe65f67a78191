"""Tells whether a batcher's name has changed only because its file has moved along with its `dir`."""

from __future__ import annotations

import os
from pathlib import Path


def moved_together(old_name: str, old_dir: str, new_name: str, new_dir: str) -> bool:
    """Names such as `sqlite:///srv/app.db/events` hold the path of a file, and may go on past it."""
    (old_kind, _, old), (new_kind, _, new) = old_name.partition("://"), new_name.partition("://")
    if old_kind != new_kind or not all(path.startswith("/") for path in (old, new, old_dir)):
        return False
    if os.path.relpath(old, old_dir) != os.path.relpath(new, new_dir):
        return False
    # While the first file is where it was, the other is a copy or unrelated, so the user must decide.
    first, second = _file_in(old), _file_in(new)
    return second is not None and (first is None or first.samefile(second))


def _file_in(path: str) -> Path | None:
    return next(filter(os.path.isfile, (Path(path), *Path(path).parents)), None)
