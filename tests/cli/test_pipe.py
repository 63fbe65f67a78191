"""`forebay pipe` on a file, from its arguments to its closing line."""

import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from forebay import DeadLetters, Stats
from tests.cli.piping import DB, function, ids, lines, noted, pipe, query, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")

SAMPLE = Path(__file__).parents[2] / "examples" / "sample.jsonl"


def test_the_sample_is_written_and_its_bad_line_is_where_the_closing_line_says():
    result = pipe(SAMPLE, *DB)
    (closing,) = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (3, "")
    assert re.match(r"Read 10 in [\d.]+ s: 9 written, 1 dead letter\. ", closing)
    assert query("SELECT user, total, products FROM events WHERE total") == [("amara", 59.9, "[4017,4017]")]
    command = shlex.split(closing.partition("letters: ")[2])
    (letter,) = DeadLetters(command[-1])
    assert (letter.origin, letter.item) == (f"{SAMPLE}:7", SAMPLE.read_text().splitlines()[6])
    listed = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True, check=True)
    assert "cut short" in listed.stdout


def test_json_prints_one_object_that_adds_up():
    write(lines(range(1200)))
    result = pipe("in.jsonl", *DB, "--json")
    figures = json.loads(result.stdout)
    assert result.exit_code == 0
    assert figures.keys() == {"read", *(field.name for field in fields(Stats))}
    assert (figures["read"], figures["written"], figures["pending"]) == (1200, 1200, 0)
    assert ids() == list(range(1200))


def test_without_a_dir_running_twice_writes_twice():
    write(lines([1, 2]))
    assert [pipe("in.jsonl", *DB).exit_code for _ in range(2)] == [0, 0]
    assert ids() == [1, 2, 1, 2]


@pytest.mark.parametrize("text", ["", "\n\n", "\ufeff"])
def test_an_empty_file_is_no_error(text):
    write(text)
    result = pipe("in.jsonl", *DB, "--json")
    assert (result.exit_code, json.loads(result.stdout)["read"]) == (0, 0)


@pytest.mark.parametrize(
    "number", ["9223372036854775807", "9223372036854775808", "12345678901234567890.12", "0.30000000000000004"]
)
def test_a_number_reaches_the_table_exactly_or_not_at_all(number):
    write(f'{{"id": 1, "a": 1.5}}\n{{"id": 2, "a": {number}}}\n{{"id": 3, "a": [{number}]}}\n')
    result = pipe("in.jsonl", *DB, "--dir", "state")
    stored = {id: str(value) for id, value in query("SELECT id, a FROM events")}
    dead = {letter.item["id"] for letter in DeadLetters("state")}
    expected = {1: "1.5", 2: number, 3: f"[{number}]"}
    assert stored == {id: text for id, text in expected.items() if id not in dead}
    assert result.exit_code == (3 if dead else 0)


def test_a_row_that_the_table_refuses_is_a_dead_letter_with_its_line():
    query("CREATE TABLE events (id INTEGER UNIQUE)")
    write(lines([1, 2]) + "\n" + lines([1, 3]))
    assert pipe("in.jsonl", *DB, "--dir", "state").exit_code == 3
    assert ids() == [1, 2, 3]
    assert [(letter.origin, letter.item) for letter in DeadLetters("state")] == [("in.jsonl:4", {"id": 1})]


@pytest.mark.parametrize(("policy", "value"), [("ignore", "old"), ("update", "new")])
def test_on_conflict(policy, value):
    write('{"a": 1, "b": 1, "v": "old"}\n{"a": 1, "b": 2, "v": "other"}\n{"a": 1, "b": 1, "v": "new"}\n')
    result = pipe("in.jsonl", *DB, "--key", "a", "--key", "b", "--on-conflict", policy)
    assert result.exit_code == 0
    assert ("2 written, 0 dead letters, 1 ignored" in result.stderr) == (policy == "ignore")
    assert query("SELECT v FROM events ORDER BY b") == [(value,), ("other",)]


@pytest.mark.parametrize(
    ("flags", "second", "row"),
    [
        (["--extra", "ignore"], {"x": 1}, (1, 5, None)),
        (["--extra-column", "rest"], {"x": 1}, (1, 5, '{"x":1}')),
        (["--add", "n"], {"n": 2}, (1, 7, None)),
        (["--newer", "n"], {"n": 2}, (1, 5, None)),
        (["--no-ledger"], {"n": 2}, (1, 2, None)),
    ],
)
def test_the_flags_of_a_table(flags, second, row):
    query("CREATE TABLE events (id PRIMARY KEY, n, rest)")
    write('{"id": 1, "n": 5}\n' + json.dumps({"id": 1, **second}))
    assert pipe("in.jsonl", *DB, "--key", "id", "--on-conflict", "update", *flags).exit_code == 0
    assert query("SELECT * FROM events") == [row]
    assert bool(query("SELECT 1 FROM sqlite_master WHERE name LIKE 'forebay%'")) == (
        "--no-ledger" not in flags
    )


def test_advice_for_a_program_is_given_as_flags():
    write(lines([1]))
    options = "ledger=False", "create=True", 'extra="ignore"', "extra_column="
    advice = f"'pass {{}}, or pass {{}}, {{}} or {{}}'.format(*map(forebay.model.spelling.spell, {options}))"
    result = pipe("in.jsonl", function(f"raise forebay.Broken({advice})"))
    assert result.stderr.endswith("pass --no-ledger, or pass --create, --extra ignore or --extra-column\n")


