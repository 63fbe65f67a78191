"""Dates and times as ClickHouse stores them: a count of days or ticks. These are `Fit` functions."""

from __future__ import annotations

import math
import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from fractions import Fraction
from typing import Any

from forebay.values import parse_datetime, parse_time

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_NANOSECONDS = re.compile(r"(?<=[.,]\d{6})\d{1,3}")
_DURATION = re.compile(r"(-?)(\d{1,3}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?", re.ASCII)
_HOURS_IN_A_TIME = 1000

# Outside these, some versions store the count but show another date.
DAYS = {"Date": range(2**16), "Date32": range(-25_567, 120_530)}
SECONDS = {"DateTime": range(2**32), "DateTime64": range(-25_567 * 86_400, 120_530 * 86_400)}


def days(allowed: range, value: Any) -> int:
    """A time gives the date that it spells, whatever its offset, as in the SQL sinks."""
    day = parse_datetime(value) if isinstance(value, str) else value
    count = date.toordinal(day) - _EPOCH.toordinal()
    if count not in allowed:
        raise ValueError("out of range")
    return count


def ticks_since_epoch(allowed: range, scale: int, zone: tzinfo, value: Any) -> int:
    """Digits past the column's precision are dropped. A time with no offset is read in `zone`."""
    if isinstance(value, str):
        digits = _NANOSECONDS.search(value)
        nanoseconds = _nanoseconds(parse_datetime(value), zone)
        nanoseconds += int(digits[0].ljust(3, "0")) if digits else 0
    elif isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
        nanoseconds = _nanoseconds(moment, zone)
    elif isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        if not allowed.start <= value < allowed.stop:
            raise ValueError("out of range")
        nanoseconds = math.floor(Decimal(str(value)).scaleb(9))
    else:
        raise TypeError("not a time")
    ticks: int = nanoseconds // 10 ** (9 - scale)
    if nanoseconds // 10**9 not in allowed or ticks >= 2**63:
        raise ValueError("out of range")
    return ticks


def _nanoseconds(moment: datetime, zone: tzinfo) -> int:
    if moment.utcoffset() is None:
        moment = moment.replace(tzinfo=zone)
        if moment.astimezone(UTC).astimezone(zone) != moment:
            raise ValueError("the clocks skipped this time")
    return (moment - _EPOCH) // _MICROSECOND * 1000


def ticks_since_midnight(scale: int, value: Any) -> int:
    """For `Time` and `Time64`, which hold a time of day or a duration, and no offset."""
    if isinstance(value, str) and not _DURATION.fullmatch(value):
        value = parse_time(value)
    if isinstance(value, timedelta):
        seconds = Fraction(value // _MICROSECOND, 10**6)
    elif parts := _DURATION.fullmatch(value.isoformat() if isinstance(value, time) else value):
        seconds = int(parts[2]) * 3600 + int(parts[3]) * 60 + Fraction(parts[4] or 0)
        seconds *= -1 if parts[1] else 1
    else:
        raise ValueError("not a time")
    if abs(seconds) >= _HOURS_IN_A_TIME * 3600:
        raise ValueError("out of range")
    return int(seconds * 10**scale)
