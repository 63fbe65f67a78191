"""Opens a path: first finishes what has been rotated away from it, then identifies what is there now.

The path's `Visit` says which content was there last. If it is gone, it is looked for in the files beside the
path, compressed ones included. Then come the files that were rotated after it, which were never seen at the
path. Content that cannot be found may have had more lines, which makes it a gap.
"""

from __future__ import annotations

import logging
import os
import re
from bisect import insort
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from io import FileIO

from forebay.sources.files.bookmarks import Bookmark, Visit
from forebay.sources.files.listing import Sibling, Signature, rotated_name, siblings, signature
from forebay.sources.files.loader import Identity, Loader
from forebay.sources.files.reading import Reading
from forebay.sources.files.records import InputError

log = logging.getLogger("forebay")

_TIME_SLACK = 2 * 10**9
"""Some compressors keep a file's time of change only to the second."""


@dataclass
class _Search:
    """What the search for a path's earlier contents has come upon.

    Attributes:
        marks: The contents that the visit names, then those that were rotated away unseen.
        previous: The content that was at the path, unless it had no rows.
        found: Those that are in a rotated file, each with the number in that file's name if it has one.
        elsewhere: Those that are in some other file.
    """

    visit: Visit
    marks: list[Bookmark]
    previous: Bookmark | None
    siblings: Sequence[Sibling] = ()
    found: dict[str, int | None] = field(default_factory=dict)
    elsewhere: set[str] = field(default_factory=set)
    unseen: int = 0


