"""With `--dir`, other flags or a longer last row never make a file's rows differ in silence."""

import gzip
import os

import pytest

from tests.cli.piping import append, ids, lines, load, query, rows, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")

WRAPPED = '{"old": [{"id": 1}], "new": [{"id": 2}, {"id": 3}]}\n'


@pytest.mark.parametrize(
    ("name", "text", "more", "first", "second"),
    [
        ("in.json", WRAPPED, WRAPPED, "--records old", "--records new"),
        ("in.json", WRAPPED, WRAPPED, "--records .", "--records new"),
        ("in.csv", "a,b\nc,d\n", "e,f\n", "--no-header", ""),
        ("in.csv", "a,b\nc,d\n", "e,f\n", "", "--no-header"),
        ("in.csv", "a,b\nc,d\ne,f\n", "g,h\n", "--header-line 2", ""),
        ("in.csv", "a b\nc d\n", "e f\n", "", "--delimiter b"),
        ("in.csv", "1,2\n", "3,4\n", "--no-header --columns a,b", "--no-header --columns b,a"),
        ("in.csv", "a,b\n1,2\n", "3,4\n", "--columns c,d", ""),
        ("in.jsonl", lines([1]), lines([2]), "--format lines", ""),
    ],
)
def test_a_file_is_carried_on_only_as_it_was_read_before(name, text, more, first, second):
    write(text, name)
    load(name, *first.split())
    before = rows()
    assert f"--reload {name}" in load(name, *second.split(), status=1)
    append(more, name)
    said = load(name, *second.split(), status=1)
    assert rows() == before
    advised = said.partition("was loaded as (")[2].partition(")")[0]
    load(name, *advised.split())
    assert len(rows()) == len(before) + 1


def test_reload_reads_an_unchanged_file_with_the_new_flags_once():
    write("tea,green\nrice,white\n", "in.csv")
    load(".")
    query("DELETE FROM events")
    flags = ("--no-header", "--columns", "tea,green")
    assert "--reload" in load(".", *flags, status=1)
    for _ in range(2):
        load(".", *flags, "--reload", "in.csv")
        os.utime("in.csv")
    assert [row["tea"] for row in rows()] == ["tea", "rice"]


def test_reload_reads_an_unchanged_file_with_other_names():
    write("1,2\n", "in.csv")
    load("in.csv", "--no-header", "--columns", "a,b")
    load("in.csv", "--no-header", "--columns", "b,a", "--reload", "in.csv")
    assert rows() == [{"a": 1, "b": 2}, {"a": 2, "b": 1}]


def test_a_file_goes_on_if_the_table_gives_the_names_that_the_flag_gave():
    write("1,2\n", "in.csv")
    load("in.csv", "--no-header", "--columns", "a,b")
    append("3,4\n", "in.csv")
    load("in.csv", "--no-header")
    assert rows() == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]


def test_a_copy_is_known_whatever_flags_read_it():
    for name in "a.csv", "b.csv":
        write("tea,green\nrice,white\n", name)
    write("salt,grey\n", "c.csv")
    load("a.csv")
    assert "b.csv has the same text as a.csv" in load("b.csv", "c.csv", "--no-header", status=1)
    load("b.csv", "--no-header", "--skip-copies")
    assert [row["tea"] for row in rows()] == ["rice", "salt"]


def test_a_file_that_is_cut_short_gives_its_rows_after_one_of_another_format():
    write("id\n0\n", "a.csv")
    load("a.csv")
    write(gzip.compress(lines([1, 2]).encode())[:-4], "b.jsonl.gz")
    assert "cut short" in load("b.jsonl.gz", status=1)
    assert ids() == [0, 1, 2]


def test_a_renamed_file_is_not_taken_for_a_new_one_because_its_flags_differ():
    write("tea,green\nrice,white\n", "a.csv")
    load(".", "--no-header")
    os.rename("a.csv", "b.csv")
    assert "--no-header" in load(".", status=1)
    load(".", "--no-header")
    assert len(rows()) == 2


def test_a_folder_run_leaves_alone_a_file_that_was_loaded_with_its_own_flags():
    write("id\n1\n", "a.csv")
    write("2\n", "b.csv")
    load("b.csv", "--no-header", "--columns", "id")
    load(".")
    load(".", "--header-line", 1)  # which is what was found for a.csv
    assert ids() == [2, 1]


@pytest.mark.parametrize("added", ["0", "0\nrice,2\n"])
def test_a_longer_last_cell_is_an_edit(added):
    write("sku,qty\ntea,1", "in.csv")
    load("in.csv", "--key", "sku")
    append(added, "in.csv")
    assert "was edited" in load("in.csv", status=1)
    load("in.csv", "--key", "sku", "--on-conflict", "update")
    assert query("SELECT qty FROM events WHERE sku = 'tea'") == [(10,)]


def test_only_a_refusal_that_a_flag_settles_says_to_load_the_file_by_itself():
    write("[1, 2]", "values.json")
    write('id,n\n1,"7,777"\n', "ambiguous.csv")
    said = load(".", status=1).splitlines()
    assert [(line.split()[1], line.count("by itself")) for line in said] == [
        ("./ambiguous.csv:2:", 1),
        ("./values.json", 0),
    ]
