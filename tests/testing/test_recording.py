import asyncio

import pytest

from forebay import AsyncBatcher, Batcher, Broken, Unavailable
from forebay.testing import ManualBatcher, RecordingSink


def test_it_keeps_batches_with_their_details():
    sink = RecordingSink()
    with ManualBatcher(sink, batch_size=2) as batcher:
        batcher.put_many("abc")
    assert sink.batches == [["a", "b"], ["c"]]
    assert [batch.trigger for batch in sink.batches] == ["size", "close"]
    assert sink.items == ["a", "b", "c"]
    assert sink.closed


def test_a_caller_that_reuses_its_list_changes_no_record():
    sink, items = RecordingSink(), [1]
    sink(items)
    items.clear()
    assert sink.items == [1]


def test_faults_come_in_the_order_scripted():
    sink = RecordingSink()
    sink.fail(times=2)
    sink.fail(Broken("no table"))
    for error in (Unavailable, Unavailable, Broken):
        with pytest.raises(error):
            sink([1])
    sink([2])
    assert (len(sink.calls), sink.items) == (4, [2])


def test_an_outage_lasts_until_heal():
    sink = RecordingSink()
    sink.fail(ConnectionRefusedError, times=None)
    with ManualBatcher(sink) as batcher:
        batcher.put(1)
        batcher.advance(60)
        assert (batcher.stats().health, sink.items) == ("retrying", [])
        sink.heal()
        batcher.flush(timeout=60)
    assert sink.items == [1]
    assert [batch.attempt for batch in sink.calls] == list(range(1, len(sink.calls) + 1))


def test_a_lost_reply_commits_twice_under_one_id():
    sink = RecordingSink()
    sink.fail(TimeoutError, after_commit=True)
    with ManualBatcher(sink) as batcher:
        batcher.put(1)
    assert sink.items == [1, 1]
    assert sink.batches[0].id == sink.batches[1].id


def test_a_refused_item_fails_its_whole_batch_until_it_stands_alone():
    sink = RecordingSink()
    sink.refuse(lambda item: item == 2)
    with ManualBatcher(sink) as batcher:
        batcher.put_many(range(4))
    assert sink.items == [0, 1, 3]
    assert [letter.item for letter in batcher.dead_letters] == [2]


def test_a_stall_holds_every_call_until_it_ends():
    sink = RecordingSink()
    with Batcher(sink, batch_size=1, concurrency=2) as batcher:
        with sink.stall():
            batcher.put_many(range(3))
            sink.wait_for(calls=2)
            assert (sink.stalled, sink.items, batcher.stats().in_flight) == (2, [], 2)
        sink.wait_for(items=3)
    assert (sorted(sink.items), sink.stalled) == ([0, 1, 2], 0)


def test_a_forgotten_stall_and_a_vain_wait_both_end():
    sink = RecordingSink()
    sink.stall(timeout=0.01)
    with pytest.raises(Unavailable, match="never resumed"):
        sink([1])
    with pytest.raises(TimeoutError, match="0 items from 1 calls"):
        sink.wait_for(items=1, timeout=0.01)


def test_it_serves_an_async_batcher():
    async def main():
        async with AsyncBatcher(sink) as batcher:
            await batcher.write(1)

    sink = RecordingSink()
    asyncio.run(main())
    assert sink.items == [1]


@pytest.mark.parametrize(
    "script",
    [
        lambda sink: sink.fail(3),
        lambda sink: sink.fail(times=0),
        lambda sink: sink.refuse(3),
        lambda sink: sink.stall(-1),
    ],
)
def test_a_bad_script_is_refused_at_once(script):
    with pytest.raises(ValueError, match="give"):
        script(RecordingSink())