class Paths:
    """Owns the visits of one run.

    Attributes:
        gaps: A sentence for each place where lines may have been missed.
    """

    def __init__(self, loader: Loader, *, follow: bool) -> None:
        self.gaps: list[str] = []
        self._loader, self._bookmarks, self._follow = loader, loader.bookmarks, follow
        self._unresolved: list[tuple[Visit, str]] = []

    def open(
        self,
        file: FileIO,
        name: str,
        source: str,
        *,
        replaced: FileIO | None = None,
        from_start: bool = False,
    ) -> Reading:
        """A reading of `file`, which has been adopted unless it is an earlier copy of another.

        Args:
            replaced: The file that was open at this path before.
            from_start: Load it again, if an earlier run has loaded it.
        """
        path = os.path.abspath(name)
        self._bookmarks.claim_name(path, name)
        passing = rotated_name(path) is not None  # one content after another moves through such a name
        visit = None if passing else self._bookmarks.visit_at(path)
        if from_start:
            self._forget(Reading(file, name, path, self._loader.options), visit)
        search = self._search(visit) if visit and not from_start else None
        while True:
            reading = Reading(file, name, path, self._loader.options)
            identity = self._loader.identify(reading, search.marks if search else ())
            if not (search and self._load_earlier(search, name, reading, identity, replaced)):
                break
        if self._is_new_or_known(reading, identity, search):
            self._loader.adopt(reading, identity.mark)
        elif identity.start_of:
            reading.copy_of = identity.start_of.path
        if not passing:
            self._record(reading, reading.mark or identity.start_of, source, visit, search)
        return reading

    def look_for_vanished(self, sources: Sequence[str]) -> None:
        """Finish or report the files that these SOURCE arguments named, and that went away unfinished."""
        for visit in self._bookmarks.visits():
            if visit.source in sources and not os.path.lexists(visit.path):
                search = self._search(visit)
                if visit.missing or not all(mark.is_all_put() for mark in search.marks):
                    self._bookmarks.claim_name(visit.path, visit.path)
                    self._load_earlier(search, visit.path, None, Identity(), None)
                    visit.missing += [mark.stream for mark in search.marks if not mark.is_all_put()]
                    self._unresolved.append((visit, visit.path))

    def report_gaps(self) -> None:
        """Call it once all the files have been opened, since missing content may have turned up in any."""
        for visit, name in self._unresolved:
            for mark in self._bookmarks.get(dict.fromkeys(visit.missing)):
                if mark.stream not in self._loader.found:
                    rest = "its later lines were" if not mark.is_all_put() else "any added since were"
                    self._gap(
                        f"an earlier {name} is gone after line {mark.put.number:,}, and {rest} never loaded"
                    )
            if latest := self._bookmarks.visit_at(visit.path):
                latest.streams = [stream for stream in latest.streams if stream not in visit.missing]
                latest.missing = []
                self._bookmarks.save_visit(latest)
        self._unresolved.clear()
        self._loader.found.clear()

    def _search(self, visit: Visit) -> _Search:
        marks = self._bookmarks.get(visit.streams)
        previous = next((mark for mark in marks if mark.stream == visit.streams[-1] and mark.seen), None)
        return _Search(visit, marks, previous)

    def _forget(self, reading: Reading, visit: Visit | None) -> None:
        here = self._bookmarks.get(visit.streams[-1:] if visit else ())
        marks = [*self._bookmarks.starting_with(reading.first_record), *here]
        earlier = {mark.stream: mark for mark in marks if mark.stream not in self._bookmarks.claimed}
        compared = reading.compare(list(earlier.values()))
        edited = [
            mark for mark in here if mark.first_record == reading.first_record and mark.stream in earlier
        ]
        self._loader.start_again([*compared.matches, *edited])

    def _load_earlier(
        self, search: _Search, name: str, current: Reading | None, identity: Identity, replaced: FileIO | None
    ) -> bool:
        """Load what is left of the path's earlier contents. True if the path must be identified again."""
        visit = search.visit
        last = Signature(*visit.signature)
        same = identity.mark is not None and identity.mark is search.previous
        if current and current.signature == last and len(visit.streams) == 1 and not replaced:
            return False
        since = min([last.modified, *(mark.modified for mark in search.marks if mark is not search.previous)])
        rows = self._loader.feed.rows_offered
        with self._opened(search, name, since - _TIME_SLACK) as opened:
            if replaced and not same:
                opened.insert(0, (Sibling(name, None, signature(replaced)), replaced))
            for sibling, file in opened:
                if current and sibling.signature.inode == current.signature.inode:
                    if sibling.rotated:
                        break  # the path has been rotated again, and the rest are newer
                    continue
                was_here = file is replaced or sibling.signature.inode == last.inode
                if sibling.rotated or not same:
                    is_unseen = sibling.rotated is not None and sibling.signature.modified > last.modified
                    take_unknown = not same and (is_unseen or (was_here and file is replaced))
                    self._load_sibling(search, sibling, file, current, was_here, take_unknown)
        return self._loader.feed.rows_offered > rows

    @contextmanager
    def _opened(self, search: _Search, name: str, since: int) -> Iterator[list[tuple[Sibling, FileIO]]]:
        """The siblings that have changed `since`, all opened at a moment when none was being renamed."""
        inode = search.visit.signature[0]
        paths = dict.fromkeys([os.path.abspath(name), os.path.realpath(name), search.visit.location])
        while True:
            search.siblings = found = siblings(paths, inode)
            with ExitStack() as files, suppress(FileNotFoundError):
                recent = [
                    each
                    for each in found
                    if each.signature.modified >= since or each.signature.inode == inode
                ]
                opened = [(each, files.enter_context(FileIO(each.path))) for each in recent]
                if _names(siblings(paths, inode)) == _names(found):
                    kept = files.pop_all()
                    break
        with kept:
            yield opened

    def _load_sibling(
        self,
        search: _Search,
        sibling: Sibling,
        file: FileIO,
        current: Reading | None,
        was_here: bool,
        take_unknown: bool,
    ) -> None:
        path = current.path if current else search.visit.path
        name = os.path.join(
            os.path.dirname(current.name if current else path), os.path.basename(sibling.path)
        )
        try:
            reading = Reading(file, name, path, self._loader.options)
            if current and not was_here and _starts_with(current, reading):
                return  # a copy of what is still at the path, which may be in the making
            identity = self._loader.identify(reading, search.marks)
            mark = identity.mark
            if identity.start_of and identity.start_of.put.offset >= identity.start_of.seen:
                mark = identity.start_of  # it was copied before its last lines, which have been put
            elif (
                mark in search.marks or (mark and sibling.rotated) or (take_unknown and not identity.start_of)
            ):
                if mark is None and reading.sample.head:
                    log.warning("%s was rotated before it could be read, so it comes first", name)
                    search.unseen += 1
                mark = self._loader.adopt(reading, mark)
                self._loader.load(reading, to_end=True, may_grow=False)
                if mark.seen and mark.stream not in (each.stream for each in search.marks):
                    insort(search.marks, mark, key=lambda each: each.modified)
        except InputError as error:
            if sibling.rotated or was_here:
                self._gap(str(error))
            return
        if mark and (sibling.rotated or (was_here and os.fstat(file.fileno()).st_nlink)):
            search.found[mark.stream] = sibling.rotated.counter() if sibling.rotated else None
        elif mark:
            search.elsewhere.add(mark.stream)

    def _is_new_or_known(self, reading: Reading, identity: Identity, search: _Search | None) -> bool:
        """False for an earlier copy of another file. Raises `InputError` if loading could double rows."""
        previous = search.previous if search else None
        if identity.mark is None and search and previous and previous.first_record == reading.first_record:
            if previous.stream in search.found:
                return True  # every file of this log starts with the same line
            if previous.path in (reading.path, search.visit.path):
                raise InputError(
                    f"{reading.name} starts as it did, but lines that were already read have changed, so "
                    "reading it could write rows twice; put the mended lines in a file of their own, "
                    "or pass --from-start to write all of it again"
                )
        if identity.start_of and not (identity.certain or rotated_name(reading.path)):
            raise InputError(
                f"{reading.name} may be an earlier copy of {identity.start_of.path}, which has been loaded "
                "and is no longer there to compare; leave it out, or pass --from-start to load it all"
            )
        return identity.start_of is None

    def _record(
        self, reading: Reading, mark: Bookmark | None, source: str, old: Visit | None, search: _Search | None
    ) -> None:
        assert mark is not None
        earlier = [each for each in search.marks if each.stream != mark.stream] if search else []
        kept = [
            each
            for each in earlier
            if each is earlier[-1] or each.settled.offset < each.seen or not each.is_all_put()
        ]
        visit = Visit(
            reading.path,
            [each.stream for each in (*kept, mark)],
            os.path.realpath(reading.path),
            list(reading.signature),
            source=source,
        )
        if search:
            visit.missing = [*search.visit.missing, *self._missing(search, reading, mark)]
            if search.previous and search.previous.stream == mark.stream:
                visit.grew = search.visit.grew or reading.signature.size > search.visit.signature[1]
            elif search.previous:
                when = "" if self._follow else " since the last run"
                log.warning("%s has been replaced%s, so it is read from its start", reading.name, when)
        if visit != old:
            self._bookmarks.save_visit(visit)
        if old and old.path != visit.path:
            self._bookmarks.forget_visit(old)
        if visit.missing:
            self._unresolved.append((visit, reading.name))

    def _missing(self, search: _Search, reading: Reading, current: Bookmark) -> list[str]:
        """The earlier contents that were not found and matter. Any other gap is reported at once."""
        previous, name = search.previous, reading.name
        rotated = [each for each in search.siblings if each.rotated]
        lost = [
            mark
            for mark in search.marks
            if mark.stream not in (current.stream, *search.found, *search.elsewhere)
        ]
        # A file that is written whole, such as an export, is replaced without anything being missed.
        is_log = self._follow or search.visit.grew or rotated or re.search(r"\.log\b", os.path.basename(name))
        missing = [
            mark.stream
            for mark in lost
            if not mark.is_all_put() or (mark is previous and is_log and not mark.closed)
        ]
        if previous and previous.stream == current.stream:
            return missing
        inode, _, modified, _ = search.visit.signature
        unbroken = any(
            each.signature.modified <= modified or each.signature.inode == inode for each in rotated
        )
        if not previous and not unbroken and search.unseen > (len(search.visit.streams) == 1):
            self._gap(f"{name} was empty when it was last read, and files rotated since then may be gone")
        if previous and not self._follow and (counter := search.found.get(previous.stream)):
            there = {each.rotated.counter() for each in rotated if each.rotated}
            if None not in there and (absent := sorted(set(range(1, counter)) - there)):
                self._gap(f"{name}.{absent[0]} is gone, and was never loaded")
        # A writer that keeps its offset through a truncation shows how long the file had become.
        before = [mark for mark in search.marks if mark.stream in search.found][-1:]
        if before and not current.seen and reading.leading_nuls > before[0].seen:
            count = reading.leading_nuls - before[0].seen
            self._gap(
                f"{count:,} bytes were written to {name} between its copy and its truncation, and are lost"
            )
        return missing

    def _gap(self, sentence: str) -> None:
        if sentence not in self.gaps:
            self.gaps.append(sentence)


def _starts_with(reading: Reading, other: Reading) -> bool:
    head = other.sample.head
    return (
        bool(head) and reading.sample.head.startswith(head) and other.signature.size <= reading.signature.size
    )


def _names(found: Sequence[Sibling]) -> set[tuple[str, int]]:
    return {(each.path, each.signature.inode) for each in found}
