"""The messages that one worker has fetched and not yet seen settled, bounded by count and by bytes.

Each fetch becomes a parcel, which waits here until the batcher has accepted all of it. The batcher's workers
report settled positions through a queue, and `collect` passes them on to be acknowledged. `count` must
always equal the messages fetched, less those collected and those that a closed batcher never accepted.

The batcher can hold a failing message as a suspect until later ones show whether it is bad. So suspects must
never keep those later messages out: each holds only its own bytes, and they cannot fill `max_bytes`.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from forebay.errors import Closed, Full, StillPending
from forebay.model.checks import check_count
from forebay.model.parcel import Parcel
from forebay.sources.already_dead import AlreadyDead
from forebay.sources.brokers.decoding import SKIP, Decoder
from forebay.sources.brokers.source import Fetched

if TYPE_CHECKING:
    from forebay.base_batcher import BaseBatcher

TICK = 0.1
"""The longest that a worker waits for its batcher before it turns to the broker again."""


class _Unsettled(NamedTuple):
    """The messages of one parcel that are not yet settled."""

    stream: str
    sizes: dict[int, int]
    """In bytes, by position."""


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
        self._no_more = False
        self._waiting: deque[Parcel[Any]] = deque()
        self._reports: deque[tuple[_Unsettled, Sequence[int]]] = deque()
        self._reported = threading.Event()

    def room(self) -> int:
        """How many messages may be fetched now."""
        room = 0 if self._waiting else max(int(self.batcher.options.capacity) - self.count, 0)
        if room and self._bytes >= self._max_bytes:
            return int(self.needs_probe())
        return room

    def needs_probe(self) -> bool:
        """Whether the batcher holds suspects, and has no other message to test the sink with."""
        stats = self.batcher.stats()
        return bool(stats.suspects and not stats.queued)

    def set_no_more_can_come(self, no_more: bool) -> None:
        """Tell the batcher whether it is any use to hold suspects until later messages come."""
        if no_more != self._no_more:
            self._no_more = no_more
            self.batcher._set_source_waits(self, no_more)

    def add(self, fetched: Fetched) -> int:
        """Decode the messages, and queue them for `put`. Gives how many tombstones were skipped."""
        if not fetched.positions:
            return 0
        sizes = [len(each) if isinstance(each, bytes) else 0 for each in fetched.payloads]
        unsettled = _Unsettled(fetched.stream, dict(zip(fetched.positions, sizes, strict=True)))
        self.count += len(sizes)
        self._bytes += sum(sizes)
        items, positions = self._decoder.items(fetched), fetched.positions
        dead = self._already_dead.among(fetched.stream, min(positions), max(positions)).intersection(
            positions
        )
        self._already_dead.log_skipped(len(dead))
        skipped = [place for place, item in enumerate(items) if item is SKIP]
        if settled := dead.union(positions[place] for place in skipped):
            self._report(unsettled, sorted(settled))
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
                on_settled=partial(self._report, unsettled),
            )
        )
        return sum(fetched.payloads[place] is None for place in skipped)

    def put(self) -> None:
        """Give the batcher what it has room for."""
        try:
            while self._waiting:
                # With a timeout of 0, the put would lose its place in the queue of the batcher's producers.
                self._call(self.batcher.put_parcel, self._waiting[0], timeout=TICK)
                # Otherwise one held item would keep all its parcel's items in memory.
                self._waiting.popleft().items = ()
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
            unsettled, positions = self._reports.popleft()
            settle(unsettled.stream, positions)
            self.count -= len(positions)
            self._bytes -= sum(map(unsettled.sizes.pop, positions))

    def wait(self) -> None:
        """Wait a tick for something to settle. Nothing more is coming, so open batches need not wait."""
        if not self._reported.is_set():
            stats = self.batcher.stats()
            if stats.queued and stats.in_flight <= stats.suspects:
                with suppress(StillPending, Closed):
                    self._call(self.batcher.flush, timeout=0)
        self._reported.wait(0 if self._waiting else TICK)

    def _report(self, unsettled: _Unsettled, positions: Sequence[int]) -> None:
        self._reports.append((unsettled, positions))
        self._reported.set()
