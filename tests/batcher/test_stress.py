"""Many threads at once. It matters most on a free-threaded Python."""

import sys
import threading

import pytest

from forebay import Batcher, Results, Retry
from tests.batcher.support import PATIENCE, assert_balanced

PRODUCERS = 12


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize(
    ("options", "each"),
    [
        ({}, 20_000),
        ({"capacity": 97, "batch_size": 40, "max_wait": 0}, 2000),
        ({"key": lambda item: item[0] % 5, "concurrency": 4, "capacity": 500, "batch_size": 50}, 1500),
        ({"size": len, "capacity_bytes": 600, "batch_bytes": 100}, 1500),
        ({"capacity": 200, "batch_size": 50, "overflow": "drop_oldest"}, 2000),
        ({"capacity": 200, "batch_size": 50, "overflow": "spill", "max_disk": 200_000}, 1500),
    ],
)
def test_the_books_balance_and_each_producer_keeps_its_order(options, each, background, tmp_path):
    written, done = [], threading.Event()

    def sink(batch):
        if batch.attempt == 1 and batch[0][1] % 97 == 0:
            raise ConnectionError
        written.extend(batch)

    if options.get("overflow") == "spill":
        options = {**options, "dir": tmp_path / "spool"}
    batcher = Batcher(sink, retry=Retry(initial=0), **options)

    def produce(producer):
        for number in range(each):
            (batcher.submit if number % 500 == 0 else batcher.put)((producer, number))

    def audit():
        while not done.wait(0.001):
            assert_balanced(batcher.stats(), batcher.options.capacity)

    auditor = background(audit)
    try:
        for producer in [background(produce, producer) for producer in range(PRODUCERS)]:
            producer.result(6 * PATIENCE)
    finally:
        done.set()
    auditor.result()
    stats = batcher.close()
    assert (stats.accepted, stats.written) == (PRODUCERS * each, len(written))
    assert stats.dropped == stats.accepted - stats.written
    assert stats.dropped == 0 or options["overflow"] == "drop_oldest"
    last = [-1] * PRODUCERS
    for producer, number in written:
        assert number > last[producer]
        last[producer] = number


@pytest.mark.parametrize("options", [{}, {"capacity": 97, "batch_size": 40, "max_wait": 0}])
def test_each_receipt_gets_its_own_result(options, background):
    def produce(producer):
        for turn in range(30):
            receipts = [batcher.submit((producer, turn, number)) for number in range(50)]
            assert batcher.write(producer) == producer
            assert [each.result(0) for each in receipts] == [each.item for each in receipts]

    with Batcher(Results, name="echo", **options) as batcher:
        for producer in [background(produce, producer) for producer in range(PRODUCERS)]:
            producer.result(6 * PATIENCE)
    assert batcher.stats().written == PRODUCERS * 30 * 51
