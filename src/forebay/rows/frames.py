"""The rows of a pandas, Polars or Arrow table, as dicts of the standard library's values.

What must stay true: no value changes. So a table is read column by column, never through a row of one type,
which would turn integers into floats. The libraries drop nanoseconds as they make a `datetime` or a `time`,
so those are spelt as `native` spells them.
"""

from __future__ import annotations

import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from itertools import compress, count, islice, repeat
from operator import setitem
from typing import Any, TypeAlias

from forebay.rows.records import shown
from forebay.rows.scalars import STANDARD_SCALARS, native, seconds_of

Rows: TypeAlias = list[dict[str, Any]]

_MOST_ROWS, _MOST_CELLS = 2_000, 50_000
"""How much of a table is held as dicts at a time."""
_CLOCK_LENGTH = len("00:00:00.000000")


def frame_rows(frame: Any) -> Iterator[Rows] | None:
    """The rows of `frame`, a few at a time, or None if it is not a table.

    Raises:
        ValueError: A row could not hold all that the table does. No row has been given.
    """
    for base in type(frame).__mro__:
        match base.__module__.partition(".")[0], base.__name__:
            case "pandas", "DataFrame":
                return _in_slices(*_pandas_columns(frame), _pandas_values)
            case "polars", "DataFrame":
                return _in_slices(frame.columns, list(map(_readable, frame.get_columns())), _polars_values)
            case "polars", "LazyFrame":
                raise ValueError("a LazyFrame has no rows yet; pass frame.collect()")
            case "pyarrow", "Table" | "RecordBatch":
                return _in_slices(frame.schema.names, frame.columns, _arrow_values)
    return None


def arrow_rows(batch: Any) -> Rows:
    """All the rows of an Arrow table or record batch whose columns have different names."""
    return rows_from_columns(batch.schema.names, list(map(_arrow_values, batch.columns)))


