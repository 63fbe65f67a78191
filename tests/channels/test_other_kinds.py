import asyncio
import weakref

import pytest

from forebay.channels import Closed, Empty, Lagged, broadcast, oneshot, watch
from tests.channels.support import LONG, blocked, in_thread, on_loop, settle, started


class TestWatch:
    def test_only_changed_marks_a_value_as_seen(self):
        sender, receiver = watch("a")
        assert (receiver.get(), receiver.has_changed()) == ("a", False)
        sender.send("b")
        sender.send("a")
        assert (receiver.get(), receiver.has_changed()) == ("a", True)
        assert not sender.subscribe().has_changed()
        assert receiver.clone().has_changed()
        assert receiver.changed() == "a"
        with pytest.raises(Empty):
            receiver.changed_nowait()

    @on_loop
    async def test_the_last_value_comes_before_closed(self):
        sender, receiver = watch(0)
        with sender:
            await sender.asend(1)
        assert await receiver.achanged() == 1
        with pytest.raises(Closed):
            await receiver.achanged()
        assert receiver.get() == receiver.wait_for(bool) == 1
        with pytest.raises(Closed):
            receiver.wait_for(lambda value: value == 2)

    def test_without_receivers_send_stores_nothing_and_modify_works(self):
        sender, receiver = watch(0)
        receiver.close()
        with pytest.raises(Closed):
            sender.send(5)
        sender.modify(lambda value: value + 1)
        receiver = sender.subscribe()
        assert receiver.get() == 1
        sender.send(2)
        assert receiver.changed() == 2

    def test_modify_is_atomic(self):
        sender, receiver = watch(0)

        def count():
            for _ in range(500):
                sender.modify(lambda value: value + 1)

        for counter in [in_thread(count) for _ in range(4)]:
            counter.result(LONG)
        assert receiver.get() == 2000

    def test_modify_in_place_keeps_the_value(self):
        sender, receiver = watch({})
        sender.modify(lambda value: value.update(a=1))
        assert receiver.changed_nowait() == {"a": 1}

    def test_a_modify_that_raises_sends_nothing(self):
        sender, receiver = watch(0)
        with pytest.raises(ZeroDivisionError):
            sender.modify(lambda value: 1 / value)
        with pytest.raises(RuntimeError, match="interrupted"):
            sender.modify(lambda _: receiver.changed())
        assert not receiver.has_changed()
        in_thread(sender.send, 1).result(LONG)

    def test_wait_for_crosses_threads_and_times_out(self):
        sender, receiver = watch(0)
        with pytest.raises(TimeoutError):
            receiver.wait_for(bool, 0.001)
        waiting = blocked(receiver, asyncio.run, receiver.await_for(lambda value: value >= 2))
        sender.send(1)
        sender.send(2)
        assert waiting.result(LONG) == 2
        assert not receiver.has_changed()

    @on_loop
    async def test_a_sender_that_outruns_wait_for_defeats_neither_the_loop_nor_the_timeout(self):
        sender, receiver = watch(0)
        other = asyncio.create_task(asyncio.sleep(0))
        await receiver.await_for(lambda value: other.done() or sender.send(value + 1), LONG)
        with pytest.raises(TimeoutError):
            receiver.wait_for(lambda value: sender.send(value + 1), 0.005)

    @on_loop
    async def test_wait_for_cancelled_after_a_wake_up_leaves_the_value_unseen(self):
        sender, receiver = watch(0)
        waiting = await started(receiver.await_for(bool))
        sender.send(1)
        waiting.cancel()
        await settle()
        assert receiver.changed_nowait() == 1


class TestBroadcast:
    def test_an_overrun_receiver_is_told_once_and_resumes(self):
        sender, slow = broadcast(3)
        fast = slow.subscribe()
        for item in range(5):
            assert sender.send(item) == 2
            assert fast.recv() == item
        sender.close()
        with pytest.raises(Lagged) as lag:
            list(slow)
        assert lag.value.missed == 2
        assert list(slow) == [2, 3, 4]
        stats = sender.stats()
        assert (stats.lag_events, stats.missed, stats.dropped, stats.high_watermark) == (1, 2, 2, 3)

    def test_one_send_wakes_threads_and_loops(self):
        sender, receiver = broadcast(1)
        calls = [blocked(sender, receiver.clone().recv) for _ in range(2)]
        calls += [blocked(sender, asyncio.run, receiver.clone().arecv()) for _ in range(2)]
        sender.send(1)
        assert [call.result(LONG) for call in calls] == [1] * 4

    def test_it_holds_no_more_than_its_capacity(self):
        sender, _receiver = broadcast(2)
        alive = weakref.WeakSet()
        for _ in range(10):
            alive.add(item := type("Item", (), {})())
            sender.send(item)
        assert len(alive) == 2


class TestOneshot:
    @on_loop
    async def test_a_thread_answers_a_task(self):
        sender, receiver = oneshot()
        in_thread(sender.send, 42)
        assert await receiver == 42
        with pytest.raises(Closed):
            receiver.recv_nowait()

    def test_a_second_value_is_given_back(self):
        sender, receiver = oneshot()
        sender.send(1)
        with pytest.raises(Closed, match="one value") as raised:
            sender.send(2)
        assert raised.value.item == 2
        receiver.close()
        assert receiver.recv() == 1

    def test_a_dropped_sender_fails_the_receiver(self):
        sender, receiver = oneshot()
        waiting = blocked(receiver, receiver.recv)
        del sender
        assert isinstance(waiting.exception(LONG), Closed)

    def test_a_worker_learns_that_its_answer_is_unwanted(self):
        sender, receiver = oneshot()
        waiting = in_thread(sender.wait_closed)
        del receiver
        waiting.result(LONG)
        with pytest.raises(Closed):
            sender.send(1)
