"""Cuts bytes, however they arrive, into chunks of numbered rows. It does no I/O."""

from __future__ import annotations

from codecs import BOM_UTF8
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from forebay.model.parcel import Unreadable
from forebay.sources.files.decode import MAX_LINE, Row, decode_lines

_MOST_LINES = 1000


class Place(NamedTuple):
    """A point between lines: the bytes and the lines before it."""

    offset: int = 0
    line: int = 0


class Chunk(NamedTuple):
    """The rows between two places, with their line numbers. Blank lines have no row."""

    rows: Sequence[Row | Unreadable]
    numbers: Sequence[int]
    size: int
    end: Place

    def without(self, lines: Container[int]) -> Chunk:
        rest = [place for place, number in enumerate(self.numbers) if number not in lines]
        return self._replace(rows=[self.rows[x] for x in rest], numbers=[self.numbers[x] for x in rest])


class LineParser:
    """Holds the unfinished line, of which it keeps no more than proves it too long.

    Args:
        most_lines: Most lines in a chunk, which is the step in which progress is recorded.
        mid_line: `start` follows a row that had no newline yet.
    """

    def __init__(self, most_lines: int, start: Place = Place(), *, mid_line: bool = False) -> None:  # noqa: B008
        self.place = start
        self._most_lines = min(most_lines, _MOST_LINES)
        self._mid_line = mid_line
        self._held = bytearray()
        self._let_go = 0

    def feed(self, data: bytes) -> Iterator[Chunk]:
        """The lines that `data` completes."""
        *lines, rest = data.split(b"\n")
        if lines:
            self._hold(lines[0])
            lines[0] = self._release()
        for first in range(0, len(lines), self._most_lines):
            some = lines[first : first + self._most_lines]
            yield self._cut(some, newlines=len(some))
        self._hold(rest)

    def finish(self) -> Chunk:
        """The last line, if it has no newline, or else an empty chunk."""
        if not self._held.strip():
            return Chunk((), (), 0, self.place)
        return self._cut([self._release()], newlines=0)

    def _hold(self, data: bytes) -> None:
        room = MAX_LINE + 1 - len(self._held)
        self._held += data[:room]
        self._let_go += max(len(data) - room, 0)

    def _release(self) -> bytes:
        line = bytes(self._held)
        self._held.clear()
        return line

    def _cut(self, lines: list[bytes], newlines: int) -> Chunk:
        # The newline that a row was waiting for ends that row's line, not a new one.
        first = self.place.line + (0 if self._mid_line and _is_blank(lines[0]) else 1)
        size = sum(map(len, lines)) + newlines
        self.place = Place(self.place.offset + size + self._let_go, first + len(lines) - 1)
        self._mid_line, self._let_go = False, 0
        rows = decode_lines(lines)
        numbers: Sequence[int] = range(first, first + len(lines))
        if Unreadable in map(type, rows):
            kept = [index for index, line in enumerate(lines) if not _is_blank(line)]
            rows, numbers = [rows[index] for index in kept], [numbers[index] for index in kept]
        return Chunk(rows, numbers, size, self.place)


def _is_blank(line: bytes) -> bool:
    return len(line) <= MAX_LINE and not line.removeprefix(BOM_UTF8).strip()
