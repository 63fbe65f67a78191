"""The real spool on a fake disk, from a seed. Between any two file operations, a copy of the disk is killed
and another loses power, and both are opened and checked against what had been promised by then."""

import logging
import os
from contextlib import suppress
from random import Random

import pytest

from forebay.storage.spool import part_locks
from forebay.storage.spool.spool import SpoolFull
from tests.storage.fake_disk import FakeDisk
from tests.storage.spools import open_spool, read_all, replay

SEEDS = int(os.environ.get("FOREBAY_SEEDS", "8"))
NEEDS_SPACE = {"mkdir", "create", "write", "allocate", "rename", "link"}
FAULTS = {
    "none": set(),
    "full disk and short writes": NEEDS_SPACE,
    "failed syncs": {"sync"},
    "everything": NEEDS_SPACE | {"sync", "remove"},
}


class Simulation:
    def __init__(self, seed, fsync, faults):
        self.random = Random(seed)
        self.fsync, self.faults = fsync, faults
        self.offered = {}
        self.owed = set()  # appended, and not yet given to settle
        self.durable = set()
        self.settled = set()
        self.floors = {}  # what a ledger has been told that it may forget
        self.crashes = 0
        self.replayed = {}  # Many crashes leave the same disk, which is opened only once.
        self.disk = FakeDisk()
        self.start()

    def start(self):
        self.disk.make_private("/dir")
        self.disk.between_steps = self.crash_a_copy
        self.disk.fails = lambda operation: operation in self.faults and self.random.random() < 0.15
        self.disk.failed_syncs_revert = self.fsync and self.random.random() < 0.5
        self.unsure = False
        stream = f"{self.random.getrandbits(128):032x}"
        self.spool = open_spool(disk=self.disk, stream=stream, max_disk=4096, fsync=self.fsync)
        self.held, self.next = [stream], 0

    def crash_a_copy(self):
        self.crashes += 1
        found = self.check(self.disk.after_kill(), self.owed & self.durable if self.unsure else self.owed)
        if not self.faults:
            assert not self.settled & found.keys()
        if self.fsync:
            self.check(self.disk.after_power_cut(self.random), self.owed & self.durable)

    def check(self, disk, owed):
        if (found := self.replayed.get(snapshot := disk.snapshot())) is None:
            found = self.replayed[snapshot] = replay(disk=disk)
        assert owed <= found.keys()
        assert found.items() <= self.offered.items()
        assert all(number >= self.floors.get(stream, 0) for stream, number in found)
        return found

    def append(self):
        for _ in range(self.random.randint(1, 5)):
            self.next += self.random.choice([1, 1, 1, 1, 2, 40])
            identity = self.spool.stream, self.next
            self.offered[identity] = self.random.randbytes(self.random.choice([0, 5, 60, 60, 700]))
            try:
                self.spool.append(self.next, self.offered[identity])
                self.owed.add(identity)
            except SpoolFull:
                del self.offered[identity]

    def settle(self, share=None):
        stream = self.random.choice(self.held)
        records = dict(read_all(self.spool, stream, self.random.randint(1, 9)))
        assert {number for owner, number in self.owed if owner == stream} <= records.keys()
        assert all(self.offered[stream, number] == data for number, data in records.items())
        share = share or self.random.choice([0.3, 0.8, 1])
        numbers = [number for number in records if self.random.random() < share]
        self.owed -= {(stream, number) for number in numbers}
        self.spool.note_settled(stream, numbers)
        self.tell_ledger(finish=False)  # No floor may pass a record whose mark is still to be written.
        self.crash_a_copy()
        self.spool.write_marks()
        self.spool.delete_settled(tail=self.random.random() < 0.5)
        self.settled |= {(stream, number) for number in numbers}
        assert not set(numbers) & dict(read_all(self.spool, stream)).keys()

    def sync(self):
        # A disk that drops what it fails to sync can take with it records whose puts have not returned.
        self.unsure = self.disk.failed_syncs_revert and "sync" in self.faults
        with suppress(OSError):
            below = self.spool.sync()
            self.unsure = False
            own = {each for each in self.owed if each[0] == self.spool.stream}
            assert all(number < below for _, number in own)
            self.durable |= own

    def adopt(self):
        self.held += [stream for stream, _ in self.spool.adopt()]

    def tell_ledger(self, finish=True):
        for stream in self.held:
            self.floors[stream] = max(self.spool.floor(stream), self.floors.get(stream, 0))
        if finish:
            self.forget(self.spool.finished())

    def forget(self, streams):
        self.floors |= dict.fromkeys(streams, float("inf"))

    def restart(self):
        how = self.random.choice(["close", "kill", "power cut" if self.fsync else "kill"])
        if self.unsure:
            self.owed &= self.durable
        if how == "close":
            self.forget(self.spool.close())
        if how == "power cut":
            self.disk = self.disk.after_power_cut(self.random)
            self.owed &= self.durable
            self.settled.clear()
        else:
            self.disk = self.disk.after_kill()
        self.start()

    def run(self, steps):
        actions = [self.append, self.settle, self.sync, self.adopt, self.tell_ledger, self.restart]
        for action in self.random.choices(actions, [6, 5, 4, 2, 3, 1], k=steps):
            action()
            self.crash_a_copy()
            if self.held == [self.spool.stream]:
                assert self.spool.size <= 4096

    def drain(self):
        """Once the faults stop, everything is delivered and every file goes."""
        self.disk.fails = lambda operation: False
        self.adopt()
        for stream in list(self.held):
            self.held = [stream]
            self.settle(share=1)
        self.forget(self.spool.close())
        assert not self.owed
        assert not [file for file in self.disk.files() if file.endswith(".seg")]
        self.crash_a_copy()


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("faults", FAULTS)
@pytest.mark.parametrize("fsync", [False, True])
def test_a_crash_between_any_two_file_operations_loses_nothing_promised(
    seed, fsync, faults, caplog, monkeypatch
):
    monkeypatch.setattr(part_locks, "MOST_SEPARATE_LOCKS", 1)
    caplog.set_level(logging.CRITICAL, "forebay")
    simulation = Simulation(f"{seed} {faults}", fsync, FAULTS[faults])
    simulation.run(steps=60)
    simulation.drain()
    assert simulation.crashes > 100


