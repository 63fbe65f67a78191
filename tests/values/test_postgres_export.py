"""A table that PostgreSQL has exported as CSV loads into a like table unchanged."""

import subprocess

from forebay import DeadLetters
from tests import needs
from tests.cli.piping import pipe

TEXTS = [
    "",
    " ",
    " padded ",
    "007",
    "\\N",
    "\\.",
    'a,"b"\n\\',
    "\r\n",
    "NULL",
    "é🌊",
    "3 Marbles 1000",
    "1,5",
]
JSON = ["null", '""', '"null"', "1.10", '{"b": 1.10,  "a": [1e2, null]}', "100000000000000000001", "true"]
VALUES = {
    "smallint": ["-32768", "0"],
    "integer": ["2147483647"],
    "bigint": ["-9223372036854775808", "9007199254740993"],
    "numeric": ["10.50", "1.234", "0.000", "NaN", "-Infinity", "1" * 40 + "." + "2" * 40],
    "numeric(6, 3)": ["1.5", "-999.999"],
    "real": ["0.1", "16777216", "1234567", "3.4028235e38", "1e-45", "NaN"],
    "double precision": ["0.30000000000000004", "-0", "5e-324", "1e23", "123456789012345", "Infinity"],
    "money": ["1234.5", "-0.01"],
    "boolean": ["t", "f"],
    "text": TEXTS,
    "varchar(20)": TEXTS,
    "char(3)": ["", "a", "abc"],
    "bytea": ["", "\\x00ff", "\\x5c78"],
    "date": ["2026-03-02", "0001-01-01", "0044-03-15 BC", "12026-01-01", "infinity"],
    "time": ["00:00", "09:14:07.000005", "24:00"],
    "timetz": ["09:14:07+05:30", "23:59:59.5-08"],
    "timestamp": ["2026-03-08 02:30", "1960-01-01 00:00:00.5", "-infinity", "0044-03-15 12:00 BC"],
    "timestamptz": ["2026-11-01 05:30Z", "2026-11-01 06:30Z", "1800-01-01 00:00Z", "infinity"],
    "interval": ["1 year 2 mons -3 days 04:05:06.789", "0", "-00:00:01", "100 hours"],
    "uuid": ["12345678-1234-5678-1234-567812345678"],
    "json": [*JSON, ' {"a": 1, "a": 2} '],
    "jsonb": JSON,
    "xml": ['<a b="c">d</a>'],
    "inet": ["192.168.100.200", "::1/64"],
    "cidr": ["10.0.0.0/8"],
    "macaddr": ["08:00:2b:01:02:03"],
    "bit(3)": ["001"],
    "varbit": ["", "0101"],
    "point": ["(1.5,-2)"],
    "tsvector": ["", "fat:2 cat"],
    "int4range": ["[1,5)", "empty"],
    "tstzrange": ["[2026-03-02 09:00Z,)"],
    "mood": ["sad", "10"],
    "pair": ['(1,"a b")', "(,)"],
    "integer[]": ["{}", "{1,NULL}", "{{1,2},{3,4}}"],
    "text[]": ['{"",NULL,"NULL","a,b"}'],
    "date[]": ["{}", "{2026-03-02,NULL,infinity}"],
    "time[]": ["{09:14:07}"],
    "timestamp[]": ['{"2026-03-02 09:14:07.5"}'],
    "timestamptz[]": ['{"2026-03-02 09:14:07Z"}'],
    "jsonb[]": ['{"null",NULL,"{\\"a\\": 1.10}"}'],
}


def test_every_common_type_survives_the_round_trip(open_database, tmp_path):
    db, path = open_database("postgres"), tmp_path / "export.csv"
    db.sql("CREATE TYPE mood AS ENUM ('sad', '10'); CREATE TYPE pair AS (n int, s text)")
    for table in "original", "loaded":
        db.create(", ".join(f'"{type}" {type}' for type in VALUES), table)
    # The last row is all NULL.
    for place in range(max(map(len, VALUES.values())) + 1):
        row = [values[place] if place < len(values) else None for values in VALUES.values()]
        db.sql(f"INSERT INTO original VALUES ({', '.join(['%s'] * len(row))})", row)
    export = f"\\copy original TO '{path}' CSV HEADER"
    subprocess.run([needs.program("psql"), "-Xq", db.server.url, "-c", export], check=True)
    result = pipe(path, db.server.url, "--table", "loaded", "--keep-empty", "--dir", tmp_path / "state")
    assert result.exit_code == 0, [letter.error for letter in DeadLetters(tmp_path / "state")]
    for type in VALUES:
        original, loaded = (
            db.rows(f'"{type}"::text', table, order="ctid") for table in ("original", "loaded")
        )
        assert loaded == original, type
