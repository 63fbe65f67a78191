import errno
import fcntl
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from forebay.errors import Broken, Refusal, Unavailable
from forebay.sinks import JSONLines, from_url
from forebay.testing import check_sink
from tests.sinks.trials import broken_until, rows, write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "events.jsonl"


def read(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()] if path.exists() else []


def python(code, *arguments):
    prelude = "import os, sys; from forebay.sinks import JSONLines; sink = JSONLines(sys.argv[1])\n"
    return subprocess.Popen([sys.executable, "-c", prelude + code, *map(str, arguments)])


def test_conforms(tmp_path):
    folder = tmp_path / "logs"
    folder.mkdir()

    @contextmanager
    def unmounted():
        folder.rename(tmp_path / "away")
        yield
        (tmp_path / "away").rename(folder)

    check_sink(lambda: JSONLines(folder / "a.jsonl"), lambda: read(folder / "a.jsonl"), outage=unmounted)


def test_values_keep_their_meaning_and_text_stays_readable(path):
    @dataclass
    class Event:
        at: datetime
        price: Decimal
        tags: dict

    odd = {"text": "é 日本 \u2028\u2029\x85 \\\u2028 \0", "big": 2**80}
    JSONLines(path)([Event(datetime(2024, 1, 2, tzinfo=UTC), Decimal("0.10"), {"a": [1, None]}), odd])
    event, same = read(path)
    assert (event["at"], event["tags"], same) == ("2024-01-02T00:00:00Z", {"a": [1, None]}, odd)
    assert "0.10" in path.read_text("utf-8") and "é 日本" in path.read_text("utf-8")


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"v": float("nan")},
        lambda: {1: "a", "1": "b"},
        lambda: {"v": 10**5000},
        lambda: {"v": nested(100_000)},
        lambda: {"v": object()},
        lambda: {"v": "\ud800"},
        lambda: "text",
    ],
    ids=["nan", "merged keys", "huge integer", "deep", "object", "surrogate", "not a row"],
)
def test_a_row_that_json_cannot_hold_costs_only_itself(path, make):
    first, bad, last = JSONLines(path)([{"id": 0}, make(), {"id": 1}])
    assert (first, type(bad), last, read(path)) == (None, Refusal, None, rows(2))


def test_threads_and_processes_never_mix_their_batches(path):
    code = """
from concurrent.futures import ThreadPoolExecutor
write = os.write
os.write = lambda fd, data: write(fd, data[:1000])  # so that only the lock keeps a batch together
def send(batch):
    sink([{"batch": [sys.argv[2], batch], "row": row, "pad": "x" * 700} for row in range(20)])
list(ThreadPoolExecutor(3).map(send, range(30)))
"""
    assert [child.wait(60) for child in [python(code, path, name) for name in "abc"]] == [0, 0, 0]
    found = read(path)
    assert [row["row"] for row in found] == list(range(20)) * 90
    assert len({tuple(row["batch"]) for row in found[::20]}) == 90
    assert all(row["batch"] == found[place - place % 20]["batch"] for place, row in enumerate(found))


def test_half_a_line_from_a_killed_writer_is_set_aside(path):
    survivor = JSONLines(path)
    survivor(rows(1))
    code = """
write = os.write
os.write = lambda fd, data: (write(fd, data[:14]), os.kill(os.getpid(), 9))
sink([{"id": 1}, {"id": 99}])
"""
    assert python(code, path).wait(60) == -signal.SIGKILL
    survivor(rows(1, first=2))
    assert read(path) == rows(3)
    assert path.with_suffix(".jsonl.torn").read_bytes() == b'{"id"\n'


@pytest.mark.parametrize("content", [b'{"id": 7}', b'\xef\xbb\xbf{"id": 7}', b'{"id": 7}\r', b"notes"])
def test_a_last_line_that_only_lacks_its_end_is_kept(path, content):
    path.write_bytes(content)
    JSONLines(path)(rows(1))
    assert path.read_bytes() == content + b'\n{"id":0}\n'


def test_a_short_write_is_taken_back(path):
    code = """
import resource
from forebay.errors import Broken, Refusal
sink([{"id": 0}])
resource.setrlimit(resource.RLIMIT_FSIZE, (25, 25))
try:
    sink([{"id": 1}, {"id": 2}])
except Broken:
    sys.exit(7)
"""
    assert python(code, path).wait(60) == 7
    assert path.read_bytes() == b'{"id":0}\n'


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EIO])
def test_a_failed_sync_is_rewritten_and_not_doubled(path, monkeypatch, number):
    fsync, failures = os.fsync, [OSError(number, os.strerror(number))]

    def fail_once(fd):
        if failures:
            raise failures.pop()
        fsync(fd)

    monkeypatch.setattr(os, "fsync", fail_once)
    stats, letters = write(JSONLines(path), rows(3))
    assert (stats.retries, letters, read(path)) == (1, [], rows(3))


def test_a_new_file_is_synced_with_its_folder(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_ino))
    JSONLines(path)(rows(1))
    JSONLines(path, fsync=False)(rows(1))
    assert synced == [path.stat().st_ino, path.parent.stat().st_ino]


def test_a_lock_that_is_never_released_times_out(path):
    with path.open("w") as holder, pytest.raises(Unavailable, match="locked"):
        fcntl.flock(holder, fcntl.LOCK_EX)
        JSONLines(path, timeout=0.05)(rows(1))


def test_a_rotated_file_is_started_anew(path):
    sink = JSONLines(path)
    sink(rows(1))
    old = path.rename(path.with_suffix(".1"))
    sink(rows(1, first=1))
    assert (read(old), read(path)) == (rows(1), rows(1, first=1))


def test_a_missing_folder_is_broken_until_it_is_made(tmp_path):
    path = tmp_path / "logs/events.jsonl"
    assert "create its folder" in broken_until(path.parent.mkdir, JSONLines(path), rows(3))
    assert read(path) == rows(3)


def test_a_pipe_is_refused_without_blocking(path):
    os.mkfifo(path)
    with pytest.raises(Broken, match="not a regular file"):
        JSONLines(path)(rows(1))


def test_a_relative_path_does_not_follow_a_change_of_folder(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    sink = JSONLines(path.name)
    (path.parent / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    sink(rows(1))
    assert (read(path), sink.name) == (rows(1), from_url(path.as_uri()).name)
