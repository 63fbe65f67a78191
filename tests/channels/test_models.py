"""Random scripts of calls, cancellations and single turns of the loop, checked against plain models.

A call takes effect in the turn in which it returns, so the model follows calls as they end. Whenever the
loop has settled, a call that still waits must be one that the model would keep waiting.
"""

import asyncio
import itertools
import math
import random
from collections import deque

import pytest

from forebay.channels import Closed, Empty, Full, Lagged, bounded, broadcast, oneshot, unbounded, watch
from tests.channels.support import settle

SCRIPTS = 300
STEPS = 60


class Model:
    def __init__(self, sender, receiver):
        self.senders, self.receivers = [sender], [receiver]
        self.open = {sender, receiver}
        self.calls = {}
        self.numbers = itertools.count(1)

    def any_open(self, handles):
        return any(handle in self.open for handle in handles)

    def sendable(self, sender):
        return sender in self.open and self.any_open(self.receivers)

    async def play(self, chance):
        self.chance = chance
        moves = [*self.moves(), self.cancel, self.cancel, self.clone]
        for _ in range(STEPS):
            (self.close if chance.random() < 0.03 else chance.choice(moves))()
            pause = chance.choice([0, 0, 0, 1, 1, 2, "settle"])
            await (self.check_settled() if pause == "settle" else settle(pause))
        for sender in self.senders:
            self.close(sender)
        self.finish()
        await self.check_settled()
        assert not self.calls

    def finish(self):
        pass

    async def check_settled(self):
        await settle(2 * len(self.calls) + 3)
        for task in [task for task in self.calls if task.done()]:
            del self.calls[task]
            if not task.cancelled():
                task.result()
        for may_wait in self.calls.values():
            assert may_wait(), "a wake-up was lost"
        self.check_stats(self.senders[0].stats())

    def start(self, call, may_wait):
        self.calls[asyncio.create_task(call)] = may_wait

    def cancel(self):
        if self.calls:
            self.chance.choice(list(self.calls)).cancel()

    def clone(self):
        handles = self.chance.choice([self.senders, self.receivers])
        source = self.chance.choice(handles)
        if source in self.open and len(handles) < 3:
            handles.append(source.clone())
            self.open.add(handles[-1])
            self.cloned(source, handles[-1])

    def cloned(self, source, clone):
        pass

    def close(self, handle=None):
        handle = handle or self.chance.choice(self.senders + self.receivers)
        handle.close()
        self.open.discard(handle)


class QueueModel(Model):
    def __init__(self, ends, capacity, overflow):
        super().__init__(*ends)
        self.capacity, self.overflow = capacity, overflow
        self.items, self.permits, self.line = deque(), [], []
        self.dropped = self.rejected = self.peak = self.lingering = 0

    def moves(self):
        senders = [self.send, self.send, self.send, self.send_nowait, self.reserve, self.redeem]
        return [*senders, self.recv, self.recv, self.recv_nowait, self.recv_many]

    def room(self):
        return self.capacity - len(self.items) - len(self.permits)

    def finished(self):
        return not (self.any_open(self.senders) and self.any_open(self.receivers)) and not self.permits

    def shut_out(self, receiver):
        if receiver not in self.open and self.any_open(self.receivers):
            return True
        return self.finished() and not self.items

    def accept(self, into, thing):
        if self.room() < 1:
            assert self.overflow.startswith("drop"), "the capacity was exceeded"
            self.dropped += 1
            if self.overflow == "drop_newest" or not self.items:
                return
            self.items.popleft()
        into.append(thing)
        self.peak = max(self.peak, len(self.items) + len(self.permits))

    def refused(self, sender, error):
        assert isinstance(error, Full) == self.sendable(sender)
        if isinstance(error, Full):
            assert self.room() <= len(self.line)
            self.rejected += 1

    def start_sender(self, sender, begin, accept):
        async def call():
            waited = []
            asyncio.get_running_loop().call_soon(waited.append, True)
            ahead, place = len(self.line), object()
            self.line.append(place)
            try:
                result = await begin()
            except (Closed, Full) as error:
                self.refused(sender, error)
            else:
                assert self.sendable(sender)
                if self.overflow == "block":
                    assert self.room() > (self.line.index(place) if waited else ahead), "it jumped the line"
                accept(result)
            finally:
                self.line.remove(place)

        self.start(call(), lambda: self.overflow == "block" and self.room() < 1 and self.sendable(sender))

    def send(self):
        sender, item = self.chance.choice(self.senders), next(self.numbers)
        self.start_sender(sender, lambda: sender.asend(item), lambda _: self.accept(self.items, item))

    def reserve(self):
        sender = self.chance.choice(self.senders)
        self.start_sender(sender, sender.areserve, lambda permit: self.accept(self.permits, permit))

    def send_nowait(self):
        sender, item = self.chance.choice(self.senders), next(self.numbers)
        try:
            sender.send_nowait(item)
        except (Closed, Full) as error:
            assert error.item == item
            self.refused(sender, error)
        else:
            assert self.sendable(sender)
            assert not self.line or self.room() > len(self.line), "it jumped the line"
            self.accept(self.items, item)

    def redeem(self):
        if self.permits:
            with self.permits.pop() as permit:
                if self.chance.random() < 0.7:
                    self.items.append(next(self.numbers))
                    permit.send(self.items[-1])

    def finish(self):
        while self.permits:
            self.redeem()

    def recv(self):
        receiver = self.chance.choice(self.receivers)

        async def call():
            try:
                assert await receiver.arecv() == self.items.popleft()
            except Closed:
                assert self.shut_out(receiver)

        self.start(call(), lambda: self.may_wait(receiver))

    def recv_many(self):
        receiver, max_wait = self.chance.choice(self.receivers), self.chance.choice([0, 0, math.inf])

        async def call():
            self.lingering += bool(max_wait)
            try:
                batch = await receiver.arecv_many(3, max_wait)
            except Closed:
                assert self.shut_out(receiver)
            else:
                assert 1 <= len(batch) <= 3
                assert not max_wait or len(batch) == 3 or len(self.items) == self.capacity or self.finished()
                assert batch == [self.items.popleft() for _ in batch]
            finally:
                self.lingering -= bool(max_wait)

        self.start(call(), lambda: self.may_wait(receiver))

    def may_wait(self, receiver):
        lingers = self.lingering and len(self.items) < min(3, self.capacity) and not self.finished()
        return not self.shut_out(receiver) and (not self.items or lingers)

    def recv_nowait(self):
        receiver = self.chance.choice(self.receivers)
        claims = receiver.stats().blocked_receivers
        try:
            assert receiver.recv_nowait() == self.items.popleft()
            assert len(self.items) >= claims, "it jumped the line"
        except Closed:
            assert self.shut_out(receiver)
        except Empty:
            assert not self.shut_out(receiver)
            assert len(self.items) <= claims

    def check_stats(self, stats):
        assert (stats.length, stats.reserved) == (len(self.items), len(self.permits))
        assert (stats.dropped, stats.rejected, stats.high_watermark) == (
            self.dropped,
            self.rejected,
            self.peak,
        )
        assert stats.blocked_senders == len(self.line)
        assert stats.blocked_senders + stats.blocked_receivers == len(self.calls)


