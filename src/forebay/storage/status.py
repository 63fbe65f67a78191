"""The small file in which each process on a `dir` shows its figures.

`Stats.last_error` may quote an item, so it is never written here. Older releases wrote it, so it is never
read either.
"""

from __future__ import annotations

import json
import os
import socket
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from forebay.model.per_process import this_process
from forebay.model.stats import Stats

FOLDER = "status"

_PUBLIC_FIELDS = {field.name for field in fields(Stats)} - {"last_error"}


@dataclass(frozen=True, slots=True)
class Status:
    """One process's figures as of `time`. The file outlives a killed process until its items are adopted."""

    stream: str
    name: str
    host: str
    pid: int
    time: float
    stats: Stats


def write(dir: str | os.PathLike[str], stream: str, name: str, stats: Stats) -> None:
    folder = Path(dir, FOLDER)
    folder.mkdir(mode=0o700, exist_ok=True)
    status = Status(
        stream, name, socket.gethostname(), this_process().pid, time.time(), replace(stats, last_error=None)
    )
    temporary = folder / f"{stream}.new"
    temporary.write_text(json.dumps(asdict(status)), encoding="ascii")
    temporary.replace(folder / f"{stream}.json")


def remove(dir: str | os.PathLike[str], stream: str) -> None:
    for suffix in ("json", "new"):
        with suppress(OSError):
            Path(dir, FOLDER, f"{stream}.{suffix}").unlink()


def read_all(dir: str | os.PathLike[str]) -> list[Status]:
    """Every status in `dir`. A file that has just gone, or that a power cut emptied, is skipped."""
    found = []
    for path in sorted(Path(dir, FOLDER).glob("*.json")):
        with suppress(OSError, ValueError, TypeError, KeyError):
            values = json.loads(path.read_bytes())
            stats = Stats(
                **{name: values["stats"][name] for name in _PUBLIC_FIELDS.intersection(values["stats"])}
            )
            found.append(Status(**{**values, "stats": stats}))
    return found
