"""The items of one key that have failed alone, and those that wait behind them. `isolation` explains them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import chain

from forebay.engine.core.failure import Failure
from forebay.engine.core.pending_batch import PendingBatch
from forebay.engine.core.retry import RetryBudget


@dataclass(eq=False, slots=True)
class Suspect:
    """One item. A probe is a suspect that has not failed yet."""

    batch: PendingBatch
    budget: RetryBudget
    batch_partly_written: bool
    successes_before: int
    """How many of its key's items had got in when it was taken. Any more have overtaken it."""
    failure: Failure | None = None
    """Its last refusal or unrecognised error."""
    failed_at: float = -math.inf
    rechecked: bool = False

    # What `blame` knows of it.
    calls_before_first_failure: float = math.inf
    calls_before_last_failure: float = math.inf
    """These two are counted among the calls of all keys."""
    key_calls_before_last_failure: int = 0
    sink_worked: bool = False
    """Some item got in between its first failure and its last try."""
    failures_after_success: int = 0
    """Its failures that followed any new success, however long before."""
    evidence: int = 0
    """Those among them that count against it."""


class Suspects:
    """Owns one key's suspects, oldest first, and the items that may not pass them. It needs the lock."""

    def __init__(self, *, by_partition: bool) -> None:
        self.by_partition = by_partition
        self.new: deque[Suspect] = deque()
        """These have not been tried since an item last got in."""
        self.unproven: deque[Suspect] = deque()
        """These failed a recheck, and need more evidence."""
        self.proven: deque[Suspect] = deque()
        """These have enough evidence against them, and only need to fail more often."""
        self.released: list[PendingBatch] = []
        """Items that should go back to the front of the key's queue."""
        self._behind: dict[Hashable, list[PendingBatch]] = {}
        """With `partition_by`: each suspect's value, and the later items that have it."""
        self._has_tags = False

    def __len__(self) -> int:
        return len(self.new) + len(self.unproven) + len(self.proven)

    def __iter__(self) -> Iterator[Suspect]:
        return chain(self.proven, self.unproven, self.new)

    def first(self) -> Suspect:
        return next(iter(self))

    def is_oldest_new(self, suspect: Suspect) -> bool:
        return bool(self.new) and self.new[0] is suspect

    def is_first_unproven(self, suspect: Suspect) -> bool:
        return bool(self.unproven) and self.unproven[0] is suspect

    def batches(self) -> Iterator[PendingBatch]:
        return chain((each.batch for each in self), *self._behind.values(), self.released)

    def is_awaited(self) -> bool:
        """Whether a caller waits for a suspect, or for an item behind one."""
        return self._has_tags and any(each.is_awaited() for each in self.batches())

    def blocks(self, batch: PendingBatch) -> bool:
        """Whether a suspect has the same partition value as the first item of `batch`."""
        return self.by_partition and batch.partition_value() in self._behind

    def hold_up_others(self) -> bool:
        return any(self._behind.values())

    def release_all_but(self, kept: Suspect) -> None:
        """Release every other item, and from now on hold none back for its partition value."""
        self.released = [batch for batch in self.batches() if batch is not kept.batch]
        for queue in (self.new, self.unproven, self.proven):
            queue.clear()
        (self.unproven if kept.rechecked else self.new).append(kept)
        self.by_partition, self._behind = False, {}

    def add(self, suspect: Suspect) -> bool:
        """False if its batch must instead wait behind a suspect. That may hold many items, of one value."""
        self._has_tags |= bool(suspect.batch.tags)
        if self.by_partition:
            if (value := suspect.batch.partition_value()) in self._behind:
                self._behind[value].append(suspect.batch)
                return False
            self._behind[value] = []
        self.new.append(suspect)
        return True

    def remove(self, suspect: Suspect) -> None:
        self._take_out(suspect)
        if self.by_partition:
            self.released += self._behind.pop(suspect.batch.partition_value())

    def release_new(self) -> None:
        while self.new:
            self.released.append(self.new[0].batch)
            self.remove(self.new[0])

    def file_as_rechecked(self, suspect: Suspect, *, proven: bool, stays_first: bool) -> None:
        self._take_out(suspect)
        suspect.rechecked = True
        if proven:
            self.proven.append(suspect)
        elif stays_first:
            self.unproven.appendleft(suspect)
        else:
            self.unproven.append(suspect)

    def _take_out(self, suspect: Suspect) -> None:
        if suspect.rechecked:  # only the first of each is ever tried
            (self.unproven if self.is_first_unproven(suspect) else self.proven).remove(suspect)
        elif self.new[-1] is suspect:
            self.new.pop()
        else:
            self.new.remove(suspect)
