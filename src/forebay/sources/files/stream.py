"""Reads input that cannot be read again: stdin, a FIFO or a terminal."""

from __future__ import annotations

import os
import select
import time
from collections.abc import Iterator
from uuid import uuid4

from forebay.model.dead_letter import DeadLetter
from forebay.model.parcel import Unreadable
from forebay.sources.files.feed import Feed
from forebay.sources.files.formats import can_judge, check_format
from forebay.sources.files.lines import Chunk, LineParser

_READ_BYTES = 2**16
_POLL_SECONDS = 0.1


class StreamSource:
    """Every line that it takes from the descriptor is put, or comes out of `leftovers`."""

    def __init__(self, descriptor: int, name: str, feed: Feed) -> None:
        self.name = name
        self._descriptor = descriptor
        self._feed = feed
        self._chunks = self._cut()

    def read(self) -> None:
        """Read to the end, or until the feed is stopped."""
        for chunk in self._chunks:
            self._feed.put(chunk, self.name, None)

    def leftovers(self) -> list[DeadLetter]:
        """The lines for which the batcher had no room before it closed. The feed must have been stopped."""
        stream = uuid4().hex
        return [
            DeadLetter(
                item=row.data if isinstance(row, Unreadable) else row,
                cause="bad_item" if isinstance(row, Unreadable) else "shutdown",
                error=row.error if isinstance(row, Unreadable) else "the run ended before there was room",
                replayable=not isinstance(row, Unreadable),
                time=time.time(),
                origin=f"{self.name}:{number}",
                stream=stream,
                number=number,
            )
            for number, row in self._feed.unaccepted(self._chunks)
        ]

    def _cut(self) -> Iterator[Chunk]:
        blocks, head, whole = self._blocks(), b"", True
        for block in blocks:
            head += block
            if can_judge(head):
                whole = False
                break
        check_format(self.name, head, whole=whole)
        parser = LineParser(self._feed.batcher.options.batch_size)
        yield from parser.feed(head)
        for block in blocks:
            yield from parser.feed(block)
        yield parser.finish()

    def _blocks(self) -> Iterator[bytes]:
        while not self._feed.stop.is_set():
            if select.select([self._descriptor], [], [], _POLL_SECONDS)[0]:
                if not (block := os.read(self._descriptor, _READ_BYTES)):
                    return
                yield block
