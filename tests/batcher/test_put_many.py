"""`put_many` of a list, which is copied and accepted in runs."""

import threading
from functools import partial
from itertools import count

import pytest

from forebay import Batcher, Full
from forebay.rows import deep_copy, snapshot
from forebay.testing.manual import ManualBatcher
from tests.batcher.support import NEVER, Sink, assert_balanced, until
from tests.bytecodes import SOME_THEN_ALL, ctrl_c_at, interrupt_at


def numbered(length):
    return [{"n": number} for number in range(length)]


@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("option", [None, "key", "size", "dir", "snapshot"])
def test_it_stops_exactly_at_the_capacity(kind, option, tmp_path):
    given = {"key": lambda row: row["n"] % 3, "size": len, "dir": tmp_path, "snapshot": snapshot}
    rows, sink = kind(numbered(3000)), Sink(stalled=True)
    with Batcher(
        sink, capacity=2500, overflow="reject", **{option: given[option]} if option else {}
    ) as batcher:
        with pytest.raises(Full) as caught:
            batcher.put_many(rows)
        sink.gate.set()
    assert caught.value.accepted == 2500 and caught.value.item is rows[2500]
    assert sorted(sink.items, key=given["key"]) == sorted(rows[:2500], key=given["key"])


@pytest.mark.parametrize("copy", [snapshot, deep_copy])
@pytest.mark.parametrize("value", [1, [1]], ids=["flat", "nested"])
def test_the_caller_may_change_its_rows_afterwards(value, copy):
    rows = [*numbered(1500), {"n": value}, *numbered(1500)]
    expected = repr(rows)
    with ManualBatcher(sink := Sink(), snapshot=copy) as batcher:
        batcher.put_many(rows)
        for row in rows:
            if type(held := row.pop("n")) is list:
                held.clear()
    assert repr(sink.items) == expected


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"snapshot": snapshot}, TypeError),
        ({"snapshot": lambda row: {"n": row["n"]}}, TypeError),
        ({"key": lambda row: row["n"] % 2}, TypeError),
        ({"key": lambda row: [0][row == "bad"]}, IndexError),
    ],
)
def test_the_rows_before_one_that_raises_are_accepted_and_no_others(options, error):
    with ManualBatcher(sink := Sink(), **options) as batcher, pytest.raises(error) as caught:
        batcher.put_many([*numbered(1300), "bad", *numbered(50)])
    assert caught.value.accepted == 1300
    assert sorted(row["n"] for row in sink.items) == list(range(1300))


def test_a_users_snapshot_and_a_lists_own_iterator_are_not_run_ahead():
    class Watched(list):
        def __iter__(self):
            return map(seen, super().__iter__())

    def seen(item):
        calls.append(item)
        return item

    for items, options in (Watched(range(99)), {}), (list(range(99)), {"snapshot": seen}):
        calls = []
        with ManualBatcher(Sink(), capacity=30, overflow="reject", **options) as batcher, pytest.raises(Full):
            batcher.put_many(items)
        assert calls == list(range(31))


def test_threads_that_put_lists_at_once_each_keep_their_order():
    lists = [list(range(first, 40_000, 4)) for first in range(4)]
    with Batcher(sink := Sink(), capacity=700) as batcher:
        threads = [threading.Thread(target=batcher.put_many, args=[items]) for items in lists]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(sink.items, key=lambda item: item % 4) == [item for items in lists for item in items]


class Alarm(Exception):
    pass


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("intruder", ["Ctrl-C", "put", "an error"])
@SOME_THEN_ALL
def test_an_intruder_at_every_bytecode_leaves_the_first_rows_accepted(intruder, stride):
    def ring():
        raise Alarm

    for position in count(0, 2 * stride - 1):
        batcher = ManualBatcher(sink := Sink(), max_wait=NEVER, snapshot=snapshot, capacity=99)
        batcher.start()
        rows, counted = numbered(60), None
        batcher.put_many(rows[:20])
        put = partial(batcher.put_many, rows[20:])
        if intruder == "Ctrl-C":
            reached = ctrl_c_at(position, put)
        elif intruder == "put":
            reached = interrupt_at(position, partial(batcher.put, {"n": -1}), put)
        else:
            try:
                reached = interrupt_at(position, ring, put)
            except Alarm as error:
                reached, counted = True, getattr(error, "accepted", None)
        assert_balanced(stats := batcher.close(), 99)
        written = [row for row in sink.items if row["n"] >= 0]
        assert written == rows[: len(written)] and stats.accepted == len(sink.items)
        if intruder == "put":
            assert len(sink.items) == 60 + reached
        if counted is not None:
            # As with `put`, the item that was being accepted under the lock may have got in.
            assert len(written) - 20 - counted in (0, 1)
        if not reached:
            break
    assert position > 100


@pytest.mark.parametrize("batches", [1, 2, 3])
@pytest.mark.parametrize("kind", [list, iter])
def test_a_batch_that_the_last_item_fills_does_not_wait_for_max_wait(kind, batches):
    with Batcher(sink := Sink(stalled=True), batch_size=100, max_wait=NEVER) as batcher:
        batcher.put_many(kind(range(100 * batches)))
        sink.gate.set()
        until(lambda: len(sink.items) == 100 * batches)
    assert {batch.trigger for batch in sink.batches} == {"size"}
