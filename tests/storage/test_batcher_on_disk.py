"""What goes wrong with disks, as a user of a batcher meets it."""

import asyncio
import errno
import json
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from forebay import AsyncBatcher, Batcher, DeadLetters, Full, PutTimeout, StorageError
from forebay.storage.disk import Disk
from forebay.storage.frames import END
from tests.servers.process import wait_until
from tests.storage.items import RICH, leave_behind


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "dir"


def restart(folder, **options):
    """What the next start writes."""
    written = []
    with Batcher(written.extend, dir=folder, name="events", **options) as batcher:
        pass
    stats = batcher.stats()
    assert (stats.recovered, stats.pending) == (len(written) + stats.dead, 0)
    return written


def segments(folder):
    return sorted(folder.rglob("*.seg"))


class Gate:
    """A sink that holds its first call until it is opened."""

    name = "events"

    def __init__(self):
        self.opened, self.written = threading.Event(), []

    def __call__(self, batch):
        self.opened.wait()
        self.written.extend(batch)


def fill_disk(monkeypatch):
    def no_space(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for name in ("pwrite", "posix_fallocate"):
        monkeypatch.setattr(os, name, no_space, raising=False)


def test_items_come_back_as_they_went_in_ahead_of_new_ones(folder):
    leave_behind(folder, [RICH, None])
    written = []
    with Batcher(written.extend, dir=folder, name="events") as batcher:
        batcher.put("new")
    assert written == [RICH, None, "new"]
    assert restart(folder) == []


def test_an_item_that_cannot_be_encoded_is_refused_and_harms_no_other(folder):
    written = []
    with Batcher(written.extend, dir=folder, name="events") as batcher:
        batcher.put(1)
        with pytest.raises((TypeError, ValueError)):
            batcher.put(threading.Lock())
        batcher.put(2)
    assert (written, batcher.stats().accepted) == ([1, 2], 2)


def test_an_item_that_can_no_longer_be_decoded_is_a_dead_letter_with_its_bytes(folder, monkeypatch):
    leave_behind(folder, [1, RICH, 2])
    data = pickle.dumps(RICH, 5)
    monkeypatch.delattr("tests.storage.items.Point")
    assert restart(folder) == [1, 2]
    [letter] = DeadLetters(folder)
    assert (letter.item, letter.replayable, letter.maybe_written) == (data, False, True)


def test_a_codec_replaces_pickle(folder):
    leave_behind(folder, [{"a": "é"}], codec=json)
    assert b'{"a": "\\u00e9"}' in segments(folder)[0].read_bytes()
    assert restart(folder, codec=json) == [{"a": "é"}]


def test_a_dir_refuses_a_batcher_of_another_name(folder):
    leave_behind(folder, [1])
    with pytest.raises(StorageError, match="'events'"):
        Batcher(print, dir=folder, name="orders").put(2)
    assert restart(folder) == [1]


@pytest.mark.parametrize("zero_fill", [False, True])
def test_after_a_power_cut_the_intact_records_are_written_and_the_damage_is_reported(
    folder, zero_fill, caplog
):
    leave_behind(folder, range(10))
    (segment,) = segments(folder)
    data = segment.read_bytes()
    segment.write_bytes(data[: data.rindex(END) - 3].ljust(len(data) if zero_fill else 0, b"\0"))
    assert restart(folder) == list(range(9))
    assert "a torn or damaged end" in caplog.text


def test_a_damaged_segment_stops_no_start_and_is_kept_aside_once(folder, caplog):
    items = [f"{n:0100}" for n in range(30)]
    leave_behind(folder, items, max_disk=2**14)
    first, middle, last = segments(folder)
    intact = [item for item in items if item.encode() in first.read_bytes() + last.read_bytes()]
    middle.write_bytes(b"\x99" * middle.stat().st_size)
    assert restart(folder) == intact
    aside = sorted((folder / "damaged").iterdir())
    caplog.clear()
    assert (restart(folder), caplog.records) == ([], [])
    assert sorted((folder / "damaged").iterdir()) == aside != []


def test_a_full_disk_refuses_an_item_and_leaves_earlier_and_later_ones_readable(folder, monkeypatch):
    gate = Gate()
    batcher = Batcher(gate, dir=folder, capacity=2, overflow="spill")
    batcher.put_many(range(5))
    with monkeypatch.context() as full:
        fill_disk(full)
        with pytest.raises(Full, match="No space") as refusal:
            batcher.put_nowait("x" * 100_000)
    assert refusal.value.item == "x" * 100_000
    batcher.put_many(range(5, 10))
    assert batcher.close(timeout=0).pending == 10
    gate.opened.set()
    assert wait_until(lambda: restart(folder), "the spool to be let go") == list(range(10))


def test_on_a_full_disk_the_backlog_drains_and_its_files_go(folder, monkeypatch):
    gate = Gate()
    with Batcher(gate, dir=folder, capacity=100, overflow="spill") as batcher:
        batcher.put_many(range(5000))
        assert len(segments(folder)) > 1
        fill_disk(monkeypatch)
        gate.opened.set()
        assert batcher.flush().disk_bytes == 0
        assert (gate.written, segments(folder)) == (list(range(5000)), [])


def test_past_max_disk_a_put_waits_until_the_sink_frees_space(folder):
    gate = Gate()
    with Batcher(gate, dir=folder, capacity=5, overflow="spill", max_disk=4096) as batcher:
        with pytest.raises(PutTimeout) as refusal:
            for number in range(1000):
                batcher.put(number, timeout=0.01)
        assert 5 < refusal.value.item == batcher.stats().pending
        gate.opened.set()
        batcher.put_many(range(refusal.value.item, 1000))
    assert gate.written == list(range(1000))


def test_dropped_items_are_not_replayed(folder):
    gate = Gate()
    batcher = Batcher(gate, dir=folder, capacity=4, batch_size=1, overflow="drop_oldest")
    batcher.put(0)
    wait_until(lambda: batcher.stats().in_flight)
    batcher.put_many(range(1, 10))
    batcher.close(timeout=0)
    assert wait_until(lambda: restart(folder), "the spool to be let go") == [0, 7, 8, 9]
    gate.opened.set()


def test_a_live_batcher_adopts_the_items_of_a_process_that_dies(folder):
    script = """
import sys, threading
from forebay import Batcher
Batcher(lambda batch: threading.Event().wait(), dir=sys.argv[1], name="events").put_many(range(100))
print(flush=True)
sys.stdin.read()
"""
    written = []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, folder], **pipes) as peer:
        peer.stdout.readline()
        with Batcher(written.extend, dir=folder, name="events") as batcher:
            batcher.write("mine")
            assert written == ["mine"]
            peer.kill()
            wait_until(lambda: len(written) == 101, "the adoption")
    assert written == ["mine", *range(100)]


