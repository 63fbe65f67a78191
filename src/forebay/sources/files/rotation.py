"""Finds and finishes what has been rotated away from a path since it was last looked at.

The path's `Visit` says which content was there. It is looked for in the files beside the path, compressed
ones included. Then come the files that were rotated after it, which were never seen at the path. Content
that cannot be found may have had more lines, which makes it a gap.
"""

from __future__ import annotations

import glob
import logging
import os
import re
from bisect import insort
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from io import FileIO

from forebay.sources.files.bookmarks import Bookmark, Visit
from forebay.sources.files.listing import Sibling, Signature, generation, siblings, signature
from forebay.sources.files.loader import Loader
from forebay.sources.files.reading import Reading
from forebay.sources.files.records import InputError

log = logging.getLogger("forebay")

_TIME_SLACK = 2 * 10**9
"""Some compressors keep a file's time of change only to the second."""


class Search:
    """One search for the earlier contents of the path `name`.

    Args:
        replaced: The file that was open at the path before, if it is being followed.

    Attributes:
        last: The signature of what was at the path.
        marks: The contents that the visit names, and those that were rotated away unseen, oldest first.
        previous: The content that was at the path, unless it had no rows.
        rotated: The streams that are in a rotated file, each with the counter in its name if it has one.
        elsewhere: The streams that are in some other file.
        unreadable: Why some rotated files could not be read.
    """

    def __init__(self, loader: Loader, visit: Visit, name: str, replaced: FileIO | None = None) -> None:
        self.visit, self.last = visit, Signature(*visit.signature)
        self.marks = loader.bookmarks.get(visit.streams)
        self.previous = next((x for x in self.marks if x.stream == visit.streams[-1] and x.seen), None)
        self.rotated: dict[str, int | None] = {}
        self.elsewhere: set[str] = set()
        self.unreadable: list[str] = []
        self._loader, self._name, self._replaced = loader, name, replaced
        self._older_inodes = {mark.inode for mark in self.marks if mark is not self.previous}
        self._siblings: Sequence[Sibling] = ()
        self._is_found = False
        """The file that was at the path, or an older one, has turned up. So no newer one has been deleted."""
        self._series: str | None = None
        """The `Sibling.series` of a file that holds an earlier content. It shows how this log is rotated."""

    @cached_property
    def _is_known_as_log(self) -> bool:
        return self._loader.is_log(os.path.abspath(self._name))

    def is_log(self) -> bool:
        return self._series is not None or self._is_known_as_log

    def is_rotated(self, current: Reading) -> bool:
        """Whether `current`, which does not carry on from `previous`, is a log's next file and no edit."""
        assert self.previous is not None
        starts_alike = self.previous.first_record == current.first_record
        return self.is_log() and (not starts_alike or self.previous.stream in self.rotated)

    def worth_keeping(self, current: Bookmark) -> list[str]:
        """The earlier streams that the next search must look for, since they may have more lines."""
        earlier = [mark for mark in self.marks if mark.stream != current.stream]
        return [
            mark.stream
            for mark in earlier
            if not mark.is_all_put()
            or mark.settled.offset < mark.seen
            or (mark is earlier[-1] and self.is_log())
        ]

    def load_earlier(self, current: Reading | None, mark: Bookmark | None) -> bool:
        """Load what is left of the earlier contents. True if that gave rows, so `mark` may be out of date.

        Args:
            current, mark: The file that is at the path, and its bookmark if it has one.
        """
        if current and current.signature == self.last and len(self.visit.streams) == 1:
            return False
        is_replaced = mark is None or mark is not self.previous
        rows, unseen_after = self._loader.rows_offered, self.last.modified
        if self.last.size and not self.previous:  # the run was killed before it had read that file
            unseen_after -= _TIME_SLACK
        with self._opened() as opened:
            if self._replaced and is_replaced:
                still_open = Sibling(self._name, None, signature(self._replaced))
                self._load(still_open, self._replaced, current, even_unknown=True)
            for sibling, file in _older_than(current, opened):
                was_here = sibling.signature.inode == self.last.inode
                if not (sibling.series == ".0" or (sibling.series and was_here) or self.is_log()):
                    continue
                # The earlier file has no bookmark, so it is known only by its inode.
                if was_here and not self.previous and self.visit.generation in (0, generation(file)):
                    self._series, self._is_found = sibling.series or self._series, True
                if is_replaced or sibling.rotated or sibling.signature.inode in self._older_inodes:
                    unseen = self._is_ours(sibling) and sibling.signature.modified > unseen_after
                    self._load(sibling, file, current, even_unknown=is_replaced and unseen)
        return self._loader.rows_offered > rows

    def missing(self, current: Bookmark) -> list[str]:
        """The streams that were not found, and may have had lines that were never loaded."""
        return [
            mark.stream
            for mark in self.marks
            if mark.stream not in (current.stream, *self.rotated, *self.elsewhere)
            and (not mark.is_all_put() or (mark is self.previous and self.is_log() and not mark.closed))
        ]

    def other_gaps(
        self, reading: Reading, current: Bookmark, listed: Collection[str], *, follow: bool
    ) -> Iterator[str]:
        """The signs of lines that were lost without ever being seen. The run loads the paths in `listed`."""
        if self.previous and self.previous.stream == current.stream:
            return
        name, rotated = self._name, list(filter(self._is_ours, self._siblings))
        yield from self.unreadable
        if not (self.previous or self._replaced or reading.signature == self.last) and self.is_log():
            yield from self._gaps_after_empty(reading, rotated, listed)
        # While following, the rotation may be half done.
        if self.previous and not follow and (counter := self.rotated.get(self.previous.stream)):
            there = {each.rotated.counter() for each in rotated if each.rotated}
            if None not in there and (absent := set(range(1, counter)) - there):
                yield f"{name}.{min(absent)} is gone, and was never loaded"
        # A writer that keeps its offset through a truncation shows how long the file had become.
        copy = [mark for mark in self.marks if mark.stream in self.rotated][-1:]
        if copy and not current.seen and (lost := reading.leading_nuls - copy[0].seen) > 0:
            yield f"{lost:,} bytes were written to {name} between its copy and its truncation, and are lost"

    def _gaps_after_empty(
        self, reading: Reading, rotated: Sequence[Sibling], listed: Collection[str]
    ) -> Iterator[str]:
        """An empty file has no text to find it by, so only names, times and inodes show what became of it."""
        was_empty, last = f"{self._name} was empty when it was last read", self.last
        inode, size, modified, _ = reading.signature
        is_same = inode == last.inode and self.visit.generation in (0, generation(reading.file))
        if not any(each.signature.modified >= last.modified - _TIME_SLACK for each in rotated):
            rotated = _possible_copies(reading.path, listed, by_logrotate=is_same)
            newer = [each for each in rotated if each.signature.modified >= last.modified]
            if unread := [each.path for each in newer if each.signature.size and each.path not in listed]:
                yield f"{was_empty}, and {unread[0]} may be its rotated copy; if so, name it as a SOURCE"
                return
            if not newer and not (is_same and (size or modified == last.modified)):
                yield f"{was_empty}, and has been replaced or emptied since"
        older_is_kept = self._is_found or any(each.signature.modified <= last.modified for each in rotated)
        if rotated and not older_is_kept:
            yield f"{was_empty}, and files rotated since then may be gone"

    @contextmanager
    def _opened(self) -> Iterator[list[tuple[Sibling, FileIO]]]:
        """The siblings that can be of interest, all opened at a moment when none was being renamed."""
        paths = dict.fromkeys(
            [os.path.abspath(self._name), os.path.realpath(self._name), self.visit.location]
        )
        inodes = {self.last.inode, *self._older_inodes}
        since = min([self.last.modified, *(x.modified for x in self.marks if x is not self.previous)])
        while True:
            self._siblings = siblings(paths, inodes)
            with ExitStack() as files, suppress(FileNotFoundError):
                opened = [
                    (each, files.enter_context(FileIO(each.path)))
                    for each in self._siblings
                    if each.signature.modified >= since - _TIME_SLACK or each.signature.inode in inodes
                    if each.rotated or os.access(each.path, os.R_OK)
                ]
                if _names(siblings(paths, inodes)) == _names(self._siblings):
                    kept = files.pop_all()
                    break
        with kept:
            yield opened

    def _is_ours(self, sibling: Sibling) -> bool:
        return sibling.rotated is not None or (self._series is not None and sibling.series == self._series)

    def _load(self, sibling: Sibling, file: FileIO, current: Reading | None, *, even_unknown: bool) -> None:
        name = os.path.join(os.path.dirname(self._name), os.path.basename(sibling.path))
        is_ours = self._is_ours(sibling) or file is self._replaced
        try:
            reading = self._loader.open(file, name, os.path.abspath(self._name))
            was_here = sibling.signature.inode == self.last.inode
            if current and not was_here and _starts_with(current, reading):
                return  # the sibling is a copy, perhaps unfinished, of the file that is still at the path
            mark, original, _ = self._loader.identify(reading, self.marks)
            if original and original.put.offset >= original.seen:
                mark = original  # the sibling lacks the original's last lines, which have been put
            elif mark in self.marks or (mark and is_ours) or (even_unknown and not original):
                mark = self._finish(reading, mark)
            else:
                return
        except InputError as error:
            if is_ours and (even_unknown or sibling.signature.modified >= self.last.modified):
                self.unreadable.append(error.public)
            return
        self._is_found |= mark.stream in self.visit.streams
        # If the file at the path starts as the sibling does, it was edited, and the sibling is its backup.
        if mark in self.marks and not (current and current.first_record == mark.first_record):
            self._series = sibling.series or self._series
        if sibling.rotated:
            self.rotated[mark.stream] = sibling.rotated.counter()
        elif was_here and os.fstat(file.fileno()).st_nlink and not name.endswith("~"):  # an editor's backup
            self.rotated[mark.stream] = None
        else:
            self.elsewhere.add(mark.stream)

    def _finish(self, reading: Reading, known: Bookmark | None) -> Bookmark:
        if known is None and reading.sample.head:
            log.warning("%s was rotated before it could be read, so it comes first", reading.name)
        mark = self._loader.adopt(reading, known)
        self._loader.load(reading, to_end=True, may_grow=False)
        if mark.seen and mark.stream not in (each.stream for each in self.marks):
            insort(self.marks, mark, key=lambda each: each.modified)
        return mark


