"""Finds the delimiter and the header of a CSV, from its first records."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

_SAMPLE_RECORDS = 100

_NO_DELIMITER = "\x1f"
_DELIMITER_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)*")
_DATE = re.compile(r"\d+([/-])\d+\1\d+")


class Layout(NamedTuple):
    """How one CSV is laid out.

    Attributes:
        headers: Stripped, and all different. One that is empty and has no values under it stays empty.
        first_line, last_line: Where the header is. Rows come after it.
        spaced: Each delimiter is followed by a space, which is no part of the cell.
        titles: How many records above the header are passed over.
        first_row: The cells of the first record after the header.
        fault: Why this may not be the header, and the way out.
    """

    delimiter: str
    headers: Sequence[str] = ()
    first_line: int = 0
    last_line: int = 0
    spaced: bool = False
    titles: int = 0
    first_row: Sequence[str] = ()
    fault: str | None = None


class _Record(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]

    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def has_numbers(self) -> bool:
        return any(_NUMBER.fullmatch(cell.strip()) or _DATE.match(cell) for cell in self.cells)

    def extent(self) -> int:
        """The number of cells, up to the last that is not empty."""
        return max(place for place, cell in enumerate(self.cells, 1) if cell.strip())


def find_layout(lines: Sequence[str], delimiters: str, header_line: int | None) -> Layout:
    """The layout of the CSV that starts with `lines`. The first of `delimiters` wins a tie."""
    skipped = (header_line or 1) - 1
    if lines and (stated := _DELIMITER_LINE.fullmatch(lines[0])):
        delimiters, skipped = stated[1], max(skipped, 1)
    readings = {delimiter: _records(lines, skipped, delimiter) for delimiter in delimiters}
    delimiter = max(readings, key=lambda each: _evenness(readings[each]))
    if not (records := readings[delimiter]):
        return Layout(delimiter)
    index = 0 if header_line else _header_index(records)
    if len(records[index].cells) == 1:  # one column, whatever its cells hold
        records = _records(lines, skipped, delimiter := _NO_DELIMITER)
    header, rows = records[index], records[index + 1 :]
    first_line = lines[header.first_line - 1]
    return Layout(
        delimiter,
        _names(header, rows),
        header.first_line,
        header.last_line,
        spaced=0 < first_line.count(delimiter) == first_line.count(delimiter + " "),
        titles=index,
        first_row=rows[0].cells if rows else (),
        fault=None if header_line else _doubt(records, index),
    )


def _records(lines: Sequence[str], skipped: int, delimiter: str) -> list[_Record]:
    """The first records that are not empty."""
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True)
    records: list[_Record] = []
    last_line = skipped
    with suppress(csv.Error):
        for cells in reader:
            first_line, last_line = last_line + 1, skipped + reader.line_num
            if "".join(cells).strip():
                records.append(_Record(first_line, last_line, cells))
            if len(records) == _SAMPLE_RECORDS:
                break
    return records


def _usual_width(records: Sequence[_Record]) -> tuple[int, int]:
    """The commonest number of cells above one, and how many records have it."""
    widths = Counter(len(record.cells) for record in records if len(record.cells) > 1)
    return max(widths.items(), key=lambda pair: pair[::-1], default=(1, 0))


def _evenness(records: Sequence[_Record]) -> tuple[int, int]:
    width, count = _usual_width(records)
    return count, width


def _header_index(records: Sequence[_Record]) -> int:
    """The first record that names most of the columns, and is not a title."""
    width, _ = _usual_width(records)
    wide = [index for index, record in enumerate(records) if len(record.cells) == width]
    if width == 1 or (len(records[0].cells) == 1 and not _is_table_under_title(records, wide)):
        return 0  # one column, with perhaps a stray delimiter here and there
    extent = max(records[index].extent() for index in wide)
    most_filled = max(records[index].filled() for index in wide)  # a stray note may stand far to the right
    for index, record in enumerate(records):
        is_comment = record.cells[0].startswith("#") and len(record.cells) != width
        names = record.filled() + (not record.cells[0])  # a column of row labels often has no name
        if (
            not is_comment
            and names > most_filled / 2
            and (names >= extent or not _is_title(records[index:], extent))
        ):
            return index
    return 0


def _is_table_under_title(records: Sequence[_Record], wide: Sequence[int]) -> bool:
    """Whether the `wide` records are a table: most of the rest, and set apart or more than those above."""
    first, above = records[wide[0]], records[wide[0] - 1]
    set_apart = first.first_line > above.last_line + 1 or above.cells[0].startswith("#")
    return len(wide) * 2 > len(records) - wide[0] and (set_apart or len(wide) > wide[0])


def _is_title(records: Sequence[_Record], extent: int) -> bool:
    """Whether the first record, such as `Exported,2026-01-31`, lies above a full one that is a header."""
    place = next((place for place, record in enumerate(records) if record.filled() >= extent), 0)
    return place > 0 and _is_plainly_a_header(records, place)


def _is_plainly_a_header(records: Sequence[_Record], place: int) -> bool:
    """Whether a later record has no numbers, and either follows an empty row or has numbers below."""
    if records[place].has_numbers():
        return False
    after_empty_row = records[place].first_line > records[place - 1].last_line + 1
    below = records[place + 1 :]
    return after_empty_row or (bool(below) and all(record.has_numbers() for record in below[:3]))


def _names(header: _Record, rows: Sequence[_Record]) -> list[str]:
    """A column with values and no name is called by its place, and a name that comes again is numbered."""
    names: list[str] = []
    taken = {cell.strip().casefold() for cell in header.cells}
    counts = Counter[str]()
    for place, name in enumerate(map(str.strip, header.cells)):
        if not name and any("".join(row.cells[place : place + 1]).strip() for row in rows):
            name = f"column_{place + 1}"
        counts[folded := name.casefold()] += 1
        if name and counts[folded] > 1:
            while f"{folded}_{counts[folded]}" in taken:
                counts[folded] += 1
            name = f"{name}_{counts[folded]}"
        names.append(name)
    return names


def _doubt(records: Sequence[_Record], index: int) -> str | None:
    header, rows = records[index], records[index + 1 :]
    names = [cell.strip() for cell in header.cells if cell.strip()]
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    years = len(numbers) > 1 and all(re.fullmatch(r"(?:19|20)\d\d", name) for name in numbers)
    counting = len(numbers) > 2 and numbers == [str(place) for place in range(len(numbers))]
    if (numbers and not (years or counting)) or _DATE.match(names[0]):
        return "has values where the names of the columns should be; add a header"
    if len(rows) > 1 and min(row.extent() for row in rows) > len(header.cells):
        return "has fewer names than the rows have cells; name each column"
    above = [
        each.filled()
        for each in records[:index]
        if len(each.cells) == len(header.cells) and not each.has_numbers()
    ]
    is_one_column = len(above) > 1 and all(row.filled() == 1 for row in rows[:3])
    if (max(above, default=0) > 1 or is_one_column) and not _is_plainly_a_header(records, index):
        return "may be the header, or a row under a header that leaves columns unnamed; name each column"
    return None
