"""What the cells of one column of one file have in common. It keeps examples, and never the cells."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from forebay.sources.files.cells.spellings import (
    MARKS,
    DecimalMark,
    date_orders,
    is_code,
    is_local_date,
    plain_number,
)
from forebay.sources.files.decode import float_if_it_fits

NUMERIC = ("integer", "float", "decimal")
DATES = ("date", "timestamp")
UNTYPED = "any"


def _all_cells(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:(?:{pattern})?\n)*+", re.ASCII)


_INTEGER = r"0|-?[1-9]\d{0,14}"
INTEGERS = _all_cells(_INTEGER)
FLOATS = _all_cells(rf"(?=[^\n]{{3,16}}\n)-?(?:0|[1-9]\d*)\.\d+|{_INTEGER}")
ISO_DATES = _all_cells(r"\d{4}-\d\d-\d\d[^\n]*")


def all_match(pattern: re.Pattern[str], cells: Sequence[str]) -> bool:
    """Whether each cell is empty or has the usual spelling that `pattern` stands for, at little cost."""
    text = "\n".join(cells) + "\n"
    return pattern.fullmatch(text) is not None and text.count("\n") == len(cells)


def lossless_kind(cell: str, mark: DecimalMark, exact: bool) -> str:
    """The narrowest type that loses nothing of a stripped cell. "long" is an integer that no float holds."""
    plain = plain_number(cell, mark)
    if plain is None or is_code(cell):
        return "text"
    if (digits := plain.removeprefix("-")).isdigit():
        if len(digits) <= sys.float_info.dig:
            return "integer"
        return "long" if len(digits) < 20 and abs(int(plain)) < 2**63 else "text"
    try:
        fits = repr(float(plain)) == plain or type(float_if_it_fits(Decimal(plain), exact)) is float
    except OverflowError:
        return "text"
    return "float" if fits else "decimal"


def widest(kinds: set[str]) -> str:
    """The type that holds values of all these kinds. With no value to go by, it is text."""
    if not kinds or "text" in kinds:
        return "text"
    if "decimal" in kinds or {"long", "float"} <= kinds:
        return "decimal"
    return "float" if "float" in kinds else "integer"


class Example(NamedTuple):
    line: int
    cell: str


class Profile:
    """Is given the cells of a column, a chunk at a time.

    Attributes:
        kind: The type of the table's column, or `UNTYPED` if the cells decide it.
        kinds: For each decimal mark, the `lossless_kind`s of the cells if they are read with it.
        proofs: A cell that can be read with only this decimal mark, or in only this date order.
        doubt: A cell whose value depends on the decimal mark or the date order.
        odd_one: In a column that is mostly numbers, the first cell that made it text.
        has_local_dates: An untyped column starts with dates that are not in ISO 8601.
    """

    def __init__(self, kind: str, exact: bool, *, lenient: bool = False) -> None:
        """If `lenient`, a few cells that are no numbers do not make an untyped column text."""
        self.kind, self._exact, self._lenient = kind, exact, lenient and kind == UNTYPED
        self.kinds: dict[DecimalMark, set[str]] = {mark: set() for mark in MARKS}
        self.proofs: dict[str, Example] = {}
        self.doubt: Example | None = None
        self.odd_one: Example | None = None
        self.has_local_dates = False

    def add(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        if self.kind in DATES:
            if not all_match(ISO_DATES, cells):
                for example in _examples(cells, lines):
                    self._note(example, date_orders(example.cell))
        elif self.kind in NUMERIC or (self.kind == UNTYPED and self.numeric_marks()):
            self._add_numbers(cells, lines)

    def numeric_marks(self) -> list[DecimalMark]:
        """The decimal marks with which the column can be read as numbers."""
        return [mark for mark in MARKS if self.kind in NUMERIC or "text" not in self.kinds[mark]]

    def _add_numbers(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        if all_match(INTEGERS, cells):
            for kinds in self.kinds.values():
                kinds.update(["integer"] if any(cells) else [])
        elif "." in self.proofs and all_match(FLOATS, cells) and not self._like_versions(cells):
            self.kinds["."].add("float")
        else:
            examples = _examples(cells, lines)
            for example in self._without_strays(examples) if self._lenient else examples:
                self._add_number(example)
            if self.kind == UNTYPED and self._like_versions(cells):
                self.kinds["."].add("text")
            if not self.numeric_marks():
                self._explain_text(examples)

    def _without_strays(self, examples: list[Example]) -> list[Example]:
        numbers = [x for x in examples if any(lossless_kind(x.cell, mark, False) != "text" for mark in MARKS)]
        return numbers if len(numbers) * 2 >= len(examples) else examples

    def _add_number(self, example: Example) -> None:
        marks = self.numeric_marks()
        readings = {mark: plain for mark in marks if (plain := plain_number(example.cell, mark))}
        if len(set(readings.values())) == len(readings) and ("." in example.cell or "," in example.cell):
            self._note(example, tuple(readings))
        for mark in marks if self.kind == UNTYPED else ():
            self.kinds[mark].add(lossless_kind(example.cell, mark, self._exact))

    def _note(self, example: Example, readings: Sequence[str]) -> None:
        if len(readings) == 1:
            self.proofs.setdefault(readings[0], example)
        elif readings:
            self.doubt = self.doubt or example

    def _like_versions(self, cells: Sequence[str]) -> bool:
        """Whether both 1.1 and 1.10 are there, which as numbers would be the same."""
        distinct = set(cells)
        shortened = distinct.intersection([cell[:-1] for cell in distinct if cell[-1:] == "0"])
        return any(re.fullmatch(r"\d+\.[1-9]", cell) for cell in shortened)

    def _explain_text(self, examples: Sequence[Example]) -> None:
        odd = [each for each in examples if not any(plain_number(each.cell, mark) for mark in MARKS)]
        if odd and len(odd) * 2 < len(examples):
            self.odd_one = odd[0]
        self.has_local_dates = len(odd) == len(examples) and all(is_local_date(each.cell) for each in odd)


def _examples(cells: Sequence[str], lines: Sequence[int]) -> list[Example]:
    return [Example(line, cell) for line, cell in zip(lines, map(str.strip, cells), strict=True) if cell]
