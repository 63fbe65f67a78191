"""What all three SQL sinks do with rows."""

import enum
import json
import pickle
import traceback
from dataclasses import dataclass
from types import MappingProxyType

import pytest

from forebay import BadItem, Batch, Batcher, Broken, Span
from forebay.sinks import from_url
from forebay.testing import check_sink
from tests.sinks.sql.databases import kinds_of


def test_it_conforms(db):
    db.create(f"place {db.serial}, id INT, text TEXT")

    def read():
        return [{"id": id, "text": text} for id, text in db.rows("id, text", order="place")]

    check_sink(db.sink, read, deduplicates="items")


def test_a_missing_key_takes_the_default_none_is_null_and_order_holds(db):
    db.create(f"id {db.serial}, plan VARCHAR(9) DEFAULT 'free', note TEXT")
    db.sink()([{"plan": "pro"}, {"note": "a"}, {"plan": None}, {}, {"note": "b", "plan": "pro"}])
    db.sink()([{}, {}])
    assert db.rows("plan, note", order="id") == [
        ("pro", None),
        ("free", "a"),
        (None, None),
        ("free", None),
        ("pro", "b"),
        ("free", None),
        ("free", None),
    ]


def test_a_serial_column_may_be_given_by_some_rows_only(db):
    db.create(f"id {db.serial}, n INT")
    db.sink()([{"n": 1}, {"id": 0, "n": 2}, {"id": 50, "n": 3}])
    assert db.rows() == [(0, 2), (1, 1), (50, 3)]


def test_a_default_added_since_the_last_batch_is_used(db):
    db.create("id INT, n INT")
    sink = db.sink()
    sink([{"id": 1}, {"id": 2, "n": 2}])
    db.sql("ALTER TABLE events DROP COLUMN n")
    db.sql("ALTER TABLE events ADD COLUMN n INT DEFAULT 7")
    sink([{"id": 3}, {"id": 4, "n": 4}])
    assert db.rows()[2:] == [(3, 7), (4, 4)]


def test_a_key_with_no_column_is_a_bad_item_until_the_column_is_added(db):
    db.create("id INT")
    sink, batch = db.sink(), [{"id": 1}, {"id": 2, "plan": "pro"}]
    sink([{"id": 0}])
    with pytest.raises(BadItem, match='table "events" has no column "plan"; add it'):
        sink(batch)
    db.sql("ALTER TABLE events ADD COLUMN plan TEXT")
    sink(batch)
    assert db.rows() == [(0, None), (1, None), (2, "pro")]


def test_every_key_with_no_column_is_named(db):
    db.create("id INT")
    with pytest.raises(BadItem, match=", ".join(f'"k{n}"' for n in range(16))):
        db.sink()([{"id": 1} | {f"k{n}": n for n in range(16)}])


def test_keys_with_no_column_can_be_dropped_or_kept_in_one(db):
    db.create("id INT, payload TEXT")
    rows = [{"id": 1, "a": [1], "b": None}, {"id": 2}, {"id": 3, "payload": {"a": 1}, "c": 2}]
    db.sink(extra_column="payload")(rows)
    db.sink(extra="ignore")([{"id": 4, "a": object()}])
    with pytest.raises(BadItem, match="cannot be merged"):
        db.sink(extra_column="payload")([{"id": 5, "payload": {"a": 1}, "a": 2}])
    assert db.rows() == [(1, '{"a":[1],"b":null}'), (2, None), (3, '{"a":1,"c":2}'), (4, None)]
    assert rows[0] == {"id": 1, "a": [1], "b": None}


def test_a_column_added_under_a_running_writer_gets_its_key(db):
    db.create("id INT")
    sink = db.sink(extra="ignore")
    for id in range(4):
        sink(Batch([{"id": id, "n": id}], spans=[Span("s", id, id)]))
    db.sql("ALTER TABLE events ADD COLUMN n INT")
    sink(Batch([{"id": 4, "n": 4}], spans=[Span("s", 4, 4)]))
    assert db.rows()[3:] == [(3, None), (4, 4)]


@pytest.mark.parametrize(
    "options",
    [
        {"key": "idd"},
        {"key": "idd", "create": True},
        {"key": "id", "add": "nn"},
        {"key": "id", "newer": "nn"},
        {"key": "id", "extra_column": "nn"},
    ],
)
def test_a_misspelt_column_in_an_option_is_broken(db, options):
    db.create("id INT PRIMARY KEY, n INT")
    with pytest.raises(Broken, match="has no such column"):
        db.sink(on_conflict="update", **options).open()


