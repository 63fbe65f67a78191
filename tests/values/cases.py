"""Awkward values for each type of column, and what must be read back, in every destination.

A case gives the value that is put and the right value, or `REFUSED`. Its keywords are the exceptions, each
for the destinations that have that word in their name. The first exception that matches applies. A `csv`
destination gets the cases whose value is text, as the cells of a file.
"""

import math
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

ZONE = "America/New_York"
"""The zone of every server, of Django, and of the columns that have one."""


class Outcome(Enum):
    REFUSED = "refused, with the column's name"
    UNTRIED = "not put"

    def __repr__(self):
        return self.value


REFUSED, UNTRIED = Outcome


class Case(NamedTuple):
    put: Any
    stored: Any
    exceptions: dict[str, Any]

    def expected(self, words):
        return next((value for word, value in self.exceptions.items() if word in words), self.stored)


def case(put, stored, **exceptions):
    return Case(put, stored, exceptions)


def kept(*values, **exceptions):
    return [Case(value, value, exceptions) for value in values]


def refused(*values, **exceptions):
    return [Case(value, REFUSED, exceptions) for value in values]


def utc(*parts):
    return datetime(*parts, tzinfo=UTC)


DELHI = timezone(timedelta(hours=5.5))
DAY = date(2026, 3, 2)
LATE = "2026-03-02T23:00:00-05:00"
ID = UUID("12345678-1234-5678-1234-567812345678")

