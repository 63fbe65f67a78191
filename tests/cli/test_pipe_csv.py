"""`forebay pipe` on CSV as spreadsheets save it."""

import json

import pytest

from forebay import DeadLetters
from tests.cli.piping import append, ids, load, query, rows, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")

CLEAN = [{"id": 1, "name": "Zoë", "price": 1234.5}, {"id": 2, "name": "a,\nb", "price": None}]


def column(cells, *flags, type=None, delimiter=",", status=0):
    """What the cells of one column come to, and what was said."""
    if type:
        query(f"CREATE TABLE events (id, value {type})")
    write(
        f"id{delimiter}value\n" + "".join(f'{id}{delimiter}"{cell}"\n' for id, cell in enumerate(cells)),
        "in.csv",
    )
    said = load("in.csv", *flags, status=status)
    return [row["value"] for row in rows()] if ids() else [], said


@pytest.mark.parametrize(
    "text",
    [
        'id,name,price\n1,Zoë,1234.5\n2,"a,\nb",\n',
        '\ufeffID ; Name;PRICE \r\n1;Zoë;1.234,5\r\n2;"a,\nb";\r\n;;\r\n;;\r\n',
        'sep=|\rid|name|price\r1|Zoë| 1,234.50 \r\r2|"a,\nb"|',
        'Sales, by month\n\nid,name,price,\n1,Zoë,1234.5,\n  \n2,"a,\nb",,\n',
        'Sales,,\n,,\nid,name,price\n1,Zoë,1.2345E+03\n2,"a,\nb",\n',
        'Exported,2026-03-02,\nBy,Ann,\n,,\nid,name,price\n1,Zoë,1234.5\n2,"a,\nb",\n',
        'Sales,North,\nid,name,price\n1,Zoë,1234.5\n2,"a,\nb",\n',
        '# made by a script\nid, name, price\n1, Zoë, 1234.5\nid, name, price\n2, "a,\nb", \n',
    ],
)
@pytest.mark.parametrize("types", ["id, name, price", "id INTEGER, name TEXT, price REAL"])
def test_the_same_table_however_it_was_saved(text, types):
    query(f"CREATE TABLE events ({types})")
    write(text, "in.CSV")
    load("in.CSV")
    assert repr(rows()) == repr(CLEAN)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-20", "", "9223372036854775807"], [1, -20, None, 2**63 - 1]),
        (["1", "19.90", ".5", "1e-05", "0.30000000000000004"], [1.0, 19.9, 0.5, 1e-05, 0.30000000000000004]),
        (["1,234,567", "1,234"], [1234567, 1234]),
        *(
            (["1", odd], ["1", odd])
            for odd in ["007", "+4915", "12E3", "555 123 456", "9" * 20, "n/a", "1_0", "\uff11", "1.5e999"]
        ),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["192.168.100.200"], ["192.168.100.200"]),
        (["01/02/2026"], ["01/02/2026"]),
        (["1.5", "0.12345678901234567891"], ["1.5", "0.12345678901234567891"]),
    ],
    ids=str,
)
def test_a_new_column_is_numeric_only_if_that_loses_nothing(cells, values):
    assert repr(column(cells)[0]) == repr(values)


def test_the_letter_for_a_bad_cell_has_the_other_cells_as_they_were_understood():
    query("CREATE TABLE events (id INTEGER, price REAL, day DATE)")
    write("id;price;day\nx;1.234;01/02/2026\n", "in.csv")
    load("in.csv", "--decimal-comma", "--day-first", status=3)
    [letter] = DeadLetters("state")
    assert json.loads(letter.item) == {"id": "x", "price": 1234, "day": "2026-02-01"}


def test_a_new_column_suits_the_last_row_of_the_last_file():
    write("id,zip\n" + "1,12345\n" * 3000, "a.csv")
    write("ID,Zip\n" + "2,12345\n" * 3000 + "3,007\n", "b.csv")
    load("*.csv")
    assert query("SELECT DISTINCT id, zip FROM events") == [(1, "12345"), (2, "12345"), (3, "007")]


@pytest.mark.parametrize(
    ("type", "cells", "values"),
    [
        ("TEXT", ["1.50", " 7 ", ""], ["1.50", " 7 ", None]),
        ("TEXT NOT NULL", [""], [""]),
        ("INTEGER", ["007", "12.0", "1e3", "1.5", "n/a"], [7, 12, 1000]),
        ("REAL", ["1,5", "1.234", "1\xa0000,25", "$3"], [1.5, 1234.0, 1000.25]),
        ("BOOLEAN", ["TRUE", "no", "1", "maybe"], [1, 0, 1]),
        ("DATE", ["01/02/2026", "31/1/2026", "30/02/2026"], ["2026-02-01", "2026-01-31"]),
        ("DATE", ["1/2/2026", "1/31/2026", "1/2/26", "45293"], ["2026-01-02", "2026-01-31"]),
        ("DATE", ["01.02.2026", "2026/2/1", "1 Feb 2026", "February 1, 2026"], ["2026-02-01"] * 4),
        (
            "DATETIME",
            ["1/31/2026 12:05 AM", "1/31/2026 1:05:09 pm"],
            ["2026-01-31 00:05:00", "2026-01-31 13:05:09"],
        ),
    ],
    ids=str,
)
def test_cells_follow_the_type_of_their_column(type, cells, values):
    bad = cells[len(values) :]
    assert repr(column(cells, type=type, status=3 if bad else 0)[0]) == repr(values)
    assert [json.loads(letter.item)["value"] for letter in DeadLetters("state")] == bad
    assert all('column "value"' in letter.error for letter in DeadLetters("state"))