@pytest.mark.parametrize(
    "flags",
    [
        ("--batch-size", 2),
        ("--capacity", 2),
        ("--batch-bytes", 17),
        ("--rate", "items=2,per=0.01"),
        ("--rate", "size=17,per=0.01"),
    ],
)
def test_a_function_gets_batches_as_the_flags_ask(flags):
    write(lines(range(5)))
    assert pipe("in.jsonl", function("note(rows)"), *flags).exit_code == 0
    assert [id for batch in noted() for id in batch] == list(range(5))
    assert max(map(len, noted())) == 2


def test_a_shared_rate_may_have_a_comma_in_its_path():
    write(lines(range(3)))
    assert pipe("in.jsonl", function("note(rows)"), "--rate", "2,shared=a,b.rate,per=0.01").exit_code == 0
    assert (noted(), Path("a,b.rate").exists()) == ([[0, 1], [2]], True)


def test_what_a_function_prints_stays_out_of_the_json():
    write(lines(range(2)))
    result = pipe("in.jsonl", function("print('saving')"), "--json", "--map", "builtins:dict")
    assert json.loads(result.stdout)["written"] == 2
    assert "saving" in result.stderr
    assert "saving" in pipe("in.jsonl", function("print('saving')")).stdout


def test_a_batch_size_over_the_usual_capacity_raises_it():
    write(lines(range(12_000)))
    assert pipe("in.jsonl", function("note(rows)"), "--batch-size", 11_000, "--max-wait", 3600).exit_code == 0
    assert list(map(len, noted())) == [11_000, 1000]


def test_long_lines_are_bounded_by_their_bytes(monkeypatch):
    monkeypatch.setattr("forebay.sources.files.feed.HELD_BYTES", 2**20)
    monkeypatch.setattr("forebay.sources.files.content.BLOCK_BYTES", 2**18)
    write("".join(json.dumps({"id": id, "text": "x" * 2**18}) + "\n" for id in range(30)))
    figures = json.loads(pipe("in.jsonl", function("time.sleep(0.02)"), "--json", "--max-wait", 3600).stdout)
    assert figures["written"] == 30
    assert figures["high_watermark"] <= 5


def test_another_format_gets_one_message_and_nothing_is_made(forebay_home):
    write("id,name\n" + "1,a\n" * 100)
    result = pipe("in.jsonl", *DB)
    assert result.exit_code == 1
    assert re.fullmatch(r"Error: in.jsonl is not JSON Lines.*--format csv.*\n", result.stderr)
    assert (ids(), os.listdir(forebay_home)) == ([], [])


def test_text_from_the_user_never_acts_on_the_terminal():
    write(lines([1]), "[red]\x1b[2J.jsonl")
    result = pipe("[red]\x1b[2J.jsonl", function(r"raise forebay.Broken('[/b] \x1b]0;title\x07')"))
    assert "\x1b" not in result.stderr
    assert r"[red]\x1b[2J.jsonl" in result.stderr
    assert r"[/b] \x1b]0;title\x07" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("missing.jsonl", *DB), "cannot read missing.jsonl"),
        (("missing*.jsonl", *DB), "no file has that name or matches it"),
        (("in.jsonl", "-", *DB), "only files can be one of several"),
        (("in.jsonl", *DB, "--encoding", "zip"), "not a text encoding"),
        (("in.jsonl", *DB, "--map", "os:getcwd"), "takes a row"),
        (("in.jsonl", "events.db"), "neither a URL nor module:function"),
        (("in.jsonl", "user:hunter2@localhost/db"), "neither a URL"),
        (("in.jsonl", "oracle://user:hunter2@localhost/db"), "no known kind"),
        (("in.jsonl", "sqlite:///events.db"), "pass --table"),
        (("in.jsonl", "nowhere:save"), "No module named 'nowhere'"),
        (("in.jsonl", "os:sep"), "not a sink"),
        (("in.jsonl", "json:dumps", "--table", "t"), "--table means nothing"),
        (("in.jsonl", "jsonl:///in.jsonl"), "same file"),
        (("in.jsonl", *DB, "--on-conflict", "update"), 'pass --key, such as --key "id"'),
        (("in.jsonl", "jsonl:///out", "--key", "id"), "--key does not apply"),
        (("in.jsonl", "sqlite:events.db", "--table", "t"), "such as sqlite:///events.db"),
        (("in.jsonl", "json.py:dumps"), "write json:dumps"),
        (("in.jsonl", "os:getcwd"), "not a sink"),
        (("in.jsonl", "ast:walk"), "remove the yield"),
        (("sqlite:///events.db", "in.jsonl"), "first, and then DEST"),
        (("in.jsonl", *DB, "--batch-size", 0), "--batch-size is 0"),
        (("in.jsonl", *DB, "--put-timeout", -1), "--put-timeout is -1"),
        (("in.jsonl", *DB, "--rate", "rows=5"), "give calls=, items= or size="),
        (("in.jsonl", *DB, "--rate", "5,shared=redis://:hunter2@localhost/0"), "not of a Redis key"),
        (("in.jsonl", *DB, "--fsync"), "pass --dir"),
        (("in.jsonl", *DB, "--group", "g"), "--group is for a broker"),
        (("-", *DB, "--follow"), "--follow is for a file"),
        (("redis://:hunter2@localhost/0", *DB), "needs --group"),
    ],
)
def test_a_usage_error_names_its_cause(arguments, message):
    write(lines([1]))
    result = pipe(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert "hunter2" not in result.stderr


def test_a_script_that_exits_when_imported_is_no_success():
    write(lines([1]))
    write("import sys\nsys.exit(0)\n", "exits_at_once.py")
    result = pipe("in.jsonl", "exits_at_once:save")
    assert result.exit_code == 2
    assert "__main__" in result.stderr
