"""Admission, batching, scheduling and closing, as plain calls."""

import math

import pytest

from forebay import BadItem, Unavailable
from forebay.engine.core.draining.flush import Flush
from forebay.engine.core.intake.admission import ACCEPTED, CLOSED, DROPPED, NO_ROOM
from forebay.engine.core.pending import lifecycle
from forebay.engine.core.pending.lifecycle import Event, Phase
from tests.engine.support import Core, FakeWaiter


def test_a_batch_leaves_when_it_is_full_or_has_waited():
    core = Core(batch_size=3, max_wait=2)
    core.offer_all("abcd", now=10)
    first = core.send(10)
    assert (first.call.batch.items, first.call.batch.trigger) == (list("abc"), "size")
    core.succeed(first, 10.5)
    assert core.next_job(10.5) == 1.5
    second = core.send(12)
    assert (second.call.batch.items, second.call.batch.trigger) == (["d"], "time")


def test_an_idle_worker_sleeps_until_an_item_wakes_it():
    core = Core()
    assert core.next_job(0) == math.inf
    core.offer("a")
    assert core.worker.wakes == 1


def test_room_is_freed_only_when_an_item_is_settled():
    core = Core(capacity=2, batch_size=2)
    assert core.offer_all("ab") == {ACCEPTED}
    job = core.send(0)
    assert core.offer("c") is NO_ROOM
    core.succeed(job, 1)
    assert core.offer("c") is ACCEPTED


@pytest.mark.parametrize(("overflow", "kept"), [("drop_newest", "ab"), ("drop_oldest", "bc")])
def test_a_drop_policy_counts_what_it_drops(overflow, kept):
    core = Core(capacity=2, batch_size=2, overflow=overflow)
    assert [core.offer(item) for item in "abc"] == [ACCEPTED, ACCEPTED, DROPPED]
    Flush(core.results)
    sent = []
    while core.state.held:
        core.succeed(job := core.send(0), 0)
        sent += job.call.batch.items
    assert (sent, core.stats().dropped, core.stats().accepted) == (list(kept), 1, 3)


def test_blocked_producers_get_free_room_in_the_order_they_arrived():
    core, first, second = Core(capacity=1, batch_size=1), FakeWaiter(), FakeWaiter()
    core.offer("a")
    for waiter in (first, second):
        core.admission.start_waiting(waiter, 0)
    core.succeed(core.send(0), 0)
    assert (first.wakes, second.wakes) == (1, 0)
    assert [core.offer("b", waiter=second), core.offer("b"), core.offer("b", waiter=first)] == [
        NO_ROOM,
        NO_ROOM,
        ACCEPTED,
    ]


def test_a_window_takes_items_without_admission_and_refuses_them_once_closed():
    core = Core(batch_size=100)
    core.offer_all(range(16))
    window = core.state.window
    window.slots[window.tickets.pop()] = 16
    late_ticket = window.tickets.pop()
    assert core.stats().accepted == 17
    with pytest.raises(IndexError):
        window.slots[late_ticket] = 17
    assert core.send(1).call.batch.items == list(range(17))


def test_a_key_has_one_batch_in_flight():
    core = Core(key=len, batch_size=1, concurrency=3)
    for item, key in ("a1", "b1", "c2"):
        core.offer(item, key=key)
    jobs = [core.send(0, FakeWaiter()) for _ in range(2)]
    assert ([job.call.batch.items for job in jobs], core.next_job(0)) == ([["a"], ["c"]], math.inf)
    core.succeed(jobs[0], 0)
    assert core.send(0).call.batch.items == ["b"]


def test_an_outage_keeps_the_batch_whole_and_honours_retry_after():
    core = Core(batch_size=2)
    core.offer_all("ab")
    core.fail(core.send(0), Unavailable(retry_after=7), 1)
    assert (core.next_job(1), core.stats().health) == (7, "retrying")
    assert core.send(8).call.batch.items == list("ab")


def test_a_bad_item_is_pending_until_its_dead_letter_is_stored():
    core = Core(batch_size=1)
    core.offer("a")
    flush = Flush(core.results)
    core.fail(core.send(0), BadItem(), 0)
    assert (core.stats().in_flight, flush.is_done()) == (1, False)
    assert core.store_dead_letters(0) == [("a", "bad_item")]
    assert (core.stats().dead, flush.is_done()) == (1, True)


def test_closing_refuses_items_drains_and_then_ends_the_workers():
    core = Core(max_wait=60)
    core.offer("a")
    core.closing.begin(0)
    assert core.offer("b") is CLOSED
    core.succeed(core.send(0), 0)
    assert core.next_job(0) is None
    core.closing.sink_closed()
    assert (core.state.phase, core.closing.give_up()) == (Phase.CLOSED, None)


def test_giving_up_marks_an_abandoned_call_and_ignores_its_late_result():
    core = Core(batch_size=1)
    core.offer_all("ab")
    job = core.send(0)
    failed = core.closing.give_up()
    assert [(each.batch.items, each.batch.maybe_written) for each in failed] == [
        (["a"], True),
        (["b"], False),
    ]
    core.succeed(job, 1)
    assert (core.stats().written, core.closing.take_unwritten(), core.closing.take_unwritten()) == (
        0,
        ["a", "b"],
        [],
    )


def test_repair_undoes_an_item_that_never_reached_its_batch():
    core = Core()
    core.offer("a")
    core.state.accumulator.oldest().number_from(1, 1, 1)  # interrupted before the append to `items`
    core.state.repair()
    assert (core.stats().accepted, list(core.send(1).call.batch.numbers)) == (1, [0])


@pytest.mark.parametrize("phase", Phase)
def test_every_phase_can_finish_and_none_reopens(phase):
    for event in (Event.GIVE_UP, Event.SAVED):
        assert Phase.OPEN not in lifecycle.TRANSITIONS[phase].values()
        phase = lifecycle.TRANSITIONS[phase].get(event, phase)
    assert phase in lifecycle.FINISHED
