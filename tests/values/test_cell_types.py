"""The type of a column that `forebay pipe` makes, how it is widened, and the flags about cells."""

import json
from datetime import date, datetime
from decimal import Decimal

import pytest
from click.testing import CliRunner

from forebay import DeadLetters
from forebay.cli import main
from tests import needs
from tests.cli.piping import finish, pipe, piping, send, until, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")

DATABASES = ["sqlite", "postgres", pytest.param("mariadb", marks=pytest.mark.slow)]


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def db(request, open_database):
    db = open_database(name := getattr(request, "param", "postgres"))
    db.url, db.is_sqlite = f"sqlite:///{db.path}" if name == "sqlite" else db.server.url, name == "sqlite"
    return db


def on(*names):
    return pytest.mark.parametrize("db", names, indirect=True)


def load(db, text, *flags, name="in.csv", status=0, create=True):
    write(text, name)
    result = pipe(name, db.url, "--table", "events", *(["--create"] if create else []), *flags)
    assert result.exit_code == status, result.stderr
    return result.stderr


def types_of(db):
    query = "SELECT format_type(atttypid, NULL) FROM pg_attribute WHERE attrelid = 'events'::regclass"
    return [type for (type,) in db.sql(f"{query} AND attnum > 0 ORDER BY attnum")]


def test_a_new_column_gets_one_type_from_all_its_cells(db):
    columns = [
        ("bigint", "1", "-2"),
        ("double precision", "1", "2.50"),
        ("numeric", "1.5", "0.12345678901234567891"),
        ("boolean", "TRUE", "false"),
        ("date", "2026-03-02", ""),
        ("timestamp without time zone", "2026-03-02 09:14", "2026-03-02T09:14:07.5"),
        ("timestamp with time zone", "2026-03-02T09:14:07Z", "2026-03-02 09:14:07+05:30"),
        *(("text", "1", odd) for odd in ("007", "+1555", "true")),
        ("text", "NO", "ON"),
        ("text", "2026-03-02", "2026-03-02 09:14"),
        ("text", "2026-03-02 09:14", "2026-03-02 09:14Z"),
        ("text", "31/12/2026", "01/02/2026"),
    ]
    types, *rows = zip(*columns, strict=True)
    load(db, "\n".join(map(",".join, [[f"c{n}" for n in range(len(types))], *rows])) + "\n")
    assert types_of(db) == list(types)


@on("sqlite")
@pytest.mark.parametrize(
    ("cells", "line"),
    [
        (["01/02/2026", "12/25/2026", "12/26/2026"], 3),
        (["01/02/2026", "2026-02-02", "TBD"], 4),
        (["01/02/2026", "soon", "later"], None),
        (["01/02/2026", "25/12/2026", ""], None),
    ],
)
def test_dates_that_stay_text_in_spite_of_the_flag_are_explained(db, cells, line):
    log = load(db, "id,day\n" + "".join(f"1,{cell}\n" for cell in cells), "--day-first")
    assert (f"in.csv:{line} has no date that fits --day-first" in log) if line else ("is text" not in log)


@on(*DATABASES)
def test_a_later_run_widens_a_column_and_says_so(db):
    load(db, "id,zip,price\n1,94110,10\n")
    *log, closing_line = load(db, "id,zip,price\n2,02134,10.50\n").splitlines()
    first = 94110 if db.is_sqlite else "94110"
    assert db.rows() == [(1, first, 10), (2, "02134", 10.5)]
    assert 'widened column "zip"' in "".join(log) and 'Widened column "zip"' in closing_line


@on(*DATABASES)
def test_a_code_is_never_the_key_of_the_number_that_it_resembles(db):
    upsert = "--key", "code", "--on-conflict", "update"
    load(db, "code,n\n7,1\n8,2\n", *upsert)
    load(db, "code,n\n007,3\n8,4\n", *upsert)
    load(db, "code,n\n8,5\n", *upsert)
    assert [(str(code), n) for code, n in db.rows(order="n")] == [("7", 1), ("007", 3), ("8", 5)]


def test_without_create_a_cell_that_would_change_is_refused_with_the_flag(db):
    load(db, "zip\n94110\n")
    load(db, "zip\n02134\n10001\n", "--dir", "state", create=False, status=3)
    [letter] = DeadLetters("state")
    assert "--create" in letter.error and json.loads(letter.item) == {"zip": "02134"}
    load(db, '{"zip": "02134"}\n{"zip": "10002"}\n', name="in.jsonl", create=False, status=3)
    assert db.rows() == [(10001,), (10002,), (94110,)]


