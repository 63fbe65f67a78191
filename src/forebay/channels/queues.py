"""`bounded` and `unbounded`: many senders, many receivers, and each item received once, in order."""

from __future__ import annotations

import asyncio
import sys
from typing import Any, Generic, TypeVar, get_args

from forebay.channels.core import NOTHING, End
from forebay.channels.fifo import FifoChannel, Overflow
from forebay.channels.handles import ClosedOnDrop, ReceivingHandle, SendingHandle, or_empty
from forebay.errors import Closed
from forebay.model.checks import check_choice, check_count, check_seconds
from forebay.model.options import DEFAULT_TIMEOUT
from forebay.waiting import TaskWaiter, ThreadWaiter, Waiter, run_blocking, seconds_allowed

T = TypeVar("T")


def bounded(capacity: int, overflow: Overflow = "block") -> tuple[Sender[Any], Receiver[Any]]:
    """A channel that holds at most `capacity` items. A slot is freed when its item is received.

    Args:
        overflow: What a send does when it is full: "block" waits for room until its timeout, "reject" raises
            `Full`, "drop_newest" drops the item being sent, and "drop_oldest" the one at the front.
    """
    check_count("capacity", capacity)
    check_choice("overflow", overflow, get_args(Overflow))
    return _ends(FifoChannel(capacity, overflow))


def unbounded() -> tuple[Sender[Any], Receiver[Any]]:
    """A channel limited by memory alone. Watch `stats().high_watermark`."""
    return _ends(FifoChannel(sys.maxsize, "block"))


def _ends(fifo: FifoChannel[T]) -> tuple[Sender[T], Receiver[T]]:
    return Sender(fifo, fifo.senders), Receiver(fifo, fifo.receivers)


class Sender(SendingHandle, Generic[T]):
    """The sending end of `bounded` or `unbounded`. Threads and tasks may share one."""

    _channel: FifoChannel[T]

    def send(self, item: T, *, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Queue `item`, or do what `overflow` says if the channel is full. It waits for no receiver.

        Raises:
            Full: The policy is "reject". Like the others, this error has the unsent `item`.
            PutTimeout: No room came in time.
            Closed: This sender is closed, or every receiver is.
        """
        seconds = DEFAULT_TIMEOUT if timeout is DEFAULT_TIMEOUT else seconds_allowed(timeout)
        fifo = self._channel
        if not fifo.offer(self._end, item):
            run_blocking(fifo.wait_for_room(ThreadWaiter(), seconds, fifo.put, self._end, item, item))

    async def asend(self, item: T, *, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """`send`, awaited. A cancelled call has sent nothing."""
        seconds = DEFAULT_TIMEOUT if timeout is DEFAULT_TIMEOUT else seconds_allowed(timeout)
        fifo = self._channel
        if self._should_yield():
            await asyncio.sleep(0)
        if not fifo.offer(self._end, item):
            await fifo.wait_for_room(TaskWaiter(), seconds, fifo.put, self._end, item, item)

    def send_nowait(self, item: T) -> None:
        """`send`, but raising `Full` instead of waiting."""
        if not self._channel.offer(self._end, item):
            self._channel.refuse(item)

    def reserve(self, timeout: float | None = DEFAULT_TIMEOUT) -> Permit[T]:
        """Take a slot before its item exists. It waits and fails as `send` does.

        On a full channel, "drop_oldest" drops an item to make the slot and "drop_newest" raises `Full`.
        """
        return run_blocking(self._reserve(ThreadWaiter(), seconds_allowed(timeout)))

    async def areserve(self, timeout: float | None = DEFAULT_TIMEOUT) -> Permit[T]:
        """`reserve`, awaited. A cancelled call holds no slot."""
        if self._should_yield():
            await asyncio.sleep(0)
        return await self._reserve(TaskWaiter(), seconds_allowed(timeout))

    def reserve_nowait(self) -> Permit[T]:
        """`reserve`, but raising `Full` instead of waiting."""
        permit = Permit(self._channel)
        if not permit._try_reserve(self._end):
            self._channel.refuse(None)
        return permit

    async def _reserve(self, waiter: Waiter, seconds: float) -> Permit[T]:
        fifo = self._channel
        permit = Permit(fifo)  # made first, so that the slot is freed even if Ctrl-C lands before the return
        if not permit._try_reserve(self._end):
            await fifo.wait_for_room(waiter, seconds, fifo.reserve, self._end, permit._slot, None)
        return permit


class Permit(ClosedOnDrop, Generic[T]):
    """One slot in a channel. Receivers do not get `Closed` until it is used, closed or dropped."""

    _channel: FifoChannel[T]

    def __init__(self, channel: FifoChannel[T]) -> None:
        self._channel = channel
        self._slot = object()

    def send(self, item: T) -> None:
        """Put `item` in the slot. It never waits, and works even if the channel has closed since.

        Raises:
            Closed: The permit has been used or closed.
        """
        fifo = self._channel
        if fifo.is_reentered() and self._slot in fifo.permits:
            slot, self._slot = self._slot, object()
            fifo.run_or_defer(fifo.release_permit, slot, item)
        elif fifo.is_reentered() or not fifo.run(fifo.release_permit, self._slot, item):
            raise Closed("this permit has been used or closed; reserve another", item)

    def close(self) -> None:
        """Free the slot, unless it has been used. A second call does nothing."""
        if self._slot in self._channel.permits:
            self._channel.run_or_defer(self._channel.release_permit, self._slot)

    def _try_reserve(self, end: End) -> bool:
        fifo = self._channel
        return not fifo.is_reentered() and fifo.run(fifo.reserve, None, end, self._slot) is not NOTHING


class Receiver(ReceivingHandle[T]):
    """The receiving end of `bounded` or `unbounded`. Those who wait are served in arrival order.

    Closing the last receiver refuses further sends, and leaves the backlog for it to read. Once every
    receiver has been dropped, so is the backlog.
    """

    _channel: FifoChannel[T]

    def recv_many(self, limit: int, max_wait: float = 0, *, timeout: float | None = None) -> list[T]:
        """Wait for one item, linger up to `max_wait` seconds for more, and take from 1 to `limit` of them.

        The linger ends early if the channel fills or closes, or `timeout` passes. It fails as `recv` does.
        """
        seconds = _check_batch(limit, max_wait, timeout)
        return run_blocking(self._receive(ThreadWaiter(), seconds, self._channel.take_many, limit, max_wait))

    async def arecv_many(self, limit: int, max_wait: float = 0, *, timeout: float | None = None) -> list[T]:
        """`recv_many`, awaited. Items stay in the channel while it lingers, so a cancel loses none."""
        seconds = _check_batch(limit, max_wait, timeout)
        if self._should_yield(min(limit, len(self._channel.items))):
            await asyncio.sleep(0)
        return await self._receive(TaskWaiter(), seconds, self._channel.take_many, limit, max_wait)

    def recv_many_nowait(self, limit: int) -> list[T]:
        """Take from 1 to `limit` items, or raise `Empty`."""
        check_count("limit", limit)
        return or_empty(self._channel.run(self._channel.take_many, None, self._end, limit, 0))


def _check_batch(limit: int, max_wait: float, timeout: float | None) -> float:
    check_count("limit", limit)
    check_seconds("max_wait", max_wait)
    return seconds_allowed(timeout)
