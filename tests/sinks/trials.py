"""What the tests of the file, HTTP, ClickHouse and broker sinks share."""

import logging
import pickle
from contextlib import contextmanager

from forebay import Batch, Batcher, Retry, Span
from tests.servers.process import wait_until

PASSWORD = "s3cret-Passw0rd"
QUICK = Retry(initial=0.01, max_delay=0.1)


def rows(count, first=0):
    return [{"id": number} for number in range(first, first + count)]


def numbered(items, first=0, stream="run"):
    """A batch whose items have identities."""
    return Batch(items, spans=[Span(stream, first, first + len(items) - 1)])


@contextmanager
def down(server):
    server.stop()
    try:
        yield
    finally:
        server.start()


def one_batch_of(count):
    """Options with which so many items leave together, however long their producer is held up."""
    return {"batch_size": count, "max_wait": 3600}


def write(sink, items, **options):
    """Write through a batcher, and give its final stats and its dead letters."""
    letters = []
    options = {"max_wait": 60, "retry": QUICK} | options
    with Batcher(sink, dead_letters=letters.append, **options) as batcher:
        batcher.put_many(items)
        batcher.flush(timeout=60)
    return batcher.stats(), letters


def broken_until(mend, sink, items):
    """Check that the sink is broken and blames no item, until `mend()`. Gives the error."""
    letters, records = [], []
    handler = logging.Handler()
    handler.emit = records.append
    logging.root.addHandler(handler)
    try:
        with Batcher(sink, retry=QUICK, dead_letters=letters.append, **one_batch_of(len(items))) as batcher:
            batcher.put_many(items)
            broken = wait_until(lambda: (now := batcher.stats()).health == "broken" and now, "broken", 30)
            mend()
            mended = batcher.flush(timeout=60)
    finally:
        logging.root.removeHandler(handler)
    assert (broken.written, mended.written, mended.health, letters) == (0, len(items), "ok", [])
    said = [sink.name, repr(sink), broken.last_error, *map(logging.Formatter().format, records)]
    assert PASSWORD not in " ".join(said)
    assert pickle.loads(pickle.dumps(sink)).name == sink.name  # as for a spawned child
    return broken.last_error
