"""The one rule for values: each is read back as it was meant, or refused with its column's name."""

import json
import math
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from random import Random
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest

from forebay import BadItem, Batch, Span
from tests import needs
from tests.sinks.sql.conftest import ZONE
from tests.sinks.sql.databases import MariaDBDatabase, PostgresDatabase, SQLiteDatabase

NEW_YORK = ZoneInfo(ZONE)
DELHI = timezone(timedelta(hours=5.5))


class Spelt(str):
    """Text that means itself to a text column, and `meant` to others."""

    def __new__(cls, text, meant):
        self = super().__new__(cls, text)
        self.meant = meant
        return self


def awkward_values(random):
    numbers = [0, 1, -1, 127, 2026, 2**31, 2**53 + 1, 2**63 - 1, 2**64, 10**40, 1701011200]
    numbers += [0.1 + 0.2, 3.0, -1.5, 1e-50, 1e300, 1767225600.1234567, math.inf, math.nan]
    numbers += [Decimal("12345678.123456789"), Decimal("1E+3"), Decimal("1e-400"), Decimal("0.10")]
    numbers += [random.getrandbits(random.randint(1, 70)) for _ in range(4)]
    numbers += [random.uniform(-1, 1) * 10 ** random.randint(-9, 18) for _ in range(4)]
    moments = [datetime(2026, 11, 1, hour, 30, tzinfo=UTC) for hour in (5, 6)]
    moments += [datetime(2026, 11, 1, 1, 30, fold=1, tzinfo=NEW_YORK), datetime(1960, 1, 1, 0, 0, 0, 500)]
    moments.append(datetime.fromtimestamp(0, UTC))
    for zone in None, DELHI, NEW_YORK:
        moments.append(datetime(2026, 4, 1, tzinfo=zone) + timedelta(days=random.uniform(0, 200)))
    times = [*moments, date(2026, 3, 2), time(9, 14, 7, 5), time(9, 14, tzinfo=DELHI)]
    texts = [
        "",
        " ",
        "abc",
        "a" * 9 + "   ",
        "\\N\t'\"\\\n",
        "🌊",
        "a\0b",
        "\ud800",
        "null",
        "now",
        "1,5",
        "0x1F",
    ]
    return [
        *numbers,
        *times,
        *texts,
        *(Spelt(str(number), Decimal(str(number))) for number in numbers),
        *(Spelt(each.isoformat(), each) for each in times),
        Spelt("007", 7),
        Spelt("true", True),
        Spelt("02/Mar/2026:09:14:07 +0530", datetime(2026, 3, 2, 9, 14, 7, tzinfo=DELHI)),
        *("03/04/2026", 20260302),
        *(True, False, b"\0\xff", UUID(int=5), [1, 5], (1, 5), {"a": [None, 0.1]}, object()),
    ]


def is_number(meant, stored, rounded=lambda number: number):
    if not isinstance(meant, int | float | Decimal):
        return False
    if meant != meant or meant in (math.inf, -math.inf):
        return str(float(stored)) == str(float(meant))
    return Fraction(str(stored + 0)) == Fraction(str(rounded(meant + 0 if type(meant) is bool else meant)))


def is_exact(put, meant, stored):
    if isinstance(stored, float) and isinstance(meant, int | Decimal) and stored == meant:
        return True
    return is_number(meant, stored)


def is_to_the_cent(put, meant, stored):
    return meant != meant or abs(Fraction(str(meant + 0)) - Fraction(stored)) <= Fraction(1, 200)


def is_nearest_double(put, meant, stored):
    is_integer = type(put) is int or (isinstance(put, str) and put.isdigit())
    return stored == meant if is_integer else is_number(meant, stored, float)


def is_text(put, meant, stored):
    if isinstance(put, str | bytes):
        return stored == put
    if isinstance(put, bool | list | tuple | dict):
        return json.loads(stored) == json.loads(json.dumps(put))
    return stored == (put.isoformat() if isinstance(put, date | time) else str(put))


def is_json(put, meant, stored):
    found = json.loads(stored, parse_float=Decimal) if isinstance(stored, str) else stored
    if type(put) in (int, float, Decimal):
        return is_exact(put, meant, found)
    if isinstance(put, list | tuple | dict):
        return found == json.loads(json.dumps(put), parse_float=Decimal)
    if isinstance(put, datetime):
        return datetime.fromisoformat(found).isoformat() == put.isoformat()
    return found == (put if isinstance(put, str | bool) else "AP8=") or is_text(put, meant, found)


def as_datetime(meant):
    return datetime.combine(meant, time()) if type(meant) is date else meant


def is_utc_clock(put, meant, stored):
    meant = as_datetime(meant)
    return stored == (meant.astimezone(UTC).replace(tzinfo=None) if meant.tzinfo else meant)


