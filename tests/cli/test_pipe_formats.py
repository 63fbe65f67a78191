"""`forebay pipe` on plain lines, JSON under a key, and Parquet."""

import gzip
import json
import os
import pickle
import signal
import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import pyarrow
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from forebay import DeadLetters
from forebay.cli import main
from forebay.sources.files.formats import parser_for
from forebay.sources.files.formats.base import ReadOptions
from forebay.sources.files.records import Place, Sample
from tests.cli.piping import DB, append, finish, function, ids, load, noted, pipe, piping, rows, until, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.mark.parametrize("name", ["app.log", "app.txt"])
@pytest.mark.parametrize("line", ["2026-03-02 09:14:07,123 INFO started", "started, at last", "started"])
def test_log_lines_are_refused_with_the_flag_that_loads_them(name, line):
    write(f"{line}\n" * 3, name)
    said = load(name, status=1)
    assert ("--format lines" in said, "CSV" in said) == (True, False)
    load(name, "--format", "lines")
    assert rows() == [{"line": line}] * 3


def test_every_line_is_a_row_as_it_was_written():
    write('\ufeff a,b \r\n\n{"a": 1}\n007\nx\ry\n'.encode() + b"caf\xe9\nend", "app.log")
    load("app.log", "--format", "lines", status=3)
    append("\nhalf", "app.log")
    load("app.log", "--format", "lines")
    append("way\nlast\n", "app.log")
    load("app.log", "--format", "lines", status=3)
    expected = [" a,b ", "", '{"a": 1}', "007", "x\ry", "end", "half", "last"]
    assert [row["line"] for row in rows()] == expected
    letters = [(letter.origin, letter.item) for letter in DeadLetters("state")]
    assert letters == [("app.log:6", b"caf\xe9"), ("app.log:9", "way")]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("name", ["in.json", "in.jsonl"])
def test_records_names_the_array_that_holds_the_rows(name, indent):
    def page(*ids):
        hits = {"n": 2, "other": {"items": [{"id": -1}]}, "items": [{"id": id} for id in ids], "z": "]}"}
        return json.dumps({"items": None, "hits": hits, "after": [{"id": -2}]}, indent=indent) + "\n"

    write(page(1, 2), name)
    if name == "in.json":
        assert "--records hits.items " in load(name, status=1)
    assert "try --records hits.items" in load(name, "--records", "items", status=1)
    load(name, "--records", "hits.items")
    append(page() + page(3), name)
    load(name, "--records", "hits.items")
    assert ids() == [1, 2, 3]


@pytest.mark.parametrize(
    ("text", "cause", "loaded"),
    [
        ('[{"id": 1}]', "leave out --records", []),
        ('{"data": [1, 2]}', "array of values", []),
        ('{"data": [{"id": 1}]} {"error": "too many requests"}', 'no array under "data"', [1]),
        ('{"data": [{"id": 1}], "next": ', "cut short", [1]),
        ('{"data": [{"id": 1}', "cut short", [1]),
        ('{"data": [{"id": 1}], oops}', "is not JSON", [1]),
    ],
)
def test_json_that_records_does_not_fit_is_no_success(text, cause, loaded):
    write(text, "in.json")
    assert cause in load("in.json", "--records", "data", status=1)
    assert ids() == loaded


def test_records_with_a_dot_loads_the_object_itself():
    write(json.dumps({"id": 1, "lines": [{"n": 1}]}, indent=2), "in.json")
    assert "--records . " in load("in.json", status=1)
    load("in.json", "--records", ".")
    assert rows() == [{"id": 1, "lines": '[{"n":1}]'}]


@settings(derandomize=True, max_examples=40)
@given(st.lists(st.integers(0, 150), max_size=6) | st.just(range(150)))
def test_neither_blocks_nor_resuming_change_the_rows_under_a_key(breaks):
    data = (
        b'\xef\xbb\xbf{"x\\"": "\\\\", "\\u0061" :\n {"y": [{"b": [0]}], "b"\n'
        b': [{"n": 1},\n 7, {"n": "]"}], "z": 1}}'
        b'\n{"a": {"b": []}}{"a":{"b":[{"n":4}]},"c":{}}'
    )

    def read(start):
        parser = parser_for(Sample("in", data, True, list), ReadOptions(records="a.b", chunk_records=1))
        parser.start_at(start, b"")
        edges = [start.offset, *sorted(max(each, start.offset) for each in breaks), len(data)]
        chunks = [chunk for at, end in pairwise(edges) for chunk in parser.feed(data[at:end])]
        return [
            (*chunk.numbers, getattr(*chunk.rows, "data", *chunk.rows), chunk.end)
            for chunk in chunks + parser.finish()
        ]

    found = read(Place())
    assert [each[:2] for each in found] == [(1, {"n": 1}), (2, "7"), (3, {"n": "]"}), (4, {"n": 4})]
    for number, _, end in found:
        assert read(end) == found[number:]


