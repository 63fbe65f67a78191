"""What `Files` and `JSONLines` leave on disk after a power cut or a kill."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import pytest

from forebay.sinks import Files, JSONLines
from tests import needs
from tests.sinks.trials import rows

fsspec = needs.module("fsspec")

KILLED_BEFORE_THE_RENAME = """
import os, signal, sys
from forebay import Batch
from forebay.sinks import Files

os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
Files(sys.argv[1])(Batch([{"id": 0}], key="earlier"))
"""
TEMPORARY = f".{'a' * 8}-{0:012}-{'b' * 20}.jsonl.gz.{'c' * 8}.tmp"


def hidden(folder):
    return sorted(path.name for path in folder.rglob(".*"))


@pytest.mark.parametrize("supported", [True, False])
@pytest.mark.parametrize("kind", [Files, JSONLines])
def test_on_macos_the_data_is_flushed_from_the_drives_cache(tmp_path, monkeypatch, kind, supported):
    synced = {"fully": [], "plainly": []}

    def control(descriptor, command):
        assert command == fcntl.F_FULLFSYNC
        if not supported:
            raise OSError(errno.ENOTSUP, "a network share")
        synced["fully"].append(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced["plainly"].append(os.fstat(descriptor).st_ino))
    kind(tmp_path / "out")(rows(1))
    (file,) = filter(os.path.isfile, tmp_path.rglob("*"))
    assert file.stat().st_ino in synced["fully" if supported else "plainly"]


def test_what_a_killed_writer_left_is_deleted_by_the_next_one_in_any_folder(tmp_path):
    template = f"{tmp_path}/{{date}}/{{key}}"
    killed = subprocess.run([sys.executable, "-c", KILLED_BEFORE_THE_RENAME, template])
    assert (killed.returncode, len(hidden(tmp_path))) == (-signal.SIGKILL, 1)
    Files(template)(rows(1))
    assert hidden(tmp_path) == []


def test_the_file_of_a_living_writer_is_left_alone(tmp_path, monkeypatch):
    replace = os.replace

    def let_another_writer_start(*paths):
        monkeypatch.setattr(os, "replace", replace)
        Files(tmp_path)(rows(1))
        replace(*paths)

    monkeypatch.setattr(os, "replace", let_another_writer_start)
    Files(tmp_path)(rows(2))
    assert len(list(tmp_path.glob("*.gz"))) == 2


def test_other_programs_files_and_one_that_was_only_just_made_are_left_alone(tmp_path):
    others = [".notes.jsonl.gz.12345678.tmp", ".x.tmp"]
    for name in others:
        (tmp_path / name).write_text("theirs")
    (tmp_path / TEMPORARY).touch()
    Files(tmp_path)(rows(1))
    assert hidden(tmp_path) == sorted([*others, TEMPORARY])


def test_on_a_remote_store_a_temporary_file_is_deleted_once_it_is_an_hour_old(tmp_path, monkeypatch):
    store, sink = fsspec.filesystem("memory"), Files(f"memory://{tmp_path}")
    store.pipe_file(f"{tmp_path}/{TEMPORARY}", b"half")
    sink(rows(1))
    assert store.exists(f"{tmp_path}/{TEMPORARY}")
    later = Mock(time=lambda: time.time() + 3601, monotonic=lambda: time.monotonic() + 3601)
    for module in "sink", "store":
        monkeypatch.setattr(f"forebay.sinks.files.{module}.time", later)
    sink(rows(1))
    assert not store.exists(f"{tmp_path}/{TEMPORARY}")
