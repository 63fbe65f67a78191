"""Reads a regular file: from where the last run stopped, and on through rotation if it is followed."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from io import FileIO

from forebay.dead_letters import DeadLetters
from forebay.sources.brokers.already_dead import AlreadyDead
from forebay.sources.files.bookmarks import Bookmark, Bookmarks
from forebay.sources.files.feed import Feed
from forebay.sources.files.formats import HEAD_BYTES, InputError, check_format
from forebay.sources.files.lines import Chunk, Place
from forebay.sources.files.reading import Reading, first_line
from forebay.sources.files.rotation import Successors, inode, modified, rotated_between, rotated_files, size

log = logging.getLogger("forebay")

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 0.5
"""How long a rotated file must be quiet: of several writers, some move on later than the first."""


class _Stopped(Exception):
    pass


class FileSource:
    """The file keeps its lines, so none is spooled, and those left unwritten are not dead letters.

    One thread calls `read` while another calls `poll`.

    Attributes:
        start, place: Where this run took up the file at the path, and how far it has put it.
        finished: The file was read to its end.
    """

    def __init__(self, path: str, feed: Feed, *, follow: bool = False, from_start: bool = False) -> None:
        self.name = path
        self.start = self.place = Place()
        self.finished = False
        self._path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        self._feed = feed
        self._follow = follow
        self._from_start = from_start
        self._dir = feed.batcher.options.dir
        self._file = FileIO(path)
        self.size = size(self._file)
        self._successors = Successors(self._path, self._file)
        self._bookmarks = Bookmarks(self._dir, self._path)
        self._marks: list[Bookmark] = []
        self._dead: dict[Bookmark, set[int]] = {}

    def read(self) -> None:
        """Read to the end, or until the feed is stopped."""
        try:
            reading = self._identify()
            while True:
                self._put_new(reading)
                if reading.overwritten:
                    reading = self._after_overwriting(reading)
                elif not self._follow:
                    break
                elif self._successors.in_use():
                    reading = self._after_rotation(reading)
                else:
                    self._pause(_POLL_SECONDS)
        except _Stopped:
            return
        self._put_last(reading, may_grow=True)
        self.finished = True

    def poll(self) -> None:
        """Save the progress, and look for a new file at the path. Call it often, and after the last write."""
        for mark in tuple(self._marks):
            if mark.settled != mark.saved:
                self._bookmarks.save(mark)
        if self._follow:
            self._successors.look()

    def close(self) -> None:
        self._bookmarks.close()
        for file in (self._file, *self._successors.files):
            file.close()

    def _identify(self) -> Reading:
        """Find the file's bookmark, after finishing any file that was rotated away since the last run."""
        marks = self._bookmarks.find(self._path, inode(self._file))
        if self._from_start:
            for mark in marks:
                if mark.path == self._path:
                    self._bookmarks.forget(mark)
            marks = []
        reading = self._recognise(self._file, [x for x in marks if x.seen or x.path == self._path])
        if reading is None or not reading.mark.seen:
            head = os.pread(self._file.fileno(), HEAD_BYTES, 0)
            check_format(self.name, head, whole=len(head) < HEAD_BYTES)
        current = reading and reading.mark
        earlier = [x for x in marks if x.seen and x.path == self._path and x is not current]
        if reading is None and earlier and earlier[0].first_line == first_line(self._file):
            raise InputError(
                f"{self.name} starts as it did, but lines that were already read have changed, so reading it "
                "could write rows twice; put the mended lines in a file of their own, "
                "or pass --from-start to write all of it again"
            )
        finished = self._finish_rotated(earlier)
        if reading is None:
            if earlier:
                self._report_replaced(earlier[0], lost=earlier[0] not in finished)
                self._read_missed(earlier[0])
            return self._begin(self._file)
        reading.mark.path, reading.mark.inode = self._path, inode(self._file)
        self.start = self.place = reading.mark.settled
        self._resume(reading.mark)
        return reading

    def _finish_rotated(self, marks: Sequence[Bookmark]) -> list[Bookmark]:
        found: dict[Bookmark, Reading] = {}
        for file in rotated_files(self._path, {mark.inode for mark in marks}) if marks else ():
            ends = (first_line(file), size(file))
            done = any((mark.first_line, mark.settled.offset) == ends for mark in marks)
            if not done and (reading := self._recognise(file, marks)) and reading.mark not in found:
                found[reading.mark] = reading
            else:
                file.close()
        for mark in reversed(marks):
            if mark in found:
                self._resume(mark)
                self._finish(found[mark])
        return list(found)

    def _read_missed(self, old: Bookmark) -> None:
        """Read the files that came and went unseen, after `old` and before the one that is next."""
        read: set[str] = set()
        while file := self._next_missed(old, read):  # more may be rotated meanwhile
            log.warning("%s was rotated before it could be read, so it comes first", file.name)
            read.add(first_line(file))
            self._finish(self._begin(file))

    def _next_missed(self, old: Bookmark, read: set[str]) -> FileIO | None:
        found = None
        for file in rotated_between(self._path, old.modified, modified(self._file)):
            # One that starts as a known file does is that file, or a copy of it.
            known = {mark.first_line for mark in self._bookmarks.find(self._path, inode(file))}
            coming = map(first_line, (self._file, *self._successors.files))
            if found is None and first_line(file) not in {*read, *known, *coming}:
                found = file
            else:
                file.close()
        return found

    def _after_overwriting(self, old: Reading) -> Reading:
        if same := self._carry_on(old, old.file):  # only an unfinished line was taken back
            return same
        if not self._follow:
            raise InputError(f"{self.name} was overwritten while it was being read; run this again")
        for file in rotated_files(self._path, ()):
            if copy := self._carry_on(old, file):  # rotated by copying and truncating
                self._finish(copy)
                break
            file.close()
        else:
            self._put_last(old, may_grow=False)
        self._read_missed(old.mark)
        log.warning("%s has been truncated, so it is read from its start", self.name)
        return self._begin(old.file)

    def _after_rotation(self, old: Reading) -> Reading:
        self._file = self._successors.files.popleft()
        if old.mark.seen and (same := self._carry_on(old, self._file)):  # replaced by a longer copy
            old.file.close()
            old.mark.inode = inode(self._file)
            return same
        length = None
        while length != (length := size(old.file)):
            self._put_new(old)
            self._pause(_GRACE_SECONDS)
        self._finish(old)
        self._read_missed(old.mark)
        log.warning("%s has been replaced, so it is read from its start", self.name)
        return self._begin(self._file)

    def _begin(self, file: FileIO) -> Reading:
        self._marks.append(mark := Bookmark(self._path, inode(file), modified=modified(file)))
        self.start = self.place = Place()
        return self._reading(file, mark, Place())

    def _resume(self, mark: Bookmark) -> None:
        self._marks.append(mark)
        if mark.torn_line is not None and self._dir is not None:
            # The line is about to be read again, and may be whole by now.
            store, torn = DeadLetters(self._dir), (mark.stream, mark.torn_line)
            store.purge(ids=[x.id for x in store.previews() if x.id and (x.stream, x.number) == torn])
            mark.torn_line = None
        already_dead = AlreadyDead(self._feed.batcher.options)
        self._dead[mark] = already_dead.among(mark.stream, mark.settled.line + 1)
        already_dead.log_skipped(len(self._dead[mark]))

    def _recognise(self, file: FileIO, marks: Sequence[Bookmark]) -> Reading | None:
        readings = (self._reading(file, mark, mark.settled) for mark in marks)
        return next(filter(Reading.recognise, readings), None)

    def _carry_on(self, old: Reading, file: FileIO) -> Reading | None:
        reading = self._reading(file, old.mark, old.parser.place)
        return reading if reading.recognise() else None

    def _reading(self, file: FileIO, mark: Bookmark, start: Place) -> Reading:
        return Reading(file, mark, start, self._bookmarks, self._feed.batcher.options.batch_size)

    def _report_replaced(self, old: Bookmark, *, lost: bool) -> None:
        log.warning("%s has been replaced since the last run, so it is read from its start", self.name)
        if lost and old.settled.offset < old.seen:
            log.warning("the old %s is gone, and was only written up to line %d", self.name, old.settled.line)

    def _finish(self, reading: Reading) -> None:
        with reading.file:
            self._put_new(reading)
            self._put_last(reading, may_grow=False)

    def _put_new(self, reading: Reading) -> None:
        for chunk in reading.new_chunks():
            self._pause(0)
            self._put(chunk, reading.mark, final=True)

    def _put_last(self, reading: Reading, *, may_grow: bool) -> None:
        chunk, final = reading.last_chunk(may_grow=may_grow)
        self._put(chunk, reading.mark, final=final)

    def _put(self, chunk: Chunk, mark: Bookmark, *, final: bool) -> None:
        # Without a dir no later run can know this stream, so the batcher's own identities serve better.
        identity = {"stream": mark.stream, "floor": mark.saved.line + 1} if self._dir else {}
        if dead := self._dead.get(mark):
            chunk = chunk.without(dead)
        self._feed.put(chunk, self.name, mark.advance if final else None, kept=True, **identity)
        self.place = chunk.end

    def _pause(self, seconds: float) -> None:
        if self._feed.stop.wait(seconds):
            raise _Stopped
