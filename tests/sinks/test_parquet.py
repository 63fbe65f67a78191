"""Parquet objects keep one schema, and hold each value exactly or refuse its row."""

import math
import tempfile
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forebay import Batch
from forebay.errors import Broken, Refusal, Unavailable
from forebay.sinks import Files
from forebay.sinks.files.store import Store
from tests import needs

needs.module("fsspec")
pa = needs.module("pyarrow")
parquet = needs.module("pyarrow.parquet")

NOW = datetime(2026, 3, 2, 9, 14, 7, 123456)


@dataclass
class Point:
    x: int


def put(folder, rows, **options):
    """Write one batch with a new sink, and give the rows of its object and the places of those refused."""
    outcomes = Files(folder, format="parquet", **options)(rows)
    (path,) = {each for each in outcomes if isinstance(each, str)}
    refused = [place for place, each in enumerate(outcomes) if isinstance(each, Refusal)]
    return parquet.ParquetFile(path).read().to_pylist(), refused


def test_values_come_back_as_they_were_put(tmp_path):
    row = {
        "bool": True,
        "int": 2**63 - 1,
        "float": 0.1,
        "decimal": Decimal("12345678.123456789"),
        "text": "naïve\0",
        "bytes": b"\xff",
        "naive": NOW,
        "aware": NOW.replace(tzinfo=UTC),
        "date": NOW.date(),
        "time": NOW.time(),
        "duration": timedelta(days=-1, microseconds=1),
        "none": None,
        "empty": [],
        "nested": {"tags": ["a", None], "points": [{"x": 1}]},
    }
    assert put(tmp_path, [row]) == ([row], [])
    assert put(tmp_path, [row]) == ([row], [])  # now by the schema that was read back


def test_a_row_read_from_json_fits_the_schema_of_its_python_values(tmp_path):
    row = {"at": NOW.replace(tzinfo=UTC), "days": [NOW.date()], "price": Decimal("1.5"), "in": {"f": 0.1}}
    put(tmp_path, [row])
    exported = {
        "at": "2026-03-02T14:44:07.123456+05:30",
        "days": ["2026-03-02"],
        "price": 1.5,
        "in": {"f": Decimal("0.10000000000000001")},
    }
    altered = [
        {"at": "2026-03-02T09:14:07"},
        {"at": "2026-03-02T09:14:07.123456789Z"},
        {"days": ["2026-03-02T09:14:07"]},
        {"price": 1e-30},
        {"in": {"f": Decimal("0.1234567890123456789")}},
    ]
    assert put(tmp_path, [exported, *altered]) == ([row], [1, 2, 3, 4, 5])


def test_other_values_become_their_nearest(tmp_path):
    pandas = needs.module("pandas")
    repeated_hour = datetime(2026, 11, 1, 1, 30, fold=1, tzinfo=ZoneInfo("America/New_York"))
    row = {"a": UUID(int=1), "b": (Point(1),), "c": repeated_hour, "d": pandas.NaT, "e": {}, "f": math.nan}
    (stored,), _ = put(tmp_path, [row])
    assert math.isnan(stored.pop("f"))
    instant = datetime(2026, 11, 1, 6, 30, tzinfo=UTC)
    assert stored == {"a": str(UUID(int=1)), "b": [{"x": 1}], "c": instant, "d": None, "e": []}


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (1, "1"),
        (1, 1.5),
        (1, True),
        (1, 2**64),
        (1.5, True),
        (1.5, 2**53 + 1),
        (True, 1),
        ("a", b"a"),
        ("a", 1),
        (b"a", "a"),
        (NOW, 1701011200),
        (NOW, NOW.replace(tzinfo=UTC)),
        (NOW.replace(tzinfo=UTC), NOW),
        (date(2026, 3, 2), NOW),
        (time(9), time(9, tzinfo=UTC)),
        (timedelta(1), 5),
        (Decimal(1), Decimal("1e-30")),
        (["a"], "abc"),
        ([1], [1, 1.5]),
        ([1.5], [True]),
        ({"a": 1}, {"a": 1, "b": 2}),
        ({"a": 1}, [1]),
        ({"a": 1}, [["a", 1]]),
        ({"a": 1}, {1: 1}),
        ({}, {"a": 1}),
        ({}, [None]),
        ([1], [True]),
    ],
    ids=repr,
)
def test_a_value_that_its_column_would_alter_costs_its_row(tmp_path, usual, odd):
    first, _ = put(tmp_path, [{"v": usual}])
    assert put(tmp_path, [{"v": usual}, {"v": odd}, {"v": None}]) == ([*first, {"v": None}], [1])


