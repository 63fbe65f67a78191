"""What both faces promise, over plain and async sinks, on real threads and a real loop."""

import dataclasses

import pytest

from forebay import (
    Closed,
    DeadLetters,
    Full,
    Parcel,
    PutTimeout,
    Rejected,
    Results,
    Retry,
    StillPending,
    Unreadable,
    Unwritten,
)
from tests.batcher.support import NEVER, PATIENCE, Sink, assert_balanced, poison, until

QUICK = Retry(initial=0.001, max_delay=0.005)


def test_a_backlog_leaves_in_capped_batches(make):
    sink = Sink(stalled=True)
    batcher = make(sink, batch_size=100, max_wait=NEVER)
    batcher.put_many(range(1000))
    sink.gate.set()
    stats = batcher.close()
    assert sink.batches == [list(range(first, first + 100)) for first in range(0, 1000, 100)]
    assert (stats.batches, stats.triggers) == (10, {"size": 10})


def test_capacity_covers_items_in_flight(make, background):
    sink = Sink(stalled=True)
    batcher = make(sink, capacity=350, batch_size=50, concurrency=4, max_wait=NEVER)
    producer = background(batcher.put_many, range(5000))
    until(lambda: batcher.stats().blocked_producers == 1 and len(sink.calls) == 4)
    stats = batcher.stats()
    assert (stats.accepted, stats.in_flight, stats.queued) == (350, 200, 150)
    assert stats.oldest_age > 0
    sink.gate.set()
    producer.result(PATIENCE)
    stats = batcher.close()
    assert sorted(sink.items) == list(range(5000))
    assert stats.high_watermark == 350
    assert stats.put_wait_max > 0


def test_a_partial_batch_leaves_by_itself(make):
    sink = Sink()
    make(sink, max_wait=0.01).put("a")
    until(lambda: sink.batches)
    assert (sink.batches[0], sink.batches[0].trigger, sink.batches[0].attempt) == (["a"], "time", 1)


def test_one_bad_item_costs_only_itself(make, forebay_home):
    sink = Sink(poison(38))
    batcher = make(sink, batch_size=50, name="rows")
    batcher.put_many(range(1, 101))
    stats = batcher.flush()
    assert sink.items == [item for item in range(1, 101) if item != 38]
    assert (stats.written, stats.dead, stats.worker_alive, stats.health) == (99, 1, True, "ok")
    [letter] = DeadLetters(forebay_home / "rows")
    assert (letter.item, letter.cause, letter.error) == (38, "bad_item", "ValueError: poison")


@pytest.mark.parametrize(
    "error", [RuntimeError, SystemExit, KeyboardInterrupt, StopIteration, ConnectionError]
)
def test_the_worker_outlives_whatever_the_sink_raises(make, error):
    errors = [error(), error()]
    sink = Sink(lambda batch: errors.pop() if errors else None)
    batcher = make(sink, retry=QUICK)
    batcher.put_many(range(10))
    stats = batcher.flush()
    assert (sink.items, stats.retries, stats.worker_alive) == (list(range(10)), 2, True)


@pytest.mark.parametrize(("concurrency", "capacity"), [(1, 1000), (1, 100), (4, 100)])
def test_close_drains_and_closes_the_sink_last(make, background, concurrency, capacity):
    sink = Sink(stalled=True)
    batcher = make(sink, batch_size=20, concurrency=concurrency, capacity=capacity, max_wait=NEVER)
    batcher.put_many(range(100))
    until(lambda: batcher.stats().in_flight == 20 * concurrency)
    closing = background(batcher.close)
    until(lambda: batcher._state.phase.name != "OPEN")
    sink.gate.set()
    stats = closing.result(PATIENCE)
    assert sorted(sink.items) == list(range(100))
    assert sink.events == ["write"] * 5 + ["close"]
    assert (stats.written, stats.health, stats.worker_alive) == (100, "closed", False)
    assert batcher.close() == batcher.flush() == stats


