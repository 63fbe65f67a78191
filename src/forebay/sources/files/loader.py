"""Loads open files, so that no file's rows are put twice under any of its names.

A file is compared with the bookmarks that may be its own, by the hash of all that they have seen. Loading it
puts only what follows the part that has been put already. So it is always safe to load a file again, and the
modules above this one do that whenever they are in doubt.
"""

from __future__ import annotations

import hashlib
import logging
import os
import shlex
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from io import FileIO
from typing import NamedTuple

from forebay.dead_letters import DeadLetters
from forebay.sources.already_dead import AlreadyDead
from forebay.sources.files.bookmark_store import BookmarkStore
from forebay.sources.files.bookmarks import Bookmark
from forebay.sources.files.content import Changed, CutShort
from forebay.sources.files.feed import Feed
from forebay.sources.files.formats.base import ReadOptions
from forebay.sources.files.listing import (
    compression_variants,
    generation,
    is_log,
    is_named_as_log,
    log_name,
    resolved,
    rotated_name,
    signature,
)
from forebay.sources.files.reading import Comparison, Reading
from forebay.sources.files.records import Chunk, FlagNeeded, InputError, Stopped

log = logging.getLogger("forebay")


class Identity(NamedTuple):
    """What a file holds. With neither field, its content is new.

    Attributes:
        mark: The file starts with all that this has seen.
        start_of: The file is, or may be, an earlier and shorter copy of this.
        certain: It is such a copy, byte for byte.
    """

    mark: Bookmark | None = None
    start_of: Bookmark | None = None
    certain: bool = False


