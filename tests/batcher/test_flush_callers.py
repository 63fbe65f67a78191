"""Many callers in `flush` at once."""

import asyncio

import pytest

from forebay import AsyncBatcher
from forebay.engine.core.draining.flush import Flush


@pytest.mark.parametrize("spill", [False, True])
def test_each_caller_looks_a_few_times_however_many_batches_go_before_its_own(tmp_path, monkeypatch, spill):
    written, looks, is_done = [], [], Flush.is_done
    monkeypatch.setattr(Flush, "is_done", lambda flush: looks.append(1) or is_done(flush))

    async def sink(batch):
        await asyncio.sleep(0)
        written.extend(batch)

    async def put_and_flush(batcher, item):
        await batcher.put(item)
        await batcher.flush()
        assert item in written

    async def main():
        options = {"dir": tmp_path, "overflow": "spill", "capacity": 4} if spill else {}
        async with AsyncBatcher(sink, batch_size=2, **options) as batcher:
            await asyncio.gather(*(put_and_flush(batcher, item) for item in range(200)))

    asyncio.run(main())
    assert len(looks) < 5 * 200


def test_a_caller_returns_when_its_last_item_is_dropped():
    async def sink(batch):
        pass

    async def main():
        async with AsyncBatcher(sink, capacity=1, overflow="drop_oldest") as batcher:
            batcher._engine.pause(1)
            await batcher.put("dropped")
            flush = asyncio.create_task(batcher.flush(timeout=None))
            await asyncio.sleep(0)
            await batcher.put("kept")
            assert (await asyncio.wait_for(flush, 20)).dropped == 1
            batcher._engine.pause(-1)

    asyncio.run(main())
