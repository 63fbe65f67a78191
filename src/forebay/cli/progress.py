"""The progress bar that `pipe` shows on a terminal."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from forebay.cli.output import err, safe, surviving_stderr
from forebay.model.stats import Stats

Show = Callable[[Stats, float | None], None]
"""Takes the figures, and the share of the input that has been read, if it has an end."""


@contextmanager
def progress_bar(name: str, *, wanted: bool = True) -> Iterator[Show]:
    """A bar on stderr that leaves nothing behind. Off a terminal it shows nothing."""
    if not (wanted and os.isatty(2)):
        yield lambda stats, share: None
        return

    from rich import progress  # slow to import, and scripts do not need it

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=16),  # on a full line, the echo of Ctrl-C would wrap and strand the bar
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[figures]}", markup=False),
        progress.TimeElapsedColumn(),
    )
    # stdout stays where it goes: a function given as DEST may print its results there.
    bar = progress.Progress(*columns, console=err, transient=True, auto_refresh=False, redirect_stdout=False)
    task = bar.add_task(safe(name, 16), total=None, figures="")

    def show(stats: Stats, share: float | None) -> None:
        figures = f"{stats.written:,} written, {stats.dead:,} dead"
        if stats.health != "ok":
            figures += f", {stats.health}"
        with surviving_stderr():
            bar.update(
                task, total=None if share is None else 1, completed=share, figures=figures, refresh=True
            )

    bar.start()
    try:
        yield show
    finally:
        with surviving_stderr():
            bar.stop()
