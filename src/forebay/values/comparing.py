"""The number or instant that a value means, so that two spellings of it compare as equal."""

from __future__ import annotations

from contextlib import suppress
from datetime import UTC, date
from decimal import Decimal
from typing import Any

from forebay.values.numbers import NUMERAL
from forebay.values.times import as_datetime, parse_date


def comparable(value: Any) -> Any:
    """A number or its text as a Decimal, and a date, a time or their text as a datetime with an offset.

    A time that has no offset is taken for UTC. Any other value is given back as it is.
    """
    if type(value) in (int, float) or (type(value) is str and NUMERAL.fullmatch(value)):
        return Decimal(str(value))
    if type(value) is str:
        with suppress(ValueError):
            value = parse_date(value)
    if isinstance(value, date):
        moment = as_datetime(value)
        return moment.replace(tzinfo=UTC) if moment.utcoffset() is None else moment
    return value
