"""`close` against a start, a slow callback and a hung hook, and the spool's edges."""

import math
import threading
from contextlib import suppress

import pytest

from forebay import BadItem, Batcher, Closed, DeadLetters, Parcel, Unavailable, Unwritten
from forebay.model.deadlines import DEADLINES
from forebay.storage.letters.store import LetterStore
from forebay.storage.spool.spool import Spool
from forebay.testing.manual import ManualBatcher
from forebay.waiting import ThreadWaiter
from tests.batcher.support import NEVER, PATIENCE, Sink, until


def leave_in(folder, items):
    batcher = Batcher(Sink(lambda batch: ConnectionRefusedError()), dir=folder)
    batcher.put_many(items)
    assert batcher.close(timeout=0).on_disk == len(items)


def test_a_close_during_recovery_returns_on_time_and_lets_go_of_the_dir(tmp_path, monkeypatch, background):
    leave_in(tmp_path / "spool", range(10))
    adopting, go_on, adopt = threading.Event(), threading.Event(), Spool.adopt
    monkeypatch.setattr(
        Spool, "adopt", lambda *given: (adopting.set(), go_on.wait(PATIENCE), adopt(*given))[2]
    )
    first = Sink()
    batcher = Batcher(first, dir=tmp_path / "spool")
    starting = background(batcher.start)
    assert adopting.wait(PATIENCE)
    batcher.close(timeout=0.01)
    assert not starting.done()
    go_on.set()
    until(lambda: first.events == ["close"])
    with Batcher(second := Sink(), dir=tmp_path / "spool"):
        pass
    assert second.items == list(range(10))


@pytest.mark.parametrize("folder", [None, "spool"])
def test_a_signal_handler_that_interrupts_the_start_can_close(folder, tmp_path, monkeypatch):
    def start_after_a_handler(thread):
        monkeypatch.setattr(threading.Thread, "start", start)
        assert batcher.close().accepted == 0
        thread.start()

    batcher, start = Batcher(sink := Sink(), dir=folder and tmp_path / folder), threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", start_after_a_handler)
    with pytest.raises(Closed):
        batcher.put(1)
    until(lambda: sink.events == ["close"])


def test_ctrl_c_just_as_close_gives_up_loses_nothing(monkeypatch, forebay_home):
    def interrupt(thread):
        monkeypatch.setattr(threading.Thread, "start", start)
        raise KeyboardInterrupt

    batcher, start = Batcher(sink := Sink(stalled=True), name="rows", max_wait=0), threading.Thread.start
    batcher.put(1)
    until(lambda: sink.calls)
    monkeypatch.setattr(threading.Thread, "start", interrupt)
    with pytest.raises(KeyboardInterrupt):
        batcher.close(timeout=0)
    with pytest.raises(Unwritten):
        batcher.close(timeout=0)
    sink.gate.set()
    until(lambda: [letter.item for letter in DeadLetters(forebay_home / "rows")] == [1])


def test_a_hung_close_hook_does_not_hold_up_a_deadline():
    sink, release = Sink(lambda batch: ConnectionRefusedError()), threading.Event()
    sink.close = lambda: sink.events.append(release.wait(PATIENCE))
    batcher = Batcher(sink)
    batcher.put(1)
    with pytest.raises(Unwritten):
        batcher.close(timeout=0.01)
    assert sink.events == []
    release.set()


def test_letters_that_the_function_has_taken_are_not_left_at_close():
    taken, release = [], threading.Event()

    def take(letter):
        taken.append(letter.item)
        assert letter.item != 2 or release.wait(PATIENCE)

    batcher = Batcher(Sink(lambda batch: BadItem()), dead_letters=take, batch_size=4)
    batcher.put_many(range(4))
    until(lambda: 2 in taken)
    with pytest.raises(Unwritten) as caught:
        batcher.close(timeout=0)
    release.set()
    assert (caught.value.items, caught.value.stats.dead, taken) == ([2], 3, [0, 1, 2, 3])


