"""The messages that one worker has fetched and not yet seen settled, bounded by count and by bytes.

Each fetch becomes a parcel, which waits here until the batcher has accepted all of it. The batcher's workers
report settled positions through a queue, and `collect` passes them on to be acknowledged. `count` must
always equal the messages fetched, less those collected and those that a closed batcher never accepted.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from forebay.errors import Closed, Full, StillPending
from forebay.model.checks import check_count
from forebay.model.parcel import Parcel
from forebay.sources.brokers.already_dead import AlreadyDead
from forebay.sources.brokers.decoding import SKIP, Decoder
from forebay.sources.brokers.source import Fetched

if TYPE_CHECKING:
    from forebay.base_batcher import BaseBatcher

TICK = 0.1
"""The longest that a worker waits for its batcher before it turns to the broker again."""


@dataclass(slots=True)
class _Progress:
    """How much of one parcel is still unsettled."""

    stream: str
    unsettled: int
    size: int
    """A parcel is in memory until its last item is settled, so this is freed all at once."""


class Prefetch:
    """Owns the parcels on their way into a batcher, and the totals that bound fetching.

    Only the consumer's thread uses it. The batcher's workers call `_report`, which needs no lock.

    Args:
        call: Calls a method of the batcher, be it plain or a coroutine, and waits for it.

    Attributes:
        count: How many messages are unsettled.
        batcher_closed: The batcher accepts no more.
    """

    def __init__(
        self,
        batcher: BaseBatcher[Any],
        call: Callable[..., object],
        decoder: Decoder,
        max_bytes: int,
    ) -> None:
        check_count("max_bytes", max_bytes)
        self.batcher: Any = batcher
        self.count = 0
        self.batcher_closed = False
        self._call, self._decoder, self._max_bytes = call, decoder, max_bytes
        self._already_dead = AlreadyDead(batcher.options)
        self._bytes = 0
        self._waiting: deque[Parcel[Any]] = deque()
        self._reports: deque[tuple[_Progress, Sequence[int]]] = deque()
        self._reported = threading.Event()

    def room(self) -> int:
        """How many messages may be fetched now."""
        if self._waiting or self._bytes >= self._max_bytes:
            return 0
        return max(int(self.batcher.options.capacity) - self.count, 0)

    def add(self, fetched: Fetched) -> int:
        """Decode the messages, and queue them for `put`. Gives how many tombstones were skipped."""
        if not fetched.positions:
            return 0
        size = sum(len(each) for each in fetched.payloads if isinstance(each, bytes))
        progress = _Progress(fetched.stream, len(fetched.positions), size)
        self.count += progress.unsettled
        self._bytes += size
        items, positions = self._decoder.items(fetched), fetched.positions
        dead = self._already_dead.among(fetched.stream, min(positions), max(positions)).intersection(
            positions
        )
        self._already_dead.log_skipped(len(dead))
        skipped = [place for place, item in enumerate(items) if item is SKIP]
        if settled := dead.union(positions[place] for place in skipped):
            self._report(progress, sorted(settled))
            items = [item for item, position in zip(items, positions, strict=True) if position not in settled]
            positions = [position for position in positions if position not in settled]
        self._waiting.append(
            Parcel(
                items,
                positions,
                origin=fetched.origin,
                stream=fetched.stream,
                floor=fetched.floor,
                kept=True,
                on_settled=partial(self._report, progress),
            )
        )
        return sum(fetched.payloads[place] is None for place in skipped)

    def put(self) -> None:
        """Give the batcher what it has room for."""
        try:
            while self._waiting:
                # A short wait, not none: it keeps a place in line among the batcher's other producers.
                self._call(self.batcher.put_parcel, self._waiting[0], timeout=TICK)
                self._waiting.popleft()
        except Full:
            pass
        except Closed:
            self.batcher_closed = True
            self.count -= sum(len(parcel.items) - parcel.accepted for parcel in self._waiting)
            self._waiting.clear()

    def collect(self, settle: Callable[[str, Sequence[int]], object]) -> None:
        """Pass on the positions that have been settled since the last call."""
        self._reported.clear()
        while self._reports:
            progress, positions = self._reports.popleft()
            settle(progress.stream, positions)
            self.count -= len(positions)
            progress.unsettled -= len(positions)
            if not progress.unsettled:
                self._bytes -= progress.size

    def wait(self) -> None:
        """Wait a tick for something to settle. Nothing more is coming, so open batches need not wait."""
        if not self._reported.is_set() and not self.batcher.stats().in_flight:
            with suppress(StillPending, Closed):
                self._call(self.batcher.flush, timeout=0)
        self._reported.wait(0 if self._waiting else TICK)

    def _report(self, progress: _Progress, positions: Sequence[int]) -> None:
        self._reports.append((progress, positions))
        self._reported.set()
