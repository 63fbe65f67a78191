"""The spool on the real disk."""

import errno
import itertools
import json
import os
import stat
import threading
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay.errors import StorageError
from forebay.model.ranges import Ranges, runs
from forebay.storage.codec import codec_name
from forebay.storage.manifest import check_of
from forebay.storage.spool.spool import SpoolFull
from tests.bytecodes import ctrl_c_at
from tests.storage.spools import fill, numbers, open_spool, payload, read_all, replay, replayed_numbers


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "dir"


def no_space(*args):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def leave(folder, records, **options):
    spool = open_spool(folder, **options)
    fill(spool, records)
    assert spool.close() == []
    return spool.stream


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 6))))
def test_ranges_agree_with_a_set(additions):
    ranges, model = Ranges(), set()
    for start, length in additions:
        ranges.add(start, start + length)
        model.update(range(start, start + length))
    for number in range(50):
        assert (number in ranges) == (number in model)
        assert ranges.first_missing(number) == next(n for n in itertools.count(number) if n not in model)
    assert ranges.edges == [edge for run in runs(sorted(model)) for edge in run]


def test_what_was_not_settled_comes_back_in_order(folder):
    spool = open_spool(folder)
    fill(spool, range(5000))
    spool.settle(spool.stream, range(5, 3000))
    spool.settle(spool.stream, [3001, 3003, 4999])
    spool.close()
    left = [0, 1, 2, 3, 4, 3000, 3002, *range(3004, 4999)]
    assert list(replay(folder).items()) == [((spool.stream, number), payload(number)) for number in left]


def test_reading_follows_the_writer_and_can_go_back(folder):
    spool = open_spool(folder)
    for start in range(0, 3000, 100):
        assert spool.read(spool.stream, start, 500) == []
        fill(spool, range(start, start + 100))
        assert spool.read(spool.stream, start, 1) == [(start, payload(start))]
    assert numbers(spool, spool.stream) == list(range(3000))
    spool.close()


def test_parts_are_adopted_oldest_first_once_and_never_from_the_living(folder):
    living = open_spool(folder)
    fill(living, range(3))
    streams = [leave(folder, range(count)) for count in (4, 2, 9)]
    heir, rival = open_spool(folder), open_spool(folder)
    assert heir.adopt() == list(zip(streams, (4, 2, 9), strict=True))
    assert (heir.adopt(), heir.peers, rival.adopt()) == ([], 2, [])
    heir.settle(streams[1], [0, 1])
    assert (heir.finished(), heir.finished()) == ([streams[1]], [])
    heir.settle(streams[0], range(4))
    assert heir.close() == [heir.stream, streams[0]]
    assert rival.adopt() == [(streams[2], 9)]
    rival.close()
    living.close()


@pytest.mark.parametrize("codecs", [[None], [None, json]])
def test_any_number_of_parts_is_held_with_a_few_descriptors(folder, codecs):
    streams = [leave(folder, range(2), codec=codecs[n % len(codecs)]) for n in range(40)]
    descriptors = len(os.listdir("/dev/fd"))
    for _ in range(2):  # The second heir finds the locks already joined.
        heir, rival = open_spool(folder), open_spool(folder)
        assert heir.adopt() == [(stream, 2) for stream in streams]
        assert len(os.listdir("/dev/fd")) <= descriptors + 8
        names = [heir.read(stream, 0, 1)[0][1].codec for stream in streams]
        assert names == [codec_name(codecs[n % len(codecs)]) for n in range(len(streams))]
        for stream in (done := streams[:10]):
            heir.settle(stream, [0, 1])
        assert (heir.finished(), rival.adopt()) == (done, [])
        del streams[:10]
        heir.close(), rival.close()
    assert len(replay(folder)) == 40


def test_floors_follow_the_lowest_unsettled_number(folder):
    spool = open_spool(folder)
    fill(spool, [0, 1, 2, 5, 6])
    seen = []
    for settled in ([1], [0], [2], [5, 6]):
        spool.settle(spool.stream, settled)
        seen.append(spool.floor(spool.stream))
    assert seen == [0, 2, 5, 7]
    spool.close()


def test_with_fsync_a_floor_waits_for_the_sync(folder):
    spool = open_spool(folder, fsync=True)
    fill(spool, range(10))
    spool.settle(spool.stream, range(10))
    assert spool.floor(spool.stream) == 0
    assert spool.sync() == 10
    assert spool.floor(spool.stream) == 10
    spool.close()


