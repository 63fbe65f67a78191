"""Sums for `add=` and comparisons for `newer=` that SQLite's own operators would get wrong.

Its `+` turns an integer that overflows into a float, and a Decimal, which is stored as text, into a float
too. Its `>=` compares times and Decimals as text. Calling Python for each row is slow, so the expressions
here do that only when the operators will not do.
"""

from __future__ import annotations

import sqlite3
from decimal import MAX_PREC, Context, Decimal
from typing import Any

from forebay.sinks.sql.upserts import SQLITE_VALUES, Operators

FAILED = "user-defined function raised exception"

_NO_TEXT = "'text' NOT IN (typeof({stored}), typeof({given}))"
_NO_OVERFLOW = "(typeof({stored} + {given}) <> 'real' OR 'real' IN (typeof({stored}), typeof({given})))"
_TOTAL = (
    f"CASE WHEN {_NO_TEXT} AND {_NO_OVERFLOW} THEN COALESCE({{stored}} + {{given}}, {{stored}}, {{given}}) "
    "ELSE forebay_total({stored}, {given}) END"
)
_NOT_OLDER = (
    "CASE WHEN {stored} IS NULL OR {given} = {stored} THEN 1 "
    f"WHEN {_NO_TEXT} THEN {{given}} >= {{stored}} "
    "WHEN {given} GLOB '????-*' AND {stored} GLOB '????-*' AND julianday({given}) <> julianday({stored}) "
    "THEN julianday({given}) > julianday({stored}) "  # which sees only milliseconds
    "ELSE forebay_not_older({stored}, {given}) END"
)
OPERATORS = Operators(
    lambda stored, given: _TOTAL.format(stored=stored, given=given),
    lambda stored, given: _NOT_OLDER.format(stored=stored, given=given),
)


def register(db: sqlite3.Connection) -> None:
    db.create_function("forebay_total", 2, _total, deterministic=True)
    db.create_function("forebay_not_older", 2, SQLITE_VALUES.not_older, deterministic=True)


def _total(stored: Any, given: Any) -> Any:
    if stored is None or given is None:
        return given if stored is None else stored
    if type(stored) is int and type(given) is int:
        raise ValueError("past 64 bits")  # sqlite3 would report an OverflowError as a string too long
    return str(Context(prec=MAX_PREC).add(Decimal(str(stored)), Decimal(str(given))))
