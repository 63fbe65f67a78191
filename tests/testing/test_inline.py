import asyncio
import threading

from forebay import AsyncBatcher, Batcher, Unavailable
from forebay.testing.inline import inline
from tests.batcher.support import NEVER, Sink


def test_batchers_write_on_the_callers_thread_and_are_as_they_were_afterwards(tmp_path):
    threads = []
    sink = Sink(lambda batch: threads.append(threading.get_ident()) or ("bad" in batch and Unavailable()))
    before = Batcher(sink, max_wait=NEVER, dir=tmp_path)
    before.put("earlier")
    with inline() as letters:
        with before, Batcher(sink) as during:
            before.put("a")
            during.put_many(["b", "bad"])
            before.write("c")
        assert (sink.items, [letter.item for letter in letters]) == (list("abc"), ["bad"])
        assert (set(threads), "close" in sink.events) == ({threading.get_ident()}, False)
    during.put("later")
    assert (before.close().written, during.close().written) == (1, 1)


def test_an_async_sink_is_awaited_by_the_task_that_puts():
    calls = []

    async def sink(batch):
        calls.append((asyncio.current_task(), *batch))

    async def main():
        await batcher.put(1)
        assert calls == [(asyncio.current_task(), 1)]
        batcher.put_nowait(2)
        assert (await batcher.flush()).written == 2

    batcher = AsyncBatcher(sink)
    with inline():
        asyncio.run(main())
