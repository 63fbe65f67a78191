"""Finds an item that kills the process, over several starts.

Adopted items are noted on disk while they are decoded, and during the first call of each batch. A note is
cleared when that work ends or has run for `NOTE_SECONDS`, so a kill during an outage or a hang leaves none.
Whoever adopts a part and finds a note loads the noted items in up to `MOST_PIECES` pieces, one at a time. An
item that is noted alone at `MOST_DEATHS` deaths becomes a dead letter.

A process that keeps dying just after it starts, for any reason, would always blame the first item. So before
the second test of an item, the adopter clears the notes and waits for `PAUSE_SECONDS`. A death meanwhile is
not the item's doing, and the search starts again.
"""

from __future__ import annotations

import logging
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from forebay.engine.log import RateLimitedLog
from forebay.storage.spool.notes import Note
from forebay.storage.spool.spool import Spool
from forebay.waiting import InterruptSafeLock

NOTE_SECONDS = 10.0
PAUSE_SECONDS = 1.0
MOST_PIECES = 32
MOST_DEATHS = 2
CRASHED = f"the process ended {MOST_DEATHS} times while it handled this item alone"


class CrashNotes:
    """Owns the notes that were found, and those of this process. Call it without the engine's lock."""

    def __init__(self, spool: Spool, log: RateLimitedLog, clock: Callable[[], float]) -> None:
        self._spool = spool
        self._log = log
        self._clock = clock
        self._cuts: dict[str, list[int]] = {}
        """Per stream, the numbers at which a load must stop."""
        self._found_alone: dict[tuple[str, int], Note] = {}
        self._pause_due: set[str] = set()
        self._expiry: dict[tuple[str, Note], float] = {}
        """The notes that are on disk now, each with its stream."""
        self._writing = InterruptSafeLock()

    def adopt(self, stream: str) -> int:
        """Read and log the notes of a part. Gives the number after the last noted item, or 0."""
        cuts: set[int] = set()
        for note in self._spool.notes(stream):
            count = note.last - note.first + 1
            starts = range(note.first, note.last + 1, -(-count // MOST_PIECES))
            cuts.update(starts, [note.last + 1])
            if count == 1:
                self._found_alone[stream, note.first] = note
            if 0 < note.deaths < MOST_DEATHS:
                self._pause_due.add(stream)
                self._spool.write_notes(stream, [])
            self._explain(note, len(starts))
        if cuts:
            self._cuts[stream] = sorted(cuts)
        return max(cuts, default=0)

    def take_pause(self, stream: str) -> float:
        """The seconds to wait before the next load from `stream`."""
        due = stream in self._pause_due
        self._pause_due.discard(stream)
        return PAUSE_SECONDS if due else 0

    def piece_end(self, stream: str, first: int) -> float:
        """The number at which a load that begins with item `first` must stop."""
        cuts = self._cuts.get(stream, [])
        return cuts[at] if (at := bisect_right(cuts, first)) < len(cuts) else math.inf

    def verdict(self, stream: str, number: int) -> Note | None:
        """The item's last note, if the item must become a dead letter."""
        note = self._found_alone.get((stream, number))
        return note if note is not None and note.deaths >= MOST_DEATHS else None

    def add(self, stream: str, first: int, last: int, *, decoding: bool = False) -> Note:
        earlier = self._found_alone.get((stream, first))
        deaths = 0 if first < last else 1 + (earlier.deaths if earlier else 0)
        note = Note(first, last, decoding, deaths)
        self._writing.run(self._change, stream, note, self._clock() + NOTE_SECONDS)
        return note

    def clear(self, stream: str, note: Note) -> None:
        self._writing.run(self._change, stream, note, None)

    @contextmanager
    def decoding(self, stream: str, first: int, last: int) -> Iterator[None]:
        note = self.add(stream, first, last, decoding=True)
        try:
            yield
        finally:
            self.clear(stream, note)

    def clear_expired(self, now: float) -> float:
        """Gives the time at which the next note expires."""
        for (stream, note), expiry in self._expiry.copy().items():
            if expiry <= now and not self._writing.held_here():
                self.clear(stream, note)
        return min(self._expiry.copy().values(), default=math.inf)

    def _change(self, stream: str, note: Note, expiry: float | None) -> None:
        if expiry is not None:
            self._expiry[stream, note] = expiry
        elif self._expiry.pop((stream, note), None) is None:
            return
        self._spool.write_notes(stream, [each for of, each in self._expiry if of == stream])

    def _explain(self, note: Note, pieces: int) -> None:
        work = "decoding" if note.decoding else "writing"
        if note.first < note.last:
            message = (
                "an earlier process ended while %s spooled items %d to %d; "
                "sending them in %d parts, to find out whether one of them kills the process"
            )
            self._log.write(logging.WARNING, message, work, note.first, note.last, pieces)
        elif note.deaths < MOST_DEATHS:
            message = (
                "an earlier process ended while %s spooled item %d alone; "
                "trying it again after a pause, and if this process ends too, it becomes a dead letter"
            )
            self._log.write(logging.WARNING, message, work, note.first)
        else:
            message = (
                "%d processes have ended while %s spooled item %d alone; "
                'setting it aside as a dead letter with the cause "crashed"'
            )
            self._log.write(logging.ERROR, message, note.deaths, work, note.first)
