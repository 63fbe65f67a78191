"""Puts from signal handlers, destructors and callbacks, and Ctrl-C, at every point that they can land."""

import gc
import signal
import threading
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count

import pytest

from forebay import BadItem, Batcher, Closed, Full, StillPending
from forebay.storage.spool.spool import Spool
from forebay.testing.manual import ManualBatcher
from tests.batcher.support import NEVER, PATIENCE, Sink, assert_balanced, until
from tests.bytecodes import SOME_THEN_ALL, ctrl_c_at, interrupt_at

# Options, and how many items are there before the put that is disturbed.
SITUATIONS = {
    "first item": ({}, 0),
    "opens a window": ({}, 15),
    "in a window": ({}, 20),
    "fills a batch": ({"batch_size": 30}, 29),
    "keys and bytes": ({"key": lambda item: item % 2, "size": lambda item: 3, "batch_bytes": 6}, 4),
    "in a window, with keys": ({"key": lambda item: item % 2, "size": lambda item: 1, "batch_size": 3}, 34),
    "closes a window, with keys": (
        {"key": lambda item: item % 2, "size": lambda item: 1, "batch_size": 3},
        35,
    ),
    "evicts": ({"capacity": 4, "batch_size": 1, "overflow": "drop_oldest", "size": lambda item: 1}, 4),
    "is dropped": ({"capacity": 4, "overflow": "drop_newest"}, 4),
    "last slot": ({"capacity": 4, "overflow": "reject"}, 3),
}


def try_put(batcher, item, sure):
    with suppress(Full):
        batcher.put(item)
        sure.append(item)


def check_outcome(batcher, sink, sure, unsure):
    capacity = batcher.options.capacity
    assert_balanced(batcher.stats(), capacity)
    assert not batcher._engine.core.lock.held_here()
    batcher.flush()
    batcher.put(1000)
    stats = batcher.close()
    assert_balanced(stats, capacity)
    assert (stats.pending, stats.written, stats.blocked_producers) == (0, len(set(sink.items)), 0)
    assert len(sink.items) == stats.written and set(sink.items) <= {*sure, *unsure, 1000}
    assert len({*sure, 1000} - set(sink.items)) <= stats.dropped
    assert len(sure) + 1 <= stats.accepted <= len(sure) + len(unsure) + 1
    assert max(map(len, sink.batches)) <= batcher.options.batch_size
    identities = [identity for batch in sink.batches for identity in batch.identities()]
    assert len(set(identities)) == len(identities)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("intruder", ["Ctrl-C", "put", "put, then Ctrl-C", "stats"])
@pytest.mark.parametrize("situation", SITUATIONS)
@SOME_THEN_ALL
def test_an_intruder_at_every_bytecode_of_a_put(situation, intruder, stride):
    options, before = SITUATIONS[situation]
    for number in count(len(intruder) % stride, stride):
        sink = Sink()
        batcher = ManualBatcher(sink, max_wait=NEVER, dead_letters=pytest.fail, **options)
        batcher.start()
        batcher.put_many(sure := list(range(before)))

        def intrude(batcher=batcher, sure=sure):
            if intruder == "stats":
                stats = batcher.stats()
                assert stats.accepted == stats.dropped + stats.queued <= before + 1
            if "put" in intruder:
                try_put(batcher, 500, sure)

        put = partial(try_put, batcher, before, sure)
        if "Ctrl-C" in intruder:
            reached = ctrl_c_at(number, put, first=intrude)
        else:
            reached = interrupt_at(number, intrude, put)
        check_outcome(batcher, sink, sure, unsure=[] if before in sure else [before])
        if not reached:
            break
    assert number > 10


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize(
    "situation", ["starts", "starts on disk", "waits", "spools", "spills", "spools in a window"]
)
@SOME_THEN_ALL
def test_ctrl_c_at_every_bytecode_with_real_workers(situation, stride, tmp_path):
    stride *= {"starts": 7, "starts on disk": 23}.get(situation, 2)
    for number in count(0, stride):
        sink, before = (
            Sink(stalled=True),
            {"starts": 0, "starts on disk": 0, "spools": 1, "spools in a window": 20}.get(situation, 2),
        )
        options = {
            "capacity": 2 if before <= 2 else 40,
            "max_wait": NEVER,
            "put_timeout": 0.001,
            "handle_sigterm": False,
        }
        if situation.startswith("sp"):
            options |= {"dir": tmp_path / "spool", "overflow": "spill", "max_disk": 65536}
        if situation == "starts on disk":
            options |= {"dir": tmp_path / "spool", "fsync": True, "put_timeout": PATIENCE}
        batcher = Batcher(sink, **options)
        for item in (sure := list(range(before))):
            batcher.put(item)
        reached = ctrl_c_at(number, partial(try_put, batcher, before, sure))
        sink.gate.set()
        check_outcome(batcher, sink, sure, unsure=[] if before in sure else [before])
        if not reached:
            break
    assert number > 100


