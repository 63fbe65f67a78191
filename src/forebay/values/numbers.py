"""Reading numbers and booleans from text, the same way for every source and destination."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import Literal, TypeAlias

from forebay.values.misfit import Misfit

DecimalMark: TypeAlias = Literal[".", ","]

MARKS: tuple[DecimalMark, ...] = (".", ",")

BOOLEANS = {
    **dict.fromkeys(["true", "t", "yes", "y", "on"], True),
    **dict.fromkeys(["false", "f", "no", "n", "off"], False),
}
"""In lower case. The numbers 1 and 0 are booleans too."""

_EXPONENT = r"[eE][+-]?\d{1,6}"
NUMERAL = re.compile(rf"\s*[+-]?(\d+(\.\d*)?|\.\d+)({_EXPONENT})?\s*", re.ASCII)
"""A number as programs write it, which `Decimal` and every database read alike."""

_GROUPED = {
    mark: re.compile(
        rf"([+-]?)(\d+|[1-9]\d{{0,2}}([{other} \xa0\u202f'\u2019])\d{{3}}(?:\3\d{{3}})*|(?=[{mark}]\d))"
        rf"(?:[{mark}](\d*))?({_EXPONENT})?",
        re.ASCII,
    )
    for mark, other in (MARKS, MARKS[::-1])
}
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_CODE = re.compile(r"\+.*|-?0\d.*|-0|[\d ]+ \d+|\d+[eE]\d+|\d+\.|\d+(?:\.\d{3}){3}")


def parse_number(text: str, mark: DecimalMark | None = None) -> Decimal:
    """The exact number, which may be NaN or infinite. Thousands may be set apart.

    Without `mark`, a point is a decimal point, and a comma is read only where it cannot be a decimal comma.

    Raises:
        Misfit: The text is no number, or its value depends on the mark.
    """
    if mark != "," and NUMERAL.fullmatch(text):
        return Decimal(text)
    text = text.strip()
    if mark is None and "," in text and plain_number(text, ","):
        remedy = "write it with a point, or for a CSV pass --decimal-comma or --decimal-point"
        raise Misfit("a number that may have a decimal comma", remedy)
    if plain := plain_number(text, mark or "."):
        return Decimal(plain)
    if _NOT_FINITE.fullmatch(text):
        return Decimal(text)
    raise Misfit("text that is not a number")


def plain_number(text: str, mark: DecimalMark) -> str | None:
    """Stripped text as a `NUMERAL`, or None if it is no finite number with that decimal mark."""
    if not (found := _GROUPED[mark].fullmatch(text)):
        return None
    sign, whole, separator, fraction, exponent = found.groups("")
    return f"{sign}{whole.replace(separator, '')}{fraction and '.'}{fraction}{exponent}"


def is_code(text: str) -> bool:
    """Whether a number's spelling matters, as in 007, a telephone number, 12E3 or an IP address."""
    return _CODE.fullmatch(text) is not None
