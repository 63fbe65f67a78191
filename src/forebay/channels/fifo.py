"""The state of a first-in, first-out channel, in which each item goes to one receiver.

Items and permits together never exceed the capacity. A step that drops an item returns it, so that the
item's destructor runs outside the lock.

Most sends and receives have no waiter to wake and no stat to update. `notify` works out the queue lengths for
which that holds. At those lengths `offer` and `poll` take a fast path that only moves the item.
A step that is given a `WaitingCall` does not call `notify`: `wait` does, once it has updated the waiters.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar

from forebay.channels.call_queue import WaitingCall
from forebay.channels.core import NOTHING, Channel, End, Maybe
from forebay.channels.stats import ChannelStats
from forebay.errors import Closed, Full, PutTimeout
from forebay.waiting import FOREVER, Waiter

T = TypeVar("T")

Overflow: TypeAlias = Literal["block", "reject", "drop_newest", "drop_oldest"]


class FifoChannel(Channel[T]):
    """Owns the queued items, the permits and their stats, all under the channel's lock."""

    def __init__(self, capacity: int, overflow: Overflow) -> None:
        super().__init__()
        self.capacity = capacity
        self.overflow = overflow
        self.items: deque[T] = deque()
        self.permits: set[object] = set()
        self.live_receivers: set[End] = set()
        """Receivers that have not been garbage collected. A closed one may still read the backlog."""
        self.rejected = self.timed_out = self.dropped = self.high_watermark = 0
        self.send_wait_max = 0.0
        self._lock = self.lock.lock
        self._fast_send_below = self._fast_take_above = self._fast_take_up_to = 0
        self._drops = overflow in ("drop_newest", "drop_oldest")

    # Sending.

    def offer(self, end: End, item: T) -> bool:
        """Send without waiting. False if there is no room."""
        if self.is_reentered():
            return self._offer_reentrant(end, item)
        try:
            self._lock.acquire()
            if sent := len(self.items) < self._fast_send_below and end in self.senders:
                self.items.append(item)
            else:
                # Not `and`, here or in `poll`: Python 3.14 leaves its jumps outside the reach of `except`.
                full = (len(self.items) >= self.capacity) & (end in self.senders) & bool(self.receivers)
            self._lock.release()
            if self.deferred:
                self.run_deferred()
        except BaseException:
            self.release_after_interrupt()
            raise
        return sent or ((self._drops or not full) and self.run(self.put, None, end, item) is not NOTHING)

    def _offer_reentrant(self, end: End, item: T) -> bool:
        self.check_sendable(end, item)
        if self._drops:
            self.deferred.append(partial(self._admit, None, item))
        elif self._room(None) > 1:  # the step that was interrupted may have counted on one slot
            self.items.append(item)
            self.deferred.append(self.notify)
        else:
            return False
        return True

    def put(self, call: WaitingCall | None, end: End, item: T) -> object:
        self.check_sendable(end, item)
        return self._admit(call, item)

    def _admit(self, call: WaitingCall | None, item: T) -> object:
        displaced = None
        if self._room(call) < 1:
            if not self._drops:
                return NOTHING
            self.dropped += 1
            if self.overflow == "drop_newest" or not self.items:
                return item
            displaced = self.items.popleft()
        self.items.append(item)
        if call is None:
            self.notify()
        return displaced

    def reserve(self, call: WaitingCall | None, end: End, permit: object) -> object:
        self.check_sendable(end, None)
        displaced = None
        if self._room(call) < 1:
            if self.overflow != "drop_oldest" or not self.items:
                return NOTHING
            self.dropped += 1
            displaced = self.items.popleft()
        self.permits.add(permit)
        if call is None:
            self.notify()
        return displaced

    def release_permit(self, permit: object, *items: T) -> bool:
        """Free the slot of `permit`, or fill it if an item is given. False if it was already released."""
        if permit not in self.permits:
            return False
        self._update_high_watermark()
        self.permits.discard(permit)
        self.items.extend(items)
        self._discard_unreadable()  # the caller still holds the item, so no destructor runs here
        self.notify()
        return True

    def _room(self, call: WaitingCall | None) -> float:
        room = self.capacity - len(self.items) - len(self.permits)
        if room > 0 and self.sending.waiters:
            return room - self.sending.claims_ahead_of(call)
        return room

    def _update_high_watermark(self) -> None:
        # Usage is highest just before it falls, so only receives need to measure it.
        if (used := len(self.items) + len(self.permits)) > self.high_watermark:
            self.high_watermark = used

    # When there is no room.

    async def wait_for_room(
        self, waiter: Waiter, seconds: float, step: Callable[..., object], end: End, arg: Any, item: T | None
    ) -> None:
        if self.overflow != "block" or self.is_reentered():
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
                self.run_or_defer(self._count_wait, waited)

    def refuse(self, item: T | None) -> NoReturn:
        self.run_or_defer(self._count_rejection)
        if self.is_reentered():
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
        if self.is_reentered():
            return super().poll(end)
        item: Maybe[T] = NOTHING
        try:
            self._lock.acquire()
            if self._fast_take_above < len(self.items) <= self._fast_take_up_to and end in self.receivers:
                item = self.items.popleft()
            else:
                empty = (not self.items) & (end in self.receivers) & bool(self.senders)
            self._lock.release()
            if self.deferred:
                self.run_deferred()
        except BaseException:
            self.release_after_interrupt()
            raise
        return super().poll(end) if item is NOTHING and not empty else item

    def take(self, call: WaitingCall | None, end: End) -> Maybe[T]:
        if self._available(call, end) < 1:
            return NOTHING
        item = self.items.popleft()
        if call is None:
            self.notify()
        return item

    def take_many(self, call: WaitingCall | None, end: End, limit: int, max_wait: float) -> Maybe[list[T]]:
        count = int(min(limit, self._available(call, end)))
        if call is not None and max_wait:
            if count < 1:
                call.wanted, call.wake_at = 1, FOREVER
            elif count < limit and self._may_grow() and not call.last_attempt:
                call.wanted, call.wake_at = limit, min(call.wake_at, monotonic() + max_wait)
                if monotonic() < call.wake_at:
                    return NOTHING
        if count < 1:
            return NOTHING
        popleft = self.items.popleft
        batch = [popleft() for _ in range(count)]
        if call is None:
            self.notify()
        return batch

    def _available(self, call: WaitingCall | None, end: End) -> float:
        # Once the last receiver is closed nobody else will read the backlog, so a closed one still may.
        if end not in self.receivers and self.receivers:
            raise Closed("this receiver is closed")
        if not self.items:
            if self._finished() and not self.items:  # a signal handler may have sent in between
                raise Closed("the channel is closed, and its backlog has been read")
            return 0
        self._update_high_watermark()
        if self.receiving.waiters:
            return len(self.items) - self.receiving.claims_ahead_of(call)
        return len(self.items)

    def attach(self, side: set[End], end: End, source: End | None) -> None:
        super().attach(side, end, source)
        if side is self.receivers:
            self.live_receivers.add(end)

    def handle_dropped(self, side: set[End], end: End) -> object:
        self.live_receivers.discard(end)
        self.detach(side, end)
        return self._discard_unreadable()

    def _discard_unreadable(self) -> deque[T] | None:
        """Drop a backlog that nobody can read. It may hold reply senders, which must close."""
        if self.live_receivers or not self.items:
            return None
        self._update_high_watermark()
        backlog, self.items = self.items, deque()
        self.dropped += len(backlog)
        return backlog

    def _finished(self) -> bool:
        return not ((self.senders and self.receivers) or self.permits or self.deferred)

    def _may_grow(self) -> bool:
        return len(self.items) < self.capacity and not self._finished()

    def notify(self) -> None:
        length, slots = len(self.items), self.capacity - len(self.permits)
        send_below = slots - len(self.sending.waiters) if self.receivers else 0
        take_up_to = self.high_watermark - len(self.permits)
        if self.receiving.waiters:
            wakes_at = self.receiving.wake_if_enough(length if self._may_grow() else FOREVER)
            if wakes_at < FOREVER:
                send_below = min(send_below, int(wakes_at) - 1, self.capacity - 1)
        if self.sending.waiters and self.sending.wake_if_enough(slots - length) < FOREVER:
            take_up_to = 0
        self._fast_send_below = send_below
        self._fast_take_above, self._fast_take_up_to = len(self.receiving.waiters), take_up_to

    def reset(self) -> object:
        backlog, self.items = self.items, deque()
        self.permits.clear()
        self.rejected = self.timed_out = self.dropped = self.high_watermark = 0
        self.send_wait_max = 0.0
        return backlog

    def snapshot(self) -> ChannelStats:
        self._update_high_watermark()
        return ChannelStats(
            rejected=self.rejected,
            timed_out=self.timed_out,
            dropped=self.dropped,
            length=len(self.items),
            reserved=len(self.permits),
            high_watermark=self.high_watermark,
            send_wait_max=self.send_wait_max,
            **self.common_stats(),
        )