def test_a_handler_that_puts_while_its_thread_opens_dir_gets_full(tmp_path, monkeypatch):
    def handler_first(*args, **options):
        for put in (batcher.put, batcher.put_nowait):
            with pytest.raises(Full, match="signal handler"):
                put("from the handler")
        open_spool(*args, **options)

    open_spool, batcher = Spool.__init__, Batcher(sink := Sink(), dir=tmp_path)
    monkeypatch.setattr(Spool, "__init__", handler_first)
    batcher.put("first")
    assert (batcher.close().rejected, sink.items) == (2, ["first"])


@pytest.mark.parametrize("call", ["put", "histograms"])
def test_a_handlers_close_takes_effect_once_the_call_that_it_interrupted_ends(call, tmp_path):
    def close_was_deferred(position):
        def close_if_locked():
            if batcher._engine.core.lock.held_here():
                deferred.append(batcher.close())

        deferred = []
        with Batcher(sink := Sink(), dir=tmp_path, max_wait=NEVER, handle_sigterm=False) as batcher:
            batcher.put_many(range(20))
            disturbed = partial(batcher.put, 20) if call == "put" else batcher.histograms
            assert interrupt_at(position, close_if_locked, disturbed)
            if deferred:
                with pytest.raises(Closed):
                    batcher.put(21)
                until(lambda: "close" in sink.events)
        return deferred

    assert any(map(close_was_deferred, count(0, 3)))


@contextmanager
def every_millisecond(handler):
    previous = signal.signal(signal.SIGVTALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@pytest.mark.parametrize("options", [{}, {"key": bool}])
def test_a_timer_handler_puts_while_the_main_thread_does(options):
    sink, numbers, from_handler = Sink(), count(1), []

    def handler():
        with suppress(Full):
            batcher.put(item := -next(numbers))
            from_handler.append(item)

    with Batcher(sink, **options) as batcher, every_millisecond(handler):
        for last in count():
            batcher.put(last)
            if len(from_handler) >= 100:
                break
    assert [item for item in sink.items if item > 0] == list(range(1, last + 1))
    assert sorted(item for item in sink.items if item < 0) == sorted(from_handler)


@pytest.fixture
def no_collections():
    """An interrupt that lands in a collection's callbacks, such as Hypothesis's, is reported and lost."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.usefixtures("no_collections")
def test_after_many_real_interrupts_another_thread_can_put_and_close():
    sink, items, armed = Sink(), count(), []
    batcher = Batcher(sink, key=bool, capacity=2000)
    batcher.start()

    def interrupt():
        raise KeyboardInterrupt

    def put_until_interrupted():  # apart, since Python 3.13 leaves the loop's jump outside a `with`
        armed.append(interrupt)
        while armed:  # one that lands in a finalizer is swallowed there
            batcher.put(next(items))

    with every_millisecond(lambda: armed and armed.pop()()):
        for _ in range(300):
            with suppress(KeyboardInterrupt):
                put_until_interrupted()
    closer = threading.Thread(target=lambda: (batcher.put(-1), batcher.close()))
    closer.start()
    closer.join(PATIENCE)
    stats = batcher.stats()
    assert (stats.health, stats.pending) == ("closed", 0)
    assert stats.accepted == len(sink.items) == len(set(sink.items)) >= next(items) - 300


def test_destructors_put_from_inside_the_batcher():
    class Noisy:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            batcher.put("destroyed")

    sink, threshold = Sink(), gc.get_threshold()
    with Batcher(sink, key=len, capacity=20_000) as batcher:
        gc.set_threshold(1)
        try:
            for _ in range(2000):
                Noisy()
                batcher.put("plain")
        finally:
            gc.set_threshold(*threshold)
            gc.collect()
    assert (sink.items.count("plain"), sink.items.count("destroyed")) == (2000, 2000)


def test_the_sink_and_its_callbacks_get_full_rather_than_wait_for_themselves():
    refused = []

    def reenter(_=None):
        for call in (lambda: batcher.put("again"), lambda: batcher.write("again"), batcher.flush):
            try:
                call()
            except (Full, StillPending) as error:
                refused.append(type(error))

    sink = Sink(lambda batch: reenter() or RuntimeError())
    batcher = Batcher(sink, capacity=1, classify=lambda error: reenter() or BadItem, dead_letters=reenter)
    batcher.put("item")
    assert batcher.flush().dead == 1
    assert refused == [Full, Full, StillPending] * 3
    batcher.close()


def test_a_sink_may_close_its_own_batcher():
    sink = Sink(lambda batch: batcher.close() and None, stalled=True)
    batcher = Batcher(sink, batch_size=1)
    batcher.put_many("ab")
    sink.gate.set()
    until(lambda: sink.events == ["write", "write", "close"])
