import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from threading import Barrier, Event

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay import BadItem, Batch, Batcher, Broken, Span, Unavailable
from forebay.model.batch import REDELIVERABLE, spans_of
from forebay.sinks.sql import ledger
from forebay.sinks.sql.ranges import Recorded
from tests.servers.process import wait_until
from tests.sinks.sql.databases import numbered


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(ledger, "RANGES_PER_PAGE", 4)
    monkeypatch.setattr(ledger, "PAGES_KEPT_BELOW_FLOOR", 2)


def records(db):
    return db.sql("SELECT count(*) FROM forebay_ledger")[0][0]


@given(st.lists(st.tuples(st.integers(-40, 40), st.integers(0, 6))), st.integers(1, 5))
def test_ranges_behave_as_a_set(additions, most):
    ranges, model = Recorded(), set()
    for first, more in additions:
        numbers = set(range(first, first + more + 1))
        assert list(ranges.record(first, first + more)) == sorted(model & numbers)
        model |= numbers
    assert ranges.edges == sorted(model ^ {n + 1 for n in model})
    parts = ranges.split(most)
    assert all(len(part.edges) <= 2 * most for part in parts)
    assert Recorded.loads(part.dumps() for part in parts).edges == ranges.edges


@pytest.mark.parametrize("columns", ["id BIGINT", "id BIGINT PRIMARY KEY"])
def test_an_identity_is_written_once_however_batches_are_cut(db, columns):
    db.create(columns)
    large = [2**62 + 5, 2**63 - 1]
    for numbers in range(10), range(10), range(5, 15), [20, 3, 20, 18, 20], large, [*range(25), *large]:
        db.sink()(numbered(numbers))
    assert db.ids() == [*range(25), *large]


@pytest.mark.parametrize("theirs", [[5], [5, 7, 9, 11, 13, 15, 17], [13, 15, 17, 19, 21, 23]])
def test_a_writer_that_has_been_alone_notices_another(db, small_pages, theirs):
    db.create("id INT")
    sink = db.sink()
    for number in range(5):
        sink(numbered([number]))
    db.sink()(numbered(theirs))
    sink(numbered(range(5, 25)))
    assert db.ids() == list(range(25))


def test_a_writer_that_has_been_alone_still_looks_at_later_pages(db, small_pages):
    db.create("id INT")
    db.sink()(numbered(range(100, 120, 2)))
    sink = db.sink()
    for number in 0, 1, 2, 3, 118:
        sink(numbered([number]))
    assert db.ids() == [0, 1, 2, 3, *range(100, 120, 2)]


def test_a_writer_that_has_been_alone_notices_a_page_added_while_it_waited(
    postgres, small_pages, monkeypatch
):
    from forebay.sinks.sql.postgres.backend import PostgresBackend

    postgres.create("id INT")
    sink = postgres.sink()
    for number in 0, 2:
        sink(numbered([number]))
    commit, recorded = PostgresBackend.commit, Event()

    def linger_and_commit(backend):
        if not recorded.is_set():
            recorded.set()
            wait_until(postgres.someone_is_inserting)
        commit(backend)

    monkeypatch.setattr(PostgresBackend, "commit", linger_and_commit)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(postgres.sink(), numbered([10, 12, 14]))  # the first page stays as it was
        assert recorded.wait(60)
        sink(numbered([12]))
        other.result()
    assert postgres.ids() == [0, 2, 10, 12, 14]


def test_one_batch_can_hold_many_streams(db):
    db.create("id INT")
    streams = ["s", "S", "s ", "it's \\ %s", "x" * 200, *map(str, range(600))]
    batch = Batch([{"id": n} for n in range(len(streams))], spans=[Span(s, 0, 0) for s in streams])
    db.sink()(Batch(batch[:1], spans=batch.spans[:1]))
    db.sink()(batch)
    db.sink()(batch)
    assert db.ids() == list(range(len(streams)))


