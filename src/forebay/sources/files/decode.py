"""Turns the text of JSON objects into rows. A value arrives as it was written, or its record is `Unreadable`.

Records are parsed with floats, which is quick. Only those that may hold a number which a float would change
are parsed again, with decimals.
"""

from __future__ import annotations

import math
import re
import sys
from codecs import BOM_UTF8
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from jiter import from_json, to_json

from forebay.model.parcel import Unreadable
from forebay.sources.files.records import Row

MAX_LINE = 16 * 2**20
MAX_DEPTH = 200  # the parser's own limit
MAX_VALUES = 2_000_000
MAX_STRUCTURES = 250_000
"""Objects, arrays and keys in one record. Once parsed, each can take a hundred times its length."""

LENGTHENED = "this is the rest of a row that had no line end when it was loaded; check that row"

_KEPT_OF_LONG_RECORD = 2**16
_FLOAT_DIGITS = 17
_KINDS = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)

# In a text's shape each digit is 0, so a number that may not fit a float shows as a long run of them, or as
# an exponent of three.
_SHAPES = bytes.maketrans(b"123456789E]} \t\r\n", b"000000000e,,,,,,")
_NOT_IN_SHAPES = b".+-"
_LONG_DIGITS = {False: b"0" * (_FLOAT_DIGITS + 1), True: b"0" * (sys.float_info.dig + 1)}
_LONG_EXPONENT = re.compile(rb"e000+,")
_ALL_BUT_1_TO_9 = bytes(set(range(256)) - set(b"123456789"))


def decode_lines(lines: Sequence[bytes], exact: bool = False) -> list[Row | Unreadable]:
    """As `decode_line` for each, but quicker."""
    text = b"\n".join(lines)
    if len(text) > MAX_STRUCTURES and max(map(len, lines)) > MAX_STRUCTURES and any(map(over_limit, lines)):
        return [decode_line(line, exact) for line in lines]
    # Looking for repeated keys is a third of the parser's work. Rows with a key for each colon have none.
    flat = len(lines) > 2 and _has_key_for_each_colon(lines[0], _parse(lines[:1], check_keys=False))
    rows = _parse(lines, check_keys=not flat)
    if flat and not _has_key_for_each_colon(text, rows):
        rows, flat = _parse(lines, check_keys=True), False
    if not (flat or set(map(type, rows)) == {dict}) or _changes_a_number(text, rows, exact):
        for index, (line, row) in enumerate(zip(lines, rows, strict=True)):
            if type(row) is not dict or _changes_a_number(line, row, exact):
                rows[index] = decode_line(line, exact)
    return rows


def decode_line(line: bytes, exact: bool = False) -> Row | Unreadable:
    """The JSON object in `line`, with each number as `float_if_it_fits` gives it."""
    if refusal := over_limit(line):
        return refusal
    try:
        value = from_json(
            without_padding(line), allow_inf_nan=False, catch_duplicate_keys=True, float_mode="decimal"
        )
        if type(value) is not dict:
            kind = _KINDS.get(type(value), "a number")
            return unreadable(line, f"the record is {kind}, not a JSON object")
        _use_floats(value, exact)
        return value
    except (ValueError, ArithmeticError) as error:
        return unreadable(line, _explain(line, error))


def without_padding(line: bytes) -> bytes:
    """Files joined with cat have a byte-order mark on later lines, and a crash can leave NULs before one."""
    return line.lstrip(b"\0").removeprefix(BOM_UTF8).rstrip(b"\r")


def over_limit(record: bytes) -> Unreadable | None:
    """The dead letter for a JSON record that would take too much memory to parse."""
    if len(record) > MAX_LINE:
        return too_long(record)
    if len(record) > MAX_STRUCTURES and _too_many(record) and (what := _too_many(_STRING.sub(b"", record))):
        return unreadable(record, f"the record is over the limit of {what}; split it")
    return None


def too_long(record: bytes) -> Unreadable:
    error = f"the record is over the limit of {MAX_LINE >> 20} MiB, so only its start is kept; shorten it"
    return Unreadable(unreadable(record[:_KEPT_OF_LONG_RECORD], "").data, error)


