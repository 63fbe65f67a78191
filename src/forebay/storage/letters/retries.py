"""What a retry asks of the dead-letter store, and records in it. `letters/streams` has the ledger's side."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from forebay.errors import StorageError
from forebay.model.dead_letter import DeadLetter
from forebay.storage.letters.rows import storable_error
from forebay.storage.letters.table import LetterTable


@contextmanager
def only_retry(table: LetterTable) -> Iterator[None]:
    """Two retries at once would each send every letter."""
    descriptor = os.open(f"{table.file}.retry", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StorageError(f"{table.file} is already being retried; wait for that to end") from None
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that the sink forked shares the descriptor
    finally:
        os.close(descriptor)


def has_keys(table: LetterTable, where: str, values: Sequence[object]) -> bool:
    """Whether any of the matching letters came from a batcher with `key`."""
    sql = f"SELECT 1 FROM letters WHERE key NOTNULL AND {where} LIMIT 1"
    return table.version() > 1 and bool(table.query(sql, values))


def remove_written(table: LetterTable, ids: Sequence[int]) -> None:
    table.change("DELETE FROM letters WHERE id IN (SELECT value FROM json_each(?))", [(json.dumps(ids),)])


def record_failures(table: LetterTable, failed: Mapping[int, DeadLetter]) -> None:
    """Update the letter that has each id with what became of its retry."""
    table.change(
        "UPDATE letters SET error = ?, attempts = attempts + ?, "
        "maybe_written = maybe_written OR ? WHERE id = ?",
        [(storable_error(new.error), new.attempts, new.maybe_written, id) for id, new in failed.items()],
    )
