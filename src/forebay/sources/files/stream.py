"""Reads input that cannot be read again: stdin, a FIFO or a terminal."""

from __future__ import annotations

import os
import select
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from uuid import uuid4

from jiter import to_json

from forebay.model.dead_letter import DeadLetter
from forebay.model.parcel import Unreadable
from forebay.rows import plain
from forebay.sources.files.content import MAGIC_BYTES, Content
from forebay.sources.files.feed import Feed
from forebay.sources.files.formats import parser_for
from forebay.sources.files.formats.base import Parser, ReadOptions
from forebay.sources.files.records import HEAD_BYTES, Chunk, InputError, Sample

_READ_BYTES = 2**16
_POLL_SECONDS = 0.1
_SAMPLE_SECONDS = 0.2
"""How long to gather the start of the input, beyond what it takes to check its format."""


class _PipeBytes:
    """Reads a descriptor until it ends or `stop` is set."""

    def __init__(self, descriptor: int, stop: threading.Event) -> None:
        self.ended = False
        self._descriptor, self._stop = descriptor, stop
        self._start = b""

    def magic(self) -> bytes:
        while (
            len(self._start) < MAGIC_BYTES and b"\n" not in self._start and (more := self._read(_READ_BYTES))
        ):
            self._start += more
        return self._start

    def read(self, size: int, /) -> bytes:
        block, self._start = self._start[:size], self._start[size:]
        return block or self._read(size)

    def is_ready(self, seconds: float) -> bool:
        return bool(self._start or select.select([self._descriptor], [], [], seconds)[0])

    def _read(self, size: int) -> bytes:
        while not (self.ended or self._stop.is_set()):
            if select.select([self._descriptor], [], [], _POLL_SECONDS)[0]:
                block = os.read(self._descriptor, size)
                self.ended = not block
                return block
        return b""


class StreamSource:
    """Every record that it takes from the descriptor is put, or comes out of `leftovers`."""

    def __init__(self, descriptor: int, name: str, feed: Feed, options: ReadOptions) -> None:
        self.name = name
        self._feed, self._options = feed, options
        self._raw = _PipeBytes(descriptor, feed.stop)
        self._chunks: Iterator[Chunk] = iter(())

    def read(self) -> None:
        """Read to the end, or until the feed is stopped."""
        self._chunks = self._read_chunks()
        for chunk in self._chunks:
            self._feed.put(chunk, self.name, None)

    def leftovers(self) -> list[DeadLetter]:
        """The rows for which the batcher had no room before it closed. The feed must have been stopped."""
        stream = uuid4().hex
        return [
            DeadLetter(
                item=row.data if isinstance(row, Unreadable) else row,
                cause="bad_item" if isinstance(row, Unreadable) else "shutdown",
                error=row.error if isinstance(row, Unreadable) else "the run ended before there was room",
                replayable=not isinstance(row, Unreadable),
                time=time.time(),
                origin=origin,
                stream=stream,
                number=number,
            )
            for number, origin, row in self._feed.unaccepted(self._chunks, self.name)
        ]

    def _read_chunks(self) -> Iterator[Chunk]:
        content = Content(self._raw, self.name, self._options.encoding)
        parser = self._parser(content)
        parser.check()
        yield from parser.feed(parser.sample.head)
        try:
            while text := content.read_some(_READ_BYTES):
                yield from parser.feed(text)
            whole = self._raw.ended or parser.holds_a_whole_record()
            yield from parser.finish() if whole else map(_cut_short, parser.finish())
        except InputError:
            # Otherwise the input is only cut short because the run was stopped.
            if self._raw.ended or not self._feed.stop.is_set():
                raise

    def _parser(self, content: Content) -> Parser:
        """Read the start of the input, and choose its parser."""
        head = more = content.read_some(_READ_BYTES)
        deadline = time.monotonic() + _SAMPLE_SECONDS
        while more and len(head) < HEAD_BYTES:
            left = deadline - time.monotonic()
            if (
                not (left > 0 and self._raw.is_ready(left))
                and self._parser_for(head, whole=False).can_check()
            ):
                break
            head += (more := content.read_some(_READ_BYTES))
        return self._parser_for(head, whole=not more)

    def _parser_for(self, head: bytes, *, whole: bool) -> Parser:
        lines = head if whole else head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1]
        return parser_for(Sample(self.name, head, whole, lambda: [lines]), self._options)


def _cut_short(chunk: Chunk) -> Chunk:
    """A row of CSV can look whole when its last cell is not."""
    error = "the run was stopped before the end of this row"
    rows = [
        row if isinstance(row, Unreadable) else Unreadable(to_json(row, fallback=plain).decode(), error)
        for row in chunk.rows
    ]
    return replace(chunk, rows=rows)
