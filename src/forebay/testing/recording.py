"""A sink for tests, which keeps what it is given and fails or stalls when told to."""

from __future__ import annotations

import copy
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from forebay.errors import BadItem, Unavailable
from forebay.model.batch import Batch
from forebay.model.checks import check_count, check_seconds, checks_switches
from forebay.model.options import DEFAULT_TIMEOUT

T = TypeVar("T")

Error: TypeAlias = BaseException | type[BaseException]


@dataclass(slots=True)
class _Fault:
    """An error that `fail` has scheduled for the next calls."""

    error: Error
    calls_left: float
    after_commit: bool


class RecordingSink(Generic[T]):
    """Commits batches to memory. It is safe from any thread, and serves every kind of batcher.

    Attributes:
        calls: Every batch that it was called with, whatever came of it.
        batches: The batches that it committed.
        stalled: How many calls are held by `stall`.
        closed: Whether a batcher has closed it.
    """

    def __init__(self, name: str = "recording") -> None:
        self.name = name
        self.calls: list[Batch[T]] = []
        self.batches: list[Batch[T]] = []
        self.stalled = 0
        self.closed = False
        self._changed = threading.Condition()
        self._faults: deque[_Fault] = deque()
        self._refusals: list[tuple[Callable[[T], object], Error]] = []
        self._stall_seconds: float | None = None
        self._resumes = 0

    @property
    def items(self) -> list[T]:
        """The committed items, in order."""
        with self._changed:
            return [item for batch in self.batches for item in batch]

    def __call__(self, items: Iterable[T]) -> None:
        batch = copy.copy(items) if isinstance(items, Batch) else Batch(items)
        with self._changed:
            self.calls.append(batch)
            self._changed.notify_all()
            self._wait_while_stalled()
            fault = self._next_fault()
            if fault is None or fault.after_commit:
                for is_bad, error in self._refusals:
                    if any(map(is_bad, batch)):
                        raise error
                self.batches.append(batch)
                self._changed.notify_all()
            if fault is not None:
                raise fault.error

    def close(self) -> None:
        self.closed = True

    @checks_switches
    def fail(self, error: Error = Unavailable, *, times: int | None = 1, after_commit: bool = False) -> None:
        """Raise `error` from the next calls, after any that earlier calls of `fail` scheduled.

        Args:
            times: From how many calls. None means until `heal`.
            after_commit: Commit the batch first, as when only the reply is lost.
        """
        _check_error(error)
        if times is not None:
            check_count("times", times)
        with self._changed:
            self._faults.append(_Fault(error, times or math.inf, after_commit))

    def refuse(self, is_bad: Callable[[T], object], error: Error = BadItem) -> None:
        """Until `heal`, raise `error` for any batch that holds a bad item, as a transaction would."""
        if not callable(is_bad):
            raise ValueError("is_bad is not callable; give a function, such as lambda item: item == 3")
        _check_error(error)
        with self._changed:
            self._refusals.append((is_bad, error))

    def heal(self) -> None:
        """Cancel the failures that `fail` and `refuse` have set up."""
        with self._changed:
            self._faults.clear()
            self._refusals.clear()

    def stall(self, timeout: float = DEFAULT_TIMEOUT) -> AbstractContextManager[object]:
        """Hold every call until `resume`, or until the end of the `with` that this is used in.

        A call that is held for `timeout` raises `Unavailable`, so a forgotten stall hangs no thread for ever.
        """
        check_seconds("timeout", timeout)
        with self._changed:
            self._stall_seconds = min(timeout, threading.TIMEOUT_MAX)
        ending = ExitStack()
        ending.callback(self.resume)
        return ending

    def resume(self) -> None:
        """Let the held calls go on."""
        with self._changed:
            self._stall_seconds = None
            self._resumes += 1
            self._changed.notify_all()

    def wait_for(self, *, items: int = 0, calls: int = 0, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Wait until at least so many items are committed, and so many calls have begun.

        Raises:
            TimeoutError: They have not.
        """
        with self._changed:
            if not self._changed.wait_for(
                lambda: len(self.calls) >= calls and sum(map(len, self.batches)) >= items, timeout
            ):
                raise TimeoutError(
                    f"after {timeout:g} s the sink has {len(self.items)} items from {len(self.calls)} calls, "
                    f"short of {items} items and {calls} calls"
                )

    def _wait_while_stalled(self) -> None:
        if (seconds := self._stall_seconds) is None:
            return
        resumes = self._resumes  # a stall that follows at once must not catch this call again
        self.stalled += 1
        try:
            if not self._changed.wait_for(lambda: self._resumes != resumes, seconds):
                raise Unavailable(f"the sink was stalled for {seconds:g} s and never resumed")
        finally:
            self.stalled -= 1

    def _next_fault(self) -> _Fault | None:
        if not self._faults:
            return None
        self._faults[0].calls_left -= 1
        return self._faults[0] if self._faults[0].calls_left else self._faults.popleft()


def _check_error(error: object) -> None:
    if not issubclass(error if isinstance(error, type) else type(error), BaseException):
        raise ValueError(f"error is {error!r}; give an exception or its class, such as Unavailable")
