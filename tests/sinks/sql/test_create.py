"""`create=True` on the servers. SQLite's own tests are in test_sqlite.py."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, time
from decimal import Decimal
from threading import Barrier
from uuid import UUID

import pytest

from forebay import BadItem, Batcher, Broken
from tests.sinks.sql.databases import PostgresDatabase, kinds_of, numbered


def test_each_value_gets_a_type_that_gives_it_back(remote):
    row = {
        "id": 2**62,
        "huge": 10**30,
        "ratio": 0.1 + 0.2,
        "price": Decimal("12345678.123456789"),
        "zip": "007",
        "ok": True,
        "blob": b"\0\xff",
        "day": date(2026, 3, 2),
        "naive": datetime(2026, 3, 2, 9, 14, 7, 5),
        "nothing": None,
    }
    sink = remote.sink(create=True)
    sink(
        [
            row
            | {"at": datetime(2050, 1, 1, tzinfo=UTC), "data": {"a": [1]}, "uuid": UUID(int=1), "t": time(9)}
        ]
    )
    [(*stored, at, data, uuid, clock)] = remote.rows()
    assert stored == list(row.values())
    assert (at if at.tzinfo else at.replace(tzinfo=UTC)) == datetime(2050, 1, 1, tzinfo=UTC)
    assert (json.loads(data) if isinstance(data, str) else data) == {"a": [1]}
    assert (str(uuid), str(clock).zfill(8)) == (str(UUID(int=1)), "09:00:00")
    assert kinds_of(sink)["zip"] == ("text", True)


@pytest.mark.parametrize(
    ("values", "stored"),
    [
        ([2**53 + 1, 1.5, 2**70], [2**53 + 1, Decimal("1.5"), 2**70]),
        ([0.1, Decimal("0.10000000000000001")], [Decimal("0.1"), Decimal("0.10000000000000001")]),
        ([7, "007"], ["7", "007"]),
        ([10, 2.5, "n/a", 3], ["10", "2.5", "n/a", "3"]),
        ([0.1 + 0.2, "x"], ["0.30000000000000004", "x"]),
        ([None, 5, 6.0], [None, 5, 6]),
        ([date(2026, 3, 2), "2026-03-03"], [date(2026, 3, 2), date(2026, 3, 3)]),
        ([date(2026, 3, 2), "soon"], ["2026-03-02", "soon"]),
    ],
)
@pytest.mark.parametrize("together", [False, True])
def test_a_column_is_widened_rather_than_a_value_altered(remote, values, stored, together):
    rows = [{"id": id, "v": value} for id, value in enumerate(values)]
    sinks = remote.sink(create=True), remote.sink(create=True)  # each must notice what the other did
    for turn, batch in enumerate([rows] if together else ([row] for row in rows)):
        sinks[turn % 2](batch)
    found = [value for (value,) in remote.rows("v", order="id")]
    assert [str(v) if together and isinstance(v, date) else v for v in stored] in (
        found,
        list(map(str, found)),
    )


def test_widening_to_text_spells_the_old_values_as_it_will_the_new(remote):
    moment = datetime(2026, 3, 2, 9, 14, tzinfo=UTC)
    row = {"k": moment.replace(tzinfo=None), "yes": True, "no": False, "t": time(9), "at": moment}
    sink = remote.sink(create=True, key="k", on_conflict="update", add="n")
    for each in row, dict.fromkeys(row, "x"), {"k": row["k"]}:
        sink([each | {"n": 1}])
    (*texts, at, n), _ = remote.rows()
    assert (texts, n) == (["2026-03-02T09:14:00", "true", "false", "09:00:00"], 2)
    assert datetime.fromisoformat(at) == moment


def test_a_user_who_may_not_lock_tables_can_widen(mariadb):
    mariadb.add_user("pw")
    mariadb.grant("CREATE, ALTER, SELECT, INSERT, UPDATE", "test.*")
    sink = mariadb.sink(url=mariadb.server.url_for("app:pw"), create=True)
    for value in True, "x":
        sink([{"v": value}])
    assert mariadb.rows() == [("true",), ("x",)]


def test_a_value_that_text_would_refuse_widens_nothing(remote):
    sink = remote.sink(create=True)
    sink([{"v": 7}])
    with pytest.raises(BadItem, match='column "v"'):
        sink([{"v": b"7"}])
    assert remote.rows() == [(7,)]


def test_a_tiny_float_survives_widening(remote):
    sink = remote.sink(create=True)
    for id, value in enumerate([1.25e-40, 2**60 + 1]):
        sink([{"id": id, "v": value}])
    assert [Decimal(v) for (v,) in remote.rows("v", order="id")] == [
        Decimal("1.25e-40"),
        2**60 + 1,
    ]


def test_a_column_that_someone_declared_is_never_altered(remote):
    remote.create("id INT")
    sink = remote.sink(create=True)
    sink([{"id": "007", "n": 1}])
    with pytest.raises(BadItem, match='column "id"'):
        sink([{"id": "abc"}])
    assert remote.rows() == [(7, 1)]


def test_an_example_decides_a_new_columns_type(db):
    sink = db.sink(create=True)
    sink.expect_columns({"zip": "", "n": 0.0})
    sink([{"zip": None, "n": 1}])
    sink([{"zip": 10001, "n": 0.1}])
    assert (db.rows(order="n"), kinds_of(sink)["zip"]) == ([("10001", 0.1), (None, 1)], ("text", True))


def test_the_key_is_unique_exact_and_required(db):
    sink = db.sink(create=True, key="name", on_conflict="update", add="n", newer="at")
    with pytest.raises(BadItem, match='no value for "name"'):
        sink([{"nmae": "a", "n": 1, "at": "2026-03-02T09:00:00Z"}])
    for at in "2026-03-02T09:00:00Z", "2026-03-02T09:00:00.5Z", "2026-03-02T12:00:00+05:30":
        sink([{"name": name, "n": "1", "at": at} for name in ("a", "A", "a ")])
    assert sorted(db.rows("name, n")) == [("A", 3), ("a", 3), ("a ", 3)]


@pytest.mark.parametrize(
    "times",
    [
        ["2026-01-01", "2026-01-01T10:00:00Z", "2026-01-01 11:00"],
        ["02/Mar/2026:09:14:07 +0530", "02/Mar/2026:09:00:00 +0000", "01/Apr/2026:00:00:00 +0000"],
    ],
)
@pytest.mark.parametrize("together", [False, True])
def test_the_column_for_newer_orders_times_however_they_are_spelt(db, times, together):
    sink = db.sink(create=True, key="id", on_conflict="update", newer="at")
    rows = [{"id": 1, "at": times[place], "place": place} for place in (0, 2, 1)]
    for batch in [rows] if together else ([row] for row in rows):
        sink(batch)
    assert db.rows("place") == [(2,)]


def test_a_misspelt_add_is_refused(db):
    with pytest.raises(BadItem, match="add= names"):
        db.sink(create=True, key="id", on_conflict="update", add="cuont")([{"id": 1, "count": 1}])


def test_a_key_is_made_unique_in_a_table_that_exists(remote):
    remote.create("id INT, n INT")
    remote.sink()([{"id": 1, "n": 1}, {"id": 1, "n": 2}])
    sink = remote.sink(create=True, key="id", on_conflict="update")
    with pytest.raises(Broken, match="remove the repeats"):
        sink([{"id": 1, "n": 3}])
    remote.sql("DELETE FROM events WHERE n = 2")
    sink([{"id": 1, "n": 3}])
    assert remote.rows() == [(1, 3)]


def test_with_an_extra_column_only_the_first_batch_makes_columns(db):
    sink = db.sink(create=True, extra_column="rest")
    sink([{"id": 1}])
    sink([{"id": 2, "n": 2}])
    [first, (_, rest)] = db.rows()
    assert (first, json.loads(rest) if isinstance(rest, str) else rest) == ((1, None), {"n": 2})


def test_a_key_that_can_name_no_column_costs_only_its_row(remote):
    bad = ["", "a\0", "\ud800", 1, "xmin" if isinstance(remote, PostgresDatabase) else "🌊"]
    with Batcher(remote.sink(create=True)) as batcher:
        for id, key in enumerate(bad):
            batcher.put_many([{"id": -1, key: 1}, {"id": id, "It's \"a` %s": id}])
    assert (batcher.stats().dead, remote.rows()) == (len(bad), [(id, id) for id in range(len(bad))])


def test_long_keys_that_begin_alike_get_columns_of_their_own(remote):
    key, first, second = ("é" * 70 + end for end in "kab")
    for row in {key: 1, first: 1}, {key: 1, "é" * 70 + "A": 2, second: "x"}:
        remote.sink(create=True, key=key, on_conflict="update", add=first)([row])
    assert remote.rows() == [(1, 3, "x")]


def test_a_table_that_was_dropped_takes_the_same_items_again(remote):
    sink = remote.sink(create=True)
    for _ in range(2):
        sink(numbered([1, 2]))
        sink(numbered([1, 2]))
        assert remote.ids() == [1, 2]
        remote.sql("DROP TABLE events")


def test_several_writers_make_and_widen_one_table(db):
    start, values = Barrier(4), [1, 2.5, "x"]

    def work(writer):
        with Batcher(db.sink(create=True), batch_size=1) as batcher:
            start.wait()
            for turn, value in enumerate(values):
                batcher.put({"id": writer * 3 + turn, "v": value, f"own{writer}": 1, f"shared{turn}": 1})
        return batcher.stats().dead

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [0] * 4
    assert [(id, str(v)) for id, v in db.rows("id, v")] == list(enumerate(["1", "2.5", "x"] * 4))
