"""Telling, without asking the database, which rows may have the same key.

A database may take values for equal that Python does not: 2 and "02" in an integer column, or "a" and "A"
under MySQL's collations. So each value is reduced to a *rank*, which is the same for all its likely
spellings. Rows of equal rank keep their order, and writers that lock rows in order of rank cannot deadlock.

A *partition* is coarser than a rank, because it is chosen at the put, when the column's type is not known.
Different keys may share a rank or a partition. That costs nothing but some concurrency.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeAlias

from forebay.errors import BadItem
from forebay.rows import as_mapping, plain
from forebay.values import BOOLEANS, NUMERAL, comparable

Rank: TypeAlias = tuple[int, Any]

_NUMBER, _TEXT, _NONE, _ANY_TIME = range(4)
_SHORT = 100
_UUID = re.compile(r"(?:urn:uuid:|\{|\\x)?((?:[0-9a-f]{4}-?){8})\}?")
_MAY_BE_A_DATE = re.compile(r"\d[-/., ].*\d{4}|\d{4}[-/., ]+\d\d?[-/., ]|\d{8}t")
_BEGINS_WITH_A_CLOCK = re.compile(r"-?\d+:\d\d")
_TRUTHS = {word: (_NUMBER, int(truth)) for word, truth in BOOLEANS.items()}


def rank(value: Any) -> Rank:
    """A value that can be hashed and compared with any other rank. It never raises."""
    kind = type(value)
    if kind is int or kind is bool:
        return _NUMBER, value
    if kind is str:
        return _rank_of_short_text(value) if len(value) <= _SHORT else _rank_of_text(value)
    if value is None:
        return _NONE, ""
    if isinstance(value, dict | list | tuple):
        return _TEXT, ""
    if kind is float:
        return _rank_of_text(repr(value))
    if kind is bytes:
        return _rank_of_text(value.decode(errors="replace"))
    try:
        return rank(plain(value))
    except BadItem:
        return _TEXT, ""


def ranks_of(values: list[Any]) -> list[Any]:
    """For one column's values, things that sort and compare as their ranks do."""
    types = set(map(type, values))
    if types == {int}:
        return values
    if datetime in types and len({each.tzinfo is None for each in values if type(each) is datetime}) > 1:
        return [0] * len(values)  # only the server knows the zone of a time that has no offset
    return list(map(rank, values))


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
    if len(text) > 32 and (uuid := _UUID.fullmatch(text)):
        text = uuid[1].replace("-", "")
    return (_NUMBER, Decimal(text)) if NUMERAL.fullmatch(text) else (_TEXT, text)


_rank_of_short_text = lru_cache(maxsize=8192)(_rank_of_text)
"""Keys repeat, as a counter's do, and each row's key is ranked up to three times."""


def partition_of(key: Sequence[str], row: Any) -> tuple[Rank, ...]:
    """The partitions of a row's key, for a batcher's `partition_by`. Its names may be in any letter case."""
    try:
        fields = row if type(row) is dict else as_mapping(row)
    except BadItem:
        return ()  # the write will say what is wrong with the row
    try:
        return tuple([_partition(fields[name]) for name in key])
    except KeyError:
        folded = {str(name).lower(): value for name, value in fields.items()}
        return tuple(_partition(folded.get(name.lower())) for name in key)


def _partition(value: Any) -> Rank:
    """The same for any two values that some type of column would store alike.

    All dates and times share one partition, since a column may drop the time of day or apply its own zone.
    """
    if type(value) is int and not 1900_01_01 <= value < 2200_01_01:
        return _NUMBER, value
    if isinstance(value, date | time | timedelta):
        return _ANY_TIME, ""
    kind, ranked = rank(value.hex() if type(value) is bytes and len(value) == 16 else value)
    if kind == _NUMBER:
        if type(ranked) is Decimal:
            ranked = ranked.to_integral_value()  # a column may round the fraction
        is_compact_date = 1900_01_01 <= ranked < 2200_01_01 and _is_date(str(int(ranked)))
        return (_ANY_TIME, "") if is_compact_date else (_NUMBER, ranked)
    is_date = _MAY_BE_A_DATE.search(ranked) and isinstance(comparable(ranked.upper()), datetime)
    if is_date or _BEGINS_WITH_A_CLOCK.match(ranked):
        return _ANY_TIME, ""
    return _TRUTHS.get(ranked, (kind, ranked))


def _is_date(digits: str) -> bool:
    return "01" <= digits[4:6] <= "12" and "01" <= digits[6:] <= "31"
