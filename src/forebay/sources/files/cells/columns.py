"""Decides which column each header of a CSV goes to, and how its cells are converted.

A column of the destination's table has a type, which its cells follow. Any other column is numeric only if
that loses nothing of any cell, so the file is read through once before it is loaded. That pass also looks
for a cell that settles the decimal mark and the date order. If a value depends on one that nothing settles,
the file is refused before any of it is written.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple, TypeAlias

from forebay.sources.files.cells.convert import Conversion
from forebay.sources.files.cells.profile import DATES, UNTYPED, Example, Profile, widest
from forebay.sources.files.cells.spellings import MARKS, DateOrder, DecimalMark
from forebay.sources.files.records import InputError

ColumnTypes: TypeAlias = dict[str, tuple[str, bool]]
"""Each column's kind, and whether it takes NULL."""

log = logging.getLogger("forebay")

_EXAMPLES = {"integer": 0, "float": 0.0, "decimal": Decimal(0), "text": ""}
_ORDERS: tuple[DateOrder, ...] = ("day", "month")


class Sheet(NamedTuple):
    """One input. `blocks` gives its rows' line numbers and their cells, column by column."""

    name: str
    headers: Sequence[str]
    delimiter: str
    blocks: Callable[[], Iterator[tuple[Sequence[int], Sequence[Sequence[str]]]]]


