"""`forebay pipe --dir` when its bookmark is behind its dead letters, or its folder has moved."""


import pytest

from forebay import DeadLetters
from forebay.sinks import SQLite
from forebay.sources.files.file import FileSource
from tests.cli.piping import DB, ids, lines, pipe, query, write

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
        patch.setattr(FileSource, "tend", lambda self: None)  # killed before it saved its progress
        run(status=3)
    query("DROP TRIGGER no")
    if retry_first:
        retry()
    assert ("dead letters already" in run()) != retry_first
    if not retry_first:
        query("DROP TABLE forebay_ledger")  # as good as pruned
        retry()
    assert sorted(ids()) == [1, 2, 3]
