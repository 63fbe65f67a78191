"""What `pipe` needs of a SOURCE, and the two kinds that are not regular files: streams and brokers."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from uuid import uuid4

import click

from forebay import Batcher, DeadLetter, Stats, StorageError
from forebay.cli.inquiry import TableInquiry
from forebay.cli.output import command_line, count
from forebay.model.options import Options
from forebay.model.traits import SinkTraits
from forebay.sources.files.feed import Feed, Transform
from forebay.sources.files.formats.base import ReadOptions
from forebay.sources.files.records import Stopped
from forebay.sources.files.stream import StreamSource
from forebay.storage.codec import encode
from forebay.storage.letters.destination import Destination
from forebay.storage.letters.store import LetterStore, home
from forebay.storage.spool.spool import Spool, SpoolFull


@dataclass
class PipeRun:
    """The parts of one run that its input works with.

    Attributes:
        stop: Set when reading should end.
        dry_dir: In a dry run, the dir whose bookmarks are read and left unchanged. The batcher then has none.
    """

    sink: SinkTraits
    batcher: Batcher[Any]
    table: TableInquiry
    options: ReadOptions
    transform: Transform | None
    stop: threading.Event
    dry_dir: str | None = None

    def feed(self) -> Feed:
        return Feed(self.batcher, self.stop, self.transform)

    def prepare(self) -> None:
        """Fit the reading to the destination. It may wait for that, so call it on the reader's thread."""
        self.options.exact = self.table.keeps_every_digit()
        self.options.chunk_records = min(self.batcher.options.batch_size, self.options.chunk_records)


def letter_folder(batcher: Batcher[Any]) -> str:
    return os.fspath(batcher.options.dir or home(batcher.name))


class Input:
    """A SOURCE. Making one checks the arguments and touches nothing.

    Attributes:
        name: For the progress bar. It never holds credentials.
        kept: It can deliver an item again, so a full batcher never drops or spills.
        endless: It is kept and has no end.
    """

    name: str
    kept = True
    endless = False

    def open(self, run: PipeRun, cleanup: ExitStack) -> None:
        self._run = run

    def read(self) -> None:
        """Feed the batcher until the end, or until `stop` is set."""
        raise NotImplementedError

    def poll(self, stats: Stats) -> float | None:
        """Called often while `read` runs. Gives the share that has been read, if there is an end."""
        return None

    def finish(self, stats: Stats) -> Stats:
        """Called once `read` has ended and the batcher has closed. Gives the final figures."""
        return stats

    def complete(self) -> bool:
        """False if the run stopped short of an end that it was meant to reach."""
        return True

    def errors(self) -> list[str]:
        """The faults that did not stop the reading, but fail the run."""
        return []

    def remarks(self, stats: Stats) -> list[str]:
        """Sentences for the closing line."""
        raise NotImplementedError


class StreamInput(Input):
    """Stdin or a FIFO. What has been read is gone from it, so `finish` saves any that was not accepted."""

    kept = False

    def __init__(self, path: str) -> None:
        # If stdin is closed, the next file that is opened gets its descriptor.
        if path == "-" and sys.stdin is None:
            raise click.UsageError("stdin is closed; give it some input, or name a file")
        self._path = path
        self.name = "stdin" if path == "-" else path

    def open(self, run: PipeRun, cleanup: ExitStack) -> None:
        super().open(run, cleanup)
        descriptor = 0
        if self._path != "-":
            # A blocking open would wait for a FIFO's writer.
            descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            cleanup.callback(os.close, descriptor)
        self._stream = StreamSource(descriptor, self.name, run.feed(), run.options)
        destination = Destination.of(run.sink, run.batcher.options.batch_size)
        self._letters = LetterStore(letter_folder(run.batcher), destination=destination)
        if run.batcher.options.dir and "json_text" in destination.options:
            with suppress(StorageError):  # On a full disk the spool must still drain.
                self._letters.remember_destination()  # `spool drain` must know that these rows were JSON

    def read(self) -> None:
        with suppress(Stopped):
            self._run.prepare()
            if self._run.options.format in ("csv", "tsv"):
                self._run.options.columns.table()  # if this fails, nothing has been taken from the stream
            self._stream.read()

    def finish(self, stats: Stats) -> Stats:
        left, options = self._stream.leftovers(), self._run.batcher.options
        letters = _spool(left, options, stats.disk_bytes) if left and options.dir else left
        spooled = len(left) - len(letters)
        if options.dead_letters:
            for letter in letters:
                options.dead_letters(letter)
        else:
            self._letters.add(letters, unbounded=True)
        gains = {"accepted": len(left), "dead": len(letters), "pending": spooled, "on_disk": spooled}
        return replace(stats, **{name: getattr(stats, name) + gain for name, gain in gains.items()})

    def remarks(self, stats: Stats) -> list[str]:
        if not (stats.pending and (folder := self._run.batcher.options.dir)):
            return []
        drain = command_line("spool", "drain", folder, "--to", "DEST")
        return [f"The spool holds {count(stats.pending, 'line')}, for the next run or {drain}."]


def _spool(left: list[DeadLetter], options: Options, used: int) -> list[DeadLetter]:
    """Put the rows of `left` behind those of the closed batcher. Gives what is no row, or has no room."""
    assert options.dir is not None
    lock, spooled = threading.RLock(), set[int]()
    with suppress(StorageError):
        spool = Spool(
            options.dir,
            name=options.name,
            stream=uuid4().hex,
            max_disk=options.max_disk - used,
            fsync=options.fsync,
            lock=lock,
        )
        with closing(spool):
            with suppress(SpoolFull, ValueError):
                for number, letter in enumerate(left):
                    if letter.replayable:
                        spool.append(number, encode(None, letter.item))
                        spooled.add(number)
            if options.fsync:
                spool.sync()
    return [letter for number, letter in enumerate(left) if number not in spooled]


class BrokerInput(Input):
    """A broker, which keeps each message until it is settled."""

    endless = True

    def __init__(self, url: str, group: str | None) -> None:
        from forebay.cli.broker import open_broker

        self.name = url.partition("://")[0]
        self._open = partial(open_broker, url, group)
        self._reader = self._open()  # opened now, to check the arguments

    def read(self) -> None:
        with suppress(Stopped):
            self._run.prepare()
            self._reader = self._open(self._run.transform, self._run.options.exact)
            self._reader(self._run.batcher, self._run.stop)

    def remarks(self, stats: Stats) -> list[str]:
        unwritten = ["The unwritten messages stay with the broker."] if stats.pending else []
        return [*self._reader.remarks(), *unwritten]
