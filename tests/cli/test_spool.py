import json
import pickle
import sys
from pathlib import Path

import pytest

from forebay import Batcher, DeadLetters
from forebay.errors import Refusal
from forebay.model.deadlines import DEADLINES
from tests.cli.test_dead import TO_SQLITE, down, run
from tests.storage.items import REVERSED, Tripwire, leave_behind, letter, query
from tests.storage.spools import open_spool

pytestmark = pytest.mark.usefixtures("in_tmp_path")

ROWS = [{"n": n} for n in range(10)]


def refuse(batch):
    raise Refusal("a column is missing", code="42703")


def contents():
    return {path: path.read_bytes() for path in Path("dir").rglob("*") if path.is_file()}


def test_info_counts_ended_and_running_parts_and_changes_nothing(tmp_path):
    leave_behind("dir", [*ROWS, Tripwire(tmp_path / "tripped")])
    DeadLetters("dir").add([letter(1)])
    running = open_spool("dir")
    running.append(0, b"x")
    before = contents()
    info = json.loads(run("spool", "info", "dir", "--json").stdout)
    assert (info["name"], info["pending"], info["dead_letters"]) == ("events", 12, 1)
    assert [(part["live"], part["pending"]) for part in info["parts"]] == [(False, 11), (True, 1)]
    assert "events: 12 items pending" in run("spool", "info", "dir").stdout
    assert "no damage" in run("spool", "verify", "dir").stdout
    assert contents() == before
    assert not (tmp_path / "tripped").exists()
    running.close()


def test_verify_names_damage_and_drain_writes_the_rest():
    leave_behind("dir", ROWS)
    (segment,) = Path("dir").rglob("*.seg")
    segment.write_bytes(segment.read_bytes().replace(pickle.dumps(ROWS[4], 5), pickle.dumps({"n": 44}, 5)))
    before = contents()
    assert f"{segment}: a damaged record" in run("spool", "verify", "dir", status=1).stdout
    report = json.loads(run("spool", "verify", "dir", "--json", status=1).stdout)
    assert (report["ok"], report["pending"], len(report["damage"]), contents()) == (False, 9, 1, before)
    assert "damaged" in run("spool", "drain", "dir", *TO_SQLITE).stderr
    assert query("app.db", "SELECT n FROM events") == [0, 1, 2, 3, 5, 6, 7, 8, 9]
    assert "kept aside earlier" in run("spool", "verify", "dir").stdout
    assert "kept aside earlier" in run("spool", "info", "dir").stderr


def test_info_shows_the_spool_beside_a_damaged_dead_letter_store():
    leave_behind("dir", ROWS)
    Path("dir/dead-letters.sqlite3").write_bytes(b"junk" * 1000)
    shown = run("spool", "info", "dir", "--json")
    info = json.loads(shown.stdout)
    assert (info["pending"], info["dead_letters"]) == (10, None)
    assert "not a database" in shown.stderr
    assert "10 items pending" in run("spool", "info", "dir").stdout


@pytest.mark.parametrize("codec", [None, json])
def test_drain_writes_everything_once_with_the_stored_codec(codec):
    leave_behind("dir", ROWS, codec)
    for written in (10, 0):
        assert json.loads(run("spool", "drain", "dir", "--json", *TO_SQLITE).stdout)["written"] == written
    assert query("app.db", "SELECT n FROM events") == list(range(10))
    assert not list(Path("dir/spool").iterdir())


@pytest.mark.parametrize("codecs", [[REVERSED], [None, json]], ids=["an instance", "two codecs"])
def test_drain_does_not_guess_at_a_codec(codecs):
    for codec in codecs:
        leave_behind("dir", ["abc"], codec)
    before = contents()
    assert "--codec" in run("spool", "drain", "dir", *TO_SQLITE, status=1).stderr
    assert contents() == before


def test_drain_outlasts_the_capacity_and_keeps_the_order_of_runs():
    leave_behind("dir", [{"n": n} for n in range(12_000)])
    leave_behind("dir", [{"n": n} for n in range(12_000, 25_000)])
    run("spool", "drain", "dir", *TO_SQLITE)
    assert query("app.db", "SELECT n FROM events") == list(range(25_000))


