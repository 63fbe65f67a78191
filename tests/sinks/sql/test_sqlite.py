import enum
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pytest

from forebay import BadItem, Batcher, Broken, Unavailable
from forebay.sinks import SQLite
from forebay.sinks.sql.sqlite import sink as sqlite_module
from tests.sinks.sql.databases import numbered


def columns(db):
    return [name for (name,) in db.sql("SELECT name FROM pragma_table_info('events')")]


class TestCreate:
    def test_values_keep_their_types(self, sqlite):
        values = ["007", 7, 1.0, "1e3", b"\0\xff", "a\0b", None, 2**63 - 1, float("inf"), ""]
        sqlite.sink(create=True)([{"v": value} for value in values])
        assert repr([v for (v,) in sqlite.rows(order="rowid")]) == repr(values)

    def test_other_types_become_exact_text_or_numbers(self, sqlite):
        class Level(enum.IntEnum):
            HIGH = 3

        class Name(str):
            pass

        pairs = [
            (Decimal("0.10000000000000000001"), "0.10000000000000000001"),
            ([Decimal("0.10000000000000000001"), 2**70], f"[0.10000000000000000001,{2**70}]"),
            (datetime(2024, 1, 2, tzinfo=UTC), "2024-01-02T00:00:00+00:00"),
            (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
            (bytearray(b"a"), b"a"),
            (Level.HIGH, 3),
            (Name("x"), "x"),
            (True, 1),
            ({1}, "[1]"),
        ]
        sqlite.sink(create=True)([{"v": value} for value, _ in pairs])
        assert sqlite.rows(order="rowid") == [(stored,) for _, stored in pairs]

    def test_columns_are_added_as_keys_appear_even_by_another_writer(self, sqlite):
        one, other = sqlite.sink(create=True), sqlite.sink(create=True)
        one([{"a": 1}, {}, {"": 2}])
        other([{"rowid": 3}])
        one([{"rowid": 4, 'x"y': 5}])
        assert columns(sqlite) == ["a", "", "rowid", 'x"y']
        assert sqlite.rows(order="_rowid_") == [
            (1, None, None, None),
            (None, None, None, None),
            (None, 2, None, None),
            (None, None, 3, None),
            (None, None, 4, 5),
        ]

    def test_keys_that_differ_in_ascii_case_share_a_column_but_not_a_row(self, sqlite):
        sink = sqlite.sink(create=True)
        sink([{"id": 1, "é": 1, "É": 2}, {"ID": 2}])
        with pytest.raises(BadItem, match="differ only in case"):
            sink([{"name": 1, "Name": 2}])
        assert (columns(sqlite), sqlite.ids()) == (["id", "é", "É"], [1, 2])

    @pytest.mark.parametrize(
        "bad",
        [
            {"x": float("nan")},
            {"x": "\ud800"},
            {"x\0": 1},
            {"\ud800": 1},
            {1: 1},
            {f"c{n}": 1 for n in range(33_000)},
        ],
    )
    def test_a_bad_row_leaves_no_column_behind(self, sqlite, bad):
        with Batcher(sqlite.sink(create=True), max_wait=60) as batcher:
            batcher.put_many([bad, {"id": 1}, bad, {"id": 2, "n": 2}])
        assert (batcher.stats().dead, columns(sqlite), sqlite.ids()) == (2, ["id", "n"], [1, 2])

    def test_an_empty_row_cannot_make_the_table(self, sqlite):
        with pytest.raises(BadItem, match="no keys"):
            sqlite.sink(create=True)([{}])

    def test_key_makes_a_unique_index_and_must_be_given(self, sqlite):
        for n in range(2):
            sink = sqlite.sink(create=True, key=("a", "b"), on_conflict="update")
            sink([{"a": 1, "b": 1, "n": n}, {"a": 1, "b": 2, "n": n}])
        with pytest.raises(BadItem, match='no value for "b", which key= names'):
            sink([{"a": 1, "n": 9}])
        assert sqlite.rows(order="b") == [(1, 1, 1), (1, 2, 1)]
        assert len(sqlite.sql("PRAGMA index_list(events)")) == 1

    def test_key_on_a_table_that_already_repeats_it_is_broken(self, sqlite):
        sqlite.sink(create=True)([{"id": 1}, {"id": 1}])
        with pytest.raises(Broken, match="remove the repeats"):
            sqlite.sink(create=True, key="id")([{"id": 2}])

    def test_a_table_that_was_dropped_takes_the_same_items_again(self, sqlite):
        sink = sqlite.sink(create=True)
        for _ in range(2):
            sink(numbered([1, 2]))
            sink(numbered([1, 2]))
            assert sqlite.ids() == [1, 2]
            sqlite.sql("DROP TABLE events")

    def test_only_a_new_file_is_put_in_wal_mode(self, sqlite, tmp_path):
        sqlite.sink(create=True)([{"id": 1}])
        assert sqlite.sql("PRAGMA journal_mode") == [("wal",)]
        sqlite.path = tmp_path / "a b?#%41.db"
        sqlite.create("id")
        sqlite.sink(create=True)([{"id": 1}])
        assert (sqlite.sql("PRAGMA journal_mode"), sqlite.ids()) == ([("delete",)], [1])


def test_a_missing_file_is_broken_and_is_not_made(sqlite):
    with pytest.raises(Broken, match="pass create=True"):
        sqlite.sink()([{"id": 1}])
    assert not sqlite.path.exists()


def test_a_file_that_is_no_database_is_broken_and_is_left_alone(sqlite):
    sqlite.path.write_text("notes\n" * 100)
    with pytest.raises(Broken, match="not a database"):
        sqlite.sink(create=True)([{"id": 1}])
    assert sqlite.path.read_text() == "notes\n" * 100


def test_rows_never_go_into_a_deleted_file(sqlite):
    sink = sqlite.sink(create=True)
    sink([{"id": 1}])
    for file in sqlite.path.parent.glob("app.db*"):
        file.unlink()
    sink([{"id": 2}])
    assert sqlite.ids() == [2]


@pytest.mark.parametrize("path", ["", ":memory:", "sqlite:///app.db", None])
def test_a_path_that_is_no_file_is_refused(path):
    with pytest.raises(ValueError, match="path of a file"):
        SQLite(path, "events")


def test_a_relative_path_does_not_follow_chdir(sqlite, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(SQLite("app.db", "events", create=True)) as sink:
        monkeypatch.chdir(tmp_path.parent)
        sink([{"id": 1}])
    assert sqlite.ids() == [1]


@pytest.mark.parametrize("locking", ["BEGIN IMMEDIATE", "BEGIN; SELECT * FROM events"])
def test_a_locked_file_is_an_outage_with_a_known_outcome(sqlite, monkeypatch, locking):
    monkeypatch.setattr(sqlite_module, "BUSY_SECONDS", 0)
    sqlite.create("id")
    sink = sqlite.sink()
    with closing(sqlite3.connect(sqlite.path)) as other:
        other.executescript(locking)
        with pytest.raises(Unavailable, match="locked") as caught:
            sink([{"id": 1}])
    sink([{"id": 1}])
    assert (caught.value.maybe_written, sqlite.ids()) == (False, [1])


@pytest.mark.parametrize(
    ("definition", "bad"),
    [
        ("(id INT) STRICT", "abc"),
        ("(id INTEGER PRIMARY KEY)", "abc"),
        ("(id REFERENCES parents)", 2),
        ("(id REFERENCES parents DEFERRABLE INITIALLY DEFERRED)", 2),
        ("(id, a AS (json_extract(id, '$.a')) STORED)", "{"),
    ],
)
def test_what_the_table_refuses_is_a_bad_item_and_the_next_batch_works(sqlite, definition, bad):
    sqlite.sql("CREATE TABLE parents (id PRIMARY KEY)")
    sqlite.sql("INSERT INTO parents VALUES (1)")
    sqlite.sql(f"CREATE TABLE events {definition}")
    sink = sqlite.sink()
    with pytest.raises(BadItem):
        sink([{"id": 1}, {"id": bad}])
    sink([{"id": 1}])
    assert sqlite.ids() == [1]


def test_a_float_keeps_every_digit_as_text(sqlite):
    sqlite.create("id TEXT")
    sqlite.sink()([{"id": 1767225600.1234567}])
    assert sqlite.ids() == ["1767225600.1234567"]


def test_an_integer_past_64_bits_names_its_column(sqlite):
    sqlite.create("id INT, big BIGINT")
    with pytest.raises(BadItem, match='column "big" cannot hold a number outside'):
        sqlite.sink()([{"id": 1, "big": 2**64}])


def test_a_deleted_file_has_no_records(sqlite):
    sink = sqlite.sink(create=True)
    sink(numbered([1]))
    for file in sqlite.path.parent.glob("app.db*"):
        file.unlink()
    assert sink.recorded_streams(["s"]) == set()


def test_a_declared_type_keeps_its_affinity(sqlite):
    sqlite.create("id INT")
    sqlite.sink()([{"id": "007"}])
    assert sqlite.ids() == [7]
