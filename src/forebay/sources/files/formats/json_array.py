"""A JSON array of objects, several such arrays in a row, or objects one after another with no array.

The parser finds where each element ends by counting brackets outside strings, and has each one parsed alone.
So memory stays flat, a bad element costs only itself, and reading can resume after any element.
"""

from __future__ import annotations

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from jiter import from_json

from forebay.sources.files.decode import MAX_LINE, decode_lines, parsed_size
from forebay.sources.files.formats.base import Parser, ReadOptions
from forebay.sources.files.formats.json_lines import (
    FIRST_RECORD_BYTES,
    LineParser,
    has_rows,
    has_several_values,
)
from forebay.sources.files.records import Chunk, InputError, Place, Sample

# No string can hold a line end, so one that lacks its closing quote is taken to end there.
_IN_STRING = rb'(?:[^"\\\n]++|\\[^\n]|\\(?=\n))*+'
_STRING = rb'"' + _IN_STRING + rb'["\n]'
_TO_QUOTE = re.compile(_IN_STRING)
_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|' + _STRING + rb")*+")
_TO_COMMA = re.compile(rb'(?:[^"\[\]{},]++|' + _STRING + rb")*+")
_FLAT_OBJECT = re.compile(rb"\{" + _TO_BRACKET.pattern + rb"\}")
_SEPARATORS = re.compile(rb"[\s," + BOM_UTF8 + rb"]*+")


class _Element(NamedTuple):
    text: bytes
    line: int
    end: Place


def array_or_lines(sample: Sample, options: ReadOptions) -> Parser:
    """The parser for a `.json` file, many of which hold JSON Lines."""
    text = sample.head.removeprefix(BOM_UTF8).strip()
    first, _, rest = text.partition(b"\n")
    if text.startswith(b"["):
        return ArrayParser(sample, options)
    if rest.lstrip().startswith(b"[") and not (text.startswith(b"{") or has_rows(text, sample.whole)):
        raise InputError(f"{sample.name} has a line of other text before its JSON array; remove that line")
    if not text.startswith(b"{") or (rest and has_rows(text, sample.whole)):
        return LineParser(sample, options)
    return (_BareObjects if rest or first == b"{" or has_several_values(text) else _OneLine)(sample, options)


def _refuse_wrapper(sample: Sample, as_one_row: str) -> None:
    """An object that wraps the rows would be loaded as one row."""
    with suppress(ValueError):
        for key, value in from_json(sample.head.removeprefix(BOM_UTF8), partial_mode=True).items():
            if type(value) is list and value and type(value[0]) is dict:
                raise InputError(
                    f'{sample.name} is a JSON object with an array of objects under "{key}"; pipe it through '
                    f"jq -c '.\"{key}\"[]' to load those, or {as_one_row} to load it as one row",
                    public=f"{sample.name} is a JSON object around an array of objects; unwrap it with jq",
                )


class _OneLine(LineParser):
    def check(self) -> None:
        _refuse_wrapper(self.sample, "pass --format jsonl")
        super().check()


