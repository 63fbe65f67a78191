import base64
import json
import math
import os
import pty
import subprocess
import sys
from decimal import Decimal

import pytest
from click.testing import CliRunner

from forebay import DeadLetters
from forebay.cli import main
from forebay.model.deadlines import DEADLINES
from tests.storage.items import REVERSED, RICH, Tripwire, letter, query

pytestmark = pytest.mark.usefixtures("in_tmp_path")

TO_SQLITE = ["--to", "sqlite:///app.db", "--table", "events"]
received = []


def collect(batch):
    received.extend(batch)


def down(batch):
    raise ConnectionError("refused")


def run(*words, status=0):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture
def store(tmp_path):
    store = DeadLetters(tmp_path / "dir")
    store.add(
        [
            *(letter({"n": n}, cause="gave_up", error="down") for n in range(5)),
            letter('{"n": 5', replayable=False, error="not JSON", origin="events.jsonl:350"),
        ]
    )
    return store


def test_list_groups_by_error_and_names_the_origin(store):
    lines = run("dead", "list", "dir").stdout.splitlines()
    assert [line for line in lines if not line.startswith(" ")][:2] == [
        "5 gave_up: down",
        "1 bad_item: not JSON",
    ]
    assert lines[-2].startswith("  #6 ")
    assert lines[-2].endswith('events.jsonl:350  {"n": 5')
    assert lines[-1].startswith("6 dead letters")


@pytest.mark.parametrize("command", ["list", "show"])
def test_json_is_one_array_and_filters_apply(store, command):
    def ids(*words):
        return [each["id"] for each in json.loads(run("dead", command, "dir", "--json", *words).stdout)]

    assert ids() == [1, 2, 3, 4, 5, 6]
    assert ids("--cause", "bad_item") == [6]
    assert ids("2", "--id", "6", "--cause", "gave_up") == [2]
    assert ids("--cause", "shutdown") == []


def test_show_gives_the_whole_letter(store):
    store.add([letter({"text": "x" * 500}, maybe_written=True)])
    shown = run("dead", "show", "dir", "7").stdout
    assert "x" * 500 in shown
    assert "maybe" in shown
    assert "#6" not in shown


def test_a_wrong_folder_or_id_is_named_and_changes_nothing(store):
    assert "does not exist" in run("dead", "list", "typo", status=2).stderr
    assert "no dead letter 99" in run("dead", "purge", "dir", "1", "99", status=1).stderr
    run("dead", "purge", "dir", str(2**70), status=1)
    assert len(store) == 6
    above = run("dead", "list", ".")
    assert above.stdout == "0 dead letters.\n"
    assert "forebay dead list dir" in above.stderr


def test_list_is_short_however_many_letters_there_are(store):
    store.add([letter(n, error=f"Error{chr(65 + n % 25)}: failed") for n in range(1000)])
    lines = run("dead", "list", "dir").stdout.splitlines()
    assert len(lines) < 60
    assert lines[-2] == "and 606 with 17 other errors"


def test_odd_numbers_keep_their_digits_and_json_stays_json():
    DeadLetters("dir").add([letter([Decimal("0.12345678901234567890123"), 0.1]), letter([math.nan])])
    assert run("dead", "export", "dir").stdout == "[0.12345678901234567890123,0.1]\n[NaN]\n"
    items = [each["item"] for each in json.loads(run("dead", "list", "dir", "--json").stdout)]
    assert items == [["0.12345678901234567890123", 0.1], ["NaN"]]


def test_retry_says_why_an_item_cannot_be_decoded(monkeypatch):
    DeadLetters("dir").add([letter(RICH)])
    monkeypatch.delattr("tests.storage.items.Point")
    assert "Point" in run("dead", "retry", "dir", *TO_SQLITE, status=3).stderr


@pytest.mark.parametrize("words", [["list"], ["show"], ["export"], ["list", "--json"], ["purge"]])
def test_only_retry_unpickles(store, tmp_path, words):
    store.add([letter(Tripwire(tmp_path / "tripped"))])
    run("dead", words[0], "dir", *words[1:])
    assert not (tmp_path / "tripped").exists()


