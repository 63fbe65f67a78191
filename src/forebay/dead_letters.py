"""Dead letters as users see them: the store, and a way to send its letters again.

A retry reads the letters a parcel at a time, and puts them into a batcher of its own. The store is the
parcels' source, so a letter that is not settled simply stays there. One is removed only after it is written.
A kill between the two sends it again under the same identity, which a ledger skips.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from itertools import groupby, islice
from typing import Any, NamedTuple

from forebay.batcher import Batcher
from forebay.errors import PutTimeout, StorageError
from forebay.model.batch import Sink
from forebay.model.dead_letter import Cause, DeadLetter
from forebay.model.parcel import Parcel
from forebay.model.spelling import spell
from forebay.model.stats import Stats
from forebay.model.traits import SinkTraits
from forebay.storage.letters import retries
from forebay.storage.letters.programs import other_programs
from forebay.storage.letters.rows import Row
from forebay.storage.letters.store import Filter, LetterStore, matching
from forebay.storage.letters.streams import RetriedStreams, RetryStream
from forebay.storage.letters.table import LetterTable

_PARCEL_SIZE = 500
_BLAMED = ("bad_item", "overtaken")
"""The causes of letters that failed alone while other items got in."""


class Retried(NamedTuple):
    """What a retry did. All but the `written` letters are still in the store.

    Attributes:
        written: The letters that were written, and so removed.
        failed: The sink refused them again.
        unreplayable: They hold no item that can be sent.
        left: The sink was down or stopped answering, or they are another program's.
        error: The last thing that went wrong, if any did.
    """

    written: int = 0
    failed: int = 0
    unreplayable: int = 0
    left: int = 0
    error: str | None = None


class DeadLetters(LetterStore):
    """The dead letters in a batcher's `dir`, or in `$FOREBAY_HOME/NAME`.

    It is safe to use from any thread or process, while batchers add to it. A store that is not there yet
    reads as empty. A method that takes `ids`, `cause`, `error`, `since` or `program` acts on the letters
    that match all.

    Args:
        path: The folder, or the store's own file.
        max_bytes: `add` keeps the file to this size, or to the 28 KiB that an empty one takes.
        codec: The batcher's codec. Reading needs it only if it is an instance, which no name can import.
    """

    def retry(
        self,
        sink: Sink[Any],
        *,
        ids: Iterable[int] | None = None,
        cause: Cause | None = None,
        error: str | None = None,
        since: float | None = None,
        program: str | None = None,
        overwrite: bool = False,
        **options: Any,
    ) -> Retried:
        """Send the letters to `sink`, through a batcher with `options`, and remove each once it is written.

        One that fails again stays, with its new error, as do those that are not replayable. A spooled item
        that could not be decoded is sent if it can be now. If the sink is down, it gives up as `close` does.
        Unless `options` has `key`, each is sent in a batch with the key that it had at first.
        A sink with a ledger gets each letter once, even if this is killed and run again. It blocks: from a
        coroutine, use `asyncio.to_thread`.

        Args:
            program: Send this program's letters. Otherwise letters that another program's sink of the same
                name left in this store are not sent.
            overwrite: Let an upsert replace a row whose key exists. Otherwise it stays a letter, since the
                row may be newer.
        """
        ids = None if ids is None else list(ids)
        only = Filter(ids=ids, cause=cause, error=error, since=since, program=program)
        total = self.count(**only)
        if not total:
            return Retried()
        target = SinkTraits.of(SinkTraits.of(sink).retrying(overwrite))
        where, values = matching(**only)
        others = [] if program else other_programs(self.table, target)
        others = [each for each in others if self.count(**only | {"program": each})]
        for each in others:
            where, values = f"{where} AND program IS NOT ?", [*values, each]
        with retries.only_retry(self.table):
            keyed = retries.has_keys(self.table, where, values)
            run = _RetryRun(self.table, RetriedStreams(self.table, where, values), target, options, keyed)
            try:
                for parcel in run.parcels(self._decoded(where, values, decode_records=True)):
                    if not _put(run.batcher, parcel):
                        break  # the sink is down, and the rest stay where they are
            finally:
                stats = run.close()
        if run.store_error is not None:
            raise run.store_error
        left = max(total - stats.written - stats.dead - run.unreplayable, 0)
        last_error = (stats.last_error if left else None) or run.error or _not_sent(others)
        return Retried(stats.written, stats.dead, run.unreplayable, left, last_error)


def _not_sent(programs: list[str]) -> str | None:
    if not programs:
        return None
    return (
        f"the letters of {' and '.join(programs)} were not sent, since this may not be their sink; "
        f"if it is, pass that as {spell('program=')}"
    )


def _put(batcher: Batcher[Any], parcel: Parcel[Any]) -> bool:
    """Wait for room as long as the sink makes some."""
    while True:
        before = parcel.accepted
        with suppress(PutTimeout):
            batcher.put_parcel(parcel)
            return True
        if parcel.accepted == before:
            return False


class _RetryRun:
    """Owns the batcher of one retry, and updates the store as that settles the letters."""

    def __init__(
        self,
        table: LetterTable,
        streams: RetriedStreams,
        sink: SinkTraits,
        options: dict[str, Any],
        keyed: bool,
    ) -> None:
        self._keys: dict[int, Any] = {}
        """The stored key of each item in the parcel that is being put, by the item's `id`."""
        if keyed and options.get("key") is None:
            options["key"] = lambda item: self._keys[id(item)]
        options.setdefault("hold_refusals", False)  # Every one of these letters may be refused again.
        # Under the sink's own name, starting would move the letters of its former name, perhaps these.
        options.setdefault("name", f"retry into {sink.name or 'a function'}")
        self.batcher: Batcher[Any] = Batcher(sink.sink, dead_letters=self._keep_in_store, **options)
        self.unreplayable = 0
        self.error: str | None = None
        self.store_error: Exception | None = None
        self._table, self._streams, self._sink = table, streams, sink
        self._refused: dict[int, DeadLetter] = {}
        """Letters that have failed again, until their parcel reports them."""
        self._lock = threading.Lock()
        self._written: list[int] = []
        self._failed: dict[int, DeadLetter] = {}
        self._reported = self._due = 0
        """How many letters parcels have reported, and how many the batcher had settled when last asked."""

    def parcels(self, letters: Iterable[tuple[Row, DeadLetter]]) -> Iterator[Parcel[Any]]:
        runs = groupby(self._replayable(letters), key=lambda each: (each[0], each[2].cause in _BLAMED))
        for (stream, blamed), run in runs:
            while self.store_error is None and (some := list(islice(run, _PARCEL_SIZE))):
                yield self._parcel(stream, some, blamed)

    def close(self) -> Stats:
        try:
            return self.batcher.close()
        finally:
            with self._lock:
                self._remove_written()
                self._note_failed()

    def _keep_in_store(self, letter: DeadLetter) -> None:
        self._refused[int(letter.origin or "")] = letter
        self.error = letter.error

    def _replayable(
        self, letters: Iterable[tuple[Row, DeadLetter]]
    ) -> Iterator[tuple[RetryStream, int, DeadLetter]]:
        for row, letter in letters:
            if letter.replayable:
                yield *self._streams.identity(row), letter
            else:
                self.unreplayable += 1
                if row.codec is not None:  # most likely its class cannot be imported here
                    self.error = f"letter {row.id}: {letter.error}"

    def _parcel(
        self, stream: RetryStream, some: Sequence[tuple[RetryStream, int, DeadLetter]], blamed: bool
    ) -> Parcel[Any]:
        ids = {position: letter.id or 0 for _, position, letter in some}
        self._keys = {id(letter.item): letter.key for _, _, letter in some}
        return Parcel(
            [letter.item for _, _, letter in some],
            list(ids),
            origin=lambda position: str(ids[position]),
            stream=stream.name,
            floor=stream.floor,
            kept=True,
            blamed=blamed,
            on_settled=lambda positions: self._settle([ids[position] for position in positions]),
        )

    def _settle(self, ids: Sequence[int]) -> None:
        """A batch can hold a parcel for every letter, so its letters are removed once all have reported."""
        with self._lock:
            if self._reported >= self._due:
                stats = self.batcher.stats()
                self._due = stats.written + stats.dead
            self._reported += len(ids)
            self._written += [each for each in ids if each not in self._refused]
            self._failed |= {each: self._refused.pop(each) for each in ids if each in self._refused}
            if len(self._failed) >= _PARCEL_SIZE:  # A kill loses only their new errors, so they can wait.
                self._note_failed()
            if self._reported >= self._due and self._remove_written():
                self._streams.forget_obsolete(self._forget)

    def _remove_written(self) -> bool:
        ids, self._written = self._written, []
        return self._record(retries.remove_written, ids)

    def _note_failed(self) -> None:
        failed, self._failed = self._failed, {}
        self._record(retries.record_failures, failed)

    def _record(self, change: Callable[[LetterTable, Any], None], letters: Sized) -> bool:
        """False if there were no `letters`, or the store failed. That ends the retry, but not this worker."""
        if not letters:
            return False
        try:
            change(self._table, letters)
        except (StorageError, OSError) as error:
            self.store_error = error
            return False
        return True

    def _forget(self, streams: list[str]) -> None:
        """Called on a worker just after a write, so the sink is open and within reach."""
        forget = self._sink.forget
        if forget is not None and not inspect.iscoroutinefunction(forget):
            forget(streams)
