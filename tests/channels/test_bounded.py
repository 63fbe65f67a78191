import asyncio
import copy
import dataclasses
import gc
import itertools
import threading
import time

import pytest

from forebay.channels import (
    BroadcastStats,
    Closed,
    Empty,
    ExecutorStats,
    Full,
    PutTimeout,
    bounded,
    broadcast,
    call_queue,
    oneshot,
    unbounded,
    watch,
)
from tests.channels.support import LONG, blocked, in_thread, on_loop, settle, started


def filled(*items, overflow="block"):
    sender, receiver = bounded(len(items), overflow)
    for item in items:
        sender.send(item)
    return sender, receiver


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (lambda: bounded(0), "capacity"),
        (lambda: bounded(1.5), "capacity"),
        (lambda: broadcast(0), "capacity"),
        (lambda: bounded(1, "caller_runs"), "overflow"),
        (lambda: bounded(1)[0].send(1, timeout=-1), "timeout"),
        (lambda: bounded(1)[1].recv(float("nan")), "timeout"),
        (lambda: bounded(1)[1].recv_many(0), "limit"),
        (lambda: bounded(1)[1].recv_many(1, max_wait=-1), "max_wait"),
    ],
)
def test_a_bad_argument_is_named(call, names):
    with pytest.raises(ValueError, match=names):
        call()


def test_a_failed_send_gives_the_item_back_and_keeps_it_out_of_the_message():
    sender, receiver = filled(1)
    with pytest.raises(PutTimeout) as late:
        sender.send("secret", timeout=0.01)
    with pytest.raises(Full) as full:
        sender.send_nowait("secret")
    receiver.close()
    with pytest.raises(Closed) as closed:
        sender.send("secret")
    assert [type(raised.value) for raised in (late, full, closed)] == [PutTimeout, Full, Closed]
    for raised in (late, full, closed):
        assert raised.value.item == "secret"
        assert "secret" not in repr(raised.value)
    stats = sender.stats()
    assert (stats.timed_out, stats.rejected, stats.length, stats.blocked_senders) == (1, 1, 1, 0)
    assert stats.send_wait_max >= 0.01


@pytest.mark.parametrize(("overflow", "kept"), [("drop_newest", [1, 2]), ("drop_oldest", [3, 4])])
def test_drop_policies(overflow, kept):
    sender, receiver = filled(1, 2, overflow=overflow)
    sender.send(3)
    sender.send_nowait(4)
    assert receiver.recv_many_nowait(5) == kept
    assert receiver.stats().dropped == 2


def test_an_empty_channel_is_not_a_closed_one():
    sender, receiver = bounded(1)
    with pytest.raises(Empty):
        receiver.recv_nowait()
    with pytest.raises(Empty):
        receiver.recv_many_nowait(2)
    with pytest.raises(TimeoutError):
        receiver.recv(0.001)
    with pytest.raises(TimeoutError):
        receiver.recv_many(2, timeout=0.001)
    sender.send(None)
    sender.close()
    assert list(receiver) == [None]
    with pytest.raises(Closed):
        receiver.recv_many(2)


def test_blocked_threads_and_tasks_are_served_in_arrival_order():
    sender, receiver = filled(0, 1, 2)
    for item in range(3, 9):
        send = sender.send if item % 2 else lambda item: asyncio.run(sender.asend(item))
        blocked(sender, send, item)
    received = []
    while len(received) < 9:
        received += receiver.recv_many(3, timeout=LONG)
    assert received == list(range(9))


def test_blocked_receivers_are_served_in_arrival_order():
    sender, receiver = bounded(5)
    calls = [blocked(receiver, receiver.recv) for _ in range(5)]
    for item in range(5):
        sender.send(item)
    assert [call.result(LONG) for call in calls] == list(range(5))


@on_loop
async def test_many_tasks_that_send_once_keep_their_order():
    sender, receiver = bounded(1)
    tasks = [asyncio.create_task(sender.asend(item)) for item in range(300)]
    assert [await receiver.arecv() for _ in tasks] == list(range(300))


