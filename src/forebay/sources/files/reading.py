"""One open file: which content it holds, and one pass through it while it may grow or be overwritten."""

from __future__ import annotations

import hashlib
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from io import FileIO
from itertools import chain
from typing import Any, NamedTuple

from forebay.model.parcel import Unreadable
from forebay.sources.files.bookmark_store import BookmarkStore
from forebay.sources.files.bookmarks import Bookmark
from forebay.sources.files.content import Changed, Content, CutShort, FileBytes, sample_file
from forebay.sources.files.formats import parser_for
from forebay.sources.files.formats.base import ReadOptions
from forebay.sources.files.listing import signature
from forebay.sources.files.records import Chunk

_CHECKPOINT_DIGITS = 16
_CHECKPOINT_GROWTH = 8
"""Each checkpoint is this fraction further on than the last, so a terabyte needs a few hundred."""
_GROUP_BYTES = 4 * 2**20
"""The size of the chunks that are parsed ahead, so that one save of the bookmark covers them all."""
_GROUP_BYTES_IN_MEMORY = 2**18
"""The same, if bookmarks are in memory. A save is then cheap, and fewer rows ahead take less memory."""


class Comparison(NamedTuple):
    """How a file compares with some bookmarks.

    Attributes:
        matches: It starts with all that these have seen.
        longer: It ends first, and agrees with the checkpoints of these as far as it goes.
        digest, length: Those of the text that was read, which is all of it if there is any `longer`.
    """

    matches: list[Bookmark]
    longer: list[Bookmark]
    digest: str
    length: int


