"""A batch as the engine holds it, from its first item until it is settled."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, groupby, repeat
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from forebay.model.batch import Batch, Numbers, Span, Trigger, spans_of
from forebay.model.dead_letter import Cause, DeadLetter
from forebay.model.parcel import Parcel, Unreadable
from forebay.waiting.receipt import Receipt


class ParcelTag(NamedTuple):
    """Consecutive items of one parcel share it. The item numbered `first` is at the first of `positions`."""

    parcel: Parcel[Any]
    positions: Sequence[int]
    first: int = 0


Tag: TypeAlias = Receipt[Any] | ParcelTag
"""Who is told when an item is settled."""


@dataclass(eq=False, slots=True)
class PendingBatch:
    """Owns items of one key and one stream. `numbers` ascend, and run parallel to `items` and `sizes`.

    Changing it needs the lock. Once a worker has been given it, it no longer changes, and is read without.
    """

    serial: int
    """Counts batches in the order they were opened. Parts keep it, so that a flush can wait for them all."""
    stream: str
    key: Hashable
    opened_at: float
    floor: int
    """No item of this process's stream that is in this batch or a later one has a lower number."""
    items: list[Any] = field(default_factory=list, repr=False)
    numbers: list[int] | range = range(0)
    sizes: list[int] = field(default_factory=list)
    tags: dict[int, Tag] = field(default_factory=dict)
    """By number. Parts share the dict."""

    bytes: int = 0
    estimate: float = 0
    """Of its memory, for the default bound. A part takes a share by its number of items."""
    trigger: Trigger | None = None
    """Set once it may leave. It can go on growing until it is `sealed` or taken."""
    sealed: bool = False

    attempt: int = 0
    calls: int = 0
    """Sink calls that carried its items, in any batch."""
    failures: int = 0
    """Those among them that failed with an unrecognised error or a server error."""
    maybe_written: bool = False
    keeps_id: bool = False
    """Its reply was lost, and the destination can tell a resend only by the batch's id."""
    partition_values: frozenset[Hashable] = frozenset()
    """They are worked out only for a call that failed or was a probe."""
    _parcels: list[tuple[Parcel[Any], Sequence[int]]] | None = None

    def __len__(self) -> int:
        return len(self.items)

    def part(self, which: slice | Sequence[int]) -> PendingBatch:
        """Some of the items, as a batch of their own with its own batch id."""

        def pick(values: Sequence[Any]) -> Any:
            return values[which] if isinstance(which, slice) else [values[i] for i in which if values]

        items = pick(self.items)
        return PendingBatch(
            *(self.serial, self.stream, self.key, self.opened_at, self.floor),
            *(items, pick(self.numbers), pick(self.sizes), self.tags),
            trigger=self.trigger,
            estimate=self.estimate * len(items) / (len(self.items) or 1),
            calls=self.calls,
            failures=self.failures,
            maybe_written=self.maybe_written,
        )

    def remove(self, indexes: Sequence[int]) -> PendingBatch:
        """Take some items out, and give them as a batch of their own."""
        removed, rest = self.part(indexes), self.part(sorted(set(range(len(self))).difference(indexes)))
        self.items, self.numbers, self.sizes = rest.items, rest.numbers, rest.sizes
        self.bytes, self.estimate = sum(rest.sizes), rest.estimate
        return removed

    def is_kept(self) -> bool:
        return is_kept(self.tags.get(self.numbers[0]))

    def was_blamed(self) -> bool:
        return type(tag := self.tags.get(self.numbers[0])) is ParcelTag and tag.parcel.blamed

    def name_of_first(self) -> str:
        """Its first item's origin or identity. Call it without the lock: `origin` may be users' code."""
        number = self.numbers[0]
        if type(tag := self.tags.get(number)) is ParcelTag:
            with suppress(Exception):
                return tag.parcel.origin(tag.positions[number - tag.first])
        return f"{self.stream[:8]}-{number}"

    def is_awaited(self) -> bool:
        """Whether a caller waits for any of its items."""
        return bool(self.tags) and any(type(tag) is Receipt and tag._awaited for tag in self.each_tag())

    def number_from(self, index: int, first: int, count: int) -> None:
        """Give the items from `index` on consecutive numbers. They stay a range for as long as they can."""
        numbers = self.numbers
        if type(numbers) is list:
            numbers[index:] = range(first, first + count)
        elif not index or numbers[0] + index == first:
            self.numbers = range(first - index, first + count)
        else:
            self.numbers = [*numbers[:index], *range(first, first + count)]

    def keep_last(self, count: int) -> None:
        """Forget all but the last `count` items. Doing it twice is harmless."""
        self.estimate *= count / max(len(self.items), count, 1)
        self.numbers = self.numbers[max(len(self.numbers) - count, 0) :]
        for values in (self.items, self.sizes):
            del values[: max(len(values) - count, 0)]
        self.bytes = sum(self.sizes)

    def each_tag(self) -> Iterator[Tag | None]:
        return map(self.tags.get, self.numbers) if self.tags else repeat(None, len(self.items))

    def parcels(self) -> list[tuple[Parcel[Any], Sequence[int]]]:
        """The positions of each run of items from one parcel. Ask only once the batch has stopped growing."""
        if self._parcels is None and not (self.tags and ParcelTag in map(type, self.each_tag())):
            self._parcels = []
        elif self._parcels is None:
            runs = groupby(self._parcel_runs(), itemgetter(0))
            self._parcels = [_join_runs(parcel, some) for parcel, some in runs]
        return self._parcels

    def _parcel_runs(self) -> Iterator[tuple[Parcel[Any], Sequence[int]]]:
        at = 0
        while at < len(self.numbers):
            if type(tag := self.tags.get(self.numbers[at])) is not ParcelTag:
                at += 1
                continue
            numbers = self.numbers[at : (at := bisect_left(self.numbers, tag.first + len(tag.positions), at))]
            if numbers[-1] - numbers[0] < len(numbers):
                yield tag.parcel, tag.positions[numbers[0] - tag.first : numbers[-1] - tag.first + 1]
            else:
                yield tag.parcel, [tag.positions[number - tag.first] for number in numbers]

    def may_have_receipts(self) -> bool:
        """Ask only once the batch has stopped growing."""
        return bool(self.tags) and sum(len(positions) for _, positions in self.parcels()) < len(self)

    def spans(self) -> list[Span] | Numbers:
        if not self.parcels():
            return (
                Numbers(self.stream, self.numbers)
                if type(self.numbers) is list
                else [Span(self.stream, self.numbers[0], self.numbers[-1])]
            )
        runs: list[tuple[str, Sequence[int]]] = [
            (parcel.stream, positions) for parcel, positions in self.parcels() if parcel.stream
        ] or [(self.stream, self.numbers)]
        if sum(len(numbers) for _, numbers in runs) == len(self) and all(
            _consecutive(each) for _, each in runs
        ):
            return [Span(stream, numbers[0], numbers[-1]) for stream, numbers in runs]
        return spans_of(self.identities())

    def identities(self) -> list[tuple[str, int]]:
        return [
            (tag.parcel.stream, tag.positions[number - tag.first])
            if type(tag) is ParcelTag and tag.parcel.stream
            else (self.stream, number)
            for number, tag in zip(self.numbers, self.each_tag(), strict=True)
        ]

    def for_sink(self, key: Hashable, floors: Mapping[str, int]) -> Batch[Any]:
        return Batch(
            self.items,
            id=f"{self.stream}-{self.numbers[0]}-{self.numbers[-1]}-{len(self.items)}",
            key=key,
            attempt=self.attempt,
            trigger=self.trigger or "flush",
            spans=self.spans(),
            floors=floors,
        )


