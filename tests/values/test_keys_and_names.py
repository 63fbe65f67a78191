"""Values as keys and as versions, and the columns that `create=True` makes for awkward names and numbers."""

from contextlib import closing
from datetime import date

import pytest

from tests import needs
from tests.cli.piping import pipe

# The first is the later time, and the earlier text.
LATER, EARLIER = "2026-03-02T09:00:00-05:00", "2026-03-02T12:00:00+00:00"


@pytest.mark.parametrize("writer", ["sink", "sqlalchemy"])
def test_newer_compares_times_in_sqlites_text_as_times(open_database, writer):
    db, options = open_database("sqlite"), {"key": "id", "on_conflict": "update", "newer": "at"}
    db.create("id INT PRIMARY KEY, at TEXT")
    if writer == "sink":
        sink = db.sink(**options)
    else:
        sa = needs.module("sqlalchemy")
        engine = sa.create_engine(f"sqlite:///{db.path}", poolclass=sa.NullPool)
        table = sa.Table("events", sa.MetaData(), autoload_with=engine)
        sink = needs.module("forebay.sinks").SQLAlchemy(engine, table, **options)
    sink([{"id": 1, "at": LATER}, {"id": 1, "at": EARLIER}, {"id": 2, "at": LATER}, {"id": 3, "at": EARLIER}])
    sink([{"id": 2, "at": EARLIER}, {"id": 3, "at": LATER}])
    assert db.rows() == [(1, LATER), (2, LATER), (3, LATER)]


def test_the_spellings_of_a_key_share_a_partition(open_database):
    db = open_database("postgres")
    db.create("day DATE PRIMARY KEY")
    sink = db.sink(key="day", on_conflict="update")
    spellings = date(2026, 3, 2), "2026-03-02", "2 Mar 2026"
    assert len({sink.partition_by({"day": day}) for day in spellings}) == 1


def test_two_table_names_that_differ_only_past_the_limit_never_share_a_table(open_database):
    db = open_database("postgres")
    for id in 1, 2:
        try:
            with closing(db.make("t" * 63 + str(id), create=True)) as sink:
                sink([{"id": id}])
        except ValueError as error:
            assert "63" in str(error)
    tables = db.sql("SELECT tablename FROM pg_tables WHERE tablename LIKE 'ttt%'")
    assert all(len(db.ids(f'"{table}"')) == 1 for (table,) in tables)


@pytest.mark.parametrize("name", ["postgres", pytest.param("mariadb", marks=pytest.mark.slow)])
def test_headings_past_the_limit_load_under_shortened_names(open_database, tmp_path, name):
    db, heading = open_database(name), "Número de hogares " * 5
    (tmp_path / "in.csv").write_text(f"{heading}2025,{heading}2026\n1,2\n", "utf-8")
    for _ in range(2):
        result = pipe(tmp_path / "in.csv", db.server.url, "--table", "events", "--create")
        assert result.exit_code == 0, result.stderr
    assert db.rows() == [(1, 2), (1, 2)]


def test_a_column_that_sqlite_was_made_with_keeps_an_integer_past_64_bits_as_text(open_database):
    db = open_database("sqlite")
    db.sink(create=True)([{"id": 1, "n": 7}, {"id": 2, "n": 2**64 + 1}])
    assert db.rows() == [(1, 7), (2, str(2**64 + 1))]
