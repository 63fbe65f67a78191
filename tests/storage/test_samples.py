"""Files that earlier releases wrote. Every later release must read them: never write them again."""

import json
import logging
import shutil
from pathlib import Path

import pytest

from forebay import Batcher, DeadLetters, StorageError
from forebay.integrations.logging import BatchingHandler
from forebay.sinks import HTTP, SQLite
from forebay.storage.letters.store import home
from forebay.storage.spool.survey import Survey
from tests.cli.test_dead import run
from tests.servers.process import wait_until
from tests.storage.items import RICH, letter, query

STREAM = "0123456789abcdef0123456789abcdef"


SECRET = "s3cret"
URL = f"http://127.0.0.1:41637/hooks/{SECRET}"


class Hook(HTTP):
    """Has the names of the sink that made the sample, and connects to nothing."""

    def __init__(self, url=URL):
        super().__init__(url)
        self.rows = []

    def __call__(self, batch):
        self.rows += batch


HOOK = Hook()


def copy(name, to):
    folder = shutil.copytree(Path(__file__).parent / "samples" / name, to, dirs_exist_ok=True)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o700 if path.is_dir() else 0o600)  # git keeps no permissions
    return folder


def showing_secret(folder):
    paths = folder.rglob("*")
    return [
        each
        for each in paths
        if SECRET in each.name or (each.is_file() and SECRET.encode() in each.read_bytes())
    ]


@pytest.fixture
def sample(tmp_path):
    return copy("v1", tmp_path / "v1")


def test_a_version_1_spool_is_replayed(sample):
    (part,) = Survey(sample).parts()
    assert (part.segments, part.pending, part.codec, part.damage) == (2, 9, "pickle", [])
    batches = []
    with Batcher(batches.append, dir=sample, name="events"):
        pass
    left = [2, 3, 4, 6, 7, 8, 9, 12]
    assert [item for batch in batches for item in batch] == [*({"n": n} for n in left), RICH]
    assert [each for batch in batches for each in batch.identities()] == [(STREAM, n) for n in (*left, 13)]


def test_version_1_dead_letters_are_read_and_retried(sample):
    store, written = DeadLetters(sample), []
    assert [(each.id, each.item, each.cause, each.replayable, each.origin) for each in store] == [
        (1, RICH, "bad_item", True, None),
        (2, {"n": 1}, "gave_up", True, None),
        (3, '{"cut": "sho', "bad_item", False, "events.jsonl:350"),
        (4, b"\xff\xfe", "bad_item", False, "events.jsonl:351"),
        (5, "<a socket>", "shutdown", False, None),
    ]
    assert store.pins() == {STREAM: 1}
    assert store.retry(written.extend).written == 2
    assert written == [RICH, {"n": 1}]


def test_a_version_1_store_is_migrated_only_when_a_letter_is_added(sample):
    store, file = DeadLetters(sample), sample / "dead-letters.sqlite3"
    before = list(store), list(store.previews())
    assert (store.destination(), query(file, "PRAGMA user_version")) == (None, [1])
    store.add([letter(RICH)])
    assert query(file, "PRAGMA user_version") == [3]
    assert (list(store)[:-1], list(store.previews())[:-1]) == before
    assert list(store)[-1].item == RICH


def test_a_migrated_dir_keeps_its_items_through_further_restarts(sample):
    for _ in range(2):
        batcher = Batcher(lambda batch: 1 / 0, dir=sample, name="events", max_wait=60)
        batcher.start()
        assert batcher.close(timeout=0).recovered == 9
        wait_until(lambda: not any(part.live for part in Survey(sample).parts()))
    assert json.loads((sample / "forebay.json").read_text())["format"] == 3


@pytest.mark.parametrize("manifest", ["intact", "lost"])
@pytest.mark.parametrize("version", [1, 2])
def test_an_app_that_was_killed_after_a_commit_carries_on_with_each_row_once(tmp_path, version, manifest):
    app = copy(f"v{version}-app", tmp_path / "app")
    folder, database = app / "dir", app / "app.db"
    assert query(database, "SELECT n FROM events") == [1, 3, 4, 5, 6]
    assert [part.pending for part in Survey(folder).parts()] == [6]
    if manifest == "lost":
        (folder / "forebay.json").unlink()
    name = "sqlite:///srv/app/app.db/events" if manifest == "lost" else None
    for new in (10, -11):
        with Batcher(SQLite(database, "events"), dir=folder, name=name) as batcher:
            batcher.put({"n": new})
    assert query(database, "SELECT n FROM events") == [1, *range(3, 11)]
    assert [(each.id, each.item) for each in DeadLetters(folder)] == [(1, {"n": -2}), (2, {"n": -11})]
    assert json.loads((folder / "forebay.json").read_text())["format"] == 3
    assert (query(folder / "dead-letters.sqlite3", "PRAGMA user_version"), Survey(folder).parts()) == (
        [3],
        [],
    )