class OneshotModel(QueueModel):
    def __init__(self):
        super().__init__(oneshot(), 1, "reject")

    def moves(self):
        return [self.send, self.send_nowait, *[self.recv, self.recv_nowait] * 3]

    def accept(self, into, thing):
        super().accept(into, thing)
        self.open.difference_update(self.senders)


class BroadcastModel(Model):
    def __init__(self, ends, capacity):
        super().__init__(*ends)
        self.capacity = capacity
        self.unread = {self.receivers[0]: deque()}
        self.lag_events = self.missed = self.peak = self.dropped = 0

    def moves(self):
        return [self.send, self.send, self.recv, self.recv, self.recv, self.subscribe]

    def backlogs(self):
        return [unread for receiver, unread in self.unread.items() if receiver in self.open]

    def cloned(self, source, clone):
        if source in self.unread:
            self.unread[clone] = self.unread[source].copy()

    def subscribe(self):
        if len(self.receivers) < 3:
            self.receivers.append(receiver := self.senders[0].subscribe())
            self.open.add(receiver)
            self.unread[receiver] = deque()

    def send(self):
        sender, item = self.chance.choice(self.senders), next(self.numbers)
        try:
            sender.send(item)
        except Closed:
            assert not self.sendable(sender)
        else:
            assert self.sendable(sender)
            for unread in self.backlogs():
                unread.append(item)
            self.dropped += max(map(len, self.backlogs())) > self.capacity
            self.peak = max(self.peak, self.length())

    def length(self):
        return min(self.capacity, max(map(len, self.backlogs()), default=0))

    def shut_out(self, receiver):
        return receiver not in self.open or not (self.unread[receiver] or self.any_open(self.senders))

    def recv(self):
        receiver = self.chance.choice(self.receivers)
        unread = self.unread[receiver]

        async def call():
            try:
                self.received(await receiver.arecv(), unread)
            except Closed:
                assert self.shut_out(receiver)
            except Lagged as lag:
                self.lagged(lag.missed, unread)

        self.start(call(), lambda: not unread and not self.shut_out(receiver))

    def received(self, item, unread):
        assert len(unread) <= self.capacity
        assert item == unread.popleft()

    def lagged(self, missed, unread):
        assert missed == len(unread) - self.capacity > 0
        for _ in range(missed):
            unread.popleft()
        self.lag_events += 1
        self.missed += missed

    def check_stats(self, stats):
        assert (stats.length, stats.high_watermark, stats.dropped) == (self.length(), self.peak, self.dropped)
        assert (getattr(stats, "lag_events", 0), getattr(stats, "missed", 0)) == (
            self.lag_events,
            self.missed,
        )
        assert stats.blocked_receivers == len(self.calls)


class WatchModel(BroadcastModel):
    def received(self, item, unread):
        assert item == unread[-1]
        unread.clear()

    def lagged(self, missed, unread):
        pytest.fail("a watch never lags")


MODELS = {
    "block-1": lambda: QueueModel(bounded(1), 1, "block"),
    "block-2": lambda: QueueModel(bounded(2), 2, "block"),
    "block-4": lambda: QueueModel(bounded(4), 4, "block"),
    "reject": lambda: QueueModel(bounded(2, "reject"), 2, "reject"),
    "drop_newest": lambda: QueueModel(bounded(2, "drop_newest"), 2, "drop_newest"),
    "drop_oldest": lambda: QueueModel(bounded(2, "drop_oldest"), 2, "drop_oldest"),
    "unbounded": lambda: QueueModel(unbounded(), math.inf, "block"),
    "oneshot": OneshotModel,
    "broadcast": lambda: BroadcastModel(broadcast(3), 3),
    "watch": lambda: WatchModel(watch(0), 1),
}


@pytest.mark.parametrize("kind", MODELS)
def test_follows_its_model(kind):
    with asyncio.Runner() as runner:
        for seed in range(SCRIPTS):
            try:
                runner.run(MODELS[kind]().play(random.Random(seed)))
            except Exception as error:
                error.add_note(f"seed {seed}")
                raise
