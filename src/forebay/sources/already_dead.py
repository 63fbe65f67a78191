"""After a crash a source can redeliver an item that is already a dead letter. This finds such items.

They are skipped, and stay dead letters. If one were written now, the ledger might prune its record before
the letter is retried, and the retry would then write it a second time.
"""

from __future__ import annotations

import logging

from forebay.errors import StorageError
from forebay.model.options import Options
from forebay.storage.letters.store import LetterStore, home

log = logging.getLogger("forebay")


class AlreadyDead:
    """Looks items up in a batcher's dead-letter store. With a `dead_letters` function it finds none."""

    def __init__(self, options: Options) -> None:
        self._name = options.name
        self._store = None if options.dead_letters else LetterStore(options.dir or home(options.name))

    def among(self, stream: str, first: int, last: int = 2**63 - 1) -> set[int]:
        """The numbers from `first` to `last` that have a letter."""
        if self._store is None:
            return set()
        try:
            return self._store.numbers(stream, first, last)
        except (StorageError, OSError):
            return set()  # good items must not wait for the store, and a retry still asks the ledger

    def log_skipped(self, count: int) -> None:
        if count and self._store is not None:
            message = "%s: %d items that are read again are dead letters already, and stay so in %s"
            log.warning(message, self._name, count, self._store.path)
