import random
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from ipaddress import IPv4Address
from uuid import UUID

import pytest

from forebay import Batch
from forebay.errors import BadItem, Broken, TooLarge, Unavailable
from forebay.sinks import ClickHouse, from_url
from forebay.testing import check_sink
from tests import needs
from tests.servers.clickhouse import ClickHouseServer
from tests.servers.relay import Relay
from tests.sinks.trials import PASSWORD, broken_until, down, rows, write

needs.module("clickhouse_connect")

PLAIN = "ENGINE = MergeTree ORDER BY tuple()"
DEDUPLICATING = f"{PLAIN} SETTINGS non_replicated_deduplication_window = 100"


@pytest.fixture(scope="module")
def running():
    with ClickHouseServer() as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    running.configure()
    running.sql("DROP VIEW IF EXISTS v SYNC")
    running.sql("DROP TABLE IF EXISTS t SYNC")


def table(server, columns="id UInt32", engine=DEDUPLICATING):
    server.sql(f"CREATE TABLE t ({columns}) {engine}")
    return ClickHouse(server.url, "t")


def read(server, name="t"):
    return server.sql(f"SELECT * FROM {name} ORDER BY id")


def test_conforms(server):
    table(server, "id UInt32, text String")
    server.configure(password=PASSWORD)
    check_sink(
        lambda: ClickHouse(server.url.replace("//", f"//default:{PASSWORD}@"), "t"),
        lambda: read(server),
        outage=lambda: down(server),
        deduplicates="batches",
        ordered=False,
        secrets=[PASSWORD],
    )


TOKYO = timezone(timedelta(hours=9))
ID = "12345678-1234-5678-1234-567812345678"

# For each type: values with the text that they must be stored as, then values that must be refused.
VALUES = {
    "UInt8": ([(255, "255"), ("12", "12"), (1.0, "1"), (True, "1")], [300, -1, 1.6, "300", "", None, [1]]),
    "Int128": ([(-(2**127), str(-(2**127)))], [2**127, "1e999999999", float("nan")]),
    "Nullable(UInt8)": ([(None, None)], ["", 256]),
    "SimpleAggregateFunction(max, UInt8)": ([(3, "3")], [300]),
    "Float32": ([(0.1, "0.1"), (float("-inf"), "-inf")], [1e300, 2**24 + 1]),
    "Float64": (
        [(float("nan"), "nan"), (Decimal("0.1"), "0.1")],
        [2**53 + 1, Decimal("0.1" + "1" * 30), "1e999"],
    ),
    "Decimal(5, 2)": ([(Decimal("1E+2"), "100"), (999.99, "999.99")], [1.234, 1e-7, 1000, Decimal("NaN")]),
    "Decimal(60, 30)": ([(Decimal("1" * 30 + "." + "2" * 30), "1" * 30 + "." + "2" * 30)], []),
    "Bool": ([(True, "true")], [2, "yes"]),
    "LowCardinality(String)": (
        [({"a": [1, None]}, '{"a":[1,null]}'), ("\0é", "\0é"), ("é".encode(), "é"), (7, "7")],
        ["\ud800", "\udc80", None, object()],
    ),
    "FixedString(3)": ([("abc", "abc")], ["abcd"]),
    "Enum8('a' = 1)": ([("a", "a"), (1, "a")], ["b", 257]),
    "UUID": ([(UUID(ID), ID)], ["x"]),
    "IPv4": ([(IPv4Address("192.0.2.1"), "192.0.2.1")], ["1.2.3.400", "1.2.3.4x"]),
    "Date": (
        [(date(2024, 2, 29), "2024-02-29"), ("2024-01-02", "2024-01-02")],
        ["2024-02-31", "1960-01-01", date(2200, 1, 1), datetime(2024, 1, 2, 3)],
    ),
    "DateTime('Asia/Tokyo')": (
        [
            (datetime(2024, 1, 2, 3, 4, 5, 678), "2024-01-02 03:04:05"),
            ("2024-01-02T03:04:05Z", "2024-01-02 12:04:05"),
            (1_700_000_000, "2023-11-15 07:13:20"),
        ],
        ["2024-02-31 00:00:00", "1960-01-01 00:00:00", 5_000_000_000, "02/01/2024", True],
    ),
    "DateTime64(3, 'UTC')": (
        [
            (datetime(1950, 1, 2, 9, 0, 0, 250_000, TOKYO), "1950-01-02 00:00:00.250"),
            (1.5, "1970-01-01 00:00:01.500"),
        ],
        [1_700_000_000_123, datetime(2400, 1, 1, tzinfo=UTC), float("nan")],
    ),
    "DateTime64(9, 'UTC')": ([("2024-01-02T03:04:05.678901234Z", "2024-01-02 03:04:05.678901234")], []),
    "Time": ([("12:30:00", "12:30:00")], ["12:61:00"]),
    "Array(Nullable(UInt8))": ([((1, None), "[1,NULL]")], [[300], "12", None]),
    "Map(UInt8, Date)": (
        [({1: date(2024, 1, 2)}, "{1:'2024-01-02'}")],
        [{300: "2024-01-02"}, {1: "2024-02-31"}],
    ),
    "Tuple(a UInt8, `b c` Tuple(d String))": (
        [({"b c": ["x"], "a": 1}, "(1,('x'))")],
        [{"a": 1}, {"a": 1, "b c": ["x"], "e": 1}, (300, ["x"])],
    ),
    "JSON": ([({"d": "2024-02-31", "n": 300}, '{"d":"2024-02-31","n":300}')], [[1]]),
}