@pytest.mark.slow
def test_a_stream_that_was_judged_by_its_start_widens_its_column(db):
    with piping("-", db.url, "--table", "events", "--create", "--format", "csv", "--json") as process:
        send(process, "id,v\n1,1.5\n")
        until(lambda: db.sql("SELECT to_regclass('events')") != [(None,)])
        send(process, "2,007\n")
        until(lambda: len(db.ids()) == 2)
        send(process, "3,2.50\n")
        process.stdin.close()
        assert finish(process)[0] == 0
    assert db.rows() == [(1, "1.5"), (2, "007"), (3, "2.50")]


@on(*DATABASES)
def test_the_cells_of_a_text_column_are_never_converted(db):
    load(db, "id,name\n1,3 Marbles 1000\n2,31/12/2026\n", "--day-first")
    load(db, "id,name\n3,01/02/2026\n", "--day-first")
    load(db, "id,name\n4,1.50\n")
    assert [name for _, name in db.rows()] == ["3 Marbles 1000", "31/12/2026", "01/02/2026", "1.50"]


def test_a_column_that_one_file_has_widened_is_text_for_the_next_file(db):
    load(db, "id,v\n1,1.5\n")
    write("id,v\n2,n/a\n", "a.csv")
    write('id,v\n3,2.50\n4,"1,234"\n', "b.csv")
    assert pipe("a.csv", "b.csv", db.url, "--table", "events", "--create").exit_code == 0
    assert db.rows() == [(1, "1.5"), (2, "n/a"), (3, "2.50"), (4, "1,234")]


def test_a_text_column_under_a_shortened_name_is_known_as_text(db):
    load(db, f"id,{'h' * 70}\n1,a\n")
    load(db, f"id,{'h' * 70}\n2,1.50\n")
    assert db.rows() == [(1, "a"), (2, "1.50")]


@on("sqlite")
def test_a_column_that_sqlite_has_filled_with_text_is_text(db):
    load(db, '{"id": 1, "zip": "94110"}\n', name="in.jsonl")
    load(db, "id,zip\n2,10001\n")
    assert db.rows() == [(1, "94110"), (2, "10001")]


@on(*DATABASES)
def test_an_ambiguous_date_for_a_date_column_is_refused_rather_than_widened(db):
    load(db, "day\n01/02/2026\n", "--day-first")
    assert "--day-first or --month-first" in load(db, "day\n03/02/2026\n", status=1)
    load(db, "day\n03/02/2026\n", "--day-first")
    assert [str(day) for (day,) in db.rows()] == ["2026-02-01", "2026-02-03"]


@on(*DATABASES)
@pytest.mark.parametrize("format", ["csv", "jsonl"])
def test_type_declares_a_column_for_later_runs_too(db, format):
    def text(*rows):
        if format == "csv":
            return "zip,n\n" + "".join(f"{zip},{n}\n" for zip, n in rows)
        return "".join(json.dumps({"zip": zip, "n": n}) + "\n" for zip, n in rows)

    flags = "--type", "zip=text", "--type", "n=integer"
    load(db, text((94110, "007"), (1, "many")), *flags, name=f"in.{format}", status=3)
    load(db, text((95000, "008")), name=f"in.{format}")
    assert db.rows() == [("94110", 7), ("95000", 8)]


def test_every_type_can_be_declared(db):
    cells = {"text": "1", "integer": "01", "decimal": "1.50", "float": "1", "boolean": "yes"}
    cells |= {"date": "31/12/2026", "timestamp": "2026-03-02", "json": "[1.10]"}
    flags = [word for kind in cells for word in ("--type", f"{kind}={kind}")]
    load(db, f"{','.join(cells).upper()}\n{','.join(cells.values())}\n", *flags)
    assert repr(
        db.rows('text, "integer", "decimal", "float", "boolean", date, "timestamp", json::text')
    ) == repr([("1", 1, Decimal("1.50"), 1.0, True, date(2026, 12, 31), datetime(2026, 3, 2), "[1.10]")])


def test_type_text_widens_a_column_that_was_made_before(db):
    load(db, "zip\n94110\n")
    load(db, '{"zip": 1}\n', "--type", "zip=text", name="in.jsonl")
    assert db.rows() == [("1",), ("94110",)]


def test_type_converts_the_dates_for_a_text_column(db):
    db.create("day TEXT")
    load(db, "day\n01/02/2026\n", "--day-first", "--type", "day=date")
    assert db.rows() == [("2026-02-01",)]


def test_type_reads_the_cells_for_a_destination_without_columns():
    write('zip,on,doc,ok\n94110,yes,"{""a"": 1}",true\n', "in.csv")
    flags = "--type", "zip=text", "--type", "on=boolean", "--type", "doc=json", "--type", "typo=date"
    assert '"typo", which in.csv does not have' in pipe("in.csv", "jsonl:///out.jsonl", *flags).stderr
    with open("out.jsonl") as file:
        assert json.load(file) == {"zip": "94110", "on": True, "doc": {"a": 1}, "ok": "true"}


