"""An item that became a dead letter, and that a crash has read again, reaches the table once."""

from dataclasses import replace

import pytest

from forebay import BadItem, Batcher, DeadLetters, Parcel
from forebay.sinks import SQLite
from forebay.sinks.sql import ledger
from forebay.storage.letters.streams import STREAMS_REMEMBERED
from tests.storage.items import leave_behind, letter, query


def refuse(batch):
    raise BadItem("not yet")


class Scene:
    def __init__(self, folder):
        self.folder, self.database, self.stream = folder, folder / "app.db", "source"

    def sink(self):
        return SQLite(self.database, "events", create=True)

    def read(self, numbers, sink=None, dir="one", floor=0):
        """Put `numbers` of one source, as a worker with `dir` would. Gives its store."""
        with Batcher(sink or self.sink(), dir=self.folder / dir, name="events", batch_size=5) as batcher:
            rows = [{"n": n} for n in numbers]
            batcher.put_parcel(Parcel(rows, numbers, stream=self.stream, floor=floor, kept=True))
        return DeadLetters(self.folder / dir)

    def retry(self, store):
        assert store.retry(self.sink()).written
        assert not len(store)

    def rows(self, below=2**62):
        return query(self.database, f"SELECT n FROM events WHERE n < {below} ORDER BY n")

    def records(self):
        return query(self.database, "SELECT count(*) FROM forebay_ledger")[0]

    def prune(self):
        self.read(range(1000, 1100, 2), floor=1100)
        assert query(self.database, "SELECT max(pruned_below) FROM forebay_ledger")[0] > 1000


@pytest.fixture
def scene(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "RANGES_PER_PAGE", 4)
    monkeypatch.setattr(ledger, "PAGES_KEPT_BELOW_FLOOR", 2)
    return Scene(tmp_path)


def test_written_by_another_worker_and_then_retried(scene):
    store = scene.read([1, 2], refuse)
    scene.read([0, 1], dir="other")
    scene.retry(store)
    assert scene.rows() == [0, 1, 2]


@pytest.mark.parametrize("pruned_first", [False, True])
def test_retried_and_then_read_again(scene, pruned_first):
    scene.stream = "file-1"  # No other store's worker reads a piped file, so pruning hides nothing.
    store = scene.read([1, 2], refuse)
    if pruned_first:
        scene.prune()
    scene.retry(store)
    scene.read([1, 2])
    assert scene.rows(below=1000) == [1, 2]


def test_a_letter_in_each_of_two_stores(scene):
    one, other = scene.read([1, 2], refuse), scene.read([2, 3], refuse, dir="other")
    scene.retry(one)
    scene.retry(other)
    assert scene.rows() == [1, 2, 3]


def test_a_letter_that_another_worker_may_have_written_stays_once_its_record_is_pruned(scene):
    store = scene.read([1, 2], refuse)
    scene.read([1], dir="other")
    scene.prune()
    done = store.retry(scene.sink())
    assert (done.written, done.failed, scene.rows(below=1000)) == (0, 2, [1])
    assert all("pruned" in each.error for each in store)
    assert store.retry(scene.sink(), ids=[2], overwrite=True).written == 1
    assert scene.rows(below=1000) == [1, 2]


def test_a_letter_that_was_retried_from_another_store_is_skipped_even_after_pruning(scene):
    one, other = scene.read([1, 2], refuse), scene.read([2], refuse, dir="other")
    scene.retry(one)
    scene.prune()
    scene.retry(other)
    assert scene.rows(below=1000) == [1, 2]


def spooled_letter(folder):
    """A process was killed after it had stored the letter of item 1, and before it had marked its spool."""
    leave_behind(folder, [{"n": n} for n in range(3)], stream="a" * 32)
    store = DeadLetters(folder)
    store.add([letter({"n": 1}, stream="a" * 32, number=1)])
    return store


@pytest.mark.parametrize("retry_first", [False, True])
def test_a_letter_that_is_still_in_the_spool(scene, retry_first):
    store = spooled_letter(scene.folder / "one")
    if retry_first:
        scene.retry(store)
    scene.read([])
    if not retry_first:
        scene.retry(store)
    assert scene.rows() == [0, 1, 2]


def test_a_spool_replayed_while_its_store_could_not_be_read(scene):
    store = spooled_letter(scene.folder / "one")
    file = store.path / "dead-letters.sqlite3"
    sound = file.read_bytes()
    file.write_bytes(b"junk" * 500)
    scene.read([])
    file.write_bytes(sound)
    scene.retry(store)
    assert scene.rows() == [0, 1, 2]


@pytest.mark.parametrize("with_dir", [False, True])
def test_the_ledger_does_not_grow_with_the_runs_whose_letters_are_retried(scene, with_dir, forebay_home):
    folder, counts = scene.folder / "one" if with_dir else forebay_home / "events", []
    for n in range(STREAMS_REMEMBERED + 4):
        with Batcher(refuse, name="events", dir=folder if with_dir else None) as batcher:
            batcher.put({"n": n})
        scene.retry(DeadLetters(folder))
        counts.append(scene.records())
    assert counts[-1] == counts[-3] <= 2 * (STREAMS_REMEMBERED + 1)
    assert scene.rows() == list(range(len(counts)))


def test_the_ledger_does_not_grow_with_the_retried_letters_of_one_source(scene):
    for first in range(0, 600, 30):
        scene.retry(scene.read(range(first, first + 30, 2), refuse))
    assert scene.rows() == list(range(0, 600, 2))
    assert query(scene.database, "SELECT count(*) FROM forebay_ledger WHERE stream != 'source'")[0] < 12


def test_a_letter_older_than_all_that_the_ledger_keeps_of_retries_is_written(scene):
    late = scene.read([1], refuse, dir="other")
    for first in range(100, 400, 30):
        scene.retry(scene.read(range(first, first + 30, 2), refuse))
    scene.retry(late)
    assert scene.rows(below=100) == [1]


def test_later_retries_forget_nothing_that_can_still_be_sent(scene):
    store = spooled_letter(scene.folder / "one")
    store.add([letter({"n": 5}, stream="source", number=5, numbered=True)])
    store.add([stays := letter({"n": 6}, stream="b" * 32, number=6)])
    scene.retry(store)
    store.add([stays])  # as if the retry had been killed before it removed this one
    for n in range(100, 103 + STREAMS_REMEMBERED):
        store.add([replace(stays, item={"n": n}, stream=f"{n:032}", cause="gave_up")])
        store.retry(scene.sink(), cause="gave_up")
    scene.retry(store)
    scene.read([5])
    assert scene.rows(below=100) == [0, 1, 2, 5, 6]
