"""`forebay pipe --dry-run` shows what a run would do, and does none of it."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from rich.cells import cell_len

from tests.cli.piping import DB, append, function, lines, load, noted, pipe, query, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")

SALES = "Sales\n\nid;zip;price\n1;02134;3,50\n2;94110\n3;10001;4\n"


def dry(*arguments, status=0):
    result = pipe(*arguments, "--dry-run", "--json")
    assert result.exit_code == status, result.stderr
    return json.loads(result.stdout)


def everything():
    """The files here and in $FOREBAY_HOME."""
    paths = [*Path().rglob("*"), *Path(os.environ["FOREBAY_HOME"]).rglob("*")]
    return {path: path.is_file() and path.read_bytes() for path in paths}


def test_it_shows_the_layout_rows_columns_and_ddl_of_the_real_run():
    write(SALES, "in.csv")
    report = dry("in.csv", *DB, status=3)
    file = report["files"]["in.csv"]
    layout = {"format": "csv", "delimiter": ";", "header_line": 3, "header": ["id", "zip", "price"]}
    assert (file["layout"], file["rows"], file["unreadable"]) == (layout, 2, 1)
    assert file["first_rows"][0] == {"id": 1, "zip": "02134", "price": 3.5}
    assert [(row["origin"], row["text"]) for row in file["first_unreadable"]] == [("in.csv:5", "2;94110")]
    assert [column["type"] for column in report["columns"]] == ["integer", "text", "float"]
    load("in.csv", status=3)
    assert report["ddl"] == [sql for (sql,) in query("SELECT sql FROM sqlite_master WHERE name = 'events'")]


@pytest.mark.parametrize("dest", [DB, ["jsonl:///out.jsonl"], ["file:///out/{id}.parquet"]], ids=str)
@pytest.mark.parametrize("text", [SALES, "id,zip\n"])
def test_it_makes_no_file(dest, text):
    write(text, "in.csv")
    before = everything()
    for flags in ([], ["--dir", "state"]):
        assert pipe("in.csv", *dest, "--dry-run", *flags).exit_code == (3 if text == SALES else 0)
    assert everything() == before


def test_it_follows_the_bookmarks_and_leaves_them_alone():
    for name in "abc":
        write(lines([ord(name)]), f"{name}.jsonl")
    load("*.jsonl")
    append('{"id": 1, "more": 2}\n', "a.jsonl")
    write(lines([0]), "c.jsonl")
    before = everything()
    report = dry("*.jsonl", *DB, "--dir", "state", "--follow", status=1)
    outcomes = [file["outcome"].split()[0] for file in report["files"].values()]
    assert outcomes == ["resumed", "skipped,", "refused:"]
    assert report["ddl"] == ['ALTER TABLE "events" ADD COLUMN "more"']
    assert report["errors"] == []
    assert dry("*.jsonl", *DB, "--dir", "state", "--from-start")["files"]["a.jsonl"]["rows"] == 2
    assert everything() == before


def test_it_maps_rows_and_never_calls_a_function():
    write("def f(row): return None if row['id'] == 1 else {'id': 6 // row['id']}", "dry_mapping.py")
    write(lines([0, 1, 2]))
    file = dry("in.jsonl", function("note(rows)"), "--map", "dry_mapping:f", status=3)["files"]["in.jsonl"]
    assert (file["first_rows"], file["unreadable"], noted()) == ([{"id": 3}], 1, [])


def test_it_says_which_columns_the_table_lacks():
    query("CREATE TABLE events (id INTEGER)")
    write('{"id": "1", "plan": "free"}\n')
    report = dry("in.jsonl", *DB, "--extra", "error")
    assert [tuple(column.values()) for column in report["columns"]] == [
        ("id", "integer", "in the table"),
        ("plan", "text", "not in the table"),
    ]
    assert report["ddl"] == []


def test_stdin_is_shown_as_text_within_80_columns():
    cell = "[red]\x1b[2J:smile:" + "東" * 50
    text = ",".join(f"[b]c{n}" for n in range(9)) + "\n" + ",".join([cell] * 9) + f"\n{cell}\n"
    command = [sys.executable, "-m", "forebay", "pipe", "-", *DB, "--format", "csv", "--dry-run"]
    terminal = os.environ | {"COLUMNS": "80", "FORCE_COLOR": "1", "TERM": "dumb"}
    done = subprocess.run(command, input=text, text=True, capture_output=True, env=terminal)
    assert (done.returncode, "\x1b" in done.stdout) == (3, False)
    assert '"[red]\\x1b[2J:smile:' in done.stdout
    assert '"[b]c8" TEXT);' in done.stdout
    assert max(map(cell_len, done.stdout.splitlines())) <= 80
    assert os.listdir() == []


def test_a_broker_has_no_dry_run():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        url = f"redis://127.0.0.1:{unused.getsockname()[1]}/0/events"
    said = pipe(url, *DB, "--group", "g", "--dry-run").stderr
    assert "--dry-run is for a file" in said


def test_a_row_with_a_bad_key_does_not_hide_the_ddl_of_the_others():
    write('{"id": 1}\n{"id": 2, "a\\u0000": 3}\n')
    planned = dry("in.jsonl", *DB)["ddl"]
    load("in.jsonl", status=3)
    assert planned == [sql for (sql,) in query("SELECT sql FROM sqlite_master WHERE name = 'events'")]
