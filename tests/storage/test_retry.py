"""Sending dead letters again."""

import enum
import json
import pickle
import shutil
import subprocess
import sys
from datetime import date

import pytest

from forebay import (
    BadItem,
    Batcher,
    DeadLetters,
    Parcel,
    PutTimeout,
    Retry,
    StorageError,
    Unavailable,
    Unreadable,
)
from forebay.model.deadlines import DEADLINES
from forebay.sinks import SQLite
from forebay.storage.letters.table import LetterTable
from tests.storage.items import RICH, Tripwire, leave_behind, letter, query


@pytest.fixture
def store(tmp_path):
    return DeadLetters(tmp_path / "dir")


@pytest.fixture
def database(tmp_path):
    query(tmp_path / "app.db", "CREATE TABLE events (n CHECK (n >= 0))")
    return tmp_path / "app.db"


def test_letters_are_written_in_order_and_each_is_removed_only_afterwards(store):
    store.add([letter(n, stream=f"s{n % 700 // 300}", number=n, maybe_written=n > 600) for n in range(1300)])
    written = []

    def sink(batch):
        assert store.count(ids=[n + 1 for n in batch]) == len(batch)
        written.extend(batch)

    assert store.retry(sink).written == 1300
    assert (written, len(store)) == (list(range(1300)), 0)


class Shard(enum.Enum):
    EU = 1


@pytest.mark.parametrize("codec", [None, json])
def test_a_letter_is_retried_with_the_key_that_its_batch_had(tmp_path, codec):
    keys, sent = ["acme", None, ("acme", date(2026, 3, 2)), Shard.EU, 0], {}

    def refuse(batch):
        raise BadItem("no")

    def sink(batch):
        sent.update(dict.fromkeys(batch, batch.key))

    with Batcher(refuse, key=lambda n: keys[n % 5], dir=tmp_path, codec=codec) as batcher:
        batcher.put_many(range(10))
    store = DeadLetters(tmp_path)
    assert {each.key for each in store.previews()} == {*keys[:3], 1, 0}
    store.retry(sink, ids=[each.id for each in store if each.item == 9], key=lambda n: "given")
    store.retry(sink)
    assert sent == {n: keys[n % 5] for n in range(9)} | {9: "given"}


def test_a_lane_of_partition_by_is_no_key(tmp_path):
    options = {"name": "lanes", "partition_by": abs, "concurrency": 2, "dir": tmp_path}
    with Batcher(lambda batch: [BadItem("no")], **options) as batcher:
        batcher.put(1)
    assert [each.key for each in DeadLetters(tmp_path)] == [None]


def test_an_async_sink_object_is_opened_and_closed(store):
    calls = []

    class Sink:
        async def open(self):
            calls.append("open")

        async def __call__(self, batch):
            calls.extend(batch)

        async def close(self):
            calls.append("close")

    store.add([letter(1), letter(2, cause="gave_up"), letter(3, cause="gave_up")])
    store.retry(Sink(), cause="gave_up", ids=iter([1, 2]))
    assert (calls, [each.item for each in store]) == (["open", 2, "close"], [1, 3])


def test_what_fails_again_or_cannot_be_replayed_stays_with_its_id(store):
    def sink(batch):
        if 2 in batch:
            raise BadItem("still no good")

    store.add([letter(1), letter(2, attempts=1, origin="a:2"), letter("{", replayable=False), letter(4)])
    done = store.retry(sink)
    assert done[:4] == (2, 1, 1, 0)
    again, raw = store
    assert (again.id, again.origin, raw.id) == (2, "a:2", 3)
    assert "still no good" in again.error
    assert again.attempts > 1


@pytest.mark.parametrize("count", [3, 50])
def test_an_outage_leaves_every_letter_as_it_was(store, monkeypatch, count):
    def sink(batch):
        raise Unavailable("down")

    monkeypatch.setattr(DEADLINES, "failing_sink", 0.2)
    store.add([letter(n) for n in range(count)])
    before = list(store)
    done = store.retry(sink, capacity=10, put_timeout=0.1)
    assert (done.written, done.left, list(store)) == (0, count, before)
    assert "down" in done.error


def test_a_slow_sink_is_waited_for_as_long_as_it_makes_progress(store, monkeypatch):
    put_parcel = Batcher.put_parcel

    def times_out_after_each_item(batcher, parcel):
        items = parcel.items
        parcel.items = items[: parcel.accepted + 1]
        put_parcel(batcher, parcel)
        parcel.items = items
        if parcel.accepted < len(items):
            raise PutTimeout

    monkeypatch.setattr(Batcher, "put_parcel", times_out_after_each_item)
    store.add([letter(n) for n in range(5)])
    assert store.retry(len).written == 5


def test_one_retry_runs_at_a_time(store):
    refusals = []

    def sink(batch):
        with pytest.raises(StorageError, match="already being retried") as refusal:
            store.retry(print)
        refusals.append(refusal)

    store.add([letter(1)])
    assert (store.retry(sink).written, len(refusals)) == (1, 1)


