"""CSV and TSV, as spreadsheets save them. `csv_records` splits the records, and `cells` types them.

A record is numbered by its first line. One whose quotes do not pair up costs only that line: parsing starts
again at the next.
"""

from __future__ import annotations

import logging
import re
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from jiter import to_json

from forebay.model.parcel import Unreadable
from forebay.rows import plain
from forebay.rows.frames import rows_from_columns
from forebay.sources.files.cells.columns import Sheet
from forebay.sources.files.cells.convert import Cell, Conversion
from forebay.sources.files.content import CutShort
from forebay.sources.files.formats.base import FIRST_RECORD_BYTES, Parser, ReadOptions
from forebay.sources.files.formats.csv_records import Records, Splitter
from forebay.sources.files.formats.header import NO_DELIMITER, find_layout
from forebay.sources.files.formats.json_lines import is_object
from forebay.sources.files.records import Chunk, FlagNeeded, Place, Sample

log = logging.getLogger("forebay")

_TOTALS = re.compile(r"\W*(?:grand )?totals?\W*", re.IGNORECASE)
_LONGEST_MATCH = 4096
"""How far a search overlaps the previous block. No number or date is this long."""


class CSVParser(Parser):
    """Owns the file's layout, and the conversions of its columns once there is a row to convert."""

    format = "csv"
    rows_can_lengthen = True

    def __init__(self, sample: Sample, options: ReadOptions) -> None:
        super().__init__(sample, options)
        lines = sample.head.removeprefix(BOM_UTF8).splitlines(keepends=True)
        if not sample.whole and len(lines) > 1 and not lines[-1].endswith(b"\n"):
            lines.pop()
        self._head = lines
        texts = [
            line.decode(errors="replace") for line in lines[: (options.layout.header_line or 0) + 10_000]
        ]
        self._layout = find_layout(texts, self._delimiters(), options.layout)
        self._own_names = list(filter(None, self._layout.headers))
        self._misnamed = self._rename_columns()
        cells = options.columns.options
        self._bare_nulls = cells.null_cells(self._layout.delimiter) if cells.keep_empty else frozenset()
        self._splitter = Splitter(self._layout, options.chunk_records, self._bare_nulls)
        self._conversions: list[Conversion] | None = None
        self._totals_line: int | None = None
        """The line of a last row of totals, or 0 if there is none. None until `_all_cells` has run."""

    def start_at(self, place: Place, last_byte: bytes) -> None:
        self.place = place
        self._splitter.start_at(place, mid_line=last_byte not in b"\r\n")

    def can_check(self) -> bool:
        return bool(self._layout.first_row) and self._head[0].endswith((b"\n", b"\r"))

    def check(self) -> None:
        name, layout = self.sample.name, self._layout
        if self._head and is_object(self._head[0]):
            raise FlagNeeded(f"{name} looks like JSON Lines, not CSV; pass --format jsonl")
        text = b"".join(self._head)
        # Most of what is not ASCII is invalid: that is another encoding, and not a damaged line or two.
        invalid = len(text) - len(valid := text.decode(errors="ignore").encode())
        if (
            invalid > len(valid) - len(valid.decode().encode("ascii", "ignore"))
            and self.sample.head[-1] < 128
        ):
            line = next(
                n for n, each in enumerate(self._head, 1) if "\ufffd" in each.decode(errors="replace")
            )
            raise FlagNeeded(
                f"{name}:{line} is not {self.options.encoding or 'UTF-8'}; "
                "name the file's encoding, as in --encoding cp1252"
            )
        if (header_line := self.options.layout.header_line) and self._head and not layout.headers:
            raise FlagNeeded(f"{name} has nothing on line {header_line:,}; check --header-line")
        if fault := (None if self._header_names_table() else layout.doubt) or self._misnamed:
            raise FlagNeeded(f"{name}:{layout.first_line} {fault}")

    def describe(self) -> dict[str, object]:
        layout = self._layout
        return super().describe() | {
            "delimiter": None if layout.delimiter == NO_DELIMITER else layout.delimiter,
            "header_line": layout.first_line if layout.header_cells else None,
            "header": list(filter(None, layout.headers)),
        }

    def layout_flags(self) -> list[str]:
        layout, flags = self._layout, ["--format", "csv"]
        if layout.delimiter != NO_DELIMITER:
            flags += ["--delimiter", "tab" if layout.delimiter == "\t" else layout.delimiter]
        if layout.first_line > 1:
            flags += ["--header-line", str(layout.first_line)]
        if not layout.header_cells:
            flags.append("--no-header")
        names = self.options.layout.columns if self._misnamed else list(filter(None, layout.headers))
        if names and names != self._own_names:
            flags += ["--columns", ",".join(map(_as_cell, names))]
        return flags

    def first_record(self) -> bytes:
        return "\0".join(self._layout.first_row).encode()[:FIRST_RECORD_BYTES]

    def feed(self, text: bytes) -> Iterator[Chunk]:
        return map(self._chunk, self._splitter.feed(text))

    def finish(self) -> Iterator[Chunk]:
        yield from map(self._chunk, self._splitter.finish())
        if self._conversions is None and self._layout.headers:
            self.options.columns.no_rows(self.sheet())

    def holds_a_record(self) -> bool:
        return self._splitter.holds_a_record()

    def sheet(self) -> Sheet:
        headers = list(filter(None, self._layout.headers))
        return Sheet(self.sample.name, headers, self._layout.delimiter, self._all_cells, self._may_match)

    def _delimiters(self) -> str:
        # Lists such as "Comedy|Drama" are commoner than a title above a table of that kind.
        return ";\t,|" if self._head and b"|" in self._head[0] else ";\t,"

    def _rename_columns(self) -> str | None:
        """Take the names of `--columns`, or the table's if there is no header. Gives the fault if any."""
        layout, options = self._layout, self.options
        names, giver = list(options.layout.columns), "--columns names"
        if options.layout.no_header and not names and layout.headers:
            names = [name for name in options.columns.table() if name not in options.added_columns]
            giver = "the table has"
            if set(names) <= set(layout.headers):  # an earlier run numbered them, in any order
                return None
        if not (names and layout.headers):
            return None
        width = max(len(layout.headers), len(layout.first_row))
        named = layout.headers if layout.header_cells else layout.first_row
        needed = max(place for place, cell in enumerate(named, 1) if cell.strip())
        if not needed <= len(names) <= width:
            return (
                f"has {width:,} columns, but {giver} {len(names):,}; name the file's columns with --columns"
            )
        self._layout = layout._replace(headers=names + [""] * (len(layout.headers) - len(names)))
        return None

    def _header_names_table(self) -> bool:
        """Whether each cell of the header names a column of the table, which settles any doubt about it."""
        cells = list(filter(None, self._layout.header_cells))
        if not (self._layout.doubt and len(cells) > 1):
            return False
        return {cell.casefold() for cell in cells} <= {
            name.casefold() for name in self.options.columns.table()
        }

    def _may_match(self, patterns: Collection[bytes]) -> bool:
        if self.sample.file is None or self.options.follow:
            return True  # lines are yet to come
        text = b""
        with suppress(CutShort):  # which the load reports, when it gets there
            for block in self.sample.reread():
                text = text[-_LONGEST_MATCH:] + block
                if any(re.search(pattern, text) for pattern in patterns):
                    return True
        return False

    def _all_cells(self) -> Iterator[tuple[Sequence[int], Sequence[Sequence[str]]]]:
        """The rows of the whole input, column by column, without a row of totals at its end."""
        splitter = Splitter(self._layout, 1000, self._bare_nulls)

        def everything() -> Iterator[Records]:
            with suppress(CutShort):  # which the load reports, when it gets there
                for block in self.sample.reread():
                    yield from splitter.feed(block)
                yield from splitter.finish()

        last: Records | None = None
        last_rows = deque[Sequence[Cell]](maxlen=2)
        for records in everything():
            if records.numbers:
                if last:
                    yield last.numbers, last.columns
                last = records
                last_rows += zip(*(cells[-2:] for cells in records.columns), strict=True)
        self._totals_line = last.numbers[-1] if last and _ends_with_totals(last_rows) else 0
        if last and (count := len(last.numbers) - bool(self._totals_line)):
            yield last.numbers[:count], [cells[:count] for cells in last.columns]

    def _final_totals_label(self, records: Records) -> int | None:
        """As `_totals_label`, but only for the last row of the whole input."""
        label = _totals_label([cells[-1] for cells in records.columns])
        if label is not None and self._totals_line is None:
            deque(self._all_cells(), maxlen=0)
        return label if self._totals_line == records.numbers[-1] else None

    def _plan(self) -> list[Conversion]:
        if self._misnamed:  # a file that is resumed has not been checked
            raise FlagNeeded(f"{self.sample.name}:{self._layout.first_line} {self._misnamed}")
        if self._conversions is None:
            self._conversions = self.options.columns.plan(self.sheet())
            if self._layout.titles and not self.place.offset:
                message = "%s: the header is on line %d, so what is above it is left out"
                log.warning(message, self.sample.name, self._layout.first_line)
        return self._conversions

    def _chunk(self, records: Records) -> Chunk:
        rows: list[Any] = []
        if records.numbers:
            conversions, errors = self._plan(), dict[int, str]()
            columns = records.columns
            # The label of a row of totals is not converted, since that could widen its column.
            label = self._final_totals_label(records)
            values = [
                [*each.values(cells[:-1], errors), None] if place == label else each.values(cells, errors)
                for place, (each, cells) in enumerate(zip(conversions, columns, strict=True))
            ]
            rows += rows_from_columns([each.name for each in conversions], values)
            if label is not None:
                errors[len(rows) - 1] = "the last row looks like totals, not data; if it is data, pipe it in"
            for index, error in errors.items():
                # As JSON, the row can be exported, mended and piped in. Its other cells stay converted, since
                # the file's decimal mark and date order are not known then.
                row = {
                    name: conversion.as_read(cells[index]) if value is None else value
                    for (name, value), conversion, cells in zip(
                        rows[index].items(), conversions, columns, strict=True
                    )
                }
                rows[index] = Unreadable(to_json(row, fallback=plain).decode(), error)
        numbers = records.numbers
        if records.faults:
            merged = dict(zip(numbers, rows, strict=True)) | records.faults
            numbers = sorted(merged)
            rows = [merged[number] for number in numbers]
        self.place = records.end
        return Chunk(rows, numbers, records.size + 16 * len(rows) * len(self._layout.headers), records.end)


def _as_cell(name: str) -> str:
    return '"' + name.replace('"', '""') + '"' if "," in name or '"' in name else name


def _totals_label(cells: Sequence[Cell]) -> int | None:
    """The place of a row's first value, if that says "Total"."""
    place = next((place for place, cell in enumerate(cells) if cell and cell.strip()), 0)
    return place if _TOTALS.fullmatch(cells[place] or "") else None


def _ends_with_totals(rows: Sequence[Sequence[Cell]]) -> bool:
    """A name may be "Total" too, so that row must have an empty cell, or a number above the label."""
    if (place := _totals_label(rows[-1])) is None:
        return False
    return "" in rows[-1] or (len(rows) > 1 and (rows[-2][place] or "").strip().isdigit())


class TSVParser(CSVParser):
    format = "tsv"

    def _delimiters(self) -> str:
        return "\t" if b"\t" in self.sample.head else "\t,;"
