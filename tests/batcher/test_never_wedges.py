"""Once faults stop, everything is settled: on real workers, wherever the items wait."""

import pytest

from forebay import Parcel, Retry
from forebay.errors import Refusal
from tests.batcher.support import PATIENCE, Sink, assert_balanced
from tests.batcher.test_failure import Mystery

COUNT, CAPACITY = 240, 120
BAD = {3, 50, 51, 52, 130}
SETUPS = {
    "dir": {"dir": True},
    "spill": {"dir": True, "overflow": "spill"},
    "kept": {},
    "kept, in partitions": {"partition_by": lambda item: item % 7, "concurrency": 2},
    "dir, and a key for each item": {"dir": True, "key": int, "concurrency": 4},
}


@pytest.mark.parametrize("make", ["threads, plain sink", "asyncio, async sink"], indirect=True)
@pytest.mark.parametrize("setup", SETUPS)
def test_after_an_outage_refusals_and_bad_items(setup, make, tmp_path):
    def fault(batch):
        if len(sink.calls) <= 14:
            return Mystery()
        if len(refused) < 110:
            refused.extend(batch[:1] * (len(batch) == 1))
            return Refusal()
        return None if BAD.isdisjoint(batch) else Mystery()

    sink, refused, letters, settled = Sink(fault), [], [], []
    options = SETUPS[setup] | ({"dir": tmp_path} if "dir" in SETUPS[setup] else {})
    options |= {"capacity": CAPACITY, "batch_size": 60, "retry": Retry(initial=0.001, max_delay=0.002)}
    batcher = make(sink, dead_letters=letters.append, **options)
    if setup.startswith("kept"):
        for items in (range(first, first + 40) for first in range(0, COUNT, 40)):
            batcher.put_parcel(Parcel(items, items, kept=True, on_settled=settled.extend))
    else:
        batcher.put_many(range(COUNT))
    assert_balanced(stats := batcher.flush(PATIENCE), CAPACITY)
    dead = {letter.item for letter in letters}
    assert (stats.pending, sorted([*sink.items, *dead])) == (0, list(range(COUNT)))
    assert dead >= BAD and dead - BAD <= set(refused) and len(dead - BAD) <= 99
    assert sorted(settled) == (list(range(COUNT)) if setup.startswith("kept") else [])
