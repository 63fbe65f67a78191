"""A CSV's header and delimiter are right, or the file is refused with the flag that settles them."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forebay import DeadLetters
from forebay.sources.files.formats.csv_records import Splitter
from forebay.sources.files.formats.header import CSVLayout
from tests.cli.piping import DB, append, load, pipe, query, rows, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def values():
    return [tuple(row.values()) for row in rows()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1.000000e+00,2.500000e+00\n3.000000e+00,4.500000e+00", [(1.0, 2.5), (3.0, 4.5)]),
        ("\ufeff0,1,2\n3,4,5\n", [(0, 1, 2), (3, 4, 5)]),
        ("Ann,1990,2020\nBob,1985,2019\n", [("Ann", 1990, 2020), ("Bob", 1985, 2019)]),
        ("Ann,2026-01-02\nBob,2026-01-03\n", [("Ann", "2026-01-02"), ("Bob", "2026-01-03")]),
        ("Ann,a@b.org\nBob,b@b.org\n", [("Ann", "a@b.org"), ("Bob", "b@b.org")]),
        ("tea,$3\nrice,$4\n", [("tea", "$3"), ("rice", "$4")]),
        ("Ann,09:30\nBob,10:00\n", [("Ann", "09:30"), ("Bob", "10:00")]),
        ("Ann,Rome\nBob,Rome\n", [("Ann", "Rome"), ("Bob", "Rome")]),
        ("A,x\nB,y\nC,z\nD,w\nE,v\nF,x\n", list(zip("ABCDEF", "xyzwvx", strict=True))),
        ("yes\nno\nyes\n", [("yes",), ("no",), ("yes",)]),
        ("ORD-9,tea\nORD-10,rice\n", [("ORD-9", "tea"), ("ORD-10", "rice")]),
        ("Ann,3 May 2026\nBob,4 June 2026\n", [("Ann", "3 May 2026"), ("Bob", "4 June 2026")]),
        ("1,5;2,5\n1,5;2,5\n", [(1.5, 2.5), (1.5, 2.5)]),
        (".5\n+7\n", [(".5",), ("+7",)]),
    ],
    ids=str,
)
def test_a_first_row_of_values_is_not_lost_to_the_header(text, expected):
    write(text, "in.csv")
    assert "--no-header" in load("in.csv", status=1)
    load("in.csv", "--no-header")
    assert values() == expected
    assert next(iter(rows()[0])) == "column_1"


@pytest.mark.parametrize(
    "text",
    [
        "name\nAnn,Rome\nBob,Oslo\n",
        "name\nAnn,Rome\nBob,Oslo\nCy,5\n",
        "name\nAnn,n/a\nBob,5\nCy,6\n",
        "name\nAnn,4\nBob,5\n",
        "name,\nAnn,Rome\nBob,Oslo\n",
    ],
)
def test_a_header_of_one_name_is_not_taken_for_a_title(text):
    write(text, "in.csv")
    result = pipe("in.csv", *DB)
    assert (result.exit_code, "--columns" in result.stderr) == (1, True)
    load("in.csv", "--header-line", 1, "--columns", "name,other")
    assert [row["name"] for row in rows()] == [line.split(",")[0] for line in text.split()[1:]]


@pytest.mark.parametrize(
    ("title", "line"), [("Customers\n", 2), ("Customers,,\n", 2), ("Customers, by city\n", 2)]
)
def test_a_title_that_may_be_a_header_is_settled_by_the_flag_or_by_the_table(title, line):
    write(title + "name,city,note\nAnn,Rome,a\nBob,Oslo,b\n", "in.csv")
    assert f"--header-line {line}" in load("in.csv", status=1)
    load("in.csv", "--header-line", line)
    write(title + "Name,City,Note\nCy,Bern,c\n", "next.csv")
    load("next.csv")
    assert [row["name"] for row in rows()] == ["Ann", "Bob", "Cy"]


def test_a_title_above_a_header_with_a_number_is_not_taken_for_the_header():
    write("Sales,,\nid,name,2024\n1,x,5\n", "in.csv")
    assert "--header-line" in load("in.csv", status=1)
    load("in.csv", "--header-line", 2)
    assert rows() == [{"id": 1, "name": "x", "2024": 5}]


def test_a_title_as_wide_as_the_table_is_not_taken_for_its_header():
    write("Sales, by month\n\nname,price\ntea,1\nrice,2\n", "in.csv")
    assert "--header-line 3" in load("in.csv", status=1)


@pytest.mark.parametrize(
    ("text", "names", "count"),
    [
        ("Customers\nas of May\n\nname,city\nAnn,Rome\n", ["name", "city"], 1),
        ("name,city\r\r\nAnn,unknown\r\r\nBob,5\r\r\n", ["name", "city"], 2),
        ("name,age,\nAnn,5,\n\nBob,unknown,x\nCy,6,\nDi,7,\n", ["name", "age", "column_3"], 4),
        ("place,1/22/20,1/23/20\nRome,0,5\n", ["place", "1/22/20", "1/23/20"], 1),
        ("Artikel;Preis, EUR\nTee;1,50\n", ["Artikel", "Preis, EUR"], 1),
        ("q1,top 10,2nd,a.1\n1,2,3,4\n", ["q1", "top 10", "2nd", "a.1"], 1),
        ("id,Cheese\n1,Cheese\n2,\n", ["id", "Cheese"], 2),
        ("address1,address2\nHigh St 1,Flat 2\nLow St 3,Flat 4\n", ["address1", "address2"], 2),
        ("a,a\nx,y\na,a\nz,w\n", ["a", "a_2"], 2),
    ],
    ids=str,
)
def test_a_plain_header_needs_no_flag(text, names, count):
    write(text, "in.csv")
    load("in.csv")
    assert (list(rows()[0]), len(rows())) == (names, count)


def test_without_a_header_the_columns_are_the_given_ones_or_the_tables():
    write("Report\n1,x,\n2,y,\n", "in.csv")
    assert "--header-line" in load("in.csv", "--no-header", status=1)
    load("in.csv", "--no-header", "--header-line", 2, "--columns", 'id, "a, b"')
    write("3,z\n", "next.csv")
    load("next.csv", "--no-header")
    append("id,a\n4\n", "next.csv")
    load("next.csv", "--no-header", status=3)
    assert query('SELECT id, "a, b" FROM events') == [(1, "x"), (2, "y"), (3, "z"), ("id", "a")]
    assert [letter.origin for letter in DeadLetters("state")] == ["next.csv:3"]
    append("6,x\n", "next.csv")
    said = load("next.csv", "--no-header", "--columns", "a,b,c", status=1)
    assert """--columns 'id,"a, b"'), but""" in said and "--columns a,b,c)" in said
    write("5,x,y\n", "wide.csv")
    assert "has 3 columns, but the table has 2" in load("wide.csv", "--no-header", status=1)


def test_columns_alone_renames_and_must_name_every_column():
    write("A,B\n1,x\nA,B\n2,y\n", "in.csv")
    for names in ("id", "id,name,more"):
        assert "has 2 columns, but --columns names" in load("in.csv", "--columns", names, status=1)
    load("in.csv", "--columns", "id,name")
    assert rows() == [{"id": 1, "name": "x"}, {"id": 2, "name": "y"}]


@pytest.mark.parametrize(("flag", "delimiter"), [("tab", "\t"), (r"\t", "\t"), (" ", " "), ("¦", "¦")])
def test_a_delimiter_can_be_given(flag, delimiter):
    write("a;b,c:d\nw;x,y:z\n".replace(":", delimiter), "in.csv")
    load("in.csv", "--delimiter", flag)
    assert rows() == [{"a;b,c": "w;x,y", "d": "z"}]


def test_two_delimiters_that_both_fit_are_refused():
    write("last, first;city, state\nDoe, Jo;Reno, NV\n", "in.csv")
    assert "--delimiter" in load("in.csv", status=1)


@pytest.mark.parametrize("flags", [("--delimiter", ";;"), ("--columns", "a,A"), ("--columns", "a,,b")])
def test_a_bad_flag_is_a_usage_error(flags):
    write("a,b\n1,2\n", "in.csv")
    assert flags[0] in load("in.csv", *flags, status=2)


def split(data, most_lines, nulls=frozenset()):
    """What each line's record comes to."""
    splitter = Splitter(CSVLayout(",", ["a", "b"], ["a", "b"]), most_lines, nulls)
    found = {}
    for records in (*splitter.feed(data), *splitter.finish()):
        found |= dict(zip(records.numbers, zip(*records.columns, strict=True), strict=True)) | records.faults
    return found


@settings(derandomize=True, max_examples=150)
@given(
    st.lists(
        st.sampled_from(
            ["x,y\n"] * 6 + [*'ab,,"" é\t\r\n\ufeff', "a,b\n", "\r\n", '"",\n', ",\n", 'x,"\ny"\n']
        )
    ),
    st.sampled_from([frozenset(), frozenset([""])]),
)
def test_a_regular_run_is_split_as_its_records_would_be_one_by_one(parts, nulls):
    data = "".join(parts).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Splitter, "_regular", lambda _: None)
        expected = split(data, 1000, nulls)
    assert split(data, 1, nulls) == split(data, 3, nulls) == split(data, 1000, nulls) == expected


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.tuples(st.text('x,"\r\n é').map("x".__add__), st.text('x,"\r\n é'))))
def test_what_the_csv_module_writes_comes_back_the_same(written):
    csv.writer(text := io.StringIO()).writerows(written)
    assert list(split(text.getvalue().encode(), 3).values()) == written


def test_a_row_of_totals_widens_no_column():
    write("id,n\n1,5\n2,5\nTotal,10\n", "in.csv")
    assert "Widened" not in load("in.csv", status=3)
    assert values() == [(1, 5), (2, 5)]
