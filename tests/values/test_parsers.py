"""The parsers of numbers, dates and times that every source and destination shares."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from forebay.values import (
    ColumnType,
    Misfit,
    Spelling,
    comparable,
    fit_value,
    parse_date,
    parse_datetime,
    parse_number,
)


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-02T15:14:07+05:30",
        "2026-03-02 09:44:07 UTC",
        "20260302T094407Z",
        "2026/3/2 3:14:07 PM +0530",
        "02/Mar/2026:15:14:07 +0530",
        "Mon, 02 Mar 2026 09:44:07 GMT",
        "March 2, 2026, 9:44:07am Z",
        "2026-03-02 04:44:07.000 -0500 EST",
        "2. 3. 2026 09:44:07Z",
    ],
)
def test_the_usual_spellings_of_a_time(text):
    assert parse_datetime(text) == datetime(2026, 3, 2, 9, 44, 7, tzinfo=UTC)


@pytest.mark.parametrize(
    "text",
    [
        "03/04/2026",
        "03-04-05",
        "1701011200",
        "2026-03-02 09:14 IST",
        "2026-03-02-05:00",
        "2026-03-02 13:00 PM",
        "2026/03/02 25:30 PM",
        "3 Marbles 1000",
        "Monkey 2 Mar 2026",
    ],
)
def test_a_time_that_could_be_misread_is_refused(text):
    with pytest.raises(ValueError, match="not a"):
        parse_datetime(text)


def test_an_order_settles_only_a_date_whose_year_comes_last():
    assert parse_date("03/04/2026", "day") == parse_date("04/03/2026", "month") == date(2026, 4, 3)
    assert parse_date("2026/04/03", "day") == parse_date("3 Apr 2026", "month") == date(2026, 4, 3)
    with pytest.raises(ValueError, match="month"):
        parse_date("31/12/2026", "month")


@pytest.mark.parametrize(
    ("text", "mark", "number"),
    [
        ("1,234", ".", "1234"),
        ("1,234", ",", "1.234"),
        ("1.234", ",", "1234"),
        ("1.234", None, "1.234"),
        ("1,234,567.5", None, "1234567.5"),
        ("-1 234,50", ",", "-1234.50"),
        (" 1e3 ", None, "1000"),
    ],
)
def test_a_number_follows_its_decimal_mark(text, mark, number):
    assert fit_value(text, ColumnType("decimal"), Spelling(mark)) == Decimal(number)


@pytest.mark.parametrize(
    ("text", "mark"),
    [("1,234", None), ("1,5", None), ("1,5", "."), ("1.5", ","), ("12,34,567", None), ("", None)],
)
def test_a_number_that_could_be_misread_is_refused(text, mark):
    with pytest.raises(Misfit):
        parse_number(text, mark)


def test_spellings_of_one_value_compare_as_equal():
    day = date(2026, 3, 2), "2 Mar 2026", datetime(2026, 3, 2), "2026-03-02T05:30:00+05:30"
    assert len(set(map(comparable, day))) == len(set(map(comparable, [7, 7.0, "007"]))) == 1
    assert comparable("seven") == "seven"
