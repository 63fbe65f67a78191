"""Damage at every offset of a segment costs the records it touches, and is reported once."""

import os

import pytest

from forebay.errors import StorageError
from forebay.storage import layout
from forebay.storage.disk import Disk
from forebay.storage.frames import END, FRAME, Damage, Shape
from tests.storage.fake_disk import FakeDisk
from tests.storage.spools import fill, numbers, open_spool, payload, replay, replayed_numbers

RECORDS, SIZE = 6, 40


class Sample:
    """One segment of a killed process."""

    def __init__(self):
        self.disk = FakeDisk()
        fill(open_spool(disk=self.disk, max_disk=4096), range(RECORDS), SIZE)
        (self.path,) = segments(self.disk)
        self.data = self.disk.read(self.path)
        body, step = Shape.parse(self.path.rpartition("/")[2]).body, FRAME.size + SIZE
        self.spans = [slice(body + n * step, body + (n + 1) * step) for n in range(RECORDS)]
        assert self.data[self.spans[-1].stop :].rstrip(b"\0") == END

    def check(self, damaged, caplog):
        disk = self.disk.after_kill()
        disk.node(self.path).data[:] = damaged
        intact = [n for n, span in enumerate(self.spans) if damaged[span] == self.data[span]]
        caplog.clear()
        assert list(replay(disk=disk).values()) == [payload(n, SIZE) for n in intact]
        assert bool(caplog.records) == bool(aside(disk)) == (damaged != self.data)
        caplog.clear()
        assert replayed_numbers(disk=disk) == intact
        assert not caplog.records


def segments(disk):
    return [file for file in disk.files() if file.endswith(".seg")]


def aside(disk):
    return [disk.read(file) for file in disk.files() if "/damaged/" in file]


def flip(mask):
    return lambda data, at: data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :]


HARM = {
    "truncated": lambda data, at: data[:at],
    "zero-filled to the end": lambda data, at: data[:at].ljust(len(data), b"\0"),
    "zero-filled from the start": lambda data, at: data[at:].rjust(len(data), b"\0"),
    "a zero-filled sector": lambda data, at: (data[:at] + bytes(64) + data[at + 64 :])[: len(data)],
    "a flipped bit": flip(0x01),
    "a flipped byte": flip(0xFF),
    "a byte that is half of a mark": flip(0xA5),
}


@pytest.mark.parametrize("harm", HARM)
def test_at_every_offset_intact_records_survive_and_the_damage_is_reported_once(harm, caplog):
    sample = Sample()
    for offset in range(len(sample.data)):
        sample.check(HARM[harm](sample.data, offset), caplog)


def test_a_damaged_record_is_kept_aside_with_its_bytes_and_stays_out_of_the_log(caplog):
    sample = Sample()
    damaged = flip(0xFF)(sample.data, sample.spans[2].start + 13)  # its length
    sample.disk.node(sample.path).data[:] = damaged
    disk = sample.disk.after_kill()
    assert replayed_numbers(disk=disk) == [0, 1, 3, 4, 5]
    assert aside(disk) == [damaged[sample.spans[2]]]
    assert "/dir/damaged/" in caplog.text
    assert payload(2).decode() not in caplog.text


def test_a_ruined_segment_does_not_cost_its_neighbours(caplog):
    disk = FakeDisk()
    fill(open_spool(disk=disk, max_disk=4096), range(21))
    _, middle, _ = segments(disk)
    disk.node(middle).data[:] = b"\x99" * 512
    disk = disk.after_kill()
    assert replayed_numbers(disk=disk) == [*range(7), *range(14, 21)]
    assert b"".join(aside(disk)) == b"\x99" * 512
    caplog.clear()
    assert len(replay(disk=disk)) == 14
    assert not caplog.records