def _possible_copies(path: str, listed: Collection[str], *, by_logrotate: bool) -> list[Sibling]:
    """Files such as `app.1.log` and `old/app.log.1`, which may have come from the log `path` or from another.

    Args:
        listed: The folders of these paths are searched, as well as the subfolders beside the log.
        by_logrotate: Leave out names that logrotate does not give, such as `app-2.log`.
    """
    folder, name = os.path.split(path)
    folders = {*glob.glob(os.path.join(glob.escape(folder), "*", "")), *map(os.path.dirname, listed)}
    elsewhere = [other for each in folders if not os.path.exists(other := os.path.join(each, name))]
    return [
        each
        for each in siblings([path, *elsewhere], ())
        if each.rotated or each.series
        if each.rotated or not by_logrotate or re.search(r"\.\d+\.|\d{8}", os.path.basename(each.path))
    ]


def _older_than(
    current: Reading | None, opened: list[tuple[Sibling, FileIO]]
) -> Iterator[tuple[Sibling, FileIO]]:
    """Leave out `current`. If it has been rotated in its turn, leave out what came after it too."""
    is_at_path = current is None or any(
        not each.rotated and each.signature.inode == current.signature.inode for each, _ in opened
    )
    for sibling, file in opened:
        if current and sibling.signature.inode == current.signature.inode:
            continue
        if is_at_path or (current and sibling.signature.modified <= current.signature.modified):
            yield sibling, file


def _starts_with(reading: Reading, other: Reading) -> bool:
    head, is_shorter = other.sample.head, other.signature.size <= reading.signature.size
    return bool(head) and reading.sample.head.startswith(head) and (is_shorter or head == reading.sample.head)


def _names(found: Sequence[Sibling]) -> set[tuple[str, int]]:
    return {(each.path, each.signature.inode) for each in found}
