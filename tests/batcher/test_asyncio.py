"""What is particular to event loops: cancellation, fairness, context and loops that end."""

import asyncio
import contextvars
import gc
import threading
from contextlib import closing
from itertools import pairwise

import pytest

from forebay import AsyncBatcher, Batcher, Full, Unwritten
from forebay.engine.durability import allocator
from forebay.storage.spool.spool import Spool
from forebay.waiting import wake_all
from tests.batcher.support import NEVER, PATIENCE, AsyncSink, Sink, VirtualBatcher, until, virtually


def collect_into(written, delay=0):
    async def sink(batch):
        if delay:
            await asyncio.sleep(delay)
        written.extend(batch)

    return sink


@pytest.mark.parametrize("call", ["put", "submit", "put_many", "write", "flush", "close"])
@pytest.mark.parametrize("steps", range(12))
@virtually
async def test_cancelling_at_any_await_loses_nothing(call, steps):
    written, gate = [], asyncio.Event()

    async def sink(batch):
        await gate.wait()
        await asyncio.sleep(0)
        written.extend(batch)

    batcher = VirtualBatcher(sink, capacity=1, max_wait=0)
    await batcher.put("first")
    arguments = {"put_many": [["mine"]], "flush": [], "close": []}.get(call, ["mine"])
    task = asyncio.create_task(getattr(batcher, call)(*arguments))
    other = asyncio.create_task(batcher.flush() if call == "close" else batcher.write("other"))
    for step in range(steps):
        if step == 2:
            gate.set()
        await asyncio.sleep(0)
    task.cancel()
    gate.set()
    await asyncio.wait([task])
    await other
    stats = await batcher.close()
    assert stats.accepted == stats.written == len(written) == len(set(written))
    if call in ("put", "submit", "put_many"):
        assert ("mine" in written) == (not task.cancelled())
    assert asyncio.get_running_loop().time() < 1, "a wake-up was lost"


@virtually
async def test_items_put_during_a_send_arrive():
    written = []
    async with VirtualBatcher(collect_into(written, delay=1), max_wait=0) as batcher:
        await batcher.put("a")
        await asyncio.sleep(0.5)
        assert await (await batcher.submit("b")) is None
        assert written == ["a", "b"]


@pytest.mark.parametrize("overflow", ["block", "drop_newest"])
@pytest.mark.parametrize("many", [False, True])
@virtually
async def test_a_producer_that_never_waits_starves_nobody(overflow, many):
    written, ticks = [], []

    async def tick():
        while True:
            ticks.append(batcher.stats().accepted)
            await asyncio.sleep(0)

    batcher = VirtualBatcher(collect_into(written), capacity=5000, overflow=overflow)
    ticker = asyncio.create_task(tick())
    if many:
        await batcher.put_many(range(20_000))
    else:
        for item in range(20_000):
            await batcher.put(item)
    ticker.cancel()
    assert max(later - earlier for earlier, later in pairwise([0, *ticks, 20_000])) <= 2 * 500
    assert len(written) > 18_000
    assert (await batcher.close()).dropped == 0


def test_gathered_puts_keep_their_order_if_a_segment_is_ready_before_its_waiters_are_woken(
    tmp_path, monkeypatch
):
    sink, allocations = Sink(), []

    async def put(batcher, item):
        if item == 30:
            allocations.pop()()
        await batcher.put(item)

    async def main():
        async with AsyncBatcher(sink, dir=tmp_path / "spool") as batcher:
            loop = asyncio.get_running_loop()
            monkeypatch.setattr(allocator, "start_thread", lambda run, name: allocations.append(run) or run)
            monkeypatch.setattr(
                allocator, "wake_all", lambda waiters: loop.call_later(0.01, wake_all, waiters)
            )
            await asyncio.gather(*(put(batcher, item) for item in range(60)))

    asyncio.run(main())
    assert sink.items == list(range(60))


@pytest.mark.parametrize("with_dir", [False, True])
def test_gathered_puts_keep_their_order(tmp_path, with_dir):
    sink = Sink()

    async def main():
        batcher = AsyncBatcher(sink, capacity=50, batch_size=25, dir=tmp_path / "spool" if with_dir else None)
        await asyncio.gather(*map(batcher.put, range(2000)))
        await batcher.close()

    asyncio.run(main())
    assert sink.items == list(range(2000))