@pytest.mark.parametrize(
    ("type", "delimiter", "cell", "flag", "value"),
    [
        (None, ",", "1,234", "--decimal-point", 1234),
        (None, ",", "1,2", "--decimal-point", "1,2"),
        (None, ";", "1.234", "--decimal-comma", 1234),
        ("REAL", ";", "1,234", "--decimal-comma", 1.234),
        ("DATE", ",", "01/02/2026", "--day-first", "2026-02-01"),
        ("DATE", ",", "01/02/2026", "--month-first", "2026-01-02"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_flag_that_settles_it(type, delimiter, cell, flag, value):
    written, said = column(["", cell], type=type, delimiter=delimiter, status=1)
    assert written == []
    assert f'in.csv:3: "{cell}" in column "value" is ambiguous' in said
    assert flag in said
    load("in.csv", flag)
    assert [row["value"] for row in rows()] == [None, value]


@pytest.mark.parametrize(
    ("data", "cause", "flags"),
    [
        ("id,name\n1,Zoë\n".encode("cp1252"), "in.csv:2 is not UTF-8", ["--encoding", "cp1252"]),
        ("id,name\n1,Zoë\n".encode("utf-16"), "--encoding utf-16", ["--encoding", "utf-16"]),
        ("Ann,34\nid,name\n1,Zoë\n", "values where the names", ["--header-line", 2]),
        ('{"id": 1, "name": "Zoë"}\n', "looks like JSON Lines", ["--format", "jsonl"]),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_file_that_would_be_misread_gets_one_message(data, cause, flags):
    write(data, "in.csv")
    (said,) = load("in.csv", status=1).splitlines()
    assert cause in said
    load("in.csv", *flags)
    assert rows() == [{"id": 1, "name": "Zoë"}]


def test_later_rows_are_converted_as_the_earlier_ones_were():
    write("day;price\n01/02/2026;3,50\n", "in.csv")
    load("in.csv", "--day-first")
    append("03/02/2026;n/a\n04/02/2026;2,10\n", "in.csv")
    load("in.csv", "--day-first")
    assert query("SELECT * FROM events") == [("2026-02-01", 3.5), ("2026-02-03", "n/a"), ("2026-02-04", 2.1)]


def test_a_single_column_may_hold_delimiters_if_its_header_is_given():
    write("genres\na|b\nc|d, e\n", "in.csv")
    load("in.csv", "--header-line", 1)
    assert rows() == [{"genres": "a|b"}, {"genres": "c|d, e"}]


def test_a_bad_row_is_a_dead_letter_with_its_line():
    write('id,name,n\n1,"é\né",5\n2\n3,x,5,6\n'.encode() + b"4,\xff,5\n5,y,5\nTotal,,10\n", "in.csv")
    load("in.csv", status=3)
    assert ids() == [1, 5]
    assert [(letter.origin, letter.item) for letter in DeadLetters("state")] == [
        ("in.csv:4", "2"),
        ("in.csv:5", "3,x,5,6"),
        ("in.csv:6", b"4,\xff,5"),
        ("in.csv:8", '{"id":"Total","name":null,"n":10}'),
    ]


def test_the_last_row_of_a_log_is_never_continued_in_silence():
    write("id,a,b\n1,x,y\n2,x", name := "app.log.csv")
    load(name, status=3)
    append(",y", name)
    load(name)
    append("\n3,x,y", name)
    load(name)
    append("z\n4,x,y\n", name)
    load(name, status=3)
    assert ids() == [1, 2, 3, 4]
    assert [letter.item for letter in DeadLetters("state")] == ["z"]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("in.csv", ",a,A,a_2\n0,1,2,3\n", [{"column_1": 0, "a": 1, "A_3": 2, "a_2": 3}]),
        ("in.csv", "country,2020,2021\nx,1,2\n", [{"country": "x", "2020": 1, "2021": 2}]),
        ("in.csv", "name\nx\n\ny\n", [{"name": "x"}, {"name": "y"}]),
        ("in.csv", "name\nx\ny, z\n", [{"name": "x"}, {"name": "y, z"}]),
        ("in.tsv", "a,b\n1,2\n", [{"a": 1, "b": 2}]),
        ("in.tsv", "a,b\tc\nx,y,z\t2\n", [{"a,b": "x,y,z", "c": 2}]),
    ],
)
def test_unusual_headers(name, text, expected):
    write(text, name)
    write("\n\n", "blank.csv")
    load(name, "blank.csv")
    assert rows() == expected


def test_a_stray_note_does_not_make_its_row_the_header():
    write("name,city,,,\nAnn,Rome,,,\nBob,Oslo,,,call him\nCy,Bern,,,\n", "in.csv")
    load("in.csv")
    assert query("SELECT name, column_5 FROM events") == [("Ann", None), ("Bob", "call him"), ("Cy", None)]


@pytest.mark.parametrize(
    "text", ["name,city,,\nAnn,Rome,a,b\nBob,Oslo,c,d\nCy,Bern,e,f\n", "name,\nAnn,\nBob,call him\nCy,\n"]
)
def test_what_may_be_a_title_or_a_header_with_unnamed_columns_is_refused_until_told(text):
    write(text, "in.csv")
    said = load("in.csv", status=1)
    assert "leaves columns unnamed" in said and "--header-line" in said
    load("in.csv", "--header-line", 1)
    assert query("SELECT name FROM events") == [("Ann",), ("Bob",), ("Cy",)]
