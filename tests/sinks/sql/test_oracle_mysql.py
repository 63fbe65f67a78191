"""Errors that only Oracle's MySQL gives."""

import json

import pytest

from forebay.errors import Broken, Refusal
from tests.recognition.support import NOT_SENT, kind_of, raised_by

pytestmark = pytest.mark.mysql_only


@pytest.mark.parametrize(
    ("number", "columns", "value"),
    [
        (3151, "", {"k" * 70_000: 1}),
        (3156, ", n INT AS (CAST(v->'$.n' AS SIGNED))", {"n": "x"}),
        (3752, ", KEY ((CAST(v->>'$.n' AS DECIMAL(2))))", {"n": 1000}),
        (3903, ", KEY ((CAST(v->'$.n' AS UNSIGNED ARRAY)))", {"n": ["x"]}),
        (3907, ", KEY ((CAST(v->'$.n' AS CHAR(1) ARRAY)))", {"n": ["xx"]}),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_json_that_a_column_or_index_cannot_hold_is_a_refusal(mariadb, number, columns, value):
    mariadb.create(f"v JSON{columns}")
    with mariadb.server.connect() as connection, connection.cursor() as cursor:
        cursor.execute("SET sql_mode = TRADITIONAL")
        error = raised_by(cursor.execute, "INSERT INTO events (v) VALUES (%s)", [json.dumps(value)])
    assert (error.args[0], kind_of(error)) == (number, Refusal)


def test_a_schema_that_is_read_only_is_an_outage(mariadb):
    mariadb.create("id INT")
    mariadb.sql("ALTER SCHEMA test READ ONLY = 1")
    try:
        error = raised_by(mariadb.sql, "INSERT INTO events VALUES (1)")
    finally:
        mariadb.sql("ALTER SCHEMA test READ ONLY = 0")
    assert (error.args[0], kind_of(error)) == (3989, NOT_SENT)


def test_a_server_that_requires_primary_keys_says_so(mariadb):
    with mariadb.server.connect() as connection, connection.cursor() as cursor:
        cursor.execute("SET sql_require_primary_key = ON")
        error = raised_by(cursor.execute, "CREATE TABLE events (id INT)")
    assert (error.args[0], kind_of(error)) == (3750, Broken)
