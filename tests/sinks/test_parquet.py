"""Parquet objects hold each value exactly or refuse its row, and a folder of them reads back whole."""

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
from forebay.values import as_text
from tests import needs

needs.module("fsspec")
pa = needs.module("pyarrow")
duckdb = needs.module("duckdb")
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


def schema_of(folder):
    (path,) = folder.iterdir()
    return parquet.read_schema(path)


def read_whole(folder, columns="*"):
    query = f"SELECT {columns} FROM read_parquet('{folder}/*.parquet', union_by_name = true) ORDER BY id"
    return duckdb.connect().execute(query).fetchall()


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
    assert put(tmp_path, [exported, *altered], schema=schema_of(tmp_path)) == ([row], [1, 2, 3, 4, 5])
    assert put(tmp_path, [exported]) == ([row], [])


def test_other_values_become_their_nearest(tmp_path):
    pandas = needs.module("pandas")
    repeated_hour = datetime(2026, 11, 1, 1, 30, fold=1, tzinfo=ZoneInfo("America/New_York"))
    row = {"a": UUID(int=1), "b": (Point(1),), "c": repeated_hour, "d": pandas.NaT, "e": {}, "f": math.nan}
    (stored,), _ = put(tmp_path, [row])
    assert math.isnan(stored.pop("f"))
    instant = datetime(2026, 11, 1, 6, 30, tzinfo=UTC)
    assert stored == {"a": str(UUID(int=1)), "b": [{"x": 1}], "c": instant}


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (1, "one"),
        (1, 1.5),
        (1, 2**64),
        (1.5, 2**53 + 1),
        (True, 2),
        ("a", b"a"),
        (NOW, 1701011200),
        (NOW, NOW.replace(tzinfo=UTC)),
        (NOW.replace(tzinfo=UTC), NOW),
        (date(2026, 3, 2), NOW),
        (time(9), time(9, tzinfo=UTC)),
        (timedelta(1), "soon"),
        (Decimal(1), Decimal("1e-30")),
        (["a"], "abc"),
        ([1], [1, 1.5]),
        ({"a": 1}, {"a": 1, "b": 2}),
        ({"a": 1}, [1]),
        ({"a": 1}, [["a", 1]]),
        ({"a": 1}, {1: 1}),
        ([], [1]),
    ],
    ids=repr,
)
def test_a_value_that_a_declared_column_would_alter_costs_its_row(tmp_path, usual, odd):
    first, _ = put(tmp_path, [{"v": usual}])
    rows = [{"v": usual}, {"v": odd}, {"v": None}]
    assert put(tmp_path, rows, schema=schema_of(tmp_path)) == ([*first, {"v": None}], [1])


@pytest.mark.parametrize(
    ("values", "read_back"),
    [
        ([94110, "02134", 7], ["94110", "02134", "7"]),
        ([2**63 - 1, 1.5], [2**63 - 1, Decimal("1.5")]),
        ([1, 1e-30], ["1", "1e-30"]),
        ([1, True], ["1", "true"]),
        ([True, 2], ["true", "2"]),
        ([1.5, 2**53 + 1], ["1.5", str(2**53 + 1)]),
        ([1.5, Decimal("0.1234567890123456789")], ["1.5", "0.1234567890123456789"]),
        ([Decimal("5.55111512312578270E-17")], ["5.55111512312578270E-17"]),
        ([0.5, Decimal("-Infinity")], [0.5, -math.inf]),
        ([0.5, Decimal("sNaN")], ["0.5", "sNaN"]),
        ([1.5, 2, Decimal("0.10000000000000001")], [1.5, 2.0, 0.1]),
        ([NOW.date(), NOW], ["2026-03-02", NOW.isoformat()]),
        ([NOW, "2026-03-02T09:14:07.123456789"], [str(NOW), "2026-03-02T09:14:07.123456789"]),
        ([1, {"a": 1}], ["1", '{"a":1}']),
        ([None, 5], [None, 5]),
        ([[], [{"a": 1}]], [[], [{"a": 1}]]),
        ([{}, {"a": None}, {"a": [1]}], [None, {"a": None}, {"a": [1]}]),
        ([[1], ["a"]], [["1"], ["a"]]),
        ([{"a": 1}, {"b": True}], [{"a": 1, "b": None}, {"a": None, "b": True}]),
    ],
    ids=repr,
)
def test_a_column_is_widened_so_that_every_runs_objects_read_back_together(tmp_path, values, read_back):
    for id, value in enumerate(values):
        assert put(tmp_path, [{"id": id, "v": value}])[1] == []
    assert [value for (value,) in read_whole(tmp_path, "v")] == read_back


@pytest.mark.parametrize(
    ("usual", "odd"), [([1], "a"), ({"a": 1}, 5), ([1], {"a": 1}), ("a", b"a")], ids=repr
)
def test_a_value_that_no_reader_could_join_with_its_column_costs_its_row(tmp_path, usual, odd):
    put(tmp_path, [{"id": 0, "v": usual}])
    assert put(tmp_path, [{"id": 1, "v": usual}, {"id": 2, "v": odd}])[1] == [1]
    assert read_whole(tmp_path) == [(0, usual), (1, usual)]


