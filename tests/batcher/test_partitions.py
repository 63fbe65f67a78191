"""`partition_by`, and the defaults that a sink supplies."""

import asyncio
from random import Random

import pytest

from forebay import Batcher
from forebay.testing.manual import ManualBatcher
from tests.batcher.support import Sink, VirtualBatcher, virtually
from tests.batcher.test_failure import Mystery, dead


@virtually
async def test_equal_values_keep_their_order_while_batches_mix_values_and_overlap():
    random, written, running, seen = Random(0), [], [], set()

    async def sink(batch):
        running.append(batch)
        seen.add((len(running), batch.key, len({item % 20 for item in batch}) > 1))
        await asyncio.sleep(random.random())
        running.remove(batch)
        written.extend(batch)

    async with VirtualBatcher(
        sink, partition_by=lambda item: item % 20, concurrency=4, batch_size=10
    ) as batcher:
        await batcher.put_many(range(2000))
    assert sorted(written, key=lambda item: item % 20) == sorted(range(2000), key=lambda item: item % 20)
    assert (4, None, True) in seen and {key for _, key, _ in seen} == {None}


def test_a_bad_item_gives_way_to_later_items_of_its_value():
    sink = Sink(lambda batch: Mystery() if "a0" in batch else None)
    with ManualBatcher(sink, partition_by=lambda item: item[0]) as batcher:
        batcher.put_many(["a0", "a1", "a2", "b0", "b1", "a3"])
    assert (dead(batcher), sink.items) == (["a0"], ["a1", "a2", "b0", "b1", "a3"])
    assert batcher.stats().out_of_order == 0


@pytest.mark.parametrize("concurrency", [1, 4])
def test_what_partition_by_raises_comes_out_of_put(concurrency):
    batcher = ManualBatcher(Sink(), partition_by=lambda item: item["id"], concurrency=concurrency)
    with pytest.raises(KeyError):
        batcher.put({})
    assert batcher.stats().accepted == 0


def test_a_sink_supplies_defaults_that_the_user_can_override():
    sink = Sink()
    sink.batch_size, sink.max_wait, sink.partition_by = 50_000, 60, len

    def chosen(**options):
        found = Batcher(sink, **options).options
        return found.batch_size, found.capacity, found.max_wait, found.partition_by

    assert chosen() == (50_000, 100_000, 60, len)
    assert chosen(batch_size=7, max_wait=1, partition_by=str) == (7, 10_000, 1, str)
    assert (chosen(capacity=4000)[0], chosen(capacity=100)[0]) == (2000, 100)
    sink.batch_size, sink.max_wait, sink.partition_by = "many", None, "day"
    assert chosen() == (500, 10_000, 0.1, None)