def test_close_with_a_hung_sink_accounts_for_all(make, forebay_home):
    sink = Sink(stalled=True)
    batcher = make(sink, batch_size=20, name="rows", max_wait=NEVER)
    batcher.put_many(range(50))
    until(lambda: sink.calls)
    with pytest.raises(Unwritten, match="forebay dead list") as caught:
        batcher.close(timeout=0.05)
    assert caught.value.items == list(range(50))
    assert (caught.value.stats.dead, caught.value.stats.pending) == (50, 0)
    letters = [
        (letter.item, letter.cause, letter.maybe_written) for letter in DeadLetters(forebay_home / "rows")
    ]
    assert letters == [(item, "shutdown", item < 20) for item in range(50)]
    assert sink.events == []
    sink.gate.set()
    until(lambda: sink.events == ["write", "close"])
    assert batcher.close() == dataclasses.replace(caught.value.stats, worker_alive=False)


def test_a_refused_item_is_never_written(make):
    sink = Sink(stalled=True)
    batcher = make(sink, capacity=8, batch_size=5, max_wait=NEVER)
    batcher.put_many(range(8))
    with pytest.raises(PutTimeout) as timed_out:
        batcher.put("secret", timeout=0.01)
    with pytest.raises(Full) as full:
        batcher.put_nowait("secret")
    assert timed_out.value.item == full.value.item == "secret"
    assert "secret" not in f"{timed_out.value} {full.value!r}"
    assert type(full.value) is Full
    sink.gate.set()
    stats = batcher.close()
    assert (sink.items, stats.accepted, stats.timed_out, stats.rejected) == (list(range(8)), 8, 1, 1)


def test_blocked_producers_get_in_as_they_came(make, background):
    sink = Sink(stalled=True)
    batcher = make(sink, capacity=20, batch_size=20, max_wait=NEVER)
    batcher.put_many(range(20))
    puts = []
    for item in range(20, 32):
        puts.append(background(batcher.put, item))
        until(lambda: batcher.stats().blocked_producers == len(puts))
    sink.gate.set()
    assert [put.result(PATIENCE) for put in puts] == [None] * 12
    batcher.close()
    assert sink.items == list(range(32))


def test_stop_accepting_wakes_blocked_producers(make, background):
    sink = Sink(stalled=True)
    batcher = make(sink, capacity=1)
    batcher.put(1)
    blocked = background(batcher.put, 2)
    until(lambda: batcher.stats().blocked_producers)
    batcher.stop_accepting()
    assert isinstance(error := blocked.exception(PATIENCE), Closed)
    assert error.item == 2 and not isinstance(error, Full)
    with pytest.raises(Closed):
        batcher.put_nowait(3)
    sink.gate.set()
    assert batcher.close().written == 1


@pytest.mark.parametrize(
    ("overflow", "written"), [("drop_newest", [0, 1, 2, 3, 4, 5]), ("drop_oldest", [0, 1, 96, 97, 98, 99])]
)
def test_drop_policies(make, overflow, written):
    sink = Sink(stalled=True)
    batcher = make(sink, capacity=6, batch_size=2, overflow=overflow, max_wait=NEVER)
    batcher.put_many(range(2))
    until(lambda: sink.calls)
    receipts = {item: batcher.submit(item) for item in range(2, 100)}
    assert_balanced(batcher.stats(), 6)
    with pytest.raises(Rejected, match="dropped"):
        receipts[50].result()
    sink.gate.set()
    stats = batcher.close()
    assert (sink.items, stats.accepted, stats.dropped) == (written, 100, 94)


def test_put_many_is_lazy_and_says_how_far_it_got(make):
    items = iter(range(100))
    batcher = make(Sink(stalled=True), capacity=30, overflow="reject")
    with pytest.raises(Full) as caught:
        batcher.put_many(items)
    assert (caught.value.accepted, caught.value.item, next(items)) == (30, 30, 31)


