"""`put_many` of a pandas, Polars or Arrow table."""

import asyncio
import math
import sqlite3
import tracemalloc
from contextlib import closing
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from forebay import AsyncBatcher, Batcher, Full
from forebay.sinks import SQLite
from forebay.testing.manual import ManualBatcher
from tests import needs

pandas, polars, arrow = map(needs.module, ["pandas", "polars", "pyarrow"])

NOON = datetime(2026, 3, 1, 12, 0, 0, 5)
PARIS = ZoneInfo("Europe/Paris")
AS_EACH_KIND = pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda table: table, id="Arrow table"),
        pytest.param(lambda table: table.combine_chunks().to_batches()[0], id="Arrow batch"),
        pytest.param(polars.from_arrow, id="Polars"),
        pytest.param(lambda table: table.to_pandas(types_mapper=pandas.ArrowDtype), id="pandas on Arrow"),
        pytest.param(
            lambda table: table.to_pandas(types_mapper={arrow.int64(): pandas.Int64Dtype()}.get), id="pandas"
        ),
    ],
)


def written(frame):
    rows = []
    with Batcher(rows.extend) as batcher:
        batcher.put_many(frame)
    return rows


def typed(rows):
    return [{name: (type(value), value) for name, value in row.items()} for row in rows]


@AS_EACH_KIND
def test_values_keep_their_types_and_missing_ones_are_none(convert):
    row = {
        "id": 2**53 + 1,
        "ratio": 0.1,
        "name": "007",
        "ok": True,
        "price": Decimal("12345678901234567890.10"),
        "day": date(2026, 3, 1),
        "naive": NOON,
        "aware": NOON.replace(tzinfo=UTC),
        "took": timedelta(seconds=-1, microseconds=3),
        "clock": time(1, 2, 3, 4),
        "data": b"\0",
    }
    rows = [row, dict.fromkeys(row)]
    assert typed(written(convert(arrow.Table.from_pylist(rows)))) == typed(rows)


@AS_EACH_KIND
def test_nanoseconds_are_kept(convert):
    counts = arrow.array([1_000_000_007, -1, 1_000, None])
    kinds = {
        "naive": arrow.timestamp("ns"),
        "aware": arrow.timestamp("ns", "Europe/Paris"),
        "took": arrow.duration("ns"),
    }
    rows = written(convert(arrow.table({name: counts.cast(kind) for name, kind in kinds.items()})))
    assert [tuple(row.values()) for row in rows] == [
        ("1970-01-01T00:00:01.000000007", "1970-01-01T01:00:01.000000007+01:00", Decimal("1.000000007")),
        ("1969-12-31T23:59:59.999999999", "1970-01-01T00:59:59.999999999+01:00", Decimal("-1e-9")),
        (datetime(1970, 1, 1, 0, 0, 0, 1), datetime(1970, 1, 1, 1, 0, 0, 1, PARIS), timedelta(0, 0, 1)),
        (None, None, None),
    ]


@pytest.mark.parametrize("convert", [arrow.table, polars.from_arrow])
def test_nan_is_a_value_where_it_is_not_the_mark_of_a_missing_one(convert):
    clock = arrow.array([7, None], arrow.time64("ns"))
    first, second = written(convert(arrow.table({"ratio": [math.nan, None], "clock": clock})))
    assert math.isnan(first["ratio"]) and first["clock"] == "00:00:00.000000007"
    assert second == {"ratio": None, "clock": None}


def test_nested_nanoseconds_are_kept_or_refused():
    took, tick = arrow.duration("ns"), Decimal("1e-9")
    table = arrow.table(
        {
            "list": arrow.array([[5], [1, None], None, []], arrow.list_(took)),
            "struct": arrow.array(
                [None, {"a": [1], "b[ns": 2}, None, {}],
                arrow.struct({"a": arrow.large_list(took), "b[ns": arrow.int8()}),
            ),
            "map": arrow.array([[("j", 5)], [("k", 1)], None, []], arrow.map_(arrow.string(), took)),
            "coded": arrow.array([5, 1, None, 1], took).dictionary_encode(),
        }
    )[1:]
    assert written(table) == [
        {"list": [tick, None], "struct": {"a": [tick], "b[ns": 2}, "map": [("k", tick)], "coded": tick},
        {"list": None, "struct": None, "map": None, "coded": None},
        {"list": [], "struct": {"a": None, "b[ns": None}, "map": [], "coded": tick},
    ]
    for name in "list", "struct":
        with pytest.raises(ValueError, match=rf'column "{name}" has nanoseconds .* frame.to_arrow\(\)'):
            written(polars.from_arrow(table.select([name])))
    whole = polars.Series("list", [[1000]]).cast(polars.List(polars.Duration("ns")))
    assert written(whole.to_frame()) == [{"list": [timedelta(microseconds=1)]}]


