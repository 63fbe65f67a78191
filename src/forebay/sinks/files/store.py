"""An fsspec file system, on which an object appears whole or not at all."""

from __future__ import annotations

import fcntl
import fnmatch
import os
import posixpath
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from uuid import uuid4

from forebay.sinks.connections import driver
from forebay.storage.disk import Disk, full_sync

_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az"}
"""An upload to these is atomic. Anywhere else the object is written under a hidden name, then renamed."""

ABANDONED_AFTER = 3600.0
"""The age in seconds at which a temporary file is taken for that of a writer that was killed."""

_TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{8}-\d{12,}-[0-9a-f]{20}\.[a-z.]+\.[0-9a-f]{8}\.tmp")
_LONGEST_SWEEP = 2.0


class Store:
    """Owns one fsspec client. Its methods raise whatever that client raises."""

    def __init__(self, protocol: str, options: Mapping[str, Any], timeout: float) -> None:
        self._protocol = protocol
        self._timeout = timeout
        self.is_object_store = protocol in _OBJECT_STORES
        self.fs = driver("fsspec", "files").filesystem(protocol, skip_instance_cache=True, **options)
        if protocol in ("s3", "s3a"):
            # The batcher does the retrying. Up to 25 hidden attempts would turn every failure into a timeout.
            self.fs.retries = 1
            self.fs.config_kwargs = {"retries": {"total_max_attempts": 1}, **self.fs.config_kwargs}

    def put(self, path: str, data: bytes) -> None:
        """Write an object, or replace it."""
        if self.is_object_store:
            self.fs.pipe_file(path, data, timeout=self._timeout)
            return
        folder, name = posixpath.split(path)
        hidden = f"{folder}/.{name}.{uuid4().hex[:8]}.tmp"
        try:
            if self._protocol == "file":
                _put_durably(hidden, path, data)
            else:
                self.fs.makedirs(folder, exist_ok=True)
                self.fs.pipe_file(hidden, data)
                self.fs.mv(hidden, path)
        except BaseException:
            with suppress(Exception):
                self.fs.rm_file(hidden)
            raise

    def find(self, folder: str, patterns: list[str]) -> Iterator[str]:
        """The paths below `folder` that match a pattern at each level, the latest first.

        Unlike `glob`, it lists a folder only when it is reached, so finding one object is cheap.
        """
        for path in self._entries(folder):
            if _matches(path, patterns[0]):
                yield from self.find(path, patterns[1:]) if patterns[1:] else [path]

    def sweep(self, folder: str, patterns: list[str]) -> None:
        """Delete the temporary files that killed writers left beside the objects that `find` would give.

        It never raises, since the user may have no right to list or delete. It soon gives up, so it begins
        with the folders that sort last, which are the newest if they are named by date.
        """
        deadline = time.monotonic() + _LONGEST_SWEEP
        unlisted = [] if self.is_object_store else [(folder, patterns[:-1])]
        while unlisted and time.monotonic() < deadline:
            folder, levels = unlisted.pop()
            with suppress(Exception):
                for path in reversed(self._entries(folder)):
                    if levels and _matches(path, levels[0]):
                        unlisted.append((path, levels[1:]))
                    elif _TEMPORARY_NAME.fullmatch(posixpath.basename(path)) and self._is_abandoned(path):
                        self.fs.rm_file(path)

    def _is_abandoned(self, path: str) -> bool:
        """A mistake loses nothing: the writer's rename fails, and its batch is sent again."""
        # A local writer takes its lock just after it makes the file, and before it writes.
        if self._protocol == "file" and os.path.getsize(path):
            return not Disk().is_locked(path)
        return bool(time.time() - self.fs.modified(path).timestamp() > ABANDONED_AFTER)

    def _entries(self, folder: str) -> list[str]:
        """The paths in `folder`: its objects, newest first, and its folders, those that sort last first."""
        self.fs.invalidate_cache()
        try:
            entries = self.fs.ls(folder, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        times = {entry["name"].rstrip("/"): _modified(entry) for entry in entries}
        return sorted(times.keys() - {folder}, key=lambda path: (times[path], path), reverse=True)


def _modified(entry: Mapping[str, Any]) -> str:
    """Text that sorts by the time at which an object was written. Each store has its own name for that."""
    names = ("mtime", "LastModified", "last_modified") if entry["type"] == "file" else ()
    return next((str(entry[name]) for name in names if entry.get(name)), "")


def _matches(path: str, pattern: str) -> bool:
    name = posixpath.basename(path)
    return not name.startswith((".", "_")) and fnmatch.fnmatchcase(name, pattern)


def _put_durably(hidden: str, path: str, data: bytes) -> None:
    """fsspec does not sync local files, and a batch that is written must outlast a power cut."""
    changed = [os.path.dirname(path)]
    while not os.path.isdir(changed[-1]):
        changed.append(os.path.dirname(changed[-1]))
    os.makedirs(changed[0], exist_ok=True)
    with open(hidden, "xb") as file:
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(file, fcntl.LOCK_EX)  # tells `_is_abandoned` that the writer is running
        file.write(data)
        file.flush()
        full_sync(file.fileno())
        os.replace(hidden, path)
    for folder in changed:
        Disk().sync(folder)
