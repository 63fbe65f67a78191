"""Upserts keep their order when the process that adopted an ended peer's items is slow, stuck or ends too."""

import pickle
import threading

import pytest

from forebay import Batcher, Broken, Unavailable
from forebay.engine.durability import spool_manager
from forebay.engine.durability.peers import PEER_WAIT
from forebay.model.deadlines import DEADLINES
from tests.batcher.support import until
from tests.storage.spools import open_spool
from tests.storage.test_peers import Upserts, leave, no_polls  # noqa: F401


class Faulty(Upserts):
    """Writes to the rows of `other`, after running `fault`."""

    def __init__(self, other, fault):
        self.rows, self.fault, self.called = other.rows, fault, threading.Event()

    def __call__(self, batch):
        self.called.set()
        self.fault()
        super().__call__(batch)


class Waiter:
    """A batcher that holds `(1, "new")` behind an adopter, on a clock that the test moves."""

    def __init__(self, batcher, monkeypatch):
        self.now, self.heard, spool = 0, [], batcher._engine._spool.spool
        look = spool.ended_elsewhere

        def listen():
            found = look()
            self.heard += [heartbeat for _, _, heartbeat in found]
            return found

        monkeypatch.setattr(spool, "ended_elsewhere", listen)
        monkeypatch.setattr(batcher._engine.core, "clock", lambda: self.now)
        self.receipt = batcher.submit((1, "new"))
        until(lambda: self.heard)

    def wait(self, seconds):
        """Let the time pass, and then wait until the batcher has seen the heartbeat change."""
        self.now += seconds
        self.heard.clear()
        until(lambda: len(set(self.heard)) > 2)


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(spool_manager, "POLL", 0.01)


@pytest.mark.parametrize("error", [Unavailable, Broken])
def test_rows_wait_through_an_outage_of_any_length(tmp_path, monkeypatch, caplog, error):
    monkeypatch.setattr("forebay.engine.durability.peers.LONG_WAIT", 0.05)
    sink, is_up = Upserts(), threading.Event()

    def fail():
        if not is_up.is_set():
            raise error("down")

    with Batcher(sink, dir=tmp_path, max_wait=0) as batcher:
        leave(tmp_path, [(1, "old")])
        with Batcher(Faulty(sink, fail), dir=tmp_path):
            waiter = Waiter(batcher, monkeypatch)
            for _ in range(4):
                waiter.wait(PEER_WAIT - 1)
            assert not sink.rows
            is_up.set()
        until(waiter.receipt.done)
    assert sink.rows == {1: "new"}
    assert caplog.text.count("writes have waited over 30 s for another process") == 1
    assert "no longer waiting" not in caplog.text


def test_an_adopter_that_waits_for_an_earlier_part_keeps_up_its_heartbeat(tmp_path, monkeypatch):
    monkeypatch.setattr("forebay.engine.durability.peers.LONG_WAIT", 0.001)
    earlier, adopter, heard = leave(tmp_path, [(1, "old")]), open_spool(tmp_path), set()
    adopter.adopt()
    leave(tmp_path, [(1, "new")])
    with Batcher(sink := Upserts(), dir=tmp_path):
        try:
            until(lambda: heard.update(beat for _, _, beat in adopter.ended_elsewhere()) or len(heard) > 4)
        finally:
            adopter.settle(earlier, [0])
            adopter.close()
    assert sink.rows == {1: "new"}


@pytest.mark.parametrize("fault", ["a call hangs", "the item may be bad"])
def test_a_stuck_adopter_is_given_up_and_the_log_says_so(tmp_path, monkeypatch, caplog, fault):
    sink, released = Upserts(), threading.Event()
    if fault == "the item may be bad":
        monkeypatch.setattr("forebay.engine.durability.peers.LONG_WAIT", 0.05)

    def stick():
        if fault == "a call hangs":
            released.wait()
        elif not released.is_set():
            raise RuntimeError("unclear")

    with Batcher(sink, dir=tmp_path, max_wait=0) as batcher:
        stream = leave(tmp_path, [(2, "old")])
        with Batcher(faulty := Faulty(sink, stick), dir=tmp_path):
            try:
                assert faulty.called.wait(20)
                waiter = Waiter(batcher, monkeypatch)

                def has_given_up():
                    waiter.now += PEER_WAIT
                    return waiter.receipt.done()

                until(has_given_up)
                assert sink.rows == {1: "new"}
            finally:
                released.set()
    assert f"no longer waiting for the items of ended run {stream}" in caplog.text