def test_scattered_damage_does_not_flood_the_log(caplog):
    disk = FakeDisk()
    fill(open_spool(disk=disk), range(100))
    data = disk.node(segments(disk)[0]).data
    for number in range(10, 100, 2):
        data[data.index(payload(number))] ^= 1
    assert replayed_numbers(disk=disk.after_kill()) == [*range(10), *range(11, 100, 2)]
    assert len(caplog.records) == 1


def test_an_item_that_holds_a_spool_cannot_pose_as_records():
    inner, disk = Sample(), FakeDisk()
    spool = open_spool(disk=disk)
    spool.append(0, inner.data)
    spool.append(9, b"after")
    data = disk.node(segments(disk)[0]).data
    data[data.index(inner.data) - 1] ^= 1
    assert list(replay(disk=disk.after_kill()).values()) == [b"after"]


@pytest.mark.parametrize("harm", ["flip", "delete"])
def test_damage_to_a_live_spill_is_skipped_and_reported_and_the_space_comes_back(harm, caplog):
    disk = FakeDisk()
    spool = open_spool(disk=disk, max_disk=4096)
    fill(spool, range(14))
    first = segments(disk)[0]
    if harm == "flip":
        data = disk.node(first).data
        data[data.index(payload(3))] ^= 1
    else:
        disk.remove(first)
    left = numbers(spool, spool.stream)
    assert left == ([0, 1, 2, *range(4, 14)] if harm == "flip" else list(range(7, 14)))
    assert len(caplog.records) == 1
    spool.settle(spool.stream, left)
    assert spool.size == 0


def test_damage_is_reported_even_if_there_is_no_room_to_keep_it(caplog):
    sample = Sample()
    sample.disk.node(sample.path).data[sample.spans[0].start] ^= 1
    disk = sample.disk.after_kill()
    disk.fails = lambda operation: operation != "remove" and operation != "sync"
    assert replayed_numbers(disk=disk) == [1, 2, 3, 4, 5]
    assert "could not be kept aside" in caplog.text


def test_damage_anywhere_in_the_name_file_stops_no_start_and_lets_no_stranger_in():
    sample = Sample()
    sound = sample.disk.read("/dir/forebay.json")
    for offset in range(len(sound)):
        for harm in ("truncated", "a flipped bit", "a flipped byte"):
            disk = sample.disk.after_kill()
            disk.node("/dir/forebay.json").data[:] = HARM[harm](sound, offset)
            with pytest.raises(StorageError):
                open_spool(disk=disk, name="other")
            assert len(replay(disk=disk)) == RECORDS


@pytest.mark.parametrize(("bound", "value"), [("MOST_DAMAGED_FILES", 3), ("MOST_DAMAGED_BYTES", 350)])
def test_the_oldest_copies_of_damage_make_way_for_new_ones(tmp_path, monkeypatch, bound, value):
    monkeypatch.setattr(layout, bound, value)
    place = layout.Layout(Disk(), str(tmp_path))
    (tmp_path / "damaged").mkdir(0o700)
    (notes := tmp_path / "damaged" / "notes.txt").write_text("the user's own" * 100)
    os.utime(notes, (0, 0))
    for n in range(1, 7):
        part = layout.PartName(0, f"{9 - n:032}", "0" * 16)
        place.keep_aside(part, Shape.new(0, 512), Damage(0, "damage", bytes([n]) * 100))
        (copy,) = (tmp_path / "damaged").glob(f"{part.stream}-*")
        os.utime(copy, (n, n))
    assert sorted(file.read_bytes()[0] for file in (tmp_path / "damaged").glob("*.bin")) == [4, 5, 6]
    assert notes.exists()


def test_damage_larger_than_the_bound_is_kept_in_part(monkeypatch, caplog):
    monkeypatch.setattr(layout, "MOST_DAMAGED_BYTES", 10)
    layout.Layout(disk := FakeDisk(), "").keep_aside(
        layout.PartName(0, "0" * 32, "0" * 16), Shape.new(0, 512), Damage(0, "damage", b"x" * 11)
    )
    assert aside(disk) == [b"x" * 10]
    assert "its first 10 bytes" in caplog.text
