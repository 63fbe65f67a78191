"""`oneshot`: one value, such as the reply to a request."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, TypeVar

from forebay.channels.core import End
from forebay.channels.fifo import Fifo
from forebay.channels.handles import InstantSender, ReceivingHandle
from forebay.errors import Closed

T = TypeVar("T")


def oneshot() -> tuple[OneshotSender[Any], OneshotReceiver[Any]]:
    """A channel for one value. Its receiver gets `Closed` if the sender is closed or dropped first."""
    single: Single[Any] = Single()
    return OneshotSender(single, single.senders), OneshotReceiver(single, single.receivers)


class Single(Fifo[T]):
    def __init__(self) -> None:
        super().__init__(1, "reject")
        self._first: dict[None, object] = {}

    def fill(self, end: End, item: T) -> None:
        """Harmless in the middle of another step: one atomic call settles which send is the first."""
        ticket = object()
        if not self._first:
            self.check_sendable(end, item)
        if self._first.setdefault(None, ticket) is not ticket:
            raise Closed("a oneshot carries one value, and it has been sent", item)
        self.items.append(item)
        self.deferred.append(self.senders.clear)


class OneshotSender(InstantSender[T, None]):
    """The sending end of `oneshot`. Among its clones, the first to send wins."""

    _channel: Single[T]

    def send_nowait(self, item: T) -> None:
        """Send the value, and close every sender.

        Raises:
            Closed: A value has been sent, this sender is closed, or every receiver is. It has the `item`.
        """
        self._channel.run_anyway(self._channel.fill, self._end, item)


class OneshotReceiver(ReceivingHandle[T]):
    """The receiving end of `oneshot`. It can be awaited. Once the value is taken, it gives `Closed`."""

    def __await__(self) -> Generator[Any, None, T]:
        return self.arecv().__await__()
