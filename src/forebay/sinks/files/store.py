"""An fsspec file system, on which an object appears whole or not at all."""

from __future__ import annotations

import fnmatch
import os
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from uuid import uuid4

from forebay.sinks.connections import driver
from forebay.storage.disk import Disk

_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az"}
"""An upload to these is atomic. Anywhere else the object is written under a hidden name, then renamed."""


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
        """The paths below `folder` that match a pattern at each level, those that sort last first.

        Unlike `glob`, it lists a folder only when it is reached, so finding one object is cheap.
        """
        self.fs.invalidate_cache()
        try:
            entries = self.fs.ls(folder, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return
        for path in sorted((entry.rstrip("/") for entry in entries), reverse=True):
            name = posixpath.basename(path)
            if path != folder and not name.startswith((".", "_")) and fnmatch.fnmatchcase(name, patterns[0]):
                yield from self.find(path, patterns[1:]) if patterns[1:] else [path]


def _put_durably(hidden: str, path: str, data: bytes) -> None:
    """fsspec does not sync local files, and a batch that is written must outlast a power cut."""
    changed = [os.path.dirname(path)]
    while not os.path.isdir(changed[-1]):
        changed.append(os.path.dirname(changed[-1]))
    os.makedirs(changed[0], exist_ok=True)
    with open(hidden, "xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(hidden, path)
    for folder in changed:
        Disk().sync(folder)
