"""Upserts: the last row put wins, partial rows, `add`, `newer`, and retried letters."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from random import Random

import pytest

from forebay import BadItem, Batch, Batcher, Span
from forebay.model.batch import DEAD
from forebay.sinks.sql.keys import rank
from tests.sinks.sql.databases import MariaDBDatabase, PostgresDatabase, SQLiteDatabase


def upserter(db, **options):
    return db.sink(key="id", on_conflict="update", **options)


def apply(table, row, add=(), newer=None):
    """The rule, one row at a time."""
    current = table.setdefault(row["id"], dict.fromkeys(["id", "a", "n", "at"]))
    if newer and current[newer] is not None and row[newer] < current[newer]:
        row = {name: row[name] for name in add if name in row}
    for name, value in row.items():
        if name not in add or current[name] is None:
            current[name] = value
        elif value is not None:
            current[name] += value


@pytest.mark.parametrize("options", [{}, {"add": ("n",)}, {"newer": "at"}, {"add": ("n",), "newer": "at"}])
def test_a_batch_does_what_its_rows_would_do_one_by_one(db, options):
    db.create("id INT PRIMARY KEY, a VARCHAR(9), n INT, at INT")
    sink, random, model = upserter(db, **options), Random(1), {}
    for turn in range(12):
        rows = []
        for _ in range(30):
            row = {"id": random.randrange(turn + 3), "at": turn + random.randrange(8)}
            optional = {"a": random.choice(["x", "y", None]), "n": random.choice([-1, 2, 5, None])}
            rows.append(row | {k: v for k, v in optional.items() if turn % 2 or random.random() < 0.6})
            apply(model, rows[-1], **options)
        sink(rows)
        assert db.rows() == [tuple(model[id].values()) for id in sorted(model)]


def test_a_partial_row_updates_one_that_exists_and_cannot_make_one(db):
    db.create("id INT PRIMARY KEY, name VARCHAR(9) NOT NULL, n INT")
    sink = upserter(db)
    sink([{"id": 1, "name": "a", "n": 1}])
    sink([{"id": 2, "name": "b"}, {"id": 1, "n": 2}, {"id": 2, "n": 3}, {"id": 1}])
    with pytest.raises(BadItem, match='column "name"'):
        sink([{"id": 1, "n": 9}, {"id": 3, "n": 9}])
    assert db.rows() == [(1, "a", 2), (2, "b", 3)]


def test_a_check_applies_to_the_updated_row_and_not_to_the_amount(db):
    db.create("id INT PRIMARY KEY, stock INT CHECK (stock >= 0)")
    sink, letters = upserter(db, add="stock"), []
    with Batcher(sink, dead_letters=letters.append) as batcher:
        for rows in [(1, 5), (2, 5)], [(1, -2), (2, -1)], [(1, -4), (3, -1), (2, -1)]:
            batcher.put_many({"id": id, "stock": amount} for id, amount in rows)
            batcher.flush()
    assert db.rows() == [(1, 3), (2, 3)]
    assert [letter.item["id"] for letter in letters] == [1, 3]


def test_an_upsert_that_fails_at_commit_is_refused(postgres):
    postgres.create("id INT PRIMARY KEY, parent INT REFERENCES events DEFERRABLE INITIALLY DEFERRED")
    with pytest.raises(BadItem, match="foreign key"):
        upserter(postgres)([{"id": 1, "parent": 2}])


def test_an_amount_may_be_taken_from_an_unsigned_counter(mariadb):
    mariadb.create("id INT PRIMARY KEY, n INT UNSIGNED")
    sink = upserter(mariadb, add="n")
    for amount in 5, -2:
        sink([{"id": 1, "n": amount}])
    assert mariadb.rows() == [(1, 3)]


def test_sums_are_exact(db):
    money = "TEXT" if isinstance(db, SQLiteDatabase) else "DECIMAL(30, 2)"
    db.create(f"id INT PRIMARY KEY, n BIGINT, paid {money}")
    sink = upserter(db, add=("n", "paid"))
    sink(
        [{"id": 1, "n": 2**62, "paid": Decimal("12345678901234567890.10")}, {"id": 1, "n": "1", "paid": 0.2}]
    )
    for bad in {"n": 2**62}, {"n": "many"}, {"paid": float("nan")}:
        with pytest.raises(BadItem):
            sink([{"id": 1} | bad])
    [(n, paid)] = db.rows("n, paid")
    assert (n, Decimal(paid)) == (2**62 + 1, Decimal("12345678901234567890.30"))


def test_newer_compares_instants_however_they_are_spelt(db):
    kind = {PostgresDatabase: "TIMESTAMPTZ", MariaDBDatabase: "DATETIME(6)", SQLiteDatabase: "TEXT"}[type(db)]
    db.create(f"id INT PRIMARY KEY, at {kind}, n INT")
    sink, winners = upserter(db, newer="at"), []
    latest = datetime(2026, 3, 2, 9, tzinfo=UTC) + timedelta(microseconds=2)
    spellings = ["2026-03-02T09:00:00Z", "2026-03-02T12:00:00+05:30", latest, "2026-03-02T09:00:00.000001Z"]
    for n, at in enumerate(spellings):
        sink([{"id": 1, "at": at, "n": n}])
        winners += db.rows("n")[0]
    with pytest.raises(BadItem, match='no value for "at"'):
        sink([{"id": 1, "n": 9}])
    assert winners == [0, 0, 2, 2]


def test_keys_that_only_the_database_takes_for_equal_keep_their_order(mariadb):
    mariadb.create("id VARCHAR(9) COLLATE utf8mb4_general_ci PRIMARY KEY, n INT")
    upserter(mariadb)([{"id": id, "n": n} for n, id in enumerate(["é", "b", "e ", "E"])])
    assert mariadb.rows("n") == [(1,), (3,)]


def test_keys_that_only_python_takes_for_equal_are_not_merged(postgres):
    postgres.create("id TEXT PRIMARY KEY, n INT")
    upserter(postgres)([{"id": id, "n": n} for n, id in enumerate([1, 1.0, True])])
    assert postgres.rows() == [("1", 0), ("1.0", 1), ("true", 2)]


def test_every_spelling_of_a_key_has_one_rank():
    instant = datetime(2026, 3, 2, 9, tzinfo=UTC)
    for same in [2, "02", 2.0, Decimal("2.00")], ["a", "Á "], [instant, "2026-03-02T14:30:00+05:30"]:
        assert len(set(map(rank, same))) == 1
    assert sorted([10, "b", 9, None, object, "a"], key=rank)[:2] == [9, 10]


def test_a_trigger_sees_every_repeat(postgres):
    postgres.create("id INT PRIMARY KEY, n INT")
    postgres.create("n INT", "seen")
    sink = upserter(postgres)
    sink([{"id": 1, "n": 0}])
    postgres.sql(
        "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN INSERT INTO seen VALUES (NEW.n); RETURN NEW; END';"
        "CREATE TRIGGER note AFTER UPDATE ON events FOR EACH ROW EXECUTE FUNCTION note()"
    )
    sink([{"id": 1, "n": n} for n in (1, 2, 3)])
    assert postgres.rows(table="seen") == [(1,), (2,), (3,)]


def test_a_retried_letter_does_not_replace_a_row_unless_told_to(db):
    db.create("id INT PRIMARY KEY, n INT")
    sink = upserter(db)
    sink([{"id": 1, "n": 20}])
    with closing(sink.for_retry()) as careful:
        careful([{"id": 2, "n": 1}, {"id": 2, "n": 2}])
        for retry, spans in (careful, []), (sink, [Span(DEAD + "s", 0, 0)]):
            with pytest.raises(BadItem, match="--overwrite") as caught:
                retry(Batch([{"id": 1, "n": 10}], spans=spans))
            assert type(caught.value) is BadItem
    assert db.rows() == [(1, 20), (2, 2)]
    for retry in sink.for_retry(overwrite=True), upserter(db, add="n").for_retry():
        with closing(retry):
            retry([{"id": 1, "n": 10}])
    assert db.rows()[0] == (1, 20)


def test_the_last_row_put_wins_at_any_concurrency(db):
    db.create("id INT PRIMARY KEY, n INT")
    random = Random(1)
    rows = [{"id": random.randrange(700), "n": n} for n in range(30_000)]
    with Batcher(upserter(db), concurrency=4, batch_size=500) as batcher:
        batcher.put_many(rows)
    assert db.rows() == sorted({row["id"]: row["n"] for row in rows}.items())


@pytest.mark.parametrize("partial", [False, True])
def test_writers_of_overlapping_keys_never_deadlock(remote, partial):
    remote.create("id INT PRIMARY KEY, n INT, name VARCHAR(9) NOT NULL")
    upserter(remote)([{"id": id, "n": 0, "name": "a"} for id in range(0, 200, 2)])

    def work(seed):
        sink, random = upserter(remote, add="n"), Random(seed)
        for turn in range(5):  # a deadlock would be raised here, as Unavailable
            ids = random.sample(range(200), 200)
            rows = [{"id": id, "n": 1} | ({} if partial and id % 4 == 0 else {"name": "a"}) for id in ids]
            sink(Batch(rows, spans=[Span(str(seed), turn * 200, turn * 200 + 199)]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert remote.rows("id, n") == [(id, 20) for id in range(200)]


COUNTER = """
import os, sys
from forebay import Batcher
from forebay.sinks import from_url

