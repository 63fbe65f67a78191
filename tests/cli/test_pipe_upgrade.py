"""Bookmarks that earlier releases wrote resume with no row doubled or skipped."""

import gzip
import os
import shutil
from pathlib import Path

import pytest

from forebay import DeadLetters
from tests.cli.piping import append, ids, lines, load, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def unpack(version):
    """That release wrote the sample, and was killed in killed.jsonl. Only the folder's name was changed."""
    shutil.copytree(Path(__file__).parent / "samples" / version, ".", dirs_exist_ok=True)
    os.chmod("state", 0o700)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_files_that_were_finished_torn_rotated_and_killed_midway(version):
    unpack(version)
    before = set(ids())
    append(lines([10]), "done.jsonl")
    append("5}\n", "torn.jsonl")
    write(gzip.compress(lines([6, 7, 8]).encode()), "app.log.1.gz")
    os.utime("app.log.1.gz", (2**32, 2**32))
    write(lines([9]), "app.log")
    for _ in range(2):
        load("done.jsonl", "torn.jsonl", "app.log", "killed.jsonl", "--name", "events")
        assert sorted(id for id in ids() if id < 100) == [1, 2, 3, 4, 6, 7, 8, 9, 10, *range(20, 40), 55]
    assert (20 in before, 39 in before, len(DeadLetters("state"))) == (True, False, 0)


def test_what_version_2_skipped_as_copies_stays_skipped_until_it_is_reloaded():
    """It skipped feb.csv, mar.csv and start.csv as copies, and resumed grown.csv after an append."""
    unpack("v2")
    before = ids()
    assert sorted(id for id in before if id >= 100) == [100, 200, 201, 202, 300, 301, 400, 401]
    load("folder", "--name", "events")
    assert ids() == before
    append("101\n", "folder/feb.csv")
    append("102\n", "folder/jan.csv")
    append("203\n", "folder/grown.csv")
    load("folder", "--name", "events", "--reload", "folder/mar.csv")
    assert sorted(ids()[len(before) :]) == [100, 101, 102, 203]
    os.rename("folder/array.json", "folder/moved.json")
    write("id\n299\n", "folder/grown.csv")
    load("folder/moved.json", "--name", "events")
    assert "--reload" in load("folder", "--name", "events", status=1)
    assert len(ids()) == len(before) + 4