def test_what_a_loader_asks(db):
    db.create("id BIGINT NOT NULL, ok BOOLEAN, price DECIMAL(9, 2), day DATE, data JSON, note TEXT")
    sink = db.sink()
    kinds = {"ok": "boolean", "price": "decimal", "day": "date", "data": "json", "note": "text"}
    assert kinds_of(sink) == {"id": ("integer", False)} | {k: (v, True) for k, v in kinds.items()}
    assert sink.recorded_streams(["s"]) == set()
    sink(Batch([{"id": 1}], spans=[Span("s", 0, 0)]))
    assert (sink.recorded_streams(["s", "t"]), db.sink(ledger=False).recorded_streams(["s"])) == ({"s"}, None)
    db.sql("DROP TABLE events")
    assert (db.sink(create=True).recorded_streams(["s"]), db.sink(create=True).column_types()) == (set(), {})


def test_its_destination_makes_the_same_sink(db):
    sink = db.sink(key="id", on_conflict="update", add="n", ledger=False)
    options = json.loads(json.dumps(sink.destination))
    twin = from_url(options.pop("dest"), **options)
    assert (twin.name, twin.destination, twin.has_ledger) == (sink.name, sink.destination, False)
    assert (options["key"], options["add"], options["create"]) == (["id"], ["n"], False)


def test_any_mapping_or_dataclass_is_a_row_and_nested_values_are_json(db):
    class Plan(enum.Enum):
        PRO = "pro"

    @dataclass
    class Event:
        id: int
        data: object

    db.create("id INT, data TEXT")
    nested = [{"a": [1, None], "é": Event(0, Plan.PRO)}, [1], (), {}]
    db.sink()([Event(1, nested[0]), *(MappingProxyType({"id": 2, "data": each}) for each in nested[1:])])
    stored = [json.loads(data) for (data,) in db.rows("data", order="id")]
    assert stored[0] == {"a": [1, None], "é": {"id": 0, "data": "pro"}}
    assert sorted(stored[1:], key=repr) == [[1], [], {}]
    db.sink()([{"id": 3, "data": Plan.PRO}])
    assert db.rows()[-1] == (3, "pro")


CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize("on_conflict", ["error", "ignore", "update"])
def test_bad_rows_become_dead_letters_that_do_not_quote_them(db, on_conflict):
    db.create(
        "id INT PRIMARY KEY, n INT NOT NULL CHECK (n < 100), data TEXT, "
        "twice INT GENERATED ALWAYS AS (n * 2) STORED"
    )
    faults = [
        {"n": None},
        {"n": 31337},
        {"n": 2**64 + 31337},
        {"n": 10**5000},
        {"n": float("nan")},
        {"data": object()},
        {"data": "31337\ud800"},
        {"data": ["31337\ud800"]},
        {"data": {"a": float("inf")}},
        {"data": {31337: 1, "31337": 2}},
        {"data": CYCLE},
        {"twice": 31337},
        {31337: 1},
        {"a\0b": 1},
        {"\ud800": 1},
    ]
    bad = [{"id": -1, "n": 1} | fault for fault in faults] + [{"id": -1}]
    sink, letters = db.sink(key="id", on_conflict=on_conflict), []
    with Batcher(sink, dead_letters=letters.append) as batcher:
        for id, row in enumerate(bad):
            batcher.put_many([row, {"id": id, "n": 1}])
    assert db.ids() == list(range(len(bad)))
    assert [letter.cause for letter in letters] == ["bad_item"] * len(bad)
    for row in bad:
        with pytest.raises(BadItem) as caught:
            sink([row])
        assert "31337" not in "".join(traceback.format_exception(caught.value))


def test_names_stay_names(db):
    table, column = 'Odd "t` %s ?', "a\"b`c'); -- %s %(x)s ? {0} \\"

    def quote(name):
        return db.mark + name.replace(db.mark, db.mark * 2) + db.mark

    db.create(f"{quote('order')} INT PRIMARY KEY, {quote(column)} TEXT", quote(table))
    for options in {}, {"key": "order", "on_conflict": "update"}:
        with Batcher(db.sink(table, **options)) as batcher:
            batcher.write({"order": 1, column: column * (1 + len(options))})
    assert db.rows(table=quote(table)) == [(1, column * 3)]