def _in_slices(names: list[Any], columns: list[Any], read: Callable[[Any], list[Any]]) -> Iterator[Rows]:
    for name, times in Counter(names).items():
        if not isinstance(name, str):
            raise ValueError(f"the frame has a column named {name!r}, which is not text; rename it")
        if times > 1:
            raise ValueError(f"the frame has {times} columns named {shown(name)}; rename all but one")
    if not columns:
        return iter(())
    step = min(_MOST_ROWS, _MOST_CELLS // len(columns) + 1)
    return (
        rows_from_columns(names, [read(column[first : first + step]) for column in columns])
        for first in range(0, len(columns[0]), step)
    )


def rows_from_columns(names: Sequence[str], columns: Sequence[Sequence[Any]]) -> Rows:
    """Filling copies of one row, a column at a time, is quicker than making each row from pairs."""
    rows = list(map(dict.copy, repeat(dict.fromkeys(names), len(columns[0]) if columns else 0)))
    for name, values in zip(names, columns, strict=True):
        deque(map(setitem, rows, repeat(name), values), maxlen=0)
    return rows


def _with_nanoseconds(value: Any, nanoseconds: int | None) -> Any:
    """`value` is a datetime, a time or a timedelta: the count of `nanoseconds`, rounded down."""
    if nanoseconds is None or nanoseconds % 1000 == 0:
        return value
    if isinstance(value, timedelta):
        return seconds_of(nanoseconds)
    text = value.isoformat(timespec="microseconds")
    end = text.find("T") + 1 + _CLOCK_LENGTH
    return f"{text[:end]}{nanoseconds % 1000:03}{text[end:]}"


# pandas


def _pandas_columns(frame: Any) -> tuple[list[Any], list[Any]]:
    """The names and arrays of the columns, after those of each level of the index that has a name."""
    names, arrays = list(frame.columns), [series.array for _, series in frame.items()]
    for level, name in reversed(list(enumerate(frame.index.names))):
        index = frame.index.get_level_values(level)
        if name is None:
            _check_unnamed_index(frame, level)
        elif name not in names or not index.array.equals(arrays[names.index(name)]):
            names, arrays = [name, *names], [index.array, *arrays]
    return names, arrays


def _check_unnamed_index(frame: Any, level: int) -> None:
    """Raise `ValueError` unless the index can be left out, as pandas' own row numbers."""
    index = frame.index
    if not len(index):
        return
    if index.nlevels > 1:
        raise ValueError(
            f"level {level} of the frame's index has no name; name each level with frame.rename_axis([...]), "
            f"or leave that one out with frame.droplevel({level})"
        )
    # A filter or a sort leaves row numbers with gaps and out of order, so their values prove little.
    is_range = isinstance(index, sys.modules["pandas"].RangeIndex)
    is_value_counts = not is_range and list(frame.columns) in (["count"], ["proportion"])
    if index.dtype.name != "int64" or index.min() < 0 or is_value_counts:
        raise ValueError(
            "the frame's index holds values but has no name; name its column with "
            'frame.rename_axis("name"), or leave it out with frame.reset_index(drop=True)'
        )


def _pandas_values(array: Any) -> list[Any]:
    if hasattr(array.dtype, "pyarrow_dtype"):
        return _arrow_values(array.__arrow_array__())
    values: list[Any] = array.astype(object).tolist() if array.dtype.name != "category" else array.tolist()
    for place in compress(count(), array.isna().tolist()):
        values[place] = None
    # A column of objects holds the caller's own values, which are passed on as they are.
    if array.dtype.name == "object" or STANDARD_SCALARS.issuperset(map(type, values)):
        return values
    return list(map(native, values))


# Polars


def _readable(series: Any) -> Any:
    """Raises `ValueError` if reading the column would drop nanoseconds from inside a list or a struct."""
    kind = series.dtype.base_type().__name__
    if kind in ("List", "Array"):
        inner = [series.explode()] if _may_nest_nanoseconds(series) else []
    else:
        inner = series.struct.unnest().get_columns() if kind == "Struct" else []
    for each in map(_readable, (each.alias(series.name) for each in inner)):
        if _counts_nanoseconds(each) and (each.to_physical() % 1000 != 0).any():
            raise ValueError(
                f"column {shown(series.name)} has nanoseconds inside a list or a struct, which Polars "
                "would drop; pass frame.to_arrow()"
            )
    return series


def _may_nest_nanoseconds(series: Any) -> bool:
    return "'ns'" in str(series.dtype) or "Time" in str(series.dtype)


def _counts_nanoseconds(series: Any) -> bool:
    return series.dtype.base_type().__name__ == "Time" or getattr(series.dtype, "time_unit", None) == "ns"


def _polars_values(series: Any) -> list[Any]:
    if not _counts_nanoseconds(series):
        values: list[Any] = series.to_list()
        return values
    counts = series.to_physical()
    rounded = (counts - counts % 1000).cast(series.dtype)
    return list(map(_with_nanoseconds, rounded.to_list(), counts.to_list()))


# Arrow


def _arrow_values(array: Any) -> list[Any]:
    arrow, kind = sys.modules["pyarrow"], array.type
    if "[ns" not in str(kind):
        values: list[Any] = array.to_pylist()
        return values
    if isinstance(array, arrow.ChunkedArray):
        return [value for chunk in array.chunks for value in _arrow_values(chunk)]
    if arrow.types.is_dictionary(kind):
        return _arrow_values(array.dictionary_decode())
    if arrow.types.is_struct(kind):
        rows = rows_from_columns([field.name for field in kind], list(map(_arrow_values, array.flatten())))
        return [row if given else None for row, given in zip(rows, array.is_valid().to_pylist(), strict=True)]
    if arrow.types.is_map(kind):
        maps = _arrow_values(array.cast(arrow.list_(kind.field(0))))
        return [pairs and [tuple(pair.values()) for pair in pairs] for pairs in maps]
    if hasattr(array, "value_lengths"):  # any kind of list
        flat = iter(_arrow_values(array.flatten()))
        return [
            None if size is None else list(islice(flat, size)) for size in array.value_lengths().to_pylist()
        ]
    if getattr(kind, "unit", None) != "ns":
        raise ValueError(f"values of the type {kind} cannot be read exactly; cast the column")
    if arrow.types.is_timestamp(kind):
        coarse = arrow.timestamp("us", kind.tz)
    else:
        coarse = arrow.duration("us") if arrow.types.is_duration(kind) else arrow.time64("us")
    counts = array.cast(arrow.int64()).to_pylist()
    rounded = arrow.array([each and each // 1000 for each in counts], arrow.int64()).cast(coarse)
    return list(map(_with_nanoseconds, rounded.to_pylist(), counts))