def test_a_new_writer_takes_the_widest_schema_among_many_runs(tmp_path):
    for id in range(40):
        put(tmp_path, [{"id": id, "zip": "007" if id == 39 else 7}])
    assert put(tmp_path, [{"id": 40, "zip": 7}]) == ([{"id": 40, "zip": "7"}], [])


def test_types_declare_new_columns_for_later_runs_too(tmp_path):
    types = {"zip": "text", "n": "integer", "at": "timestamp", "doc": "json"}
    row = {"zip": 7, "n": "007", "at": "2026-03-02T09:00:00Z", "doc": "a"}
    stored = {"zip": "7", "n": 7, "at": datetime(2026, 3, 2, 9, tzinfo=UTC), "doc": '"a"'}
    assert put(tmp_path, [row], types=types) == ([stored], [])
    assert put(tmp_path, [row, {"n": "many"}]) == ([stored], [1])
    with pytest.raises(ValueError, match="choose from text, integer"):
        Files(tmp_path, format="parquet", types={"n": "int"})


KEYS = st.sampled_from(["a", "A", "", "a.b", "\0", "é\xa0", "\ud800"])
SCALARS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.decimals(), st.binary()),
    *(st.text(st.characters()), st.dates(), st.times(), st.timedeltas()),
    st.datetimes(timezones=st.sampled_from([None, UTC])),
)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=4)


def is_same(found, put):
    """A missing key comes back as None. In a column of text, any value comes back as its text."""
    if type(found) is str:
        return found == as_text(put)
    if isinstance(put, dict):
        found = found or {}
        return all(is_same(found.get(key), put.get(key)) for key in found | put)
    if isinstance(put, list):
        return len(found) == len(put) and all(map(is_same, found, put))
    if type(found) in (float, Decimal) and found != put:
        return Decimal(str(found)) == Decimal(str(put))
    return found == put and (found is True) == (put is True)


@settings(max_examples=60)
@given(st.lists(st.dictionaries(KEYS, VALUES), max_size=5))
def test_any_row_is_stored_exactly_or_refused(rows):
    rows = [*rows, {"id": 1}]
    with tempfile.TemporaryDirectory() as folder:
        stored, refused = put(folder, rows)
    kept = [row for place, row in enumerate(rows) if place not in refused]
    assert is_same(stored, kept)


def test_a_new_column_gets_one_type_from_all_its_values(tmp_path):
    rows = [{"a": "odd", "b": 1, "c": 2**60 + 1}, {"a": 1, "b": 1.5, "c": 0.5}]
    stored = [{"a": "odd", "b": 1.0, "c": 2**60 + 1}, {"a": "1", "b": 1.5, "c": Decimal("0.5")}]
    assert put(tmp_path, rows) == (stored, [])


def test_keys_that_are_data_do_not_become_columns_without_end(tmp_path):
    stored, _ = put(tmp_path / "nested", [{"by_user": {f"user{n}": n}} for n in range(300)])
    assert stored[7] == {"by_user": [("user7", 7)]}
    stored, refused = put(tmp_path / "flat", [{"id": n, f"user{n}": n} for n in range(1010)])
    assert (len(stored[0]), len(refused)) == (1000, 11)


def test_a_row_that_is_too_deep_or_empty_is_refused(tmp_path):
    loop = {}
    loop["self"] = loop
    assert put(tmp_path, [loop, {}, {"id": 1}]) == ([{"id": 1}], [0, 1])


def test_a_new_key_adds_a_column_once_it_has_a_value(tmp_path):
    sink = Files(tmp_path, format="parquet")
    sink([{"note": None}])
    (first,) = sink([{"id": 1, "note": "a", "plan": None}])
    (second, _) = sink([{"id": 2}, {"id": 3, "plan": 5}])
    assert parquet.read_schema(first).names == ["id", "note"]
    assert parquet.read_schema(second).names == ["id", "note", "plan"]
    found = read_whole(tmp_path, "id, note, plan")
    assert found == [(1, "a", None), (2, None, None), (3, None, 5), (None, None, None)]


def test_a_key_that_the_users_schema_lacks_is_refused_and_a_missing_one_is_null(tmp_path):
    sink = Files(tmp_path, format="parquet", schema=pa.schema({"id": pa.int64(), "note": pa.string()}))
    path, refusal = sink([{"id": 2}, {"id": 3, "plan": "pro"}])
    assert parquet.read_table(path).to_pylist() == [{"id": 2, "note": None}]
    assert refusal.detail == "plan"
    with pytest.raises(Refusal, match='column "id"'):
        sink([{"id": "four"}])
    assert len(list(tmp_path.iterdir())) == 1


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


def test_two_writers_that_make_one_column_at_once_end_with_one_type(tmp_path, monkeypatch):
    put_object = Store.put

    def lose_the_race(store, path, data):
        monkeypatch.undo()
        Files(tmp_path, format="parquet")([{"id": "a", "note": "a"}])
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
