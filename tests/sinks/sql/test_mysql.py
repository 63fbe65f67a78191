from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import pytest

from forebay import BadItem, Broken
from tests.sinks.sql.test_postgres import NOON_IN_DELHI

LONG = Decimal("1.234567890123456789012E-7")
KEPT = [
    ("TEXT", "\\'\0\x1a🌊", "\\'\0\x1a🌊"),
    ("TEXT", "", ""),
    ("TEXT", [1], "[1]"),
    ("TEXT", True, "true"),
    ("TEXT", UUID(int=1), str(UUID(int=1))),
    ("BOOL", True, 1),
    ("INT", 3.0, 3),
    ("INT", "007", 7),
    ("BIGINT UNSIGNED", 2**64 - 1, 2**64 - 1),
    ("DOUBLE", 0.1 + 0.2, 0.1 + 0.2),
    ("DECIMAL(40, 30)", LONG, LONG),
    ("BLOB", b"\0\xff'", b"\0\xff'"),
    ("ENUM('2', '1')", 1, "1"),
    ("BINARY(16)", UUID(int=1), UUID(int=1).bytes),
    ("BINARY(16)", str(UUID(int=1)), UUID(int=1).bytes),
    ("BINARY(16)", "0123456789abcdef", b"0123456789abcdef"),
    ("BLOB", str(UUID(int=1)), str(UUID(int=1)).encode()),
    ("TIME", "-100:30:00", -timedelta(hours=100.5)),
    ("DATE", date(2024, 1, 2), date(2024, 1, 2)),
    ("TIME(1)", timedelta(seconds=100.5), timedelta(seconds=100.5)),
    ("DATETIME(6)", datetime(2024, 1, 2, 3, 4, 5, 6), datetime(2024, 1, 2, 3, 4, 5, 6)),
    ("DATETIME", NOON_IN_DELHI, datetime(2024, 1, 2, 6, 30)),
    ("DATETIME", "2024-01-02T06:30:00Z", datetime(2024, 1, 2, 6, 30)),
    # These two are read back in the server's zone, which is 5 hours behind.
    ("TIMESTAMP NULL", NOON_IN_DELHI, datetime(2024, 1, 2, 1, 30)),
    ("TIMESTAMP NULL", datetime(2024, 1, 2, 12), datetime(2024, 1, 2, 12)),
    ("DATE", "2026-03-02T09:14:07Z", date(2026, 3, 2)),
    ("SET('a', 'b''s')", ["b's", "a"], "a,b's"),
    ("JSON", '{"a": 1}', '{"a": 1}'),
    ("JSON", [["\\"]], '[["\\\\"]]'),
]
REFUSED = [
    ("INT", 1.6),
    ("INT", "1.6"),
    ("INT", "secret"),
    ("INT", 2**40),
    ("INT", [1]),
    ("INT", b"1"),
    ("INT NOT NULL DEFAULT 0", None),
    ("DOUBLE", float("inf")),
    ("DOUBLE", "secret"),
    ("VARCHAR(3)", "secret"),
    ("TEXT CHARACTER SET utf8mb3", "🌊secret"),
    ("ENUM('a')", "secret"),
    ("DATE", "2024-02-31"),
    ("DATE", "0000-00-00"),
    ("DATETIME", "secret"),
    ("TIME", time(12, tzinfo=UTC)),
    ("TIME", timedelta(days=99)),
    ("TIMESTAMP NULL", datetime(1900, 1, 1, tzinfo=UTC)),
    ("JSON", "{secret"),
    ("DATETIME", 1701011200),
    ("DATETIME", "1701011200"),
    ("TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP", None),
    ("ENUM('10', '20')", 1),
    ("ENUM('10', '20')", "1"),
    ("SET('a', 'b')", 3),
    ("YEAR", 26),
    ("FLOAT", 2**24 + 1),
    ("TIME", 1230),
]


def test_values_arrive_intact(mariadb):
    mariadb.create(", ".join(f"c{n} {kind}" for n, (kind, _, _) in enumerate(KEPT)))
    mariadb.sink()([{f"c{n}": value for n, (_, value, _) in enumerate(KEPT)}])
    assert mariadb.rows() == [tuple(stored for _, _, stored in KEPT)]


