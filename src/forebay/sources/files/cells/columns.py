"""Decides which column each header of a CSV goes to, and how its cells are converted.

| the column | its cells |
|---|---|
| is declared, by the table or by `--type` | are converted to its type, or refused |
| is text | stay as they are |
| is new | get one type, which loses nothing of any cell in any file of the run |
| was made by forebay | are converted if that loses nothing. Otherwise the column is widened |

So a file is read through once before it is loaded. That pass also looks for a cell that settles the decimal
mark and the date order. If a value depends on one that nothing settles, the file is refused before any of it
is written. Where every column is declared, a search of the file's bytes can often show that no cell depends
on either, and then the pass is not needed.
"""

from __future__ import annotations

import logging
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeAlias

from forebay.rows import shown
from forebay.sources.files.cells.convert import Cell, Conversion, Declared, Inferred
from forebay.sources.files.cells.profile import Example, Profile, clues
from forebay.sources.files.cells.reading import DATES, NUMBERS, Inference
from forebay.sources.files.records import FlagNeeded, InputError
from forebay.values import (
    EXAMPLES,
    MARKS,
    ColumnType,
    DateOrder,
    DecimalMark,
    Kind,
    Misfit,
    Spelling,
    TableColumn,
    narrowest,
    widened,
)

ColumnTypes: TypeAlias = dict[str, TableColumn]

log = logging.getLogger("forebay")

_ORDERS: tuple[DateOrder, ...] = ("day", "month")
_NEW = TableColumn(ColumnType("any"), made=True)


class Sheet(NamedTuple):
    """One input.

    Attributes:
        blocks: Gives its rows' line numbers and their cells, column by column.
        may_match: Gives False only if none of the patterns occurs in any line of its text.
    """

    name: str
    headers: Sequence[str]
    delimiter: str
    blocks: Callable[[], Iterator[tuple[Sequence[int], Sequence[Sequence[Cell]]]]]
    may_match: Callable[[Collection[bytes]], bool]


@dataclass(frozen=True, kw_only=True)
class CellOptions:
    """What the user has said about the cells.

    Attributes:
        types: The kind of each column that `--type` names.
        delete: The column that `--delete` names. The table need not have it.
        nulls: The cells that are NULL, besides an empty one.
        keep_empty: A quoted cell is never NULL, so the parser must give None for each cell that is.
    """

    spelling: Spelling = Spelling()
    types: Mapping[str, Kind] = field(default_factory=dict)
    delete: str | None = None
    nulls: tuple[str, ...] = ()
    keep_empty: bool = False

    def null_cells(self, delimiter: str) -> frozenset[str]:
        return frozenset(["", *(self.nulls or (["\\N"] if delimiter == "\t" else []))])


