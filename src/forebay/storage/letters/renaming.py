"""Carries dead letters over from the name that format 1 knew a sink by, which could hold a URL's secret.

The spool's side of this is in `manifest`. Here the old name is in a folder's name, and in the letters'
errors.
"""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path

from forebay.errors import StorageError
from forebay.model.traits import SinkTraits
from forebay.storage.letters.store import LetterStore, home
from forebay.storage.letters.table import LetterTable


def former_name_of(name: str, sink: SinkTraits) -> str:
    """What format 1 called the batcher `name`. A name may be its sink's, hold that, or have nothing of it."""
    former, current = sink.former_name, sink.name
    return name.replace(current, former) if former and current else name


def adopt_former_letters(folder: str | os.PathLike[str] | None, name: str, sink: SinkTraits) -> None:
    """Give the batcher `name` the letters of its former name, and erase the sink's former name from them.

    A later call finishes one that failed.

    Args:
        folder: The batcher's `dir`, if it has one.

    Raises:
        StorageError: The message does not hold the former name.
    """
    former, current = sink.former_name, sink.name
    if not (former and current):
        return
    old, new = home(former_name_of(name, sink)), home(name)
    try:
        for place in filter(os.path.isdir, filter(None, (folder, old))):
            _erase_name(LetterStore(place).table, current, former)
        if old != new and os.path.isdir(old):
            _move(old, new)
    except (StorageError, OSError) as error:
        cause = str(error).replace(old.name, "<former name>")
        raise StorageError(f"cannot take over the dead letters of the sink's former name: {cause}") from None


def _erase_name(table: LetterTable, name: str, former_name: str) -> None:
    if table.version() == 1:
        with table.writing() as connection:
            connection.execute("PRAGMA secure_delete = ON")
            sql = "UPDATE letters SET error = replace(error, ?1, ?2) WHERE instr(error, ?1)"
            connection.execute(sql, (former_name, name))
        with suppress(StorageError):  # VACUUM needs room for a copy of the file.
            table.query("VACUUM")  # Unused parts of pages can hold the errors of letters that are gone.


def _move(old: Path, new: Path) -> None:
    try:
        old.rename(new)
    except FileNotFoundError:
        pass  # Another process has just moved the letters.
    except OSError:  # Both names have letters.
        source, target = LetterStore(old).table, LetterStore(new).table
        with source.writing() as locked:  # so that no other process copies the letters too
            with target.writing() as connection:
                for _, *columns in locked.execute("SELECT * FROM letters ORDER BY id"):
                    marks = ", ".join("?" * len(columns))
                    connection.execute(f"INSERT OR IGNORE INTO letters VALUES (NULL, {marks})", columns)
            locked.execute("DELETE FROM letters")
        shutil.rmtree(old, ignore_errors=True)