@pytest.mark.parametrize("max_disk", [200, 4096, 100_000])
def test_max_disk_bounds_the_files_and_settling_makes_room_again(folder, max_disk):
    spool, counter = open_spool(folder, max_disk=max_disk), itertools.count()
    for _ in range(3):
        with pytest.raises(SpoolFull) as full:
            fill(spool, counter, 100)
        assert full.value.error is None
        assert spool.size == sum(file.stat().st_size for file in folder.rglob("*.seg")) <= max_disk
        held = numbers(spool, spool.stream)
        assert 100 * len(held) >= max_disk / 2
        spool.settle(spool.stream, held)
        assert (spool.size, list(folder.rglob("*.seg"))) == (0, [])
    spool.close()


def test_every_size_either_fits_or_is_refused_for_good(folder):
    spool, refused = open_spool(folder, max_disk=1000), []
    for size in range(1100):
        try:
            spool.append(size, bytes(size))
        except ValueError as error:
            assert "raise max_disk" in str(error)
            refused.append(size)
        else:
            assert spool.read(spool.stream, 0, 9) == [(size, bytes(size))]
            spool.settle(spool.stream, [size])
    assert refused == list(range(refused[0], 1100))
    assert refused[0] > 850
    spool.close()


def test_an_item_larger_than_a_segment(folder):
    spool, big = open_spool(folder), os.urandom(3 * 2**20)
    for number, data in enumerate([b"before", big, b"after"]):
        spool.append(number, data)
    spool.close()
    assert list(replay(folder).values()) == [b"before", big, b"after"]


def test_short_writes_are_carried_on(folder, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, at: pwrite(descriptor, data[:3], at))
    spool = open_spool(folder)
    fill(spool, range(10))
    spool.settle(spool.stream, range(8))
    spool.close()
    assert replayed_numbers(folder) == [8, 9]


def test_a_start_on_a_full_disk_still_drains_and_later_appends(folder, monkeypatch):
    stream = leave(folder, range(2000))
    with monkeypatch.context() as full:
        for name in ("mkdir", "pwrite", "posix_fallocate"):
            full.setattr(os, name, no_space, raising=False)
        spool = open_spool(folder)
        with pytest.raises(SpoolFull) as refused:
            spool.append(0, b"no room")
        assert refused.value.error.errno == errno.ENOSPC
        assert spool.adopt() == [(stream, 2000)]
        spool.settle(stream, numbers(spool, stream))
        assert (spool.finished(), os.listdir(folder / "spool")) == ([stream], [])
    spool.append(1, b"room")
    spool.close()
    assert list(replay(folder).values()) == [b"room"]


def test_memory_does_not_grow_with_the_backlog(folder):
    spool = open_spool(folder)
    fill(spool, range(20_000))
    tracemalloc.start()
    fill(spool, range(20_000, 100_000))
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 20_000
    spool.close()


def test_threads_append_read_settle_and_sync_at_once(folder):
    lock, total, seen = threading.RLock(), 20_000, [[], [], []]
    spool = open_spool(folder, lock=lock, fsync=True, max_disk=2**18)

    def consume(lane):
        start = 0
        while start < total - 2:
            some = [n for n, data in spool.read(spool.stream, start, 90) if data == payload(n)]
            start = some[-1] + 1 if some else start
            seen[lane] += (mine := [number for number in some if number % 3 == lane])
            spool.settle(spool.stream, mine)
            if lane == 0:
                spool.sync()

    fill(spool, range(1))
    threads = [threading.Thread(target=consume, args=(lane,), daemon=True) for lane in range(3)]
    for thread in threads:
        thread.start()
    number = 1
    while number < total:
        try:
            spool.append(number, payload(number))
            number += 1
        except SpoolFull:
            os.sched_yield()
    for thread in threads:
        thread.join()
    assert sorted(itertools.chain(*seen, numbers(spool, spool.stream))) == list(range(total))
    spool.close()


