"""A folder in which the workers of one server post their figures, so that any one can report them all.

Each worker rewrites `<id>.json`, and holds a lock on `<id>.lock` for as long as it lives. The counts of dead
workers are folded into `retired`, which lists their ids. A reader takes no lock: it reads `retired` last and
skips the ids in it, so each worker counts exactly once, whenever a fold happens or is cut short.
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

from forebay.integrations.metrics.figures import METRICS, Figures, Key, combine, lasting

IDS_KEPT = 1000

# These are POSIX locks, which a child does not inherit. But a process never conflicts with its own, and
# gives one up by closing any descriptor of the file. So it must not test its own, nor fold twice at once.
_held: dict[str, int] = {}
_folding: dict[int, threading.Lock] = {}


class Board:
    """One process's place in `folder`. Its methods raise OSError, and are for one thread at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._retired = folder / "retired"
        self._id = os.urandom(8).hex()
        self._posted: Figures | None = None
        _held[self._id] = os.getpid()
        self._lock = FileIO(folder / f"{self._id}.lock", "w")
        fcntl.lockf(self._lock, fcntl.LOCK_EX)

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._lock.close()

    def post(self, figures: Figures) -> None:
        """Raises FileNotFoundError if this place has been removed, and a new one must be taken."""
        own = self._folder / f"{self._id}.json"
        # Touching them keeps away those who clean temporary folders by age.
        os.utime(own.with_suffix(".lock"))
        for path in (own, self._retired):
            with suppress(FileNotFoundError):
                os.utime(path)
        if figures != self._posted:
            _save(own, figures)
            self._posted = figures

    def total(self) -> Figures:
        """The counts of every worker there has been, and the gauges of those that live."""
        found = {}
        for path in self._folder.glob("*.json"):
            alive = self._is_alive(path.stem)
            figures, _ = _load(path)
            found[path.stem] = figures if alive else lasting(figures)
        retired, ids = _load(self._retired)
        return combine([retired, *(figures for id, figures in found.items() if id not in ids)])

    def fold(self) -> None:
        """Keep the folder small however many workers come and go. It does nothing if another is at it."""
        turn = _folding.setdefault(os.getpid(), threading.Lock())
        if not turn.acquire(blocking=False):
            return
        try:
            with FileIO(self._folder / "folding", "w") as lock:
                if _try_lock(lock, fcntl.LOCK_EX):
                    self._fold(
                        [path for path in self._folder.glob("*.json") if not self._is_alive(path.stem)]
                    )
        finally:
            turn.release()

    def _fold(self, dead: list[Path]) -> None:
        retired, ids = _load(self._retired)
        if fresh := [path for path in dead if path.stem not in ids]:
            total = combine([retired, *(lasting(_load(path)[0]) for path in fresh)])
            _save(self._retired, total, [*ids[-IDS_KEPT:], *(path.stem for path in fresh)])
        for path in dead:
            for suffix in (".new", ".lock", ".json"):
                path.with_suffix(suffix).unlink(missing_ok=True)

    def _is_alive(self, id: str) -> bool:
        if _held.get(id) == os.getpid():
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
    draft = path.with_suffix(".new")
    rows = [[*key, value] for key, value in figures.items()]
    draft.write_text(json.dumps({"figures": rows, "ids": ids}), encoding="ascii")
    draft.replace(path)


def _load(path: Path) -> tuple[Figures, list[str]]:
    """Nothing for a file that has just been folded, or that a power cut emptied."""
    try:
        saved = json.loads(path.read_bytes())
        return {Key(*key): value for *key, value in saved["figures"] if key[0] in METRICS}, saved["ids"]
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return {}, []