def is_instant(put, meant, stored):
    meant = as_datetime(meant)
    return float(stored) == (meant if meant.tzinfo else meant.replace(tzinfo=NEW_YORK)).timestamp()


def is_date(put, meant, stored):
    return stored == as_datetime(meant).date()


def is_time(put, meant, stored):
    return meant == ((datetime.min + stored).time() if isinstance(stored, timedelta) else stored)


def in_sqlite(check):
    """SQLite keeps in any column what that column cannot convert."""
    return lambda put, meant, stored: (is_text if isinstance(stored, str | bytes) else check)(
        put, meant, stored
    )


ON_SERVERS = [
    ("SMALLINT", "v", is_exact),
    ("BIGINT", "v", is_exact),
    ("BOOLEAN", "v", is_exact),
    ("DECIMAL(30, 2)", "v", is_to_the_cent),
    ("DOUBLE PRECISION", "v", is_nearest_double),
    ("TEXT", "v", is_text),
    ("VARCHAR(10)", "v", is_text),
    ("DATE", "v", is_date),
    ("TIME(6)", "v", is_time),
]
COLUMNS = {
    PostgresDatabase: [
        *ON_SERVERS,
        ("NUMERIC", "v", is_exact),
        ("JSONB", "v::text", is_json),
        ("TIMESTAMP", "v", is_utc_clock),
        ("TIMESTAMPTZ", "extract(epoch FROM v)", is_instant),
        ("UUID", "v::text", is_text),
        ("INT4RANGE", "v::text", is_text),
    ],
    MariaDBDatabase: [
        *ON_SERVERS,
        ("JSON", "v", is_json),
        ("DATETIME(6)", "v", is_utc_clock),
        ("TIMESTAMP(6) NULL", "UNIX_TIMESTAMP(v)", is_instant),
        ("ENUM('10', 'abc', 'true')", "v", is_text),
        ("YEAR", "v", is_exact),
    ],
    SQLiteDatabase: [
        ("", "v", in_sqlite(is_exact)),
        ("TEXT", "v", is_text),
        ("INTEGER", "v", in_sqlite(is_exact)),
        ("NUMERIC", "v", in_sqlite(is_exact)),
        ("REAL", "v", in_sqlite(is_nearest_double)),
    ],
}


@pytest.mark.parametrize(
    ("seed", "on_conflict"), [(1, "error"), pytest.param(2, "ignore", marks=pytest.mark.slow)]
)
def test_a_value_is_read_back_equal_or_refused(db, seed, on_conflict):
    values, wrong = awkward_values(Random(seed)), []
    options = {"json_text": False} if isinstance(db, MariaDBDatabase) else {}
    for number, (declared, selected, is_right) in enumerate(COLUMNS[type(db)]):
        db.create(f"id INT, v {declared}", table := f"t{number}")
        sink, kept = db.sink(table, on_conflict=on_conflict, **options), []
        for id, put in enumerate(values):
            try:
                sink([{"id": id, "v": str(put) if isinstance(put, Spelt) else put}])
                kept.append(put)
            except BadItem as error:  # any other error would block the batch
                if 'column "v"' not in str(error):
                    wrong.append((declared, put, error))
        stored = [value for (value,) in db.rows(selected, table, order="id")]
        assert kept or declared == "INT4RANGE"
        for put, found in zip(kept, stored, strict=True):
            if not is_right(put, getattr(put, "meant", put), found):
                wrong.append((declared, put, found))
    assert wrong == []


def test_a_boolean_is_one_or_zero_in_any_numeric_column(db):
    db.create("n INT, d DECIMAL(5, 2), x DOUBLE PRECISION")
    db.sink()([dict.fromkeys("ndx", False), dict.fromkeys("ndx", True)])
    assert db.rows() == [(0, 0, 0), (1, 1, 1)]


def test_values_of_numpy_and_pandas(db):
    numpy, pandas = needs.module("numpy"), needs.module("pandas")
    db.create("id INT, x DOUBLE PRECISION, note TEXT, day DATE")
    db.sink()(
        [
            {"id": numpy.int64(1), "x": numpy.float64(0.1), "note": pandas.NaT, "day": pandas.NaT},
            {"id": 2, "x": pandas.NA, "note": numpy.str_("a"), "day": pandas.Timestamp("2026-03-02").date()},
        ]
    )
    assert db.rows("id, x, note, CAST(day AS CHAR(10))") == [
        (1, 0.1, None, None),
        (2, None, "a", "2026-03-02"),
    ]


