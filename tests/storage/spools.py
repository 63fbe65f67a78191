"""Opening and reading spools as the engine does."""

import threading
import uuid

from forebay.storage.spool.spool import Spool


class SettlingSpool(Spool):
    def settle(self, stream, numbers):
        """All the steps that follow a write, and then a flush."""
        self.note_settled(stream, numbers)
        self.write_marks()
        self.delete_settled(tail=True)


def open_spool(folder="/dir", **options):
    """A spool, with its own stream as `.stream`."""
    defaults = {"name": "events", "stream": uuid.uuid4().hex, "max_disk": 2**30, "fsync": False}
    options = {**defaults, "lock": threading.RLock(), **options}
    spool = SettlingSpool(folder, **options)
    spool.stream = options["stream"]
    return spool


def payload(number, size=40):
    return (b"%d," % number * size)[:size]


def fill(spool, numbers, size=40):
    for number in numbers:
        spool.append(number, payload(number, size))


def read_all(spool, stream, limit=50):
    records = []
    while some := spool.read(stream, records[-1][0] + 1 if records else 0, limit):
        assert len(some) <= limit
        records += some
    return records


def numbers(spool, stream):
    return [number for number, _ in read_all(spool, stream)]


def replay(folder="/dir", **options):
    """All that the next start would be given, by stream and number. It is left there."""
    spool = open_spool(folder, **options)
    found = {}
    for stream, count in spool.adopt():
        records = read_all(spool, stream)
        assert len(records) == count
        assert records == sorted(records)
        found |= {(stream, number): data for number, data in records}
    spool.close()
    return found


def replayed_numbers(folder="/dir", **options):
    return [number for _, number in replay(folder, **options)]
