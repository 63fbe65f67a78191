"""A disk that hangs, one that is full, and a spool that takes long to read."""

import asyncio
import errno
import itertools
import os
import signal
import sqlite3
import threading
from contextlib import suppress

import pytest

from forebay import AsyncBatcher, BadItem, Batcher, DeadLetters, Full, PutTimeout, Results, StillPending
from forebay.engine.durability import spool_manager
from forebay.storage.disk import Disk
from forebay.storage.spool.part import Part
from forebay.storage.spool.survey import Survey
from tests.bytecodes import ctrl_c_at
from tests.servers.process import wait_until
from tests.storage.items import leave_behind
from tests.storage.test_batcher_on_disk import Gate, restart

PATIENCE = 60


class Hang:
    """Holds every call of a method until it is released."""

    def __init__(self, monkeypatch, owner, name):
        self.entered, self.released, method = threading.Event(), threading.Event(), getattr(owner, name)

        def held(*arguments):
            self.entered.set()
            assert self.released.wait(PATIENCE)
            return method(*arguments)

        monkeypatch.setattr(owner, name, held)


def test_a_hanging_disk_blocks_no_task_and_no_put_beyond_its_timeout(tmp_path, monkeypatch):
    written, disk = [], Hang(monkeypatch, Disk, "allocate")

    async def sink(batch):
        written.extend(batch)

    async def main():
        async with AsyncBatcher(sink, dir=tmp_path) as batcher:
            with pytest.raises(PutTimeout, match="the disk is slow"):
                await batcher.put("late", timeout=0.01)
            with pytest.raises(Full, match="the disk is slow"):
                batcher.put_nowait("late")
            puts = asyncio.gather(*map(batcher.put, range(50)))
            await asyncio.sleep(0)
            assert batcher.stats().accepted == 0
            disk.released.set()
            await puts

    asyncio.run(main())
    assert written == list(range(50))


def test_a_hanging_disk_blocks_neither_stats_nor_a_thread_with_a_short_timeout(tmp_path, monkeypatch):
    written, disk = [], Hang(monkeypatch, Disk, "allocate")
    with Batcher(written.extend, dir=tmp_path) as batcher:
        (patient := threading.Thread(target=batcher.put, args=[1])).start()
        assert disk.entered.wait(PATIENCE)
        with pytest.raises(PutTimeout):
            batcher.put(2, timeout=0.01)
        assert batcher.stats().timed_out == 1
        disk.released.set()
        patient.join()
    assert written == [1]


@pytest.mark.parametrize("overflow", ["block", "drop_oldest"])
def test_no_file_is_touched_on_the_event_loop_or_under_the_lock(tmp_path, monkeypatch, overflow):
    leave_behind(tmp_path, range(3000 if overflow == "block" else 500))
    calls, faults = set(), []

    def watch(name, method):
        def watched(*arguments):
            calls.add(name)
            if asyncio._get_running_loop() or batcher._engine.core.lock.held_here():
                faults.append(name)
            return method(*arguments)

        monkeypatch.setattr(Disk, name, watched)

    for name in ("allocate", "grow", "read", "write", "remove", "rename", "names"):
        watch(name, getattr(Disk, name))

    async def sink(batch):
        await asyncio.sleep(0)
        if 7 in batch:
            raise BadItem("no")

    async def main():
        async with batcher:
            await batcher.flush()
            await batcher.put_many(f"{n:0100}" for n in range(3000))
            assert (await batcher.flush()).disk_bytes == 0

    batcher = AsyncBatcher(
        sink, dir=tmp_path, name="events", max_disk=2**18, capacity=1000, overflow=overflow
    )
    asyncio.run(main())
    assert (faults, calls >= {"allocate", "write", "remove"}) == ([], True)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:coroutine .* was never awaited")
def test_ctrl_c_in_a_put_that_needs_a_segment_leaves_its_item_wholly_in_or_out(tmp_path):
    for step in itertools.count(0, 47):
        gate, folder = Gate(), tmp_path / str(step)
        batcher = Batcher(gate, dir=folder, max_disk=8192, max_wait=PATIENCE)
        batcher.put(b"a" * 800)
        interrupted = ctrl_c_at(step, lambda: batcher.put(b"b" * 800))  # noqa: B023
        assert not batcher._engine.core.lock.held_here()
        batcher.put(b"c" * 800)
        pending = batcher.close(timeout=0).pending
        gate.opened.set()
        left = bytes(item[0] for item in wait_until(lambda: restart(folder)))  # noqa: B023
        assert left == {2: b"ac", 3: b"abc"}[pending]
        if not interrupted:
            break
    assert step > 1000