class Loader:
    """Owns the bookmarks of one run. One thread loads, while another calls `save_progress`.

    Attributes:
        found: The streams whose content has turned up in some file since this was last cleared.
    """

    def __init__(
        self, feed: Feed, options: ReadOptions, bookmarks: BookmarkStore, *, has_ledger: bool, follow: bool
    ) -> None:
        self.bookmarks = bookmarks
        self.found: set[str] = set()
        self._feed, self.options = feed, options
        self._dir = feed.batcher.options.dir
        self._has_ledger, self._follow = has_ledger, follow
        self._already_dead: dict[Bookmark, set[int]] = {}
        self._unsaved: set[Bookmark] = set()
        self._last_put: Bookmark | None = None
        self._earlier_layouts = bookmarks.layouts()

    @property
    def rows_offered(self) -> int:
        """It grows whenever a file gives rows."""
        return self._feed.rows_offered

    def open(self, file: FileIO, name: str, path: str) -> Reading:
        """A new pass through `file`, which has no bookmark until it is adopted."""
        return Reading(file, name, path, self.options)

    def is_log(self, path: str) -> bool:
        return self._follow or is_log(path)

    def identify(self, reading: Reading, own: Iterable[Bookmark] = ()) -> Identity:
        """Compare a file with `own`, the bookmarks of its path, and with any from its other names."""
        alike = self.bookmarks.starting_with(reading.first_record)
        # With other flags a renamed file has another first record, so only its inode leads to its bookmark.
        at_inode = self.bookmarks.at_inode(reading.signature.inode)
        alike += [mark for mark in at_inode if reading.has_other_layout(mark)]
        by_stream = {mark.stream: mark for mark in own}
        others = [mark for mark in alike if mark.stream not in by_stream]
        marks = [*by_stream.values(), *self._under_other_names(reading, others, has_own=bool(by_stream))]
        for mark in marks:
            if mark.is_all_put() and mark.signature == list(reading.signature):
                return Identity(mark)
        # A bookmark that has seen nothing is that of a file whose only record was torn.
        marks = [mark for mark in marks if mark.seen or (mark.path == reading.path and mark.torn)]
        compared = reading.compare(marks)
        # A longer last row is an edit. A log must go on, so there the rest of the row is a dead letter.
        if matches := [
            mark
            for mark in compared.matches
            if not reading.lengthens_last_row(mark) or self.is_log(reading.path)
        ]:
            return Identity(max(matches, key=lambda mark: (mark.seen, mark.path == reading.path)))
        for mark in compared.longer if reading.parser.first_record() else ():
            if mark.first_record == reading.first_record:
                verdict = self._is_start_of(mark, compared, reading)
                if verdict or (verdict is None and mark.checkpoints):
                    return Identity(start_of=mark, certain=bool(verdict))
        return Identity()

    def possible_originals(self, reading: Reading) -> list[Bookmark]:
        """The bookmarks of the files that this one may be a copy of."""
        marks = self.bookmarks.starting_with(reading.first_record)
        # With other flags the same text has another first record, so only its hash leads to its bookmark.
        if any(layout != reading.parser.layout_flags() for layout in self._earlier_layouts):
            with suppress(CutShort):  # which the load reports, when it gets there
                marks += self.bookmarks.with_text(_whole_text(reading)[0])
        return marks

    def original_of(
        self, reading: Reading, marks: Sequence[Bookmark], listed: Container[str]
    ) -> Bookmark | None:
        """The one of `marks` whose file has or had the same text. This run loads the paths in `listed`."""
        digest, rows_end = _whole_text(reading)
        loaded = {mark.stream for mark in self.bookmarks.with_text(digest)}
        if mark := next((mark for mark in marks if mark.stream in loaded), None):
            return mark
        for mark in reading.compare(marks).matches:
            if mark.seen >= rows_end:
                return mark
            for path in compression_variants(mark.path):
                if path == reading.path or path not in listed:
                    continue
                # The original has more text than its bookmark, and this run is about to load that.
                with suppress(OSError, InputError, Changed), FileIO(path) as file:
                    if _whole_text(self.open(file, path, path))[0] == digest:
                        return mark
        return None

    def adopt(self, reading: Reading, mark: Bookmark | None) -> Bookmark:
        """Give `reading` its bookmark, or a new one."""
        if mark is None or not mark.seen:
            reading.parser.check()
        elif reading.has_other_layout(mark):
            before, now = shlex.join(mark.layout or ()), shlex.join(reading.parser.layout_flags())
            raise FlagNeeded(
                f"{reading.name} was loaded as ({before}), but this run would read it as ({now}); to carry "
                "on, give the earlier flags; to load all of it again, beside its old rows, "
                f"add {reading.reload_flag()}"
            )
        if mark is not None and not mark.seen:
            self._remove_torn_letter(mark)
            self.bookmarks.forget([mark])
            mark = None
        inode, _, modified, _ = reading.signature
        mark = mark or Bookmark(reading.first_record, reading.path, modified=modified)
        reading.mark = mark = self.bookmarks.claim(mark, reading.name)
        self.found.add(mark.stream)
        with self.bookmarks.lock:
            state = vars(mark).copy()
            mark.path, mark.from_dir = reading.path, self.bookmarks.from_dir(reading.path)
            mark.inode, mark.generation, mark.last_modified = inode, generation(reading.file), modified
            mark.layout = reading.parser.layout_flags()
            if vars(mark) != state:
                self._unsaved.add(mark)
        if mark.seen and mark not in self._already_dead:
            letters = AlreadyDead(self._feed.batcher.options)
            self._remove_torn_letter(mark)
            self._already_dead[mark] = letters.among(mark.stream, mark.settled.number + 1)
            letters.log_skipped(len(self._already_dead[mark]))
        return mark

    def load(self, reading: Reading, *, to_end: bool, may_grow: bool = True) -> None:
        """Put the records of an adopted file that have not been put.

        Args:
            to_end: Also put a last record that has no line end, even if it may be incomplete.
            may_grow: Such a record may yet be finished, so if it is unreadable, the next run reads it again.
        """
        mark = reading.mark
        assert mark is not None
        before = list(signature(reading.file))
        if mark.is_all_put() and mark.signature == before:
            return
        if not reading.is_at(mark):
            raise Changed
        for chunk in reading.new_chunks(mark, self.bookmarks, to_end=to_end):
            self._put(chunk, reading, mark, final=True)
        if to_end or not reading.may_grow() or reading.parser.holds_a_whole_record():
            may_grow = may_grow and reading.may_grow()
            chunks, final = reading.last_chunks(mark, self.bookmarks, may_grow=may_grow)
            for chunk in chunks:
                self._put(chunk, reading, mark, final=final)
        # A saved signature means "nothing more to read", which is not so while a record is held back.
        unchanged = list(reading.signature) == before == list(signature(reading.file))
        with self.bookmarks.lock:
            held_back = mark.torn or reading.parser.holds_a_record()
            mark.signature = before if unchanged and not held_back else []
            self._unsaved.add(mark)
        if mark.seen and not (self._follow or is_named_as_log(reading.path)):
            self.bookmarks.save_text(mark, reading.digest())

    def skip(self, reading: Reading) -> None:
        """Count the records of an adopted file as settled, so that only those added later are put."""
        mark = reading.mark
        assert mark is not None
        # A kill must not leave a bookmark that is half-way, since the next run would put the rest.
        skipped = replace(mark, skipped=True, first_put=0)
        with closing(BookmarkStore(None)) as scratch:
            for chunk in reading.new_chunks(skipped, scratch, to_end=True):
                skipped.settled = skipped.put = chunk.end
            for chunk in reading.last_chunks(skipped, scratch, may_grow=False)[0]:
                skipped.settled = skipped.put = chunk.end
        skipped.signature = list(reading.signature)
        with self.bookmarks.lock:
            vars(mark).update(vars(skipped))
            self.bookmarks.save(mark)

    def load_deleted(self, reading: Reading) -> None:
        """Put the rest of a file that has been deleted, and note that its content can no longer grow."""
        if reading.mark:
            reading.mark.closed = True
            self.load(reading, to_end=True, may_grow=False)

    def start_again(self, marks: Sequence[Bookmark]) -> None:
        """Forget `marks` and their dead letters, since their rows are about to be read again."""
        for mark in marks:
            self.bookmarks.claim_name(mark.stream, mark.path)
        self.bookmarks.forget(marks)
        if removed := sum(DeadLetters(self._dir).remove_stream(mark.stream) for mark in marks if self._dir):
            log.warning("removed %d dead letters of earlier runs, since their rows are read again", removed)

    def save_progress(self, *, written: bool) -> None:
        """Save the bookmarks that have moved on. `written` says whether this run has written any row."""
        with self.bookmarks.lock:
            marks = {mark for mark in self.bookmarks.claimed.values() if mark.settled != mark.saved}
            for mark in marks if written else ():
                mark.written, mark.in_ledger = True, mark.in_ledger or self._has_ledger
            if marks := {mark for mark in marks | self._unsaved if mark.seen}:
                self.bookmarks.save(*marks)
            self._unsaved.clear()

    def _under_other_names(
        self, reading: Reading, marks: Sequence[Bookmark], *, has_own: bool
    ) -> Iterator[Bookmark]:
        """Those of `marks` that may be this file's from before a rename or rotation, if the texts agree."""
        if not marks:
            return
        inode = reading.signature.inode, generation(reading.file)
        log_path = log_name(path := resolved(reading.path))
        name = os.path.basename(log_path)
        stem = os.path.splitext(name)[0]
        is_in_olddir = rotated_name(path) and not os.path.exists(log_path)
        for mark in marks:
            has_inode = mark.has_inode(*inode)
            if not (has_inode or stem in mark.path):  # thousands of files may share a first record
                continue
            paths = self.bookmarks.paths_of(mark)
            logs = set(map(log_name, paths))
            # A bookmark of this very path is of an earlier version, unless a kill left its visit unsaved.
            is_same = not has_own if path in paths else mark.last_modified == reading.signature.modified
            if (
                (has_inode and is_same)
                or ((has_inode or log_path in logs) and self.is_log(reading.path))
                or (is_in_olddir and any(os.path.basename(x) == name and os.path.exists(x) for x in logs))
            ):
                yield mark

    def _is_start_of(self, mark: Bookmark, compared: Comparison, reading: Reading) -> bool | None:
        """Whether a file that agrees with the checkpoints of `mark` is a copy of its start, if known."""
        if any(offset == compared.length for offset, _ in mark.checkpoints):
            return True
        with suppress(OSError, InputError, Changed), FileIO(mark.path) as file:
            original = self.open(file, reading.name, reading.path)
            if original.compare([mark]).matches:
                return original.digest_of_start(compared.length) == compared.digest
        return None

    def _remove_torn_letter(self, mark: Bookmark) -> None:
        """The record is about to be read again, and may be whole by now."""
        if mark.torn is not None and self._dir is not None:
            store, torn = DeadLetters(self._dir), (mark.stream, mark.torn)
            store.purge(ids=[x.id for x in store.previews() if x.id and (x.stream, x.number) == torn])
        mark.torn = None

    def _put(self, chunk: Chunk, reading: Reading, mark: Bookmark, *, final: bool) -> None:
        if self._feed.stop.is_set():
            raise Stopped
        if mark is not self._last_put:
            self._last_put, mark.last_put, mark.skipped = mark, time.time_ns(), False
            if mark.put.number:  # a new bookmark was just saved, and its `first_put` serves as this time
                self.bookmarks.save(mark)
        # Without a dir no later run can know this stream, so the batcher's own identities serve better.
        identity = {"stream": mark.stream, "floor": mark.saved.number + 1} if self._dir else {}
        if dead := self._already_dead.get(mark):
            chunk = chunk.without(dead)
        self._feed.put(chunk, reading.name, mark.advance if final else None, kept=True, **identity)
        if final:
            mark.put = chunk.end


def _whole_text(reading: Reading) -> tuple[str, int]:
    """The hash of a file's text, and its length without the blank lines or the bracket after its last row."""
    hasher, length, rows_end = hashlib.sha256(), 0, 0
    for block in reading.sample.reread():
        hasher.update(block)
        if rest := block.rstrip(b"] \t\r\n"):
            rows_end = length + len(rest)
        length += len(block)
    return hasher.hexdigest(), rows_end
