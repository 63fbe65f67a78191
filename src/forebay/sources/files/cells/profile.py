"""What the cells of one column of one file have in common. It keeps examples, and never the cells."""

from __future__ import annotations

import re
from collections.abc import Sequence, Set
from datetime import date
from typing import Any, NamedTuple

from forebay.sources.files.cells.convert import Cell, without_nulls
from forebay.sources.files.cells.reading import DATES, NUMBERS, Inference, read_usual
from forebay.values import (
    MARKS,
    DateOrder,
    DecimalMark,
    Kind,
    Spelling,
    date_orders,
    is_code,
    narrowest,
    plain_number,
)

_PAIR = re.compile(r"[1-9]\d*,[1-9]\d*")
_PADDED_TENTHS = re.compile(r"\.[1-9]0$", re.MULTILINE)
_PRICE = re.compile(r"\d+,\d\d")
_QUOTED_COMMA = rb'"(?<![\w"]")[^",A-Za-z]*+,[^"A-DF-Za-df-z]*+"'
"""A quoted cell that has a comma, and no letter but an exponent's."""


class Example(NamedTuple):
    line: int
    cell: str


class Profile:
    """Is given the cells of a column, a chunk at a time.

    Attributes:
        kind: The column's kind, or None if its cells choose it.
        sorts: If the cells choose the kind, their sorts when they are read with each decimal mark.
        proofs: A cell that can be read with only this decimal mark, or in only this date order.
        doubt: A cell whose value depends on the decimal mark or the date order.
        odd_one: In a column that is mostly numbers, the first cell that made it text.
        has_local_dates: The column is text only because its dates are not in ISO 8601.
        odd_date: In a column that is mostly dates, the first cell that is no date in the given order.
        like_versions: The column has both 1.1 and 1.10, which as numbers would be the same.
    """

    def __init__(
        self, kind: Kind | None, nulls: frozenset[Cell], inference: Inference, order: DateOrder | None
    ) -> None:
        self.kind, self._nulls, self._inference, self._order = kind, nulls, inference, order
        self.sorts: dict[DecimalMark, set[str]] = {mark: set() for mark in MARKS}
        self.proofs: dict[str, Example] = {}
        self.doubt: Example | None = None
        self.odd_one: Example | None = None
        self.odd_date: Example | None = None
        self.has_local_dates = self.like_versions = False
        self._all_pairs, self._all_prices = True, True

    def add(self, cells: Sequence[Any], lines: Sequence[int]) -> None:
        marks = self.possible_marks()
        if not (marks or self.kind in DATES):
            return
        given = without_nulls(cells, self._nulls)
        usual, _ = read_usual(given)
        if not usual:
            given = [cell for cell in given if not cell.isspace()]
        if self.kind is None:
            for mark in marks:
                self.sorts[mark] |= self._inference.sorts(given, Spelling(mark, self._order), usual)
            self.like_versions |= (
                usual != "integer" and "." in self.possible_marks() and _look_like_version_numbers(given)
            )
        if usual and (usual != "float" or "." in self.proofs):
            return  # these cells prove nothing new
        pairs = zip(lines, cells, strict=True)
        examples = [Example(line, cell.strip()) for line, cell in pairs if cell not in self._nulls]
        if self.kind in DATES:
            for example in examples:
                self._note(example, date_orders(example.cell))
        elif marks := self.possible_marks():
            for example in examples:
                self._add_number(example, marks)
        else:
            self._explain_text(examples)

    def possible_marks(self) -> list[DecimalMark]:
        """The decimal marks with which the column is not text."""
        if self.kind is not None:
            return list(MARKS) if self.kind in NUMBERS else []
        return [mark for mark in MARKS if narrowest(self.sorts[mark]) != "text"]

    def may_be_lists(self) -> bool:
        """Whether the cells with commas may be pairs such as "1,2". Two decimals in every cell are prices."""
        return self._all_pairs and not self._all_prices

    def _add_number(self, example: Example, marks: list[DecimalMark]) -> None:
        cell = example.cell
        if "," in cell:
            self._all_pairs &= _PAIR.fullmatch(cell) is not None
            self._all_prices &= _PRICE.fullmatch(cell) is not None
        elif "." not in cell or is_code(cell):
            return
        readings = {mark: plain for mark in marks if (plain := plain_number(cell, mark))}
        if len(set(readings.values())) == len(readings):
            self._note(example, tuple(readings))

    def _note(self, example: Example, readings: Sequence[str]) -> None:
        if len(readings) == 1:
            self.proofs.setdefault(readings[0], example)
        elif readings:
            self.doubt = self.doubt or example

    def _explain_text(self, examples: Sequence[Example]) -> None:
        given = [each for each in examples if each.cell]
        odd = [each for each in given if not any(plain_number(each.cell, mark) for mark in MARKS)]
        if odd and len(odd) * 2 < len(given):
            self.odd_one = odd[0]
        elif odd and self._order is None:
            cells, with_flag = [each.cell for each in given], Inference(local_dates=True)
            kinds = (narrowest(with_flag.sorts(cells, Spelling(order=order))) for order in ("day", "month"))
            self.has_local_dates = any(kind in DATES for kind in kinds)
        elif odd:
            misfits = [each for each in given if not self._is_date(each.cell)]
            others = [each for each in misfits if not date_orders(each.cell)]
            if misfits and len(others) * 2 < len(given):
                self.odd_date = misfits[0]

    def _is_date(self, cell: str) -> bool:
        return isinstance(self._inference.read(cell, Spelling(order=self._order)), date)


def clues(kinds: Set[Kind | None], delimiter: str, given: Spelling) -> list[bytes]:
    """Patterns of which a line matches one, if the value of a cell there may depend on the file's spelling.

    They may match other lines too. Each starts with a fixed byte, which makes a search for it quick.

    Args:
        kinds: Those of the file's columns.
    """
    patterns = []
    if given.mark is None and not kinds.isdisjoint(NUMBERS):
        # 1.234 has a decimal point, unless semicolons divide the cells or some number has a decimal comma.
        patterns.append(rb"\.\d{3}" if delimiter == ";" else rb"\.\d{3}\.")
        patterns.append(_QUOTED_COMMA if delimiter == "," else rb",(?:\d|(?<=\d,))")
    if given.order is None and not kinds.isdisjoint(DATES):
        patterns += [rb"%b[^!-~]*+\d\d?%b[^!-~]*+\d{4}" % (gap, gap) for gap in (b"-", b"/", rb"\.")]
    return patterns


def _look_like_version_numbers(cells: Sequence[str]) -> bool:
    if not _PADDED_TENTHS.search("\n".join(cells)):
        return False
    distinct = set(cells)
    shortened = distinct.intersection([cell[:-1] for cell in distinct if cell[-1:] == "0"])
    return any(re.fullmatch(r"\d+\.[1-9]", cell) for cell in shortened)
