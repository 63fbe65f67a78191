"""The bytes of a segment, as docs/internals/formats.md specifies them. Nothing here does I/O."""

from __future__ import annotations

import os
import re
import struct
from typing import NamedTuple
from zlib import crc32

MAGIC = b"forebay spool 1\n"
MARK = b"\xa5\x5a"
END = b"\xffEND"
FRAME = struct.Struct("<8sIII")  # marker, slot, length, checksum
LONGEST_PAYLOAD = 2**32 - 1

_BYTES_PER_SLOT = 32
_MOST_SLOTS = 32768
_NAME = re.compile(r"([0-9]{20})-([0-9]+)-([0-9a-f]{16})\.seg")
_SOUND_MARKS = re.compile(b"(?:\0\0|" + MARK + b")*+")

Record = tuple[int, bytes]


class Damage(NamedTuple):
    offset: int
    what: str
    data: bytes = b""


class Shape(NamedTuple):
    """What a segment's name says: its first record's number, its size, and the bytes that start a record."""

    first: int
    size: int
    marker: bytes

    @classmethod
    def new(cls, first: int, size: int) -> Shape:
        return cls(first, size, os.urandom(8))

    @classmethod
    def parse(cls, name: str) -> Shape | None:
        found = _NAME.fullmatch(name)
        return cls(int(found[1]), int(found[2]), bytes.fromhex(found[3])) if found else None

    @property
    def name(self) -> str:
        return f"{self.first:020}-{self.size}-{self.marker.hex()}.seg"

    @property
    def slots(self) -> int:
        return min(self.size // _BYTES_PER_SLOT, _MOST_SLOTS)

    @property
    def body(self) -> int:
        """The offset of the first record."""
        return self.mark_offset(self.first + self.slots)

    def mark_offset(self, number: int) -> int:
        return len(MAGIC) + len(MARK) * (number - self.first)


def size_for(payload: int) -> int:
    """The size of a segment that has just room for one payload of this length."""
    rest = len(MAGIC) + FRAME.size + payload + len(END)
    return rest + len(MARK) * min(rest // (_BYTES_PER_SLOT - len(MARK)), _MOST_SLOTS)


def read_records(shape: Shape, data: bytes, base: int) -> tuple[list[Record], list[Damage]]:
    """The intact records in `data`, which lies at offset `base`, and the stretches that are not records."""
    records: list[Record] = []
    damage = []
    first, marker, slots = shape.first, shape.marker, shape.slots
    unpack, header, last_start = FRAME.unpack_from, FRAME.size, len(data) - FRAME.size
    at = sound = lowest = 0
    while 0 <= at <= last_start:
        found, slot, length, checksum = unpack(data, at)
        stop = at + header + length
        if found == marker and lowest <= slot < slots and stop <= len(data):
            payload = data[at + header : stop]
            if crc32(payload, slot + 1) == checksum:  # from 0, a header of zeros would pass
                if at > sound:
                    damage.append(Damage(base + sound, "a damaged record", data[sound:at]))
                records.append((first + slot, payload))
                at = sound = stop
                lowest = slot + 1
                continue
        at = data.find(marker, at + 1)
    if sound < len(data):
        damage.append(Damage(base + sound, "a torn or damaged end", data[sound:]))
    return records, damage


def read_segment(shape: Shape, data: bytes) -> tuple[list[Record], list[Damage]]:
    """The intact, unsettled records of a whole segment, and all that is wrong with it."""
    records, damage = read_records(shape, data[shape.body :], shape.body)
    if not damage or damage[-1].offset + len(damage[-1].data) < len(data):
        damage.append(Damage(max(len(data), shape.body), "a missing end"))
    elif damage[-1].data.rstrip(b"\0") == END:
        damage.pop()
        if len(data) != shape.size:
            damage.append(Damage(len(data), "a wrong file length"))
    marks = data[len(MAGIC) : shape.body]
    if not data.startswith(MAGIC) or not _SOUND_MARKS.fullmatch(marks):
        damage.insert(0, Damage(0, "a damaged header", data[: shape.body]))
    if MARK in marks:
        records = [record for record in records if not marks.startswith(MARK, 2 * (record[0] - shape.first))]
    return records, damage