def test_close_does_not_wait_for_ever_and_leaves_the_rows_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(DEADLINES, "peer", 0.01)
    sink, adopter = Upserts(), open_spool(tmp_path)
    leave(tmp_path, [(1, "old")])
    adopter.adopt()
    with Batcher(sink, dir=tmp_path) as batcher:
        batcher.put((1, "new"))
    assert (sink.rows, batcher.stats().on_disk) == ({}, 1)
    adopter.close()
    with Batcher(sink, dir=tmp_path) as batcher:
        pass
    assert (sink.rows, batcher.stats().written) == ({1: "new"}, 2)


def put(spool, row):
    spool.append(0, pickle.dumps(row))
    spool.close()


def test_runs_that_have_all_ended_are_replayed_by_their_last_put(tmp_path):
    """The run that started first outlived the other, and may have adopted its items before it ended too."""
    first, second = (open_spool(tmp_path, records_last_put=True) for _ in range(2))
    put(second, (1, "old"))
    first.adopt()
    put(first, (1, "new"))
    with Batcher(sink := Upserts(), dir=tmp_path):
        pass
    assert sink.rows == {1: "new"}
    assert not list(tmp_path.glob("spool/*"))


def test_a_batcher_that_updates_records_its_last_put(tmp_path):
    def down():
        raise Unavailable("down")

    sink = Upserts()
    batchers = [Batcher(Faulty(sink, down), dir=tmp_path) for _ in range(3)]
    for batcher in batchers:
        batcher.start()
    for index in (2, 0, 1):
        batchers[index].put((1, index))
        batchers[index].close(timeout=0)
    with Batcher(sink, dir=tmp_path):
        pass
    assert sink.rows == {1: 1}


def test_a_later_run_stays_later_though_the_clock_was_set_back(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("forebay.storage.spool.writer.time_ns", lambda: 2**62)
        put(open_spool(tmp_path, records_last_put=True), (1, "old"))
    put(open_spool(tmp_path, records_last_put=True), (1, "new"))
    with Batcher(sink := Upserts(), dir=tmp_path):
        pass
    assert sink.rows == {1: "new"}


@pytest.mark.parametrize("ending", ["writes them", "ends too"])
def test_adopted_rows_wait_for_earlier_ones_that_another_process_holds(tmp_path, ending):
    sink, earlier = Upserts(), leave(tmp_path, [(1, "old"), (2, "old")])
    adopter = open_spool(tmp_path)
    adopter.adopt()
    leave(tmp_path, [(1, "new")])
    with Batcher(sink, dir=tmp_path) as batcher:
        assert batcher.stats().recovered == 1
        until(lambda: batcher._engine.core.scheduler.running or sink.rows)
        assert (batcher.stats().on_disk, sink.rows) == (1, {})
        if ending == "writes them":
            adopter.settle(earlier, [0, 1])
        adopter.close()
    assert sink.rows == ({1: "new", 2: "old"} if ending == "ends too" else {1: "new"})


def test_taking_over_the_earliest_part_does_not_let_a_later_one_go_first(tmp_path, monkeypatch):
    sink, adopters = Upserts(), [open_spool(tmp_path), open_spool(tmp_path)]
    leave(tmp_path, [(1, "old")])
    adopters[0].adopt()
    leave(tmp_path, [(1, "new")])
    with Batcher(sink, dir=tmp_path) as batcher:
        core, replayer, loads = batcher._engine.core, batcher._engine._spool.replayer, []

        def change_holders():
            last = leave(tmp_path, [(2, "last")])
            adopters[1].adopt()
            adopters[0].close()
            return last

        def note_next_load(stream):
            loads.append(core.run(core.replay.next_load))
            return 0

        monkeypatch.setattr(replayer.crashes, "adopt", note_next_load)  # called just before the core is told
        last = replayer._adopting.run(change_holders)
        until(lambda: batcher.stats().written == 2)
        adopters[1].settle(last, [0])
    adopters[1].close()
    assert (loads, sink.rows) == ([None], {1: "new"})
