"""When batches are cut, on a manual clock."""

import asyncio

import pytest

from forebay import Full, PutTimeout
from forebay.testing.manual import ManualBatcher
from tests.batcher.support import NEVER, Sink, VirtualBatcher, virtually


def test_the_deadline_runs_from_the_first_item():
    sent = []
    batcher = ManualBatcher(lambda batch: sent.append((batcher.now, list(batch))), max_wait=0.1)
    batcher.advance(10)
    for item in range(4):
        batcher.put(item)
        batcher.advance(0.08)
    assert sent == [(pytest.approx(10.1), [0, 1]), (pytest.approx(10.26), [2, 3])]


def test_each_key_has_its_own_deadline():
    sent = []
    batcher = ManualBatcher(lambda batch: sent.append((batcher.now, batch.key)), max_wait=1, key=str.upper)
    batcher.put("a")
    batcher.advance(0.5)
    batcher.put_many("ba")
    batcher.advance(5)
    assert sent == [(1, "A"), (1.5, "B")]


@virtually
async def test_timed_out_puts_beside_a_slow_sink():
    loop, sent, refused = asyncio.get_running_loop(), [], []

    async def slow(batch):
        sent.append((loop.time(), batch))
        await asyncio.sleep(0.1)

    batcher = VirtualBatcher(slow, capacity=8, batch_size=5, max_wait=0.5)
    accepted_at = {}
    for item in range(40):
        try:
            await batcher.put(item, timeout=0.02)
            accepted_at[item] = loop.time()
        except PutTimeout:
            refused.append(item)
    await asyncio.sleep(5)
    stats = batcher.stats()
    assert refused and (stats.accepted + len(refused), stats.timed_out) == (40, len(refused))
    assert [item for _, batch in sent for item in batch] == list(accepted_at)
    moment, last = sent[-1]
    assert len(last) < 5 and moment == pytest.approx(accepted_at[last[0]] + 0.5)
    await batcher.close()


@virtually
async def test_max_wait_0_sends_whenever_the_sink_is_free():
    sent = []

    async def slow(batch):
        sent.append(batch)
        await asyncio.sleep(1)

    async with VirtualBatcher(slow, max_wait=0) as batcher:
        for item in range(5):
            await batcher.put(item)
            await asyncio.sleep(0.3)
    assert sent == [[0], [1, 2, 3], [4]]


def test_bytes_are_checked_before_adding_and_a_big_item_goes_alone():
    sink = Sink()
    with ManualBatcher(sink, size=len, batch_bytes=10) as batcher:
        batcher.put_many(["aaaa", "bbbb", "ccc", "d" * 25, "e"])
    assert sink.batches == [["aaaa", "bbbb"], ["ccc"], ["d" * 25], ["e"]]
    assert [batch.trigger for batch in sink.batches] == ["bytes", "bytes", "bytes", "close"]


def test_capacity_bytes_covers_items_being_retried():
    batcher = ManualBatcher(Sink(lambda batch: ConnectionRefusedError()), size=len, capacity_bytes=10)
    batcher.put_many(["aaaa", "bbbb"])
    batcher.advance(1)
    with pytest.raises(Full):
        batcher.put_nowait("ccc")
    with pytest.raises(ValueError, match="capacity_bytes"):
        batcher.put("d" * 11)
    batcher.put_nowait("cc")
    assert batcher.stats().accepted == 3


def test_drop_oldest_frees_as_many_bytes_as_it_needs():
    sink = Sink()
    with ManualBatcher(sink, size=len, capacity_bytes=10, overflow="drop_oldest") as batcher:
        batcher.put_many(["aaa", "bbb", "ccc", "dddddd"])
    assert (sink.items, batcher.stats().dropped) == (["ccc", "dddddd"], 2)


def test_drop_oldest_drops_the_new_item_when_all_are_in_flight():
    sink = Sink(lambda batch: ConnectionRefusedError())
    batcher = ManualBatcher(sink, capacity=2, overflow="drop_oldest")
    batcher.put_many("ab")
    batcher.advance()
    batcher.put("c")
    sink.fault = lambda batch: None
    assert (batcher.close().dropped, sink.items) == (1, ["a", "b"])


def test_open_batches_do_not_keep_a_producer_waiting_for_an_idle_sink():
    batcher = ManualBatcher(Sink(), key=int, capacity=100, max_wait=NEVER)
    batcher.put_many(range(1000))
    assert (batcher.now, batcher.stats().accepted) == (0, 1000)


def test_a_sink_may_change_or_keep_its_list():
    def vandal(batch):
        seen.append(list(batch))
        batch.clear()
        if len(seen) == 1:
            raise OSError

    seen = []
    with ManualBatcher(vandal) as batcher:
        batcher.put_many("abc")
    assert (seen, batcher.stats().written) == ([list("abc")] * 2, 3)


def test_snapshot_runs_in_the_caller_and_errors_carry_the_original():
    sink, row = Sink(), {"n": 1}
    with ManualBatcher(sink, snapshot=dict, capacity=1) as batcher:
        batcher.put(row)
        row["n"] = 2
        with pytest.raises(Full) as caught:
            batcher.put_nowait(row)
    assert sink.items == [{"n": 1}] and caught.value.item is row


@pytest.mark.parametrize(
    "option", [{"key": lambda item: [item]}, {"key": len}, {"size": len}, {"size": lambda n: -1}]
)
def test_a_faulty_key_or_size_refuses_the_item(option):
    with ManualBatcher(Sink(), **option) as batcher, pytest.raises((TypeError, ValueError)):
        batcher.put(1)
    assert batcher.stats().accepted == 0


@pytest.mark.parametrize("keys", [1, 2, 5, 100])
def test_drop_oldest_goes_by_age_across_keys(keys):
    sink = Sink()
    with ManualBatcher(
        sink, capacity=9, batch_size=3, overflow="drop_oldest", key=lambda n: n * n % keys
    ) as batcher:
        batcher.put_many(range(200))
    assert sorted(sink.items) == list(range(191, 200))
