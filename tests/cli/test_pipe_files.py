"""`forebay pipe` on several files, in any format and compression, each known by its path."""

import bz2
import gzip
import json
import lzma
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from forebay import DeadLetters
from tests.cli.piping import DB, append, finish, ids, lines, load, pipe, piping, query, rows, until, write

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

pytestmark = pytest.mark.usefixtures("in_tmp_path")

COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}
FORMATS = {
    "jsonl": lines,
    "json": lambda ids: json.dumps([{"id": id} for id in ids], indent=1),
    "csv": lambda ids: "id,note\n" + "".join(f'{id},"a\nb"\n' for id in ids),
    "tsv": lambda ids: "id\tnote\n" + "".join(f"{id}\tx\n" for id in ids),
}


@pytest.mark.parametrize(("format", "suffix"), list(zip(FORMATS, COMPRESSORS, strict=True)))
def test_each_format_is_loaded_once_as_it_grows_and_is_compressed(format, suffix):
    name, text = f"in.{format}", FORMATS[format]
    write(text(range(5)), name)
    load(name)
    write(text(range(9)), name)
    assert "Resumed" in load(name)
    data = text(range(12)).encode()
    write(COMPRESSORS[suffix](data[:20]) + COMPRESSORS[suffix](data[20:]), f"{name}.{suffix}")
    load(f"{name}.{suffix}")
    assert f"{name} (a copy of {name}.{suffix})" in load(name)
    assert ids() == list(range(12))


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_that_is_cut_short_or_damaged_fails_and_can_be_finished(suffix):
    whole = COMPRESSORS[suffix](lines(range(100)).encode()) + COMPRESSORS[suffix](
        lines(range(100, 900)).encode()
    )
    write(whole[:-30], "in")
    assert "cut short" in load("in", status=1)
    assert len(ids()) >= 100
    write(whole, "in")
    load("in")
    assert (ids(), len(DeadLetters("state"))) == (list(range(900)), 0)
    second = COMPRESSORS[suffix](lines([2000]).encode())
    write(whole + second[:5] + b"x" * 20 + second[25:], "damaged")
    assert "copy it again" in load("damaged", status=1)


def test_stdin_takes_a_format_an_encoding_and_compression():
    data = gzip.compress("id;name\r\n1;Zoë\r\n".encode("utf-16"))
    command = [sys.executable, "-m", "forebay", "pipe", "-", *DB, "--format", "csv", "--encoding", "utf-16"]
    subprocess.run(command, input=data, check=True)
    assert rows() == [{"id": 1, "name": "Zoë"}]


def test_a_bad_element_is_a_dead_letter_with_its_line_and_a_broken_array_fails():
    write('[\n {"id": 1},\n {"id":\n  NaN},\n {"id": 2}, 7,\n {"id": 3', "in.json")
    assert "ends inside the element that begins on line 6" in load("in.json", status=1)
    assert [letter.origin for letter in DeadLetters("state")] == ["in.json:3", "in.json:5 (element 4)"]
    append("}]", "in.json")
    load("in.json")
    assert ids() == [1, 2, 3]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_file_may_hold_objects_but_not_an_array_inside_an_object(indent):
    write(lines([1, 2]), "lines.json")
    write(json.dumps({"count": 1, "data": [{"id": 3}]}, indent=indent), "wrapped.json")
    write(
        "".join(json.dumps({"id": id, "tags": ["}"]}, indent=indent) + "\n" for id in (4, 5)), "objects.json"
    )
    assert 'under "data"' in load("wrapped.json", "lines.json", "objects.json", status=1)
    append(json.dumps({"id": 6}, indent=indent), "objects.json")
    load("objects.json")
    assert ids() == [1, 2, 4, 5, 6]


@pytest.mark.parametrize("indent", [None, 2])
def test_json_objects_need_nothing_between_them_and_may_hold_arrays_of_objects(indent):
    write("".join(json.dumps({"id": id, "items": [{"n": 1}]}, indent=indent) for id in (1, 2)), "export")
    assert "pass --format json" in load("export", status=1)
    load("export", "--format", "json")
    assert ids() == [1, 2]


def test_a_folder_is_loaded_in_order_without_what_the_run_writes():
    os.makedirs("in/deeper")
    for id, name in enumerate(["2.jsonl", "10.jsonl", "a.log.10", "a.log.9", "a.log", "deeper/x.NDJSON"]):
        write(lines([id]), f"in/{name}")
    write("about", "in/README.md")
    os.mkdir("in/_temporary")
    for name in (".partial.jsonl", "_manifest.json", "_temporary/1.jsonl"):
        write(lines([-1]), f"in/{name}")
    for said in ("came from 6 files", "Skipped what was loaded before"):
        result = pipe("in", "jsonl:///in/out.jsonl", "--dir", "in/state")
        assert result.exit_code == 0
        assert said in result.stderr
        assert "in/README.md, in/_manifest.json, in/_temporary." in result.stderr
        assert [json.loads(line)["id"] for line in Path("in/out.jsonl").read_text().splitlines()] == [
            *range(6)
        ]


