"""What one worker has fetched and not yet seen settled, bounded by count and by bytes."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from forebay.errors import Closed, Full, StillPending
from forebay.model.options import check_count
from forebay.model.parcel import Parcel
from forebay.sources.brokers.already_dead import Buried
from forebay.sources.brokers.decoding import decode_all
from forebay.sources.brokers.source import Fetched

if TYPE_CHECKING:
    from forebay.base_batcher import Face

TICK = 0.1
"""The longest that a worker waits for its batcher before it sees to the broker again."""


@dataclass(slots=True)
class _Account:
    stream: str
    unsettled: int
    size: int
    """A parcel is in memory until its last item is settled, so this is freed all at once."""


class Hand:
    """Used by one thread. The batcher's workers only report to it.

    Args:
        call: Calls a method of the batcher, be it plain or a coroutine, and waits for it.

    Attributes:
        refused: The batcher accepts no more.
    """

    def __init__(
        self,
        batcher: Face[Any],
        call: Callable[..., object],
        decode: Callable[[bytes], Any] | None,
        max_bytes: int,
    ) -> None:
        if decode is not None and not callable(decode):
            raise TypeError("decode is not callable; give a function of bytes")
        check_count("max_bytes", max_bytes)
        self.batcher: Any = batcher
        self.count = 0
        self.refused = False
        self._call, self._decode, self._max_bytes = call, decode, max_bytes
        self._buried = Buried(batcher.options)
        self._bytes = 0
        self._unput: deque[Parcel[Any]] = deque()
        self._reports: deque[tuple[_Account, Sequence[int]]] = deque()
        self._reported = threading.Event()

    def room(self) -> int:
        """How many messages may be fetched now."""
        if self._unput or self._bytes >= self._max_bytes:
            return 0
        return max(int(self.batcher.options.capacity) - self.count, 0)

    def take(self, fetched: Fetched) -> None:
        if not fetched.positions:
            return
        size = sum(len(each) for each in fetched.payloads if isinstance(each, bytes))
        account = _Account(fetched.stream, len(fetched.positions), size)
        self.count += account.unsettled
        self._bytes += size
        payloads, positions = fetched.payloads, fetched.positions
        if dead := self._buried.among(fetched.stream, min(positions), max(positions)).intersection(positions):
            self._buried.tell(len(dead))
            self._report(account, sorted(dead))
            payloads = [each for each, at in zip(payloads, positions, strict=True) if at not in dead]
            positions = [at for at in positions if at not in dead]
        self._unput.append(
            Parcel(
                decode_all(payloads, self._decode),
                positions,
                origin=fetched.origin,
                stream=fetched.stream,
                floor=fetched.floor,
                kept=True,
                on_settled=partial(self._report, account),
            )
        )

    def put(self) -> None:
        """Give the batcher what it has room for."""
        try:
            while self._unput:
                # A short wait, not none: it keeps a place in line among the batcher's other producers.
                self._call(self.batcher.put_parcel, self._unput[0], timeout=TICK)
                self._unput.popleft()
        except Full:
            pass
        except Closed:
            self.refused = True
            self.count -= sum(len(parcel.items) - parcel.accepted for parcel in self._unput)
            self._unput.clear()

    def collect(self, settle: Callable[[str, Sequence[int]], object]) -> None:
        """Pass on the positions that have been settled since the last call."""
        self._reported.clear()
        while self._reports:
            account, positions = self._reports.popleft()
            settle(account.stream, positions)
            self.count -= len(positions)
            account.unsettled -= len(positions)
            if not account.unsettled:
                self._bytes -= account.size

    def wait(self) -> None:
        """Wait a tick for something to settle. Nothing more is coming, so open batches need not wait."""
        if not self._reported.is_set() and not self.batcher.stats().in_flight:
            with suppress(StillPending, Closed):
                self._call(self.batcher.flush, timeout=0)
        self._reported.wait(0 if self._unput else TICK)

    def _report(self, account: _Account, positions: Sequence[int]) -> None:
        self._reports.append((account, positions))
        self._reported.set()
