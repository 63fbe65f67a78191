"""The base classes of every sender and receiver."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable
from typing import Any, Generic, NoReturn, Self, TypeVar

from forebay.channels.core import NOTHING, Channel, End, Maybe
from forebay.channels.stats import ChannelStats
from forebay.errors import Closed, Empty
from forebay.model.options import DEFAULT_TIMEOUT
from forebay.waiting import FOREVER, TaskWaiter, ThreadWaiter, Waiter, run_blocking, seconds_allowed

T = TypeVar("T")
R = TypeVar("R")

CALLS_PER_YIELD = 64


def or_empty(result: Maybe[R]) -> R:
    if result is NOTHING:
        raise Empty("the channel has nothing to receive")
    return result


class ClosedOnDrop:
    """Owns an end or a slot of a channel, until it is closed or garbage collected."""

    _channel: Channel[Any]

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.close()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, and in a child until `after_fork`, the lock may belong to a thread that is gone.
        if not finalizing() and self._channel.process.is_current():
            self._drop()

    def _drop(self) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        # A copy would share this handle's end, and close it when dropped.
        raise TypeError("a channel works within one process and cannot be copied or pickled; use clone()")


class Handle(ClosedOnDrop):
    """Owns one open end of a channel. It changes the channel only through steps, so needs no lock."""

    def __init__(self, channel: Channel[Any], side: set[End], source: End | None = None) -> None:
        self._channel = channel
        self._side = side
        self._end = End()
        self._calls_left = CALLS_PER_YIELD
        self._last_task = 0
        channel.run_reentrant(channel.attach, side, self._end, source)

    def clone(self) -> Self:
        """Another handle on the same end of the channel, to be closed on its own.

        Raises:
            Closed: This handle is closed.
        """
        return type(self)(self._channel, self._side, self._end)

    def close(self) -> None:
        """Close this handle, and wake the calls that wait on it. Garbage collection does the same."""
        self._channel.run_or_defer(self._channel.detach, self._side, self._end)

    def _drop(self) -> None:
        self._channel.run_or_defer(self._channel.handle_dropped, self._side, self._end)

    def stats(self) -> ChannelStats:
        """The stats of the whole channel."""
        return self._channel.run_reentrant(self._channel.snapshot)

    def _should_yield(self, cost: int = 1) -> bool:
        """Whether this task has made so many calls that it should yield to its event loop.

        It yields before its call, so that cancelling it loses nothing. Only a task that is found here twice
        in a row yields, because tasks that make one call each must keep their order.
        """
        self._calls_left -= cost
        if self._calls_left > 0:
            return False
        self._calls_left = CALLS_PER_YIELD
        earlier, self._last_task = self._last_task, id(asyncio.current_task())
        return earlier == self._last_task


class SendingHandle(Handle):
    """What every sender can do."""

    def is_closed(self) -> bool:
        """Whether a send would get `Closed`."""
        return self._end not in self._side or not self._channel.receivers

    def wait_closed(self, timeout: float | None = None) -> None:
        """Wait until every receiver is closed, so as to abandon unwanted work. A backlog may remain.

        Raises:
            TimeoutError: A receiver is still open.
        """
        run_blocking(self._wait_closed(ThreadWaiter(), timeout))

    async def await_closed(self, timeout: float | None = None) -> None:
        """`wait_closed`, awaited."""
        await self._wait_closed(TaskWaiter(), timeout)

    async def _wait_closed(self, waiter: Waiter, timeout: float | None) -> None:
        channel, seconds = self._channel, seconds_allowed(timeout)
        if (
            await channel.wait(waiter, seconds, channel.awaiting_close, channel.check_no_receivers, self._end)
            is NOTHING
        ):
            raise TimeoutError(f"a receiver was still open after {seconds:g} s")


class NonBlockingSender(SendingHandle, Generic[T, R]):
    """The sender of a channel that is never full. It has every form of send, so that kinds can be swapped."""

    def send_nowait(self, item: T) -> R:
        raise NotImplementedError

    def send(self, item: T, *, timeout: float | None = DEFAULT_TIMEOUT) -> R:
        """The same as `send_nowait`: this channel never makes a sender wait."""
        seconds_allowed(timeout)
        return self.send_nowait(item)

    async def asend(self, item: T, *, timeout: float | None = DEFAULT_TIMEOUT) -> R:
        """`send`, awaited. A cancelled call has sent nothing."""
        if self._should_yield():
            await asyncio.sleep(0)
        return self.send(item, timeout=timeout)


class ReceivingHandle(Handle, Generic[T]):
    """What every receiver can do."""

    _channel: Channel[T]

    def recv(self, timeout: float | None = None) -> T:
        """Take the next item, waiting for one.

        Raises:
            TimeoutError: None came in time.
            Closed: Every sender is closed and the backlog is read, or this receiver is closed.
        """
        seconds = FOREVER if timeout is None else seconds_allowed(timeout)
        item = self._channel.poll(self._end)
        if item is NOTHING:
            return run_blocking(self._receive(ThreadWaiter(), seconds, self._channel.take))
        return item

    async def arecv(self, timeout: float | None = None) -> T:
        """`recv`, awaited. A cancelled call has taken nothing."""
        seconds = FOREVER if timeout is None else seconds_allowed(timeout)
        if self._should_yield():
            await asyncio.sleep(0)
        item = self._channel.poll(self._end)
        if item is NOTHING:
            return await self._receive(TaskWaiter(), seconds, self._channel.take)
        return item

    def recv_nowait(self) -> T:
        """`recv`, but raising `Empty` instead of waiting."""
        return or_empty(self._channel.poll(self._end))

    async def _receive(self, waiter: Waiter, seconds: float, step: Callable[..., Maybe[R]], *args: Any) -> R:
        result = await self._channel.wait(waiter, seconds, self._channel.receiving, step, self._end, *args)
        if result is NOTHING:
            raise TimeoutError(f"nothing was received in {seconds:g} s")
        return result

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return self.recv()
        except Closed:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self.arecv()
        except Closed:
            raise StopAsyncIteration from None