class Columns:
    """Owns what one run has learnt of the destination's columns. Only the reader's thread uses it.

    Args:
        table: Asks the destination for its columns. Without it, no column has a type.
        declare: Gives the destination an example of each column that it will have to make.
        mixed_types: A column that the destination makes can hold both numbers and text.
        exact: See `float_if_it_fits`.
        continuing: Earlier runs have written to the table. A column with no type then holds their numbers, so
            a stray word must not turn the numbers of this run into text.
    """

    def __init__(
        self,
        *,
        table: Callable[[], ColumnTypes] = dict,
        declare: Callable[[dict[str, object]], object] | None = None,
        mixed_types: bool = True,
        exact: bool = False,
        mark: DecimalMark | None = None,
        order: DateOrder | None = None,
    ) -> None:
        self._all_sheets: Callable[[], Iterable[Sheet]] = tuple
        self.continuing = False
        self._ask, self._declare, self._mixed_types = table, declare, mixed_types
        self._exact, self._mark, self._order = exact, mark, order
        self._table: ColumnTypes | None = None
        self._new_names: dict[str, str] = {}
        self._declared: dict[str, str] = {}
        self._profiled_ahead: dict[str, list[Profile]] = {}
        self._said: set[str] = set()

    def expect_sheets(self, sheets: Callable[[], Iterable[Sheet]]) -> None:
        """`sheets` gives all the inputs of the run. A new column gets a type that suits them all."""
        self._all_sheets = sheets

    def table(self) -> ColumnTypes:
        if self._table is None:
            self._table = self._ask()
        return self._table

    def plan(self, sheet: Sheet) -> list[Conversion]:
        """One conversion for each header.

        Raises:
            InputError: A number or date is ambiguous, or two headers name one column.
        """
        names = list(map(self._column_name, sheet.headers))
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise InputError(f'{sheet.name} has two headers for the column "{twice}"; rename one')
        profiles = self._profiled_ahead.pop(sheet.name, None) or self._profile(sheet)
        marks = self._marks(sheet, profiles)
        orders = self._orders(sheet, profiles)
        if self._declare and set(names) - self.table().keys() - self._declared.keys():
            self._declare(self._new_columns(sheet, profiles))
        return [self._conversion(sheet, *each) for each in zip(names, profiles, marks, orders, strict=True)]

    def _column_name(self, header: str) -> str:
        """The table's own spelling if it has one, and otherwise the first that this run met."""
        for fold in (str, str.casefold, lambda name: re.sub(r"[\s_-]+", "_", name).casefold()):
            alike = [name for name in self.table() if fold(name) == fold(header)]
            if len(alike) == 1:
                return alike[0]
        return self._new_names.setdefault(header.casefold(), header)

    def _profile(self, sheet: Sheet) -> list[Profile]:
        profiles = [
            Profile(self.table()[name][0], self._exact, lenient=self.continuing)
            if name in self.table()
            else Profile(UNTYPED, self._exact)
            for name in map(self._column_name, sheet.headers)
        ]
        for lines, columns in sheet.blocks():
            for profile, cells in zip(profiles, columns, strict=True):
                profile.add(cells, lines)
        return profiles

    def _new_columns(self, sheet: Sheet, profiles: list[Profile]) -> dict[str, object]:
        kinds: dict[str, set[str]] = {}

        def add(sheet: Sheet, profiles: list[Profile]) -> None:
            for header, profile, mark in zip(
                sheet.headers, profiles, self._marks(sheet, profiles), strict=True
            ):
                kinds.setdefault(self._column_name(header), set()).update(profile.kinds[mark or "."])

        add(sheet, profiles)
        others, self._all_sheets = self._all_sheets, tuple  # they are read only once
        for other in others():
            if other.name != sheet.name:
                self._profiled_ahead[other.name] = self._profile(other)
                try:
                    add(other, self._profiled_ahead[other.name])
                except InputError:
                    continue  # it is refused when its turn comes
        for name in kinds.keys() - self.table().keys():
            self._declared.setdefault(name, widest(kinds[name]))
        return {name: _EXAMPLES[kind] for name, kind in self._declared.items()}

    def _conversion(
        self, sheet: Sheet, name: str, profile: Profile, mark: DecimalMark | None, order: DateOrder | None
    ) -> Conversion:
        if profile.kind != UNTYPED:
            kind, nullable = self.table()[name]
            empty = "" if kind == "text" and not nullable else None
            return Conversion(name=name, kind=kind, empty=empty, mark=mark, order=order)
        if profile.odd_one:
            self._say(
                f'column "{name}" is text, since {sheet.name}:{profile.odd_one.line} has no number there'
            )
        if profile.has_local_dates and not order:
            self._say(
                f'the dates in column "{name}" stay as they are spelt; '
                "to store them as YYYY-MM-DD, pass --day-first or --month-first"
            )
        kind = self._declared.get(name) or widest(profile.kinds[mark or "."])
        takes_text = self._mixed_types or name not in self._declared
        return Conversion(name=name, kind=kind, inferred=True, takes_text=takes_text, mark=mark, order=order)

    def _marks(self, sheet: Sheet, profiles: Sequence[Profile]) -> list[DecimalMark | None]:
        if self._mark:
            return [self._mark] * len(profiles)
        proven = [[mark for mark in each.numeric_marks() if mark in each.proofs] for each in profiles]
        in_file = {mark for marks in proven for mark in marks}
        chosen: list[DecimalMark | None] = []
        for header, profile, own in zip(sheet.headers, profiles, proven, strict=True):
            possible = profile.numeric_marks() if profile.kind not in DATES else []
            marks = own or [mark for mark in possible if mark in in_file]
            doubt = profile.doubt if possible and len(marks) != 1 else None
            if doubt and "," not in doubt.cell and sheet.delimiter != ";" and "," not in in_file:
                marks, doubt = ["."], None
            if own == [","] and profile.kind == UNTYPED and sheet.delimiter != ";":
                doubt = profile.proofs[","]  # "1,2" may be a list
            if doubt:
                raise _ambiguous(
                    sheet,
                    header,
                    doubt,
                    "may or may not use a decimal comma",
                    "--decimal-comma or --decimal-point",
                )
            chosen.append(next((mark for mark in MARKS if mark in marks), None))
        return chosen

    def _orders(self, sheet: Sheet, profiles: Sequence[Profile]) -> list[DateOrder | None]:
        if self._order:
            return [self._order] * len(profiles)
        in_file = [order for order in _ORDERS if any(order in each.proofs for each in profiles)]
        chosen: list[DateOrder | None] = []
        for header, profile in zip(sheet.headers, profiles, strict=True):
            orders = [order for order in _ORDERS if order in profile.proofs] or in_file
            if profile.kind in DATES and profile.doubt and len(orders) != 1:
                raise _ambiguous(
                    sheet,
                    header,
                    profile.doubt,
                    "could have its day or its month first",
                    "--day-first or --month-first",
                )
            chosen.append(orders[0] if profile.kind in DATES and len(orders) == 1 else None)
        return chosen

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("%s", message)


def _ambiguous(sheet: Sheet, header: str, example: Example, doubt: str, flags: str) -> InputError:
    where = f"{sheet.name}:{example.line}"
    fault = f'in column "{header}" is ambiguous: it {doubt}; pass {flags}'
    return InputError(f'{where}: "{example.cell}" {fault}', public=f"{where}: the value {fault}")