@pytest.mark.parametrize("migrated", [False, True])
@pytest.mark.parametrize("version", [1, 2])
def test_letters_that_name_no_program_are_found_and_retried(forebay_home, version, migrated):
    store, saved = DeadLetters(copy(f"v{version}-app/home", forebay_home) / "save"), []

    def save(batch):
        saved.extend(batch)

    if migrated:
        store.remember_destination()
    assert store.table.version() == (3 if migrated else version)
    assert (Batcher(save).stored_dead_letters(), store.count(program="/srv/app/app.py")) == (1, 0)
    assert (store.retry(save).written, saved, len(store)) == (1, [{"n": 0}], 0)


def test_an_export_leaves_out_what_version_1_kept_only_as_a_repr(tmp_path):
    result = run("dead", "export", str(copy("v1-reprs", tmp_path / "dir")), status=1)
    assert result.stdout == '{"n":"f(x)"}\n'
    assert "3 dead letters could not be exported" in result.stderr


def test_the_dir_of_a_renamed_sink_resumes_and_loses_its_secret(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    folder, sink = copy("v1-http/dir", tmp_path / "dir"), Hook()
    assert len(showing_secret(folder)) == 3
    assert SECRET not in run("spool", "info", str(folder)).output
    with pytest.raises(StorageError) as refusal:
        Batcher(Hook(URL + "2"), dir=folder).start()
    assert SECRET not in str(refusal.value)
    for new in ({"n": 3}, {"n": 4}):
        with Batcher(sink, dir=folder) as batcher:
            batcher.put(new)
    assert sink.rows == [{"n": n} for n in (1, 2, 3, 4)]
    [dead] = DeadLetters(folder)
    assert (dead.item, sink.name in dead.error) == ({"bad": 2}, True)
    assert (showing_secret(folder), SECRET in caplog.text) == ([], False)


def test_a_log_handler_on_a_renamed_sink_resumes_and_loses_its_secret(tmp_path, forebay_home):
    folder, sink = copy("v1-log/dir", tmp_path / "dir"), Hook()
    copy("v1-log/home", forebay_home)
    assert SECRET not in run("spool", "info", str(folder)).output
    handler = BatchingHandler(sink, dir=folder)
    handler.batcher.start()
    handler.close()
    assert [row["message"] for row in sink.rows] == ["one", "two"]
    assert [len(DeadLetters(each)) for each in (folder, home(handler.batcher.name))] == [1, 1]
    assert showing_secret(folder) == showing_secret(forebay_home) == []


def test_a_batcher_with_a_name_of_its_own_erases_its_sinks_secret_from_old_letters(forebay_home):
    folder = next(copy("v1-http/home", forebay_home).iterdir()).rename(home("events"))
    assert showing_secret(folder)
    with Batcher(Hook(), name="events"):
        pass
    assert (len(DeadLetters(folder)), showing_secret(folder)) == (1, [])


def test_drain_takes_over_the_dir_of_a_renamed_sink(tmp_path):
    folder = copy("v1-http/dir", tmp_path / "dir")
    result = run("spool", "drain", str(folder), "--to", f"{__name__}:HOOK")
    assert (HOOK.rows, showing_secret(folder), SECRET in result.output) == ([{"n": 1}, {"n": 2}], [], False)


@pytest.mark.parametrize("newer", [[], [{"bad": 3}]])
def test_the_letters_of_a_renamed_sink_move_to_its_new_folder(forebay_home, newer):
    copy("v1-http/home", forebay_home)
    sink = Hook()
    store = DeadLetters(home(sink.name))
    store.add([letter(item) for item in newer])
    with Batcher(sink):
        pass
    assert [each.item for each in store] == [*newer, {"bad": 1}]
    assert (list(forebay_home.iterdir()), showing_secret(forebay_home)) == ([store.path], [])


def test_the_letters_of_a_renamed_sink_can_be_retried_where_they_are(forebay_home):
    copy("v1-http/home", forebay_home)
    store, sink = DeadLetters(next(forebay_home.iterdir())), Hook()
    assert (store.retry(sink).written, sink.rows) == (1, [{"bad": 1}])
    assert [len(DeadLetters(folder)) for folder in forebay_home.iterdir()] == [0]
