"""`Rate(shared=)`: exactly on a fake clock, and then through real files, servers and processes."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from forebay import Batcher, Rate, Retry, Unavailable, Unwritten
from forebay.engine import worker
from forebay.storage.rate.count import empty_count, take
from forebay.testing.manual import ManualBatcher
from tests.batcher.support import NEVER, Sink, VirtualBatcher, until, virtually
from tests.batcher.test_rate import most_in_a_window
from tests.servers.redis import RedisServer

SHARED = "never-opened"
QUICK = Retry(initial=0.01, max_delay=0.05)


@pytest.fixture
def count(monkeypatch):
    """The real rule on the event loop's clock. Its reply takes `delay()` seconds."""

    class Count:
        entries, is_down, delay = empty_count(), False, staticmethod(lambda: 0.00113)

        def __init__(self, rate):
            self.rate = rate

        async def take(self, request):
            if self.is_down:
                raise Unavailable("the count is down")
            now = int(1000 * asyncio.get_running_loop().time())
            reply = take(self.entries, self.rate, str(id(self)), request, now)
            await asyncio.sleep(self.delay())
            return reply

        def close(self):
            pass

    monkeypatch.setattr(worker, "shared_count", Count)
    return Count


async def send(batchers, items, fault=lambda: None, **options):
    """Each batcher writes `items`. Gives every call's time, batcher and items."""
    loop, calls = asyncio.get_running_loop(), []

    async def run(number):
        async def sink(batch):
            calls.append((loop.time(), number, list(batch)))
            await asyncio.sleep(0.0107)
            if error := fault():
                raise error

        async with VirtualBatcher(sink, **options) as batcher:
            await batcher.put_many(items)
            await batcher.flush(None)
        assert batcher.stats().written == len(items)

    await asyncio.gather(*map(run, range(batchers)))
    return calls


