"""Choosing the Arrow types of new columns, and widening them for later rows.

`forebay.values` chooses the kind, as it does for a table. But an object that has been written is never
altered, so a column changes only in ways that a reader can join exactly with its earlier type. A float column
therefore never becomes a decimal one, and a struct or a list keeps its shape.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import cache
from typing import Any

from forebay.sinks.files.columns import DECLARED, Row, arrow, is_printed_float
from forebay.values import Kind, declared_kind, narrowest, sorts_of, widened

MOST_COLUMNS = 1000

_MOST_STRUCT_FIELDS = 200
"""With more, the keys are taken for data, such as user ids, and the column is a map."""
_DIGITS, _PLACES = 38, 18


@cache
def _arrow_types() -> dict[Kind, Any]:
    pa = arrow()
    return {
        "boolean": pa.bool_(),
        "integer": pa.int64(),
        "float": pa.float64(),
        "decimal": pa.decimal128(_DIGITS, _PLACES),
        "bytes": pa.binary(),
        "date": pa.date32(),
        "time": pa.time64("us"),
        "timestamp": pa.timestamp("us"),
        "timestamptz": pa.timestamp("us", "UTC"),
        "interval": pa.duration("us"),
    }


def widening_kind(field: Any) -> Kind | None:
    """The kind of a column that may yet be widened to text."""
    return None if _is_declared(field) else _kind_of(field.type)


def grown(schema: Any, rows: Sequence[Row], types: Mapping[str, Kind], examples: Mapping[str, Any]) -> Any:
    """`schema`, with the columns that `rows` need added or widened.

    Args:
        types: The kinds that the user has declared for new columns.
        examples: A value that each new column must hold, besides those of `rows`.
    """
    pa = arrow()
    fields, columns = {field.name: field for field in schema}, _by_key(rows)
    new = sorted(columns.keys() - fields.keys(), key=lambda name: -len(columns[name]))
    without_room = set(new[max(MOST_COLUMNS - len(fields), 0) :])
    for name, values in columns.items():
        if name in fields:
            if not (_is_declared(fields[name]) or name in types):
                fields[name] = fields[name].with_type(_type_for(fields[name].type, values))
        elif name in without_room:
            continue
        elif name in types:
            kind = declared_kind(types[name], values)
            fields[name] = pa.field(name, _arrow_types().get(kind, pa.string()), metadata={DECLARED: kind})
        elif (found := _type_for(pa.null(), [examples.get(name), *values])) != pa.null():
            fields[name] = pa.field(name, found)
    return pa.schema(fields.values())


def _is_declared(field: Any) -> bool:
    return DECLARED in (field.metadata or {})


def _kind_of(arrow_type: Any) -> Kind | None:
    return next((kind for kind, each in _arrow_types().items() if each == arrow_type), None)


def _by_key(mappings: Sequence[Row]) -> dict[str, list[Any]]:
    columns = defaultdict(list)
    for mapping in mappings:
        for key, value in mapping.items():
            columns[key].append(value)
    return columns


def _type_for(was: Any, values: list[Any]) -> Any:
    """The type that holds both `values` and all of the type `was`, which is null for a new column."""
    pa = arrow()
    shapes = set(map(type, values)) - {type(None)}
    is_new = was == pa.null()
    if pa.types.is_list(was) or (is_new and shapes == {list}):
        elements = [each for value in values if type(value) is list for each in value]
        element = pa.field("element", was) if is_new else was.value_field
        return pa.list_(element.with_type(_type_for(element.type, elements)))
    if pa.types.is_struct(was) or pa.types.is_map(was) or (is_new and shapes == {dict}):
        return _type_for_mappings(was, _by_key([value for value in values if type(value) is dict]))
    kind = _kind_of(was)
    if not shapes or not (is_new or kind) or kind == "interval":  # as text, a duration would lose its unit
        return was
    return _arrow_types().get(_scalar_kind(kind, values, shapes), pa.string())


def _type_for_mappings(was: Any, inner: dict[str, list[Any]]) -> Any:
    pa = arrow()
    if not inner:
        return was  # Parquet has no struct without fields
    if pa.types.is_map(was) or (was == pa.null() and len(inner) > _MOST_STRUCT_FIELDS):
        values = [each for some in inner.values() for each in some]
        if was == pa.null():
            return pa.map_(pa.string(), _type_for(was, values))
        item = _type_for(was.item_type, values)
        return was if item == was.item_type else pa.map_(was.key_type, item)
    fields = {} if was == pa.null() else {field.name: field for field in was}
    for name, values in inner.items():
        if name in fields or len(fields) < MOST_COLUMNS:
            field = fields.get(name, pa.field(name, pa.null()))
            fields[name] = field.with_type(_type_for(field.type, values))
    return pa.struct(fields.values())


def _scalar_kind(was: Kind | None, values: list[Any], shapes: set[type]) -> Kind:
    if was == "float" and shapes == {float}:
        return was  # a short cut, since `sorts_of` would look at each float
    sorts = sorts_of(values)
    kind = widened(was, sorts) if was else narrowest(sorts) or "text"
    if kind != "decimal":
        return kind
    if was == "float" or (was is None and float in shapes):
        # A float that was printed with more digits than it needs is read as a Decimal.
        as_floats = [float(v) if type(v) is Decimal and is_printed_float(v) else v for v in values]
        if widened("float", sorts_of(as_floats)) == "float":
            return "float"
    return "decimal" if was != "float" and all(map(_has_room_as_decimal, values)) else "text"


def _has_room_as_decimal(value: Any) -> bool:
    if type(value) not in (int, float, Decimal):
        return True  # the value is None, or will be refused
    exact = Decimal(repr(value) if type(value) is float else value)
    if not exact.is_finite():
        return exact.is_nan()  # NaN is refused, and widens nothing
    return exact.adjusted() < _DIGITS - _PLACES and int(exact.as_tuple().exponent) >= -_PLACES
