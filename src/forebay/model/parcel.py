"""Items read from a source that numbers them, such as the lines of a file or a broker's messages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Generic, TypeVar

from forebay.model.checks import check_switch

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Unreadable:
    """Stands in a parcel for input that could not be decoded. It becomes a dead letter that holds `data`."""

    data: str | bytes = field(repr=False)
    error: str


@dataclass(eq=False, slots=True)
class Parcel(Generic[T]):
    """Items with their positions, for `Batcher.put_parcel`. The batcher takes them without a snapshot.

    Attributes:
        positions: One number per item.
        origin: Names a position in a dead letter, as in `events.jsonl:350`.
        stream: With it, an item's identity is `(stream, position)`, so the SQL sinks write it once however
            often, and by whomever, it is put. See `Span` for the limits.
        floor: No position of `stream` below this will be put again, so the ledger may drop them.
        kept: The source still has the items and can deliver them again. They are then never spooled or
            dropped, and those unwritten at close are left with the source instead of becoming dead letters.
        blamed: The items have been found bad before. One that fails alone with an unrecognised error is then
            a dead letter at once, with no proof that the sink works.
        on_settled: Called on a worker with positions that have been written, or stored as dead letters, or
            dropped. It must be quick.
        accepted: How many items have been accepted. Putting the parcel again carries on from there.
    """

    items: Sequence[T | Unreadable] = field(repr=False)
    positions: Sequence[int]
    _: KW_ONLY
    origin: Callable[[int], str] = str
    stream: str | None = None
    floor: int | None = None
    kept: bool = False
    blamed: bool = False
    on_settled: Callable[[Sequence[int]], object] | None = None
    accepted: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        check_switch("kept", self.kept)
        if len(self.items) != len(self.positions):
            raise ValueError(f"{len(self.items)} items have {len(self.positions)} positions; give one each")
        if self.stream is not None and not self.kept:
            raise ValueError("a parcel with a stream must be kept=True: only its source can send it again")