@pytest.mark.parametrize("batchers", [1, 4])
@pytest.mark.parametrize("order", [{}, {"concurrency": 4}, {"concurrency": 4, "key": lambda item: item % 3}])
@pytest.mark.parametrize(
    ("kind", "limit", "amount"), [("calls", 20, lambda batch: 1), ("items", 70, len), ("size", 700, sum)]
)
@virtually
async def test_batchers_stay_within_the_rate_and_use_it(count, kind, limit, amount, order, batchers):
    random = Random(1)
    items = [random.randint(1, 19) for _ in range(1000 // batchers)]
    rate = Rate(**{kind: limit}, shared=SHARED)
    calls = await send(batchers, items, rate=rate, size=int, batch_size=4, **order)
    assert most_in_a_window([(at, amount(batch)) for at, _, batch in calls]) <= limit
    end = calls[-1][0] - 1
    assert sum(amount(batch) for at, _, batch in calls if at < end) >= 0.9 * limit * end


@virtually
async def test_busy_batchers_take_turns(count):
    calls = await send(4, range(30), rate=Rate(calls=2, shared=SHARED), batch_size=1)
    shares = Counter(number for _, number, _ in calls[:60])
    assert len(shares) == 4 and min(shares.values()) >= 13


@virtually
async def test_retries_count_and_stay_whole(count):
    random = Random(2)
    rate = Rate(calls=9, items=100, shared=SHARED)
    calls = await send(
        3, range(500), lambda: random.random() < 0.3 and Unavailable(), rate=rate, batch_size=40
    )
    assert most_in_a_window([(at, len(batch)) for at, _, batch in calls]) <= 100
    distinct = {(number, *batch) for _, number, batch in calls}
    assert len(distinct) < len(calls) and sum(len(each) - 1 for each in distinct) == 1500


@pytest.mark.parametrize("delays", [[0.4], [0.001] * 9 + [0.7]])
@virtually
async def test_slow_replies_from_the_count_cause_no_burst_and_no_standstill(count, delays):
    random = Random(3)
    count.delay = staticmethod(lambda: random.choice(delays))
    calls = await send(4, range(40), rate=Rate(calls=5, shared=SHARED), batch_size=1)
    assert most_in_a_window([(at, 1) for at, _, _ in calls]) <= 5


@virtually
async def test_items_that_arrive_while_it_waits_share_a_batch(count):
    batches = []

    async def sink(batch):
        batches.append(list(batch))

    async with VirtualBatcher(sink, rate=Rate(calls=1, per=5, shared=SHARED), max_wait=0) as batcher:
        for item in range(20):
            await batcher.put(item)
            await asyncio.sleep(0.1)
    assert batches == [[0], list(range(1, 20))]


@virtually
async def test_a_count_that_is_down_is_an_outage_with_the_retry_limit(count):
    count.is_down, written, letters = True, [], []

    async def sink(batch):
        written.extend(batch)

    options = {"retry": Retry(give_up_after=100), "dead_letters": letters.append, "concurrency": 4}
    async with VirtualBatcher(sink, rate=Rate(calls=9, shared=SHARED), **options) as batcher:
        await batcher.put("early")
        await asyncio.sleep(90)
        await batcher.put("late")
        stats = batcher.stats()
        assert (stats.health, stats.dead, stats.concurrency_limit) == ("retrying", 0, 4)
        assert stats.retries < 20
        await asyncio.sleep(40)
        count.is_down = False
        await batcher.flush(None)
        assert batcher.stats().health == "ok"
    assert [(each.item, each.cause, each.maybe_written) for each in letters] == [("early", "gave_up", False)]
    assert written == ["late"]


def test_a_manual_batcher_counts_alone_on_its_own_clock(tmp_path):
    with ManualBatcher(Sink(), rate=Rate(calls=1, per=60, shared=tmp_path / "rate"), batch_size=1) as batcher:
        batcher.put_many(range(3))
    assert (batcher.now, (tmp_path / "rate").exists()) == (120, False)


@pytest.mark.parametrize(
    "shared",
    [
        "",
        True,
        b"rate",
        "redis://:hunter2@host:6379/0",
        "redis://:hunter2@host:6379",
        "redis://:hun/hunter2@host/0/key",
        "redis:/:hunter2@host/0/key",
        ":hunter2@host:6379/0/key",
        "postgresql://me:hunter2@host/key",
    ],
)
def test_what_names_no_file_or_key_is_refused_without_its_password(shared):
    with pytest.raises(ValueError, match=r"rate shared|malformed") as raised:
        Rate(calls=1, shared=shared)
    assert "hunter2" not in str(raised.value)


def test_a_relative_path_is_fixed_when_the_rate_is_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Rate(calls=1, shared=Path("rate")).shared == str(Path.cwd() / "rate")


@pytest.fixture(scope="module")
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["file", "redis"])
def shared(request, tmp_path):
    if request.param == "file":
        return str(tmp_path / "rate")
    return f"{request.getfixturevalue('redis_server').url}/{tmp_path.name}"


def test_batchers_of_either_kind_share_the_count(make, shared):
    sinks, rate = [Sink(), Sink()], Rate(items=5, per=NEVER, shared=shared)
    first, second = (make(sink, rate=rate, dead_letters=list) for sink in sinks)
    first.put_many(range(3))
    first.flush()
    second.put_many(range(3))
    until(lambda: second.stats().written)
    assert [sink.items for sink in sinks] == [[0, 1, 2], [0, 1]]
    assert (second.stats().health, second.stats().pending) == ("ok", 1)
    with pytest.raises(Unwritten):
        second.close(timeout=0)


def test_a_missing_folder_is_an_outage_until_it_is_made(tmp_path):
    sink = Sink()
    with Batcher(sink, rate=Rate(calls=9, shared=tmp_path / "run" / "rate"), retry=QUICK) as batcher:
        batcher.put(1)
        until(lambda: batcher.stats().retries)
        assert not sink.calls and "make its folder" in batcher.stats().error_summary
        (tmp_path / "run").mkdir()
    assert sink.items == [1]


def test_redis_going_away_is_an_outage_and_its_password_is_shown_nowhere(caplog):
    caplog.set_level(logging.DEBUG)
    sink, shown = Sink(), []
    with RedisServer("--requirepass", "hunter2") as server, server.connect(password="hunter2") as admin:
        rate = Rate(calls=99, shared=server.url.replace("//", "//:hunter2@") + "/api")
        with Batcher(sink, rate=rate, retry=QUICK) as batcher:
            batcher.write(1)
            server.stop()
            batcher.put(2)
            until(lambda: batcher.stats().retries)
            shown.append(batcher.stats())
            assert (sink.items, batcher.stats().health) == ([1], "retrying")
            server.start()
            batcher.flush()

            admin.config_set("requirepass", "another")
            admin.client_kill_filter(_type="normal")
            batcher.put(3)
            until(lambda: batcher.stats().health == "broken")
            shown.append(batcher.stats())
            admin.config_set("requirepass", "hunter2")
    assert sink.items == [1, 2, 3]
    assert f"{server.url}/api" in caplog.text
    assert "hunter2" not in f"{caplog.text}{shown}{rate!r}{batcher.options!r}{batcher!r}"


WORKERS = """
import os, sys, time
from contextlib import suppress
from forebay import Batcher, Full, Rate

def sink(batch):
    os.write(1, f"{os.getpid()} {time.monotonic()}\\n".encode())

batcher = Batcher(sink, rate=Rate(calls=20, per=0.25, shared=sys.argv[1]), batch_size=1, capacity=4)
batcher.write(0)  # so that the children inherit a connection
parent = os.getpid()
for _ in range(4):
    if not os.fork():
        while os.getppid() == parent:
            with suppress(Full):
                batcher.put(0, timeout=0.1)
        os._exit(0)
sys.stdin.read()
"""


def test_forked_workers_share_the_rate_and_outlive_one_another(shared):
    began, calls, times = time.monotonic(), Counter(), []
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", WORKERS, shared]

    def read_until(condition):
        while not condition():
            pid, at = parent.stdout.readline().split()
            calls[int(pid)] += 1
            times.append(float(at))

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        read_until(lambda: len(calls) == 5)
        killed, *others = calls.keys() - {parent.pid}
        os.kill(killed, signal.SIGKILL)
        before = calls.copy()
        read_until(lambda: all(calls[pid] >= before[pid] + 30 for pid in others))
    # Load on the machine can only delay calls, so this holds however busy it is.
    assert calls.total() <= 20 * (1 + (max(times) - began) // 0.25)