def test_drain_refuses_a_path_that_needs_the_batchers_key():
    leave_behind("dir", ROWS)
    assert "{key}" in run("spool", "drain", "dir", "--to", "files:///out/{key}", status=2).stderr
    assert not Path("out").exists()


def test_drain_never_gives_a_function_batches_that_mix_keys(monkeypatch):
    Path("keyed_sink.py").write_text(
        "batches = []\nclass Shards:\n    def save(self, batch): batches.append((batch.key, [*batch]))\n"
        "shards = Shards()"
    )
    Path("keyed_app.py").write_text(
        "import forebay\nfrom keyed_sink import shards\n"
        "events = forebay.Batcher(shards.save, key=lambda n: n % 2, handle_sigterm=False)"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    batcher = Batcher(down, dir="dir", key=lambda n: n % 2)
    batcher.put_many(range(4))
    batcher.close(timeout=0)
    assert "mix keys" in run("spool", "drain", "dir", "--to", "keyed_sink:shards.save", status=2).stderr
    run("spool", "drain", "dir", "--to", "keyed_app:shards.save")
    assert sorted(sys.modules["keyed_sink"].batches) == [(0, [0, 2]), (1, [1, 3])]


def test_a_built_in_sink_needs_no_key():
    batcher = Batcher(down, dir="dir", key=len)
    batcher.put_many(ROWS)
    batcher.close(timeout=0)
    run("spool", "drain", "dir", *TO_SQLITE)
    assert query("app.db", "SELECT n FROM events") == list(range(10))


def test_drain_with_bad_rows_exits_3():
    leave_behind("dir", [{"n": 1}, "not a row"])
    assert "1 written, 1 dead letter" in run("spool", "drain", "dir", *TO_SQLITE, status=3).stderr


def test_drain_into_an_outage_fails_and_keeps_the_items(monkeypatch):
    monkeypatch.setattr(DEADLINES, "failing_sink", 0.2)
    leave_behind("dir", ROWS)
    assert "refused" in run("spool", "drain", "dir", "--to", "tests.cli.test_dead:down", status=1).stderr
    assert json.loads(run("spool", "info", "dir", "--json").stdout)["pending"] == 10


def test_drain_refuses_a_dir_that_others_can_write(tmp_path):
    leave_behind("dir", [Tripwire(tmp_path / "tripped")])
    Path("dir").chmod(0o777)
    assert "chmod go-w" in run("spool", "drain", "dir", *TO_SQLITE, status=1).stderr
    assert not (tmp_path / "tripped").exists()


@pytest.mark.parametrize("words", [["info"], ["verify"], ["drain", *TO_SQLITE]])
def test_a_folder_with_no_spool_is_named_and_left_alone(words, tmp_path):
    assert "holds no spool" in run("spool", words[0], ".", *words[1:], status=1).stderr
    assert not list(tmp_path.iterdir())


def test_codec_pickle_overrides_a_damaged_codec_name():
    leave_behind("dir", ROWS)
    next(Path("dir").rglob("lock")).write_text("pickld")
    assert "--codec" in run("spool", "drain", "dir", *TO_SQLITE, status=1).stderr
    run("spool", "drain", "dir", *TO_SQLITE, "--codec", "pickle")
    assert query("app.db", "SELECT n FROM events") == list(range(10))


def test_drain_holds_rows_that_are_all_refused_unless_told_to_keep_going(monkeypatch):
    monkeypatch.setattr(DEADLINES, "failing_sink", 0.2)
    leave_behind("dir", [{"n": n} for n in range(150)])
    drain = ["spool", "drain", "dir", "--to", f"{__name__}:refuse"]
    assert "--keep-going" in run(*drain, status=1).stderr
    assert len(DeadLetters("dir")) == 0
    monkeypatch.setattr(DEADLINES, "failing_sink", 60)
    run(*drain, "--keep-going", status=3)
    assert len(DeadLetters("dir")) == 150
