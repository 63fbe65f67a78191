"""Where a batcher's dead letters go: its store, or the user's function."""

from __future__ import annotations

import logging
import math
import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from forebay.engine.callers import Caller
from forebay.engine.classify import classify
from forebay.engine.core.pending_batch import FailedItems, is_kept
from forebay.engine.core.sending.failure import Failure
from forebay.engine.log import RateLimitedLog
from forebay.errors import StorageError
from forebay.model.options import Options
from forebay.model.traits import SinkTraits
from forebay.storage.letters.destination import Destination
from forebay.storage.letters.programs import program_to_record
from forebay.storage.letters.renaming import adopt_former_letters
from forebay.storage.letters.store import LetterStore, home
from forebay.storage.letters.table import LetterTable

_COARSEST_MTIME = 2.0
_COUNT_LOCK_TIMEOUT = 0.25
"""A start and a scrape of the metrics count the letters, and must not wait for a locked store."""


class DeadLetterWriter:
    """Owns the dead-letter store. Call it without the lock."""

    def __init__(self, options: Options, sink: SinkTraits, has_given_up: Callable[[], bool]) -> None:
        self._has_given_up = has_given_up
        self._options = options
        self._sink = sink
        self._destination = Destination.of(sink, options.batch_size)
        self._program = None if options.dir is not None else program_to_record(sink, options.name)
        self._hurry_at = math.inf
        self._counted: tuple[float | None, int] = (None, 0)
        """The store's mtime, if any later change would alter it, and the count of its letters then."""

    @cached_property
    def folder(self) -> Path:
        return home(self._options.name) if self._options.dir is None else Path(self._options.dir)

    @cached_property
    def store(self) -> LetterStore:
        return LetterStore(
            self.folder,
            max_bytes=self._options.max_dead,
            codec=self._options.codec,
            destination=self._destination,
            program=self._program,
        )

    @property
    def where(self) -> str:
        if self._options.dead_letters is not None:
            return "they went to the dead_letters function"
        return f"list them with: forebay dead list {shlex.quote(str(self.folder))}"

    def count_stored(self) -> int:
        """The letters in the store, from every run and process. While it cannot be read, the last count."""
        if self._options.dead_letters is not None:
            return 0
        with suppress(OSError, StorageError):
            table = LetterTable(self.store.table.file, _COUNT_LOCK_TIMEOUT)
            try:
                changed = table.file.stat().st_mtime
            except FileNotFoundError:
                return 0
            if changed != self._counted[0]:
                is_old = time.time() - changed > _COARSEST_MTIME
                count = sum(count for (count,) in table.query("SELECT count(*) FROM letters"))
                self._counted = (changed if is_old else None, count)
        return self._counted[1]

    def log_stored(self, log: RateLimitedLog) -> None:
        if count := self.count_stored():
            log.write(logging.WARNING, "dead letters from earlier: %d; %s", count, self.where, topic="dead")

    def adopt_former(self, log: RateLimitedLog) -> None:
        """Take over the letters that were stored under the sink's former name."""
        try:
            adopt_former_letters(self._options.dir, self._options.name, self._sink)
        except StorageError as error:
            log.write(logging.ERROR, "%s; the next start tries again", error)

    def hurry_after(self, seconds: float) -> None:
        """From then on, store items in the quickest form that can be retried."""
        self._hurry_at = time.monotonic() + seconds

    async def write(self, failed: Sequence[FailedItems], caller: Caller) -> tuple[int, Failure | None]:
        """Store the items in order. Gives how many are stored, and what stopped the rest."""
        function, count = self._options.dead_letters, 0
        try:
            now, with_key = time.time(), self._options.key is not None
            letters = [letter for each in failed for letter in each.letters(now, with_key=with_key)]
            while count < len(letters):
                if function is None:
                    add = partial(
                        self.store.add, unbounded=self._is_last_chance(failed), hurry_at=self._hurry_at
                    )
                    count += await caller.call_blocking(add, letters[count:])
                else:
                    await caller.call_blocking(function, letters[count])
                    count += 1
        except BaseException as error:
            return count, replace(classify(error), kind="broken").prefixed("dead letters cannot be stored")
        return count, None

    def _is_last_chance(self, failed: Sequence[FailedItems]) -> bool:
        """Whether items would be lost if `max_dead` kept them out. A source can give its own again."""
        ending = self._has_given_up() or any(each.cause == "shutdown" for each in failed)
        return ending and not all(is_kept(tag) for each in failed for tag in each.batch.each_tag())
