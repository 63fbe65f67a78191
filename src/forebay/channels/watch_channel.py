"""`watch`: one current value, such as a configuration, and a way to wait for it to change."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import Generic, TypeVar

from forebay.channels.broadcast_channel import RingChannel
from forebay.channels.call_queue import WaitingCall
from forebay.channels.core import NOTHING, End, Maybe
from forebay.channels.handles import Handle, NonBlockingSender, ReceivingHandle
from forebay.errors import Closed
from forebay.waiting import TaskWaiter, ThreadWaiter, Waiter, run_blocking, seconds_allowed

T = TypeVar("T")


def watch(initial: T) -> tuple[WatchSender[T], WatchReceiver[T]]:
    """A channel that holds only its latest value. `initial` counts as seen, and a send never waits."""
    channel = WatchChannel(initial)
    return WatchSender(channel, channel.senders), WatchReceiver(channel, channel.receivers)


class WatchChannel(RingChannel[T]):
    """A ring of one value, whose receivers skip to the newest."""

    def __init__(self, initial: T) -> None:
        super().__init__(1)
        self.values[-1] = initial

    def current(self) -> T:
        return self.values[self.sent - 1]

    def take(self, call: WaitingCall | None, end: End) -> Maybe[T]:
        return self.mark_seen(end) if self.unread(end) else NOTHING

    def mark_seen(self, end: End) -> T:
        if end not in self.receivers:
            raise Closed("this receiver is closed")
        self._update_high_watermark(end)
        end.cursor = self.sent
        return self.current()

    def reset(self) -> object:
        """Clear only the stats: a forked child still needs the current value."""
        self.dropped = self.high_watermark = 0
        return dict(self.values)

    def modify(self, end: End, change: Callable[[T], T | None]) -> T | None:
        if end not in self.senders:
            raise Closed("this sender is closed")
        changed = change(self.current())
        return self.store(self.current() if changed is None else changed)


class _WatchHandle(Handle, Generic[T]):
    _channel: WatchChannel[T]

    def get(self) -> T:
        """The current value, even after close. It is not marked as seen."""
        return self._channel.run_reentrant(self._channel.current)

    def subscribe(self) -> WatchReceiver[T]:
        """A new receiver, which has seen the current value. It reopens a channel with no receivers."""
        return WatchReceiver(self._channel, self._channel.receivers)


class WatchSender(_WatchHandle[T], NonBlockingSender[T, None]):
    """The sending end of `watch`."""

    def send_nowait(self, item: T) -> None:
        """Replace the value. Even an equal one counts as a change.

        Raises:
            Closed: This sender is closed, or there is no receiver. `item` was not stored.
        """
        self._channel.publish(self._end, item)

    def modify(self, change: Callable[[T], T | None]) -> None:
        """Replace the value with `change(value)` atomically, whether or not there are receivers.

        If `change` returns None, it is taken to have changed the value in place. If it raises, nothing is
        sent. It runs once, holding up every other user of the channel, so it must be quick and never wait.

        Raises:
            Closed: This sender is closed.
        """
        self._channel.run(self._channel.modify, self._end, change)


class WatchReceiver(_WatchHandle[T], ReceivingHandle[T]):
    """The receiving end of `watch`. Receiving and iterating give each newest value, skipping older ones.

    A clone has seen what its source has.
    """

    _channel: WatchChannel[T]

    def changed(self, timeout: float | None = None) -> T:
        """Wait for a value that this receiver has not seen, mark it as seen, and give it.

        Raises:
            TimeoutError: None came in time.
            Closed: Every sender is closed and the last value has been seen, or this receiver is closed.
        """
        return self.recv(timeout)

    async def achanged(self, timeout: float | None = None) -> T:
        """`changed`, awaited. A cancelled call has marked nothing as seen."""
        return await self.arecv(timeout)

    def changed_nowait(self) -> T:
        """`changed`, but raising `Empty` instead of waiting."""
        return self.recv_nowait()

    def has_changed(self) -> bool:
        """Whether there is a value that this receiver has not seen."""
        return self._end.cursor != self._channel.sent

    def wait_for(self, predicate: Callable[[T], object], timeout: float | None = None) -> T:
        """Give the first value that passes `predicate`, starting with the current one, seen or not.

        It marks what it tests as seen, and fails as `changed` does.
        """
        return run_blocking(self._wait_for(ThreadWaiter(), predicate, seconds_allowed(timeout)))

    async def await_for(self, predicate: Callable[[T], object], timeout: float | None = None) -> T:
        """`wait_for`, awaited."""
        waiter = TaskWaiter()
        if self._should_yield():
            await waiter.wait(0)
        return await self._wait_for(waiter, predicate, seconds_allowed(timeout))

    async def _wait_for(self, waiter: Waiter, predicate: Callable[[T], object], seconds: float) -> T:
        channel, deadline = self._channel, monotonic() + seconds
        value: Maybe[T] = channel.run(channel.mark_seen, self._end)
        while value is not NOTHING:
            if predicate(value):
                return value
            if monotonic() >= deadline:
                break
            if self.has_changed():
                await waiter.wait(0)  # a sender that outruns the predicate must not starve the loop
            value = await channel.wait(
                waiter, deadline - monotonic(), channel.receiving, channel.take, self._end
            )
        raise TimeoutError(f"no value passed the test in {seconds:g} s")
