"""Regular files as the SOURCE of `pipe`, and what the closing line says of them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress

from forebay import Stats
from forebay.cli.inputs import Input, Run
from forebay.cli.output import count
from forebay.sources.files.feed import Feed
from forebay.sources.files.listing import Listing
from forebay.sources.files.loader import Loader
from forebay.sources.files.options import FileOptions
from forebay.sources.files.records import InputError, Stopped
from forebay.sources.files.source import FileSource

_NAMES_SHOWN = 5
_ERRORS_SHOWN = 20
_BOOKMARKS_CHECKED = 100


class FileInput(Input):
    """Owns the run's bookmarks and open files, from `open` until the cleanup."""

    def __init__(self, sources: Sequence[str], options: FileOptions) -> None:
        self.name = sources[0] if len(sources) == 1 else count(len(sources), "source")
        self.endless = options.follow
        self._sources, self._options, self._from_start = sources, options, options.from_start

    def open(self, run: Run, cleanup: ExitStack) -> None:
        super().open(run, cleanup)
        own_files = filter(None, [run.batcher.options.dir, run.sink.path])
        self._listing = Listing(
            self._sources, any_name=bool(run.options.format), excluded=map(str, own_files)
        )
        feed = Feed(run.batcher, run.stop, run.transform, self._options.source_column)
        self._loader = Loader(feed, run.options, has_ledger=run.sink.has_ledger)
        cleanup.enter_context(closing(self._loader.bookmarks))
        self._files = FileSource(
            self._listing, self._loader, run.stop, follow=self.endless, from_start=self._from_start
        )
        cleanup.enter_context(closing(self._files))
        run.options.columns.expect_sheets(self._files.sheets)

    def read(self) -> None:
        with suppress(Stopped):
            self._run.prepare()
            self._check_destination()
            self._files.read()

    def _check_destination(self) -> None:
        bookmarks = self._loader.bookmarks
        marks = bookmarks.latest(_BOOKMARKS_CHECKED)
        if self._run.table.has_lost(marks):
            if not self._from_start:
                raise InputError(
                    "DEST has no record of the rows that earlier runs with this --dir wrote, so its file or "
                    "table has been deleted or replaced; restore it, or pass --from-start to load them again"
                )
            self._loader.start_again(bookmarks.start_over())

    def poll(self, stats: Stats) -> float | None:
        self._loader.save_progress(written=stats.written > 0)
        self._files.poll()
        return None if self.endless else self._files.share_read()

    def finish(self, stats: Stats) -> Stats:
        self._loader.save_progress(written=stats.written > 0)
        return stats

    def complete(self) -> bool:
        return self.endless or self._files.finished

    def errors(self) -> list[str]:
        errors = [
            *self._files.errors.values(),
            *(f"lines may be missing: {gap}" for gap in self._files.paths.gaps),
        ]
        if self.complete() and not (self.endless or errors or self._files.listed):
            errors.append(f"{self.name} holds no file of a known format; name the format with --format")
        more = len(errors) - _ERRORS_SHOWN
        return errors[:_ERRORS_SHOWN] + ([f"and {more:,} more"] if more > 0 else [])

    def remarks(self, stats: Stats) -> list[str]:
        files, one, said = self._files, self._listing.is_one_file(), []
        if not one and files.loaded:
            said.append(f"The rows came from {count(len(files.loaded), 'file')}.")
        if files.resumed:
            places = (
                f"{'' if one else name + ' '}after line {line:,}" for name, line in files.resumed.items()
            )
            said.append(f"Resumed {_some(places)}.")
        if files.skipped:
            names = (
                name if origin == os.path.abspath(name) else f"{name} (a copy of {_short(origin)})"
                for name, origin in files.skipped.items()
            )
            said.append(f"Skipped what was loaded before: {_some(names)}.")
        if self._listing.left_out:
            said.append(f"Left out, as not files of a known format: {_some(sorted(self._listing.left_out))}.")
        if waiting := files.unfinished():
            said.append(f"The last line has no end yet, and was not read, in {_some(waiting)}.")
        if stats.pending or not self.complete():
            if self._run.batcher.options.dir:
                way_out = "run this again to carry on"
            elif stats.written:
                way_out = "without --dir, running this again repeats those written"
            else:
                way_out = "run this again to write them"
            said.append(f"The unwritten lines stay in {self.name if one else 'their files'}; {way_out}.")
        return said


def _some(texts: Iterable[str]) -> str:
    listed = list(texts)
    more = len(listed) - _NAMES_SHOWN
    return ", ".join(listed[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _short(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
