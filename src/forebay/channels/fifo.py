"""The state of a first-in, first-out channel: each item goes to one receiver.

A step that pushes an item out returns it, so that its destructor runs outside the lock.

Most sends and receives have nobody to wake and nothing to count. `notify` works out for which lengths of
the queue that is so, and `offer` and `poll` then only compare and move the item, with no call under the lock.
A step that is given a turn leaves `notify` to the wait, which calls it once the line is up to date.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar

from forebay.channels.core import NOTHING, Channel, End, Maybe
from forebay.channels.stats import ChannelStats
from forebay.channels.turns import Turn
from forebay.errors import Closed, Full, PutTimeout
from forebay.waiting import FOREVER, Waiter

T = TypeVar("T")

Overflow: TypeAlias = Literal["block", "reject", "drop_newest", "drop_oldest"]


class Fifo(Channel[T]):
    def __init__(self, capacity: int, overflow: Overflow) -> None:
        super().__init__()
        self.capacity = capacity
        self.overflow = overflow
        self.items: deque[T] = deque()
        self.permits: set[object] = set()
        self.readers: set[End] = set()
        """Receivers that have not been dropped. A closed one may still read the backlog."""
        self.rejected = self.timed_out = self.dropped = self.high_watermark = 0
        self.send_wait_max = 0.0
        self._lock = self.guard.lock
        self._plain_send_below = self._plain_take_above = self._plain_take_up_to = 0
        self._drops = overflow in ("drop_newest", "drop_oldest")

    # Sending.

    def offer(self, end: End, item: T) -> bool:
        """Send without waiting. False if there is no room."""
        if self.interrupted():
            return self._offer_mid_step(end, item)
        try:
            self._lock.acquire()
            if plain := len(self.items) < self._plain_send_below and end in self.senders:
                self.items.append(item)
            else:
                # Not `and`, here or in `poll`: Python 3.14 leaves its jumps outside the reach of `except`.
                full = (len(self.items) >= self.capacity) & (end in self.senders) & bool(self.receivers)
            self._lock.release()
            if self.deferred:
                self.catch_up()
        except BaseException:
            self.recover()
            raise
        return plain or ((self._drops or not full) and self.run(self.put, None, end, item) is not NOTHING)

    def _offer_mid_step(self, end: End, item: T) -> bool:
        self.check_sendable(end, item)
        if self._drops:
            self.deferred.append(partial(self._admit, None, item))
        elif self._room(None) > 1:  # the step that was interrupted may have counted on one place
            self.items.append(item)
            self.deferred.append(self.notify)
        else:
            return False
        return True

    def put(self, turn: Turn | None, end: End, item: T) -> object:
        self.check_sendable(end, item)
        return self._admit(turn, item)

    def _admit(self, turn: Turn | None, item: T) -> object:
        displaced = None
        if self._room(turn) < 1:
            if not self._drops:
                return NOTHING
            self.dropped += 1
            if self.overflow == "drop_newest" or not self.items:
                return item
            displaced = self.items.popleft()
        self.items.append(item)
        if turn is None:
            self.notify()
        return displaced

    def reserve(self, turn: Turn | None, end: End, permit: object) -> object:
        self.check_sendable(end, None)
        displaced = None
        if self._room(turn) < 1:
            if self.overflow != "drop_oldest" or not self.items:
                return NOTHING
            self.dropped += 1
            displaced = self.items.popleft()
        self.permits.add(permit)
        if turn is None:
            self.notify()
        return displaced

    def redeem(self, permit: object, *items: T) -> bool:
        """Give up `permit`, putting an item in its place if there is one. False if it was used up."""
        if permit not in self.permits:
            return False
        self._note_peak()
        self.permits.discard(permit)
        self.items.extend(items)
        self._discard_unreadable()  # the caller still holds the item, so no destructor runs here
        self.notify()
        return True

    def _room(self, turn: Turn | None) -> float:
        room = self.capacity - len(self.items) - len(self.permits)
        if room > 0 and self.sending.waiters:
            return room - self.sending.claims_before(turn)
        return room

    def _note_peak(self) -> None:
        # Use peaks just before it falls, so sends need not measure it.
        if (used := len(self.items) + len(self.permits)) > self.high_watermark:
            self.high_watermark = used

    # When there is no room.

    async def wait_for_room(
        self, waiter: Waiter, seconds: float, step: Callable[..., object], end: End, arg: Any, item: T | None
    ) -> None:
        if self.overflow != "block" or self.interrupted():
            self.refuse(item)
        began = monotonic()
        try:
            if await self.wait(waiter, seconds, self.sending, step, end, arg) is NOTHING:
                self.run(self._count_timeout)
                raise PutTimeout(
                    f"the channel stayed full (capacity {self.capacity}) for {seconds:g} s; "
                    "receive faster, or raise the capacity or the timeout",
                    item,
                )
        finally:
            if (waited := monotonic() - began) > self.send_wait_max:
                self.run_soon(self._count_wait, waited)

    def refuse(self, item: T | None) -> NoReturn:
        self.run_soon(self._count_rejection)
        if self.interrupted():
            raise Full(
                "a signal handler or destructor interrupted this channel, and cannot wait for room", item
            )
        raise Full(f"the channel is full (capacity {self.capacity}); try later, or raise the capacity", item)

    def _count_rejection(self) -> None:
        self.rejected += 1

    def _count_timeout(self) -> None:
        self.timed_out += 1

    def _count_wait(self, seconds: float) -> None:
        self.send_wait_max = max(self.send_wait_max, seconds)

    # Receiving.

    def poll(self, end: End) -> Maybe[T]:
        if self.interrupted():
            return super().poll(end)
        item: Maybe[T] = NOTHING
        try:
            self._lock.acquire()
            if self._plain_take_above < len(self.items) <= self._plain_take_up_to and end in self.receivers:
                item = self.items.popleft()
            else:
                empty = (not self.items) & (end in self.receivers) & bool(self.senders)
            self._lock.release()
            if self.deferred:
                self.catch_up()
        except BaseException:
            self.recover()
            raise
        return super().poll(end) if item is NOTHING and not empty else item

    def take(self, turn: Turn | None, end: End) -> Maybe[T]:
        if self._available(turn, end) < 1:
            return NOTHING
        item = self.items.popleft()
        if turn is None:
            self.notify()
        return item

    def take_many(self, turn: Turn | None, end: End, limit: int, max_wait: float) -> Maybe[list[T]]:
        count = int(min(limit, self._available(turn, end)))
        if turn is not None and max_wait:
            if count < 1:
                turn.wants, turn.look_at = 1, FOREVER
            elif count < limit and self._may_grow() and not turn.last_look:
                turn.wants, turn.look_at = limit, min(turn.look_at, monotonic() + max_wait)
                if monotonic() < turn.look_at:
                    return NOTHING
        if count < 1:
            return NOTHING
        popleft = self.items.popleft
        batch = [popleft() for _ in range(count)]
        if turn is None:
            self.notify()
        return batch

    def _available(self, turn: Turn | None, end: End) -> float:
        # Once the last receiver is closed nobody else will read the backlog, so a closed one still may.
        if end not in self.receivers and self.receivers:
            raise Closed("this receiver is closed")
        if not self.items:
            if self._finished() and not self.items:  # a signal handler may have sent in between
                raise Closed("the channel is closed, and its backlog has been read")
            return 0
        self._note_peak()
        if self.receiving.waiters:
            return len(self.items) - self.receiving.claims_before(turn)
        return len(self.items)

    def attach(self, side: set[End], end: End, source: End | None) -> None:
        super().attach(side, end, source)
        if side is self.receivers:
            self.readers.add(end)

    def abandon(self, side: set[End], end: End) -> object:
        self.readers.discard(end)
        self.detach(side, end)
        return self._discard_unreadable()

    def _discard_unreadable(self) -> deque[T] | None:
        """Let go of a backlog that nobody can read: it may hold senders whose replies are waited for."""
        if self.readers or not self.items:
            return None
        self._note_peak()
        backlog, self.items = self.items, deque()
        self.dropped += len(backlog)
        return backlog

    def _finished(self) -> bool:
        return not ((self.senders and self.receivers) or self.permits or self.deferred)

    def _may_grow(self) -> bool:
        return len(self.items) < self.capacity and not self._finished()

    def notify(self) -> None:
        length, places = len(self.items), self.capacity - len(self.permits)
        send_below = places - len(self.sending.waiters) if self.receivers else 0
        take_up_to = self.high_watermark - len(self.permits)
        if self.receiving.waiters:
            wakes_at = self.receiving.offer(length if self._may_grow() else FOREVER)
            if wakes_at < FOREVER:
                send_below = min(send_below, int(wakes_at) - 1, self.capacity - 1)
        if self.sending.waiters and self.sending.offer(places - length) < FOREVER:
            take_up_to = 0
        self._plain_send_below = send_below
        self._plain_take_above, self._plain_take_up_to = len(self.receiving.waiters), take_up_to

    def empty(self) -> object:
        backlog, self.items = self.items, deque()
        self.permits.clear()
        self.rejected = self.timed_out = self.dropped = self.high_watermark = 0
        self.send_wait_max = 0.0
        return backlog

    def snapshot(self) -> ChannelStats:
        self._note_peak()
        return ChannelStats(
            rejected=self.rejected,
            timed_out=self.timed_out,
            dropped=self.dropped,
            length=len(self.items),
            reserved=len(self.permits),
            high_watermark=self.high_watermark,
            send_wait_max=self.send_wait_max,
            **self.common_figures(),
        )