@pytest.mark.parametrize("kind", VALUES)
def test_a_value_is_stored_unaltered_or_refused(server, kind):
    stored, refused = VALUES[kind]
    sink = table(server, f"id UInt32, v {kind}", "ENGINE = Memory")
    values = [value for value, _ in stored] + refused
    _, letters = write(sink, [{"id": number, "v": value} for number, value in enumerate(values)])
    found = [row["v"] for row in server.sql("SELECT toString(v) AS v FROM t ORDER BY id")]
    assert found == [text for _, text in stored]
    assert [letter.cause for letter in letters] == ["bad_item"] * len(refused)


def test_bytes_and_floats_arrive_bit_for_bit(server):
    server.configure(profile={"precise_float_parsing": 0})
    floats = [random.Random(seed).random() * 1e5 for seed in range(256)]
    items = [{"id": n, "f": f, "b": bytes([n, 200])} for n, f in enumerate(floats)]
    table(server, "id UInt32, f Float64, b String")(items)
    found = server.sql("SELECT f, hex(b) AS b FROM t ORDER BY id")
    assert found == [{"f": row["f"], "b": row["b"].hex().upper()} for row in items]


def test_a_missing_key_takes_the_default_and_a_key_with_no_column_is_bad(server):
    server.configure(profile={"input_format_defaults_for_omitted_fields": 0})
    columns = "id UInt32, raw UInt8 EPHEMERAL 1, n Nullable(UInt8) DEFAULT raw + 6, m UInt8 MATERIALIZED 1"
    items = [{"id": 0}, {"id": 1, "n": None}, {"id": 2, "raw": 2}, {"id": 3, "plan": 1}, {"id": 4, "m": 2}]
    *_, unknown, computed = table(server, columns)(items)
    assert read(server) == [{"id": 0, "n": 7}, {"id": 1, "n": None}, {"id": 2, "n": 8}]
    assert "no column 'plan'" in str(unknown) and isinstance(computed, BadItem)


def test_a_column_that_narrows_is_noticed(server):
    sink = table(server)
    sink(rows(1))
    server.sql("ALTER TABLE t MODIFY COLUMN id UInt8")
    assert isinstance(sink([{"id": 300}])[0], BadItem)


def test_names_stay_names(server):
    server.sql("CREATE DATABASE other")
    server.sql(f"CREATE TABLE other.`\\`a\\` %s \\\\` (id UInt32, `b\\`); --` String) {PLAIN}")
    from_url(server.url, "other.`a` %s \\")([{"id": 0, "b`); --": "x"}])
    assert read(server, "other.`\\`a\\` %s \\\\`") == [{"id": 0, "b`); --": "x"}]


@pytest.mark.parametrize("engine", [PLAIN, DEDUPLICATING])
def test_a_split_neither_loses_nor_doubles_whatever_the_profile(server, engine):
    lax = {"max_insert_block_size": 2, "min_insert_block_size_rows": 1, "input_format_allow_errors_num": 9}
    server.configure(profile=lax | {"async_insert": 1, "wait_for_async_insert": 0})
    sink = table(server, "id UInt32, u UUID, CONSTRAINT lucky CHECK id != 13", engine)
    _, letters = write(sink, [{"id": n, "u": "private" if n == 7 else ID} for n in range(16)])
    assert [row["id"] for row in read(server)] == [n for n in range(16) if n not in (7, 13)]
    assert "value of key u" in letters[0].error and "private" not in letters[0].error
    assert "lucky" in letters[1].error


