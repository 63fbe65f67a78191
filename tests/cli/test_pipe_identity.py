"""`forebay pipe --dir` knows a file by its path: copies, renames, edits, and the flags that settle them."""

import gzip
import os
import shutil
from pathlib import Path

import pytest

from tests.cli.piping import DB, append, ids, lines, load, pipe, query, rows, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")

UPSERT = ("--key", "id", "--on-conflict", "update")


def compress(name):
    write(gzip.compress(Path(name).read_bytes()), f"{name}.gz")
    os.remove(name)


@pytest.mark.parametrize("flags", [(), ("--dir", "state")])
@pytest.mark.parametrize("names", [("shop1.csv", "shop2.csv"), ("shop2.csv", "shop1.csv")])
def test_a_file_that_begins_as_another_does_is_loaded_whole(names, flags):
    write("sku,qty\ntea,1\n", "shop1.csv")
    write("sku,qty\ntea,1\nrice,2\n", "shop2.csv")
    assert pipe(*names, *DB, *flags).exit_code == 0
    assert sorted(row["sku"] for row in rows()) == ["rice", "tea", "tea"]


@pytest.mark.parametrize("original", ["stays", "has grown", "is gone"])
def test_a_copy_is_refused_on_every_run_until_a_flag_settles_it(original):
    write(lines([1]), "jan.jsonl")
    load("*.jsonl")
    shutil.copy("jan.jsonl", "mar.jsonl")
    shutil.copy("jan.jsonl", "may.jsonl")
    if original == "has grown":
        append(lines([2]), "jan.jsonl")
    elif original == "is gone":
        os.remove("jan.jsonl")
    for _ in range(2):
        said = load("*.jsonl", status=1).splitlines()[-1]
        assert "may.jsonl has the same text as jan.jsonl" in said
        assert "--skip-copies" in said
        assert "--reload may.jsonl" in said
    assert "mar.jsonl (a copy of jan.jsonl)" in load("*.jsonl", "--skip-copies", "--reload", "may.jsonl")
    load("*.jsonl")
    assert ids().count(1) == 2
    load("*.jsonl", "--reload", "mar.jsonl")
    load("*.jsonl", "--reload", "mar.jsonl")
    assert ids().count(1) == 3


def test_files_that_change_names_with_one_another_are_not_loaded_again():
    write(lines([1]), "a.jsonl")
    write(lines([2]), "b.jsonl")
    load("*.jsonl")
    for old, new in ("a", "c"), ("b", "a"), ("c", "b"):
        os.rename(f"{old}.jsonl", f"{new}.jsonl")
    os.symlink("b.jsonl", "latest.jsonl")
    load("*.jsonl")
    append(lines([3]), "b.jsonl")
    load("*.jsonl")
    assert ids() == [1, 2, 3]


def test_the_same_inode_with_another_time_is_not_the_same_file():
    write(lines([1]), "a.jsonl")
    load("*.jsonl")
    os.rename("a.jsonl", "b.jsonl")
    os.utime("b.jsonl", (0, 0))
    assert "same text" in load("*.jsonl", status=1)
    append(lines([2]), "b.jsonl")
    assert "give it its old name" in load("*.jsonl", status=1)
    os.rename("b.jsonl", "a.jsonl")
    load("*.jsonl")
    assert ids() == [1, 2]


def test_a_path_is_free_once_its_file_has_been_seen_under_another_name():
    write(lines([1]))
    load("*.jsonl")
    os.rename("in.jsonl", "jan.jsonl")
    load("*.jsonl")
    write(lines([1, 2]))
    load("*.jsonl")
    assert ids() == [1, 1, 2]


def test_files_whose_names_differ_by_a_compression_suffix_are_one_only_if_their_texts_agree():
    write(lines([1]), "a.jsonl")
    write(gzip.compress(lines([2]).encode()), "a.jsonl.gz")
    write(lines([3, 4]), "b.jsonl")
    write(gzip.compress(lines([3]).encode()), "b.jsonl.gz")
    load(".")
    load(".")
    assert ids() == [1, 2, 3, 4]


@pytest.mark.parametrize("corrected", [[9, 2], [1, 9], [1], []])
@pytest.mark.parametrize("then", [os.stat, compress])
def test_a_corrected_file_is_refused_and_then_reloaded_alone(corrected, then):
    write(lines([1, 2]), "a.jsonl")
    write(lines([3]), "b.jsonl")
    load(".")
    write(lines(corrected), "a.jsonl")
    then("a.jsonl")
    [name] = Path().glob("a.*")
    for _ in range(2):
        assert load(".", status=1).endswith(f"pass --reload ./{name}\n")
    for _ in range(2):
        load(".", "--reload", name)
    assert ids() == [1, 2, 3, *corrected]


def test_reload_carries_on_with_a_file_that_has_only_grown():
    write(lines([1]))
    load("in.jsonl", "--reload", "in.jsonl")
    append(lines([2]))
    load("in.jsonl", "--reload", "in.jsonl")
    assert ids() == [1, 2]
    assert "none of the files" in load("in.jsonl", "--reload", "other.jsonl", status=2)