class Reading:
    """Reads `file`, which it does not own, and has a bookmark cover each record before handing it out.

    Any method may raise `Changed`. The file must then be identified again, by a new `Reading`.

    Attributes:
        signature: The file's, from before any of it was read.
        leading_nuls: The NUL bytes before its text.
        mark: The bookmark for its content, once that is known.
        copy_of: The path under which some of its text was loaded before, if any was.
    """

    def __init__(self, file: FileIO, name: str, path: str, options: ReadOptions) -> None:
        """`path` is what the bookmark records, and gives the format."""
        self.file, self.name, self.path = file, name, path
        self.signature = signature(file)
        sample, self._sampled, self.leading_nuls = sample_file(file, name, options.encoding, options.stop)
        self.sample = sample._replace(file=file)
        self.parser = parser_for(self.sample, options, named_like=path)
        self.first_record = hashlib.sha256(self.parser.first_record()).hexdigest()
        self.mark: Bookmark | None = None
        self.copy_of = ""
        self._options = options
        self._hashes: dict[int, Any] = {0: hashlib.sha256()}
        """The state of the hash at each offset where a bookmark has matched."""
        self._hash: Any = None
        self._hashed = 0
        self._checkpoints: list[tuple[int, str]] = []
        self._raw = self._compared = FileBytes(file, options.stop)
        self._content = Content(self._raw, name, self._options.encoding)

    def bytes_read(self) -> int:
        return self._raw.offset

    def may_grow(self) -> bool:
        return not self._content.compressed

    def reload_flag(self) -> str:
        return f"--reload {shlex.quote(self.name)}"

    def compare(self, marks: Sequence[Bookmark]) -> Comparison:
        """Read as far as it takes to tell how the file compares with each of `marks`."""
        tests: dict[int, list[tuple[Bookmark, str]]] = {}
        for mark in marks:
            for offset, digest in (*mark.checkpoints, (mark.seen, mark.digest)):
                tests.setdefault(offset, []).append((mark, digest))
        content, hasher = self._rewind(), hashlib.sha256()
        self._compared = self._raw
        undecided, matches = set(marks), []
        for offset in sorted(tests):
            if not (due := [(mark, digest) for mark, digest in tests[offset] if mark in undecided]):
                continue
            with suppress(CutShort):
                for block in content.blocks(offset):
                    hasher.update(block)
            if content.offset < offset:
                break
            for mark, digest in due:
                if not hasher.hexdigest().startswith(digest):
                    undecided.discard(mark)
                elif offset == mark.seen and mark in undecided:
                    undecided.discard(mark)
                    matches.append(mark)
                    self._hashes[offset] = hasher.copy()
        self._sampled.check()
        longer = [mark for mark in marks if mark in undecided]
        return Comparison(matches, longer, hasher.hexdigest(), content.offset)

    def has_other_layout(self, mark: Bookmark) -> bool:
        """Whether this run would cut the text into other records than those that `mark` has counted."""
        return bool(mark.seen) and mark.layout not in (None, self.parser.layout_flags())

    def lengthens_last_row(self, mark: Bookmark) -> bool:
        """Whether a file that starts with all that `mark` has seen goes on in the middle of its last row."""
        if not mark.unended:
            return False
        content = Content(FileBytes(self.file, self._options.stop), self.name, self._options.encoding)
        with suppress(CutShort):
            for _ in content.blocks(mark.seen + 1):
                pass
        return content.offset > mark.seen and content.last_byte not in b"\r\n"

    def digest_of_start(self, length: int) -> str:
        hasher = hashlib.sha256()
        for block in self._rewind().blocks(length):
            hasher.update(block)
        return hasher.hexdigest()

    def digest(self) -> str:
        """The hash of the text up to where `new_chunks` has read."""
        return str(self._hash.hexdigest())

    def is_at(self, mark: Bookmark) -> bool:
        """Whether it can go on from what `mark` has put: another file may have added to that content."""
        if self._hash is None:
            return mark.seen in self._hashes
        return self.parser.place == mark.put and self._hashed >= mark.seen

    def new_chunks(self, mark: Bookmark, bookmarks: BookmarkStore, *, to_end: bool) -> Iterator[Chunk]:
        """The complete records after what `mark` has put.

        Unless `to_end`, it stops once it is past the file's present size. A file that grows faster than the
        destination takes it would otherwise keep the other files waiting.
        """
        if self._hash is None:
            self._start(mark)
        if self.sample.whole and self.may_grow() and not mark.seen:
            yield from self._chunks(mark, bookmarks, until=self.leading_nuls + len(self.sample.head))
            if not mark.seen:
                return  # the sample had no complete first record, so the bookmark could not be found by it
        size = sys.maxsize if to_end or not self.may_grow() else signature(self.file).size
        yield from self._chunks(mark, bookmarks, most_bytes=size)

    def last_chunks(
        self, mark: Bookmark, bookmarks: BookmarkStore, *, may_grow: bool
    ) -> tuple[Iterable[Chunk], bool]:
        """What follows the last line end, and whether that is final, as it is unless it may be torn."""
        groups = _in_groups(self.parser.finish(), _GROUP_BYTES)
        chunks = next(groups, [])
        rows = [row for chunk in chunks for row in chunk.rows]
        more = next(groups, [])
        if may_grow and not more and len(rows) == 1 and isinstance(rows[0], Unreadable):
            with bookmarks.lock:
                mark.torn = next(number for chunk in chunks for number in chunk.numbers)
                bookmarks.save(mark)
            return chunks, False
        if rows or more:
            unended = self.parser.rows_can_lengthen and self._content.last_byte not in b"\r\n"
            self._save_seen(mark, bookmarks, unended=unended)
        return chain(chunks, more, chain.from_iterable(groups)), True

    def _chunks(
        self,
        mark: Bookmark,
        bookmarks: BookmarkStore,
        until: int = sys.maxsize,
        most_bytes: int = sys.maxsize,
    ) -> Iterator[Chunk]:
        group_bytes = _GROUP_BYTES if bookmarks.is_on_disk else _GROUP_BYTES_IN_MEMORY
        for block in self._content.blocks(until):
            if self._content.offset - len(block) <= mark.seen:
                self._sampled.check()
                self._compared.check()
            for chunks in _in_groups(self.parser.feed(block), group_bytes):
                if mark.seen or any(chunk.rows for chunk in chunks):
                    self._hash_to(chunks[-1].end.offset, block)
                    self._save_seen(mark, bookmarks)
                yield from chunks
            self._hash_to(self._content.offset, block)
            if self.bytes_read() > most_bytes:
                return

    def _rewind(self) -> Content:
        self._raw = FileBytes(self.file, self._options.stop)
        self._content = Content(self._raw, self.name, self._options.encoding)
        return self._content

    def _start(self, mark: Bookmark) -> None:
        if self._content.offset != mark.put.offset:
            for _ in self._rewind().blocks(mark.put.offset):
                pass
        if self._content.offset != mark.put.offset:
            raise Changed
        self._hash, self._hashed = self._hashes[mark.seen], mark.seen
        self._checkpoints = list(mark.checkpoints)
        self.parser.start_at(mark.put, self._content.last_byte)

    def _hash_to(self, end: int, block: bytes) -> None:
        """Hash `block`, the latest to be read, up to the offset `end`. Checkpoints fall at line ends."""
        base = self._content.offset - len(block)
        while self._hashed < end:
            last = self._checkpoints[-1][0] if self._checkpoints else 0
            due = max(last + last // _CHECKPOINT_GROWTH + 1, self._hashed + 1) - base
            checkpoint = base + (block.find(b"\n", due - 1, due + 1000) + 1 or due)
            stop = min(checkpoint, end)
            self._hash.update(memoryview(block)[self._hashed - base : stop - base])
            self._hashed = stop
            if stop == checkpoint:
                self._checkpoints.append((stop, self._hash.hexdigest()[:_CHECKPOINT_DIGITS]))

    def _save_seen(self, mark: Bookmark, bookmarks: BookmarkStore, *, unended: bool = False) -> None:
        if self._hashed > mark.seen:
            with bookmarks.lock:
                mark.seen, mark.digest, mark.unended = self._hashed, self._hash.hexdigest(), unended
                mark.checkpoints, mark.path, mark.signature = list(self._checkpoints), self.path, None
                bookmarks.save(mark)


def _in_groups(chunks: Iterable[Chunk], group_bytes: int) -> Iterator[list[Chunk]]:
    group, size = [], 0
    for chunk in chunks:
        group.append(chunk)
        if (size := size + chunk.size) >= group_bytes:
            yield group
            group, size = [], 0
    if group:
        yield group