url, folder, id = sys.argv[1:]
sink = from_url(url, "events", key="id", on_conflict="update", add=("n", "twice"))
workers = 1 + int(id) % 3
batcher = Batcher(sink, dir=folder, batch_size=50, capacity=200, put_timeout=None, concurrency=workers)
while True:
    batcher.put({"id": int(id), "n": 1, "twice": 2})
    os.write(1, b".")
"""


@pytest.mark.slow
def test_counters_are_exact_through_kills(db, tmp_path):
    """Each run has a counter of its own. FOREBAY_KILL_ROUNDS sets how many there are."""
    db.create("id INT PRIMARY KEY, n INT, twice INT")
    url, random, acknowledged = db.sink().destination["dest"], Random(1), []
    for id in range(int(os.environ.get("FOREBAY_KILL_ROUNDS", "8"))):
        command = [sys.executable, "-c", COUNTER, url, tmp_path / "dir", str(id)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            dots = process.stdout.read(random.randrange(300, 1500))
            process.kill()
            acknowledged.append(len(dots + process.stdout.read()))
        assert process.returncode == -signal.SIGKILL
    with Batcher(upserter(db, add=("n", "twice")), dir=tmp_path / "dir"):
        pass
    # A run may have been killed after a put and before its dot.
    for count, (_, n, twice) in zip(acknowledged, db.rows(), strict=True):
        assert (n - count, twice) in ((0, 2 * n), (1, 2 * n))


def test_none_for_a_numbered_column_draws_a_number_and_never_renumbers_a_row(db):
    db.create(f"id {db.serial}, k INT UNIQUE, n INT")
    db.sink()([{"id": None, "k": 1, "n": 1}])
    db.sink(key="k", on_conflict="update")([{"id": None, "k": 1, "n": 2}, {"id": 9, "k": 2, "n": 3}])
    assert db.rows() == [(1, 1, 2), (9, 2, 3)]
