"""Items, codecs and letters that the storage tests share. The stored samples name `Point` by this path."""

import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

from forebay import DeadLetter
from forebay.storage.codec import encode
from tests.storage.spools import open_spool


@dataclass(frozen=True)
class Point:
    x: int
    y: int


RICH = {
    "at": datetime(2024, 2, 29, 12, 30, tzinfo=UTC),
    "price": Decimal("19.90"),
    "id": UUID(int=7),
    "blob": b"\x00\xff",
    "pair": (1, "é"),
    "point": Point(1, 2),
}


@dataclass
class Tripwire:
    """Makes a folder when it is unpickled."""

    path: os.PathLike

    def __reduce__(self):
        return os.makedirs, (str(self.path), 0o700, True)


class Reversed:
    def dumps(self, item):
        return item[::-1]

    def loads(self, data):
        return data.decode()[::-1]


REVERSED = Reversed()


def letter(item, **details):
    return DeadLetter(**{"item": item, "cause": "bad_item", "error": "no good", "time": 1e9, **details})


def query(database, sql):
    """The first column of the result."""
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        return [row[0] for row in connection.execute(sql)]


def leave_behind(folder, items, codec=None, **options):
    """Leave `items` in the spool of a batcher named "events", as a process that was killed would."""
    spool = open_spool(folder, codec=codec, **options)
    for number, item in enumerate(items):
        spool.append(number, encode(codec, item))
    spool.close()