def test_a_kept_parcel_comes_after_what_was_recovered(tmp_path):
    leave_in(tmp_path / "spool", range(2000))
    with Batcher(sink := Sink(), dir=tmp_path / "spool") as batcher:
        batcher.put_parcel(Parcel([2000], [0], kept=True))
    assert sink.items == list(range(2001))


def test_drop_oldest_keeps_the_newest_at_max_disk(tmp_path):
    options = {"max_disk": 16_384, "overflow": "drop_oldest", "max_wait": NEVER, "batch_size": 5000}
    with Batcher(sink := Sink(), dir=tmp_path / "spool", **options) as batcher:
        batcher.put_many(range(3000))
    assert 0 < len(sink.items) < 3000 and sink.items == list(range(3000 - len(sink.items), 3000))


def test_first_puts_from_many_threads_share_the_start_and_its_syncs(tmp_path, background):
    for attempt in range(20):
        with Batcher(Sink(), dir=tmp_path / str(attempt), fsync=True, put_timeout=PATIENCE) as batcher:
            assert [put.result() for put in [background(batcher.put, item) for item in range(8)]] == [
                None
            ] * 8


@pytest.mark.parametrize("batch_size", [500, 12_000])
def test_a_large_backlog_is_saved_in_several_commits(batch_size, monkeypatch, forebay_home):
    def add_until_killed(store, letters, **options):
        if len(store):
            raise OSError("no time is left")
        return add(store, letters, **options)

    add = LetterStore.add
    monkeypatch.setattr(LetterStore, "add", add_until_killed)
    monkeypatch.setattr(DEADLINES, "failing_sink", 0.01)
    options = {"capacity": 12_000, "batch_size": batch_size, "max_wait": NEVER, "name": "rows"}
    batcher = Batcher(Sink(lambda batch: Unavailable()), **options)
    batcher.put_many(range(12_000))
    with pytest.raises(Unwritten, match="7000 could not be saved"):
        batcher.close()
    assert [letter.item for letter in DeadLetters(forebay_home / "rows")] == list(range(5000))


def test_large_items_are_saved_a_few_at_a_time(monkeypatch):
    commits = []
    monkeypatch.setattr(
        LetterStore, "add", lambda _, letters, **__: commits.append(len(letters)) or len(letters)
    )
    batcher = Batcher(Sink(lambda batch: Unavailable()), max_wait=NEVER)
    batcher.put_many(bytes(2**22) for _ in range(12))
    with pytest.raises(Unwritten):
        batcher.close(timeout=0)
    until(lambda: sum(commits) == 12)
    assert max(commits) <= 8


@pytest.mark.parametrize("error", [ConnectionRefusedError, RuntimeError, BadItem])
def test_max_dead_does_not_limit_what_close_saves(error, monkeypatch, forebay_home):
    monkeypatch.setattr(DEADLINES, "failing_sink", 0.01)
    monkeypatch.setattr(DEADLINES, "isolating", 0.01)
    items = [str(number) * 5000 for number in range(50)]
    batcher = Batcher(Sink(lambda batch: error()), max_dead=50_000, max_wait=NEVER, name="rows")
    batcher.put_many(items)
    with suppress(Unwritten):
        batcher.close()
    assert sorted(letter.item for letter in DeadLetters(forebay_home / "rows")) == sorted(items)


@pytest.mark.parametrize(
    ("count", "deadline", "seconds"), [(10_000, 3, 3), (60_000, 3, 1), (60_000, math.inf, 5)]
)
def test_before_a_kill_a_failing_sink_leaves_more_time_to_save_many_items(count, deadline, seconds):
    batcher = ManualBatcher(Sink(lambda batch: Unavailable()), capacity=count)
    batcher.put_many(range(count))
    assert not batcher._engine.drain(deadline)
    assert batcher.now == pytest.approx(seconds)


def test_after_sigterm_a_stray_wake_up_does_not_let_a_put_return():
    class Restless(ThreadWaiter):
        def block(self, seconds):
            batcher._time.sleep(min(seconds, 1))

    batcher = ManualBatcher(Sink())
    batcher._engine.new_waiter = Restless
    batcher._engine.hold_producers()
    with pytest.raises(Closed):
        batcher.put("late")
    assert batcher.now > DEADLINES.sigterm_total