def test_each_table_has_its_own_records(db):
    for table in "events", "others":
        db.create("id INT", table)
        db.sink(table)(numbered(range(3)))
        assert db.ids(table) == [0, 1, 2]


def test_a_failed_batch_records_nothing(db):
    db.create("id INT CHECK (id <> 2)")
    sink = db.sink()
    with pytest.raises(BadItem):
        sink(numbered(range(4)))
    sink(numbered([0, 1, 3]))
    assert db.ids() == [0, 1, 3]


def test_without_identities_or_with_ledger_false_there_is_no_ledger(db):
    db.create("id INT")
    row = {"id": 1}
    for sink, batch in (db.sink(), [row]), (db.sink(), Batch([row])), (db.sink(ledger=False), numbered([1])):
        sink(batch)
        sink(batch)
        sink.forget(["s"])
    assert db.ids() == [1] * 6
    db.create("id INT", "forebay_ledger")  # the name is still free


@pytest.mark.parametrize("change", [Batch.pop, lambda batch: batch.append({"id": 3})])
def test_a_batch_whose_length_was_changed_is_not_written_without_the_ledger(sqlite, change):
    sqlite.create("id INT")
    change(batch := numbered([1, 2]))
    with pytest.raises(Broken, match=f"a batch of 2 items had {len(batch)} when it reached the sink"):
        sqlite.sink()(batch)
    assert sqlite.ids() == []


@pytest.mark.parametrize("columns", ["id INT", "id INT PRIMARY KEY"])
def test_writers_that_race_write_each_identity_once(db, columns, small_pages):
    db.create(columns)
    start = Barrier(4)

    def work(seed):
        sink, chance = db.sink(), random.Random(seed)
        numbers = sorted(range(300), key=lambda n: n + chance.randrange(60))
        sink.open()
        start.wait()  # they also race to create the ledger
        while numbers:
            size = chance.randint(1, 30)
            try:
                sink(numbered(sorted(numbers[:size])))
            except Unavailable:
                continue  # a deadlock's victim
            del numbers[:size]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert db.ids() == list(range(300))


def test_a_slow_batch_does_not_hold_up_others_of_its_stream(remote):
    remote.create("id INT PRIMARY KEY")
    sink = remote.sink()
    sink(numbered([0]))
    with remote.server.connect() as other, ThreadPoolExecutor(1) as pool:
        other.cursor().execute("BEGIN")
        other.cursor().execute("INSERT INTO events VALUES (1)")
        slow = pool.submit(sink, numbered([1]))
        wait_until(remote.someone_is_inserting)
        sink(numbered([2]))
        assert not slow.done()
        other.rollback()
        slow.result()
    assert remote.ids() == [0, 1, 2]


def test_a_stream_whose_gaps_fill_ends_as_one_record(db, small_pages):
    db.create("id INT")
    sink = db.sink()
    for key in range(3):
        sink(numbered(range(key, 300, 3)))
    assert db.sql("SELECT ranges FROM forebay_ledger") == [("[0,300]",)]


class TestFloors:
    @pytest.fixture
    def sink(self, db, small_pages):
        """Has written the even numbers below 400."""
        db.create("id INT")
        sink = db.sink()
        for first in range(0, 400, 10):
            sink(numbered(range(first, first + 10, 2), floor=first))
        return sink

    def test_bound_a_sparse_stream(self, db, sink):
        assert records(db) <= 6

    def test_a_reader_that_was_overtaken_writes_nothing_twice(self, db, sink):
        sink(numbered(range(0, 404, 2), floor=0))
        assert db.ids() == list(range(0, 404, 2))

    def test_a_span_can_straddle_the_pruned_mark(self, db, sink):
        [(mark,)] = db.sql("SELECT max(pruned_below) FROM forebay_ledger")
        sink(Batch([{"id": n} for n in range(400)], spans=[Span("s", 0, 399)], floors={"s": 0}))
        assert db.ids() == [*range(0, mark, 2), *range(mark, 400)]

    def test_a_recent_gap_below_the_floor_is_still_known(self, db, sink):
        sink(numbered([384, 385]))
        assert db.ids() == sorted([*range(0, 400, 2), 385])

    def test_a_retried_letter_whose_record_is_pruned_is_neither_lost_nor_doubled(self, sink):
        with pytest.raises(BadItem, match="may or may not be in the table"):
            sink(numbered([3]))

    def test_a_letter_that_a_broker_may_have_redelivered_stays_one_if_it_is_pruned(self, db, sink):
        letter = numbered([3], REDELIVERABLE + "s", floor=3)
        with pytest.raises(BadItem, match="--overwrite"):
            sink(letter)
        with closing(sink.for_retry(overwrite=True)) as insistent:
            insistent(letter)
        sink(letter)  # its retry is on record now
        assert db.ids()[:4] == [0, 2, 3, 4]

    def test_nothing_at_or_above_the_floor_is_pruned(self, db, sink):
        for first in range(400, 800, 10):
            sink(numbered(range(first, first + 10, 2), floor=401))
        sink(numbered(range(401, 800)))
        assert db.ids()[200:] == list(range(400, 800))


