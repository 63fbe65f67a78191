"""Reading dates and times from text, the same way for every source and destination.

The servers' own parsers guess: they drop an offset, read 03/04/2026 by a setting, and take digits for a date.
These read only the spellings that can mean one thing, and raise `ValueError` for any other.
"""

from __future__ import annotations

import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Literal, TypeAlias

DateOrder: TypeAlias = Literal["day", "month"]

_FLAGS = re.ASCII | re.IGNORECASE
_LONGEST = 100
_ISO = re.compile(
    r"\d{4}-\d\d-\d\d(?P<clock>[T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-][\d:]+)?)?|\d{8}(?P<basic>T\d{6}\S*)?"
)
_CLOCK = (
    r"(?P<hour>\d\d?)(?P<rest>:\d\d(:\d\d([.,]\d+)?)?) ?(?P<half>[AP]M)? ?"
    r"((UTC|GMT)?(?P<offset>[+-]\d\d(:?\d\d)?)( [A-Z]+)?|(?P<utc>Z|UTC|GMT))?"
)
_TIME = re.compile(_CLOCK, _FLAGS)
_DATE_AND_TIME = re.compile(
    r"((Mon|Tues?|Wed(nes)?|Thu(rs?)?|Fri|Sat(ur)?|Sun)(day)?\.?,? )?"
    rf"(?P<date>.+?)((T|:|,? )(?P<clock>{_CLOCK}))?",
    _FLAGS,
)
_GAP = r"[-/., ]+"
_YEAR_LAST = re.compile(r"(?P<first>\d\d?)(?P<gap>[-/.]) ?(?P<second>\d\d?)(?P=gap) ?(?P<year>\d{4})", _FLAGS)
_ONE_ORDER = [
    re.compile(_GAP.join(parts), _FLAGS)
    for parts in (
        (r"(?P<year>\d{4})", r"(?P<month>\d\d?)", r"(?P<day>\d\d?)"),
        (r"(?P<day>\d\d?)", r"(?P<month>[a-z]+)", r"(?P<year>\d{4})"),
        (r"(?P<month>[a-z]+)", r"(?P<day>\d\d?)", r"(?P<year>\d{4})"),
    )
]
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {"sept": 9} | {
    spelt: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for spelt in (name, name[:3])
}
_DURATION = re.compile(r"(-?)(\d{1,9}):([0-5]\d)(?::([0-5]\d)(?:\.(\d+))?)?", _FLAGS)
_NANOSECONDS = re.compile(r"(?<=[.,]\d{6})\d{1,3}", _FLAGS)


def parse_date(text: str, order: DateOrder | None = None) -> date:
    """A `date`, or a `datetime` if the text has a time of day.

    The text is ISO 8601, or its year comes first, or its month is a word, or its year comes last. In the
    last case `order` says what comes first. Without `order`, `date_orders` must leave no doubt.
    """
    if iso := _ISO.fullmatch(text):
        return datetime.fromisoformat(text) if iso.lastgroup else date.fromisoformat(text)
    if not (parts := _split(text)):
        raise ValueError("not a date")
    day = _day(parts["date"], order)
    return datetime.combine(day, parse_time(parts["clock"])) if parts["clock"] else day


def parse_datetime(text: str, order: DateOrder | None = None) -> datetime:
    """As `parse_date`, but a date alone gives its midnight."""
    return as_datetime(parse_date(text, order))


def as_datetime(day: date) -> datetime:
    return day if isinstance(day, datetime) else datetime(day.year, day.month, day.day)


def date_orders(text: str) -> tuple[DateOrder, ...]:
    """What may come first in a date such as 01/02/2026. It is empty if the order makes no difference.

    A date with dots has its day first, unless that is impossible.
    """
    if not (parts := _split(text)) or not (found := _YEAR_LAST.fullmatch(parts["date"])):
        return ()
    first, second = int(found["first"]), int(found["second"])
    if first == second or min(first, second) > 12:
        return ()
    if second > 12:
        return ("month",)
    return ("day",) if first > 12 or found["gap"] == "." else ("day", "month")


def parse_time(text: str) -> time:
    """A time of day, on a clock of 24 or 12 hours, with or without an offset."""
    parts = _TIME.fullmatch(text.strip())
    if parts is None or (parts["half"] and not 1 <= int(parts["hour"]) <= 12):
        raise ValueError("not a time")
    hour = int(parts["hour"])
    if parts["half"]:
        hour = hour % 12 + (12 if parts["half"].upper() == "PM" else 0)
    return time.fromisoformat(f"{hour:02}{parts['rest']}{parts['offset'] or ('Z' if parts['utc'] else '')}")


def parse_duration(text: str) -> timedelta | None:
    """Hours, minutes and perhaps seconds, as in -100:30:00, or None if the text is spelt in another way."""
    if not (parts := _DURATION.fullmatch(text.strip())):
        return None
    sign, hours, minutes, seconds, fraction = parts.groups("0")
    micros = int(fraction[:6].ljust(6, "0"))
    length = timedelta(hours=int(hours), minutes=int(minutes), seconds=int(seconds), microseconds=micros)
    return -length if sign else length


def duration_text(length: timedelta) -> str:
    """What `parse_duration` reads."""
    seconds, micros = divmod(abs(length) // timedelta.resolution, 10**6)
    sign = "-" if length < timedelta(0) else ""
    return f"{sign}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{micros:06}"


def nanoseconds(value: object) -> int:
    """The digits past the microsecond, in a time's text or a number of seconds, which Python's times drop."""
    if isinstance(value, str):
        digits = _NANOSECONDS.search(value)
        return int(digits[0].ljust(3, "0")) if digits else 0
    if isinstance(value, float | Decimal):
        numerator, denominator = Decimal(str(value)).as_integer_ratio()
        return numerator * 10**9 // denominator % 1000
    return 0


def _split(text: str) -> re.Match[str] | None:
    text = text.strip()
    return _DATE_AND_TIME.fullmatch(" ".join(text.split())) if len(text) <= _LONGEST else None


def _day(text: str, order: DateOrder | None) -> date:
    if found := _YEAR_LAST.fullmatch(text):
        orders = (order,) if order else date_orders(text)
        if len(orders) > 1:
            raise ValueError("not a date whose day and month can be told apart")
        day, month = found.group("second", "first") if "month" in orders else found.group("first", "second")
        return date(int(found["year"]), int(month), int(day))
    for pattern in _ONE_ORDER:
        if (found := pattern.fullmatch(text)) and (
            found["month"].isdigit() or found["month"].lower() in _MONTHS
        ):
            month = _MONTHS.get(found["month"].lower()) or int(found["month"])
            return date(int(found["year"]), month, int(found["day"]))
    raise ValueError("not a date")