def test_puts_that_wait_together_share_a_sync(folder, monkeypatch):
    release, syncs, sync = threading.Event(), [], Disk.sync

    def held_sync(disk, path):
        if path.endswith(".seg"):
            syncs.append(path)
            release.wait()
        sync(disk, path)

    monkeypatch.setattr(Disk, "sync", held_sync)
    batcher = Batcher(len, dir=folder, fsync=True, max_wait=60)
    with batcher, ThreadPoolExecutor(50) as threads:
        puts = [threads.submit(batcher.put, number) for number in range(50)]
        wait_until(lambda: batcher.stats().accepted == 50)
        returned_early = [put for put in puts if put.done()]
        release.set()
    assert not returned_early
    assert 1 <= len(syncs) <= 2


def test_no_sync_runs_on_the_event_loop(folder, monkeypatch):
    threads, sync = set(), Disk.sync
    monkeypatch.setattr(Disk, "sync", lambda *args: (threads.add(threading.get_ident()), sync(*args)))
    leave_behind(folder, ["old"])
    threads.clear()
    written = []

    async def sink(batch):
        written.extend(batch)

    async def main():
        async with AsyncBatcher(sink, dir=folder, name="events", fsync=True) as batcher:
            await asyncio.gather(*map(batcher.put, range(100)))

    asyncio.run(main())
    assert written == ["old", *range(100)]
    assert threads
    assert threading.get_ident() not in threads


@pytest.mark.parametrize(
    "text", ['{"format": Infinity, "name": "events"}', "[" * 100_000], ids=["inf", "deep"]
)
def test_a_name_file_that_the_parser_chokes_on_stops_no_start(folder, text):
    leave_behind(folder, [1])
    (folder / "forebay.json").write_text(text)
    assert restart(folder) == [1]