def rejoin(parts: Iterable[PendingBatch]) -> list[PendingBatch]:
    """Put parts in order, and join those of one batch. One that may have been written keeps its own id."""
    joined = []
    ordered = sorted(parts, key=lambda part: (part.serial, part.numbers[0]))
    for _, run in groupby(ordered, lambda part: part if part.maybe_written else part.serial):
        first, *others = run
        batch = first.part(range(len(first))) if others else first
        for other in others:
            batch.items += other.items
            batch.numbers += other.numbers  # type: ignore[operator]
            batch.sizes += other.sizes
            batch.estimate += other.estimate
        if others:
            batch = batch.part(sorted(range(len(batch)), key=batch.numbers.__getitem__))
        joined.append(batch)
    return joined


def _consecutive(numbers: Sequence[int]) -> bool:
    whole = range(numbers[0], numbers[0] + len(numbers))
    return numbers == whole if isinstance(numbers, range) else list(numbers) == list(whole)


def _join_runs(
    parcel: Parcel[Any], runs: Iterable[tuple[Parcel[Any], Sequence[int]]]
) -> tuple[Parcel[Any], Sequence[int]]:
    positions = [each for _, each in runs]
    return parcel, positions[0] if len(positions) == 1 else list(chain.from_iterable(positions))


def is_kept(tag: Tag | None) -> bool:
    """Whether the item's source still has it."""
    return type(tag) is ParcelTag and tag.parcel.kept


class FailedItems(NamedTuple):
    """Items that are to become dead letters. They are pending until the letters are stored."""

    batch: PendingBatch
    cause: Cause
    text: str
    error: BaseException | None = None

    def letters(self, now: float, *, with_key: bool = False) -> list[DeadLetter]:
        """`with_key` says that the batch's key is the user's, and not a lane of `partition_by`."""
        batch = self.batch
        return [
            DeadLetter(
                item=item.data if type(item) is Unreadable else item,
                replayable=type(item) is not Unreadable,
                cause=self.cause,
                error=self.text,
                time=now,
                attempts=batch.calls,
                maybe_written=batch.maybe_written,
                origin=tag.parcel.origin(tag.positions[own_number - tag.first])
                if type(tag) is ParcelTag
                else None,
                stream=stream,
                number=number,
                key=batch.key if with_key else None,
                numbered=type(tag) is ParcelTag and tag.parcel.stream is not None,
            )
            for item, own_number, tag, (stream, number) in zip(
                batch.items, batch.numbers, batch.each_tag(), batch.identities(), strict=True
            )
        ]
