"""Converts the cells under one header into the values of a column."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Any, TypeAlias

from forebay.model.parcel import Unreadable
from forebay.rows import JSONText
from forebay.sources.files.cells.reading import DATES, ISO_DAY, NUMBERS, Inference, read_usual
from forebay.sources.files.decode import decode_line
from forebay.values import (
    MARKS,
    ColumnType,
    Kind,
    Misfit,
    Spelling,
    TableColumn,
    date_orders,
    fit_value,
    naming_column,
    narrowest,
    parse_date,
    plain_number,
    widened,
)

Cell: TypeAlias = str | None
"""None is NULL, where the text itself tells that from an empty cell."""

_ANY_TIME = ColumnType("timestamptz")
_TEXTS = ("text", "set", "bytes", "other", "any")
"""The kinds for which a cell of spaces is a value."""


def without_nulls(cells: Sequence[Any], nulls: frozenset[Cell]) -> Sequence[Any]:
    """`cells` itself if none is NULL. `all` finds an empty cell several times as fast as a comparison."""
    has_nulls = any(null in cells for null in nulls if null or not all(cells))
    return [cell for cell in cells if cell not in nulls] if has_nulls else cells


class Conversion(ABC):
    """Gives each cell its value in the column `name`. The cells in `nulls` are NULL."""

    def __init__(self, name: str, nulls: frozenset[Cell], spelling: Spelling) -> None:
        self.name, self._nulls, self._spelling = name, nulls, spelling

    def values(self, cells: Sequence[Any], errors: dict[int, str]) -> Sequence[Any]:
        """The value of each cell. `errors` gains the reason, by index, for each cell that has none."""
        given = without_nulls(cells, self._nulls)
        if not given or (values := self._all(given)) is None:
            return [self._value_or_error(cell, index, errors) for index, cell in enumerate(cells)]
        if given is cells:
            return values
        each = iter(values)
        return [None if cell in self._nulls else next(each) for cell in cells]

    def as_read(self, cell: Any) -> str | None:
        """A cell that has no value, as its dead letter shows it."""
        return None if cell in self._nulls else cell.strip() or None

    def _value_or_error(self, cell: Any, index: int, errors: dict[int, str]) -> Any:
        try:
            return None if cell in self._nulls else self._one(cell)
        except Misfit as error:
            remedy = error.remedy or "mend the cell, or if it means NULL, name it with --null"
            errors.setdefault(index, str(naming_column(Misfit(error.what, remedy), self.name)))
            return None

    @abstractmethod
    def _all(self, cells: Sequence[str]) -> Sequence[Any] | None:
        """The values of cells that are not NULL, or None if each cell must be given to `_one`."""

    @abstractmethod
    def _one(self, cell: str) -> Any:
        """Raises `Misfit` if the cell has no value."""


class Declared(Conversion):
    """For a column whose type is settled. A cell is converted to that type, or refused."""

    def __init__(self, name: str, nulls: frozenset[Cell], spelling: Spelling, column: TableColumn) -> None:
        super().__init__(name, nulls, spelling)
        self._column = whole = column.type
        # The sink checks sizes and ranges. Its dead letters can be retried once the column has been widened.
        limits = whole.limits if whole.kind == "boolean" else None
        self._type = ColumnType(whole.kind, bits=whole.bits, limits=limits)

    def _all(self, cells: Sequence[str]) -> Sequence[Any] | None:
        kind = self._type.kind
        if kind in _TEXTS:
            return cells
        usual, values = read_usual(cells)
        is_double = kind == "float" and self._type.bits == 64
        if kind in DATES and usual in DATES:
            return cells
        if kind == usual == "boolean":
            return values
        if kind in NUMBERS and usual == "integer":
            return list(map(float, values)) if is_double else values
        if usual != "float" or self._spelling.mark == ",":
            return None
        if kind == "decimal":
            return list(map(Decimal, cells))
        return values if is_double else None

    def _one(self, cell: str) -> Any:
        kind = self._type.kind
        if cell.isspace():
            return None
        if kind == "json":
            return _parsed(cell) if self._column.reads_json else _json_value(cell)
        if self._column.own_text and self._column.own_text.fullmatch(cell):
            return cell
        if kind in DATES:
            return _iso_text(cell, self._spelling)
        return fit_value(cell, self._type, self._spelling) if kind in (*NUMBERS, "boolean") else cell


class Inferred(Conversion):
    """For a column whose cells choose its type. No cell loses anything.

    Args:
        kind: What the column holds so far, or None if it has had no value.
        on_text: Without it, a cell that does not fit widens the whole column. With it, only that cell
            is text. `on_text` is then called with the column's kind, and may refuse the cell.
    """

    def __init__(
        self,
        name: str,
        nulls: frozenset[Cell],
        spelling: Spelling,
        kind: Kind | None,
        inference: Inference,
        on_text: Callable[[Kind], object] | None,
    ) -> None:
        super().__init__(name, nulls, spelling)
        self.kind, self._inference, self._on_text = kind, inference, on_text

    def _all(self, cells: Sequence[str]) -> Sequence[Any] | None:
        if self.kind == "text":
            return cells
        usual, values = read_usual(cells)
        if usual == "integer" and self.kind == "float":
            usual, values = "float", list(map(float, values))
        if usual and usual == self.kind and not (usual == "float" and self._spelling.mark == ","):
            return cells if usual in DATES and not self._inference.typed else values
        if self.kind is None or self._on_text is None:
            given = [cell for cell in cells if not (cell.isspace() or self._is_ambiguous(cell))]
            sorts = self._inference.sorts(given, self._spelling)
            self.kind = widened(self.kind, sorts) if self.kind else narrowest(sorts)
        return cells if self.kind == "text" else None

    def _is_ambiguous(self, cell: str) -> bool:
        """Such a cell is refused. As text, it would widen the column for want of a flag."""
        if self.kind in DATES:
            return self._spelling.order is None and len(date_orders(cell)) > 1
        is_number = self.kind in NUMBERS and "," in cell and plain_number(cell.strip(), MARKS[1]) is not None
        return is_number and self._spelling.mark is None

    def _one(self, cell: str) -> Any:
        if cell.isspace():
            return None
        if self.kind and self._is_ambiguous(cell):
            return fit_value(cell, ColumnType(self.kind), self._spelling)  # which raises, naming the flags
        value = self._inference.read(cell, self._spelling)
        if isinstance(value, date) and self.kind in DATES:
            return value if self._inference.typed else _iso_text(cell, self._spelling)
        if type(value) in (int, float, Decimal) and self.kind in NUMBERS:
            if self.kind == "decimal":
                return fit_value(cell, ColumnType("decimal"), self._spelling)
            return (
                float(value) if self.kind == "float" and type(value) is int and abs(value) <= 2**53 else value
            )
        if type(value) is bool:
            return value
        if self._on_text and self.kind:
            self._on_text(self.kind)
        return cell


def _iso_text(cell: str, spelling: Spelling) -> str:
    """A date or time as text that every sink reads alike. ISO 8601 stays as it is, with its nanoseconds."""
    fit_value(cell, _ANY_TIME, spelling)
    return cell.strip() if ISO_DAY.match(cell) else str(parse_date(cell, spelling.order))


def _json_value(cell: str) -> JSONText | str:
    """A cell that is not JSON is a JSON string."""
    with suppress(ValueError, RecursionError):
        json.loads(cell, parse_float=str, parse_int=str, parse_constant=int)  # `int` refuses NaN
        return JSONText(cell)
    return cell


def _parsed(cell: str) -> Any:
    row = decode_line(b'{"":%b}' % cell.encode(), exact=True)
    return cell if isinstance(row, Unreadable) or len(row) > 1 else row[""]