@pytest.mark.parametrize("on_conflict", ["error", "ignore"])
def test_values_that_would_be_altered_are_bad_items_even_on_a_lax_server(mariadb, on_conflict):
    mariadb.create(", ".join(f"c{n} {kind}" for n, (kind, _) in enumerate(REFUSED)))
    sink = mariadb.sink(on_conflict=on_conflict)
    for n, (_, value) in enumerate(REFUSED):
        with pytest.raises(BadItem) as caught:
            sink([{}, {f"c{n}": value}])
        assert "secret" not in str(caught.value)
    assert mariadb.rows() == []


@pytest.mark.parametrize("on_conflict", ["ignore", "update"])
@pytest.mark.parametrize("columns", ["n INT NOT NULL", "n INT PRIMARY KEY"])
@pytest.mark.parametrize("row", [{"id": 1}, {}])
def test_an_upsert_makes_up_no_value_for_a_required_column(mariadb, on_conflict, columns, row):
    mariadb.create(f"{columns}, id INT DEFAULT 7 UNIQUE")
    with pytest.raises(BadItem, match="no value for a NOT NULL"):
        mariadb.sink(key="id", on_conflict=on_conflict)([row])
    assert mariadb.rows() == []


@pytest.mark.parametrize(
    ("column", "values"), [("AUTO_INCREMENT PRIMARY KEY", [1, 2]), ("DEFAULT 7 UNIQUE", [7])]
)
def test_an_upsert_of_empty_rows_takes_the_defaults(mariadb, column, values):
    mariadb.create(f"id INT {column}")
    mariadb.sink(key="id", on_conflict="update")([{}, {}])
    assert mariadb.ids() == values


def test_both_readings_of_the_hour_that_repeats_are_kept_and_now_stays_local(mariadb):
    mariadb.create("at TIMESTAMP NULL, made DATETIME DEFAULT CURRENT_TIMESTAMP")
    instants = [datetime(2026, 11, 1, hour, 30, tzinfo=UTC) for hour in (5, 6)]
    mariadb.sink()([{"at": instants[0]}, {"at": "2026-11-01T06:30:00Z"}, {"at": datetime(2027, 7, 1, 12)}])
    instants.append(datetime(2027, 7, 1, 16, tzinfo=UTC))  # a naive time is in the server's zone
    found = mariadb.rows("UNIX_TIMESTAMP(at), TIMESTAMPDIFF(MINUTE, made, NOW()) BETWEEN 0 AND 10")
    assert found == [(instant.timestamp(), 1) for instant in instants]


def test_a_key_that_the_collation_merges_is_a_bad_item_that_is_not_quoted(mariadb):
    mariadb.create("id VARCHAR(9) COLLATE utf8mb4_general_ci PRIMARY KEY")
    with pytest.raises(BadItem, match="repeats a unique key") as caught:
        mariadb.sink()([{"id": "secret"}, {"ID": "SECRET "}])
    assert "secret" not in str(caught.value).lower()


@pytest.mark.parametrize("engine", ["MyISAM", pytest.param("Aria", marks=pytest.mark.mariadb_only), "MEMORY"])
def test_a_table_that_cannot_roll_back_is_refused(mariadb, engine):
    mariadb.sql(f"CREATE TABLE events (id INT) ENGINE={engine}")
    with pytest.raises(Broken, match="ENGINE=InnoDB"):
        mariadb.sink()([{"id": 1}])
    assert mariadb.ids() == []


def test_the_packet_limit_cuts_statements_and_refuses_only_a_row_that_cannot_fit(mariadb):
    mariadb.create("id INT, data LONGTEXT")
    sink = mariadb.sink()
    sink([{"id": id, "data": "é" * 1_000_000} for id in range(3)])
    with pytest.raises(BadItem, match="max_allowed_packet"):
        sink([{"id": 3, "data": "é" * 1_050_000}])
    assert mariadb.rows("id, char_length(data)") == [(id, 1_000_000) for id in range(3)]
