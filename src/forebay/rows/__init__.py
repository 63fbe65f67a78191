"""Rows as the built-in sinks take them: copying one in `put`, reading its fields, and writing it as JSON.

The libraries that rows may come from (pydantic, attrs, msgspec, NumPy, pandas, Polars, Arrow, Django and
SQLAlchemy) are recognised by what their classes look like. None of them is imported.
"""

from forebay.rows.copying import deep_copy, flat_copies, snapshot
from forebay.rows.frames import arrow_rows, frame_rows
from forebay.rows.json_text import LONE_SURROGATE, JSONText, each_to_json, plain, to_json
from forebay.rows.records import as_mapping, fields_of, shown
from forebay.rows.scalars import native

__all__ = [
    "LONE_SURROGATE",
    "JSONText",
    "arrow_rows",
    "as_mapping",
    "deep_copy",
    "each_to_json",
    "fields_of",
    "flat_copies",
    "frame_rows",
    "native",
    "plain",
    "shown",
    "snapshot",
    "to_json",
]