def test_only_the_same_rows_under_the_same_id_are_dropped(server):
    sink = table(server)
    for batch in [
        rows(1),
        rows(1),
        Batch(rows(1), id="a"),
        Batch(rows(1), id="a"),
        Batch(rows(1, 1), id="a"),
    ]:
        sink(batch)
    assert read(server) == rows(1) * 3 + rows(1, first=1)


@pytest.mark.parametrize(("engine", "copies"), [(DEDUPLICATING, 1), (PLAIN, 2)])
def test_a_lost_reply_is_reported_and_a_table_that_cannot_drop_the_resend_is_too(
    server, engine, copies, caplog
):
    table(server, engine=engine)
    with Relay(server.port) as relay:
        sink, batch = ClickHouse(f"clickhouse://127.0.0.1:{relay.port}", "t"), Batch(rows(1))
        relay.drop_reply_to(b'{"id":0}')
        with pytest.raises(Unavailable) as caught:
            sink(batch)
        assert caught.value.maybe_written and read(server) == rows(1)
        sink(batch)
    assert read(server) == rows(1) * copies
    assert caplog.text.count("non_replicated_deduplication_window") == copies - 1


VIEW = f"CREATE MATERIALIZED VIEW v {PLAIN} AS SELECT id + throwIf(id = 2) AS id FROM t"


def test_a_view_that_throws_is_broken_until_mended_if_the_table_drops_resends(server):
    sink = table(server)
    server.sql(VIEW)
    error = broken_until(lambda: server.sql("ALTER TABLE v MODIFY QUERY SELECT id FROM t"), sink, rows(4))
    assert "view default.v" in error
    assert read(server) == read(server, "v") == rows(4)


def test_a_view_that_throws_is_not_tried_again_if_that_would_double_rows(server):
    sink = table(server, engine=PLAIN)
    server.sql(VIEW)
    _, letters = write(sink, rows(4))
    assert (read(server), [letter.maybe_written for letter in letters]) == (rows(4), [True] * 4)


def test_too_many_partitions_splits_but_too_many_parts_waits(server):
    server.configure(profile={"max_partitions_per_insert_block": 2})
    sink = table(server, engine=f"{PLAIN} PARTITION BY id SETTINGS max_parts_in_total = 2")
    with pytest.raises(TooLarge):
        sink(rows(3))
    sink(rows(2))
    with pytest.raises(Unavailable, match="TOO_MANY_PARTS"):
        sink(rows(1, first=2))
    assert read(server) == rows(2)


def coded(code, text=""):
    return {"X-ClickHouse-Exception-Code": code}, f"Code: {code}. DB::Exception: {text}"


@pytest.mark.parametrize(
    ("answer", "attempt", "kind"),
    [
        ([200, *coded(319)], 1, Unavailable),
        ([400, *coded(99999)], 1, Broken),
        ([500, *coded(241, "Query memory limit exceeded")], 1, Unavailable),
        ([500, *coded(241, "Query memory limit exceeded")], 3, TooLarge),
        ([500, *coded(241, "(total) memory limit exceeded")], 3, Unavailable),
        ([303, {"Location": "/ping"}, ""], 1, Broken),
        ([400, {}, "from a proxy"], 1, Broken),
        ([413, {}, "from a proxy"], 1, TooLarge),
        ([502, {}, "from a proxy"], 1, Unavailable),
    ],
)
def test_an_answer_is_judged_by_its_code_and_only_then_by_its_status(server, answer, attempt, kind):
    sink = table(server)
    server.configure(answer_inserts=answer)
    with pytest.raises(kind):
        sink(Batch(rows(2), attempt=attempt))


def test_a_missing_table_is_broken_until_it_is_made(server):
    assert "UNKNOWN_TABLE" in broken_until(lambda: table(server), ClickHouse(server.url, "t"), rows(3))
    assert read(server) == rows(3)


def test_a_wrong_password_is_broken_until_it_is_right(server):
    table(server)
    server.configure(password="other")
    sink = ClickHouse(server.url.replace("//", f"//default:{PASSWORD}@"), "t")
    assert "Authentication" in broken_until(lambda: server.configure(password=PASSWORD), sink, rows(3))


def test_asking_for_tls_never_falls_back_to_plain_text(server):
    table(server)
    with pytest.raises((Unavailable, Broken), match=r"SSL|timed out"):
        ClickHouse(f"{server.url}?secure=true", "t", timeout=1)(rows(1))
    assert read(server) == []