def test_random_batches_match_a_set(sqlite, small_pages):
    sqlite.create("id INT")
    sink, chance, model = sqlite.sink(), random.Random(1), set()
    for floor in range(0, 1500, 5):
        numbers = [floor + chance.randrange(200) for _ in range(chance.randint(1, 6))]
        numbers += range(numbers[0], numbers[0] + chance.randrange(5))
        spans = spans_of(("s", n) for n in numbers)
        sink(Batch([{"id": n} for n in numbers], spans=spans, floors={"s": floor}))
        model.update(numbers)
    assert sqlite.ids() == sorted(model)
    assert sqlite.sql("SELECT max(pruned_below) FROM forebay_ledger")[0][0] > 1000


def test_forget_deletes_only_the_streams_named(db):
    db.create("id INT")
    sink = db.sink()
    sink(numbered([1], "done"))
    sink(numbered([2], "live"))
    sink.forget(["done"])
    sink(numbered([2], "live"))
    assert (records(db), db.ids()) == (1, [1, 2])


def test_a_dead_process_s_stream_can_be_forgotten_before_anything_is_written(db):
    db.create("id INT")
    db.sink()(numbered([1], "dead"))
    heir = db.sink()
    heir.open()
    heir.forget(["dead"])
    assert records(db) == 0


def test_a_batcher_that_closes_cleanly_leaves_no_records(db):
    db.create("id INT")
    with Batcher(db.sink(), key=lambda row: row["id"] % 7, concurrency=3, batch_size=50) as batcher:
        batcher.put_many({"id": id} for id in range(2000))
    assert (records(db), db.ids()) == (0, list(range(2000)))


def test_a_dropped_ledger_is_made_again(db):
    db.create("id INT")
    sink = db.sink()
    sink(numbered([1]))
    db.sql("DROP TABLE forebay_ledger")
    sink(numbered([2]))
    assert (records(db), db.ids()) == (1, [1, 2])


@pytest.mark.parametrize(("change", "complaint"), [("version = 2", "upgrade"), ("ranges = '['", "damaged")])
def test_a_record_that_cannot_be_read_is_broken(db, change, complaint):
    db.create("id INT")
    db.sink()(numbered([1]))
    db.sql(f"UPDATE forebay_ledger SET {change}")
    with pytest.raises(Broken, match=complaint):
        db.sink()(numbered([2]))
    assert db.ids() == [1]


def test_the_stored_sample_of_format_1(sqlite):
    with closing(sqlite3.connect(sqlite.path)) as connection:
        connection.executescript(Path(__file__).with_name("ledger_v1.sql").read_text())
    sqlite.sink()(numbered(range(12), "run"))
    assert sqlite.ids() == [5, 6, 10, 11]
    sqlite.sql("DELETE FROM events")
    sqlite.sink()(numbered([7, 100, 101, 102, 200, 201, 202], "broker", floor=0))
    assert sqlite.ids() == [101, 202]
