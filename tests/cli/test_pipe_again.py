"""`forebay pipe --dir` when its bookmark is behind its dead letters, or its folder has moved."""

import os
import shlex
import shutil

import pytest

from forebay import DeadLetters
from forebay.sinks import SQLite
from forebay.sources.files.loader import Loader
from tests.cli.piping import DB, append, ids, lines, load, pipe, query, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def run(status=0):
    result = pipe("in.jsonl", *DB, "--dir", "state")
    assert result.exit_code == status, result.stderr
    return result.stderr


@pytest.mark.parametrize("retry_first", [False, True])
def test_a_line_that_is_read_again_after_it_became_a_letter_is_written_once(retry_first, monkeypatch):
    def retry():
        assert DeadLetters("state").retry(SQLite("events.db", "events")).written == 1

    query("CREATE TABLE events (id)")
    query("CREATE TRIGGER no BEFORE INSERT ON events WHEN new.id = 2 BEGIN SELECT raise(ABORT, 'no'); END")
    write(lines([1, 2, 3]))
    with monkeypatch.context() as patch:
        patch.setattr(
            Loader, "save_progress", lambda self, written: None
        )  # killed before it saved its progress
        run(status=3)
    query("DROP TRIGGER no")
    if retry_first:
        retry()
    assert ("dead letters already" in run()) != retry_first
    if not retry_first:
        query("DROP TABLE forebay_ledger")  # as good as pruned
        retry()
    assert sorted(ids()) == [1, 2, 3]


@pytest.mark.parametrize("remade", [False, True])
def test_a_deleted_database_is_refused_until_it_is_loaded_from_the_start(remade):
    write(lines([1]))
    write(lines([2]), "other.jsonl")
    load("in.jsonl", "other.jsonl")
    os.remove("events.db")
    if remade:
        query("CREATE TABLE events (id)")
    assert "deleted or replaced" in run(status=1)
    load("in.jsonl", "--from-start")
    load("other.jsonl")
    assert ids() == [1, 2]


def project(monkeypatch):
    """Pipe two lines in the folder `old`, which holds the file, the database and the dir."""
    os.mkdir("old")
    with monkeypatch.context() as patch:
        patch.chdir("old")
        write(lines([1, 2]))
        run()
        append(lines([3]))


def to_another_disk(old, new):
    shutil.copytree(old, new)
    shutil.rmtree(old)


@pytest.mark.parametrize("move", [os.rename, to_another_disk])
def test_a_folder_that_has_moved_whole_is_resumed(move, monkeypatch, tmp_path):
    project(monkeypatch)
    for id, (old, new) in enumerate([("old", "new"), ("new", "newer")], 4):
        move(tmp_path / old, tmp_path / new)
        monkeypatch.chdir(tmp_path / new)
        append(lines([id]))
        assert "Resumed" in run()
    assert ids() == [1, 2, 3, 4, 5]


def test_a_copy_is_refused_with_a_flag_that_resumes_it(monkeypatch):
    project(monkeypatch)
    monkeypatch.chdir(shutil.copytree("old", "new"))
    flag = shlex.split(run(status=1).rpartition("pass ")[2])
    assert pipe("in.jsonl", *DB, "--dir", "state", *flag).exit_code == 0
    assert ids() == [1, 2, 3]


def test_a_dir_that_has_moved_beside_another_database_is_refused(monkeypatch):
    project(monkeypatch)
    os.mkdir("new")
    os.rename("old/state", "new/state")
    monkeypatch.chdir("new")
    query("CREATE TABLE events (id)")
    append(lines([4]))
    assert "belongs to" in run(status=1)
    assert ids() == []
