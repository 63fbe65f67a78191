"""`oneshot`: one value, such as the reply to a request."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, TypeVar

from forebay.channels.core import End
from forebay.channels.fifo import FifoChannel
from forebay.channels.handles import NonBlockingSender, ReceivingHandle
from forebay.errors import Closed

T = TypeVar("T")


def oneshot() -> tuple[OneshotSender[Any], OneshotReceiver[Any]]:
    """A channel for one value. Its receiver gets `Closed` if the sender is closed or dropped first."""
    channel: OneshotChannel[Any] = OneshotChannel()
    return OneshotSender(channel, channel.senders), OneshotReceiver(channel, channel.receivers)


class OneshotChannel(FifoChannel[T]):
    """A queue of one item, which closes every sender at the first send."""

    def __init__(self) -> None:
        super().__init__(1, "reject")
        self._first: dict[None, object] = {}

    def send_once(self, end: End, item: T) -> None:
        """Safe in the middle of another step, because one atomic call decides which send is the first."""
        token = object()
        if not self._first:
            self.check_sendable(end, item)
        if self._first.setdefault(None, token) is not token:
            raise Closed("a oneshot carries one value, and it has been sent", item)
        self.items.append(item)
        self.deferred.append(self.senders.clear)


class OneshotSender(NonBlockingSender[T, None]):
    """The sending end of `oneshot`. Among its clones, the first to send wins."""

    _channel: OneshotChannel[T]

    def send_nowait(self, item: T) -> None:
        """Send the value, and close every sender.

        Raises:
            Closed: A value has been sent, this sender is closed, or every receiver is. It has the `item`.
        """
        self._channel.run_reentrant(self._channel.send_once, self._end, item)


class OneshotReceiver(ReceivingHandle[T]):
    """The receiving end of `oneshot`. It can be awaited. Once the value is taken, it gives `Closed`."""

    def __await__(self) -> Generator[Any, None, T]:
        return self.arecv().__await__()