CASES = {
    "smallint": [
        *kept(0, -32768, 32767),
        case(3.0, 3),
        case(Decimal("1E+3"), 1000),
        case(True, 1),
        case("007", 7),
        case(" -12 ", -12),
        case("12.0", 12),
        case("1e3", 1000),
        case(32768, REFUSED, sqlite=32768),
        case("-32769", REFUSED, sqlite=-32769),
        *refused(1.6, "1.6", math.nan, math.inf, "abc", "1_0", "\u0661", "0x1F", "1e999999999", [1], DAY),
    ],
    "bigint": [
        *kept(2**63 - 1, -(2**63), 2**53 + 1),
        case("9007199254740993", 2**53 + 1),
        case(Decimal("9007199254740993"), 2**53 + 1),
        *refused(2**63, 10**40, "9223372036854775809"),
    ],
    "decimal": [  # of 10 digits, 2 of them after the point
        *kept(Decimal("99999999.99"), Decimal("-0.10")),
        case(7, Decimal(7)),
        case(19.9, Decimal("19.90")),
        case("10.50", Decimal("10.50")),
        case("1E+2", Decimal(100)),
        case(False, Decimal(0)),
        case(Decimal("-1.225"), Decimal("-1.23"), parquet=REFUSED),
        case(2.675, Decimal("2.68"), parquet=REFUSED),
        *refused(10**8, Decimal("99999999.995"), sqlite=UNTRIED),
        *refused("$3", "1.2.3", b"1", {"a": 1}),
    ],
    "double": [
        *kept(0.1 + 0.2, 1e300, 5e-324, -1.5),
        case(2**53, 2.0**53),
        case("0.1", 0.1),
        case(".5", 0.5),
        case("1.000000e+00", 1.0),
        case(Decimal("0.1"), 0.1),
        case(True, 1.0),
        case(Decimal("0.1234567890123456789"), 0.12345678901234568, parquet=REFUSED),
        case(math.nan, math.nan, sqlite=REFUSED, mysql=REFUSED),
        case(-math.inf, -math.inf, mysql=REFUSED, sqlite=UNTRIED),
        *refused(2**53 + 1, "9007199254740993", "1e999", "1e-999", Decimal("1e-400"), "abc"),
    ],
    "single": [
        *kept(0.5, -1024.0),
        case(2**24, 2.0**24),
        *refused(2**24 + 1, "16777217", 1e300, 1e-50),
    ],
    "boolean": [
        *kept(True, False),
        *(case(true, True) for true in (1, 1.0, "1", "true", "TRUE", "t", "Yes", " on ")),
        *(case(false, False) for false in (0, "0", "false", "F", "no", "off")),
        *refused(2, mysql=UNTRIED),  # whose BOOLEAN is a small integer
        *refused("maybe", 0.5, [True]),
    ],
    "text": [
        *kept("007", " 7 ", "1.10", "null", "\\N\t'\"\\\n", "🌊", "3 Marbles 1000", "31.12.2026", "\\x00ff"),
        *kept("", " ", csv=UNTRIED),
        case(7, "7"),
        case(0.1 + 0.2, "0.30000000000000004"),
        case(Decimal("1.10"), "1.10"),
        case(True, "true"),
        case(DAY, "2026-03-02"),
        case(datetime(2026, 3, 2, 9, 14, tzinfo=DELHI), "2026-03-02T09:14:00+05:30"),
        case(ID, str(ID)),
        case({"a": [1, None]}, '{"a":[1,null]}'),
        case("a\0b", "a\0b", csv=UNTRIED, postgres=REFUSED),
        case(b"ab", REFUSED, clickhouse="ab"),  # whose String is also its type for bytes
        *refused("\ud800", csv=UNTRIED),
        *refused(math.nan, object()),
    ],
    "varchar": [  # of 5 characters
        *kept("abcde", "🌊" * 5),
        case(12345, "12345"),
        *refused("abcdef", "abcde ", 123456),
    ],
    "enum": [  # of "10" and "abc"
        *kept("abc", "10"),
        case(10, "10"),
        *refused("ABC", "1", 1, "abc "),
    ],
    "set": [  # of "a" and "b"
        case("a,b", {"a", "b"}),
        case(["b"], {"b"}),
        *refused("c", "1", 1, "A", ["a", "c"]),
    ],
    "year": [*kept(1901, 2155), case("2026", 2026), *refused(26, "26", 0, 1900, 2026.5)],
    "bytes": [
        *kept(b"\0\xff", b""),
        case(bytearray(b"ab"), b"ab"),
        case("é", "é".encode()),
        case("\\x00ff", b"\\x00ff", postgres=b"\0\xff"),  # which is how PostgreSQL writes a bytea
    ],
    "uuid": [
        *kept(ID),
        case(str(ID), ID),
        case(ID.hex, ID),
        *refused("x", "g" * 8 + str(ID)[8:], "1_" + str(ID)[2:], 5),
    ],
    "date": [
        *kept(DAY, date(2024, 2, 29)),
        *(case(text, DAY) for text in ("2026-03-02", "2026/3/2", "2 Mar 2026", "March 2, 2026")),
        case("31.12.2026", date(2026, 12, 31)),
        case(datetime(2026, 3, 2, 23), DAY, parquet=REFUSED),
        case(LATE, DAY, parquet=REFUSED, django=UNTRIED, csv_sqlite=LATE),
        *refused("03/04/2026", csv=UNTRIED),  # a file that has it is refused, unless the order is known
        *refused("2026-02-30", "3 Marbles 1000", "1/2/26", "45293", "now", 20260302, True),
    ],
    "timestamp": [  # with no zone
        *kept(datetime(2026, 3, 2, 9, 14, 7, 5), datetime(1960, 1, 1, 0, 0, 0, 500)),
        case(DAY, datetime(2026, 3, 2)),
        case("2026-03-02T09:14:07.000005", datetime(2026, 3, 2, 9, 14, 7, 5)),
        case("2026/03/02 1:30 PM", datetime(2026, 3, 2, 13, 30)),
        case("2026/03/02 12:05 AM", datetime(2026, 3, 2, 0, 5)),
        case("31.12.2026 23:59", datetime(2026, 12, 31, 23, 59)),
        case("2026-03-08 02:30:00", datetime(2026, 3, 8, 2, 30)),
        case(datetime(2026, 3, 2, 9, 14, tzinfo=DELHI), datetime(2026, 3, 2, 3, 44), parquet=REFUSED),
        case(
            "02/Mar/2026:09:14:07 +0530",
            datetime(2026, 3, 2, 3, 44, 7),
            parquet=REFUSED,
            csv_sqlite=datetime(2026, 3, 2, 9, 14, 7, tzinfo=DELHI),
        ),
        *refused("2026/03/02 25:30 PM", "2026-03-02 13:00 PM", "2026-03-02 09:61", "2026-03-02 09:14 IST"),
        *refused("1701011200", time(9)),
    ],
    "instant": [  # a timestamp with a zone
        *kept(utc(2026, 11, 1, 5, 30), utc(2026, 11, 1, 6, 30)),
        case(datetime(2026, 11, 1, 1, 30, fold=1, tzinfo=ZoneInfo(ZONE)), utc(2026, 11, 1, 6, 30)),
        case("2026-03-02T09:14:07.000005+05:30", utc(2026, 3, 2, 3, 44, 7, 5)),
        case("2026-03-02 09:14:07+00", utc(2026, 3, 2, 9, 14, 7)),
        case("Mon, 02 Mar 2026 09:44:07 GMT", utc(2026, 3, 2, 9, 44, 7)),
        case(datetime(2026, 7, 1, 12), utc(2026, 7, 1, 16), parquet=REFUSED),
        case("2026-03-02 09:14", utc(2026, 3, 2, 14, 14), parquet=REFUSED),
        case(1_700_000_000, REFUSED, clickhouse=utc(2023, 11, 14, 22, 13, 20)),
        *refused(datetime(2026, 3, 8, 2, 30), "2026-03-08 02:30:00"),  # the clocks skipped this time
        *refused("2026/03/02 25:30 PM", True),
    ],
    "time": [
        *kept(time(9, 14, 7, 5)),
        case("09:14", time(9, 14)),
        case("9:14 PM", time(21, 14)),
        *refused("12:61:00", "13:00 PM", "12:30:00+01:00", time(1, tzinfo=UTC), 5),
    ],
    "json": [
        *kept({"a": [None, 0.1, "é"], "b": {"c": True}}, [1, "1"], 2**53 + 1, True),
        case((1, 5), [1, 5]),
        case({"on": DAY, "id": ID}, {"on": "2026-03-02", "id": str(ID)}),
        *refused({"a": math.nan}, {1: "a", "1": "b"}, {"a": object()}),
    ],
    "integers": [  # an array
        *kept([1, None, 3], []),
        case((1, "2", 3.0), [1, 2, 3]),
        *refused([1.5], [2**31], ["a"], 5),
    ],
}
