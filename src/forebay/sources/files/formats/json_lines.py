"""JSON Lines: one object on each line."""

from __future__ import annotations

from codecs import BOM_UTF8
from collections.abc import Sequence

from jiter import from_json

from forebay.model.parcel import Unreadable
from forebay.sources.files.decode import MAX_LINE, decode_line, decode_lines, parsed_size, without_padding
from forebay.sources.files.formats.base import FIRST_RECORD_BYTES, Parser, ReadOptions
from forebay.sources.files.records import Chunk, FlagNeeded, InputError, Place, Row, Sample

_MANY_LINES = 10
"""A followed log may begin with a banner, so it is refused only for this many lines that are not JSON."""


class LineParser(Parser):
    """Of the unfinished line, it keeps no more than proves it too long."""

    format = "jsonl"

    def __init__(self, sample: Sample, options: ReadOptions) -> None:
        super().__init__(sample, options)
        self._held = bytearray()
        self._discarded = 0

    def can_check(self) -> bool:
        lines = self.sample.head.removeprefix(BOM_UTF8).rpartition(b"\n")[0].strip()
        return has_rows(lines, whole=False)

    def check(self) -> None:
        _refuse_other_format(self.sample, enough_lines=_MANY_LINES if self.options.follow else 2)

    def first_record(self) -> bytes:
        return self.sample.head[:FIRST_RECORD_BYTES].lstrip().partition(b"\n")[0].rstrip()

    def feed(self, text: bytes) -> list[Chunk]:
        lines = text.split(b"\n")
        rest = lines.pop()
        if lines:
            self._hold(lines[0])
            lines[0] = self._release()
        step = self.options.chunk_records
        chunks = [
            self._chunk(lines[first : first + step], ended=True) for first in range(0, len(lines), step)
        ]
        self._hold(rest)
        return chunks

    def finish(self) -> list[Chunk]:
        return [self._chunk([self._release()], ended=False)] if self.holds_a_record() else []

    def holds_a_record(self) -> bool:
        return not _is_blank(bytes(self._held))

    def holds_a_whole_record(self) -> bool:
        return self._held.rstrip().endswith(b"}") and type(decode_line(bytes(self._held))) is dict

    def _hold(self, text: bytes) -> None:
        kept = (text if self._held else text.lstrip(b"\0"))[: MAX_LINE + 1 - len(self._held)]
        self._held += kept
        self._discarded += len(text) - len(kept)

    def _release(self) -> bytes:
        line = bytes(self._held)
        self._held.clear()
        return line

    def _chunk(self, lines: list[bytes], *, ended: bool) -> Chunk:
        # The newline that a row was waiting for ends that row's line, not a new one.
        first = self.place.number + (0 if self._mid_line and _is_blank(lines[0]) else 1)
        length = sum(map(len, lines)) + (len(lines) if ended else 0) + self._discarded
        self.place = Place(self.place.offset + length, first + len(lines) - 1)
        rows, numbers = self._rows(lines, first)
        self._mid_line, self._discarded = not ended, 0
        return Chunk(rows, numbers, parsed_size(lines), self.place)

    def _rows(self, lines: list[bytes], first: int) -> tuple[Sequence[Row | Unreadable], Sequence[int]]:
        """The rows of `lines`, and their numbers. `first` is the number of the first line."""
        rows, numbers = decode_lines(lines, self.options.exact), range(first, first + len(lines))
        if Unreadable not in set(map(type, rows)):
            return rows, numbers
        kept = [index for index, line in enumerate(lines) if not _is_blank(line)]
        return [rows[index] for index in kept], [numbers[index] for index in kept]


def _is_blank(line: bytes) -> bool:
    return len(line) <= MAX_LINE and not without_padding(line).strip()


def _refuse_other_format(sample: Sample, *, enough_lines: int) -> None:
    name, text, whole = sample.name, without_padding(sample.head).strip(), sample.whole
    if has_rows(text, whole):
        return
    lines = [line for line in text.splitlines() if line.strip()]
    complete = lines if whole else lines[:-1]
    if len(lines) > 1 and b"\n" not in text and is_object(lines[0]):
        raise FlagNeeded(f"{name} has lines that end in CR alone; pass --format json")
    if text.startswith(b"[") and _is_document(text, whole):
        if text[1:].lstrip()[:1] in (b"{", b"]", b""):
            raise FlagNeeded(f"{name} is a JSON array, not JSON Lines; pass --format json")
        where = " on each line" if len(complete) > 1 and not _json_error(lines[0]) else ""
        raise InputError(
            f"{name} has a JSON array of values{where}, where a row must be an object; "
            "give the values names with jq"
        )
    if len(lines) > 1 and text.startswith(b"{") and _is_document(text, whole):
        raise FlagNeeded(f"{name} is JSON spread over several lines, not JSON Lines; pass --format json")
    if b"}{" in text and has_several_values(text):
        raise FlagNeeded(f"{name} has JSON objects with no line end between them; pass --format json")
    if any(line.lstrip().startswith(b"{") for line in lines):
        return
    if sum(is_object(line[line.find(b"{") :]) for line in complete[:100]) * 2 > len(complete[:100]):
        raise FlagNeeded(
            f"{name} has other text before the JSON object on each line; remove it with sed 's/^[^{{]*//', "
            "or pass --format lines and parse each line with --map"
        )
    if len(lines) >= enough_lines:
        may_be_table = ".log" not in name and any(mark in line for line in lines[:100] for mark in b",;\t|")
        raise FlagNeeded(
            f"{name} is not JSON Lines: no line at its start is a JSON object; pass --format lines for "
            f"plain text{', or --format csv for a table' if may_be_table else ''}"
        )


def has_rows(text: bytes, whole: bool) -> bool:
    """Whether some line is an object in its own right, and not a part of a larger document."""
    first, _, rest = text.partition(b"\n")
    if is_object(first):
        return True
    if first.rstrip() in (b"[", b"{") and rest[:1] in (b" ", b"\t") and _is_document(text, whole):
        return False
    return any(map(is_object, rest.split(b"\n"))) and _json_error(text) not in ("", None if whole else "EOF")


def has_several_values(text: bytes) -> bool:
    return _json_error(text) == "trailing characters"


def is_object(line: bytes) -> bool:
    return line.lstrip().startswith(b"{") and not _json_error(line)


def _is_document(text: bytes, whole: bool) -> bool:
    """Whether `text` starts with one JSON value, or could be the start of one."""
    return _json_error(text) in ("", "trailing characters", None if whole else "EOF")


def _json_error(text: bytes) -> str:
    try:
        from_json(text)
    except ValueError as error:
        return "EOF" if str(error).startswith("EOF") else str(error).rpartition(" at line ")[0] or "other"
    return ""
