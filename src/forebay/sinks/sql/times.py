"""Reading dates and times from text, the same way for every database.

The servers' own parsers guess: they drop an offset, read 03/04/2026 by a setting, and take digits for a date.
This reads only the spellings that can mean one thing.
"""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import datetime, time

_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-][\d:]+)?)?|\d{8}(T\d{6}\S*)?")
_CLOCK = (
    r"(?P<hour>\d\d?)(?P<rest>:\d\d(:\d\d([.,]\d+)?)?) ?(?P<half>[AP]M)? ?"
    r"((UTC|GMT)?(?P<offset>[+-]\d\d(:?\d\d)?)( [A-Z]+)?|(?P<utc>Z|UTC|GMT))?"
)
_TIME = re.compile(_CLOCK, re.IGNORECASE)
_MOMENT = re.compile(
    rf"((Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? )?(?P<day>.+?)((T|:|,? )(?P<clock>{_CLOCK}))?", re.IGNORECASE
)
_DAY_FORMATS = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y")
_LONGEST = 100


def parse_datetime(text: str) -> datetime:
    """ISO 8601, or a date whose year comes first or whose month is a word, with or without a time.

    Raises:
        ValueError: It is spelt in another way, or there is no such moment.
    """
    if _ISO.fullmatch(text):
        return datetime.fromisoformat(text)
    if len(text) <= _LONGEST and (parts := _MOMENT.fullmatch(" ".join(text.split()))):
        day = re.sub(r"[-/., ]+", " ", parts["day"])
        for spelling in _DAY_FORMATS:
            with suppress(ValueError):
                midnight = datetime.strptime(day, spelling)
                return datetime.combine(midnight, parse_time(parts["clock"])) if parts["clock"] else midnight
    raise ValueError("not a date")


def parse_time(text: str) -> time:
    """A time of day, on a clock of 24 or 12 hours, with or without an offset.

    Raises:
        ValueError: It is spelt in another way, or there is no such time.
    """
    parts = _TIME.fullmatch(text.strip())
    if parts is None or (parts["half"] and not 1 <= int(parts["hour"]) <= 12):
        raise ValueError("not a time")
    hour = int(parts["hour"])
    if parts["half"]:
        hour = hour % 12 + (12 if parts["half"].upper() == "PM" else 0)
    return time.fromisoformat(f"{hour:02}{parts['rest']}{parts['offset'] or ('Z' if parts['utc'] else '')}")