def test_a_folder_with_nothing_to_load_is_no_success():
    os.mkdir("in")
    write("id\n1\n", "in/data.txt")
    assert "--format" in load("in", status=1)
    load("in", "--format", "csv")
    assert ids() == [1]


@pytest.mark.parametrize(("flags", "expected"), [((), [1, 2, 1, 2]), (("--skip-copies",), [1, 2])])
def test_without_a_dir_every_file_is_loaded_whole(flags, expected):
    write(lines([1, 2]), "a[1].jsonl")
    write(gzip.compress(lines([1, 2]).encode()), "b.jsonl.gz")
    assert pipe("a[1].jsonl", "*.gz", "a[1].jsonl", *DB, *flags).exit_code == 0
    assert ids() == expected


def test_files_that_share_a_header_or_their_first_rows_are_not_taken_for_copies():
    snapshots = [range(300), [*range(290), *range(291, 300)], [*range(299), 7777], [500], []]
    for day, some in enumerate(snapshots):
        write(FORMATS["tsv"](some), f"day{day}.tsv")
    load("day*.tsv")
    write(FORMATS["tsv"]([600]), "day4.tsv")
    load("day*.tsv")
    assert ids() == [*(id for some in snapshots for id in some), 600]


def test_a_renamed_file_that_is_then_edited_is_refused():
    write(lines([1, 2, 3]))
    load("in.jsonl")
    os.rename("in.jsonl", "new.jsonl")
    load("new.jsonl")
    write(lines([1, 9, 3]), "new.jsonl")
    assert "--reload new.jsonl" in load("new.jsonl", status=1)


def test_a_file_that_went_away_unfinished_is_a_gap_once():
    write(lines([1]), "a.jsonl")
    write('[{"id": 2}, {"id"', "b.json")
    load("*.json*", status=1)
    os.remove("b.json")
    assert "b.json is gone after line 1" in load("*.json*", status=1)
    load("*.json*")
    write('[{"id": 22}, {"id": 3}]', "b.json")
    assert "--reload b.json" in load("*.json*", status=1)


def test_follow_waits_for_a_file_and_picks_up_new_ones():
    with piping("in/*", "late.jsonl", *DB, "--follow", "--skip-copies") as process:
        assert "waiting for" in process.stderr.readline()
        os.mkdir("in")
        write(lines([1]) + '{"id": 2}', "late.jsonl")
        until(lambda: ids() == [1, 2])
        data = gzip.compress(b"id\n3\n4")
        write(data[:-12], "in/a.csv.gz")
        write("id\n5\n6", "in/b.csv")
        until(lambda: 5 in ids())
        write(data, "in/a.csv.gz")
        shutil.copy("late.jsonl", "in/copy.jsonl")
        until(lambda: 4 in ids())
        status, _, said = finish(process, signal.SIGTERM)
    assert (status, sorted(ids())) == (0, [1, 2, 3, 4, 5])
    assert "no end yet, and was not read, in in/b.csv" in said


def test_from_start_removes_the_letters_that_it_reads_again():
    query("CREATE TABLE events (id)")
    query("CREATE TRIGGER no BEFORE INSERT ON events BEGIN SELECT raise(ABORT, 'no'); END")
    write(lines([1, 2]))
    load("in.jsonl", status=3)
    assert "earlier runs: 2 dead letters" in load("in.jsonl")
    query("DROP TRIGGER no")
    assert "removed 2 dead letters" in load("in.jsonl", "--from-start")
    assert (ids(), len(DeadLetters("state"))) == ([1, 2], 0)


def test_map_changes_skips_and_fails_rows_one_by_one():
    write(
        "shared = {}\n"
        "def f(row):\n"
        "    id = row.pop('id')\n"
        "    shared['id'] = 12 // (id - 3)\n"
        "    return None if id == 2 else 'no row' if id == 4 else shared\n",
        "mapping.py",
    )
    write(lines(range(1, 6)))
    result = pipe("in.jsonl", *DB, "--dir", "state", "--map", "mapping:f", "--json")
    assert ": 2 written, 2 dead letters, 1 skipped by --map." in result.stderr
    assert (result.exit_code, json.loads(result.stdout)["read"], ids()) == (3, 5, [-6, 6])
    raised, wrong = DeadLetters("state")
    assert (raised.origin, raised.item, raised.replayable) == ("in.jsonl:3", '{"id":3}', False)
    assert ("ZeroDivisionError: integer division" in raised.error, wrong.origin) == (True, "in.jsonl:4")
    assert "Read 0" in load("in.jsonl", "--map", "mapping:f")
