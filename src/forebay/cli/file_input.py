"""Regular files as the SOURCE of `pipe`, and what the closing line says of them."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress

import click

from forebay import Stats
from forebay.cli.inputs import Input, PipeRun
from forebay.cli.output import count, safe
from forebay.sources.files.bookmark_store import BookmarkStore
from forebay.sources.files.feed import Feed
from forebay.sources.files.listing import Listing
from forebay.sources.files.loader import Loader
from forebay.sources.files.options import FileOptions
from forebay.sources.files.paths import Paths, short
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
        self._sources, self._options = sources, options
        if options.reload and not options.follow:
            _check_reload(options.reload, sources)

    def open(self, run: PipeRun, cleanup: ExitStack) -> None:
        super().open(run, cleanup)
        own_files = filter(None, [run.dry_dir, run.batcher.options.dir, run.sink.path])
        self._listing = Listing(
            self._sources, any_name=bool(run.options.format), excluded=map(str, own_files)
        )
        self._began = time.time_ns()
        self._feed = feed = Feed(run.batcher, run.stop, run.transform, self._options.source_column)
        folder = run.dry_dir or run.batcher.options.dir
        bookmarks = cleanup.enter_context(closing(BookmarkStore(folder, dry_run=run.dry_dir is not None)))
        self._loader = Loader(
            feed, run.options, bookmarks, has_ledger=run.sink.has_ledger, follow=self.endless
        )
        self._paths = Paths(self._listing, self._loader, self._options, run.sink, has_dir=folder is not None)
        cleanup.callback(self._paths.forget_gaps)  # runs after the gaps have been printed
        self._files = FileSource(self._listing, self._loader, self._paths, run.stop, follow=self.endless)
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
            if not self._options.from_start:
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
        if self._all_skipped():
            # --map skipped every row, which may be a bug in it. So the next run must read these rows again.
            marks = self._loader.bookmarks.claimed.values()
            self._loader.bookmarks.forget([mark for mark in marks if mark.first_put >= self._began])
        return stats

    def _all_skipped(self) -> bool:
        """Whether --map has left out every row of the run."""
        return bool(self._feed.rows_offered) and not (self._feed.rows_kept or self.endless)

    def outcomes(self) -> dict[str, str]:
        """What has become of each file, or in a dry run what would."""
        files = self._files
        said = dict.fromkeys(files.loaded, "loaded whole")
        said |= {name: f"resumed after line {line:,}" for name, line in files.resumed.items()}
        said |= {
            name: f"skipped, as it was loaded before{_copy_note(name, path)}"
            for name, path in files.skipped.items()
        }
        said |= {name: f"refused: {error}" for name, error in files.errors.items()}
        return {name: said.get(name, "has no rows") for name in self._listing.files()}

    def complete(self) -> bool:
        return self.endless or self._files.finished

    def errors(self) -> list[str]:
        errors = [
            *self._files.errors.values(),
            *(f"lines may be missing: {gap}" for gap in self._paths.gaps),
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
            said.append(f"Resumed {_first_few(places)}.")
        if files.skipped:
            names = (name + _copy_note(name, origin) for name, origin in files.skipped.items())
            said.append(f"Skipped what was loaded before: {_first_few(names)}.")
        if self._all_skipped():
            said.append("--map returned None for every row, so no new file counts as loaded.")
        if self._listing.left_out:
            said.append(
                f"Left out, for a leading _ or no known format: {_first_few(sorted(self._listing.left_out))}."
            )
        if waiting := files.unfinished():
            said.append(f"The last line has no end yet, and was not read, in {_first_few(waiting)}.")
        if stats.pending or not self.complete():
            if self._run.batcher.options.dir:
                way_out = "run this again to carry on"
            elif stats.written:
                way_out = "without --dir, running this again repeats those written"
            else:
                way_out = "run this again to write them"
            said.append(f"The unwritten lines stay in {self.name if one else 'their files'}; {way_out}.")
        return said


def _check_reload(paths: Sequence[str], sources: Sequence[str]) -> None:
    with suppress(OSError):  # the run reports a folder that cannot be listed
        named = set(map(os.path.realpath, Listing(sources, any_name=True).files()))
        if stray := [path for path in paths if os.path.realpath(path) not in named]:
            raise click.UsageError(
                safe(f"--reload {stray[0]} is none of the files of SOURCE; check its path")
            )


def _copy_note(name: str, origin: str) -> str:
    return "" if origin == os.path.abspath(name) else f" (a copy of {short(origin)})"


def _first_few(texts: Iterable[str]) -> str:
    listed = list(texts)
    more = len(listed) - _NAMES_SHOWN
    return ", ".join(listed[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
