"""One pass through one open file, which may grow or be overwritten meanwhile."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from io import FileIO

from forebay.model.parcel import Unreadable
from forebay.sources.files.bookmarks import Bookmark, Bookmarks
from forebay.sources.files.lines import Chunk, LineParser, Place
from forebay.sources.files.rotation import modified

_BLOCK_BYTES = 2**21
_SAMPLE_BYTES = 4096


def first_line(file: FileIO) -> str:
    """A hash of the file's first line, or of the start of it."""
    line = os.pread(file.fileno(), _SAMPLE_BYTES, 0).lstrip().partition(b"\n")[0].rstrip()
    return hashlib.sha256(line).hexdigest()


class Reading:
    """Reads `file` from `start`, and has `mark` cover each line before handing it out.

    Attributes:
        overwritten: What was read is no longer there, so reading on would splice two contents.
    """

    def __init__(
        self, file: FileIO, mark: Bookmark, start: Place, bookmarks: Bookmarks, most_lines: int
    ) -> None:
        self.file = file
        self.mark = mark
        self.overwritten = False
        self._bookmarks = bookmarks
        self._offset = start.offset
        self._hash = hashlib.sha256()
        self._recent = self._sample(min(start.offset, _SAMPLE_BYTES))
        self.parser = LineParser(most_lines, start, mid_line=self._recent[-1:] not in (b"", b"\n"))

    def recognise(self) -> bool:
        """Whether the file starts with all that the bookmark has seen. Call it first, for an old bookmark."""
        mark = self.mark
        if os.fstat(self.file.fileno()).st_size < mark.seen:
            return False
        if mark.seen >= _SAMPLE_BYTES and first_line(self.file) != mark.first_line:
            return False
        for block in self._blocks(0, self._offset):
            self._hash.update(block)
        onward = self._hash.copy()
        for block in self._blocks(self._offset, mark.seen):
            onward.update(block)
        return onward.hexdigest() == mark.digest

    def new_chunks(self) -> Iterator[Chunk]:
        """The finished lines from here to the file's present end."""
        while True:
            block = os.pread(self.file.fileno(), _BLOCK_BYTES, self._offset)
            self.overwritten = self._sample(len(self._recent)) != self._recent
            if self.overwritten or not block:
                return
            finished = block.rfind(b"\n") + 1
            if finished:
                self._hash.update(memoryview(block)[:finished])
                self._cover(self._offset + finished)
            self._hash.update(memoryview(block)[finished:])
            self._offset += len(block)
            self._recent = (self._recent + block[-_SAMPLE_BYTES:])[-_SAMPLE_BYTES:]
            yield from self.parser.feed(block)

    def last_chunk(self, *, may_grow: bool) -> tuple[Chunk, bool]:
        """A last line that has no newline, and whether that is all of it, as it is for a whole object."""
        chunk = self.parser.finish()
        if may_grow and chunk.rows and isinstance(chunk.rows[0], Unreadable):
            self.mark.torn_line = chunk.end.line
            self._bookmarks.save(self.mark)
            return chunk, False
        if chunk.rows:
            self._cover(self._offset)
        return chunk, True

    def _cover(self, offset: int) -> None:
        mark = self.mark
        if offset > mark.seen:
            with self._bookmarks.lock:
                if mark.seen < _SAMPLE_BYTES:
                    mark.first_line = first_line(self.file)
                mark.seen, mark.digest = offset, self._hash.hexdigest()
                mark.modified = modified(self.file)
                self._bookmarks.save(mark)

    def _sample(self, length: int) -> bytes:
        return os.pread(self.file.fileno(), length, self._offset - length)

    def _blocks(self, start: int, end: int) -> Iterator[bytes]:
        for at in range(start, end, _BLOCK_BYTES):
            yield os.pread(self.file.fileno(), min(_BLOCK_BYTES, end - at), at)
