"""Opens a path: decides which file is there, whether it may be loaded, and records the visit.

A file is known by its path. It is resumed if it starts with all that was read there, or if `loader` knows it
under another name. Otherwise a log has been rotated, so `rotation` finishes its earlier contents. Any other
file has been changed, or is a copy or new. The first two are refused unless the flags or the sink settle it.

A visit is saved before any row of the new content is put. So after a kill, the next run still knows every
content that may have unsettled rows, and every gap that has not been reported.
"""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Sequence
from io import FileIO

from forebay.model.traits import SinkTraits
from forebay.sources.files.bookmarks import Bookmark, Visit
from forebay.sources.files.listing import (
    Listing,
    compression_variants,
    generation,
    is_numbered_rotation,
    signature,
)
from forebay.sources.files.loader import Identity, Loader
from forebay.sources.files.options import FileOptions
from forebay.sources.files.reading import Reading
from forebay.sources.files.records import InputError
from forebay.sources.files.rotation import Search

log = logging.getLogger("forebay")


class Paths:
    """Owns the visits of one run. Only the reader's thread uses it.

    Args:
        has_dir: Without one, and unless it follows them, a run takes no file for another.

    Attributes:
        gaps: A sentence for each place where lines may have been missed.
        listed: The absolute paths of the files that SOURCE names.
        from_start: Load a file again even if an earlier run has loaded it.
    """

    def __init__(
        self, listing: Listing, loader: Loader, options: FileOptions, sink: SinkTraits, *, has_dir: bool
    ) -> None:
        self.gaps: list[str] = []
        self.listed: set[str] = set()
        self.from_start = options.from_start
        self._loader, self._bookmarks, self._sink = loader, loader.bookmarks, sink
        self._follow, self._skip_copies, self._has_dir = options.follow, options.skip_copies, has_dir
        self._reload = set(map(os.path.realpath, options.reload))
        self._is_one_file, self._given_layout = listing.is_one_file(), loader.options.given_layout()
        sources = "\0".join(sorted(map(os.path.abspath, listing.sources)))
        self._sources = hashlib.sha256(os.fsencode(sources)).hexdigest()
        self._unresolved: list[tuple[Visit, str]] = []
        self._reported: set[str] = set()

    def is_unchanged(self, name: str) -> bool:
        """Whether a file is just as it was when it had been loaded, with whatever flags it needed then."""
        self._bookmarks.claim_name(path := os.path.abspath(name), name)
        visit = self._bookmarks.visit_at(path)
        if self.from_start or not visit or visit.missing or visit.gaps or len(visit.streams) > 1:
            return False
        # New flags are meant for this file if it is named alone, or by the same SOURCE as when it was loaded.
        has_new_flags = visit.given_layout not in (None, self._given_layout)
        if has_new_flags and (self._is_one_file or visit.sources == self._sources):
            return False
        for mark in self._bookmarks.get(visit.streams):
            if mark.is_all_put() and mark.signature == list(signature(name)) and not mark.skipped:
                self._loader.found.add(mark.stream)
                return True
        return False

    def open(self, file: FileIO, name: str, source: str, *, replaced: FileIO | None) -> Reading:
        """A reading of `file`. It has been adopted, unless it holds nothing that is to be loaded.

        Args:
            replaced: The file that was open at this path before.
        """
        path = os.path.abspath(name)
        self._bookmarks.claim_name(path, name)
        if not (self._has_dir or self._follow):
            reading = self._loader.open(file, name, path)
            self._adopt_new(reading)
            return reading
        has_history = not is_numbered_rotation(path)
        visit = self._bookmarks.visit_at(path) if has_history else None
        variant = None
        if has_history and not visit:
            variant = next(filter(None, map(self._bookmarks.visit_at, compression_variants(path))), None)
        if self.from_start:
            self._forget(self._loader.open(file, name, path), visit or variant)
        search = None
        if (last := visit or variant) and not self.from_start:
            search = Search(self._loader, last, name, replaced)
        while True:
            reading = self._loader.open(file, name, path)
            own = search.marks if search else self._bookmarks.get(last.streams[-1:] if last else ())
            identity = self._loader.identify(reading, own)
            if not (search and visit and search.load_earlier(reading, identity.mark)):
                break
        if variant and not os.path.exists(variant.path):
            visit = variant
        elif variant and not (identity.mark or identity.certain):
            search = None  # the two files only have like names
        mark = self._choose(reading, identity, search)
        if has_history:
            self._record(reading, mark, source, visit, search)
            if reading.copy_of:
                self._forget_old_path(reading.copy_of, mark)
        return reading

    def look_for_vanished(self, sources: Sequence[str]) -> None:
        """Finish or report the files that these SOURCE arguments named, and that went away unfinished."""
        for visit in self._bookmarks.visits():
            if visit.source in sources and not os.path.lexists(visit.path):
                search = Search(self._loader, visit, name := os.path.relpath(visit.path))
                if visit.missing or visit.gaps or not all(mark.is_all_put() for mark in search.marks):
                    self._bookmarks.claim_name(visit.path, name)
                    search.load_earlier(None, None)
                    visit.missing += [mark.stream for mark in search.marks if not mark.is_all_put()]
                    self._unresolved.append((visit, name))

    def report_gaps(self) -> None:
        """Call it once all the files have been opened, since missing content may have turned up in any."""
        for visit, name in self._unresolved:
            gone = [stream for stream in visit.missing if stream not in self._loader.found]
            gaps = visit.gaps + [
                f"an earlier {name} is gone after line {mark.put.number:,}, and "
                f"{'any lines added to it' if mark.is_all_put() else 'its later lines'} were never loaded"
                for mark in self._bookmarks.get(gone)
            ]
            for gap in gaps:
                if gap not in self.gaps:
                    self.gaps.append(gap)
                    if self._follow:  # otherwise the end of the run is near
                        log.error("lines may be missing: %s", gap)
            if latest := self._bookmarks.visit_at(visit.path):
                # The last stream stays, so that a corrected file at this path does not pass for a new one.
                latest.streams[:-1] = [each for each in latest.streams[:-1] if each not in gone]
                latest.source = "" if latest.streams[-1] in gone else latest.source
                latest.missing, latest.gaps = [], gaps
                self._bookmarks.save_visit(latest)
                self._reported.add(latest.path)
        self._unresolved.clear()
        self._loader.found.clear()

    def forget_gaps(self) -> None:
        """Call it once the user has been told of `gaps`. Until then, the next run would report them."""
        while self._reported:
            if visit := self._bookmarks.visit_at(self._reported.pop()):
                visit.gaps = []
                self._bookmarks.save_visit(visit)

    def _choose(self, reading: Reading, identity: Identity, search: Search | None) -> Bookmark:
        """Adopt `reading` unless it is an earlier copy, and give the bookmark of its content."""
        previous = search.previous if search else None
        if mark := identity.mark:
            if self._is_reloaded(reading) and (mark.skipped or reading.has_other_layout(mark)):
                return self._reload_unchanged(reading, mark, search)
            reading.copy_of = mark.path
            return self._loader.adopt(reading, mark)
        original = identity.start_of if identity.certain or is_numbered_rotation(reading.path) else None
        if search and previous:
            if reading.signature == search.last:
                # The file is unchanged, and its content has been loaded further under another name.
                original = previous
            elif search.is_rotated(reading):
                return self._loader.adopt(reading, None)
            elif original is None or original.path == reading.path or not os.path.exists(original.path):
                if self._is_reloaded(reading):
                    search.marks.remove(previous)  # the user has given up any rows of it that were not loaded
                else:
                    self._check_changed(reading, previous)
                return self._loader.adopt(reading, None)
        if original:
            reading.copy_of = original.path
            return original
        return self._adopt_new(reading)

    def _reload_unchanged(self, reading: Reading, old: Bookmark, search: Search | None) -> Bookmark:
        """The file still starts with the text of `old`, which must go, or the next run would find both."""
        new = self._loader.adopt(reading, None)
        self._bookmarks.forget([old])
        if search:
            search.marks = [mark for mark in search.marks if mark.stream != old.stream]
        reading.copy_of = old.path
        return new

    def _check_changed(self, reading: Reading, previous: Bookmark) -> None:
        """Raise `InputError` unless a file can be loaded whole on top of the rows of `previous`."""
        reading.parser.check()  # the text may differ only because it was loaded with --encoding
        if not self._sink.is_idempotent:
            raise InputError(
                f"{reading.name} was edited or replaced after it was loaded, so its rows could be written "
                f"twice; to load all of it again, beside its old rows, pass {reading.reload_flag()}"
            )
        if not self._sink.keeps_newer and (later := self._bookmarks.loaded_after(previous)):
            raise InputError(
                f"{reading.name} was edited or replaced, and could overwrite the rows of "
                f"{short(later[0].path)}, which was loaded after it; to load it even so, "
                f"pass {reading.reload_flag()}"
            )

    def _adopt_new(self, reading: Reading) -> Bookmark:
        """Adopt a file that is new at its path, unless it is a copy of another."""
        refuses = self._has_dir and not self._sink.is_idempotent
        seeks_original = self._skip_copies or (refuses and not self._loader.is_log(reading.path))
        if self._is_reloaded(reading) or not seeks_original:
            return self._loader.adopt(reading, None)
        alike = [
            mark
            for mark in self._loader.possible_originals(reading)
            if mark.seen and (mark.stream in self._bookmarks.claimed or not self.from_start)
        ]
        if not alike:
            return self._loader.adopt(reading, None)
        original = self._loader.original_of(reading, [x for x in alike if not x.skipped], self.listed)
        if original is None:
            _check_renamed(reading, alike if refuses else ())
            return self._loader.adopt(reading, None)
        same = f"{reading.name} has the same text as {short(original.path)}"
        if not (original.is_all_put() or self.listed.intersection(compression_variants(original.path))):
            raise InputError(
                f"{same}, which was loaded only in part; finish that file first, "
                f"or pass {reading.reload_flag()} to load all of this one"
            )
        if not self._skip_copies:
            raise InputError(
                f"{same}, which has been loaded; pass --skip-copies to skip it, "
                f"or {reading.reload_flag()} to load it too"
            )
        mark = self._loader.adopt(reading, None)
        self._loader.skip(reading)
        reading.mark, reading.copy_of = None, original.path
        return mark

    def _is_reloaded(self, reading: Reading) -> bool:
        return bool(self._reload) and os.path.realpath(reading.path) in self._reload

    def _forget_old_path(self, path: str, mark: Bookmark) -> None:
        """If the file of `mark` was renamed from `path`, the next file there is new. A log stays a log."""
        if not (os.path.lexists(path) or self._loader.is_log(path)):
            visit = self._bookmarks.visit_at(path)
            if visit and visit.streams[-1] == mark.stream and not (visit.missing or visit.gaps):
                self._bookmarks.forget_visit(visit)

    def _forget(self, reading: Reading, visit: Visit | None) -> None:
        """Forget what earlier runs loaded of this file, also if it has been edited since."""
        here = self._bookmarks.get(visit.streams[-1:] if visit else ())
        edited = [mark for mark in here if mark.first_record == reading.first_record]
        mark, start_of, _ = self._loader.identify(reading, here)
        marks = {each.stream: each for each in (mark, start_of, *edited) if each}
        self._loader.start_again([marks[stream] for stream in marks if stream not in self._bookmarks.claimed])

    def _record(
        self, reading: Reading, mark: Bookmark, source: str, old: Visit | None, search: Search | None
    ) -> None:
        visit = Visit(
            reading.path, [mark.stream], os.path.realpath(reading.path), list(reading.signature), source
        )
        visit.generation = generation(reading.file)
        visit.sources, visit.given_layout = self._sources, self._given_layout
        if search and old:
            visit.missing, visit.gaps = list(old.missing), list(old.gaps)
            if search.previous and search.previous.stream != mark.stream and not reading.copy_of:
                when = "" if self._follow else " since the last run"
                log.warning("%s has been replaced%s, so it is read from its start", reading.name, when)
            visit.streams[:0] = search.worth_keeping(mark)
            visit.missing += search.missing(mark)
            visit.gaps += search.other_gaps(reading, mark, self.listed, follow=self._follow)
        if visit != old:
            self._bookmarks.save_visit(visit, replacing=old)
        if visit.missing or visit.gaps:
            self._unresolved.append((visit, reading.name))


def short(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def _check_renamed(reading: Reading, marks: Sequence[Bookmark]) -> None:
    """Raise `InputError` if a file has the inode of one of `marks`, and may have been renamed and changed."""
    inode = reading.signature.inode, generation(reading.file)
    for mark in marks:
        if (
            mark.has_inode(*inode)
            and mark.path != reading.path
            and (mark.generation or reading.compare([mark]).matches)
        ):
            raise InputError(
                f"{reading.name} looks like {short(mark.path)}, renamed and changed since it was loaded. "
                "To load only its new rows, give it its old name for one run; "
                f"to load all of it, pass {reading.reload_flag()}"
            )
