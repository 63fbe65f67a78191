"""The three kinds of SOURCE: how each is read, and what becomes of what it leaves unwritten."""

from __future__ import annotations

import os
import stat
import sys
import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any
from uuid import uuid4

import click

from forebay import Batcher, DeadLetter, DeadLetters, Stats, StorageError
from forebay.cli.output import command_line, count, safe
from forebay.model.options import Options
from forebay.sources.files.feed import Feed
from forebay.sources.files.file import FileSource
from forebay.sources.files.stream import StreamSource
from forebay.storage.codec import encode
from forebay.storage.letter_store import home
from forebay.storage.spool import Spool, SpoolFull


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

    def open(self, batcher: Batcher[Any], stop: threading.Event, cleanup: ExitStack) -> None:
        self._batcher, self._stop = batcher, stop

    def read(self) -> None:
        """Feed the batcher until the end, or until `stop` is set."""
        raise NotImplementedError

    def poll(self) -> float | None:
        """Called often while `read` runs. Gives the share that has been read, if there is an end."""
        return None

    def finish(self, stats: Stats) -> Stats:
        """Called once `read` has ended and the batcher has closed. Gives the final figures."""
        return stats

    def complete(self) -> bool:
        """False if the run stopped short of an end that it was meant to reach."""
        return True

    def remarks(self, stats: Stats) -> list[str]:
        """Sentences for the closing line."""
        raise NotImplementedError


class FileInput(Input):
    def __init__(self, path: str, *, follow: bool, from_start: bool) -> None:
        self.name, self.endless, self._from_start = path, follow, from_start

    def open(self, batcher: Batcher[Any], stop: threading.Event, cleanup: ExitStack) -> None:
        super().open(batcher, stop, cleanup)
        self._file = FileSource(
            self.name, Feed(batcher, stop), follow=self.endless, from_start=self._from_start
        )
        cleanup.callback(self._file.close)

    def read(self) -> None:
        self._file.read()

    def poll(self) -> float | None:
        self._file.poll()
        return None if self.endless else min(self._file.place.offset / (self._file.size or 1), 1)

    def finish(self, stats: Stats) -> Stats:
        self._file.poll()
        return stats

    def complete(self) -> bool:
        return self.endless or self._file.finished

    def remarks(self, stats: Stats) -> list[str]:
        said = []
        if self._file.start.line:
            said.append(f"Resumed after line {self._file.start.line:,}.")
        if stats.pending or not self.complete():
            if self._batcher.options.dir:
                way_out = "run this again to carry on"
            elif stats.written:
                way_out = "without --dir, running this again repeats those written"
            else:
                way_out = "run this again to write them"
            said.append(f"The unwritten lines stay in {self.name}; {way_out}.")
        return said


class StreamInput(Input):
    kept = False

    def __init__(self, path: str) -> None:
        if path == "-" and sys.stdin is None:  # its descriptor would go to the next file that is opened
            raise click.UsageError("stdin is closed; give it some input, or name a file")
        self._path = path
        self.name = "stdin" if path == "-" else path

    def open(self, batcher: Batcher[Any], stop: threading.Event, cleanup: ExitStack) -> None:
        super().open(batcher, stop, cleanup)
        descriptor = 0
        if self._path != "-":
            descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)  # or it waits for a FIFO's writer
            cleanup.callback(os.close, descriptor)
        self._stream = StreamSource(descriptor, self.name, Feed(batcher, stop))

    def read(self) -> None:
        self._stream.read()

    def finish(self, stats: Stats) -> Stats:
        left, options = self._stream.leftovers(), self._batcher.options
        letters = _spool(left, options, stats.disk_bytes) if left and options.dir else left
        spooled = len(left) - len(letters)
        if options.dead_letters:
            for letter in letters:
                options.dead_letters(letter)
        else:
            store, stored = DeadLetters(letter_folder(self._batcher), max_bytes=options.max_dead), 0
            while stored < len(letters):
                stored += store.add(letters[stored:])
        gains = {"accepted": len(left), "dead": len(letters), "pending": spooled, "on_disk": spooled}
        return replace(stats, **{name: getattr(stats, name) + gain for name, gain in gains.items()})

    def remarks(self, stats: Stats) -> list[str]:
        if not (stats.pending and (folder := self._batcher.options.dir)):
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
            with lock, suppress(SpoolFull, ValueError):
                for number, letter in enumerate(left):
                    if letter.replayable:
                        spool.append(number, encode(None, letter.item))
                        spooled.add(number)
            if options.fsync:
                spool.sync()
    return [letter for number, letter in enumerate(left) if number not in spooled]


class BrokerInput(Input):
    endless = True

    def __init__(self, url: str, group: str | None) -> None:
        from forebay.cli.broker import open_broker

        self.name = url.partition("://")[0]
        self._read = open_broker(url, group)

    def read(self) -> None:
        self._read(self._batcher, self._stop)

    def remarks(self, stats: Stats) -> list[str]:
        return ["The unwritten messages stay with the broker."] if stats.pending else []


def choose_input(source: str, *, follow: bool, from_start: bool, group: str | None) -> Input:
    if "://" in source:
        found: Input = BrokerInput(source, group)
    elif group:
        raise click.UsageError("--group is for a broker's URL; leave it out")
    elif source != "-" and _is_regular(source):
        return FileInput(source, follow=follow, from_start=from_start)
    else:
        found = StreamInput(source)
    if follow or from_start:
        raise click.UsageError(f"{'--follow' if follow else '--from-start'} is for a file; leave it out")
    return found


def _is_regular(path: str) -> bool:
    try:
        mode = os.stat(path).st_mode
    except OSError as error:
        raise click.UsageError(safe(f"cannot read {path}: {error.strerror}")) from None
    if stat.S_ISDIR(mode):
        raise click.UsageError(safe(f"{path} is a folder; give a JSON Lines file, or - for stdin"))
    return stat.S_ISREG(mode)
