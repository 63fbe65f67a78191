"""Sums for `add=` and comparisons for `newer=` that SQLite's own operators would get wrong.

Its `+` turns an integer that overflows into a float, and a Decimal, which is stored as text, into a float
too. Its `>=` compares times and Decimals as text. Calling Python for each row is slow, so the expressions
here do that only when the operators will not do.
"""

from __future__ import annotations

import sqlite3
from datetime import UTC
from decimal import MAX_PREC, Context, Decimal
from typing import Any

from forebay.values import NUMERAL, parse_datetime

FAILED = "user-defined function raised exception"

_NO_TEXT = "'text' NOT IN (typeof({stored}), typeof({given}))"
_NO_OVERFLOW = "(typeof({stored} + {given}) <> 'real' OR 'real' IN (typeof({stored}), typeof({given})))"
TOTAL = (
    f"CASE WHEN {_NO_TEXT} AND {_NO_OVERFLOW} THEN COALESCE({{stored}} + {{given}}, {{stored}}, {{given}}) "
    "ELSE forebay_total({stored}, {given}) END"
)
NOT_OLDER = (
    "CASE WHEN {stored} IS NULL OR {given} = {stored} THEN 1 "
    f"WHEN {_NO_TEXT} THEN {{given}} >= {{stored}} "
    "WHEN {given} GLOB '????-*' AND {stored} GLOB '????-*' AND julianday({given}) <> julianday({stored}) "
    "THEN julianday({given}) > julianday({stored}) "  # which sees only milliseconds
    "ELSE forebay_not_older({stored}, {given}) END"
)


def register(db: sqlite3.Connection) -> None:
    db.create_function("forebay_total", 2, _total, deterministic=True)
    db.create_function("forebay_not_older", 2, _not_older, deterministic=True)


def _total(stored: Any, given: Any) -> Any:
    if stored is None or given is None:
        return given if stored is None else stored
    if type(stored) is int and type(given) is int:
        raise ValueError("past 64 bits")  # sqlite3 would report an OverflowError as a string too long
    return str(Context(prec=MAX_PREC).add(Decimal(str(stored)), Decimal(str(given))))


def _not_older(stored: Any, given: Any) -> bool:
    """It raises if one is a time and the other is not."""
    return bool(_comparable(given) >= _comparable(stored))


def _comparable(value: Any) -> Any:
    if not isinstance(value, str) or NUMERAL.fullmatch(value):
        return Decimal(str(value))
    try:
        moment = parse_datetime(value)
    except ValueError:
        return value
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
