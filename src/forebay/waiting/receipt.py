"""The promise of one item's outcome."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, TypeVar

from forebay.errors import ForebayError, Rejected, StillPending
from forebay.model.batch import WrongLength
from forebay.model.options import DEFAULT_TIMEOUT
from forebay.waiting import TaskWaiter, ThreadWaiter, Waiter, run_blocking, seconds_allowed, wake_all

T = TypeVar("T")


class Receipt(Generic[T]):
    """Says what became of one accepted item. Any thread may ask, and any event loop may await it.

    Giving up on a receipt, or cancelling a wait for it, does nothing to the item.
    """

    __slots__ = ("_awaited", "_blocking_waiter", "_clock", "_deadline", "_outcome", "_waiters", "item")

    _deadline: float
    """Set only by `batched`: when the caller stops waiting, or minus infinity once it has."""

    def __init__(
        self,
        item: T,
        clock: Callable[[], float] = time.monotonic,
        blocking_waiter: Callable[[], Waiter] = ThreadWaiter,
    ) -> None:
        self.item = item
        self._clock = clock
        self._blocking_waiter = blocking_waiter
        self._outcome: tuple[str, Any] | None = None
        self._waiters: list[Waiter] = []
        self._awaited = False
        """Someone waits for it, or is about to. The engine then decides about a failing item sooner."""

    def done(self) -> bool:
        """Whether the item has been written, set aside as a dead letter, or dropped."""
        return self._outcome is not None and self._outcome[0] != "left"

    def result(self, timeout: float | None = DEFAULT_TIMEOUT) -> Any:
        """Wait for the commit, and give the sink's result for the item.

        Raises:
            Rejected: The item became a dead letter or was dropped.
            StillPending: Time ran out, or the batcher closed and left the item in its spool.
            ForebayError: The item was written, but the sink gave too many or too few results.
        """
        return run_blocking(self._wait(self._blocking_waiter(), self._clock() + seconds_allowed(timeout)))

    def __await__(self) -> Generator[Any, None, Any]:
        """As `result`, with its default timeout."""
        return self._wait(TaskWaiter(), self._clock() + DEFAULT_TIMEOUT).__await__()

    async def _wait(self, waiter: Waiter, deadline: float) -> Any:
        # No lock: `resolve_all` stores the outcome and then reads the waiters, and this does the reverse.
        self._waiters.append(waiter)
        self._awaited = True
        try:
            while self._outcome is None:
                left = deadline - self._clock()
                if left <= 0:
                    raise StillPending("the item is not written yet; wait on this error's receipt", self)
                await waiter.wait(left)
        finally:
            self._waiters.remove(waiter)
            self._awaited = bool(self._waiters)
        outcome, detail = self._outcome
        if outcome == "written":
            return detail
        if outcome == "no result":
            raise ForebayError(
                f"the item was written, but the sink gave {detail.results} results for {detail.items} items; "
                "return one for each item, or None"
            )
        if outcome == "left":
            raise StillPending("the batcher closed before the item was written, and it is still held", self)
        raise Rejected(f"the item {outcome}", self.item) from detail


def resolve_all(tags: Iterable[object], outcome: str, details: Iterable[Any]) -> None:
    """Give each receipt among `tags` its outcome: "written" with a result, "left", or a failure."""
    waiters: list[Waiter] = []
    for tag, detail in zip(tags, details, strict=False):
        if type(tag) is Receipt and not (outcome == "left" and tag.done()):
            tag._outcome = ("no result" if type(detail) is WrongLength else outcome, detail)
            waiters += tag._waiters
    wake_all(waiters)