class Columns:
    """Owns what one run has learnt of the destination's columns. Only the reader's thread uses it.

    Args:
        table: Asks the destination for its columns. Without it, every column is new in every file.
        declare: Gives the destination an example of each column that it will have to make.
        make_table: Has the destination make its table from the names in a header.
        typed: The destination's columns each have one type, and may have a type for booleans or times.
        exact: See `float_if_it_fits`.

    Attributes:
        widenings: A sentence for each column of numbers that has been given text, if the columns are not
            `typed`. Other destinations report their own.
    """

    def __init__(
        self,
        options: CellOptions = CellOptions(),
        *,
        table: Callable[[], ColumnTypes] = dict,
        declare: Callable[[dict[str, object]], object] | None = None,
        make_table: Callable[[list[str]], object] | None = None,
        typed: bool = False,
        exact: bool = False,
    ) -> None:
        self.options, self._ask, self._declare = options, table, declare
        self._make_table = make_table
        self.widenings: list[str] = []
        self._inference = Inference(typed, exact, local_dates=options.spelling.order is not None)
        self._all_sheets: Callable[[], Iterable[Sheet]] = tuple
        self._table: ColumnTypes | None = None
        self._flagged = dict.fromkeys(options.types, "--type")
        """The flag that names each of these columns."""
        if options.delete:
            self._flagged[options.delete] = "--delete"
        self._new_names = {_loosely(name): name for name in self._flagged}
        self._names: dict[str, str] = {}
        self._new_kinds: dict[str, Kind | None] = {}
        self._widening: dict[str, Inferred] = {}
        """The latest conversion of each column that the destination widens as the cells require."""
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
            remedy = "rename one, or name the columns with --columns"
            raise FlagNeeded(f"{sheet.name} has two headers for the column {shown(twice)}; {remedy}")
        for name, flag in self._flagged.items():
            if self._column_name(name) not in names:
                self._say(f"{flag} names the column {shown(name)}, which {sheet.name} does not have")
        profiles = self._profiled_ahead.pop(sheet.name, None) or self._profile(sheet)
        spellings = list(map(Spelling, self._marks(sheet, profiles), self._orders(sheet, profiles)))
        if self._declare and any(map(self._is_undecided, names)):
            self._decide_new_columns(sheet, profiles)
            self._declare({name: kind and EXAMPLES[kind] for name, kind in self._new_kinds.items()})
        return [self._conversion(sheet, *each) for each in zip(names, profiles, spellings, strict=True)]

    def no_rows(self, sheet: Sheet) -> None:
        """The sheet has only a header, which is enough to make the table."""
        if self._make_table and not self.table():
            self.plan(sheet)  # for the columns that the run's other sheets have too
            self._make_table(list(map(self._column_name, sheet.headers)))

    def _column_name(self, header: str) -> str:
        if header not in self._names:
            self._names[header] = self._find_column(header)
        return self._names[header]

    def _find_column(self, header: str) -> str:
        """The table's own spelling if it has one. Otherwise that of a flag, or the first that was met."""
        for fold in (str, str.casefold, _loosely):
            alike = [name for name in self.table() if fold(name) == fold(header)]
            if len(alike) == 1:
                return alike[0]
        for name, column in self.table().items():
            if column.is_named_by(header):
                return name
        if (given := self._new_names.get(_loosely(header), header)) in self._flagged:
            return given
        return self._new_names.setdefault(header.casefold(), header)

    def _column(self, name: str) -> TableColumn:
        column = self.table().get(name, _NEW)
        if name in self._widening and self._widening[name].kind == "text":
            return column._replace(type=ColumnType("text"))
        for given, kind in self.options.types.items():
            if self._column_name(given) == name and (column.made or column.type.kind == "text"):
                # Only a column for JSON takes its text. Anything else gets the value.
                is_parsed = self._declare is None or name in self.table()
                return TableColumn(ColumnType(kind, reads_json=is_parsed), column.nullable)
        return column

    def _inference_for(self, name: str) -> Inference:
        """A header that will have no column goes to a function, or into JSON."""
        has_column = self._declare is not None or name in self.table()
        return self._inference if has_column else replace(self._inference, typed=False)

    def _is_undecided(self, name: str) -> bool:
        return self._column(name).type.kind == "any" and name not in self._new_kinds

    def _nulls(self, sheet: Sheet, column: TableColumn) -> frozenset[Cell]:
        if self.options.keep_empty:
            return frozenset([None])
        nulls = self.options.null_cells(sheet.delimiter)
        return nulls - {""} if column.type.kind == "text" and not column.nullable else nulls

    def _profile(self, sheet: Sheet) -> list[Profile]:
        profiles, widens = [], self._inference.typed and self._declare is not None
        for name in map(self._column_name, sheet.headers):
            kind = (column := self._column(name)).type.kind
            # A column of numbers that is widened to text has no decimal mark, so there the cells decide.
            cells_decide = kind == "any" or (column.made and kind in NUMBERS and widens)
            nulls, order = self._nulls(sheet, column), self.options.spelling.order
            profiles.append(Profile(None if cells_decide else kind, nulls, self._inference_for(name), order))
        kinds = {profile.kind for profile in profiles}
        if None in kinds or sheet.may_match(clues(kinds, sheet.delimiter, self.options.spelling)):
            for lines, columns in sheet.blocks():
                for profile, cells in zip(profiles, columns, strict=True):
                    profile.add(cells, lines)
        return profiles

    def _decide_new_columns(self, sheet: Sheet, profiles: list[Profile]) -> None:
        sorts: dict[str, set[str]] = {}

        def add(sheet: Sheet, profiles: list[Profile]) -> None:
            marks = self._marks(sheet, profiles)
            for header, profile, mark in zip(sheet.headers, profiles, marks, strict=True):
                if self._is_undecided(name := self._column_name(header)):
                    sorts.setdefault(name, set()).update(_sorts_if_new(profile, mark))

        add(sheet, profiles)
        others, self._all_sheets = self._all_sheets, tuple  # they are read only once
        for other in others():
            if other.name != sheet.name:
                self._profiled_ahead[other.name] = self._profile(other)
                try:
                    add(other, self._profiled_ahead[other.name])
                except InputError:
                    continue  # that file is refused when its turn comes
        self._new_kinds |= {name: narrowest(found) for name, found in sorts.items()}

    def _conversion(self, sheet: Sheet, name: str, profile: Profile, spelling: Spelling) -> Conversion:
        column, inference = self._column(name), self._inference_for(name)
        kind: Kind | None = column.type.kind
        nulls = self._nulls(sheet, column)
        if kind == "any":
            kind = self._new_kinds.get(name) or narrowest(_sorts_if_new(profile, spelling.mark))
            self._explain(sheet, name, profile)
        elif not column.made or kind == "json":
            return Declared(name, nulls, spelling, column)
        elif kind in DATES:
            inference = replace(inference, local_dates=True)
        elif kind in (*NUMBERS, "boolean"):
            kind = widened(kind, profile.sorts[spelling.mark or "."])
        else:
            kind = "text"  # the sink widens a column of UUIDs, say, for text that is no UUID
        if not inference.typed:
            return Inferred(name, nulls, spelling, kind, inference, partial(self._note_widening, name))
        if self._declare is None:
            return Inferred(name, nulls, spelling, kind, inference, _refuse_text)
        self._widening[name] = Inferred(name, nulls, spelling, kind, inference, None)
        return self._widening[name]

    def _explain(self, sheet: Sheet, name: str, profile: Profile) -> None:
        if profile.odd_one:
            self._say(
                f"column {shown(name)} is text, since {sheet.name}:{profile.odd_one.line} has no number "
                "there; if that cell means NULL, name it with --null"
            )
        if profile.odd_date:
            self._say(
                f"column {shown(name)} is text, since {sheet.name}:{profile.odd_date.line} has no date that "
                f"fits --{self.options.spelling.order}-first; if that cell means NULL, name it with --null; "
                "if the files differ in their order, drop the flag and declare the column with --type"
            )
        if profile.has_local_dates:
            self._say(
                f"the dates in column {shown(name)} stay as they are spelt; "
                "to store them as YYYY-MM-DD, pass --day-first or --month-first"
            )

    def _note_widening(self, name: str, kind: Kind) -> None:
        message = f"widened column {shown(name)} to hold text among its numbers"
        if kind in NUMBERS and self._say(message):
            self.widenings.append(message)

    def _marks(self, sheet: Sheet, profiles: Sequence[Profile]) -> list[DecimalMark | None]:
        if self.options.spelling.mark:
            return [self.options.spelling.mark] * len(profiles)
        proven = [[mark for mark in each.possible_marks() if mark in each.proofs] for each in profiles]
        in_file = {mark for marks in proven for mark in marks}
        chosen: list[DecimalMark | None] = []
        for header, profile, own in zip(sheet.headers, profiles, proven, strict=True):
            possible = profile.possible_marks()
            marks = own or [mark for mark in possible if mark in in_file]
            doubt = profile.doubt if possible and len(marks) != 1 else None
            if doubt and "," not in doubt.cell and sheet.delimiter != ";" and "," not in in_file:
                marks, doubt = ["."], None
            is_declared = not self._column(self._column_name(header)).made
            if own == [","] and not is_declared and sheet.delimiter != ";" and profile.may_be_lists():
                doubt = profile.proofs[","]
            if doubt:
                flags = "--decimal-comma or --decimal-point"
                flags += (
                    "" if is_declared else f", or keep it as text with --type {shlex.quote(f'{header}=text')}"
                )
                raise _ambiguous(sheet, header, doubt, "may or may not use a decimal comma", flags)
            chosen.append(next((mark for mark in MARKS if mark in marks), None))
        return chosen

    def _orders(self, sheet: Sheet, profiles: Sequence[Profile]) -> list[DateOrder | None]:
        if self.options.spelling.order:
            return [self.options.spelling.order] * len(profiles)
        in_file = [order for order in _ORDERS if any(order in each.proofs for each in profiles)]
        chosen: list[DateOrder | None] = []
        for header, profile in zip(sheet.headers, profiles, strict=True):
            orders = [order for order in _ORDERS if order in profile.proofs] or in_file
            if profile.kind in DATES and profile.doubt and len(orders) != 1:
                flags = "--day-first or --month-first"
                raise _ambiguous(sheet, header, profile.doubt, "could have its day or its month first", flags)
            chosen.append(orders[0] if profile.kind in DATES and len(orders) == 1 else None)
        return chosen

    def _say(self, message: str) -> bool:
        """Log the message unless it has been logged, and say whether it was new."""
        if is_new := message not in self._said:
            self._said.add(message)
            log.warning("%s", message)
        return is_new


def _refuse_text(kind: Kind) -> None:
    # The file's bookmark moves past a dead letter, so loading the file again with the flag would not help.
    remedy = "to widen it, export this letter and pipe it in with --create"
    raise Misfit(f"this cell unaltered, since it was made as {kind}", remedy)


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name).casefold()


def _sorts_if_new(profile: Profile, mark: DecimalMark | None) -> set[str]:
    return {"text"} if profile.like_versions and mark != "," else profile.sorts[mark or "."]


def _ambiguous(sheet: Sheet, header: str, example: Example, doubt: str, flags: str) -> FlagNeeded:
    where = f"{sheet.name}:{example.line}"
    fault = f'in column "{header}" is ambiguous: it {doubt}; pass {flags}'
    return FlagNeeded(f'{where}: "{example.cell}" {fault}', public=f"{where}: the value {fault}")
