"""Plain functions, methods, and a batched function as a global of a real process."""

import asyncio
import copy
import gc
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from forebay import Closed, batched
from forebay.integrations.asgi import lifespan
from forebay.testing.inline import inline
from tests.batched.support import outcomes


@batched
def invert(numbers):
    """One over each."""
    return [1 / each for each in numbers]


@dataclass
class Scaler:  # as a dataclass, it is equal to others and cannot be hashed
    factor: int

    @batched
    def plain(self, numbers):
        return [self.factor // each for each in numbers]

    @batched
    async def on_loop(self, numbers):
        return [self.factor // each for each in numbers]


def test_threads_and_tasks_share_the_batches_of_a_plain_function():
    calls = []

    @batched(batch_size=4, max_wait=60, timeout=None)
    def double(numbers):
        calls.append((sorted(numbers), threading.current_thread().name))
        return [2 * each for each in numbers]

    async def main():
        return await outcomes(double.aio, [3, 4])

    with ThreadPoolExecutor() as pool:
        from_threads = pool.map(double, [1, 2])
        assert [*asyncio.run(main()), *from_threads] == [6, 8, 2, 4]
    assert calls == [([1, 2, 3, 4], "forebay-double")]
    assert double.close().written == 4


def test_a_plain_function_raises_its_own_error_and_times_out():
    with pytest.raises(ZeroDivisionError):
        invert(0)
    release = threading.Event()
    stuck = batched(lambda inputs: [release.wait()], timeout=0.01)
    with pytest.raises(TimeoutError, match=r"no result within 0\.01 s"):
        stuck(1)
    release.set()
    stuck.close()


def test_a_close_that_runs_out_of_time_tells_the_callers_and_stores_nothing():
    release = threading.Event()
    stuck = batched(lambda inputs: [release.wait()], batch_size=1)

    async def main():
        waiting = outcomes(stuck.aio, range(3))
        await asyncio.sleep(0)
        return stuck.close(timeout=0), await waiting

    stats, results = asyncio.run(main())
    release.set()
    assert [(type(each), each.item) for each in results] == [(Closed, each) for each in range(3)]
    assert (stats.dropped, stats.dead, stats.pending) == (3, 0, 0)


@pytest.mark.parametrize("closes", [False, True])
def test_a_caller_takes_the_function_over_from_an_event_loop_that_stops(closes):
    first, running = asyncio.new_event_loop(), threading.Event()

    @batched(timeout=20)
    async def hangs_on_first(inputs):
        if asyncio.get_running_loop() is first:
            running.set()
            await asyncio.Future()
        return inputs

    async def main():
        waiting = asyncio.ensure_future(hangs_on_first(2))
        await asyncio.sleep(0)
        first.call_soon_threadsafe(first.stop)
        thread.join()
        if closes:
            first.close()
        return await waiting

    left = first.create_task(hangs_on_first(1))
    left._log_destroy_pending = False
    (thread := threading.Thread(target=first.run_forever)).start()
    assert running.wait(30)
    assert asyncio.run(main()) == 2
    if not closes:  # the call that was cut off has been repeated, and its caller still gets the result
        assert first.run_until_complete(left) == 1
        first.close()
    assert hangs_on_first.stats().written == 2


def test_it_keeps_the_name_and_docstring_and_is_pickled_by_name():
    assert (invert.__name__, invert.__doc__) == ("invert", "One over each.")
    assert pickle.loads(pickle.dumps(invert)) is invert
    assert pickle.loads(pickle.dumps(Scaler(6).plain))(2) == 3


def test_the_attributes_of_a_callable_object_are_not_taken_for_a_sinks():
    class Model:
        batch_size, close = 1, pytest.fail

        def __call__(self, inputs):
            return [len(inputs)] * len(inputs)

    class Service:
        count = batched(Model(), batch_size=2, max_wait=60)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(Service().count, "ab")) == [2, 2]
    assert Service.count.close().last_error is None


def test_each_instance_has_its_own_batcher_and_so_has_a_copy():
    first, equal = Scaler(12), Scaler(12)
    assert [first.plain(2), first.plain(3), equal.plain(4)] == [6, 4, 3]
    other = copy.copy(first)
    other.factor = 24
    assert other.plain(2) == 12
    assert [each.plain.stats().written for each in (first, equal, other)] == [2, 1, 1]
    first.plain.close()
    assert equal.plain(1) == 12
    assert asyncio.run(Scaler(10).on_loop(5)) == 2


def test_an_override_can_call_the_method_of_its_base():
    class Negated(Scaler):
        @batched
        def plain(self, numbers):
            return [-each for each in map(super().plain, numbers)]

    assert Negated(12).plain(2) == -6


def test_an_instance_is_collected_and_its_worker_ends():
    before, scaler = set(threading.enumerate()), Scaler(12)
    assert (scaler.plain(2), asyncio.run(scaler.on_loop(3))) == (6, 4)
    with pytest.raises(ZeroDivisionError):
        scaler.plain(0)
    (worker,) = [each for each in set(threading.enumerate()) - before if each.name == "forebay-plain"]
    collected = threading.Event()
    weakref.finalize(scaler, collected.set)
    del scaler
    for _ in range(100):  # the worker may still hold the error, and with that the instance
        gc.collect()
        if collected.wait(0.05):
            break
    worker.join(30)
    assert collected.is_set() and not worker.is_alive()


def test_a_method_that_cannot_be_bound_says_why():
    class Slotted:
        __slots__ = ()
        plain = Scaler.plain

    with pytest.raises(TypeError, match="__weakref__"):
        Slotted().plain(1)
    with pytest.raises(TypeError, match="call it on an instance"):
        Scaler.plain(1)


GLOBALS = """
import asyncio, atexit, os, threading
from forebay import batched

@batched
def plain(inputs):
    return [os.getpid()] * len(inputs)

@batched
async def on_loop(inputs):
    return [os.getpid()] * len(inputs)

@batched(max_wait=60)
async def never_sent(inputs):
    print("sent for a caller who had left")

async def many():
    return await asyncio.gather(*map(on_loop, range(100)))

async def leave():
    task = asyncio.ensure_future(never_sent(1))
    await asyncio.sleep(0)

def check(when):
    assert {plain(1), *asyncio.run(many()), asyncio.run(plain.aio(1))} == {os.getpid()}
    print(when, flush=True)

check("first loop")
check("second loop")
asyncio.run(leave())
if (child := os.fork()) == 0:
    check("child")
    assert on_loop.stats().accepted == 100
    raise SystemExit
assert os.waitpid(child, 0)[1] == 0
check("parent")
atexit.register(check, "exit")
"""


def test_a_global_works_across_loops_after_a_fork_and_at_exit():
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", GLOBALS], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == ["first loop", "second loop", "child", "parent", "exit"]


def test_it_works_while_batchers_are_inline():
    with inline() as letters:
        assert (invert(2), asyncio.run(Scaler(6).on_loop(2))) == (0.5, 3)
        with pytest.raises(ZeroDivisionError):
            invert(0)
    assert letters == []


def test_a_lifespan_closes_it():
    async def main():
        async with lifespan(scaler.plain, scaler.on_loop)():
            assert await scaler.on_loop(2) == 3

    scaler = Scaler(6)
    asyncio.run(main())
    assert scaler.plain.stats().health == scaler.on_loop.stats().health == "closed"