def test_the_columns_of_pandas_are_not_brought_to_one_type():
    frame = pandas.DataFrame(
        {
            "id": [2**53 + 1, 2],
            "ratio": [0.5, math.nan],
            "code": pandas.Series([2**53 + 1, None], dtype="Int64").astype("category"),
            "sparse": pandas.arrays.SparseArray([1.5, math.nan]),
            "tags": [["a"], pandas.NA],
        }
    )
    assert typed(written(frame)) == typed(
        [
            {"id": 2**53 + 1, "ratio": 0.5, "code": 2**53 + 1, "sparse": 1.5, "tags": ["a"]},
            {"id": 2, "ratio": None, "code": None, "sparse": None, "tags": None},
        ]
    )


def test_an_index_with_a_name_is_a_column_and_row_numbers_are_not():
    rows = [{"day": NOON, "shop": "a", "sold": 1}, {"day": NOON, "shop": "b", "sold": 2}]
    frame = pandas.DataFrame(rows)
    assert written(frame.groupby(["day", "shop"]).sum()) == rows
    assert written(frame.set_index("shop", drop=False)) == rows
    assert written(pandas.concat([frame, frame]).sort_values("sold").query("sold > 1")) == [rows[1]] * 2
    assert written(frame["shop"].value_counts().to_frame()) == [{"shop": x, "count": 1} for x in "ab"]
    assert written(pandas.DataFrame({"count": [5]})) == [{"count": 5}]
    assert written(frame[:0]) == written(pandas.DataFrame()) == []


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pandas.DataFrame({"sold": [1]}, index=[NOON]), "index holds values but has no name.*rename_axis"),
        (pandas.DataFrame({"sold": [1]}, index=["a"]), "index holds values but has no name"),
        (pandas.Series([5, 5, 7]).value_counts().to_frame(), "index holds values but has no name"),
        (pandas.DataFrame({"sold": [1, 2]}).groupby([-1, 1]).sum(), "index holds values but has no name"),
        (pandas.DataFrame({"sold": [1]}, index=pandas.array([7])), "index holds values but has no name"),
        (pandas.concat({2026: pandas.DataFrame({"sold": [1]})}), r"level 1 .* no name.*droplevel\(1\)"),
        (pandas.DataFrame({"a": [1]}).rename_axis("a"), '2 columns named "a"'),
        (pandas.DataFrame([[1, 2]], columns=["a", "a"]), '2 columns named "a"'),
        (arrow.table([[1], [2]], names=["a", "a"]), '2 columns named "a"'),
        (pandas.DataFrame([[1]]), "column named 0, which is not text"),
        (pandas.DataFrame({("a", "sum"): [1]}), r"column named \('a', 'sum'\)"),
        (polars.LazyFrame({"a": [1]}), r"collect\(\)"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_frame_that_rows_cannot_hold_is_refused_whole(frame, message):
    with Batcher(pytest.fail) as batcher, pytest.raises(ValueError, match=message) as caught:
        batcher.put_many(frame)
    assert caught.value.accepted == batcher.stats().accepted == 0


@AS_EACH_KIND
def test_a_long_frame_is_read_only_as_far_as_there_is_room(convert):
    frame = convert(arrow.table({"id": arrow.array(range(300_000))}))
    rows = []
    with ManualBatcher(rows.extend, capacity=4_500, overflow="reject") as batcher:
        tracemalloc.start()
        with pytest.raises(Full) as caught:
            batcher.put_many(frame)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert (caught.value.accepted, caught.value.item) == (4_500, {"id": 4_500})
    assert rows == [{"id": number} for number in range(4_500)]
    assert peak < 5_000_000  # the whole frame as dicts would take 60 MB


def test_a_frame_reaches_a_table_through_an_async_batcher(tmp_path):
    frame = pandas.DataFrame({"id": [1, 2], "score": pandas.array([2**60 + 1, None]), "name": [None, "b"]})

    async def load():
        async with AsyncBatcher(SQLite(tmp_path / "db", "t", create=True)) as batcher:
            await batcher.put_many(frame.set_index("id"))

    asyncio.run(load())
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        assert db.execute("SELECT * FROM t").fetchall() == [(1, 2**60 + 1, None), (2, None, "b")]
