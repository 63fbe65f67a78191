"""Choosing the ORMs and databases that a test runs on, and sending items as a batcher would."""

import pytest

from forebay import Batch, Span
from forebay.testing import ManualBatcher

DJANGO = ["django-sqlite", "django-postgres", "django-mariadb"]
SQLALCHEMY = ["sync-sqlite", "sync-postgres", "sync-mariadb", "async-sqlite", "async-postgres"]
EVERY = DJANGO + SQLALCHEMY
EACH_ORM = ["django-sqlite", "sync-sqlite"]
POSTGRES = [name for name in EVERY if "postgres" in name]
REMOTE = [name for name in EVERY if "sqlite" not in name]


def on(*names):
    return pytest.mark.parametrize("orm", names, indirect=True)


def numbered(items, first=0, stream="s"):
    return Batch(items, spans=[Span(stream, first, first + len(items) - 1)])


class BaseOrm:
    """Each ORM has the models `Owner`, `Event` and `Tally`, with the same columns."""

    def write(self, sink, batch):
        return sink(batch)

    def send(self, items, model="Event", **options):
        """Put `items` through a batcher, and give the dead letters."""
        sink = self.sink(model, **options)
        with ManualBatcher(lambda batch: self.write(sink, batch), snapshot=sink.snapshot) as batcher:
            batcher.put_many(items)
        return batcher.dead_letters

    def column(self, name, model="Event"):
        return [value for (value,) in self.rows(name, model=model)]
