"""The store of dead letters: adding, finding and deleting them."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypedDict, Unpack, get_args

from forebay.errors import StorageError
from forebay.model.checks import check_choice, check_count, check_seconds
from forebay.model.dead_letter import Cause, DeadLetter
from forebay.model.options import Codec
from forebay.storage.codec import codec_name, find_codec
from forebay.storage.letters.destination import Destination
from forebay.storage.letters.groups import Group, Summary, group_letters
from forebay.storage.letters.rows import Row, storable
from forebay.storage.letters.table import FILE_NAME, LetterTable
from forebay.storage.private import check_private

_BYTES_PER_COMMIT = 16 * 2**20
"""This bounds the memory that encoding takes, and what a kill during a long `add` can undo."""
_SUMMARIES_PER_READ = 5000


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


class Filter(TypedDict, total=False):
    """Narrows a call to the letters that match all that is given.

    Attributes:
        error: Text that the letter's error contains, in any letter case.
        since: The earliest `time`, in seconds since the epoch.
        program: The letter's `program`.
    """

    ids: Iterable[int] | None
    cause: Cause | None
    error: str | None
    since: float | None
    program: str | None


class LetterStore:
    """The store as a batcher needs it. `forebay.DeadLetters` adds `retry`, and describes the arguments.

    It holds no connection and no lock, so any thread may use it.

    Args:
        destination: Stored with the letters that are added, for `forebay dead retry`.
        program: Stored with each letter that is added.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        max_bytes: int = 256 * 2**20,
        codec: Codec | None = None,
        destination: Destination | None = None,
        program: str | None = None,
    ) -> None:
        check_count("max_bytes", max_bytes)
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.max_bytes = max_bytes
        self.codec = codec
        self._destination = destination
        self._program = program

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    def __len__(self) -> int:
        return self.count()

    def __iter__(self) -> Iterator[DeadLetter]:
        return self.select()

    @property
    def table(self) -> LetterTable:
        is_file = self.path.name == FILE_NAME or self.path.is_file()
        return LetterTable(self.path if is_file else self.path / FILE_NAME)

    def count(self, **only: Unpack[Filter]) -> int:
        """How many letters match. `len(store)` counts them all."""
        where, values = self._matching(only)
        return sum(n for (n,) in self.table.query(f"SELECT count(*) FROM letters WHERE {where}", values))

    def select(self, **only: Unpack[Filter]) -> Iterator[DeadLetter]:
        """The letters, oldest first. An item that can no longer be decoded comes as bytes, not replayable.

        Raises:
            StorageError: Another user owns the store or can write to it, so decoding would not be safe.
        """
        return (letter for _, letter in self._decoded(*self._matching(only)))

    def previews(self, **only: Unpack[Filter]) -> Iterator[DeadLetter]:
        """As `select`, but a replayable letter's `item` is JSON text, so no class is imported."""
        return (letter for letter, _ in self.exports(**only))

    def exports(self, **only: Unpack[Filter]) -> Iterator[tuple[DeadLetter, bool]]:
        """As `previews`, each with whether it shows all of the item, and no `repr` or encoded bytes."""
        return (row.preview() for row in self.table.rows(*self._matching(only)))

    def groups(self, **only: Unpack[Filter]) -> list[Group]:
        """The letters counted by cause and kind of error, commonest first."""
        return [group for group, _ in self.groups_with_ids(0, **only)]

    def groups_with_ids(self, examples: int, **only: Unpack[Filter]) -> list[tuple[Group, list[int]]]:
        """As `groups`, each with the ids of its first `examples` letters."""
        return group_letters(functools.partial(self._summaries, *self._matching(only)), examples)

    def purge(self, **only: Unpack[Filter]) -> int:
        """Delete the letters for good, and say how many there were."""
        where, values = self._matching(only)
        return self.table.change(f"DELETE FROM letters WHERE {where}", [values])

    def remove_stream(self, stream: str) -> int:
        """Delete the letters of a source that is about to be read again, and say how many there were."""
        return self.table.change("DELETE FROM letters WHERE stream = ?", [(stream,)])

    def add(
        self, letters: Sequence[DeadLetter], *, unbounded: bool = False, hurry_at: float = math.inf
    ) -> int:
        """Store durably as many leading letters as fit, and say how many.

        One whose stream and number are already there is counted, and not stored twice.

        Args:
            unbounded: Ignore `max_bytes`. This is for shutdown, when what is not stored is lost.
            hurry_at: From this `time.monotonic()` on, an object is stored so that it can be retried, but
                without the fields that an export needs.

        Raises:
            StorageError, OSError: None could be stored.
        """
        table, total, destination = self.table, 0, self._destination_here()
        for rows in self._encoded(letters, hurry_at):
            try:
                stored = table.insert(rows, None if unbounded else self.max_bytes, destination)
            except (StorageError, OSError):
                if not total:
                    raise
                break
            total += stored
            if stored < len(rows):
                break
        if letters and not total:
            raise StorageError(
                f"the dead-letter store in {self.path} has reached max_dead ({self.max_bytes:,} bytes); "
                "make room with forebay dead retry or forebay dead purge, or raise max_dead"
            )
        return total

    def remember_destination(self) -> None:
        """Store it now, and not only with the first letter."""
        self.table.insert([], None, self._destination_here())

    def destination(self) -> Destination | None:
        """Where the latest letters were bound, if that is known.

        Raises:
            StorageError: The store is not private. A destination can name code to import.
        """
        table = self.table
        if table.version() < 2:
            return None
        _check_private(table)
        [(text,)] = table.query("SELECT destination FROM store")
        return Destination.loads(text) if text else None

    def pins(self) -> dict[str, int]:
        """For each stream, the lowest number that a retry may send again, which a ledger must remember."""
        return dict(self.table.query("SELECT stream, min(number) FROM letters WHERE pinned GROUP BY stream"))

    def numbers(self, stream: str, first: int = -(2**63), last: int = 2**63 - 1) -> set[int]:
        """The numbers, from `first` to `last`, of the letters that came from `stream`."""
        sql = "SELECT number FROM letters WHERE stream = ? AND number BETWEEN ? AND ?"
        return {number for (number,) in self.table.query(sql, (stream, first, last))}

    def _matching(self, only: Filter) -> tuple[str, list[object]]:
        if only.get("program") is not None and self.table.version() < 3:
            return "0", []  # Earlier formats have no such column.
        return matching(**only)

    def _destination_here(self) -> Destination | None:
        folder = os.path.realpath(self.table.file.parent)
        return self._destination and self._destination._replace(folder=folder)

    def _encoded(self, letters: Sequence[DeadLetter], hurry_at: float) -> Iterator[list[Row]]:
        """The rows of `letters`, one commit at a time."""
        rows: list[Row] = []
        size = 0
        for letter in letters:
            rows.append(row := Row.of(letter, self.codec, time.monotonic() >= hurry_at, self._program))
            size += len(row.data)
            if size >= _BYTES_PER_COMMIT:
                yield rows
                rows, size = [], 0
        if rows:
            yield rows

    def _summaries(self, where: str, values: Sequence[object]) -> Iterator[Summary]:
        sql = f"SELECT id, cause, error, time FROM letters WHERE {where} AND id > ? ORDER BY id LIMIT ?"
        after = 0
        while some := self.table.query(sql, (*values, after, _SUMMARIES_PER_READ)):
            yield from some
            after = some[-1][0]

    def _decoded(
        self, where: str, values: Sequence[object], *, decode_records: bool = False
    ) -> Iterator[tuple[Row, DeadLetter]]:
        table = self.table

        @functools.cache
        def codec_for(name: str) -> Codec | None:
            _check_private(table)
            try:
                return self.codec if name == codec_name(self.codec) else find_codec(name)
            except StorageError:
                if self.codec is None:
                    raise
                return self.codec

        rows = table.rows(where, values)
        return ((row, row.letter(codec_for, decode_records=decode_records)) for row in rows)


def _check_private(table: LetterTable) -> None:
    check_private(table.file.parent)
    check_private(table.file)


def matching(
    *,
    ids: Iterable[int] | None = None,
    cause: Cause | None = None,
    error: str | None = None,
    since: float | None = None,
    program: str | None = None,
) -> tuple[str, list[object]]:
    """A `Filter` as a condition in SQL, with its values."""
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
    if error is not None:
        if not error:  # Empty text, as from an unset shell variable, would match every letter.
            raise ValueError("error is empty; give some text to look for")
        tests.append("instr(lower(error), lower(?))")
        values.append(storable(error))
    if since is not None:
        check_seconds("since", since)
        tests.append("time >= ?")
        values.append(since)
    if program is not None:
        tests.append("program = ?")
        values.append(storable(program))
    return " AND ".join(tests), values