def test_text_keeps_nanoseconds_and_takes_no_nan(db):
    text = "2026-03-02T09:14:07.123456789"
    db.create("note TEXT")
    db.sink()([{"note": needs.module("pandas").Timestamp(text)}])
    with pytest.raises(BadItem, match="cannot hold NaN"):
        db.sink()([{"note": math.nan}])
    assert db.rows() == [(text,)]


@pytest.mark.parametrize("name", ["sqlite", "mariadb"])
def test_text_from_json_is_a_json_string(request, name):
    db = request.getfixturevalue(name)
    db.create("id INT, v JSON")
    db.sink(json_text=False)([{"id": id, "v": text} for id, text in enumerate(["42", "null", "abc"])])
    assert [json.loads(text) for (text,) in db.rows("v", order="id")] == ["42", "null", "abc"]


LONG_NUMBERS = [100000000000000000001, Decimal("12345678901234567.89")]


def random_floats():
    random = Random(1)
    return [1e-50, 1e300, *(random.uniform(-1, 1) * 10 ** random.randint(-9, 18) for _ in range(200))]


def test_a_json_column_that_was_made_keeps_every_digit(remote):
    data = {"long": LONG_NUMBERS, "floats": random_floats()}
    for id, value in enumerate([data, "42"]):
        remote.sink(create=True)([{"id": id, "v": value}])
    texts = remote.rows("CONCAT(v, ' ')", order="id")
    exact = {"long": LONG_NUMBERS, "floats": [Decimal(repr(each)) for each in data["floats"]]}
    assert [json.loads(text, parse_float=Decimal) for (text,) in texts] == [exact, "42"]


def test_a_declared_json_column_keeps_every_float(mariadb):
    data = {"floats": random_floats(), "it's \\": [None, True, "🌊'", 2**64 - 1, 1.0, {}, []]}
    mariadb.create("id INT, v JSON")
    mariadb.sink()([{"id": id, "v": v} for id, v in enumerate([data, json.dumps(data), 1e-50, '"1e5"'])])
    assert [json.loads(text) for (text,) in mariadb.rows("v", order="id")] == [data, data, 1e-50, "1e5"]


@pytest.mark.mysql_only
@pytest.mark.parametrize("value", [LONG_NUMBERS[:1], LONG_NUMBERS[1:], "[100000000000000000001]", "[NaN]"])
def test_oracles_json_refuses_a_number_that_it_would_round(mariadb, value):
    mariadb.create("v JSON")
    with pytest.raises(BadItem, match='column "v" cannot hold'):
        mariadb.sink()([{"v": value}])


def test_a_user_who_may_only_insert_can_tell_json_from_text(mariadb):
    mariadb.create("v JSON")
    mariadb.add_user("pw")
    mariadb.grant("INSERT", "events")
    mariadb.sink(url=mariadb.server.url_for("app:pw"), json_text=False, ledger=False)([{"v": "42"}])
    assert mariadb.rows() == [('"42"',)]


@pytest.mark.parametrize("ledger", [True, False])
def test_a_type_that_changes_under_a_running_writer_gives_what_a_fresh_one_would(remote, ledger):
    instant, sink = datetime(2026, 3, 2, 9, tzinfo=UTC), remote.sink(ledger=ledger)
    if isinstance(remote, PostgresDatabase):
        before, seconds = "TIMESTAMP", "extract(epoch FROM at)"
        change = "ALTER at TYPE TIMESTAMPTZ, ALTER n TYPE FLOAT8"
    else:
        before, seconds = "DATETIME", "UNIX_TIMESTAMP(at)"
        change = "MODIFY at TIMESTAMP NULL, MODIFY n DOUBLE"
    remote.create(f"id INT, at {before}, n BIGINT")
    for id in range(6):
        if id == 5:
            remote.sql(f"ALTER TABLE events {change}")
        sink(Batch([{"id": id, "at": instant, "n": 7}], spans=[Span("s", id, id)]))
    assert remote.rows(f"id, {seconds}, n")[5:] == [(5, instant.timestamp(), 7)]


def test_a_running_writer_notices_changes_that_mariadb_does_not_list_with_the_columns(mariadb):
    mariadb.create("id INT PRIMARY KEY AUTO_INCREMENT, a INT, b INT, v LONGTEXT COLLATE utf8mb4_bin, KEY (a)")
    sink = mariadb.sink(key="id", on_conflict="update", json_text=False)
    sink([{"id": 1, "a": 1, "b": 1}])
    mariadb.sql("ALTER TABLE events MODIFY v JSON")
    sink([{"id": 1, "v": "42"}])
    mariadb.sql("ALTER TABLE events ADD UNIQUE (a, b)")
    with pytest.raises(BadItem, match="belongs to another row"):
        sink([{"id": 2, "a": 1, "b": 1, "v": "other"}])
    assert mariadb.rows() == [(1, 1, 1, '"42"')]
