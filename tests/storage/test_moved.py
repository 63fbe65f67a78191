"""A `dir` whose batcher is named after a file, once the folder that holds them both has moved."""

import pytest

from forebay import Batcher, StorageError
from forebay.sinks import JSONLines, SQLite
from tests.storage.items import leave_behind, query


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").mkdir()
    return tmp_path / "old"


def leave_for(sink, folder):
    with Batcher(sink) as batcher:
        batcher.put({"n": 0})
    leave_behind(folder / "dir", [{"n": 1}], name=sink.name)


@pytest.mark.parametrize("still_there", [False, True])
def test_its_spool_is_replayed_into_the_same_table(old, still_there):
    leave_for(SQLite(old / "app.db", "events", create=True), old)
    new = old.rename(old.with_name("new"))
    if still_there:
        old.symlink_to(new)  # as with a second mount
    for other in SQLite(new / "app.db", "others"), JSONLines(new / "app.db" / "events"):
        with pytest.raises(StorageError, match="pass name="):
            Batcher(other, dir=new / "dir").start()
    with Batcher(SQLite(new / "app.db", "events"), dir=new / "dir") as batcher:
        batcher.put({"n": 2})
    assert query(new / "app.db", "SELECT n FROM events") == [0, 1, 2]


def test_its_spool_is_replayed_into_the_same_file(old):
    leave_for(JSONLines(old / "out.jsonl"), old)
    new = old.rename(old.with_name("new"))
    with Batcher(JSONLines(new / "out.jsonl"), dir=new / "dir"):
        pass
    assert len((new / "out.jsonl").read_text().splitlines()) == 2


def test_it_is_refused_if_the_database_did_not_come_along(old):
    leave_for(SQLite(old / "app.db", "events", create=True), old)
    new = old.rename(old.with_name("new"))
    (new / "app.db").unlink()
    with pytest.raises(StorageError, match="pass name="):
        Batcher(SQLite(new / "app.db", "events", create=True), dir=new / "dir").start()
