"""How far each file has been read.

A `Bookmark` belongs to the content of one file, and follows that file when it is renamed, compressed or
rotated. A `Visit` belongs to a path, and says which content was there last. Their fields are stored, so a
change to them is a new version of `bookmark_store`.
"""

from __future__ import annotations

import hashlib
import time
import uuid
from dataclasses import dataclass, field

from forebay.sources.files.records import Place


@dataclass(eq=False)
class Bookmark:
    """One file's content, and the progress through it.

    Attributes:
        first_record: A hash, which tells most other files from this one without reading them.
        path, from_dir: Where its file was last seen; and the same path relative to the batcher's `dir`.
        stream: With a record's number, its identity in a ledger. No other content ever gets this name.
        seen, digest: The length and hash of all that may have been put. They are saved before it is put:
            otherwise, after a kill, a new file's rows could pass for rows that the ledger already has.
        checkpoints: Offsets up to `seen`, each with the start of the hash up to there. They show whether a
            shorter file is an earlier copy.
        inode, generation, last_modified: The file's, when it was last seen. Times are in nanoseconds.
        modified: The file's time of change when the bookmark was made.
        first_put, last_put: When the loading began, and when it was last taken up again.
        skipped: The file was first seen as a copy, whose rows count as settled though none was put.
        signature: That of a file which held exactly this content when it had been read to its end, or None
            if the end has not been reached.
        torn: The number of a last record that became a dead letter, but may yet be finished.
        unended: The last record that it has seen had no line end, and more text could make it longer.
        layout: The `Parser.layout_flags` that its records were numbered by. An earlier release saved none.
        closed: Its file was deleted and then read to its end, so nothing can have been added since.
        written, in_ledger: A run that read it has written rows; and did so with a ledger.
        settled: Every record before this is written or a dead letter.
        saved: The last `settled` that reached the disk.
        put: Every record before this is settled, or has been put in this run.
    """

    first_record: str
    path: str
    stream: str = field(default_factory=lambda: f"file-{uuid.uuid4().hex}")
    seen: int = 0
    digest: str = hashlib.sha256().hexdigest()
    checkpoints: list[tuple[int, str]] = field(default_factory=list)
    from_dir: str = ""
    inode: int = 0
    generation: int = 0
    last_modified: int = 0
    modified: int = 0
    first_put: int = field(default_factory=time.time_ns)
    last_put: int = 0
    skipped: bool = False
    signature: list[int] | None = None
    torn: int | None = None
    unended: bool = False
    layout: list[str] | None = None
    closed: bool = False
    written: bool = False
    in_ledger: bool = False
    settled: Place = field(default_factory=Place)
    saved: Place = field(default_factory=Place)
    put: Place = field(default_factory=Place)

    def advance(self, place: Place) -> None:
        self.settled = place

    def is_all_put(self) -> bool:
        return self.signature is not None and self.put.offset >= self.seen

    def has_inode(self, inode: int, generation: int) -> bool:
        """A generation of 0 is unknown, and agrees with any other."""
        return self.inode == inode and len({self.generation, generation} - {0}) < 2


@dataclass
class Visit:
    """What was at a path when it was last looked at.

    Attributes:
        streams: Its contents, oldest first: the last two, and any that is not all settled. One that has no
            bookmark had no rows.
        location: The path with its links resolved.
        signature: See `listing.signature`.
        generation: See `listing.generation`.
        source: The SOURCE argument that named it. It is empty once the file has been reported as gone.
        sources, given_layout: Of the run that opened it: a hash of the SOURCE arguments, and
            `ReadOptions.given_layout`.
        missing: Earlier contents that were looked for in vain. They may yet turn up in another file.
        gaps: A sentence for each place where lines may have been missed, until the user has been told.
    """

    path: str
    streams: list[str]
    location: str
    signature: list[int]
    source: str = ""
    generation: int = 0
    sources: str = ""
    given_layout: list[object] | None = None
    missing: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