@pytest.mark.parametrize(
    ("before", "stride"),
    [
        pytest.param(3, 1, id="inside a segment"),
        pytest.param(0, 7, id="first record, some bytecodes"),
        pytest.param(7, 7, id="new segment, some bytecodes"),
        pytest.param(0, 1, id="first record", marks=pytest.mark.slow),
        pytest.param(7, 1, id="new segment", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("discard", [False, True])
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_ctrl_c_at_any_bytecode_of_append_leaves_the_record_wholly_in_or_out(
    tmp_path, before, stride, discard, caplog
):
    for step in itertools.count(0, stride):
        folder = tmp_path / str(step)
        spool = open_spool(folder, max_disk=4096)
        fill(spool, range(before))
        if not ctrl_c_at(step, lambda: spool.append(10, payload(10))):  # noqa: B023
            break
        if discard:
            spool.discard(10)
        fill(spool, [11, 12])
        records = read_all(spool, spool.stream)
        without = [(number, payload(number)) for number in [*range(before), 11, 12]]
        assert records == without or (not discard and records == sorted([*without, (10, payload(10))]))
        spool.close()
        assert list(replay(folder).values()) == [data for _, data in records]
        assert not (discard and caplog.records)
    assert step > 50
    spool.close()


def test_a_discarded_record_that_a_sync_has_seen_is_not_replayed(folder):
    spool = open_spool(folder)
    fill(spool, range(3))
    spool.sync()
    spool.discard(2)
    spool.close()
    assert replayed_numbers(folder) == [0, 1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_abandons_leaves_the_parents_part_locked_and_whole(folder):
    spool = open_spool(folder)
    fill(spool, range(3))
    if (child := os.fork()) == 0:
        try:
            spool.abandon()
            spool.settle(spool.stream, range(3))
            spool.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert replay(folder) == {}
    spool.close()
    assert replayed_numbers(folder) == [0, 1, 2]


def test_a_closed_spool_holds_no_descriptor_and_does_nothing(folder):
    stream = leave(folder, range(3))
    descriptors = len(os.listdir("/dev/fd"))
    spool = open_spool(folder)
    spool.adopt()
    fill(spool, range(3))
    spool.close()
    assert len(os.listdir("/dev/fd")) <= descriptors
    spool.settle(stream, range(3))
    spool.discard(2)
    assert [spool.adopt(), spool.read(stream, 0, 9), spool.finished(), spool.close()] == [[]] * 4
    assert (spool.floor(stream), spool.sync()) == (0, 0)
    with pytest.raises(SpoolFull):
        spool.append(3, b"late")
    assert len(replay(folder)) == 6


def test_everything_is_private_whatever_the_umask(tmp_path):
    previous = os.umask(0)
    try:
        leave(tmp_path / "a" / "dir", range(3))
    finally:
        os.umask(previous)
    made = [tmp_path / "a" / "dir", *(tmp_path / "a" / "dir").rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in made} == {0o700, 0o600}
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o755


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
@pytest.mark.parametrize("inner", ["", "spool"])
def test_a_folder_that_others_can_write_is_refused(folder, inner, mode):
    leave(folder, range(1))
    (folder / inner).chmod(mode)
    with pytest.raises(StorageError, match="chmod go-w"):
        open_spool(folder)


def test_a_segment_that_others_can_write_is_left_alone_and_logged_once(folder, caplog):
    stream = leave(folder, range(1))
    (segment,) = folder.rglob("*.seg")
    segment.chmod(0o666)
    spool = open_spool(folder)
    assert spool.adopt() == spool.adopt() == []
    assert len(caplog.records) == 1
    segment.chmod(0o600)
    assert spool.adopt() == [(stream, 1)]
    spool.close()


def test_another_users_folder_is_refused(folder, monkeypatch):
    leave(folder, range(1))
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.raises(StorageError, match="belongs to another user"):
        open_spool(folder)


def test_another_name_is_refused_even_when_the_spool_is_empty(folder):
    open_spool(folder).close()
    with pytest.raises(StorageError, match="'events', not 'orders'"):
        open_spool(folder, name="orders")
    assert os.listdir(folder / "spool") == []


def test_a_newer_format_is_refused_untouched(folder):
    folder.mkdir(0o700)
    (folder / "forebay.json").write_text(
        json.dumps({"format": 4, "name": "events", "check": check_of("events", 4)})
    )
    with pytest.raises(StorageError, match="upgrade forebay"):
        open_spool(folder)
    assert os.listdir(folder) == ["forebay.json"]


def test_a_file_is_refused_as_dir(folder):
    folder.touch()
    with pytest.raises(StorageError, match="not a folder"):
        open_spool(folder)


def test_strangers_in_the_folder_are_left_alone(folder):
    leave(folder, range(2))
    (part,) = (folder / "spool").iterdir()
    strangers = [place / ".DS_Store" for place in (folder, folder / "spool", part)]
    for stranger in strangers:
        stranger.touch()
    spool = open_spool(folder)
    ((stream, _),) = spool.adopt()
    spool.settle(stream, [0, 1])
    assert spool.finished() == [stream]
    assert spool.adopt() == []
    assert all(stranger.exists() for stranger in strangers)
    spool.close()
