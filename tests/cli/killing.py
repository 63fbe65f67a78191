"""Runs `forebay pipe` in a forked child that dies at a chosen step, for tests over many histories."""

import math
import os
import sqlite3
import warnings
from contextlib import closing
from itertools import count

from forebay.sinks import SQLite
from forebay.sources.files.bookmark_store import BookmarkStore
from forebay.sources.files.paths import Paths
from tests.cli.piping import DB, pipe

ARGUMENTS = (*DB, "--dir", "state", "--batch-size", 2, "--source-column", "file")


def run(*arguments):
    return pipe(*arguments, *ARGUMENTS)


def run_killed(step, *arguments):
    """A step is a batch's commit, or a change to the bookmarks. Gives the status if the run ended first."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 1, 9)
        return None if status == 9 else status
    steps = count(1)

    def dying_after(method):
        def call(*arguments, **options):
            method(*arguments, **options)
            if next(steps) >= step:
                os._exit(9)

        return call

    def sparing(method):
        """By this call the run has printed its errors, so a kill would hide nothing but the status."""

        def call(*arguments):
            nonlocal step
            step = math.inf
            method(*arguments)

        return call

    try:
        SQLite.__call__ = dying_after(SQLite.__call__)
        for name in ("save", "save_visit", "save_text", "forget_visit"):
            setattr(BookmarkStore, name, dying_after(getattr(BookmarkStore, name)))
        Paths.forget_gaps = sparing(Paths.forget_gaps)
        os._exit(run(*arguments).exit_code)
    finally:
        os._exit(70)


def table():
    """The file and id of each row, in the order of writing."""
    with closing(sqlite3.connect("events.db")) as connection:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'events'").fetchall():
            return []
        return connection.execute("SELECT file, id FROM events ORDER BY rowid").fetchall()


def seeds(quick):
    """FOREBAY_HISTORIES=FIRST:END runs more of them."""
    return range(*map(int, os.environ.get("FOREBAY_HISTORIES", str(quick)).split(":")))
