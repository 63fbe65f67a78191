"""Cutting what `put_many` is given into *runs*, whose items are copied and stored together.

Only items that exist already are read ahead: those of a list, a tuple or a table. An iterator is asked for an
item only once the last was accepted, and a user's `snapshot` is called just as late.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from forebay import rows
from forebay.engine.core.pending.fast_path import LARGEST
from forebay.model.batch import Batch

SHORTEST = 16
"""Fewer items are quicker to put one at a time."""


@dataclass(slots=True)
class Run:
    """Consecutive items, and how far `put_many` has got.

    Attributes:
        items: A sequence, if there are `copies`.
        copies: What to store for each item, or None if the items must be taken one at a time.
        counted: The items accepted before this run, and those of this run that were taken one at a time.
        stored: Has an entry for each of the `copies` that was accepted.
    """

    items: Any
    copies: Sequence[Any] | None
    counted: int
    stored: list[None]

    @property
    def accepted(self) -> int:
        return self.counted + len(self.stored)


def runs_of(whole: Run, snapshot: Callable[[Any], Any] | None) -> Iterable[Run]:
    """The items of `whole` that it has not counted. Ask for a run once all of the last run is accepted."""
    items, first = whole.items, whole.counted
    if isinstance(items, (list, tuple)):
        # A subclass may have an `__iter__` of its own.
        if len(items) >= SHORTEST and type(items) in (list, tuple, Batch):
            return _copied(_slices(items, first), snapshot, first)
    elif (slices := rows.frame_rows(items)) is not None:
        return _copied(slices, snapshot, first)
    return [Run(islice(items, first, None), None, first, []) if first else whole]


def _slices(items: Sequence[Any], first: int) -> Iterator[Sequence[Any]]:
    """As a `for` loop would, this finds the items that are appended meanwhile."""
    while some := items[first : first + LARGEST]:
        yield some
        first += len(some)


def _copied(
    slices: Iterable[Sequence[Any]], snapshot: Callable[[Any], Any] | None, first: int
) -> Iterator[Run]:
    only_copies = snapshot is rows.snapshot or snapshot is rows.deep_copy
    for some in slices:
        copies = some if snapshot is None else rows.flat_copies(some) if only_copies else None
        yield Run(some, copies, first, [])
        first += len(some)
