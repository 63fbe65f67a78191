"""Finds the delimiter and the header of a CSV, from its first records.

The header is the first record, unless a later record is plainly the header and those above it are titles.
Taking a row for the header, or for a title, would lose that row. So whenever the records allow two readings,
the layout has a `doubt` that names the flags which choose between them.
"""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

NO_DELIMITER = "\x1f"
"""Stands for the delimiter of a file that has one column."""

_SAMPLE_RECORDS = 100
_DELIMITER_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_COMMA_OUTSIDE_NUMBER = re.compile(r"(?<!\d),|,(?!\d)")
_DIGITS = re.compile(r"\d+")
_PLACEHOLDERS = {"n/a", "na", "nan", "null", "none", "-", "?", "\\n"}

# The kinds of cell that are more likely a value than the name of a column.
_VALUE = re.compile(
    r"""(?P<year>(?:19|20)\d\d)
      | (?P<date>(?:\d{1,4}(?P<mark>[/.-])(?:\d\d?|[a-z]{3})(?P=mark)\d{2,4}
                    | [a-z]{3,9}\ \d\d?,\ \d{4} | \d\d?\ [a-z]{3,9}\ \d{4})
                 (?:[ T]\d\d?:.*)?)
      | (?P<other>[-+(]?[$€£¥]?\ ?[-+]?\.?\d+(?:[.,:'\s]\d+)*\.?(?:e[-+]?\d+)?\ ?[%$€£)]?
                 | true | false | [^\s@]+@[^\s@]+\.\w+ | (?:\w+://|www\.)\S+
                 | [\da-f]{8}(?:-[\da-f]{4}){4}[\da-f]{8} | [\da-f]{24,})""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True, kw_only=True)
class LayoutOptions:
    """What the user has said about the layout. Each field has the name of its flag."""

    delimiter: str | None = None
    header_line: int | None = None
    no_header: bool = False
    columns: Sequence[str] = ()


class CSVLayout(NamedTuple):
    """How one CSV is laid out.

    Attributes:
        headers: The names of the columns, all different. A column with no name and no values has "".
        header_cells: The header as the file has it, stripped. It is empty if the file has no header.
        first_line, last_line: Where the header is. Rows come after `last_line`.
        spaced: Each delimiter is followed by a space, which is no part of the cell.
        titles: How many records above the header are passed over.
        first_row: The cells of the first record after the header.
        doubt: Why this may not be the header or the delimiter, and the way out.
    """

    delimiter: str
    headers: Sequence[str] = ()
    header_cells: Sequence[str] = ()
    first_line: int = 0
    last_line: int = 0
    spaced: bool = False
    titles: int = 0
    first_row: Sequence[str] = ()
    doubt: str | None = None


class _Record(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]

    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def extent(self) -> int:
        """The number of cells, up to the last that is not empty."""
        return max(place for place, cell in enumerate(self.cells, 1) if cell.strip())


def find_layout(lines: Sequence[str], delimiters: str, options: LayoutOptions) -> CSVLayout:
    """The layout of the CSV that starts with `lines`. The first of `delimiters` wins a tie."""
    skipped = (options.header_line or 1) - 1
    if lines and (stated := _DELIMITER_LINE.fullmatch(lines[0])):
        delimiters, skipped = stated[1], max(skipped, 1)
    readings = {each: _records(lines, skipped, each) for each in options.delimiter or delimiters}
    delimiter, doubt = _choose_delimiter(readings, options.no_header)
    if not (records := readings[delimiter]):
        return CSVLayout(delimiter)
    index, width = 0, len(records[0].cells)
    if options.no_header:
        if _mostly([record.extent() > width for record in records]):
            doubt = "has fewer cells than the rows below it; give the first row's line with --header-line"
    elif not options.header_line:
        index, header_doubt = _find_header(records, renamed=bool(options.columns))
        width, doubt = len(records[index].cells), doubt or header_doubt
    if max(width, len(options.columns)) == 1 and not options.delimiter:  # whatever its cells hold
        records = _records(lines, skipped, delimiter := NO_DELIMITER)
    first, rows = records[index], records[index + 1 :]
    line = lines[first.first_line - 1]
    layout = CSVLayout(
        delimiter,
        first_line=first.first_line,
        spaced=0 < line.count(delimiter) == line.count(delimiter + " "),
        titles=index,
        doubt=doubt,
    )
    if options.no_header:
        names = [f"column_{place + 1}" for place in range(_usual_width(records))]
        return layout._replace(headers=names, last_line=skipped, first_row=first.cells)
    return layout._replace(
        headers=_names(first, rows),
        header_cells=[cell.strip() for cell in first.cells],
        last_line=first.last_line,
        first_row=rows[0].cells if rows else (),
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


def _mostly(facts: Sequence[bool]) -> bool:
    return sum(facts) * 2 > len(facts)


def _usual_width(records: Sequence[_Record]) -> int:
    return Counter(len(record.cells) for record in records).most_common(1)[0][0]


def _choose_delimiter(readings: dict[str, list[_Record]], no_header: bool) -> tuple[str, str | None]:
    """The delimiter that gives the most records one width, and the doubt if another does as well."""

    def evenness(delimiter: str) -> int:
        widths = Counter(len(record.cells) for record in readings[delimiter] if len(record.cells) > 1)
        return max(widths.values(), default=0)

    best = max(readings, key=evenness)
    rivals = [each for each in readings if each != best and 0 < evenness(each) == evenness(best)]
    rows = readings[best][0 if no_header else 1 :]
    if "," in rivals and not any(_COMMA_OUTSIDE_NUMBER.search(cell) for row in rows for cell in row.cells):
        rivals.remove(",")  # these are decimal commas
    if rivals and best != "\t":
        return best, f'may have "{best}" or "{rivals[0]}" between its cells; say which with --delimiter'
    return best, None


def _find_header(records: Sequence[_Record], *, renamed: bool) -> tuple[int, str | None]:
    """The header's index, and the doubt about it. If it is `renamed`, it need not name every column."""
    index, is_plain = 0, True
    fullest = 0
    for place, record in enumerate(records):
        below = records[place + 1 :]
        if place and (verdict := _judge_as_header(records[place - 1], record, below, fullest)) is not None:
            index, is_plain = place, verdict
        is_comment = record.cells[0].startswith("#") and len(record.cells) != _usual_width(records)
        # A column of row labels often has no name.
        fullest = max(fullest, 1 if is_comment else record.filled() + (not place and not record.cells[0]))
    header, rows = records[index], records[index + 1 :]
    confirm = f"--header-line {header.first_line} if it is the header"
    if not is_plain:
        return index, (
            f"may be the header, or a row under a header that leaves columns unnamed; pass {confirm}, or "
            f"--header-line {records[0].first_line} and --columns with a name for each column"
        )
    if _has_values(header, rows):
        return index, f"has values where the names of the columns should be; pass --no-header, or {confirm}"
    outgrow = [row.extent() > len(header.cells) or row.filled() > 2 * header.filled() for row in rows]
    if _mostly(outgrow) and not renamed:
        return index, (
            "has fewer names than the rows have cells; name each column with --columns, "
            "or give the header's line with --header-line"
        )
    return index, None


def _judge_as_header(above: _Record, record: _Record, below: Sequence[_Record], fullest: int) -> bool | None:
    """True if `record` is plainly a header under titles, False if it may be, and None if it is a row.

    Args:
        fullest: The most cells that any earlier record fills.
    """
    follows_gap = record.first_line > above.last_line + 1
    is_double_spaced = bool(below) and below[0].first_line > record.last_line + 1
    set_apart = (follows_gap and not is_double_spaced) or above.cells[0].startswith("#")
    if record.filled() < max(fullest if set_apart else fullest + 1, 2) or _has_values(record, below):
        return None
    if not _PLACEHOLDERS.isdisjoint(cell.strip().casefold() for cell in record.cells):
        return None
    heads_values = _heads_values(record, below)
    if record.filled() == fullest:
        return False if heads_values else None
    if not (_mostly([len(row.cells) > 1 for row in below]) if below else set_apart):
        return None  # one column, with a stray delimiter here and there
    if sum(row.filled() > fullest for row in below) * 2 >= len(below):
        return set_apart or heads_values
    return False if record.filled() >= 2 * fullest else None


def _column(rows: Sequence[_Record], place: int) -> list[str]:
    """The cells at `place` that are not empty."""
    return [cell for row in rows if (cell := "".join(row.cells[place : place + 1]).strip())]


def _kind(cell: str) -> str | None:
    found = _VALUE.fullmatch(cell.strip())
    return found and found.lastgroup


def _heads_values(record: _Record, below: Sequence[_Record]) -> bool:
    """Whether some word of the record stands above a column that holds only values."""

    def known(cells: list[str]) -> list[str]:
        return [cell for cell in cells if cell.casefold() not in _PLACEHOLDERS]

    words = (place for place in range(len(record.cells)) if known(_column([record], place)))
    return any(cells and all(map(_kind, cells)) for cells in (known(_column(below, each)) for each in words))


def _has_values(record: _Record, below: Sequence[_Record]) -> bool:
    """Whether the record looks like a row: a cell is a value, or is like the cells of its own column.

    Several years or dates are names, as in a table of sales by year, unless their columns hold more of them.
    """
    kinds = list(map(_kind, record.cells))
    counts, is_like_column = Counter(kinds), False
    # Files joined with cat repeat their header. With one column, a repeat cannot be told from a row.
    others = [row for row in below if row.cells != record.cells or len(row.cells) == 1]
    for place, (cell, kind) in enumerate(zip(record.cells, kinds, strict=True)):
        cells = _column(others, place)
        is_in_series = kind != "other" and counts[kind] > 1
        if kind and (not is_in_series or _mostly([_kind(each) == kind for each in cells])):
            return True
        is_like_column |= not kind and _is_like(cell.strip(), cells)
    return is_like_column and not _heads_values(record, others)


def _is_like(cell: str, others: Sequence[str]) -> bool:
    """Whether `cell` is one of `others`, or most differ from it only in their digits, as order numbers do."""
    shape = _DIGITS.sub("0", cell)
    return cell in others or _mostly([_DIGITS.sub("0", each) == shape for each in others])


def _names(header: _Record, rows: Sequence[_Record]) -> list[str]:
    """A column with values and no name is called by its place, and a name that comes again is numbered."""
    names: list[str] = []
    taken = {cell.strip().casefold() for cell in header.cells}
    counts = Counter[str]()
    for place, name in enumerate(map(str.strip, header.cells)):
        if not name and _column(rows, place):
            name = f"column_{place + 1}"
        counts[folded := name.casefold()] += 1
        if name and counts[folded] > 1:
            while f"{folded}_{counts[folded]}" in taken:
                counts[folded] += 1
            name = f"{name}_{counts[folded]}"
        names.append(name)
    return names
