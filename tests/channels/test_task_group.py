import asyncio

import pytest

from forebay.channels import Closed, Full, PutTimeout, bounded
from forebay.channels.task_group import BoundedTaskGroup
from tests.channels.support import on_loop, settle, started


@on_loop
async def test_take_one_spawn_one_pushes_back_on_the_producer():
    sender, receiver = bounded(2)
    gate, done = asyncio.Event(), []

    async def work(job):
        await gate.wait()
        done.append(job)

    async def produce():
        with sender:
            for job in range(50):
                await sender.asend(job)

    async def consume():
        async with group:
            async for job in receiver:
                await group.spawn(work, job)

    group = BoundedTaskGroup(3)
    producer, consumer = await started(produce()), await started(consume())
    assert (group.stats().running, sender.stats().blocked_senders) == (3, 1)
    gate.set()
    await asyncio.gather(producer, consumer)
    assert done == list(range(50))
    assert (group.stats().running, group.stats().high_watermark) == (0, 3)


@pytest.mark.parametrize(
    ("options", "error"), [({"overflow": "reject"}, Full), ({"put_timeout": 0}, PutTimeout)]
)
@on_loop
async def test_a_refused_call_is_given_back(options, error):
    async with BoundedTaskGroup(1, **options) as group:
        task = await group.spawn(asyncio.Event().wait)
        with pytest.raises(error) as raised:
            await group.spawn(asyncio.sleep, 0, result="later")
        task.cancel()
    assert await raised.value.item() == "later"
    assert group.stats().rejected + group.stats().timed_out == 1
    assert group.stats().running == 0


@pytest.mark.parametrize("turns", range(4))
@on_loop
async def test_a_spawn_cancelled_around_its_wake_up_passes_the_place_on(turns):
    async with BoundedTaskGroup(1) as group:
        gate = asyncio.Event()
        await group.spawn(gate.wait)
        first = await started(group.spawn(asyncio.sleep, 0))
        second = await started(group.spawn(asyncio.sleep, 0, "ran"))
        gate.set()
        await settle(turns)
        first.cancel()
        assert await (await second) == "ran"


@on_loop
async def test_a_failure_cancels_the_rest_and_the_blocked_spawner():
    async def fail():
        raise KeyError

    group = BoundedTaskGroup(2)
    with pytest.raises(ExceptionGroup) as raised:
        async with group:
            other = await group.spawn(asyncio.Event().wait)
            await group.spawn(fail)
            await group.spawn(asyncio.Event().wait)
    assert [type(error) for error in raised.value.exceptions] == [KeyError]
    assert other.cancelled()
    assert group.stats().running == 0


@on_loop
async def test_tasks_that_all_spawn_get_full_rather_than_a_deadlock():
    outcomes = []

    async def parent():
        try:
            await group.spawn(asyncio.sleep, 0)
            outcomes.append("spawned")
        except Full:
            outcomes.append("full")

    async with BoundedTaskGroup(2) as group:
        await group.spawn(parent)
        await group.spawn(parent)
    assert outcomes == ["full", "spawned"]


@on_loop
async def test_misuse_is_named_and_costs_no_place():
    group = BoundedTaskGroup(1)
    with pytest.raises(Closed, match="async with"):
        await group.spawn(asyncio.sleep, 0)
    async with group:
        with pytest.raises(TypeError, match=r"spawn\(fn, x\)"):
            await group.spawn(asyncio.sleep(0))
        with pytest.raises(TypeError):
            await group.spawn(asyncio.sleep)
        assert group.stats().running == 0
    with pytest.raises(Closed):
        await group.spawn(asyncio.sleep, 0)
