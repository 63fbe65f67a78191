"""Turns lines into rows. A value arrives as it was written, or its line is `Unreadable`."""

from __future__ import annotations

import math
import re
import sys
from codecs import BOM_UTF8
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, TypeAlias

from jiter import from_json

from forebay.model.parcel import Unreadable

Row: TypeAlias = dict[str, Any]

MAX_LINE = 16 * 2**20
MAX_DEPTH = 200  # the parser's own limit

_KEPT_OF_LONG_LINE = 2**16
_FLOAT_DIGITS = 17
_KINDS = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}

# Reduced to its shape, a number that may not fit a float shows as 18 digits or a 3-digit exponent.
_SHAPES = bytes.maketrans(b"123456789E]} \t\r\n", b"000000000e,,,,,,")
_NOT_IN_SHAPES = b".+-"
_LONG_DIGITS = b"0" * (_FLOAT_DIGITS + 1)
_LONG_EXPONENT = re.compile(rb"e000+,")


def decode_lines(lines: Sequence[bytes]) -> list[Row | Unreadable]:
    """As `decode_line` for each, but quicker."""
    text = b"\n".join(lines)
    if len(text) > MAX_LINE:
        return list(map(decode_line, lines))
    rows: list[Row | Unreadable] = []
    for line in lines:
        try:
            row = from_json(line, allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="keys")
        except ValueError:
            row = None
        rows.append(row if type(row) is dict else decode_line(line))
    if _may_not_fit(text.translate(_SHAPES, _NOT_IN_SHAPES)):
        for index, line in enumerate(lines):
            if _may_not_fit(line.translate(_SHAPES, _NOT_IN_SHAPES)):
                rows[index] = decode_line(line)
    return rows


def decode_line(line: bytes) -> Row | Unreadable:
    """The JSON object in `line`. A number with more digits than a float holds becomes a `Decimal`."""
    if len(line) > MAX_LINE:
        error = f"the line is over the limit of {MAX_LINE >> 20} MiB, so only its start is kept; shorten it"
        return _unreadable(line[:_KEPT_OF_LONG_LINE], error)
    try:
        text = line.removeprefix(BOM_UTF8).rstrip(b"\r")  # files joined with cat have a mark on later lines
        value = from_json(text, allow_inf_nan=False, catch_duplicate_keys=True, float_mode="decimal")
        if type(value) is not dict:
            kind = _KINDS.get(type(value), "a number")
            return _unreadable(line, f"the line is {kind}, not a JSON object")
        return {key: _with_floats(inner) for key, inner in value.items()}
    except (ValueError, ArithmeticError) as error:
        return _unreadable(line, _explain(line, error))


def _may_not_fit(shape: bytes) -> bool:
    return _LONG_DIGITS in shape or _LONG_EXPONENT.search(shape) is not None


def _with_floats(value: Any) -> Any:
    if type(value) is dict:
        return {key: _with_floats(inner) for key, inner in value.items()}
    if type(value) is list:
        return [_with_floats(inner) for inner in value]
    return _float_if_it_fits(value) if type(value) is Decimal else value


def _float_if_it_fits(exact: Decimal) -> float | Decimal:
    near = float(exact)
    if math.isinf(near) or (exact and not near):
        raise OverflowError
    digits = len(exact.as_tuple().digits)
    if digits <= _FLOAT_DIGITS and abs(near) >= sys.float_info.min:
        return near
    # Padding with zeros adds nothing, and nor does printing a float to more digits than it needs.
    return near if exact in (Decimal(repr(near)), Decimal(f"{near:.{digits - 1}e}")) else exact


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
        return "the line is cut short: it ends inside a JSON value"
    if "surrogate" in cause or "end of hex escape" in cause:
        return "a string has half of a surrogate pair, which is not a character"
    column = int(place.rpartition(" ")[2]) if cause else 1
    if re.match(rb"NaN|-?Infinity", line[column - 1 :]):
        return "NaN and Infinity are not JSON; write null, or put them in quotes"
    return f"the line is not JSON: {cause or error} at column {column}"


def _unreadable(line: bytes, error: str) -> Unreadable:
    line = line.removesuffix(b"\r")
    try:
        return Unreadable(line.decode(), error)
    except UnicodeDecodeError:
        return Unreadable(line, error if "MiB" in error else "the line is not UTF-8; convert it with iconv")