def test_a_kill_between_the_write_and_the_removal_writes_nothing_twice(store, database):
    store.add([letter({"n": n}, stream="s", number=n, maybe_written=n < 2) for n in range(5)])
    script = """
import os, sys
from forebay import DeadLetters
from forebay.sinks import SQLite

class Dies(SQLite):
    def __call__(self, batch):
        super().__call__(batch)
        os.kill(os.getpid(), 9)

DeadLetters(sys.argv[1]).retry(Dies(sys.argv[2], "events"), ids=map(int, sys.argv[3:]))
"""
    for ids in (["1", "2"], ["3", "4"]):
        assert subprocess.run([sys.executable, "-c", script, store.path, database, *ids]).returncode == -9
    assert (len(store), query(database, "SELECT n FROM events")) == (5, [0, 1, 2, 3])
    assert store.retry(SQLite(database, "events")).written == 5
    assert query(database, "SELECT n FROM events") == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("with_dir", [False, True])
def test_a_letter_whose_write_did_go_through_is_not_written_again(store, database, with_dir, forebay_home):
    class LosesOneReply(SQLite):
        def __call__(self, batch):
            rows = list(batch)
            super().__call__(batch)
            if rows == [{"n": 1}]:
                raise Unavailable("the reply was lost", maybe_written=True)

    options = {"dir": store.path if with_dir else None, "name": "events", "retry": Retry(attempts=1)}
    with Batcher(LosesOneReply(database, "events"), batch_size=1, **options) as batcher:
        batcher.put_many({"n": n} for n in range(5))
    store = store if with_dir else DeadLetters(forebay_home / "events")
    assert [each.maybe_written for each in store] == [True]
    assert store.retry(SQLite(database, "events")).written == 1
    assert query(database, "SELECT n FROM events") == [0, 1, 2, 3, 4]


def test_a_bad_item_is_written_once_the_table_takes_it(store, database):
    with Batcher(SQLite(database, "events"), dir=store.path, batch_size=2) as batcher:
        batcher.put_many({"n": n} for n in (1, -1, 2, 3, 4, 5))
    query(database, "DROP TABLE events")
    query(database, "CREATE TABLE events (n)")
    assert store.retry(SQLite(database, "events")).written == 1
    assert query(database, "SELECT n FROM events") == [-1]


def test_a_spooled_item_whose_class_was_missing_is_retried_once_it_is_back(store, monkeypatch):
    leave_behind(store.path, [1, RICH, 2])
    written = []
    with monkeypatch.context() as patch:
        patch.delattr("tests.storage.items.Point")
        with Batcher(written.extend, dir=store.path, name="events"):
            pass
        done = store.retry(written.extend)
        assert (done.unreplayable, written) == (1, [1, 2])
        assert "Point" in done.error
    assert [each.item for each in store] == [pickle.dumps(RICH, 5)]
    assert (store.retry(written.extend).written, written, len(store)) == (1, [1, 2, RICH], 0)


@pytest.mark.parametrize(("before", "after"), [(None, json), (json, None)])
def test_items_spooled_before_a_change_of_codec_are_retried_with_their_own(store, before, after):
    leave_behind(store.path, [{"n": 1}, {"n": 2}], before)
    written = []
    with Batcher(written.extend, dir=store.path, name="events", codec=after):
        pass
    assert (store.retry(written.extend).written, written) == (2, [{"n": 1}, {"n": 2}])


def test_unreadable_input_is_never_decoded_even_if_it_is_a_pickle(store, tmp_path):
    data = pickle.dumps(Tripwire(tmp_path / "tripped"))
    with Batcher(print, dir=store.path) as batcher:
        batcher.put_parcel(Parcel([Unreadable(data, "not JSON")], [1]))
    assert store.retry(print).unreplayable == 1
    assert not (tmp_path / "tripped").exists()


def test_a_store_restored_from_a_backup_repeats_no_old_letter_and_loses_no_new_one(store, database, tmp_path):
    def bury(n):
        with Batcher(refuse, dir=store.path) as batcher:
            batcher.put({"n": n})

    def refuse(batch):
        raise BadItem("no")

    bury(1)
    shutil.copytree(store.path, tmp_path / "backup")
    bury(2)
    store.retry(SQLite(database, "events"))
    shutil.copytree(tmp_path / "backup", store.path, dirs_exist_ok=True)
    bury(3)  # it gets the id that 2 had
    store.retry(SQLite(database, "events"))
    assert query(database, "SELECT n FROM events") == [1, 2, 3]


@pytest.mark.parametrize("concurrency", [1, 3])
def test_letters_that_alternate_between_streams_are_removed_a_batch_at_a_time(
    store, monkeypatch, concurrency
):
    store.add([letter(n, stream=f"s{n % 2}", number=n) for n in range(600)])
    change, commits, batches = LetterTable.change, [], []
    monkeypatch.setattr(LetterTable, "change", lambda *given: commits.append(1) or change(*given))
    assert store.retry(batches.append, batch_size=100, concurrency=concurrency).written == 600
    assert (sorted(n for batch in batches for n in batch), len(store)) == (list(range(600)), 0)
    assert len(commits) <= len(batches) + 2


def test_a_batch_s_letters_are_removed_before_the_next_is_sent(store):
    store.add([letter(n, stream=f"s{n % 2}", number=n) for n in range(30)])
    seen = []
    store.retry(lambda batch: seen.append((batch[0], len(store))), batch_size=10)
    assert [30 - first for first, _ in seen] == [left for _, left in seen]