def test_write_gives_the_result_without_sitting_out_max_wait(make):
    error = KeyError("no such user")
    sink = Sink(lambda batch: Results(error if item == "bad" else item.upper() for item in batch))
    batcher = make(sink, max_wait=NEVER)
    assert batcher.write("a") == "A"
    with pytest.raises(Rejected) as caught:
        batcher.write("bad")
    assert (caught.value.item, caught.value.__cause__) == ("bad", error)


def test_write_and_flush_time_out_and_lose_nothing(make):
    sink = Sink(stalled=True)
    batcher = make(sink)
    with pytest.raises(StillPending) as caught:
        batcher.write("a", timeout=0.01)
    with pytest.raises(StillPending):
        batcher.flush(timeout=0.01)
    assert not caught.value.receipt.done()
    sink.gate.set()
    assert caught.value.receipt.result() is None
    assert caught.value.receipt.done() and sink.items == ["a"]


def test_later_puts_do_not_hold_up_a_flush(make, background):
    sink = Sink(lambda batch: ConnectionError() if "later" in batch else None, stalled=True)
    batcher = make(sink, max_wait=NEVER)
    batcher.put("earlier")
    flush = background(batcher.flush)
    until(lambda: sink.calls)
    batcher.put("later")
    sink.gate.set()
    assert (flush.result(PATIENCE).written, batcher.stats().pending) == (1, 1)


def test_a_key_has_one_batch_in_flight(make):
    sink = Sink(stalled=True)
    batcher = make(sink, key=lambda item: item % 3, batch_size=10, concurrency=8, max_wait=NEVER)
    batcher.put_many(range(300))
    until(lambda: len(sink.calls) == 3)
    assert batcher.stats().in_flight == 30
    sink.gate.set()
    batcher.close()
    for key in range(3):
        assert [item for batch in sink.batches if batch.key == key for item in batch] == list(
            range(key, 300, 3)
        )


def test_a_parcel_reports_its_positions_and_its_unreadable_input(make):
    sink, settled, letters = Sink(), [], []
    batcher = make(sink, dead_letters=letters.append, max_wait=NEVER)
    items = ["a", Unreadable(b"\xff", "not text"), "c"]
    batcher.put_parcel(
        Parcel(
            items,
            [7, 8, 9],
            origin="log:{}".format,
            stream="log",
            kept=True,
            floor=5,
            on_settled=settled.extend,
        )
    )
    assert batcher.flush().accepted == 3
    assert sorted(settled) == [7, 8, 9]
    assert sink.batches[0].identities() == [("log", 7), ("log", 9)]
    assert sink.batches[0].floors["log"] == 5
    assert [(each.item, each.origin, each.replayable) for each in letters] == [(b"\xff", "log:8", False)]


def test_what_its_source_keeps_is_left_there_at_close(make):
    letters, settled = [], []
    batcher = make(Sink(lambda batch: ConnectionError()), dead_letters=letters.append)
    batcher.put_parcel(Parcel("abc", range(3), kept=True, on_settled=settled.extend))
    assert (batcher.close(timeout=0.01).pending, letters, settled) == (3, [], [])


def test_spill_and_restart_keep_order(make, tmp_path):
    options = {
        "dir": tmp_path / "spool",
        "name": "rows",
        "capacity": 100,
        "batch_size": 30,
        "overflow": "spill",
    }
    first = make(Sink(lambda batch: ConnectionError()), **options)
    first.put_many(range(1000))
    stats = first.stats()
    assert (stats.on_disk, stats.spilled, stats.high_watermark) == (900, 900, 100)
    assert first.close(timeout=0.01).on_disk == 1000
    sink = Sink()
    second = make(sink, **options)
    second.put_many(range(1000, 1500))
    assert second.write(1500) is None
    stats = second.close()
    assert sink.items == list(range(1501))
    assert (stats.recovered, stats.disk_bytes) == (1000, 0)
    assert [len(batch) for batch in sink.batches[:33]] == [30] * 33
    assert_balanced(stats, 100)
