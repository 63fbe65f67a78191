"""Splits the text of a CSV into records of cells, with their line numbers."""

from __future__ import annotations

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from forebay.model.parcel import Unreadable
from forebay.sources.files.decode import MAX_LINE, MAX_STRUCTURES, too_long, unreadable
from forebay.sources.files.formats.header import Layout
from forebay.sources.files.records import Place

_BAD_QUOTES = "the quotes do not pair up; put a cell that has a quote in quotes, and double the one inside"
_LENGTHENED = "this is the rest of a row that had no line end when it was loaded; check that row"


class Records(NamedTuple):
    """The records between two places. Each of `cells` is as wide as the header, and the rest are `faults`."""

    cells: Sequence[Sequence[str]]
    numbers: Sequence[int]
    faults: dict[int, Unreadable]
    size: int
    end: Place


class Splitter:
    """Owns the text after the last complete record. Of a line that is too long, it keeps only the start.

    Args:
        bare_nulls: If given, a cell that is one of these and has no quotes becomes None. A row of such cells
            is then a row of NULLs, and not an empty row.
    """

    def __init__(self, layout: Layout, most_lines: int, bare_nulls: frozenset[str] = frozenset()) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        self._layout, self._most_lines, self._bare_nulls = layout, most_lines, bare_nulls
        self._width = len(layout.headers)
        self._place = Place()
        self._mid_line = False
        self._lines: list[bytes] = []
        """Complete lines, the first of which opens a quote that has not been closed."""
        self._partial = bytearray()
        self._discarded: dict[bytes, int] = {}
        """For each overlong line in `_lines`, the length that was left out."""
        self._excess = 0

    def start_at(self, place: Place, *, mid_line: bool) -> None:
        self._place, self._mid_line = place, mid_line

    def holds_a_record(self) -> bool:
        return bool(self._lines or self._partial.strip())

    def feed(self, text: bytes) -> list[Records]:
        if self._partial.endswith(b"\r"):
            text = b"\r" + text
            self._partial.pop()
        lines = text.splitlines(keepends=True)
        # A last CR may be the first half of a line end.
        rest = b"" if text.endswith(b"\n") or not lines else lines.pop()
        if lines:
            self._hold(lines[0])
            lines[0] = self._release()
        self._hold(rest)
        in_quote = bool(self._lines)
        self._lines += lines
        if in_quote and not any(b'"' in line for line in lines) and sum(map(len, self._lines)) <= MAX_LINE:
            return []
        return list(self._split(ended=False))

    def finish(self) -> list[Records]:
        if self._partial.strip():
            self._lines.append(self._release())
        return list(self._split(ended=True))

    def _hold(self, text: bytes) -> None:
        kept = text[: max(MAX_LINE + 1 - len(self._partial), 0)]
        if text.endswith(b"\r") and len(kept) < len(text):
            kept += b"\r"
        self._partial += kept
        self._excess += len(text) - len(kept)

    def _release(self) -> bytes:
        line = bytes(self._partial)
        self._partial.clear()
        if self._excess:
            self._discarded[line], self._excess = self._excess, 0
        return line

    def _split(self, *, ended: bool) -> Iterator[Records]:
        lines, at = self._lines, 0
        while at < len(lines):
            some = lines[at : at + self._most_lines]
            records = self._regular(some) or self._one_by_one(lines, at, ended)
            count = records.end.number - self._place.number + (self._mid_line and not lines[at].strip())
            if not count:
                break
            at += count
            self._place, self._mid_line = records.end, False
            yield records
        self._lines = lines[at:]

    def _regular(self, lines: list[bytes]) -> Records | None:
        """The records of `lines` if each is one good row, as most are."""
        first, size = self._place.number + 1, sum(map(len, lines))
        if (
            first <= self._layout.last_line
            or self._mid_line
            or not (self._width and all(self._layout.headers))
        ):
            return None
        if size > MAX_STRUCTURES and max(map(len, lines)) > MAX_STRUCTURES:
            return None
        with suppress(csv.Error, UnicodeDecodeError):
            cells = list(self._reader(map(bytes.decode, lines)))
            if len(cells) == len(lines) and set(map(len, cells)) == {self._width}:
                starts = {row[0].strip(" \t\ufeff") for row in cells}
                if self._layout.headers[0] not in starts and (
                    "" not in starts or all(map(str.strip, map("".join, cells)))
                ):
                    end = Place(self._place.offset + size, first + len(lines) - 1)
                    if self._bare_nulls:
                        cells = list(map(self._with_nulls, cells, lines))
                    return Records(cells, range(first, end.number + 1), {}, size, end)
        return None

    def _one_by_one(self, lines: list[bytes], at: int, ended: bool) -> Records:
        cells, numbers, faults = [], [], {}
        offset, number, _ = self._place
        stop = min(at + self._most_lines, len(lines))
        while at < stop:
            outcome: list[str] | Unreadable | None
            count, counted = 1, True
            if self._mid_line and offset == self._place.offset:
                counted = bool(lines[at].strip())  # a bare line end belongs to the row that lacked it
                outcome = unreadable(lines[at], _LENGTHENED) if counted else None
            elif number < self._layout.last_line:
                outcome = None
            elif found := self._next_record(lines, at, ended):
                outcome, count = found
            else:
                break
            if isinstance(outcome, Unreadable):
                faults[number + 1] = outcome
            elif outcome is not None:
                cells.append(outcome)
                numbers.append(number + 1)
            for line in lines[at : at + count]:
                offset += len(line) + (self._discarded.pop(line, 0) if len(line) > MAX_LINE else 0)
            number, at = number + count * counted, at + count
        return Records(cells, numbers, faults, offset - self._place.offset, Place(offset, number))

    def _next_record(
        self, lines: list[bytes], at: int, ended: bool
    ) -> tuple[list[str] | Unreadable | None, int] | None:
        """What the record at `lines[at]` comes to, and its number of lines. None if more must be read."""
        line, delimiter = lines[at], self._layout.delimiter
        if len(line) > MAX_LINE:
            return too_long(line), 1
        if (
            len(line) > MAX_STRUCTURES
            and b'"' not in line
            and line.count(delimiter.encode()) > MAX_STRUCTURES
        ):
            return unreadable(line, f"the record is over the limit of {MAX_STRUCTURES:,} cells"), 1
        ran_out = False

        def texts() -> Iterator[str]:
            nonlocal ran_out
            size = 0
            for index in range(at, len(lines)):
                if (size := size + len(lines[index])) > MAX_LINE:
                    return
                yield lines[index].decode(errors="replace")
            ran_out = True

        reader = self._reader(texts())
        try:
            cells, count = next(reader), reader.line_num
        except csv.Error:
            if ran_out and not ended:
                return None
            if delimiter != "\t":
                return unreadable(line, _BAD_QUOTES), 1
            cells, count = _unquoted(line), 1
        # A TSV need not quote, so a quote that starts a cell may pair up by chance with one in a later row.
        if count > 1 and delimiter == "\t" and all(map(self._is_unquoted_row, lines[at : at + count])):
            cells, count = _unquoted(line), 1
        return self._fitted(cells, b"".join(lines[at : at + count])), count

    def _is_unquoted_row(self, line: bytes) -> bool:
        """Whether the line is a full row by itself. One that starts with a tab may be indented text."""
        return line.count(b"\t") == self._width - 1 and not line.startswith(b"\t")

    def _fitted(self, cells: list[str], text: bytes) -> list[str] | Unreadable | None:
        """The cells if they fit the header. None for an empty row, and for the header of a joined file."""
        headers, stripped = self._layout.headers, [cell.strip(" \t\ufeff\0\x1a") for cell in cells]
        is_empty = not any(stripped) and not (self._bare_nulls and max(len(cells), 1) == self._width)
        if is_empty or (self._width > 1 and stripped == headers):
            return None
        if "\ufffd" in "".join(cells) and isinstance((fault := unreadable(text, "")).data, bytes):
            return fault
        needed = max((place for place, header in enumerate(headers, 1) if header), default=0)
        if max(len(cells), 1) < needed or any(stripped[self._width :]):
            return unreadable(text, f"the header has {needed:,} cells, but the row has {len(cells):,}")
        if any(cell and not header for cell, header in zip(stripped, headers, strict=False)):
            return unreadable(text, "the row has a value in a column that has no header; give it one")
        cells = (cells + [""] * self._width)[: self._width]
        return self._with_nulls(cells, text) if self._bare_nulls else cells

    def _with_nulls(self, cells: list[str], record: bytes) -> list[Any]:
        """The `csv` module does not say which cells had quotes, so they are found again in the record."""
        if self._bare_nulls.isdisjoint(cells):
            return cells
        text, at, marked = record.decode(errors="replace"), 0, []
        for cell in cells:
            while self._layout.spaced and text.startswith(" ", at):
                at += 1
            is_quoted = text.startswith('"' + cell.replace('"', '""') + '"', at)
            marked.append(None if cell in self._bare_nulls and not is_quoted else cell)
            at += len(cell) + (cell.count('"') + 2 if is_quoted else 0) + 1
        return marked

    def _reader(self, lines: Iterator[str]) -> csv.Reader:  # type: ignore[name-defined]
        layout = self._layout
        return csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=layout.spaced, strict=True)


def _unquoted(line: bytes) -> list[str]:
    return line.decode(errors="replace").rstrip("\r\n").split("\t")
