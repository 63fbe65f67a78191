"""Splits the text of a CSV into columns of cells, with the line number of each row.

Most runs of lines are regular: they hold good rows and nothing else. Such a run is checked and split as a
whole, which is about ten times as fast. Any other run is read one record at a time.
"""

from __future__ import annotations

import csv
import io
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from itertools import accumulate, compress
from typing import Any, NamedTuple

from forebay.model.parcel import Unreadable
from forebay.sources.files.decode import LENGTHENED, MAX_LINE, MAX_STRUCTURES, too_long, unreadable
from forebay.sources.files.formats.header import CSVLayout
from forebay.sources.files.records import Place

_BAD_QUOTES = "the quotes do not pair up; put a cell that has a quote in quotes, and double the one inside"
_LINE_END = re.compile(rb"\r\n?|\n")
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_NOT_SPACE = re.compile(rb"\S")
_PADDING = " \t\ufeff\0\x1a"
_RUN_BYTES = MAX_STRUCTURES
"""The most text in a regular run. It is too little to hold a record that is over a limit."""


class Records(NamedTuple):
    """The records between two places: the cells of the good rows in each named column, and `faults`."""

    columns: Sequence[Sequence[Any]]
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

    def __init__(self, layout: CSVLayout, most_lines: int, bare_nulls: frozenset[str] = frozenset()) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        self._layout, self._most_lines, self._bare_nulls = layout, most_lines, bare_nulls
        self._width = len(layout.headers)
        self._run_of_lines = re.compile(rb"(?:[^\n]*+\n){1,%d}+" % most_lines)
        self._all_but_separators = bytes(set(range(256)) - set(layout.delimiter.encode() + b"\r\n"))
        self._place = Place()
        self._mid_line = False
        self._text = bytearray()
        self._discarded = 0
        """The length that was left out of the first line of `_text`."""

    def start_at(self, place: Place, *, mid_line: bool) -> None:
        self._place, self._mid_line = place, mid_line

    def holds_a_record(self) -> bool:
        return _NOT_SPACE.search(self._text) is not None

    def feed(self, text: bytes) -> Iterator[Records]:
        """Records are split as they are asked for, since `text` may release a long stretch after a quote."""
        ends_a_line = b"\n" in text or b"\r" in text or self._text.endswith(b"\r")
        self._text += text
        is_newly_too_long = len(self._text) > MAX_LINE and not self._discarded
        if ends_a_line or is_newly_too_long:
            yield from self._split(ended=False)
        if (excess := len(self._text) - MAX_LINE - 2) > 0:  # only one unfinished line can be this long
            del self._text[MAX_LINE + 1 : -1]  # a last CR is kept
            self._discarded += excess

    def finish(self) -> Iterator[Records]:
        return self._split(ended=True)

    def _split(self, *, ended: bool) -> Iterator[Records]:
        while (records := self._regular() or self._one_by_one(ended)).size:
            del self._text[: records.size - self._discarded]
            self._place, self._mid_line, self._discarded = records.end, False, 0
            yield records

    def _regular(self) -> Records | None:
        """The next run of lines, if it holds only good rows, and each of them whole."""
        offset, number, _ = self._place
        found = self._run_of_lines.match(self._text, 0, _RUN_BYTES)
        if not (found and self._width) or number < self._layout.last_line or self._mid_line:
            return None
        size, run = found.end(), bytes(found[0])
        try:
            text = run.decode()
            needs_parser = '"' in text or self._layout.spaced or not self._layout.delimiter.isascii()
            columns = self._parsed_columns(text) if needs_parser else self._plain_columns(run, text)
        except (csv.Error, UnicodeDecodeError):
            return None
        if columns is None or self._has_odd_row(text, columns):
            return None
        end = Place(offset + size, number + (text.count("\n") if needs_parser else len(columns[0])))
        numbers: Sequence[int] = range(number + 1, end.number + 1)
        if len(columns[0]) < len(numbers):  # some cell has a line break
            if self._bare_nulls or self._layout.delimiter == "\t":
                return None  # `_next_record` must look at the text of such a record
            line_counts = [row.count("\n") + 1 for row in map("".join, zip(*columns, strict=True))]
            numbers = list(accumulate(line_counts[:-1], initial=number + 1))
        if self._bare_nulls:
            rows = map(self._with_nulls, map(list, zip(*columns, strict=True)), text.split("\n"))
            columns = list(zip(*rows, strict=True))
        return Records(self._named(columns), numbers, {}, size, end)

    def _plain_columns(self, run: bytes, text: str) -> Sequence[Sequence[str]] | None:
        """For lines with no quotes. None unless each has as many cells as the header."""
        delimiter, width = self._layout.delimiter, self._width
        separators = run.translate(None, self._all_but_separators)
        line_end = "\r\n" if run.endswith(b"\r\n") else "\n"
        of_one_line = (delimiter * (width - 1) + line_end).encode()
        if separators != of_one_line * (len(separators) // len(of_one_line)):
            return None
        # One character is replaced far faster than two, so CRLF is split as if a cell lay between them.
        cells = text[:-1].replace("\r", delimiter).replace("\n", delimiter).split(delimiter)
        columns = [cells[place :: len(of_one_line)] for place in range(len(of_one_line))]
        return None if any(map(any, columns[width:])) else columns[:width]

    def _parsed_columns(self, text: str) -> Sequence[Sequence[str]] | None:
        """None unless each record has as many cells as the header."""
        if "\r" in text and text.count("\r") != text.count("\r\n"):
            return None
        rows = list(self._reader(io.StringIO(text)))
        return list(zip(*rows, strict=True)) if set(map(len, rows)) == {self._width} else None

    def _has_odd_row(self, text: str, columns: Sequence[Sequence[str]]) -> bool:
        """Whether `_fitted` may do more to some row than pass it. Each quick test spares a slower one."""
        headers, header_cells = self._layout.headers, self._layout.header_cells
        if "\ufeff" in text or any(
            any(cells) for name, cells in zip(headers, columns, strict=True) if not name
        ):
            return True
        if min(columns[0]) < "!" and not all(
            "".join(row).strip(_PADDING) for row in zip(*columns, strict=True)
        ):
            return True
        return (
            len(header_cells) > 1
            and header_cells[0] in "".join(columns[0])
            and header_cells[0] in {cell.strip(_PADDING) for cell in columns[0]}
        )

    def _one_by_one(self, ended: bool) -> Records:
        rows, numbers, faults = [], [], {}
        at, number = 0, self._place.number
        while at < _RUN_BYTES and number - self._place.number < self._most_lines:
            if (end := self._line_end(at, ended)) is None:
                break
            outcome: list[str] | Unreadable | None = None
            count = 1
            if self._mid_line and not at:
                # A bare line end belongs to the last row that was loaded, which had none.
                count = int(bool(self._text[:end].strip()))
                outcome = unreadable(bytes(self._text[:end]), LENGTHENED) if count else None
            elif number >= self._layout.last_line:
                if (found := self._next_record(at, end, ended)) is None:
                    break
                outcome, end, count = found
            if isinstance(outcome, Unreadable):
                faults[number + 1] = outcome
            elif outcome is not None:
                rows.append(outcome)
                numbers.append(number + 1)
            at, number = end, number + count
        size = at and at + self._discarded
        columns = self._named(list(zip(*rows, strict=True)))
        return Records(columns, numbers, faults, size, Place(self._place.offset + size, number))

    def _line_end(self, at: int, ended: bool) -> int | None:
        """Where the line that includes `at` ends, or None if that is not known yet."""
        text = self._text
        # A last CR may be the first half of a line end.
        if (found := _LINE_END.search(text, at)) and (found.end() < len(text) or text.endswith(b"\n")):
            return found.end()
        return len(text) if ended and _NOT_SPACE.search(text, at) else None

    def _next_record(
        self, start: int, line_end: int, ended: bool
    ) -> tuple[list[str] | Unreadable | None, int, int] | None:
        """What the record at `start` comes to, its end, and its number of lines. None to wait for more."""
        text, delimiter = self._text, self._layout.delimiter
        line = bytes(text[start:line_end]).removeprefix(BOM_UTF8)
        if line_end - start > MAX_LINE:
            return too_long(line), line_end, 1
        if (
            len(line) > MAX_STRUCTURES
            and b'"' not in line
            and line.count(delimiter.encode()) > MAX_STRUCTURES
        ):
            return unreadable(line, f"the record is over the limit of {MAX_STRUCTURES:,} cells"), line_end, 1
        end, may_close = line_end, False

        def pieces() -> Iterator[str]:
            """The reader asks for more only inside quotes, so it gets all the lines up to the next quote."""
            nonlocal end, may_close
            yield line.decode(errors="replace")
            while (quote := text.find(b'"', end)) >= 0 and (stop := self._line_end(quote, ended)):
                if stop - start > MAX_LINE:
                    return
                piece, end = text[end:stop], stop
                yield piece.decode(errors="replace")
            may_close = not ended and len(text) - start <= MAX_LINE

        try:
            cells = next(self._reader(pieces()))
        except csv.Error:
            if may_close:
                return None
            if delimiter != "\t":
                return unreadable(line, _BAD_QUOTES), line_end, 1
            return self._fitted(_unquoted(line), line), line_end, 1
        if end == line_end:
            return self._fitted(cells, line), end, 1
        record = line + text[line_end:end]
        # A TSV need not quote, so a quote that starts a cell may pair up by chance with one in a later row.
        if delimiter == "\t" and all(self._is_unquoted_row(each[0]) for each in _LINE.finditer(record)):
            return self._fitted(_unquoted(line), line), line_end, 1
        breaks = record.count(b"\n") + record.count(b"\r") - record.count(b"\r\n")
        return self._fitted(cells, record), end, breaks + (record[-1] not in b"\r\n")

    def _is_unquoted_row(self, line: bytes) -> bool:
        """Whether the line is a full row by itself. A line that starts with a tab may be indented text."""
        return line.count(b"\t") == self._width - 1 and not line.startswith(b"\t")

    def _fitted(self, cells: list[str], record: bytes) -> list[str] | Unreadable | None:
        """The cells if they fit the header. None for an empty row, and for the header of a joined file."""
        headers, stripped = self._layout.headers, [cell.strip(_PADDING) for cell in cells]
        is_empty = not any(stripped) and not (self._bare_nulls and max(len(cells), 1) == self._width)
        if is_empty or (self._width > 1 and stripped == self._layout.header_cells):
            return None
        if "\ufffd" in "".join(cells) and isinstance((fault := unreadable(record, "")).data, bytes):
            return fault
        needed = max((place for place, header in enumerate(headers, 1) if header), default=0)
        if max(len(cells), 1) < needed or any(stripped[self._width :]):
            others = "the header has" if self._layout.header_cells else "the other rows have"
            return unreadable(record, f"{others} {needed:,} cells, but the row has {len(cells):,}")
        if any(cell and not header for cell, header in zip(stripped, headers, strict=False)):
            return unreadable(record, "the row has a value in a column that has no header; give it one")
        cells = (cells + [""] * self._width)[: self._width]
        return self._with_nulls(cells, record.decode(errors="replace")) if self._bare_nulls else cells

    def _with_nulls(self, cells: list[str], record: str) -> list[Any]:
        """The `csv` module does not say which cells had quotes, so they are found again in the record."""
        if self._bare_nulls.isdisjoint(cells):
            return cells
        at, marked = 0, []
        for cell in cells:
            while self._layout.spaced and record.startswith(" ", at):
                at += 1
            is_quoted = record.startswith('"' + cell.replace('"', '""') + '"', at)
            marked.append(None if cell in self._bare_nulls and not is_quoted else cell)
            at += len(cell) + (cell.count('"') + 2 if is_quoted else 0) + 1
        return marked

    def _named(self, columns: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
        return list(compress(columns, self._layout.headers))

    def _reader(self, lines: Iterator[str]) -> csv.Reader:  # type: ignore[name-defined]
        layout = self._layout
        return csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=layout.spaced, strict=True)


def _unquoted(line: bytes) -> list[str]:
    return line.decode(errors="replace").rstrip("\r\n").split("\t")
