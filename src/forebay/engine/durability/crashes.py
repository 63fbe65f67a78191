"""Finds an item that kills the process, over several starts.

Adopted items are noted on disk while they are decoded, and during the first call of each batch. A note is
cleared when that work ends or has run for `NOTE_SECONDS`, so a kill during an outage or a hang leaves none.
Whoever adopts a part and finds a note loads the noted items in up to `MOST_PIECES` pieces, one at a time. An
item that is noted alone at `MOST_DEATHS` deaths becomes a dead letter.

A process that keeps dying soon after it starts, for any reason, would always blame the first item. So before
it sends a noted item again, the adopter clears the notes, and waits for longer than the last process lasted
with that item. A death meanwhile is not the item's doing, and the search starts again. The first death is
weak evidence, since some item is usually in use during a replay, and the second can be a kill that happens to
come as the pause ends. So a third is needed, after a longer pause.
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
MOST_DEATHS = 3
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
        self._pauses: dict[str, float] = {}
        self._began: dict[tuple[str, Note], float] = {}
        """The notes that are on disk now, each with its stream, and when its work began."""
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
                longer_than_last_call = min(2 * note.milliseconds / 1000, NOTE_SECONDS)
                self._pauses[stream] = note.deaths * PAUSE_SECONDS + longer_than_last_call
                self._spool.write_notes(stream, [])
            self._explain(note, len(starts))
        if cuts:
            self._cuts[stream] = sorted(cuts)
        return max(cuts, default=0)

    def take_pause(self, stream: str) -> float:
        """The seconds to wait before the next load from `stream`."""
        return self._pauses.pop(stream, 0)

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
        self._writing.run(self._change, stream, note, self._clock())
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

    def refresh(self, now: float) -> float:
        """Clear the notes that have expired, and update the ages of the rest. Gives when the next expires."""
        if self._began and not self._writing.held_here():
            self._writing.run(self._refresh, now)
        return min(self._began.copy().values(), default=math.inf) + NOTE_SECONDS

    def _refresh(self, now: float) -> None:
        streams = {stream for stream, _ in self._began}
        self._began = {each: began for each, began in self._began.items() if now < began + NOTE_SECONDS}
        for stream in streams:
            self._write(stream)

    def _change(self, stream: str, note: Note, began: float | None) -> None:
        if began is not None:
            self._began[stream, note] = began
        elif self._began.pop((stream, note), None) is None:
            return
        self._write(stream)

    def _write(self, stream: str) -> None:
        now = self._clock()
        ages = {note: now - began for (of, note), began in self._began.items() if of == stream}
        notes = [note._replace(milliseconds=int(age * 1000)) for note, age in ages.items()]
        self._spool.write_notes(stream, notes)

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
                "trying it again after a pause (death %d of the %d that make it a dead letter)"
            )
            self._log.write(logging.WARNING, message, work, note.first, note.deaths, MOST_DEATHS)
        else:
            message = (
                "%d processes have ended while %s spooled item %d alone; "
                'setting it aside as a dead letter with the cause "crashed"'
            )
            self._log.write(logging.ERROR, message, note.deaths, work, note.first)
