"""What a sink is given, and what it may give back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar
from uuid import uuid4

T = TypeVar("T")

Trigger: TypeAlias = Literal["size", "bytes", "time", "flush", "close"]

DEAD = "forebay.dead:"
"""Put before a stream's name, it names the stream of that one's retried dead letters."""
SHARED = "forebay.dead+:"
"""As `DEAD`, for letters whose items a source or a spool may also send under their first identities."""

REDELIVERABLE = "forebay.dead?:"
"""As `SHARED`, for letters whose items a worker with another store may have written, such as a broker's."""

RETRY_PREFIXES = (DEAD, SHARED, REDELIVERABLE)


class Span(NamedTuple):
    """The identities of consecutive items: numbers `first` to `last`, inclusive, of one stream.

    A stream is one run of one batcher in one process, or a numbered source such as a file or a partition.
    Its name is at most 200 ASCII characters, and its numbers fit a signed 64-bit integer. A retry of dead
    letters puts a prefix before the name, so names that begin with `forebay.` are reserved.
    """

    stream: str
    first: int
    last: int


@dataclass(frozen=True, slots=True)
class Numbers:
    """Identities in one stream. With keys they make many short spans, so those are made only if asked for."""

    stream: str
    numbers: Sequence[int]


class Batch(list[T]):
    """The items of one sink call. The list is the sink's own, to change or keep.

    Attributes:
        id: The same whenever the same items are resent in one run; each half of a split has its own.
        key: What the batcher's `key` gave for these items, or None.
        attempt: 1 on the first call with this `id`.
        trigger: Why the batch was cut.
        spans: The items' identities, in the items' order. Unlike `id`, they survive a split and a restart.
            A source that delivers a message twice can repeat an identity, even within one batch.
        floors: For some streams, the number below which no item will ever be sent again.
    """

    __slots__ = ("_spans", "attempt", "floors", "id", "key", "trigger")

    def __init__(
        self,
        items: Iterable[T] = (),
        *,
        id: str | None = None,
        key: Any = None,
        attempt: int = 1,
        trigger: Trigger = "flush",
        spans: Sequence[Span] | Numbers = (),
        floors: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(items)
        self.id = id or uuid4().hex
        self.key = key
        self.attempt = attempt
        self.trigger = trigger
        self._spans = spans
        self.floors = floors or {}

    @property
    def spans(self) -> Sequence[Span]:
        if isinstance(self._spans, Numbers):
            self._spans = spans_of(zip(repeat(self._spans.stream), self._spans.numbers))
        return self._spans

    @spans.setter
    def spans(self, spans: Sequence[Span]) -> None:
        self._spans = spans

    def identities(self) -> list[tuple[str, int]] | None:
        """Each item's stream and number, or None if the list no longer matches `spans`."""
        found = [(stream, number) for stream, first, last in self.spans for number in range(first, last + 1)]
        return found if len(found) == len(self) else None


class Results(list[Any]):
    """One outcome per item, returned by a sink that can succeed in part.

    An exception that means `Unavailable` or `Broken` has that item sent again, any other exception makes it
    a dead letter, and anything else is the result of its receipt. A plain list, tuple or array as long as the
    batch means the same.
    """

    __slots__ = ()


class WrongLength(NamedTuple):
    """Stands for each item's result when a sink wrote a batch, and gave too many or too few results."""

    results: int
    items: int


Sink: TypeAlias = Callable[[Batch[T]], object]
"""A plain or async callable. Returning means committed; raising means that sending it again is harmless.

`SinkTraits` lists what else a sink object may have.
"""


def spans_of(identities: Iterable[tuple[str, int]]) -> list[Span]:
    """Fold identities into spans, keeping their order."""
    spans = []
    current, first, last = None, 0, 0
    for stream, number in identities:
        if number != last + 1 or stream != current:
            if current is not None:
                spans.append(Span(current, first, last))
            current, first = stream, number
        last = number
    if current is not None:
        spans.append(Span(current, first, last))
    return spans
