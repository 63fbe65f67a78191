"""A part's `notes` file: which of its items were being decoded or written when their holder ended."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from forebay.storage.disk import Disk


class Note(NamedTuple):
    """The items numbered `first` to `last` are in use.

    Attributes:
        decoding: They are with the codec, `key` or `size`, and not yet with the sink.
        deaths: For a lone item, at how many deaths it will have been noted alone, if this process ends now.
        milliseconds: How long they had been in use when the note was last written, which is once a second.
    """

    first: int
    last: int
    decoding: bool
    deaths: int
    milliseconds: int = 0


def read_notes(disk: Disk, path: str) -> list[Note]:
    """A file that is missing or damaged has no notes."""
    try:
        notes = [Note(*map(int, fields)) for fields in json.loads(disk.read(path).partition(b"\n")[0])]  # type: ignore[arg-type]
    except (OSError, ValueError, TypeError, OverflowError, RecursionError):
        return []
    return [note for note in notes if 0 <= note.first <= note.last]


def write_notes(disk: Disk, path: str, notes: Iterable[Note]) -> None:
    """Replace the first line, in one write. It is not synced, since no item causes a power cut."""
    line = json.dumps(list(notes)).encode() + b"\n"
    with suppress(OSError):  # On a full disk the backlog must still drain.
        try:
            disk.write(path, 0, line)
        except FileNotFoundError:
            disk.create(path, line)
