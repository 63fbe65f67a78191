"""What cells mean when no column says, and short cuts for cells that have the usual spellings."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from forebay.sources.files.decode import float_if_it_fits
from forebay.values import Kind, Spelling, read_cell, sorts_of

NUMBERS = ("integer", "float", "decimal")
DATES = ("date", "timestamp", "timestamptz")
ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)

_INTEGER = r"0|-?[1-9]\d{0,14}+"
_TIMESTAMP = rf"{ISO_DAY.pattern}[T ]\d\d:\d\d(?::\d\d(?:\.\d{{1,6}})?)?"
_USUAL: dict[Kind, tuple[str, Callable[[str], Any]]] = {
    "integer": (_INTEGER, int),
    "float": (rf"(?=[^\n]{{3,16}}+\n)-?+(?:0|[1-9]\d*+)\.\d++|{_INTEGER}", float),
    "boolean": ("(?i:true|false)", lambda cell: cell[0] in "tT"),
    "date": (ISO_DAY.pattern, date.fromisoformat),
    "timestamp": (_TIMESTAMP, datetime.fromisoformat),
    "timestamptz": (rf"{_TIMESTAMP}(?:Z|[+-]\d\d(?::\d\d)?)", datetime.fromisoformat),
}
"""For each kind, a spelling that loses nothing, and the built-in that reads it."""
_ALL_USUAL = {kind: re.compile(rf"(?:(?:{usual})\n)++", re.ASCII) for kind, (usual, _) in _USUAL.items()}


def usual_kind(cells: Sequence[str]) -> Kind | None:
    """The narrowest kind whose usual spelling all the cells have. One search tests them all."""
    text = "\n".join(cells) + "\n"
    kind = next((kind for kind, pattern in _ALL_USUAL.items() if pattern.fullmatch(text)), None)
    return kind if kind and text.count("\n") == len(cells) else None


def read_usual(cells: Sequence[str], kind: Kind) -> list[Any] | None:
    """The values of cells that have the usual spelling of `kind`, or None if a date is impossible."""
    with suppress(ValueError):
        return list(map(_USUAL[kind][1], cells))
    return None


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
            usual: The `usual_kind` of the cells, if the caller has it.
        """
        kind = usual or usual_kind(cells)
        if kind == "integer" or (kind == "float" and spelling.mark != ","):
            return {kind}
        if kind == "boolean" and self.typed:
            return {kind}
        if kind in DATES and (self.typed or self.local_dates) and read_usual(cells, kind):
            return {kind}
        values = []
        for cell in set(cells):
            values.append(self.read(cell, spelling))
            if type(values[-1]) is str:
                return {"text"}
        return sorts_of(values)