def write_parquet(ids, name="in.parquet", **options):
    parquet.write_table(pyarrow.table({"id": list(ids)}), name, **options)


def test_parquet_values_keep_their_types():
    row = {
        "id": 2**62,
        "zip": "007",
        "price": Decimal("1.10"),
        "day": date(2026, 3, 2),
        "at": datetime(2026, 3, 2, 9, 14, 7, 5, UTC),
        "data": b"\xff",
        "tags": [{"a": None}],
    }
    table = pyarrow.Table.from_pylist([row])
    table = table.append_column("fine", pyarrow.array([1], pyarrow.timestamp("ns")))
    table = table.append_column("coarse", pyarrow.array([1000], pyarrow.timestamp("ns")))
    parquet.write_table(table, "in.parquet")
    sink = function("import pickle\nwith open('rows', 'wb') as file: pickle.dump(rows, file)")
    assert pipe("in.parquet", sink).exit_code == 0
    times = {"fine": "1970-01-01T00:00:00.000000001", "coarse": datetime(1970, 1, 1, microsecond=1)}
    assert pickle.loads(Path("rows").read_bytes()) == [row | times]


def test_a_parquet_row_that_python_cannot_hold_costs_only_itself():
    days = pyarrow.array([0, 10**8, 1], pyarrow.date32())
    parquet.write_table(pyarrow.table({"id": [1, 2, 3], "day": days}), "in.parquet")
    load("in.parquet", status=3)
    assert (ids(), [letter.origin for letter in DeadLetters("state")]) == ([1, 3], ["in.parquet:2"])


def test_a_parquet_file_resumes_within_a_row_group_and_is_loaded_once():
    write_parquet(range(100), row_group_size=28)
    sink = function(
        "if rows[0]['id'] >= 42 and os.path.exists('broken'): raise forebay.Broken('no')\nnote(rows)"
    )
    write("", "broken")
    arguments = "in.parquet", sink, "--dir", "state", "--batch-size", 7
    assert pipe(*arguments).exit_code == 1
    assert sum(map(len, noted())) == 42
    os.remove("broken")
    for _ in range(2):
        assert pipe(*arguments).exit_code == 0
        os.utime("in.parquet")
    assert [id for batch in noted() for id in batch] == list(range(100))
    write_parquet(range(101), row_group_size=28)
    assert "--reload" in pipe(*arguments).stderr


def test_what_cannot_be_read_as_parquet_says_why():
    write_parquet(range(1000), write_page_checksum=True)
    data = Path("in.parquet").read_bytes()
    for name, content, cause in [
        ("export", data, "--format parquet"),
        ("cut.parquet", data[:-20], "cut short"),
        ("bad.parquet", data[:200] + b"\xff" * 9 + data[209:], "damaged"),
        ("packed.parquet.gz", gzip.compress(data), "save it as a plain file"),
        ("text.parquet", b"id\n1\n", "is not Parquet"),
    ]:
        write(content, name)
        assert cause in load(name, status=1)
    command = [sys.executable, "-m", "forebay", "pipe", "-", *DB, "--format", "parquet"]
    assert b"save it as a plain file" in subprocess.run(command, input=data, capture_output=True).stderr
    assert ids() == []


def test_follow_waits_for_the_end_of_a_parquet_file():
    os.mkdir("in")
    write_parquet([2], "whole")
    data = Path("whole").read_bytes()
    write(data[:-9], "in/a.parquet")
    write_parquet([1], "in/b.parquet")
    with piping("in", *DB, "--follow") as process:
        until(lambda: ids() == [1])
        with open("in/a.parquet", "ab") as file:
            file.write(data[-9:])
        until(lambda: ids() == [1, 2])
        assert finish(process, signal.SIGTERM)[0] == 0


def test_help_has_groups_and_the_usual_flags_on_its_first_screen():
    shown = CliRunner().invoke(main, ["pipe", "--help"], terminal_width=78).output
    first_screen = "\n".join(shown.splitlines()[:23])
    assert all(f"\n  {flag} " in first_screen for flag in ("--table", "--create", "--dir"))
    titles = [line for line in shown.splitlines() if line.endswith(":") and not line.startswith(" ")]
    assert titles == ["Most used:", "Input:", "Destination:", "Progress:", "Tuning:"]


def test_json_lines_that_end_in_cr_are_refused_with_the_flag_that_loads_them():
    write('{"id": 1}\r{"id": 2}\r')
    assert "--format json" in load("in.jsonl", status=1)
    load("in.jsonl", "--format", "json")
    assert ids() == [1, 2]