class ArrayParser(Parser):
    """Of the unfinished element, it keeps no more than proves it too long."""

    has_brackets = True

    def __init__(self, sample: Sample, options: ReadOptions) -> None:
        super().__init__(sample, options)
        self._in_array = False
        self._offset = self._newlines = self._count = 0
        self._unscanned = b""
        """A backslash at the end of a block, which means nothing without the byte after it."""
        self._fault: InputError | None = None
        # The unfinished element:
        self._held: bytearray | None = None
        self._line = self._depth = 0
        self._in_string = False

    def start_at(self, place: Place, last_byte: bytes) -> None:
        self.place, self._in_array = place, self.has_brackets and place.number > 0
        self._offset, self._count, self._newlines = place

    def can_check(self) -> bool:
        return bool(self._first_elements(1))

    def check(self) -> None:
        elements = self._first_elements(10)
        if elements and not any(text.startswith(b"{") for text in elements):
            raise InputError(
                f"{self.sample.name} has a JSON array of values, where a row must be an object; "
                "give the values names with jq"
            )

    def first_record(self) -> bytes:
        return b"".join(self._first_elements(1))[:FIRST_RECORD_BYTES]

    def feed(self, text: bytes) -> list[Chunk]:
        if self._fault:
            raise self._fault
        elements, chunks = self._scan(self._unscanned + text), []
        while some := list(islice(elements, self.options.chunk_records)):
            chunks.append(self._chunk(some))
        return chunks

    def finish(self) -> list[Chunk]:
        if self._fault:
            raise self._fault
        if self._in_array or self._held:
            what = f"the element that begins on line {self._line:,}" if self._held else "its array"
            raise InputError(
                f"{self.sample.name} ends inside {what}: it is cut short, or a bracket or quote is missing"
            )
        return []

    def holds_a_record(self) -> bool:
        return self._held is not None

    def _first_elements(self, count: int) -> list[bytes]:
        elements = ArrayParser(self.sample, self.options)._scan(self.sample.head)
        return [element.text for element in islice(elements, count)]

    def _chunk(self, elements: list[_Element]) -> Chunk:
        texts, lines = [each.text for each in elements], [each.line for each in elements]
        first, self.place = self.place.number + 1, elements[-1].end

        def locate(number: int) -> str:
            line = lines[number - first]
            return f"{line} (element {number})" if line == 1 or lines.count(line) > 1 else str(line)

        rows = decode_lines(texts, self.options.exact)
        return Chunk(rows, range(first, first + len(rows)), parsed_size(texts), self.place, locate)

    def _scan(self, text: bytes) -> Iterator[_Element]:
        at = 0
        self._unscanned = b""
        while at < len(text):
            start = at
            if self._held is None:
                start = self._find_start(text, at)
                self._newlines += text.count(b"\n", at, start)
                if start == len(text) or self._fault:
                    break
                self._line = self._newlines + 1
            element, at = self._take_element(text, start)
            self._newlines += text.count(b"\n", start, at)
            if element is not None:
                self._count += 1
                yield _Element(element, self._line, Place(self._offset + at, self._count, self._newlines))
        self._offset += len(text) - len(self._unscanned)

    def _find_start(self, text: bytes, at: int) -> int:
        """Pass the commas and the array's own brackets."""
        while (at := _end(_SEPARATORS, text, at)) < len(text):
            if text[at] == b"[]"[self._in_array]:
                self._in_array, at = not self._in_array, at + 1
            elif text[at] != ord("}") and (self._in_array or not self.has_brackets):
                break
            else:
                self._fault = InputError(
                    f"{self.sample.name} has text that is not in a JSON array after element "
                    f"{self._count:,}; check the brackets near line {self._line:,}"
                )
                break
        return at

    def _take_element(self, text: bytes, start: int) -> tuple[bytes | None, int]:
        """The element that begins or continues at `start`, if it ends in `text`, and where to go on."""
        if self._held is None:
            if flat := _FLAT_OBJECT.match(text, start):
                return flat[0], flat.end()
            self._held = bytearray()
        end = self._find_end(text, start)
        stop = len(text) - len(self._unscanned) if end is None else end
        self._held += text[start : min(stop, start + MAX_LINE + 1 - len(self._held))]
        if end is None:
            return None, len(text)
        element, self._held = bytes(self._held), None
        return element, end

    def _find_end(self, text: bytes, at: int) -> int | None:
        while True:
            pattern = _TO_QUOTE if self._in_string else _TO_BRACKET if self._depth else _TO_COMMA
            at = _end(pattern, text, at)
            byte = text[at : at + 1]
            if byte in (b"", b"\\"):
                self._unscanned = byte
                return None
            if self._in_string or byte == b'"':
                self._in_string = not self._in_string
            elif byte in b"[{":
                self._depth += 1
            elif not self._depth:  # the comma or bracket after a bare value
                return at
            else:
                self._depth -= 1
                if not self._depth:
                    return at + 1
            at += 1


class _BareObjects(ArrayParser):
    has_brackets = False

    def check(self) -> None:
        if not has_several_values(self.sample.head.removeprefix(BOM_UTF8)):
            _refuse_wrapper(self.sample, "through jq -c .")


def _end(pattern: re.Pattern[bytes], text: bytes, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at
