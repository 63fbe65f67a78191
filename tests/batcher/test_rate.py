"""`rate=`, on a fake clock."""

import asyncio
from random import Random

import pytest

from forebay import Batcher, Rate, Unavailable
from forebay.testing.manual import ManualBatcher
from tests.batcher.support import Sink, VirtualBatcher, virtually


def most_in_a_window(calls, per=1):
    """Calls are (time, amount)."""
    return max(sum(amount for at, amount in calls if start <= at < start + per - 1e-9) for start, _ in calls)


@pytest.mark.parametrize(("latency", "workers"), [(0, 1), (0.04, 1), (0.3, 4), (2, 30)])
@pytest.mark.parametrize("tokens", [(1, 5), (5, 60)])
@virtually
async def test_a_server_with_a_limit_sends_no_429_and_is_kept_busy(tokens, latency, workers):
    loop, random, arrivals = asyncio.get_running_loop(), Random(1), []
    items = [random.randint(*tokens) for _ in range(5000)]

    async def server(batch):
        delay = random.uniform(0, min(latency, 0.04))
        await asyncio.sleep(delay)
        arrivals.append((loop.time(), sum(batch)))
        await asyncio.sleep(latency - delay)

    rate = Rate(calls=10, size=1000)
    async with VirtualBatcher(server, rate=rate, size=int, concurrency=workers) as batcher:
        await batcher.put_many(items)
    assert batcher.stats().written == 5000
    assert most_in_a_window(arrivals) <= 1000 and most_in_a_window([(at, 1) for at, _ in arrivals]) <= 10
    assert sum(items) / (1000 * (arrivals[-1][0] + 1)) >= 0.9


@virtually
async def test_a_client_that_must_first_connect_draws_no_429():
    loop, arrivals = asyncio.get_running_loop(), []

    async def server(batch):
        await asyncio.sleep(0.001 if arrivals and loop.time() < arrivals[-1][0] + 5 else 0.2)
        arrivals.append((loop.time(), 1))

    async with VirtualBatcher(server, rate=Rate(calls=10), batch_size=1) as batcher:
        for _ in range(2):
            await batcher.put_many(range(30))
            await asyncio.sleep(60)
    assert (len(arrivals), most_in_a_window(arrivals)) == (60, 10)


def test_retries_count_and_keep_their_batch_whole():
    random, calls = Random(2), []
    sink = Sink(
        lambda batch: calls.append((batcher.now, len(batch))) or (random.random() < 0.3 and Unavailable())
    )
    batcher = ManualBatcher(sink, rate=Rate(items=700, per=10))
    batcher.put_many(range(5000))
    batcher.flush(1000)
    assert (sink.items, most_in_a_window(calls, per=10)) == (list(range(5000)), 700)
    assert {call.id for call in sink.calls} == {batch.id for batch in sink.batches}


def test_waiting_for_the_rate_is_no_failure_and_close_waits():
    with ManualBatcher(Sink(), rate=Rate(calls=1, per=120), batch_size=2) as batcher:
        batcher.put_many(range(6))
        batcher.advance(60)
        assert (batcher.stats().health, batcher.stats().retries) == ("ok", 0)
    assert (batcher.stats().written, batcher.now) == (6, 240)


@virtually
async def test_writes_that_arrive_while_it_waits_share_a_batch():
    batches = []

    async def sink(batch):
        batches.append(list(batch))

    async def write(item):
        await asyncio.sleep(item / 10)
        await batcher.write(item)

    async with VirtualBatcher(sink, rate=Rate(calls=1, per=5)) as batcher:
        await asyncio.gather(*map(write, range(20)))
    assert batches == [[0], list(range(1, 20))]


def test_what_can_never_be_sent_is_refused():
    with pytest.raises(ValueError, match="can never be sent"):
        ManualBatcher(Sink(), rate=Rate(size=3), size=len).put("four")
    with pytest.raises(ValueError, match="pass size="):
        Batcher(print, rate=Rate(size=3))
    for arguments in ({}, {"calls": 0}, {"calls": 1, "per": 0}, {"items": "5"}):
        with pytest.raises(ValueError, match="rate"):
            Rate(**arguments)