KEYS = st.sampled_from(["a", "A", "", "a.b", "\0", "é\xa0", "\ud800"])
SCALARS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.decimals(), st.binary()),
    *(st.text(st.characters()), st.dates(), st.times(), st.timedeltas()),
    st.datetimes(timezones=st.sampled_from([None, UTC])),
)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=4)


def without_nulls(value):
    """A missing key comes back as None, and a map as a list of pairs."""
    if isinstance(value, list) and all(isinstance(each, tuple) for each in value):
        value = dict(value)
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [without_nulls(inner) for inner in value] if isinstance(value, list) else (value, value is True)


@settings(max_examples=60)
@given(st.lists(st.dictionaries(KEYS, VALUES), max_size=5))
def test_any_row_is_stored_exactly_or_refused(rows):
    rows = [*rows, {"id": 1}]
    with tempfile.TemporaryDirectory() as folder:
        stored, refused = put(folder, rows)
    kept = [row for place, row in enumerate(rows) if place not in refused]
    assert without_nulls(stored) == without_nulls(kept)


def test_most_rows_decide_the_schema_and_numbers_widen_only_without_loss(tmp_path):
    rows = [{"a": "odd"}, {"a": 1, "b": 1, "c": 2**60 + 1}, {"a": 2, "b": 1.5, "c": 1}, {"c": 0.5}]
    assert put(tmp_path, rows) == (rows[1:3], [0, 3])


def test_keys_that_are_data_do_not_become_columns_without_end(tmp_path):
    stored, _ = put(tmp_path / "nested", [{"by_user": {f"user{n}": n}} for n in range(300)])
    assert stored[7] == {"by_user": [("user7", 7)]}
    stored, refused = put(tmp_path / "flat", [{"id": n, f"user{n}": n} for n in range(1010)])
    assert (len(stored[0]), len(refused)) == (1000, 11)


def test_a_row_that_is_too_deep_or_empty_is_refused(tmp_path):
    loop = {}
    loop["self"] = loop
    assert put(tmp_path, [loop, {}, {"id": 1}]) == ([{"id": 1}], [0, 1])


def test_an_unknown_key_is_refused_and_a_missing_one_is_null(tmp_path):
    sink = Files(tmp_path, format="parquet")
    sink([{"id": 1, "note": "a"}])
    path, refusal = sink([{"id": 2}, {"id": 3, "plan": "pro"}])
    assert parquet.read_table(path).to_pylist() == [{"id": 2, "note": None}]
    assert refusal.detail == "plan"
    with pytest.raises(Refusal, match='column "id"'):
        sink([{"id": "four"}])
    assert len(list(tmp_path.iterdir())) == 2


def test_the_users_schema_rules(tmp_path):
    fields = [pa.field("id", pa.int8(), nullable=False), ("x", pa.float32()), ("at", pa.timestamp("ms"))]
    rows = [{"id": 1, "x": 0.1}, {"id": 300}, {"x": 1.0}, {"id": 2, "x": 1e300}, {"id": 3, "at": NOW}]
    stored, refused = put(tmp_path, rows, schema=pa.schema(fields))
    assert (stored, refused) == ([{"id": 1, "x": pytest.approx(0.1), "at": None}], [1, 2, 3, 4])


def test_the_schema_is_shared_across_keys_and_dates_but_not_with_a_neighbour(tmp_path):
    def names(dataset, key, row):
        (path,) = Files(tmp_path / "[x]/{date:%Y/%m}/k={key}" / dataset, format="parquet")(
            Batch([row], key=key)
        )
        return parquet.read_schema(path).names

    assert names("events", "a", {"id": 1, "note": "a"}) == ["id", "note"]
    assert names("orders", "z", {"sum": 1}) == ["sum"]
    assert names("events", "b", {"id": 2}) == ["id", "note"]


def test_two_writers_that_find_the_folder_empty_end_with_one_schema(tmp_path, monkeypatch):
    put_object = Store.put

    def lose_the_race(store, path, data):
        monkeypatch.undo()
        Files(tmp_path, format="parquet")([{"id": 1, "note": "a"}])
        put_object(store, path, data)

    monkeypatch.setattr(Store, "put", lose_the_race)
    sink, batch = Files(tmp_path, format="parquet"), Batch([{"id": 2}])
    with pytest.raises(Unavailable, match="another writer"):
        sink(batch)
    assert len(list(tmp_path.iterdir())) == 1
    sink(batch)
    assert [parquet.read_schema(path).names for path in tmp_path.iterdir()] == [["id", "note"]] * 2


def test_a_file_that_only_looks_like_parquet_is_broken(tmp_path):
    (tmp_path / "old.parquet").write_text("id\n1\n")
    with pytest.raises(Broken, match="not Parquet"):
        put(tmp_path, [{"id": 1}])
