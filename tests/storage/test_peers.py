"""Processes that share a `dir`. FOREBAY_PEER_ROUNDS sets how often a real one is killed."""

import asyncio
import os
import pickle
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from forebay import AsyncBatcher, Batcher, StillPending
from forebay.sinks import SQLite
from forebay.storage.disk import Disk
from forebay.storage.spool.spool import Spool
from tests.batcher.support import NEVER, until
from tests.storage.items import query
from tests.storage.spools import open_spool

ROUNDS = int(os.environ.get("FOREBAY_PEER_ROUNDS", "3"))


class Upserts:
    name = "events"
    updates = True

    def __init__(self):
        self.rows = {}

    def __call__(self, batch):
        self.rows.update(batch)


@pytest.fixture(autouse=True)
def no_polls(monkeypatch):
    """So that only a look before a batch can find an ended peer."""
    monkeypatch.setattr(Spool, "take_turn_to_poll", lambda *_: False)


def leave(folder, rows):
    """As a process that accepts `rows` and ends. Gives its stream."""
    peer = open_spool(folder)
    for number, row in enumerate(rows):
        peer.append(number, pickle.dumps(row))
    peer.close()
    return peer.stream


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"capacity": 1},
        {"capacity": 30, "batch_size": 7},
        {"capacity": 5, "overflow": "spill"},
        {"capacity_bytes": 10, "size": lambda row: 10},
        {"key": lambda row: row[0] % 7, "concurrency": 3, "capacity": 20},
        {"partition_by": lambda row: row[0], "concurrency": 4, "batch_size": 3},
    ],
    ids=lambda options: "-".join(options),
)
def test_an_ended_peers_rows_never_overwrite_later_ones(tmp_path, options):
    sink = Upserts()
    with Batcher(sink, dir=tmp_path, **options) as batcher:
        batcher.write((0, "first"))
        leave(tmp_path, [(key, "old") for key in range(100)])
        batcher.put_many((key, "new") for key in reversed(range(1, 100)))
    assert sink.rows == {0: "old"} | dict.fromkeys(range(1, 100), "new")
    most = batcher.options.capacity + batcher.options.batch_size
    assert (batcher.stats().recovered, batcher.stats().high_watermark <= most) == (100, True)


def test_an_async_sink_that_updates_waits_too(tmp_path):
    class AsyncUpserts(Upserts):
        async def __call__(self, batch):
            self.rows.update(batch)

    async def main():
        async with AsyncBatcher(sink, dir=tmp_path) as batcher:
            leave(tmp_path, [(1, "old"), (2, "old")])
            await batcher.write((1, "new"))

    sink = AsyncUpserts()
    asyncio.run(main())
    assert sink.rows == {1: "new", 2: "old"}


@pytest.mark.parametrize("ending", ["writes them", "ends too", "hangs"])
def test_rows_wait_for_those_that_another_process_has_adopted(tmp_path, monkeypatch, ending):
    sink, now = Upserts(), [0]
    with Batcher(sink, dir=tmp_path, max_wait=NEVER) as batcher:
        monkeypatch.setattr(batcher._engine.core, "clock", lambda: now[0])
        stream, adopter = leave(tmp_path, [(1, "old"), (2, "old")]), open_spool(tmp_path)
        assert adopter.adopt() == [(stream, 2)]
        receipt = batcher.submit((1, "new"))
        with pytest.raises(StillPending):
            batcher.flush(timeout=0)
        until(lambda: batcher._engine.core.replay.look_again())
        assert not sink.rows
        if ending == "writes them":
            adopter.settle(stream, [0, 1])
        elif ending == "ends too":
            adopter.close()
        else:
            now[0] += 30
        until(receipt.done)
        assert sink.rows == ({1: "new", 2: "old"} if ending == "ends too" else {1: "new"})
        batcher.put((3, "new"))  # It does not wait again, which on this clock would be for ever.
    adopter.close()


def test_a_living_peer_holds_nothing_up(tmp_path):
    sink, peer = Upserts(), open_spool(tmp_path)
    peer.append(0, pickle.dumps((1, "theirs")))
    with Batcher(sink, dir=tmp_path) as batcher:
        batcher.write((1, "ours"), timeout=20)
    peer.close()
    assert sink.rows == {1: "ours"}


def test_a_sink_that_only_appends_never_looks_for_peers(tmp_path, monkeypatch):
    looks = []
    monkeypatch.setattr(Spool, "ended_elsewhere", lambda _: looks.append(1) or [])
    with Batcher([].extend, dir=tmp_path) as batcher:
        batcher.write(1)
    assert not looks


def test_one_of_many_peers_polls_in_each_interval(tmp_path, monkeypatch):
    monkeypatch.undo()
    spools = [open_spool(tmp_path) for _ in range(5)]
    for spool in spools:
        spool.adopt()
    for _ in range(2):
        assert [spool.take_turn_to_poll(3600) for spool in spools] == [True, *[False] * 4]
        os.utime(tmp_path / "polled", (0, 0))
    monkeypatch.setattr(Disk, "create", lambda *_: os.write(-1, b""))
    assert all(spool.take_turn_to_poll(3600) for spool in spools)
    for spool in spools:
        spool.close()


@pytest.mark.slow
@pytest.mark.parametrize("round", range(ROUNDS))
def test_nothing_that_a_killed_worker_accepted_overwrites_a_later_put(tmp_path, round):
    database, script = tmp_path / "app.db", Path(__file__).with_name("upserter.py")
    query(database, "CREATE TABLE rows (id INTEGER PRIMARY KEY, v TEXT)")
    with ExitStack() as stack:
        workers = []
        for keys in (["0", "1"], ["0", "2"], ["1", "2"]):  # all of them, the even ones, the odd ones
            command = [sys.executable, script, tmp_path / "dir", database, *keys]
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        assert [worker.stdout.readline() for worker in workers] == [b"ready\n"] * 3
        victim, *others = workers
        victim.kill()
        victim.wait()
        for worker in others:
            worker.stdin.close()
        assert [worker.wait() for worker in others] == [0, 0]
    # Whatever is left in the spool would be replayed by this start.
    with Batcher(SQLite(database, "rows", key="id", on_conflict="update"), dir=tmp_path / "dir"):
        pass
    assert query(database, "SELECT count(*) FROM rows WHERE v = 'after'") == [2000]
