"""Converts the cells of a column, once its type is known."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from forebay.model.parcel import Unreadable
from forebay.sources.files.cells.profile import (
    DATES,
    FLOATS,
    INTEGERS,
    ISO_DATES,
    NUMERIC,
    all_match,
    lossless_kind,
)
from forebay.sources.files.cells.spellings import (
    BOOLEANS,
    DateOrder,
    DecimalMark,
    is_local_date,
    iso_date,
    plain_number,
)
from forebay.sources.files.decode import decode_line

_NUMBER_TYPES: dict[str, Callable[[str], Any]] = {"integer": int, "float": float, "decimal": Decimal}


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """How the cells under one header become the values of the column `name`.

    Attributes:
        kind: The column's type, as a sink's `column_types` names it.
        inferred: The cells chose `kind`, so a number is converted only if that loses nothing.
        takes_text: An inferred column can also hold a cell that does not fit, as text.
        empty: The value of an empty cell.
        mark, order: The decimal mark and the date order, if they are known. A text column has an order only
            if the user gave one, and then its dates are converted.
    """

    name: str
    kind: str
    inferred: bool = False
    takes_text: bool = False
    empty: str | None = None
    mark: DecimalMark | None = None
    order: DateOrder | None = None

    def values(self, cells: Sequence[str], errors: dict[int, str]) -> Sequence[Any]:
        """The value of each cell. `errors` gains the reason, by index, for each cell that has none."""
        if convert := self._shortcut(cells):
            if "" in cells:
                return [convert(cell) if cell else self.empty for cell in cells]
            return cells if convert is str else list(map(convert, cells))
        values = []
        for index, cell in enumerate(cells):
            try:
                values.append(self._value(cell))
            except ValueError as error:
                errors.setdefault(index, f'the value in column "{self.name}" {error}')
                values.append(None)
        return values

    def _shortcut(self, cells: Sequence[str]) -> Callable[[str], Any] | None:
        """A built-in that converts all of these cells, if they have the usual spelling."""
        if self.kind in NUMERIC:
            usual = FLOATS if self.mark == "." and self.kind != "integer" else INTEGERS
            return _NUMBER_TYPES[self.kind] if all_match(usual, cells) else None
        if self.kind in DATES:
            return str if all_match(ISO_DATES, cells) else None
        return None if self.kind in ("boolean", "json") or (self.kind == "text" and self.order) else str

    def _value(self, cell: str) -> Any:
        text = cell.strip()
        if not text:
            return self.empty
        if self.kind in DATES or (self.kind == "text" and is_local_date(text)):
            return iso_date(text, self.order)
        if self.kind == "json":
            row = decode_line(b'{"":%b}' % text.encode(), exact=True)
            return cell if isinstance(row, Unreadable) or len(row) > 1 else row[""]
        if self.kind == "boolean":
            return self._boolean(text)
        return self._number(text) if self.kind in NUMERIC else cell

    def _boolean(self, text: str) -> bool | int:
        if text.lower() in BOOLEANS:
            return BOOLEANS[text.lower()]
        if not (text.isascii() and text.isdigit() and len(text) < 4):
            raise ValueError("is neither true nor false")
        return bool(int(text)) if int(text) < 2 else int(text)  # MySQL's BOOLEAN is a small integer

    def _number(self, text: str) -> Any:
        plain = plain_number(text, self.mark or ".")
        if self.mark is None and plain_number(text, ",") not in (None, plain) and "," in text:
            raise ValueError("may have a decimal comma; pass --decimal-comma or --decimal-point")
        if self.inferred:
            return self._lossless_number(text, plain)
        if plain is None:
            if self.kind == "integer" and text.lower() in ("true", "false"):
                return int(BOOLEANS[text.lower()])
            if self.kind != "integer" and text.lower().lstrip("+-") in ("nan", "inf", "infinity"):
                return float(text)
            raise ValueError("is not a number")
        number = Decimal(plain)
        if self.kind == "integer" and number != number.to_integral_value():
            raise ValueError("is not a whole number")
        if self.kind != "decimal" and math.isinf(float(number)):
            raise ValueError("is out of range")
        return _NUMBER_TYPES[self.kind](number)  # type: ignore[arg-type]

    def _lossless_number(self, text: str, plain: str | None) -> Any:
        kind = lossless_kind(text, self.mark or ".", exact=False)
        if plain is None or kind == "text":
            if self.takes_text:
                return text
            raise ValueError(
                "would change if stored as a number, as the rows before it were; alter the column"
            )
        if kind == "long":
            return int(plain)
        return _NUMBER_TYPES[max(kind, self.kind, key=NUMERIC.index)](plain)