def unreadable(record: bytes, error: str) -> Unreadable:
    """The letter holds the record as text, or as bytes if it is not UTF-8, which is then the error."""
    record = record.removesuffix(b"\n").removesuffix(b"\r")
    try:
        return Unreadable(record.decode(), error)
    except UnicodeDecodeError:
        advice = "load its file by itself, and name the encoding with --encoding"
        return Unreadable(record, f"the record is not UTF-8; {advice}")


def parsed_size(records: Sequence[bytes]) -> int:
    """The length of JSON records, plus an allowance for nesting if they are long enough for it to matter."""
    size = sum(map(len, records))
    if size > 256 * len(records):
        size += 16 * sum(record.count(b"{") + record.count(b"[") for record in records)
    return size


def float_if_it_fits(number: Decimal, exact: bool) -> float | Decimal:
    """`number` as a float, unless it has more digits than a float holds.

    Args:
        exact: Also keep the `Decimal` if it is only a float printed to more digits than it needs, as
            0.10000000000000001 is. That is for a destination that can store every digit.

    Raises:
        OverflowError: It is beyond the range of a float.
    """
    near = float(number)
    if math.isinf(near) or (number and not near):
        raise OverflowError
    if number == Decimal(repr(near)):
        return near
    if exact:
        return number
    digits = len(number.as_tuple().digits)
    if digits <= _FLOAT_DIGITS and abs(near) >= sys.float_info.min:
        return near
    return near if number == Decimal(f"{near:.{digits - 1}e}") else number


def _parse(lines: Sequence[bytes], *, check_keys: bool) -> list[Any]:
    """The value of each line, with floats. It is None if the line is not JSON."""
    values = []
    for line in lines:
        try:
            values.append(
                from_json(line, allow_inf_nan=False, catch_duplicate_keys=check_keys, cache_mode="keys")
            )
        except ValueError:
            values.append(None)
    return values


def _has_key_for_each_colon(text: bytes, rows: list[Any]) -> bool:
    return set(map(type, rows)) == {dict} and text.count(b":") == sum(map(len, rows))


def _too_many(text: bytes) -> str | None:
    if sum(map(text.count, (b"{", b"[", b":"))) > MAX_STRUCTURES:
        return f"{MAX_STRUCTURES:,} objects, arrays and keys"
    return f"{MAX_VALUES:,} values" if text.count(b",") >= MAX_VALUES else None


def _changes_a_number(text: bytes, parsed: object, exact: bool) -> bool:
    """False only if parsing `text` with floats has kept the value of each number."""
    shape = text.translate(_SHAPES, _NOT_IN_SHAPES)
    if _LONG_EXPONENT.search(shape):
        return True
    if _LONG_DIGITS[exact] not in shape:
        return False
    try:
        return to_json(parsed).translate(None, _ALL_BUT_1_TO_9) != text.translate(None, _ALL_BUT_1_TO_9)
    except RecursionError:
        return True


def _use_floats(container: dict[str, Any] | list[Any], exact: bool) -> None:
    for place, value in container.items() if isinstance(container, dict) else enumerate(container):
        if type(value) is Decimal:
            container[place] = float_if_it_fits(value, exact)  # type: ignore[index]
        elif type(value) in (dict, list):
            _use_floats(value, exact)


def _explain(line: bytes, error: Exception) -> str:
    """The cause, with nothing of the line in it: it is logged, and letters are grouped by it."""
    cause, _, place = str(error).rpartition(" at line ")
    if isinstance(error, ArithmeticError) or re.search("out of range|InvalidOperation", cause):
        return "a number is out of range; put it in quotes to keep it as text"
    if cause.startswith("Detected duplicate key"):
        return "an object has the same key twice; keep one of its values"
    if cause.startswith("recursion limit"):
        return f"values are nested over the limit of {MAX_DEPTH} deep"
    if cause.startswith("EOF"):
        return "the record is cut short: it ends inside a JSON value"
    if "surrogate" in cause or "end of hex escape" in cause:
        return "a string has half of a surrogate pair, which is not a character"
    if not cause:
        return f"the record is not JSON: {error}"
    number, column = map(int, place.split(" column "))
    if re.match(rb"NaN|-?Infinity", line.split(b"\n", number)[number - 1][max(column - 1, 0) :]):
        return "NaN and Infinity are not JSON; write null, or put them in quotes"
    return f"the record is not JSON: {cause} at column {column}"