@pytest.mark.parametrize("capacity", [1, 7, 1000])
def test_threads_and_loops_together_lose_and_repeat_nothing(capacity):
    sender, receiver = bounded(capacity)
    each = 600

    def produce(end, name):
        with end:
            for number in range(each):
                end.send((name, number))

    async def produce_on_loop(end, name):
        async with end:
            for number in range(each):
                await end.asend((name, number))

    async def consume_with_cancellations():
        items = []
        for turn in itertools.count():
            try:
                async with asyncio.timeout(0.0001 * (turn % 3)):
                    items += await receiver.arecv_many(5, max_wait=0.0001)
            except TimeoutError:
                pass
            except Closed:
                break
        return items

    async def consume():
        return [item async for item in receiver]

    producers = [in_thread(produce, sender.clone(), name) for name in "ab"]
    producers += [in_thread(asyncio.run, produce_on_loop(sender.clone(), name)) for name in "cd"]
    sender.close()
    consumers = [in_thread(list, receiver), in_thread(list, receiver.clone())]
    consumers += [in_thread(asyncio.run, call()) for call in (consume, consume_with_cancellations)]
    shares = [consumer.result(60) for consumer in consumers]
    assert [producer.exception() for producer in producers] == [None] * 4
    assert sorted(itertools.chain(*shares)) == list(itertools.product("abcd", range(each)))
    for share, name in itertools.product(shares, "abcd"):
        own = [item for item in share if item[0] == name]
        assert own == sorted(own)
    assert receiver.stats().high_watermark <= capacity


class TestRecvMany:
    @on_loop
    async def test_the_deadline_starts_at_the_first_item(self):
        sender, receiver = bounded(10)
        call = await started(receiver.arecv_many(5, max_wait=0.02))
        await asyncio.sleep(0.03)
        began = time.monotonic()
        sender.send(1)
        assert await call == [1]
        assert time.monotonic() - began >= 0.02

    @on_loop
    async def test_later_items_do_not_extend_the_deadline(self):
        sender, receiver = unbounded()
        call = await started(receiver.arecv_many(10**9, max_wait=0.01))
        async with asyncio.timeout(LONG):
            while not call.done():
                sender.send(1)
                await asyncio.sleep(0)
        assert len(call.result()) == sender.stats().high_watermark

    @pytest.mark.parametrize("ending", ["limit", "full", "closed"])
    def test_the_linger_ends_when_no_more_can_be_had(self, ending):
        sender, receiver = bounded(2 if ending == "full" else 10)
        sender.send(1)
        call = blocked(receiver, receiver.recv_many, 2 if ending == "limit" else 5, max_wait=3600)
        sender.send(2)
        if ending == "closed":
            sender.close()
        assert call.result(LONG) == [1, 2]

    def test_the_timeout_cuts_the_linger_short(self):
        sender, receiver = bounded(10)
        sender.send(1)
        assert receiver.recv_many(5, max_wait=3600, timeout=0.01) == [1]

    @on_loop
    async def test_cancelled_while_it_lingers_it_loses_nothing(self):
        sender, receiver = bounded(10)
        lingering = await started(receiver.arecv_many(5, max_wait=3600))
        behind = await started(receiver.arecv_many(5))
        sender.send(1)
        sender.send(2)
        await settle()
        lingering.cancel()
        assert await behind == [1, 2]


class TestPermits:
    def test_one_outlives_the_close_and_sends_once(self):
        sender, receiver = bounded(1)
        permit = sender.reserve()
        with pytest.raises(Full):
            sender.reserve_nowait()
        sender.close()
        receiver.close()
        received = blocked(receiver, list, receiver)
        permit.send(1)
        assert received.result(LONG) == [1]
        with pytest.raises(Closed) as raised:
            permit.send(2)
        assert raised.value.item == 2

    def test_dropping_one_frees_its_place(self):
        sender, receiver = bounded(1)
        permit = sender.reserve_nowait()
        blocked(sender, sender.send, 1)
        del permit
        assert receiver.recv(LONG) == 1

    def test_reserve_times_out(self):
        sender, _receiver = filled(1)
        with pytest.raises(PutTimeout):
            sender.reserve(0.001)
        assert sender.stats().reserved == 0