def test_an_upsert_takes_copies_and_edits_unless_later_rows_could_be_overwritten():
    write("id,v\n1,a\n", "1.csv")
    write("id,v\n1,a\n", "2.csv")
    load("*.csv", *UPSERT)
    for value in "bab":
        write(f"id,v\n1,{value}\n", "2.csv")
        load("*.csv", *UPSERT)
        assert rows() == [{"id": 1, "v": value}]
    write("id,v\n1,c\n", "1.csv")
    assert "rows of 2.csv, which was loaded after it" in load("*.csv", *UPSERT, status=1)
    assert rows() == [{"id": 1, "v": "b"}]
    load("*.csv", *UPSERT, "--reload", "1.csv")
    assert rows() == [{"id": 1, "v": "c"}]


def test_rows_appended_to_an_earlier_file_count_as_loaded_later():
    write("id,v\n1,a\n", "1.csv")
    write("id,v\n2,b\n", "2.csv")
    load("*.csv", *UPSERT)
    append("2,c\n", "1.csv")
    load("*.csv", *UPSERT)
    write("id,v\n2,B\n", "2.csv")
    assert "rows of 1.csv" in load("*.csv", *UPSERT, status=1)


@pytest.mark.parametrize(("flag", "status", "expected"), [("--newer", 0, [5, 2]), ("--add", 1, [1, 2])])
def test_an_edit_is_safe_with_newer_and_never_with_add(flag, status, expected):
    write("id,n\n1,1\n", "1.csv")
    write("id,n\n2,2\n", "2.csv")
    load("*.csv", *UPSERT, flag, "n")
    write("id,n\n1,5\n", "1.csv")
    load("*.csv", *UPSERT, flag, "n", status=status)
    assert [row["n"] for row in rows()] == expected


def test_the_source_column_finds_the_rows_of_a_file():
    write("def f(row):\n    return {'id': row['id'] * 10}\n", "tenfold.py")
    write(lines([1]), "a.jsonl")
    write("id\n2\n", "b.csv")
    load(".", "--source-column", "file", "--map", "tenfold:f")
    assert rows() == [{"id": 10, "file": "a.jsonl"}, {"id": 20, "file": "b.csv"}]
    write("id,file\n3,mine\n", "c.csv")
    assert "another name" in load("c.csv", "--source-column", "file", status=1)
    assert query("SELECT count(*) FROM events") == [(2,)]
    assert pipe("-", *DB, "--source-column", "file").exit_code == 2


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_file_in_another_encoding_is_loaded_by_itself_and_then_left_alone(encoding):
    write("id,name\n1,Zoë\n", "a.csv")
    write("id,name\n2,Zoë\n".encode(encoding), "b.csv")
    assert "load this file by itself" in load("*.csv", status=1)
    assert "by itself" not in load("b.csv", status=1)
    load("b.csv", "--encoding", encoding)
    load("*.csv")
    assert [row["name"] for row in rows()] == ["Zoë", "Zoë"]


def test_a_name_that_begins_with_an_underscore_must_be_asked_for():
    write(lines([1]), "a.json")
    write(lines([2]), "_b.json")
    write(lines([3]), "_c.json")
    assert "_b.json, _c.json" in load("*.json")
    assert ids() == [1]
    load("_b.json")
    load("_*.json")
    assert ids() == [1, 2, 3]


@pytest.mark.parametrize(("body", "status"), [("row['n'] = 1", 2), ("return row.update(n=1)", 0)])
def test_a_map_that_returns_no_row_leaves_the_file_to_be_loaded(body, status):
    write(f"def broken(row):\n    {body}\ndef mended(row):\n    return row\n", f"forgetful{status}.py")
    write(lines([1, 2]))
    assert "every row" in load("in.jsonl", "--map", f"forgetful{status}:broken", status=status)
    load("in.jsonl", "--map", f"forgetful{status}:mended")
    assert ids() == [1, 2]


def test_a_map_whose_decorator_returns_the_row_is_not_refused():
    write(
        "import functools\n"
        "def in_place(change):\n"
        "    return functools.wraps(change)(lambda row: change(row) or row)\n"
        "@in_place\n"
        "def f(row):\n"
        "    row['id'] += 1\n",
        "decorated.py",
    )
    write(lines([1]))
    load("in.jsonl", "--map", "decorated:f")
    assert ids() == [2]


def test_a_longer_text_is_no_copy_of_a_compressed_file_of_its_size():
    write(gzip.compress(b"id\n1\n"), "a.csv.gz")
    write("id\n1\n".ljust(os.path.getsize("a.csv.gz") - 2, "\n") + "2\n", "b.csv")
    load(".", "--skip-copies")
    assert ids() == [1, 1, 2]


def test_a_file_that_was_reloaded_while_compressed_is_known_when_it_is_unpacked():
    write(lines([1]))
    load(".")
    write(lines([2]))
    compress("in.jsonl")
    load(".", "--reload", "in.jsonl.gz")
    os.remove("in.jsonl.gz")
    write(lines([2]))
    load(".")
    assert ids() == [1, 2]