def test_where_sinks_run():
    places = {}

    async def async_sink(batch):
        places[batch[0]] = asyncio.get_running_loop()

    def plain_sink(batch):
        places[batch[0]] = threading.current_thread()

    async def main():
        for name, sink in [
            ("async", async_sink),
            ("plain", plain_sink),
            ("lambda", lambda rows: async_sink(rows)),
        ]:
            async with AsyncBatcher(sink) as batcher:
                await batcher.put(name)
        return asyncio.get_running_loop()

    loop = asyncio.run(main())
    assert places["async"] is places["lambda"] is loop
    assert places["plain"] is not threading.current_thread()
    with Batcher(lambda rows: async_sink(rows)) as batcher:
        batcher.put("threads")
    assert "threads" in places


def test_sinks_do_not_inherit_the_first_callers_context():
    user, seen = contextvars.ContextVar("user", default="nobody"), []

    def plain(batch):
        seen.append(user.get())

    async def awaited(batch):
        seen.append(user.get())

    async def main():
        user.set("alice")
        for sink in (plain, awaited):
            async with AsyncBatcher(sink) as batcher:
                await batcher.put(1)
            with Batcher(sink) as blocking:
                blocking.put(1)

    asyncio.run(main())
    assert seen == ["nobody"] * 4


def test_a_batcher_moves_to_the_next_loop_with_its_items(monkeypatch):
    monkeypatch.setattr("forebay.model.deadlines.DEADLINES.after_loop", 0.01)
    sink = Sink(stalled=True)
    batcher = AsyncBatcher(AsyncSink(sink), max_wait=0, batch_size=2)

    async def first():
        await batcher.put_many(range(5))
        while not sink.calls:
            await asyncio.sleep(0)

    asyncio.run(first())
    assert (batcher.stats().pending, batcher.stats().worker_alive) == (5, False)
    batcher.put_nowait(5)
    sink.gate.set()
    assert asyncio.run(batcher.close()).written == 6
    assert sink.items == list(range(6))


def test_put_nowait_from_a_thread_wakes_the_loop():
    async def main():
        arrived = asyncio.Event()

        async def sink(batch):
            arrived.set()

        batcher = AsyncBatcher(sink, max_wait=0)
        threading.Thread(target=batcher.put_nowait, args=(1,)).start()
        await asyncio.wait_for(arrived.wait(), PATIENCE)
        return await batcher.close()

    assert asyncio.run(main()).written == 1


@virtually
async def test_a_sink_that_raises_cancelled_error_is_only_failing():
    errors = [asyncio.CancelledError()]

    async def sink(batch):
        if errors:
            raise errors.pop()

    async with VirtualBatcher(sink) as batcher:
        await batcher.write(1)
        assert batcher.stats().retries == 1


@virtually
async def test_close_gives_up_thirty_seconds_into_a_call():
    batcher = VirtualBatcher(collect_into([], delay=NEVER))
    await batcher.put(1)
    closing = asyncio.create_task(batcher.close())
    await asyncio.sleep(29.9)
    assert batcher.stats().health == "ok"
    await asyncio.sleep(0.2)
    assert batcher.stats().health == "closed"
    with pytest.raises(Unwritten):
        await closing


@virtually
async def test_close_goes_on_as_long_as_batches_succeed():
    written = []
    async with VirtualBatcher(collect_into(written, delay=20), batch_size=1) as batcher:
        await batcher.put_many(range(10))
    assert written == list(range(10))


@virtually
async def test_an_idle_worker_does_not_wake():
    batcher = VirtualBatcher(collect_into([]))
    await batcher.put(1)
    await asyncio.sleep(1)
    assert [timer for timer in asyncio.get_running_loop()._scheduled if not timer.cancelled()] == []
    await batcher.close()


