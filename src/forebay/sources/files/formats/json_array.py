"""A JSON array of objects, which may be inside an object; several in a row; or objects with no array.

The parser finds where each element ends by counting brackets outside strings, and has each one parsed alone.
So memory stays flat, a bad element costs only itself, and reading can resume after any element.
"""

from __future__ import annotations

import re
import shlex
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from jiter import from_json

from forebay.sources.files.decode import MAX_LINE, decode_lines, parsed_size
from forebay.sources.files.formats.base import FIRST_RECORD_BYTES, Parser, ReadOptions
from forebay.sources.files.formats.json_lines import LineParser, has_rows, has_several_values
from forebay.sources.files.records import Chunk, FlagNeeded, InputError, Place, Sample

# No string can hold a line end, so one that lacks its closing quote is taken to end there.
_IN_STRING = rb'(?:[^"\\\n]++|\\[^\n]|\\(?=\n))*+'
_STRING = rb'"' + _IN_STRING + rb'["\n]'
_TO_QUOTE = re.compile(_IN_STRING)
_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|' + _STRING + rb")*+")
_TO_COMMA = re.compile(rb'(?:[^"\[\]{},]++|' + _STRING + rb")*+")
_FLAT_OBJECT = re.compile(rb"\{" + _TO_BRACKET.pattern + rb"\}")
_SEPARATORS = re.compile(rb"[\s," + BOM_UTF8 + rb"]*+")
_KEY = re.compile(rb'("' + _IN_STRING + rb'")\s*+:\s*+(?=\S)')
_START_OF_KEY = re.compile(rb'"' + _IN_STRING + rb'(?:\\|"\s*+:?\s*+)?')


class _Element(NamedTuple):
    text: bytes
    line: int
    end: Place


def array_or_lines(sample: Sample, options: ReadOptions) -> Parser:
    """The parser for a `.json` file, many of which hold JSON Lines."""
    text = sample.head.removeprefix(BOM_UTF8).strip()
    first, _, rest = text.partition(b"\n")
    if options.records not in (None, "."):
        return _WrappedArray(sample, options)
    if text.startswith(b"["):
        return ArrayParser(sample, options)
    if options.records:
        return _BareObjects(sample, options)
    if rest.lstrip().startswith(b"[") and not (text.startswith(b"{") or has_rows(text, sample.whole)):
        raise InputError(f"{sample.name} has a line of other text before its JSON array; remove that line")
    if not text.startswith(b"{") or (rest and has_rows(text, sample.whole)):
        return LineParser(sample, options)
    return (_BareObjects if rest or first == b"{" or has_several_values(text) else _OneLine)(sample, options)


def _refuse_wrapper(sample: Sample) -> None:
    """An object that wraps the rows would be loaded as one row."""
    if keys := _arrays_of_objects(sample):
        fault = f"{sample.name} is a JSON object with an array of objects"
        as_one_row = "to load those, or --records . to load the object as one row"
        raise FlagNeeded(
            f'{fault} under "{keys[0]}"; pass --records {shlex.quote(keys[0])} {as_one_row}',
            public=f"{fault} in it; pass --records KEY {as_one_row}",
        )


def _arrays_of_objects(sample: Sample) -> list[str]:
    """What `--records` could name in the first object of the sample, the longest array first."""

    def within(parent: dict[str, Any], prefix: str) -> Iterator[tuple[str, int]]:
        for key, value in parent.items():
            if type(value) is dict:
                yield from within(value, f"{prefix}{key}.")
            elif type(value) is list and value and type(value[0]) is dict:
                yield prefix + key, len(value)

    with suppress(ValueError):
        first = from_json(sample.head.removeprefix(BOM_UTF8), partial_mode=True)
        if type(first) is dict:
            return [keys for keys, _ in sorted(within(first, ""), key=lambda pair: -pair[1])]
    return []


class _OneLine(LineParser):
    def check(self) -> None:
        _refuse_wrapper(self.sample)
        super().check()


