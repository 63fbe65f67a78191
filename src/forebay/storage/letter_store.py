"""The store of items that were set aside."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from forebay.errors import StorageError
from forebay.model.checks import check_choice, check_count
from forebay.model.dead_letter import Cause, DeadLetter
from forebay.model.options import Codec
from forebay.storage.codec import codec_name, find_codec
from forebay.storage.letter_rows import Row
from forebay.storage.letter_table import FILE_NAME, LetterTable
from forebay.storage.private import check_private


def home(name: str) -> Path:
    """The folder for the dead letters of a batcher that has no `dir`. Nothing is made."""
    root = os.environ.get("FOREBAY_HOME")
    if not root:
        import platformdirs

        root = platformdirs.user_state_dir("forebay")
    safe = re.sub(r"[^\w.-]+|^[.-]", "_", name, flags=re.ASCII)[:100]
    if safe != name or not name:
        safe += "+" + hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:12]
    return Path(os.path.abspath(os.path.expanduser(root)), safe)


class Group(NamedTuple):
    """Letters that share a cause and an error. The times are seconds since the epoch."""

    cause: Cause
    error: str
    letters: int
    first_time: float
    last_time: float


class LetterStore:
    """The store as a batcher needs it. `forebay.DeadLetters` adds `retry`, and describes the arguments."""

    def __init__(
        self, path: str | os.PathLike[str], *, max_bytes: int = 256 * 2**20, codec: Codec | None = None
    ) -> None:
        check_count("max_bytes", max_bytes)
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.max_bytes = max_bytes
        self.codec = codec

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    def __len__(self) -> int:
        return self.count()

    def __iter__(self) -> Iterator[DeadLetter]:
        return self.select()

    def count(self, *, ids: Iterable[int] | None = None, cause: Cause | None = None) -> int:
        where, values = matching(ids, cause)
        return sum(n for (n,) in self._table.query(f"SELECT count(*) FROM letters WHERE {where}", values))

    def select(self, *, ids: Iterable[int] | None = None, cause: Cause | None = None) -> Iterator[DeadLetter]:
        """The letters, oldest first. An item that can no longer be decoded comes as bytes, not replayable.

        Raises:
            StorageError: Another user owns the store or can write to it, so decoding would not be safe.
        """
        return (letter for _, letter in self._decoded(ids, cause))

    def previews(
        self, *, ids: Iterable[int] | None = None, cause: Cause | None = None, error: str | None = None
    ) -> Iterator[DeadLetter]:
        """As `select`, but nothing is decoded: a replayable letter's `item` is JSON text."""
        where, values = matching(ids, cause)
        rows = self._table.rows(f"{where} AND error = coalesce(?, error)", [*values, error])
        return map(Row.preview, rows)

    def groups(self, *, ids: Iterable[int] | None = None, cause: Cause | None = None) -> list[Group]:
        """The letters counted by cause and error, commonest first. Nothing is decoded."""
        where, values = matching(ids, cause)
        sql = f"""SELECT cause, error, count(*), min(time), max(time) FROM letters WHERE {where}
            GROUP BY cause, error ORDER BY count(*) DESC, min(id)"""
        return [Group(*found) for found in self._table.query(sql, values)]

    def purge(self, *, ids: Iterable[int] | None = None, cause: Cause | None = None) -> int:
        """Delete the letters for good, and say how many there were."""
        where, values = matching(ids, cause)
        return self._table.change(f"DELETE FROM letters WHERE {where}", [values])

    def add(self, letters: Sequence[DeadLetter]) -> int:
        """Store durably as many leading letters as fit, and say how many.

        One whose stream and number are already there is counted, and not stored twice.

        Raises:
            StorageError, OSError: None could be stored.
        """
        if not letters:
            return 0
        stored = self._table.insert([Row.of(letter, self.codec) for letter in letters], self.max_bytes)
        if not stored:
            raise StorageError(
                f"the dead-letter store in {self.path} has reached max_dead ({self.max_bytes:,} bytes); "
                "make room with forebay dead retry or forebay dead purge, or raise max_dead"
            )
        return stored

    def pins(self) -> dict[str, int]:
        """For each stream, the lowest number that a retry may send again, which a ledger must remember."""
        return dict(self._table.query("SELECT stream, min(number) FROM letters WHERE pinned GROUP BY stream"))

    def numbers(self, stream: str, first: int = -(2**63), last: int = 2**63 - 1) -> set[int]:
        """The numbers, from `first` to `last`, of the letters that came from `stream`."""
        sql = "SELECT number FROM letters WHERE stream = ? AND number BETWEEN ? AND ?"
        return {number for (number,) in self._table.query(sql, (stream, first, last))}

    @property
    def _table(self) -> LetterTable:
        is_file = self.path.name == FILE_NAME or self.path.is_file()
        return LetterTable(self.path if is_file else self.path / FILE_NAME)

    def _decoded(
        self, ids: Iterable[int] | None, cause: Cause | None, *, revive: bool = False
    ) -> Iterator[tuple[Row, DeadLetter]]:
        table = self._table

        @functools.cache
        def codec_for(name: str) -> Codec | None:
            check_private(table.file.parent)
            check_private(table.file)
            try:
                return self.codec if name == codec_name(self.codec) else find_codec(name)
            except StorageError:
                if self.codec is None:
                    raise
                return self.codec

        return ((row, row.letter(codec_for, revive=revive)) for row in table.rows(*matching(ids, cause)))


def matching(ids: Iterable[int] | None, cause: Cause | None) -> tuple[str, list[object]]:
    tests, values = ["1"], list[object]()
    if ids is not None:
        ids = list(ids)
        for each in ids:
            check_count("an id", each)
        tests.append("id IN (SELECT value FROM json_each(?))")
        values.append(json.dumps(ids))
    if cause is not None:
        check_choice("cause", cause, get_args(Cause))
        tests.append("cause = ?")
        values.append(cause)
    return " AND ".join(tests), values
