"""`broadcast`: every receiver gets every value, and a slow one is told what it missed."""

from __future__ import annotations

from functools import partial
from typing import Any, Generic, TypeVar

from forebay.channels.call_queue import WaitingCall
from forebay.channels.core import NOTHING, Channel, End, Maybe
from forebay.channels.handles import Handle, NonBlockingSender, ReceivingHandle
from forebay.channels.stats import BroadcastStats, ChannelStats
from forebay.errors import Closed, Lagged
from forebay.model.checks import check_count

T = TypeVar("T")


def broadcast(capacity: int) -> tuple[BroadcastSender[Any], BroadcastReceiver[Any]]:
    """A channel that keeps the last `capacity` values for all its receivers. A send never waits."""
    check_count("capacity", capacity)
    channel: BroadcastChannel[Any] = BroadcastChannel(capacity)
    return BroadcastSender(channel, channel.senders), BroadcastReceiver(channel, channel.receivers)


class RingChannel(Channel[T]):
    """Owns the last `capacity` values, by number. A receiver's cursor is the number that it reads next."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.values: dict[int, T] = {}
        self.sent = self.dropped = self.high_watermark = 0
        self._read_by_all = 0
        """No cursor is below this. With it, most sends need not check every receiver."""

    def publish(self, end: End, item: T) -> int:
        if self.is_reentered():
            self.check_sendable(end, item)
            self.deferred.append(partial(self.store, item))
            return len(self.receivers)
        return self.run(self._publish, end, item)[0]

    def _publish(self, end: End, item: T) -> tuple[int, T | None]:
        self.check_sendable(end, item)
        return len(self.receivers), self.store(item)

    def store(self, item: T) -> T | None:
        """Add `item`. Return the value overwritten, so that its destructor runs outside the lock."""
        overwritten = self.sent - self.capacity
        if overwritten >= self._read_by_all:
            self._read_by_all = self._slowest()
            self.dropped += overwritten >= self._read_by_all
        self.values[self.sent] = item
        self.sent += 1
        self._wake_receivers()
        return self.values.pop(overwritten, None)

    def unread(self, end: End) -> int:
        if end not in self.receivers:
            raise Closed("this receiver is closed")
        if end.cursor == self.sent and not self.senders and not self.deferred:
            raise Closed("every sender is closed, and the last value has been read")
        self._update_high_watermark(end)
        return self.sent - end.cursor

    def attach(self, side: set[End], end: End, source: End | None) -> None:
        end.cursor = self.sent
        super().attach(side, end, source)

    def detach(self, side: set[End], end: End) -> None:
        if end in self.receivers:
            self._update_high_watermark(end)
        super().detach(side, end)

    def notify(self) -> None:
        if not self.senders and not self.deferred:
            self._wake_receivers()

    def _wake_receivers(self) -> None:
        if self.receiving.waiters:
            self.receiving.wake_and_clear()

    def _slowest(self) -> int:
        return min((end.cursor for end in list(self.receivers)), default=self.sent)

    def _update_high_watermark(self, end: End) -> None:
        # A backlog peaks just before it is read, so sends need not measure it.
        self.high_watermark = max(self.high_watermark, min(self.sent - end.cursor, self.capacity))

    def common_stats(self) -> dict[str, Any]:
        length = min(self.sent - self._slowest(), self.capacity)
        peak = max(self.high_watermark, length)
        return super().common_stats() | {"length": length, "high_watermark": peak, "dropped": self.dropped}

    def snapshot(self) -> ChannelStats:
        return ChannelStats(**self.common_stats())


class BroadcastChannel(RingChannel[T]):
    """A ring whose receivers read every value. It also owns the counts of what they missed."""

    lag_events = missed = 0

    def take(self, call: WaitingCall | None, end: End) -> Maybe[T]:
        unread = self.unread(end)
        if not unread:
            return NOTHING
        if (missed := unread - self.capacity) > 0:
            end.cursor += missed
            self.lag_events += 1
            self.missed += missed
            raise Lagged(missed)
        end.cursor += 1
        return self.values[end.cursor - 1]

    def reset(self) -> object:
        backlog, self.values = self.values, {}
        for end in list(self.receivers):
            end.cursor = self.sent
        self.dropped = self.high_watermark = self.lag_events = self.missed = 0
        return backlog

    def snapshot(self) -> BroadcastStats:
        return BroadcastStats(lag_events=self.lag_events, missed=self.missed, **self.common_stats())


class _BroadcastHandle(Handle, Generic[T]):
    _channel: BroadcastChannel[T]

    def subscribe(self) -> BroadcastReceiver[T]:
        """A new receiver, of later values only. It reopens a channel whose receivers had all closed."""
        return BroadcastReceiver(self._channel, self._channel.receivers)

    def stats(self) -> BroadcastStats:
        """The stats of the whole channel."""
        return self._channel.run_reentrant(self._channel.snapshot)


class BroadcastSender(_BroadcastHandle[T], NonBlockingSender[T, int]):
    """The sending end of `broadcast`."""

    def send_nowait(self, item: T) -> int:
        """Offer `item` to every receiver, overwriting the oldest value if need be. Returns their number.

        Raises:
            Closed: This sender is closed, or there is no receiver. It has the `item`.
        """
        return self._channel.publish(self._end, item)


class BroadcastReceiver(_BroadcastHandle[T], ReceivingHandle[T]):
    """The receiving end of `broadcast`. A clone starts at the same value.

    If it falls behind, one receive raises `Lagged`, and the next gives the oldest value that was kept.
    """

    _channel: BroadcastChannel[T]