def test_the_fake_disk_does_forget_what_was_not_synced():
    disk = FakeDisk()
    spool = open_spool(disk=disk, fsync=True)
    spool.append(0, b"synced")
    spool.sync()
    spool.append(1, b"not synced")
    outcomes = {tuple(replay(disk=disk.after_power_cut(Random(seed))).values()) for seed in range(30)}
    assert outcomes == {(b"synced",), (b"synced", b"not synced")}


@pytest.mark.parametrize("reverts", [False, True])
def test_records_are_written_again_after_a_failed_sync(reverts):
    disk = FakeDisk()
    disk.failed_syncs_revert = reverts
    spool = open_spool(disk=disk, fsync=True)
    spool.append(0, b"a" * 300)
    disk.fails = lambda operation: operation in ("sync", "write")
    with pytest.raises(OSError, match="sync failed"):
        spool.sync()
    disk.fails = lambda operation: False
    spool.append(1, b"b" * 300)
    assert spool.sync() == 2
    for seed in range(10):
        assert list(replay(disk=disk.after_power_cut(Random(seed))).values()) == [b"a" * 300, b"b" * 300]


def test_nothing_is_synced_while_opening_appending_or_settling():
    disk, operations = FakeDisk(), []
    disk.fails = operations.append
    spool = open_spool(disk=disk, fsync=True, max_disk=8192)
    for number in range(100):
        spool.append(number, b"x" * 100)
        spool.settle(spool.stream, [number])
    assert "allocate" in operations
    assert "sync" not in operations
