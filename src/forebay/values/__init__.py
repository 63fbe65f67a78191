"""The one rule for values: each is stored as it was meant, or its row is refused.

A destination describes each column as a `ColumnType`. `fit` turns the column's values into one Python type,
or refuses them, and the destination encodes the result. A CSV cell is a string like any other.

| module | job |
|---|---|
| `column_type` | what a destination can say of a column |
| `fitting` | `fit`, with one function for each kind of column |
| `numbers`, `times` | the only parsers of numbers, booleans, dates and times |
| `inference` | the kind of a new column, and what it is widened to |
| `comparing` | the number or instant that a value means, whatever its spelling |
"""

from forebay.values.column_type import (
    DEFAULT,
    SPELT_MANY_WAYS,
    SUMMABLE,
    ColumnType,
    Default,
    Kind,
    Spelling,
    TableColumn,
    integers,
)
from forebay.values.comparing import comparable
from forebay.values.fitting import as_text, fit, fit_value, fit_with_types, simplified, skipped_time
from forebay.values.inference import (
    DECLARABLE,
    EXAMPLES,
    check_types,
    declared_kind,
    narrowest,
    read_cell,
    sorts_of,
    widened,
)
from forebay.values.misfit import Misfit, in_column, naming_column
from forebay.values.numbers import BOOLEANS, MARKS, NUMERAL, DecimalMark, is_code, parse_number, plain_number
from forebay.values.times import (
    DateOrder,
    date_orders,
    duration_text,
    nanoseconds,
    parse_date,
    parse_datetime,
    parse_time,
)

__all__ = [
    "BOOLEANS",
    "DECLARABLE",
    "DEFAULT",
    "EXAMPLES",
    "MARKS",
    "NUMERAL",
    "SPELT_MANY_WAYS",
    "SUMMABLE",
    "ColumnType",
    "DateOrder",
    "DecimalMark",
    "Default",
    "Kind",
    "Misfit",
    "Spelling",
    "TableColumn",
    "as_text",
    "check_types",
    "comparable",
    "date_orders",
    "declared_kind",
    "duration_text",
    "fit",
    "fit_value",
    "fit_with_types",
    "in_column",
    "integers",
    "is_code",
    "naming_column",
    "nanoseconds",
    "narrowest",
    "parse_date",
    "parse_datetime",
    "parse_number",
    "parse_time",
    "plain_number",
    "read_cell",
    "simplified",
    "skipped_time",
    "sorts_of",
    "widened",
]