def test_a_signal_handler_that_interrupts_the_making_of_a_segment_does_not_wait_for_it(tmp_path, monkeypatch):
    def handler(*_):
        with pytest.raises(Full):
            batcher.put("nested")
        with pytest.raises(StillPending):
            batcher.flush(timeout=None)

    written, allocate, earlier = [], Disk.allocate, signal.signal(signal.SIGUSR1, handler)
    monkeypatch.setattr(
        Disk, "allocate", lambda *given: signal.raise_signal(signal.SIGUSR1) or allocate(*given)
    )
    try:
        with Batcher(written.extend, dir=tmp_path) as batcher:
            batcher.put(1)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert written == [1]


@pytest.mark.parametrize("ending", ["flush", "close", "start"])
def test_puts_are_accepted_while_a_large_spool_is_counted_and_go_behind_it(tmp_path, monkeypatch, ending):
    for first in (0, 100):
        leave_behind(tmp_path, range(first, first + 100))
    monkeypatch.setattr(spool_manager, "COUNTED_AT_OPEN", 1000)
    written, counting = [], Hang(monkeypatch, Part, "recover")
    batcher = Batcher(written.extend, dir=tmp_path, name="events", max_wait=0)
    batcher.put_nowait(200)
    batcher.put(201)
    with pytest.raises(StillPending):
        batcher.flush(timeout=0.01)
    assert written == []
    threading.Timer(0.01, counting.released.set).start()
    getattr(batcher, ending)()
    assert batcher.stats().recovered == 200
    assert ending == "start" or len(written) == 202
    batcher.close()
    assert written == list(range(202))


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    """Gives the spool and the dead letters 2 MiB between them."""
    reserve_space, connect = os.posix_fallocate, sqlite3.connect

    def free():
        used = 0
        for folder, _, names in os.walk(tmp_path):
            for name in names:
                with suppress(FileNotFoundError):
                    used += os.stat(f"{folder}/{name}").st_size
        return 2**21 - used

    def limited_reserve(descriptor, offset, size):
        if size - os.fstat(descriptor).st_size > free():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        reserve_space(descriptor, offset, size)

    def limited_connect(*arguments, **options):
        connection = connect(*arguments, **options)
        [(pages,)] = connection.execute("PRAGMA page_count")
        connection.execute(f"PRAGMA max_page_count = {max(pages + free() // 4096, 1)}")
        return connection

    monkeypatch.setattr(os, "posix_fallocate", limited_reserve)
    monkeypatch.setattr(sqlite3, "connect", limited_connect)
    return tmp_path


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="the small disk is made by limiting it")
@pytest.mark.parametrize("restarted", [False, True])
def test_a_full_disk_drains_though_every_segment_has_bad_rows(small_disk, restarted):
    back, written = threading.Event(), []

    def sink(batch):
        assert back.wait(PATIENCE)
        return Results(written.append(item) if int(item) % 3 else BadItem("no") for item in batch)

    options = {"dir": small_disk, "name": "events", "capacity": 100, "overflow": "spill"}
    batcher = Batcher(Gate() if restarted else sink, **options)
    with pytest.raises(Full, match="No space") as full:
        for number in itertools.count():
            batcher.put_nowait(f"{number:0200}")
    if restarted:
        batcher.close(timeout=0)
        batcher.sink.opened.set()
        wait_until(lambda: not any(part.live for part in Survey(small_disk).parts()))
        batcher = Batcher(sink, **options)
    back.set()
    total = int(full.value.item) + 1000
    with batcher:
        batcher.put_many(f"{number:0200}" for number in range(total - 1000, total))
    assert [int(item) for item in written] == [number for number in range(total) if number % 3]
    assert [int(each.item) for each in DeadLetters(small_disk)] == list(range(0, total, 3))
    assert not (small_disk / "reserve").exists()
