"""Turns the bytes of a file or pipe into UTF-8 text, decompressing and transcoding them on the way.

Offsets and hashes elsewhere in this package are those of this text. So a file has the same content, and the
same bookmark, after it has been compressed.
"""

from __future__ import annotations

import bz2
import codecs
import lzma
import os
import re
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from io import FileIO
from typing import Any, NamedTuple, Protocol

from forebay.sources.files.records import HEAD_BYTES, FlagNeeded, InputError, Sample, Stopped

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_BYTES = 2**20
MAGIC_BYTES = 10

_RECENT_BYTES = 4096
_COMPRESSED_BYTES = 2**16


class Compression(NamedTuple):
    suffix: str
    magic: bytes
    decompressor: Callable[[], Any]
    error: type[Exception]


COMPRESSIONS = (
    Compression(".gz", rb"\x1f\x8b", lambda: zlib.decompressobj(wbits=16 + zlib.MAX_WBITS), zlib.error),
    Compression(".bz2", rb"BZh\d(?:1AY&SY|\x17rE8P\x90)", bz2.BZ2Decompressor, OSError),
    Compression(".xz", rb"\xfd7zXZ", lzma.LZMADecompressor, lzma.LZMAError),
    Compression(".zst", rb"\x28\xb5\x2f\xfd|[P-_]\*M\x18", zstd.ZstdDecompressor, zstd.ZstdError),
)
COMPRESSION_SUFFIX = "|".join(re.escape(each.suffix) for each in COMPRESSIONS)
"""A regular expression."""


class Changed(Exception):
    """What was read is no longer in the file, so reading on would splice two contents."""


class CutShort(InputError):
    """A compressed input ends too soon. It may still be being written."""


class Bytes(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def magic(self) -> bytes:
        """The first bytes, without consuming them."""


class FileBytes:
    """Reads a regular file at an offset of its own, so that several can share a descriptor.

    It raises `Stopped` once `stop` is set, which also ends a long pass that puts no rows.
    """

    def __init__(self, file: FileIO, stop: threading.Event) -> None:
        self.offset = 0
        self._file, self._stop = file, stop
        self._recent = b""

    def magic(self) -> bytes:
        return os.pread(self._file.fileno(), MAGIC_BYTES, 0)

    def read(self, size: int, /) -> bytes:
        if self._stop.is_set():
            raise Stopped
        block = os.pread(self._file.fileno(), size, self.offset)
        self.check()
        self.offset += len(block)
        self._recent = (self._recent + block[-_RECENT_BYTES:])[-_RECENT_BYTES:]
        return block

    def check(self) -> None:
        """Raise `Changed` unless the last bytes that were read are still there."""
        length = len(self._recent)
        if os.pread(self._file.fileno(), length, self.offset - length) != self._recent:
            raise Changed


class _Decompressing:
    """Reads one compressed stream after another.

    The modules' own file objects will not do: `bz2.open` and `lzma.open` take a damaged second stream for
    padding, and end without an error.
    """

    def __init__(self, raw: Bytes, name: str, compression: Compression) -> None:
        self._raw, self._name, self._compression = raw, name, compression
        self._stream: Any = None
        self._input = b""

    def read(self, size: int) -> bytes:
        while True:
            if self._stream is None and (start := self._input.lstrip(b"\0")):
                self._stream, self._input = self._compression.decompressor(), start
            if self._stream is not None:
                if output := self._decompress(size):
                    return output
                if self._input or self._stream is None:
                    continue
            self._input = self._raw.read(_COMPRESSED_BYTES)
            if not self._input and self._stream is None:
                return b""
            if not self._input:
                raise CutShort(f"{self._name} is cut short: its compressed data has no end; copy it again")

    def _decompress(self, size: int) -> bytes:
        stream = self._stream
        try:
            output: bytes = stream.decompress(self._input, size)
        except self._compression.error as error:
            raise InputError(f"{self._name} is damaged ({error}); copy it again") from None
        self._input = stream.unused_data if stream.eof else getattr(stream, "unconsumed_tail", b"")
        self._stream = None if stream.eof else stream
        return output


class Content:
    """The text of one input, from its start. It owns the decompressor, and not the file.

    Attributes:
        offset: The bytes of text that have been read.
        compressed: If so, the input cannot grow by a part of a line.
    """

    def __init__(self, raw: Bytes, name: str, encoding: str | None) -> None:
        self.offset = 0
        self.last_byte = b""
        self._name, self._encoding = name, encoding
        self._decoder = codecs.getincrementaldecoder(encoding)("surrogateescape") if encoding else None
        self._left = b""
        magic = raw.magic()
        compression = next((each for each in COMPRESSIONS if re.match(each.magic, magic)), None)
        self.compressed = compression is not None
        self._read = _Decompressing(raw, name, compression).read if compression else raw.read

    def read_some(self, most: int = BLOCK_BYTES) -> bytes:
        """What one read of the input gives. It is empty only at the end."""
        while not self._left and (data := self._read(most)):
            self._left = self._transcode(data)
        text, self._left = self._left[:most], self._left[most:]
        self.offset += len(text)
        self.last_byte = text[-1:] or self.last_byte
        return text

    def read(self, most: int | None = None) -> bytes:
        """A full block if there is one, since a decompressor gives only a little at a time."""
        parts: list[bytes] = []
        end = self.offset + min(BLOCK_BYTES, most or BLOCK_BYTES)
        try:
            while self.offset < end and (part := self.read_some(end - self.offset)):
                parts.append(part)
        except CutShort:
            if not parts:  # otherwise the next read raises it again
                raise
        return b"".join(parts)

    def blocks(self, until: int = sys.maxsize) -> Iterator[bytes]:
        """The text from here to the offset `until`, or to its present end."""
        while self.offset < until and (block := self.read(until - self.offset)):
            yield block

    def _transcode(self, data: bytes) -> bytes:
        if self._decoder is None:
            return data
        try:
            # A byte that the encoding lacks comes out as invalid UTF-8, which costs only its record.
            return self._decoder.decode(data).encode(errors="surrogatepass")
        except UnicodeError:
            raise FlagNeeded(f"{self._name} is not {self._encoding} text; check --encoding") from None


def sample_file(
    file: FileIO, name: str, encoding: str | None, stop: threading.Event
) -> tuple[Sample, FileBytes, int]:
    """The start of a file's text, the reader that took it, and the number of NUL bytes left out before it.

    A log that was truncated under a writer that kept its offset starts with NULs, perhaps gigabytes of them.
    """
    raw = FileBytes(file, stop)
    content, head = Content(raw, name, encoding), b""
    try:
        while len(head) < HEAD_BYTES and (block := content.read(HEAD_BYTES - len(head))):
            head = head + block if head else block.lstrip(b"\0")
    except CutShort:
        if not head:
            raise

    def reread() -> Iterator[bytes]:
        return Content(FileBytes(file, stop), name, encoding).blocks()

    return Sample(name, head, len(head) < HEAD_BYTES, reread), raw, content.offset - len(head)
