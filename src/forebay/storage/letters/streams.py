"""The identity under which each dead letter is retried, and when a ledger may forget it.

A retry must write a letter once even if it is killed and run again, and must not repeat an item that its
source or its spool has sent meanwhile. The prefix of the stream that a letter is sent in tells the ledger
which records to check. docs/internals/ledger.md gives the cases.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from forebay.model.batch import DEAD, REDELIVERABLE, SHARED
from forebay.storage.disk import Disk
from forebay.storage.layout import Layout
from forebay.storage.letters.rows import Row
from forebay.storage.letters.table import LetterTable

_FILE_STREAM = "file-"
"""A piped file's stream is known only in one `dir`, so no worker with another store can send it."""

STREAMS_REMEMBERED = 16
"""The latest streams to be retried stay in the ledger, in case an older copy of the store is put back."""


class RetryStream(NamedTuple):
    """The stream that a parcel of letters is retried in."""

    name: str
    floor: int | None = None


class RetriedStreams:
    """Owns the store's record of retried streams during one retry, which must have the store to itself.

    Args:
        where, values: Select the letters that it will send.
    """

    def __init__(self, table: LetterTable, where: str, values: Sequence[object]) -> None:
        self._table = table
        layout = Layout(Disk(), str(table.file.parent))
        self._beside_spool = "spool" in layout.names(layout.folder)
        [(self._store, earlier)] = table.query("SELECT id, retried FROM store")
        sendable = "FROM letters WHERE codec IS NOT NULL AND stream IS NOT NULL AND number IS NOT NULL"
        self._floors: dict[str, int] = dict(table.query(f"SELECT stream, min(number) {sendable} GROUP BY 1"))
        chosen = table.query(f"SELECT stream, max(numbered) {sendable} AND {where} GROUP BY 1", values)
        # The streams of earlier retries, oldest first. Each has 1 if a source, such as a file, numbered it.
        numbered: dict[str, int] = json.loads(earlier)
        live = self._floors.keys() | {part.stream for part in layout.parts()}
        emptied = [stream for stream in numbered if stream not in live][:-STREAMS_REMEMBERED]
        # The stream itself is forgotten only if its process has ended, which shows as its part having left
        # the spool. A source's stream is never forgotten, since the source can always be read again.
        ended = [stream for stream in emptied if self._beside_spool and not numbered[stream]]
        self._obsolete = [*(DEAD + stream for stream in emptied), *ended]
        for stream, flag in chosen:
            numbered[stream] = numbered.pop(stream, 0) or flag
        self._numbered, self._emptied = numbered, emptied
        self._save()

    def identity(self, row: Row) -> tuple[RetryStream, int]:
        """The stream and the number under which a letter is sent."""
        if row.stream is None or row.number is None:
            return RetryStream(DEAD + self._store), row.id or 0
        if row.pinned:
            return RetryStream(row.stream), row.number
        if row.numbered and not row.stream.startswith(_FILE_STREAM):
            prefix = REDELIVERABLE
        else:
            prefix = SHARED if row.numbered or self._beside_spool else DEAD
        return RetryStream(prefix + row.stream, self._floors.get(row.stream)), row.number

    def forget_obsolete(self, forget: Callable[[list[str]], None]) -> None:
        """Give `forget`, once, the streams of earlier retries that nothing can send again."""
        obsolete, self._obsolete = self._obsolete, []
        if not obsolete:
            return
        forget(obsolete)
        for stream in self._emptied:
            del self._numbered[stream]
        self._save()

    def _save(self) -> None:
        self._table.change("UPDATE store SET retried = ?", [(json.dumps(self._numbered),)])
