"""The files in which a server's workers publish their figures, so that any worker can report them all.

Each worker rewrites `<id>.json`, and holds a lock on `<id>.lock` for as long as it lives. Compaction adds the
counts of dead workers to the file `retired`, lists their ids there, and then deletes their files.

Each worker must count exactly once, even if a compaction is running or was interrupted. So a reader, which
takes no lock, reads `retired` last and skips the ids listed in it.
"""

from __future__ import annotations

import fcntl
import json
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path

from forebay.integrations.metrics.figures import METRICS, Figures, Key, combine, without_gauges
from forebay.model.per_process import PerProcess

IDS_KEPT = 1000

# The files have POSIX locks, which a child does not inherit. But a process never conflicts with its own lock,
# and releases it by closing any descriptor of the file. So a process must not test the lock of its own file,
# nor compact in two threads at once.
_own_ids = PerProcess[set[str]]()
_compaction_locks: PerProcess[threading.Lock] = PerProcess()


class WorkerFile:
    """Owns one process's file and lock in `folder`. Its methods raise OSError, and are not thread-safe."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._retired = folder / "retired"
        self._id = os.urandom(8).hex()
        self._published: Figures | None = None
        _own_ids.get(set).add(self._id)
        self._lock = FileIO(folder / f"{self._id}.lock", "w")
        fcntl.lockf(self._lock, fcntl.LOCK_EX)

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._lock.close()

    def publish(self, figures: Figures) -> None:
        """Raises FileNotFoundError if the file has been removed, and a new `WorkerFile` is needed."""
        own = self._folder / f"{self._id}.json"
        # Tools that clean temporary folders delete files by age.
        os.utime(own.with_suffix(".lock"))
        for path in (own, self._retired):
            with suppress(FileNotFoundError):
                os.utime(path)
        if figures != self._published:
            _save(own, figures)
            self._published = figures

    def total(self) -> Figures:
        """The counts of every worker there has been, and the gauges of those that live."""
        found = {}
        for path in self._folder.glob("*.json"):
            alive = self._is_alive(path.stem)
            figures, _ = _load(path)
            found[path.stem] = figures if alive else without_gauges(figures)
        retired, ids = _load(self._retired)
        return combine([retired, *(figures for id, figures in found.items() if id not in ids)])

    def compact(self) -> None:
        """Merge dead workers' files, to keep the folder small. It is skipped while another caller does so."""
        thread_lock = _compaction_locks.get(threading.Lock)
        if not thread_lock.acquire(blocking=False):
            return
        try:
            with FileIO(self._folder / "folding", "w") as lock:
                if _try_lock(lock, fcntl.LOCK_EX):
                    self._compact(
                        [path for path in self._folder.glob("*.json") if not self._is_alive(path.stem)]
                    )
        finally:
            thread_lock.release()

    def _compact(self, dead: list[Path]) -> None:
        retired, ids = _load(self._retired)
        if fresh := [path for path in dead if path.stem not in ids]:
            total = combine([retired, *(without_gauges(_load(path)[0]) for path in fresh)])
            _save(self._retired, total, [*ids[-IDS_KEPT:], *(path.stem for path in fresh)])
        for path in dead:
            for suffix in (".new", ".lock", ".json"):
                path.with_suffix(suffix).unlink(missing_ok=True)

    def _is_alive(self, id: str) -> bool:
        if id in _own_ids.get(set):
            return True
        try:
            with FileIO(self._folder / f"{id}.lock") as lock:
                return not _try_lock(lock, fcntl.LOCK_SH)
        except FileNotFoundError:
            return False


def _try_lock(file: FileIO, how: int) -> bool:
    try:
        fcntl.lockf(file, how | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _save(path: Path, figures: Figures, ids: Sequence[str] = ()) -> None:
    temporary = path.with_suffix(".new")
    rows = [[*key, value] for key, value in figures.items()]
    temporary.write_text(json.dumps({"figures": rows, "ids": ids}), encoding="ascii")
    temporary.replace(path)


def _load(path: Path) -> tuple[Figures, list[str]]:
    """Nothing for a file that has just been compacted, or that a power cut emptied."""
    try:
        saved = json.loads(path.read_bytes())
        return {Key(*key): value for *key, value in saved["figures"] if key[0] in METRICS}, saved["ids"]
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return {}, []