class ArrayParser(Parser):
    """Of the unfinished element, it keeps no more than proves it too long."""

    format = "json"
    has_brackets = True

    def __init__(self, sample: Sample, options: ReadOptions) -> None:
        super().__init__(sample, options)
        self._in_array = False
        self._offset = self._newlines = self._count = 0
        self._unscanned = b""
        """The end of a block that means nothing without what follows: a backslash, or part of a key."""
        self._fault: InputError | None = None
        # The unfinished element:
        self._held: bytearray | None = None
        self._line = self._depth = 0
        self._in_string = False
        self._is_row = True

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
        elements = self._new_parser()._scan(self.sample.head)
        return [element.text for element in islice(elements, count)]

    def _new_parser(self) -> ArrayParser:
        return ArrayParser(self.sample, self.options)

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
                if start == len(text) or self._fault or self._unscanned:
                    break
                self._line = self._newlines + 1
            element, at = self._take_element(text, start)
            self._newlines += text.count(b"\n", start, at)
            if element is not None and self._is_row:
                self._count += 1
                yield _Element(element, self._line, Place(self._offset + at, self._count, self._newlines))
        self._offset += len(text) - len(self._unscanned)

    def _find_start(self, text: bytes, at: int) -> int:
        """Pass the commas and the array's own brackets."""
        while (at := _end(_SEPARATORS, text, at)) < len(text):
            if text[at] == b"[]"[self._in_array]:
                self._in_array, at = not self._in_array, at + 1
            elif text[at] not in b"]}" and (self._in_array or not self.has_brackets):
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

    def layout_flags(self) -> list[str]:
        return [*super().layout_flags(), "--records", "."]

    def check(self) -> None:
        if not (self.options.records or has_several_values(self.sample.head.removeprefix(BOM_UTF8))):
            _refuse_wrapper(self.sample)


class _WrappedArray(ArrayParser):
    """The array under the keys of `--records`, in each object of the input. Other members are skipped."""

    def __init__(self, sample: Sample, options: ReadOptions) -> None:
        super().__init__(sample, options)
        self._keys = (options.records or "").split(".")
        self._level = 0
        """How many of the objects around the array are open."""
        self._found = False

    def start_at(self, place: Place, last_byte: bytes) -> None:
        super().start_at(place, last_byte)
        self._level, self._found = (len(self._keys), True) if self._in_array else (0, False)

    def describe(self) -> dict[str, object]:
        return super().describe() | {"records": self.options.records}

    def layout_flags(self) -> list[str]:
        return [*super().layout_flags(), "--records", ".".join(self._keys)]

    def feed(self, text: bytes) -> list[Chunk]:
        chunks = super().feed(text)
        if self._fault and not chunks:
            raise self._fault
        return chunks

    def finish(self) -> list[Chunk]:
        if self._level and not (self._fault or self._in_array):
            raise InputError(
                f"{self.sample.name} ends inside its JSON object: it is cut short; copy it again"
            )
        return super().finish()

    def _new_parser(self) -> ArrayParser:
        return _WrappedArray(self.sample, self.options)

    def _find_start(self, text: bytes, at: int) -> int:
        """Pass what leads to the next element, or to the value of a member that is not wanted."""
        while not self._fault and (at := _end(_SEPARATORS, text, at)) < len(text):
            byte, self._is_row = text[at : at + 1], self._in_array
            if self._in_array and byte not in b"]}":
                break
            if self._in_array and byte == b"]":
                self._in_array, at = False, at + 1
            elif not self._level and byte == b"{":
                self._level, self._found, at = 1, False, at + 1
            elif self._level and not self._in_array and byte == b"}":
                self._level, at = self._level - 1, at + 1
                if not (self._level or self._found):
                    self._fault = self._no_array()
            elif self._level and (member := _KEY.match(text, at)):
                at = member.end()
                if not self._opens(member[1], text[at : at + 1]):
                    break
                at += 1
            elif self._level and len(text) - at < MAX_LINE and _START_OF_KEY.fullmatch(text, at):
                self._unscanned = text[at:]
                break
            elif self._level or self._count:
                line = self._newlines + 1
                self._fault = InputError(
                    f"{self.sample.name} is not JSON after line {line:,}; check it there"
                )
            else:
                self._fault = FlagNeeded(f"{self.sample.name} is not a JSON object; leave out --records")
        return at

    def _opens(self, key: bytes, bracket: bytes) -> bool:
        """Enter the value that starts with `bracket`, if `key` leads to the array."""
        is_last = self._level == len(self._keys)
        with suppress(ValueError):
            if from_json(key) == self._keys[self._level - 1] and bracket == (b"[" if is_last else b"{"):
                self._level += not is_last
                self._in_array, self._found = is_last, self._found or is_last
                return True
        return False

    def _no_array(self) -> FlagNeeded:
        fault = f'{self.sample.name} has a JSON object with no array under "{self.options.records}"'
        others = [keys for keys in _arrays_of_objects(self.sample) if keys != self.options.records]
        advice = f"try --records {shlex.quote(others[0])}" if others else "check --records"
        return FlagNeeded(f"{fault}; {advice}", public=f"{fault}; check --records")


def _end(pattern: re.Pattern[bytes], text: bytes, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at
