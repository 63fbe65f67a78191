"""Opens a path: finishes its earlier contents, identifies what is there now, and records the visit.

A visit is saved before any row of the new content is put. So after a kill, the next run still knows every
content that may have unsettled rows, and every gap that has not been reported.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Sequence
from io import FileIO

from forebay.sources.files.bookmarks import Bookmark, Visit
from forebay.sources.files.listing import rotated_name
from forebay.sources.files.loader import Identity, Loader
from forebay.sources.files.reading import Reading
from forebay.sources.files.records import InputError
from forebay.sources.files.rotation import Search

log = logging.getLogger("forebay")


class Paths:
    """Owns the visits of one run. Only the reader's thread uses it.

    Attributes:
        gaps: A sentence for each place where lines may have been missed.
    """

    def __init__(self, loader: Loader, *, follow: bool) -> None:
        self.gaps: list[str] = []
        self._loader, self._bookmarks, self._follow = loader, loader.bookmarks, follow
        self._unresolved: list[tuple[Visit, str]] = []

    def open(
        self, file: FileIO, name: str, source: str, *, replaced: FileIO | None, from_start: bool
    ) -> Reading:
        """A reading of `file`, which has been adopted unless it is an earlier copy of another.

        Args:
            replaced: The file that was open at this path before.
            from_start: Load it again, if an earlier run has loaded it.
        """
        path = os.path.abspath(name)
        self._bookmarks.claim_name(path, name)
        has_history = rotated_name(path) is None  # one content after another passes through `app.log.1`
        visit = self._bookmarks.visit_at(path) if has_history else None
        if from_start:
            self._forget(self._loader.open(file, name, path), visit)
        search = Search(self._loader, visit, name, replaced) if visit and not from_start else None
        while True:
            reading = self._loader.open(file, name, path)
            identity = self._loader.identify(reading, search.marks if search else ())
            if not (search and search.load_earlier(reading, identity.mark)):
                break
        if identity.mark is None and (mark := _original_of(reading, identity, search)):
            reading.copy_of = mark.path
        else:
            mark = self._loader.adopt(reading, identity.mark)
        if has_history:
            self._record(reading, mark, source, visit, search)
        return reading

    def look_for_vanished(self, sources: Sequence[str]) -> None:
        """Finish or report the files that these SOURCE arguments named, and that went away unfinished."""
        for visit in self._bookmarks.visits():
            if visit.source in sources and not os.path.lexists(visit.path):
                search = Search(self._loader, visit, name := os.path.relpath(visit.path))
                if visit.missing or not all(mark.is_all_put() for mark in search.marks):
                    self._bookmarks.claim_name(visit.path, name)
                    search.load_earlier(None, None)
                    visit.missing += [mark.stream for mark in search.marks if not mark.is_all_put()]
                    self._unresolved.append((visit, name))

    def report_gaps(self) -> None:
        """Call it once all the files have been opened, since missing content may have turned up in any."""
        for visit, name in self._unresolved:
            self._add_gaps(
                f"an earlier {name} is gone after line {mark.put.number:,}, and "
                f"{'any lines added to it' if mark.is_all_put() else 'its later lines'} were never loaded"
                for mark in self._bookmarks.get(visit.missing)
                if mark.stream not in self._loader.found
            )
            if latest := self._bookmarks.visit_at(visit.path):
                gone = [stream for stream in visit.missing if stream not in self._loader.found]
                latest.streams = [stream for stream in latest.streams if stream not in gone]
                latest.missing = []
                self._bookmarks.save_visit(latest)
        self._unresolved.clear()
        self._loader.found.clear()

    def _add_gaps(self, sentences: Iterable[str]) -> None:
        for sentence in sentences:
            if sentence not in self.gaps:
                self.gaps.append(sentence)
                if self._follow:  # otherwise the end of the run is near
                    log.error("lines may be missing: %s", sentence)

    def _forget(self, reading: Reading, visit: Visit | None) -> None:
        """Forget what earlier runs loaded of this file, also if it has been edited since."""
        here = self._bookmarks.get(visit.streams[-1:] if visit else ())
        marks = [*self._bookmarks.starting_with(reading.first_record), *here]
        earlier = {mark.stream: mark for mark in marks if mark.stream not in self._bookmarks.claimed}
        edited = [x for x in here if x.first_record == reading.first_record and x.stream in earlier]
        self._loader.start_again([*reading.compare(list(earlier.values())).matches, *edited])

    def _record(
        self, reading: Reading, mark: Bookmark, source: str, old: Visit | None, search: Search | None
    ) -> None:
        earlier = [each for each in search.marks if each.stream != mark.stream] if search else []
        kept = [x for x in earlier if x is earlier[-1] or x.settled.offset < x.seen or not x.is_all_put()]
        streams = [each.stream for each in (*kept, mark)]
        visit = Visit(reading.path, streams, os.path.realpath(reading.path), list(reading.signature), source)
        if search:
            visit.missing = [*search.visit.missing, *search.missing(mark, follow=self._follow)]
            if search.previous and search.previous.stream == mark.stream:
                visit.grew = search.visit.grew or reading.signature.size > search.last.size
            else:
                self._add_gaps(search.other_gaps(reading, mark, follow=self._follow))
                if search.previous:
                    when = "" if self._follow else " since the last run"
                    log.warning("%s has been replaced%s, so it is read from its start", reading.name, when)
        if visit != old:
            self._bookmarks.save_visit(visit)
        if old and old.path != visit.path:
            self._bookmarks.forget_visit(old)
        if visit.missing:
            self._unresolved.append((visit, reading.name))


def _original_of(reading: Reading, identity: Identity, search: Search | None) -> Bookmark | None:
    """The content that a file with no bookmark is an earlier copy of. None if the file is new.

    Raises:
        InputError: It is not known to be either, so loading it could double rows.
    """
    if search and (previous := search.previous) and previous.first_record == reading.first_record:
        if reading.signature == search.last:
            return previous  # another file has carried it on since
        if previous.stream in search.rotated:
            return None  # every file of this log starts with the same line
        shared_one_line = search.last.size <= len(reading.parser.first_record()) + len(b"\r\n")
        if previous.path == reading.path or not (shared_one_line or identity.certain):
            raise InputError(
                f"{reading.name} starts as it did, but lines that were already read have changed, so "
                "reading it could write rows twice; put the mended lines in a file of their own, "
                "or pass --from-start to write all of it again"
            )
        search.elsewhere.add(previous.stream)
    if identity.start_of and not (identity.certain or rotated_name(reading.path)):
        raise InputError(
            f"{reading.name} may be an earlier copy of {identity.start_of.path}, which has been loaded "
            "and is no longer there to compare; leave it out, or pass --from-start to load it all"
        )
    return identity.start_of
