import asyncio
import itertools
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import wait

import pytest

from forebay.channels.executor import BoundedExecutor
from forebay.errors import Closed, Full, PutTimeout
from tests.channels.support import LONG, blocked, on_loop

POLICIES = ["block", "reject", "caller_runs"]


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


def saturated(gate, overflow="block", **options):
    """An executor with one task running until `gate` is set and one waiting, and the waiting one's future."""
    executor, running = BoundedExecutor(1, 1, overflow, **options), threading.Event()
    executor.submit(lambda: (running.set(), gate.wait(LONG)))
    assert running.wait(LONG)
    return executor, executor.submit(str, "waited")


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"max_workers": 0}, "max_workers"),
        ({"capacity": 0}, "capacity"),
        ({"overflow": "drop_oldest"}, "overflow"),
        ({"put_timeout": -1}, "put_timeout"),
    ],
)
def test_a_bad_option_is_named(options, names):
    with pytest.raises(ValueError, match=names):
        BoundedExecutor(**{"max_workers": 1, "capacity": 1} | options)


def test_caller_runs_runs_all_ten_and_some_on_the_caller(gate):
    caller = threading.get_ident()

    def task():
        if threading.get_ident() == caller:
            gate.set()
        gate.wait(LONG)  # so that a slow machine cannot let the workers keep up
        time.sleep(0.03)
        return threading.get_ident()

    with BoundedExecutor(2, 2, "caller_runs") as executor:
        futures = [executor.submit(task) for _ in range(10)]
    threads = [future.result(0) for future in futures]
    assert caller not in threads[:4]
    assert 1 <= threads.count(caller) == executor.stats().caller_runs
    assert (executor.stats().rejected, executor.stats().high_watermark) == (0, 2)


def test_a_task_run_by_the_caller_fails_its_future_but_ctrl_c_reaches_the_caller(gate):
    def interrupted():
        raise KeyboardInterrupt

    executor, _ = saturated(gate, "caller_runs")
    assert isinstance(executor.submit(divmod, 1, 0).exception(0), ZeroDivisionError)
    with pytest.raises(KeyboardInterrupt):
        executor.submit(interrupted)


def test_reject_gives_the_call_back(gate):
    executor, _ = saturated(gate, "reject")
    with pytest.raises(Full) as raised:
        executor.submit(dict, fn="secret")
    assert raised.value.item() == {"fn": "secret"}
    assert "secret" not in str(raised.value)
    stats = executor.stats()
    assert (stats.running, stats.length, stats.rejected) == (1, 1, 1)


def test_block_waits_for_room(gate):
    executor, _ = saturated(gate)
    submitted = blocked(executor, executor.submit, str, "late")
    gate.set()
    assert submitted.result(LONG).result(LONG) == "late"


def test_block_times_out(gate):
    executor, _ = saturated(gate, put_timeout=0.01)
    with pytest.raises(PutTimeout):
        executor.submit(str)
    assert executor.stats().timed_out == 1
    assert executor.stats().send_wait_max >= 0.01


def test_a_place_is_free_by_the_time_its_result_is_seen():
    with BoundedExecutor(1, 1, "reject") as executor:
        for number in range(100):
            assert executor.submit(str, number).result(LONG) == str(number)
            assert isinstance(executor.submit(divmod, 1, 0).exception(LONG), ZeroDivisionError)
            assert executor.stats().running == 0


def test_cancelled_tasks_free_their_places_and_their_memory(gate):
    executor, future = saturated(gate, "reject")
    alive = weakref.WeakSet()
    for _ in range(50):
        assert future.cancel()
        assert wait([future], 0).done == {future}
        alive.add(future := executor.submit(str, "last"))
    assert len(alive) == 1
    gate.set()
    assert future.result(LONG) == "last"


@pytest.mark.parametrize("overflow", POLICIES)
def test_after_shutdown_submit_raises_and_accepted_tasks_run(gate, overflow):
    executor, waiting = saturated(gate, overflow)
    executor.shutdown(wait=False)
    with pytest.raises(RuntimeError) as raised:
        executor.submit(pytest.fail)
    assert isinstance(raised.value, Closed)
    with pytest.raises(Closed):
        executor.map(str, [1])
    gate.set()
    assert waiting.result(LONG) == "waited"


def test_shutdown_wakes_blocked_submitters_and_can_cancel(gate):
    executor, waiting = saturated(gate)
    submitted = blocked(executor, executor.submit, str)
    executor.shutdown(wait=False, cancel_futures=True)
    assert isinstance(submitted.exception(LONG), Closed)
    assert waiting.cancelled()


@on_loop
async def test_it_serves_run_in_executor():
    with BoundedExecutor(1, 1, "reject") as executor:
        assert await asyncio.get_running_loop().run_in_executor(executor, str, 1) == "1"


class TestMap:
    @pytest.mark.parametrize("overflow", POLICIES)
    def test_it_reads_an_endless_input_only_a_little_ahead(self, overflow):
        numbers = itertools.count()
        with BoundedExecutor(2, 3, overflow) as executor:
            results = executor.map(pow, numbers, itertools.repeat(2))
            assert list(itertools.islice(results, 100)) == [number**2 for number in range(100)]
        assert next(numbers) <= 105

    def test_results_before_a_failing_input_come_first(self):
        with BoundedExecutor(2, 3) as executor:
            results = executor.map(str, (1 // number for number in (1, 1, 0)))
            assert [next(results), next(results)] == ["1", "1"]
            with pytest.raises(ZeroDivisionError):
                next(results)

    def test_read_after_shutdown_it_raises_rather_than_end_short(self):
        with BoundedExecutor(1, 1) as executor:
            results = executor.map(str, range(5))
        assert [next(results), next(results)] == ["0", "1"]
        with pytest.raises(Closed, match="map"):
            next(results)

    def test_never_read_it_warns_that_work_was_skipped(self):
        ran = []
        with pytest.warns(RuntimeWarning, match="never read"), BoundedExecutor(1, 1) as executor:
            executor.map(ran.append, range(5))
        assert ran == [0, 1]

    def test_its_timeout_covers_results_and_the_wait_for_room(self, gate):
        executor, waiting = saturated(gate)
        with pytest.raises(TimeoutError):
            list(executor.map(str, [1], timeout=0.01))
        waiting.cancel()
        with pytest.raises(TimeoutError):
            list(executor.map(str, [1], timeout=0.01))
        assert executor.stats().length == 0


def test_forebay_can_be_first_imported_in_an_exit_hook():
    script = "import atexit, threading; atexit.register(lambda: print(__import__('forebay').__name__))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=LONG)
    assert (done.stdout, done.stderr) == ("forebay\n", "")
