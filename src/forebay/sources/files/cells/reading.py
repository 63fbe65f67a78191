"""What cells mean when no column says, and short cuts for cells that have the usual spellings."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from jiter import from_json

from forebay.sources.files.decode import float_if_it_fits
from forebay.values import Kind, Spelling, read_cell, sorts_of

NUMBERS = ("integer", "float", "decimal")
DATES = ("date", "timestamp", "timestamptz")
ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)

_TIMESTAMP = rf"{ISO_DAY.pattern}[T ]\d\d:\d\d(?::\d\d(?:\.\d{{1,6}})?)?"
_USUAL: dict[Kind, tuple[str, Callable[[str], Any]]] = {
    "boolean": ("(?i:true|false)", lambda cell: cell[0] in "tT"),
    "date": (ISO_DAY.pattern, date.fromisoformat),
    "timestamp": (_TIMESTAMP, datetime.fromisoformat),
    "timestamptz": (rf"{_TIMESTAMP}(?:Z|[+-]\d\d(?::\d\d)?)", datetime.fromisoformat),
}
"""For each kind but the numbers, a spelling that loses nothing, and the built-in that reads it."""
_ALL_USUAL = {kind: re.compile(rf"(?:(?:{usual}),)++", re.ASCII) for kind, (usual, _) in _USUAL.items()}
_DIGITS_AS_ZEROS = re.sub(rb"[^0,]", b"x", re.sub(rb"\d", b"0", bytes(range(256))))
"""A table for `translate`. It keeps commas, and turns whatever else is not a digit into x."""
_TOO_MANY_DIGITS = b"0" * 16
"""A float keeps every number that has fewer digits."""


def read_usual(cells: Sequence[str]) -> tuple[Kind | None, list[Any]]:
    """The narrowest kind whose usual spelling all the cells have, and their values. Else None, and no values.

    The cells are joined and tested together, which is many times as fast as `read_cell` for each.
    """
    text = ",".join(cells) + ","
    kind = next((kind for kind, pattern in _ALL_USUAL.items() if pattern.fullmatch(text)), None)
    try:
        kind, values = (kind, list(map(_USUAL[kind][1], cells))) if kind else _read_numbers(text)
    except ValueError:  # a date is impossible, or a cell is no number
        return None, []
    # A cell that holds a comma has been taken for two.
    count = text.count(",") if kind in _USUAL else len(values)
    return (kind, values) if count == len(cells) > 0 else (None, [])


def _read_numbers(text: str) -> tuple[Kind | None, list[Any]]:
    """Each cell of `text` is followed by a comma.

    The usual spelling of a number is that of JSON, which has no codes such as 007 and +1555, apart from -0.
    """
    if ("-" in text and "-0," in text) or "[" in text or "{" in text:  # brackets could take much memory
        return None, []
    data = text[:-1].encode()
    values = from_json(b"[%b]" % data, allow_inf_nan=False)
    digits = data.translate(_DIGITS_AS_ZEROS, b".-")
    if b"x" not in digits and _TOO_MANY_DIGITS not in digits:
        return ("float", list(map(float, values))) if "." in text else ("integer", values)
    # A float with more digits, or with an exponent, has lost nothing if Python spells it as its cell does.
    is_exact = set(map(type, values)) == {float} and ",".join(map(repr, values)) == text[:-1]
    return ("float", values) if is_exact else (None, [])


@dataclass(frozen=True)
class Inference:
    """Which values a cell may become, if its column is not declared.

    Attributes:
        typed: The destination has columns for booleans and times. Otherwise they stay text.
        exact: See `float_if_it_fits`.
        local_dates: A date that is not in ISO 8601 is read too.
    """

    typed: bool = False
    exact: bool = False
    local_dates: bool = False

    def read(self, cell: str, spelling: Spelling) -> Any:
        value = read_cell(cell, spelling)
        if type(value) is Decimal:
            return float_if_it_fits(value, self.exact)
        if isinstance(value, date):
            return value if self.local_dates or (self.typed and ISO_DAY.match(cell)) else cell
        return cell if type(value) is bool and not self.typed else value

    def sorts(self, cells: Sequence[str], spelling: Spelling, usual: Kind | None = None) -> set[str]:
        """The sorts of the values that `read` gives. It stops at the first cell that stays text.

        Args:
            usual: The kind that `read_usual` gives for the cells, if the caller has it.
        """
        kind = usual or read_usual(cells)[0]
        if kind == "integer" or (kind == "float" and spelling.mark != ","):
            return {kind}
        if kind == "boolean" and self.typed:
            return {kind}
        if kind in DATES and (self.typed or self.local_dates):
            return {kind}
        values = []
        for cell in set(cells):
            values.append(self.read(cell, spelling))
            if type(values[-1]) is str:
                return {"text"}
        return sorts_of(values)