@pytest.mark.parametrize(("given", "advice"), [("zip", "COLUMN=TYPE"), ("zip=string", "choose from text")])
def test_a_mistake_in_type_is_explained(given, advice):
    result = pipe("-", "sqlite:///events.db", "--table", "events", "--type", given)
    assert result.exit_code == 2 and advice in result.stderr


@on("sqlite")
@pytest.mark.parametrize(
    ("name", "flags", "values"),
    [
        ("in.csv", [], ["1", None, None, "NA", "NA", "\\N"]),
        ("in.tsv", [], ["1", None, None, "NA", "NA", None]),
        ("in.tsv", ["--null", "NA"], ["1", None, None, None, None, "\\N"]),
        ("in.csv", ["--null", "NA", "--null", "\\N"], [1, None, None, None, None, None]),
        ("in.csv", ["--keep-empty"], ["1", None, "", "NA", "NA", "\\N"]),
        ("in.tsv", ["--keep-empty", "--null", "NA"], ["1", None, "", None, "NA", "\\N"]),
    ],
    ids=str,
)
def test_which_cells_are_null(db, name, flags, values):
    cells = ["1", "", '""', "NA", '"NA"', "\\N"]
    text = "id,note,v\n" + "".join(f'{id},"a""",{cell}\n' for id, cell in enumerate(cells))
    load(db, text.replace(",", "\t") if name == "in.tsv" else text, *flags, name=name)
    assert [value for _, _, value in db.rows()] == values


@on("sqlite")
def test_the_letter_for_a_word_in_a_column_of_numbers_names_the_flag(db):
    db.create("id INT, n INT")
    load(db, "id,n\n1,5\n2,NA\n", "--dir", "state", status=3)
    [letter] = DeadLetters("state")
    assert 'column "n"' in letter.error and "--null" in letter.error


@on("sqlite")
def test_keep_empty_keeps_the_nulls_of_a_single_column(db):
    load(db, 'v\na\n\n""\n', "--keep-empty")
    assert db.rows(order="rowid") == [("a",), (None,), ("",)]


@on("sqlite")
@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["-2,56"], [-2.56]),
        (["750,00"], [750.0]),
        (["12,50", "3,99"], [12.5, 3.99]),
        (["1,5", "0,25"], [1.5, 0.25]),
    ],
    ids=str,
)
def test_a_decimal_comma_that_can_be_nothing_else_needs_no_flag(db, cells, values):
    load(db, "id,v\n" + "".join(f'{id},"{cell}"\n' for id, cell in enumerate(cells)))
    assert [value for _, value in db.rows()] == values


@on(*DATABASES)
def test_a_header_alone_makes_the_table_and_leaves_its_types_to_the_first_rows(db):
    upsert = "--key", "id", "--on-conflict", "update"
    load(db, "id,zip,price\n", *upsert)
    assert db.rows("id, zip, price") == []
    load(db, "id,zip,price\n1,94110,1.5\n2,02134,2\n", *upsert)
    assert db.rows() == [(1, "94110", 1.5), (2, "02134", 2.0)]


@on(*DATABASES)
def test_a_json_column_gets_the_text_of_its_cell(db):
    db.create("id INT, doc JSON")
    load(db, 'id,doc\n1,null\n2,\n3,"[1.5, ""a""]"\n4,abc\n')
    assert db.rows("CAST(doc AS CHAR(10))" if db.mark == "`" else "CAST(doc AS TEXT)", order="id") == [
        ("null",),
        (None,),
        ('[1.5, "a"]',),
        ('"abc"',),
    ]


def test_the_letter_for_a_row_with_a_json_cell_is_exported_and_retried_whole(db):
    db.create("n SMALLINT, doc JSON")
    load(db, 'n,doc\n1,1\n40000,"[1.10,  null]"\n', "--dir", "state", status=3)
    command = CliRunner().invoke
    assert command(main, ["dead", "export", "state"]).stdout == '{"n":40000,"doc":[1.10,null]}\n'
    db.sql("ALTER TABLE events ALTER n TYPE INT")
    assert command(main, ["dead", "retry", "state"]).exit_code == 0
    assert db.rows("n, doc::text") == [(1, "1"), (40000, "[1.10,  null]")]


def test_parquet_follows_the_same_rule(tmp_path):
    duckdb = needs.module("duckdb")
    for text in "id,zip,n\n1,01234,7\n", "id,zip,n,day\n2,12345,007,2026-03-02\n":
        write(text, "in.csv")
        result = pipe("in.csv", "files:///objects?format=parquet")
        assert result.exit_code == 0, result.stderr
    assert 'Widened column "n" from integer to text.' in result.stderr
    query = (
        f"SELECT id, zip, n, day FROM read_parquet('{tmp_path}/objects/*', union_by_name = true) ORDER BY id"
    )
    assert duckdb.connect().execute(query).fetchall() == [
        (1, "01234", "7", None),
        (2, "12345", "007", date(2026, 3, 2)),
    ]