@pytest.mark.parametrize("command", ["list", "show", "export"])
def test_text_in_a_letter_cannot_drive_a_terminal(store, command):
    hostile = "\x1b[2J\x9b[bold]"
    store.add([letter(hostile, replayable=False, error=hostile, origin=hostile)])
    screen, terminal = pty.openpty()
    subprocess.run(
        [sys.executable, "-m", "forebay", "dead", command, "dir", "7"], stdout=terminal, check=True
    )
    shown = os.read(screen, 65536).decode()
    os.close(screen), os.close(terminal)
    assert r"\x1b[2J\x9b[bold]" in shown
    assert "\x1b[2J" not in shown


def test_export_gives_one_line_for_each_letter(tmp_path):
    raw = [b'{"a": "\xff"}', '{"a":\n1', "ends\n"]
    DeadLetters("dir").add([letter(RICH), *(letter(each, replayable=False) for each in raw)])
    rich, *lines = run("dead", "export", "dir").stdout_bytes.splitlines()
    assert lines == [b'{"a": "\xff"}', b'"{\\"a\\":\\n1"', b"ends"]
    assert json.loads(rich) == {
        "at": "2024-02-29T12:30:00Z",
        "price": 19.9,
        "id": "00000000-0000-0000-0000-000000000007",
        "blob": "AP8=",
        "pair": [1, "é"],
        "point": {"x": 1, "y": 2},
    }
    whole = [json.loads(line) for line in run("dead", "export", "dir", "--json").stdout.splitlines()]
    assert (base64.b64decode(whole[1]["base64"]), whole[2]["item"]) == (raw[0], raw[1])


def test_export_repair_and_pipe_again(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"n": 1}\n{"n": 2\n{"n": 3}\n')
    pipe = ["sqlite:///app.db", "--table", "events"]
    run("pipe", "in.jsonl", *pipe, "--dir", "dir", status=3)
    (tmp_path / "fixed.jsonl").write_text(run("dead", "export", "dir").stdout.replace("2", "2}"))
    run("pipe", "fixed.jsonl", *pipe)
    assert query("app.db", "SELECT n FROM events") == [1, 3, 2]
    assert json.loads(run("dead", "purge", "dir", "--json").stdout) == {"purged": 1}


def test_retry_writes_what_it_can_and_says_what_is_left(store):
    run("dead", "retry", "dir", "--id", "2", *TO_SQLITE)
    result = run("dead", "retry", "dir", "--json", *TO_SQLITE, status=3)
    assert json.loads(result.stdout) == {
        "written": 4,
        "failed": 0,
        "unreplayable": 1,
        "left": 0,
        "error": None,
    }
    assert "forebay dead export dir" in result.stderr
    assert query("app.db", "SELECT n FROM events") == [1, 0, 2, 3, 4]
    assert [each.id for each in store] == [6]


def test_retry_into_an_outage_fails_and_keeps_the_letters(store, monkeypatch):
    monkeypatch.setattr(DEADLINES, "failing_sink", 0.2)
    result = run("dead", "retry", "dir", "--to", f"{__name__}:down", status=1)
    assert "refused" in result.stderr
    assert len(store) == 6


def test_retry_asks_for_a_codec_that_it_cannot_import():
    DeadLetters("dir", codec=REVERSED).add([letter("abc")])
    words = ["dead", "retry", "dir", "--to", f"{__name__}:collect"]
    assert "--codec" in run(*words, status=1).stderr
    run(*words, "--codec", "os", status=2)
    run(*words, "--codec", "tests.storage.items:REVERSED")
    assert received.pop() == "abc"


def test_purge_by_cause(store):
    assert "5 dead letters" in run("dead", "purge", "dir", "--cause", "gave_up").stderr
    assert len(store) == 1


def test_on_a_terminal_purge_asks_first(store):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    asked = subprocess.run([sys.executable, "-m", "forebay", "dead", "purge", "dir"], stdin=terminal)
    os.close(keyboard), os.close(terminal)
    assert (asked.returncode, len(store)) == (1, 6)
