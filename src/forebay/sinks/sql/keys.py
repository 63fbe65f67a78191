"""Telling, without asking the database, which rows may have the same key.

A database may take values for equal that Python does not: 2 and "02" in an integer column, or "a" and "A"
under MySQL's collations. So each value is reduced to a *rank*, which is the same for all its likely
spellings. Rows of equal rank keep their order, and writers that lock rows in order of rank cannot deadlock.
Different keys may share a rank. That costs nothing but some concurrency.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, TypeAlias

from forebay.errors import BadItem
from forebay.rows import as_mapping, plain

Rank: TypeAlias = tuple[int, Any]

_NUMBER, _TEXT = 0, 1
_NUMERAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,4})?", re.ASCII)


def rank(value: Any) -> Rank:
    """A value that can be hashed and compared with any other rank. It never raises."""
    kind = type(value)
    if kind is int or kind is bool:
        return _NUMBER, value
    if kind is str:
        return _rank_of_text(value)
    if value is None or isinstance(value, dict | list | tuple):
        return _TEXT, ""
    if kind is float:
        return _rank_of_text(repr(value))
    if kind is bytes:
        return _rank_of_text(value.decode(errors="replace"))
    try:
        return rank(plain(value))
    except BadItem:
        return _TEXT, ""


def _rank_of_text(text: str) -> Rank:
    text = text.strip()
    if text[4:5] == "-" and text[7:8] == "-":
        with suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(text)
            moment = moment.astimezone(UTC) if moment.tzinfo else moment
            return _TEXT, moment.isoformat()[:19]  # to the second, as the column may drop the rest
    if not text.isascii():
        text = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    text = text.casefold()
    if len(text) == 36 and text.count("-") == 4:
        text = text.replace("-", "")  # a UUID
    return (_NUMBER, Decimal(text)) if _NUMERAL.fullmatch(text) else (_TEXT, text)


def partition_of(key: Sequence[str], row: Any) -> tuple[Rank, ...]:
    """The ranks of a row's key, for a batcher's `partition_by`. Its names may be in any letter case."""
    try:
        fields = row if type(row) is dict else as_mapping(row)
    except BadItem:
        return ()  # the write will say what is wrong with it
    try:
        return tuple([rank(fields[name]) for name in key])
    except KeyError:
        folded = {str(name).lower(): value for name, value in fields.items()}
        return tuple(rank(folded.get(name.lower())) for name in key)
