"""One rule chooses a new column's kind and widens it, for rows and for CSV cells alike."""

import math
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pytest

from forebay.values import Spelling, narrowest, read_cell, sorts_of, widened

DAY = date(2026, 3, 2)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([None], None),
        ([1, -(2**63)], "integer"),
        ([1, 2.0], "float"),
        ([1, math.nan], "float"),
        ([2**53 + 1, 0.5], "decimal"),
        ([2**63], "decimal"),
        ([1, Decimal("0.1")], "decimal"),
        ([True, 1], "text"),
        ([7, "7"], "text"),
        (["2026-03-02"], "text"),
        ([DAY, "2026-03-03"], "date"),
        ([UUID(int=1), str(UUID(int=2))], "uuid"),
        ([datetime(2026, 3, 2), datetime(2026, 3, 2, tzinfo=UTC)], "text"),
        ([{"a": 1}, "x", 1], "json"),
    ],
)
def test_a_new_column_gets_the_narrowest_kind_that_alters_nothing(values, kind):
    assert narrowest(sorts_of(values)) == kind
    assert narrowest(set().union(*(sorts_of([value]) for value in values))) == kind


@pytest.mark.parametrize(
    ("was", "values", "kind"),
    [
        ("integer", [3.0, math.nan], "integer"),
        ("integer", [0.5], "decimal"),  # the column may hold an integer that no float does
        ("float", [2**53 + 1], "decimal"),
        ("decimal", ["007"], "text"),
        ("date", ["2026-03-03"], "date"),
        ("date", ["2026-03-03T09:00:00"], "text"),
        ("boolean", [1], "text"),
        ("json", ["x"], "json"),
    ],
)
def test_a_column_is_widened_only_as_far_as_a_value_needs(was, values, kind):
    assert widened(was, sorts_of(values)) == kind


@pytest.mark.parametrize(
    ("cells", "spelling", "kind"),
    [
        (["10", "-3"], Spelling(), "integer"),
        (["10", "10.50"], Spelling(), "float"),
        (["12345678901234567.89"], Spelling(), "decimal"),
        (["TRUE", "false"], Spelling(), "boolean"),
        (["2026-03-02", "31.12.2026"], Spelling(), "date"),
        (["2026-03-02 09:14Z"], Spelling(), "timestamptz"),
        (["-2,56", "1.000"], Spelling(mark=","), "float"),
        (["03/04/2026"], Spelling(order="day"), "date"),
        *(
            ([cell], Spelling(), "text")
            for cell in (
                "007",
                "+1555",
                "12E3",
                "NO",
                "nan",
                "1,234",
                "03/04/2026",
                "3 Marbles 1000",
                "9" * 20,
            )
        ),
        (["2026-03-02 09:14:07.123456789"], Spelling(), "text"),
    ],
)
def test_cells_get_a_kind_only_if_nothing_is_lost(cells, spelling, kind):
    assert narrowest(sorts_of([read_cell(cell, spelling) for cell in cells])) == kind
