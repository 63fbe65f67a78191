"""Numbers, dates and booleans as spreadsheets spell them. Each function takes a stripped cell."""

from __future__ import annotations

import re
from datetime import date, time
from typing import Literal, TypeAlias

DecimalMark: TypeAlias = Literal[".", ","]
DateOrder: TypeAlias = Literal["day", "month"]

MARKS: tuple[DecimalMark, ...] = (".", ",")

BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off"), False),
}

_NUMBERS = {
    mark: re.compile(
        rf"([+-]?)(\d+|[1-9]\d{{0,2}}([{other} \xa0\u202f'\u2019])\d{{3}}(?:\3\d{{3}})*|(?=[{mark}]\d))"
        rf"(?:[{mark}](\d*))?([eE][+-]?\d{{1,3}})?",
        re.ASCII,
    )
    for mark, other in (MARKS, MARKS[::-1])
}
# These parse as numbers, but their spelling matters: 007, a telephone number, 12E3, an IP address.
_CODE = re.compile(r"\+.*|-?0\d.*|-0|[\d ]+ \d+|\d+[eE]\d+|\d+\.|\d+(?:\.\d{3}){3}")

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_TIME = r"(?:,?[ T]+(?P<clock>\d\d?:\d\d(?::\d\d(?:\.\d+)?)?) ?(?P<half>[AP]M)? ?(?P<zone>Z|[+-][\d:]+)?)?"
_DAY_OR_MONTH_FIRST = re.compile(r"(\d\d?)([/.-]) ?(\d\d?)\2 ?(\d+)", re.ASCII)
_DATES = [
    re.compile(pattern + _TIME, re.ASCII | re.IGNORECASE)
    for pattern in (
        r"(?P<first>\d\d?)([/.-]) ?(?P<second>\d\d?)\2 ?(?P<year>\d{4})",
        r"(?P<year>\d{4})([/.-])(?P<month>\d\d?)\2(?P<day>\d\d?)",
        r"(?P<day>\d\d?)[ /-](?P<month>[a-z]{3})[a-z]*\.?[ /-](?P<year>\d{4})",
        r"(?P<month>[a-z]{3})[a-z]*\.? (?P<day>\d\d?),? (?P<year>\d{4})",
    )
]


def plain_number(cell: str, mark: DecimalMark) -> str | None:
    """`cell` with a decimal point and no separators of thousands, or None if it is no number."""
    if not (found := _NUMBERS[mark].fullmatch(cell)):
        return None
    sign, whole, separator, fraction, exponent = found.groups("")
    return f"{sign}{whole.replace(separator, '')}{fraction and '.'}{fraction}{exponent}"


def is_code(cell: str) -> bool:
    return _CODE.fullmatch(cell) is not None


def date_orders(cell: str) -> tuple[DateOrder, ...]:
    """What may come first in a date such as 01/02/2024. It is empty if the order makes no difference."""
    if not (found := _DAY_OR_MONTH_FIRST.match(cell)) or len(found[4]) != 4:
        return ()
    first, second = int(found[1]), int(found[3])
    if first == second or min(first, second) > 12:
        return ()
    if second > 12:
        return ("month",)
    return ("day",) if first > 12 or found[2] == "." else ("day", "month")


def is_local_date(cell: str) -> bool:
    """Whether `cell` is a date that is not spelt as ISO 8601 has it."""
    return not re.match(r"\d{4}-\d\d-\d\d", cell) and any(pattern.fullmatch(cell) for pattern in _DATES)


def iso_date(cell: str, order: DateOrder | None) -> str:
    """`cell` in ISO 8601. A spelling that is not known here is left for the destination to judge.

    Raises:
        ValueError: It is ambiguous or impossible. The message completes "the value ...".
    """
    found = next(filter(None, (pattern.fullmatch(cell) for pattern in _DATES)), None)
    if found is None:
        if _DAY_OR_MONTH_FIRST.match(cell) or re.fullmatch(r"\d{5}(?:[.,]\d+)?|\d+-[A-Za-z]+-\d\d", cell):
            raise ValueError("has a short year, or is no usual spelling of a date; save it as YYYY-MM-DD")
        return cell
    parts = found.groupdict()
    if "first" in parts:
        orders = (order,) if order else date_orders(cell)
        if len(orders) > 1:
            raise ValueError("could have its day or its month first; pass --day-first or --month-first")
        parts["day"], parts["month"] = found.group("first", "second")[:: -1 if "month" in orders else 1]
    try:
        month = int(parts["month"]) if parts["month"].isdigit() else _MONTHS.index(parts["month"].lower()) + 1
        day = date(int(parts["year"]), month, int(parts["day"]))
        return (
            f"{day} {_iso_time(parts['clock'], parts['half'])}{parts['zone'] or ''}"
            if parts["clock"]
            else str(day)
        )
    except ValueError:
        raise ValueError("is not a possible date") from None


def _iso_time(clock: str, half: str | None) -> str:
    hour, minute, second, *_ = (*clock.split(":"), "00")
    hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
    return f"{time(hours, int(minute)):%H:%M}:{second}"
