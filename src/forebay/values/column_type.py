"""What a destination can say of a column, in the same words for every destination."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from datetime import tzinfo
from typing import Any, Literal, NamedTuple, TypeAlias

from forebay.values.numbers import DecimalMark
from forebay.values.times import DateOrder

Kind: TypeAlias = Literal[
    "integer",
    "decimal",
    "float",
    "boolean",
    "text",
    "set",  # text that lists some of the column's choices, with commas between them
    "bytes",
    "json",
    "date",
    "time",
    "timetz",
    "timestamp",
    "timestamptz",
    "interval",
    "uuid",
    "array",
    "any",  # takes every value as it is
    "other",  # a type that only the destination knows, and reads from text
]

SUMMABLE: tuple[Kind, ...] = ("integer", "decimal", "float", "interval")
"""The kinds of column that `add=` may name."""

SPELT_MANY_WAYS: tuple[Kind, ...] = ("boolean", "date", "time", "timestamp", "timestamptz", "uuid")
"""A key of one of these kinds is fitted before rows are sorted, so that its spellings sort as one key."""


@dataclass(frozen=True, slots=True)
class ColumnType:
    """The values that a column stores as they were meant.

    Attributes:
        name: The destination's own name for the type, for its encoder. `fit` never reads it.
        limits: The least and the greatest value. For "time" they are timedeltas, and the column then takes
            durations too. For "boolean" they admit other integers, and for "json" they bound its integers.
        bits: A float's size: 64, 32, or 16 for bfloat16.
        precision, scale: A decimal's digits in all, and after the point. Halves round away from zero.
        finite: NaN and infinity are refused.
        doubles: A decimal, or a fraction inside JSON, is kept as a float, which must have all its digits.
        size: The most characters or bytes.
        choices: The members of an enum or a set.
        takes_nul: Text may hold the NUL character.
        hex_text: Text that begins with a backslash and an x spells bytes in hex.
        json_text: A `str` is JSON text, and not a JSON string.
        zone: Where the destination places a time that has no offset. A time that it skipped is refused.
        epoch: A number for a timestamp is seconds since 1970 in UTC.
        reads_text: The destination reads its own text for intervals, UUIDs and arrays.
        reads_json: A type of the kind "other" reads the JSON text of a dict or list. For the kind "json", the
            destination needs the values themselves, and not their text.
        own_text: Text that the destination writes for values that Python has none for, and reads back alike.
        element: What an array holds.
        own: Gives what to send for a value of one of the driver's own types, and None for any other value.
        finish: The destination's last step for each fitted value. It may raise `Misfit`.
    """

    kind: Kind
    name: str = ""
    _: KW_ONLY
    limits: tuple[Any, Any] | None = None
    bits: int = 64
    precision: int | None = None
    scale: int | None = None
    finite: bool = False
    doubles: bool = False
    size: int | None = None
    choices: tuple[str, ...] = ()
    takes_nul: bool = True
    hex_text: bool = False
    json_text: bool = False
    zone: tzinfo | None = None
    epoch: bool = False
    reads_text: bool = False
    reads_json: bool = False
    own_text: re.Pattern[str] | None = None
    element: ColumnType | None = None
    own: Callable[[Any], Any] | None = None
    finish: Callable[[Any], Any] | None = None


class TableColumn(NamedTuple):
    """What a sink tells a loader of a column that exists.

    Attributes:
        made: forebay chose its type from its values, and widens it for a value that it cannot hold.
        is_named_by: Whether a row's key goes to this column, which may have a shortened name.
    """

    type: ColumnType
    nullable: bool = True
    made: bool = False
    is_named_by: Callable[[str], bool] = lambda key: False


class Spelling(NamedTuple):
    """How some text writes numbers and dates. A value that depends on a field that is None is refused."""

    mark: DecimalMark | None = None
    order: DateOrder | None = None


class Default:
    """Stands for a missing value, in a column that has a default."""


DEFAULT = Default()


def integers(bits: int, *, signed: bool = True) -> tuple[int, int]:
    """The `limits` of an integer of that size."""
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
