"""A batcher that is finished with leaves nothing behind."""

import gc
import threading
import weakref

import pytest

from forebay import Batcher
from tests.servers.process import wait_until


@pytest.mark.parametrize(
    ("use", "count"),
    [("closed", 1000), ("dropped", 200), ("unused", 1000), ("on_loop", 200), ("spooled", 30)],
)
def test_discarded_batchers_leave_no_thread_descriptor_hook_or_memory(program, use, count):
    program.run(
        """
        import asyncio, gc, weakref
        from multiprocessing import util

        written = 0

        class Owner:
            "The usual shape, in which the sink refers back to the batcher."

            def __init__(self, face=Batcher, **options):
                self.events = face(self.write, **options)

            def write(self, batch):
                global written
                written += len(batch)

        def closed(**options):
            with Owner(**options).events as events:
                events.put(1)
            return events

        def spooled():
            return closed(dir="spool", name="events", fsync=True)

        def unused():
            owner = Owner()
            owner.write([1])
            return owner.events

        def dropped():
            before = written
            Batcher(Owner().write, max_wait=NEVER).put(1)
            while written == before:
                time.sleep(0)
            return Owner()

        def on_loop():
            async def use():
                async with Owner(AsyncBatcher).events as events:
                    await events.put(1)
                return events

            return runner.run(use())

        def census():
            wait_for(lambda: threading.active_count() == 1)
            gc.collect()
            gc.collect()
            hooks = [atexit._ncallbacks(), len(threading._threading_atexits), len(weakref.finalize._registry)]
            hooks += [len(util._finalizer_registry), len(util._afterfork_registry)]
            return len(os.listdir("/dev/fd")), hooks, len(gc.get_objects())

        runner, use, count = asyncio.Runner(), globals()[sys.argv[1]], int(sys.argv[2])
        use()
        *before, objects_before = census()
        alive = weakref.WeakSet(use() for _ in range(count))
        *after, objects_after = census()
        assert (len(alive), written, after) == (0, count + 1, before), (len(alive), written, after, before)
        assert objects_after - objects_before < min(count, 100), objects_after - objects_before
        if not os.fork():
            sys.exit()
        assert os.wait()[1] == 0
        """,
        use,
        count,
    )
    assert program.stderr == ""


def test_close_ends_every_thread_though_the_batcher_is_kept(tmp_path):
    before = set(threading.enumerate())
    with Batcher(len, concurrency=4, dir=tmp_path / "spool", fsync=True) as events:
        events.put(1)
        started = set(threading.enumerate()) - before
    assert started
    wait_until(lambda: not any(thread.is_alive() for thread in started), "the threads to end")


def test_a_batcher_that_is_dropped_unclosed_delivers_and_closes_its_sink():
    calls = []

    class Sink:
        def __call__(self, batch):
            calls.extend(batch)

        def close(self):
            calls.append("closed")

    sink = Sink()
    gone = weakref.ref(sink)
    Batcher(sink, max_wait=3600).put_many(range(100))
    del sink
    wait_until(lambda: (gc.collect(), gone())[1] is None, "the sink to be let go")
    assert calls == [*range(100), "closed"]
