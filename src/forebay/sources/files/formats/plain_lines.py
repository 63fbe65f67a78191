"""Plain text. Each line, even an empty one, is the row `{"line": text}`."""

from __future__ import annotations

from collections.abc import Sequence

from forebay.model.parcel import Unreadable
from forebay.sources.files.decode import LENGTHENED, MAX_LINE, too_long, unreadable, without_padding
from forebay.sources.files.formats.json_lines import LineParser
from forebay.sources.files.records import Row


class PlainLineParser(LineParser):
    format = "lines"
    rows_can_lengthen = True

    def can_check(self) -> bool:
        return b"\n" in self.sample.head

    def check(self) -> None:
        """Any text will do."""

    def holds_a_record(self) -> bool:
        return bool(self._held)

    def holds_a_whole_record(self) -> bool:
        return False

    def _rows(self, lines: list[bytes], first: int) -> tuple[Sequence[Row | Unreadable], Sequence[int]]:
        rows, numbers = list(map(_row, lines)), range(first, first + len(lines))
        if self._mid_line and not lines[0].strip():  # only the line end of a row that was loaded
            return rows[1:], numbers[1:]
        if self._mid_line:
            rows[0] = unreadable(lines[0], LENGTHENED)
        return rows, numbers


def _row(line: bytes) -> Row | Unreadable:
    if len(line) > MAX_LINE:
        return too_long(line)
    try:
        return {"line": without_padding(line).decode()}
    except UnicodeDecodeError:
        return unreadable(line, "")