@pytest.mark.parametrize("wrap", [False, True])
@virtually
async def test_a_sink_may_use_a_task_group(wrap):
    errors, written = [ConnectionError(), ConnectionError()], []

    async def insert(batch):
        if errors:
            raise errors.pop()
        written.extend(batch)

    async def sink(batch):
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(insert(batch))
        except ExceptionGroup as failures:
            raise (failures.exceptions[0] if wrap else failures) from None

    async with VirtualBatcher(sink) as batcher:
        await batcher.put_many(range(10))
        await batcher.flush()
        assert written == list(range(10))


@virtually
async def test_a_worker_that_is_cancelled_on_a_running_loop_is_replaced():
    written = []
    async with VirtualBatcher(collect_into(written, delay=1), max_wait=0) as batcher:
        receipt = await batcher.submit(1)
        await asyncio.sleep(0.5)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await receipt
    assert written == [1]


@virtually
async def test_a_task_that_the_sink_starts_may_wait_once_the_call_is_over():
    async def later():
        await asyncio.sleep(1)
        await batcher.write("later")

    async def sink(batch):
        tasks.extend(asyncio.create_task(later()) for item in batch if item == "first")

    tasks = []
    async with VirtualBatcher(sink) as batcher:
        await batcher.write("first")
        await tasks[0]
        assert batcher.stats().written == 2


def test_a_put_that_waited_on_a_loop_now_closed_holds_no_bytes_back():
    sink = Sink(stalled=True)
    batcher = AsyncBatcher(sink, size=len, capacity=3, capacity_bytes=10, batch_size=1)

    async def block(*items):
        await batcher.put(items[0])
        tasks = [asyncio.create_task(batcher.put(item)) for item in items[1:]]
        await asyncio.sleep(0)
        assert batcher.stats().blocked_producers == len(tasks)
        return tasks

    async def pass_a_waiter():
        await batcher.flush()
        sink.gate.clear()
        tasks = await block("cc", "d" * 9)
        sink.gate.set()
        until(lambda: batcher.stats().pending == 0)  # without letting the waiter run
        batcher.put_nowait("e")
        await asyncio.gather(*tasks)
        await batcher.close()

    with closing(asyncio.new_event_loop()) as loop:
        [abandoned] = loop.run_until_complete(block("a" * 10, "b" * 10))
    abandoned._log_destroy_pending = False
    sink.gate.set()
    asyncio.run(pass_a_waiter())
    assert sink.items == ["a" * 10, "cc", "e", "d" * 9]


@pytest.mark.parametrize("call", ["put", "submit", "write"])
def test_the_snapshot_is_taken_before_the_wait_for_dir(call, tmp_path, monkeypatch):
    async def main():
        batcher, row, tasks = AsyncBatcher(sink, dir=tmp_path / "spool", snapshot=dict), {}, []
        for row["n"] in range(3):
            tasks.append(asyncio.create_task(getattr(batcher, call)(row)))
            await asyncio.sleep(0)
        all_wait.set()
        await asyncio.gather(*tasks)
        await batcher.close()

    sink, all_wait, adopt = Sink(), threading.Event(), Spool.adopt
    monkeypatch.setattr(Spool, "adopt", lambda *given: (all_wait.wait(PATIENCE), adopt(*given))[1])
    asyncio.run(main())
    assert sink.items == [{"n": 0}, {"n": 1}, {"n": 2}]


@virtually
async def test_put_many_takes_an_async_iterable_and_says_how_far_it_got():
    async def numbers():
        for number in range(10):
            yield number

    written = []
    async with VirtualBatcher(collect_into(written, delay=1), capacity=4, overflow="reject") as batcher:
        with pytest.raises(Full) as caught:
            await batcher.put_many(numbers())
    assert (caught.value.accepted, caught.value.item, written) == (4, 4, [0, 1, 2, 3])


def test_a_worker_whose_loop_ends_before_its_first_step_leaves_no_warning(recwarn):
    written = []

    async def sink(batch):
        written.extend(batch)

    batcher, loop = AsyncBatcher(sink), asyncio.new_event_loop()
    loop.call_soon(batcher.put_nowait, 1)
    loop.call_soon(loop.call_soon, loop.stop)
    loop.run_forever()
    loop.close()
    asyncio.run(batcher.close())
    gc.collect()
    assert written == [1]
    assert not [each for each in recwarn if "never awaited" in str(each.message)]
