"""The tables of error codes that the SQL sinks share with `recognize`."""

import sqlite3
from contextlib import closing

import pytest

from forebay.errors import BadItem, Broken, Refusal, Unavailable
from forebay.recognition import mysql_numbers, sqlite_codes, sqlstate


@pytest.mark.parametrize(
    ("kind", "state", "number", "result_code"),
    [
        (BadItem, "23505", 1062, sqlite3.SQLITE_CONSTRAINT_UNIQUE),
        (Refusal, "23502", 1048, sqlite3.SQLITE_CONSTRAINT_NOTNULL),
        (Refusal, "22P02", 1366, sqlite3.SQLITE_MISMATCH),
        (Unavailable, "40P01", 1213, sqlite3.SQLITE_BUSY_SNAPSHOT),
        (Unavailable, "53100", 1021, sqlite3.SQLITE_FULL),
        (Broken, "42501", 1142, sqlite3.SQLITE_READONLY),
    ],
)
def test_the_same_fault_means_the_same_on_each_database(kind, state, number, result_code):
    for table, code in (sqlstate, state), (mysql_numbers, number), (sqlite_codes, result_code):
        error = table.meaning(code, "secret")
        assert (type(error), error.detail, error.maybe_written) == (kind, "secret", False)
        assert error.code in str(error)
        assert "secret" not in str(error)


def test_a_code_that_does_not_say_who_is_at_fault_means_nothing():
    assert [sqlstate.meaning(state) for state in ("42601", "XX000", "HY000")] == [None] * 3
    assert mysql_numbers.meaning(1105) is None
    assert sqlite_codes.meaning(sqlite3.SQLITE_ERROR, "something new") is None


def test_only_a_lost_reply_may_have_been_written():
    assert [sqlstate.meaning(state).maybe_written for state in ("08006", "08001")] == [True, False]
    assert [mysql_numbers.meaning(number).maybe_written for number in (2013, 2003)] == [True, False]


@pytest.mark.parametrize(("statement", "kind"), [("SELECT * FROM t", Broken), ("SELECT json('{')", Refusal)])
def test_sqlites_general_error_is_read_by_its_message(statement, kind):
    with closing(sqlite3.connect(":memory:")) as db, pytest.raises(sqlite3.Error) as caught:
        db.execute(statement)
    assert type(sqlite_codes.meaning(caught.value.sqlite_errorcode, str(caught.value))) is kind