class TestClosing:
    def test_a_dropped_sender_ends_the_receiver(self):
        sender, receiver = bounded(1)
        received = blocked(receiver, list, receiver)
        del sender
        assert received.result(LONG) == []

    def test_a_dropped_receiver_fails_a_blocked_send(self):
        sender, receiver = filled(1)
        sent = blocked(sender, sender.send, 2)
        del receiver
        assert isinstance(sent.exception(LONG), Closed)
        assert sent.exception().item == 2

    def test_a_request_that_can_never_be_read_fails_its_reply(self):
        sender, receiver = bounded(1)
        reply_sender, reply = oneshot()
        sender.send(("request", reply_sender))
        del reply_sender, receiver
        with pytest.raises(Closed):
            reply.recv_nowait()
        assert (sender.stats().dropped, sender.stats().high_watermark) == (1, 1)

    @on_loop
    async def test_wait_closed_waits_for_the_last_receiver(self):
        sender, receiver = filled(1)
        clone = receiver.clone()
        waiting = await started(sender.await_closed())
        receiver.close()
        with pytest.raises(TimeoutError):
            sender.wait_closed(0.001)
        assert not sender.is_closed()
        clone.close()
        await waiting
        assert sender.is_closed()
        assert list(clone) == [1]

    def test_a_handle_is_cloned_while_open_and_never_copied(self):
        sender, _receiver = bounded(1)
        with pytest.raises(TypeError, match="clone"):
            copy.copy(sender)
        sender.close()
        with pytest.raises(Closed):
            sender.clone()


class TestLoops:
    @pytest.mark.parametrize("make", [unbounded, lambda: bounded(1, "drop_oldest"), lambda: watch(0)])
    @on_loop
    async def test_a_sender_that_never_waits_lets_others_run(self, make):
        sender, _receiver = make()
        other = asyncio.create_task(asyncio.sleep(0))
        for item in range(1000):
            await sender.asend(item)
        assert other.done()

    @pytest.mark.parametrize("receive", [lambda end: end.arecv(), lambda end: end.arecv_many(1), anext])
    @on_loop
    async def test_a_receiver_that_never_waits_lets_others_run(self, receive):
        _sender, receiver = filled(*range(1000))
        other = asyncio.create_task(asyncio.sleep(0))
        for _ in range(1000):
            await receive(receiver)
        assert other.done()

    @pytest.fixture
    def loop(self):
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)  # these tests abandon tasks on purpose
        yield loop
        loop.close()
        gc.collect()

    @pytest.mark.parametrize("when", ["before", "after"])
    def test_a_task_whose_loop_closes_swallows_no_wake_up(self, loop, when, monkeypatch):
        monkeypatch.setattr(call_queue, "POLL_SECONDS", 0.01 if when == "after" else 3600)
        sender, receiver = bounded(1)
        loop.run_until_complete(started(receiver.arecv()))
        behind = blocked(receiver, receiver.recv)
        if when == "after":
            loop.call_soon(sender.send, 1)
            loop.stop()
            loop.run_forever()
        loop.close()
        if when == "before":
            sender.send(1)
        assert behind.result(LONG) == 1

    def test_a_sender_whose_loop_closed_holds_no_place(self, loop):
        sender, receiver = filled(1)
        loop.run_until_complete(started(sender.asend(2)))
        loop.close()
        assert receiver.recv() == 1
        sender.send_nowait(3)
        assert receiver.recv() == 3

    def test_a_task_whose_loop_only_paused_carries_on(self, loop):
        sender, receiver = bounded(1)
        task = loop.run_until_complete(started(receiver.arecv()))
        sender.send(1)
        assert loop.run_until_complete(task) == 1

    @on_loop
    async def test_a_blocking_send_on_a_loop_does_not_queue_behind_that_loop(self):
        sender, receiver = filled(1)
        task = await started(sender.asend(3))
        threading.Timer(0.01, receiver.recv).start()
        sender.send(2, timeout=LONG)
        assert [await receiver.arecv(), await receiver.arecv()] == [2, 3]
        await task


@pytest.mark.parametrize("kind", [BroadcastStats, ExecutorStats])
def test_every_figure_describes_itself(kind):
    for field in dataclasses.fields(kind):
        assert field.metadata["kind"] in ("counter", "gauge")
        assert field.metadata["help"]