def test_a_batch_past_the_limits_of_one_statement_is_still_atomic(db):
    names = [f"c{n}" for n in range(40)]
    db.create("id INT PRIMARY KEY, " + ", ".join(f"{name} TEXT" for name in names))
    rows = [{"id": id} | dict.fromkeys(names, "x" * 30) for id in range(1700)]
    sink = db.sink(key="id", on_conflict="ignore")
    with pytest.raises(BadItem):
        db.sink()([*rows, rows[0]])
    assert db.ids() == []
    sink(rows)
    assert db.ids() == list(range(1700))


class TestConflicts:
    @pytest.fixture(autouse=True)
    def table(self, db):
        db.create("id INT PRIMARY KEY, email VARCHAR(20) UNIQUE, plan VARCHAR(9) DEFAULT 'free', n INT")
        db.sink()([{"id": 1, "email": "a", "plan": "pro", "n": 1}])

    def test_error(self, db):
        with pytest.raises(BadItem):
            db.sink()([{"id": 2}, {"id": 1}])
        assert db.ids() == [1]

    @pytest.mark.parametrize("key", [None, "id"])
    def test_ignore_keeps_the_first(self, db, key):
        sink = db.sink(key=key, on_conflict="ignore")
        sink([{"id": 1, "n": 2}, {"id": 2, "n": 3}, {"id": 2, "n": 4}])
        assert (db.rows("id, n"), sink.ignored) == ([(1, 1), (2, 3)], 2)

    def test_update_sets_only_what_is_given_and_the_last_wins(self, db):
        db.sink(key="id", on_conflict="update")(
            [{"id": 1, "n": 2}, {"id": 2, "n": 3}, {"id": 2, "n": 4}, {"id": 2, "email": "b"}, {"id": 1}]
        )
        assert db.rows() == [(1, "a", "pro", 2), (2, "b", "free", 4)]

    def test_one_key_spelt_in_two_ways_blames_no_row(self, db):
        with Batcher(db.sink(key="id", on_conflict="update"), max_wait=60) as batcher:
            batcher.put_many([{"id": 2, "n": 1}, {"id": "02", "n": 2}])
        assert (batcher.stats().dead, db.rows("id, n")) == (0, [(1, 1), (2, 2)])

    @pytest.mark.parametrize("on_conflict", ["ignore", "update"])
    def test_a_clash_on_another_index_is_a_bad_item(self, db, on_conflict):
        with pytest.raises(BadItem):
            db.sink(key="id", on_conflict=on_conflict)([{"id": 2, "email": "a", "n": 9}])
        assert db.rows() == [(1, "a", "pro", 1)]

    def test_a_key_with_no_unique_index_is_broken(self, db):
        with pytest.raises(Broken, match="unique index"):
            db.sink(key="n", on_conflict="update")([{"id": 2, "n": 1}])

    def test_a_key_of_several_columns(self, db):
        db.create("a INT, b INT, n INT, UNIQUE (a, b)", "pairs")
        sink = db.sink("pairs", key=("b", "a"), on_conflict="update")
        sink([{"a": 1, "b": b, "n": n} for b, n in [(1, 1), (2, 2), (1, 3)]])
        assert db.rows(table="pairs", order="b") == [(1, 1, 3), (1, 2, 2)]


def test_a_used_sink_can_be_pickled_for_a_spawned_process(db):
    db.create("id INT")
    sink = db.sink()
    sink([{"id": 1}])
    twin = pickle.loads(pickle.dumps(sink))
    twin([{"id": 2}])
    twin.close()
    assert (twin.name, db.ids()) == (sink.name, [1, 2])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"table": ""}, "table"),
        ({"table": "forebay_ledger"}, "own table"),
        ({"on_conflict": "replace"}, "choose one of"),
        ({"on_conflict": "update"}, "pass key="),
        ({"add": "n"}, "applies to updates"),
        ({"key": "id", "on_conflict": "update", "add": "id"}, "different columns"),
        ({"extra": "ignore", "extra_column": "rest"}, "only one"),
        ({"key": 1}, "key"),
        ({"key": ("a", "a")}, "key"),
    ],
)
def test_options_are_checked_at_once(db, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        db.sink(**options)
