from datetime import UTC, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pytest

from forebay import BadItem, Batcher, Broken, Retry, Unavailable
from tests.servers.postgres import PgBouncer
from tests.servers.process import wait_until
from tests.sinks.sql.databases import numbered

NOON_IN_DELHI = datetime(2024, 1, 2, 12, tzinfo=timezone(timedelta(hours=5.5)))
EITHER_PATH = pytest.mark.parametrize("on_conflict", ["error", "ignore"], ids=["copy", "insert"])

KEPT = [
    ("TEXT", "\\N\t\\.\n'\\", "\\N\t\\.\n'\\"),
    ("TEXT", [1, 2], "[1,2]"),
    ("TEXT", True, "true"),
    ("BOOL", False, False),
    ("INT", 3.0, 3),
    ("BIGINT", "007", 7),
    ("FLOAT8", 0.1 + 0.2, 0.1 + 0.2),
    ("NUMERIC", Decimal("1.000000000000000000000000000001"), Decimal("1.000000000000000000000000000001")),
    ("NUMERIC", 2**100, 2**100),
    ("NUMERIC(5, 2)", Decimal("1.005"), Decimal("1.01")),  # the rounding that the column asks for
    ("BYTEA", b"\0\\x", b"\0\\x"),
    ("BYTEA", "\\x41", b"A"),
    ("UUID", UUID(int=1), UUID(int=1)),
    ("INTERVAL", timedelta(days=-1, microseconds=5), timedelta(days=-1, microseconds=5)),
    ("TIMESTAMPTZ", NOON_IN_DELHI, NOON_IN_DELHI),
    ("TIMESTAMP", NOON_IN_DELHI, datetime(2024, 1, 2, 6, 30)),
    ("TIMESTAMP", NOON_IN_DELHI.isoformat(), datetime(2024, 1, 2, 6, 30)),
    ("TIMESTAMP", "2024-01-02 12:00", datetime(2024, 1, 2, 12)),
    ("JSONB", {"a": [1, "\\"], "at": NOON_IN_DELHI}, {"a": [1, "\\"], "at": "2024-01-02T12:00:00+05:30"}),
    ("JSONB", [1, 2], [1, 2]),
    ("JSONB", "123", "123"),
    ("JSON", True, True),
    ("document", "text", "text"),
    ("FLOAT8[]", [1, 2.5, None], [1, 2.5, None]),
    ("TEXT[]", [["NULL", 'a"\\,}'], ["", None]], [["NULL", 'a"\\,}'], ["", None]]),
    ("INT[]", [], []),
    ("BYTEA[]", [b"\0"], [b"\0"]),
    ("INTERVAL[]", [timedelta(seconds=-1.5)], [timedelta(seconds=-1.5)]),
    ("JSONB[]", [{"a": 1}, [2]], [{"a": 1}, [2]]),
    ("tags", ["a", "b"], ["a", "b"]),
    ("TIMESTAMP", "02/Mar/2026:09:14:07 +0530", datetime(2026, 3, 2, 3, 44, 7)),
    ("TIMESTAMP[]", [NOON_IN_DELHI], [datetime(2024, 1, 2, 6, 30)]),
    ("TIMESTAMPTZ", datetime(2024, 1, 2, 12), datetime(2024, 1, 2, 17, tzinfo=UTC)),  # the server's zone
    ("NUMERIC", Decimal("12345678.123456789"), Decimal("12345678.123456789")),
]
REFUSED = [
    ("INT", 1.6),
    ("INT", Decimal("NaN")),
    ("INTERVAL", True),
    ("INT", "secret"),
    ("INT[]", [1.6]),
    ("TEXT", b"ab"),
    ("TEXT", "secret\0"),
    ("VARCHAR(3)", "secret"),
    ("JSONB", {"a": "secret\0"}),
    ("JSONB", float("nan")),
    ("DATE", "2024-02-31"),
    ("DATE", "03/04/2026"),
    ("DATE", "today"),
    ("TIME", "09:14:07+05:30"),
    ("INT4RANGE", (1, 5)),
    ("VARCHAR(3)", "ab    "),
    ("SMALLINT", 2**15),
    ("REAL", 2**24 + 1),
    ("TIME", time(12, tzinfo=UTC)),
    ("TIMESTAMP", datetime.min.replace(tzinfo=NOON_IN_DELHI.tzinfo)),
    ("TEXT UNIQUE", "".join(UUID(int=n**37 % 2**128).hex for n in range(999))),
]


@EITHER_PATH
def test_values_arrive_intact(postgres, on_conflict):
    postgres.sql("CREATE DOMAIN document AS JSONB; CREATE DOMAIN tags AS TEXT[]")
    postgres.create(", ".join(f"c{n} {kind}" for n, (kind, _, _) in enumerate(KEPT)))
    postgres.sink(on_conflict=on_conflict)([{f"c{n}": value for n, (_, value, _) in enumerate(KEPT)}])
    assert postgres.sql("SELECT * FROM events") == [tuple(stored for _, _, stored in KEPT)]


@EITHER_PATH
def test_values_that_would_be_altered_are_bad_items(postgres, on_conflict):
    postgres.create(", ".join(f"c{n} {kind}" for n, (kind, _) in enumerate(REFUSED)))
    sink = postgres.sink(on_conflict=on_conflict)
    for n, (_, value) in enumerate(REFUSED):
        with pytest.raises(BadItem) as caught:
            sink([{}, {f"c{n}": value}])
        assert "secret" not in str(caught.value)
    assert postgres.sql("SELECT * FROM events") == []


@EITHER_PATH
def test_psycopgs_own_wrappers_pass_through(postgres, on_conflict):
    from psycopg.types.json import Jsonb
    from psycopg.types.range import Range

    postgres.create("data JSONB, span INT4RANGE")
    sink = postgres.sink(on_conflict=on_conflict)
    with pytest.raises(BadItem):
        sink([{"data": Jsonb(object())}])
    sink([sink.snapshot({"data": Jsonb({"a": 1}), "span": Range(1, 5)})])
    assert postgres.rows() == [({"a": 1}, Range(1, 5))]


@EITHER_PATH
@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ("ltree", "a.b", "a..b"),
        ("tsvector", "a:1", "a:x"),
        ("jsonpath", "$.a", "$.."),
        ("hstore", "a=>1", "a=>"),
        ("regclass", "events", "nowhere"),
        ("NUMERIC(3, 1)", 1, 1000),
    ],
)
def test_a_value_that_its_type_cannot_parse_costs_only_its_row(postgres, on_conflict, kind, good, bad):
    postgres.sql("CREATE EXTENSION ltree; CREATE EXTENSION hstore")
    postgres.create(f"id INT, v {kind}, n INT")
    letters = []
    with Batcher(postgres.sink(on_conflict=on_conflict), dead_letters=letters.append) as batcher:
        batcher.put_many({"id": id, "v": bad if id == 3 else good, "n": 1} for id in range(8))
    assert postgres.ids() == [0, 1, 2, 4, 5, 6, 7]
    assert ['column "v"' in letter.error for letter in letters] == [True]


def test_a_key_matches_a_column_that_was_made_without_quotes(postgres):
    postgres.create('userId INT PRIMARY KEY, "Name" TEXT, "name" TEXT')
    sink = postgres.sink(key="userId", on_conflict="update")
    sink([{"userId": 1, "Name": "a", "name": "b"}, {"userId": 1, "Name": "c"}])
    assert postgres.rows() == [(1, "c", "b")]


@pytest.fixture
def messages(postgres, monkeypatch):
    """Each message that a sink sends to the server."""
    from forebay.sinks.sql.postgres.libpq import Libpq

    run, sent = Libpq.run, []

    def run_and_note(connection, *arguments):
        results = run(connection, *arguments)
        sent.append(connection.message)
        return results

    monkeypatch.setattr(Libpq, "run", run_and_note)
    return sent


def test_a_batch_takes_two_round_trips_and_is_binary(postgres, messages):
    postgres.create("id BIGINT")
    sink = postgres.sink()
    for number in range(3):
        sink(numbered([number]))
    messages.clear()
    sink(numbered([3, 4]))
    [message] = messages  # its COPY's data is the second trip
    assert "FORMAT binary" in message
    assert postgres.ids() == list(range(5))


def test_upserts_of_many_shapes_go_in_one_message(postgres, messages):
    postgres.create("id INT PRIMARY KEY, a INT, b INT")
    sink = postgres.sink(key="id", on_conflict="update")
    sink.open()
    messages.clear()
    sink([{"id": id, "ab"[id % 2]: 1} for id in range(10)])
    assert [message.count("INSERT") for message in messages] == [10, 0]


def test_defaults_of_domains_and_identities_and_behind_views(postgres):
    postgres.sql("CREATE DOMAIN seven AS INT DEFAULT 7")
    postgres.create("id INT GENERATED BY DEFAULT AS IDENTITY, n seven, m INT DEFAULT 8")
    postgres.sql("CREATE VIEW seen AS SELECT * FROM events")
    postgres.sink()([{"n": 1}, {"id": 50}])
    postgres.sink("seen")([{"m": 1}, {"id": 60}])
    assert postgres.rows() == [(1, 1, 8), (2, 7, 1), (50, 7, 8), (60, 7, 8)]


def test_a_deferred_constraint_fails_the_batch_at_commit(postgres):
    postgres.create("id INT UNIQUE DEFERRABLE INITIALLY DEFERRED")
    with Batcher(postgres.sink(), max_wait=60) as batcher:
        batcher.put_many({"id": id} for id in [1, 2, 1, 3])
    assert (batcher.stats().dead, postgres.ids()) == (1, [1, 2, 3])


def test_a_missing_partition_blames_a_row_only_if_others_get_in(postgres):
    postgres.sql("CREATE TABLE events (id INT) PARTITION BY RANGE (id)")
    with Batcher(postgres.sink(), retry=Retry(initial=0.01, max_delay=0.05)) as batcher:
        batcher.put_many({"id": id} for id in range(40))
        wait_until(lambda: batcher.stats().retries > 6)
        assert batcher.stats().dead == 0
        postgres.sql("CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (100)")
        batcher.flush()
        dead_before = batcher.stats().dead  # a probe may have overtaken a few
        batcher.put_many({"id": id} for id in [40, 999, 41])
        assert batcher.flush().dead == dead_before + 1
    assert postgres.ids()[-2:] == [40, 41]


def test_row_level_security_takes_the_rows_that_it_allows(postgres):
    postgres.create("id INT")
    postgres.add_user("pw")
    postgres.grant("INSERT", "events")
    postgres.sql(
        "ALTER TABLE events ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON events WITH CHECK (id <> 2)"
    )
    sink = postgres.sink(url=postgres.server.url_for("app:pw"), ledger=False)
    with Batcher(sink, retry=Retry(initial=0.01)) as batcher:
        batcher.put_many({"id": id} for id in range(4))
    assert (batcher.stats().dead, postgres.ids()) == (1, [0, 1, 3])
    postgres.sql("REVOKE INSERT ON events FROM app")
    with pytest.raises(Broken, match="permission denied"):
        sink([{"id": 5}])


def test_a_batch_that_times_out_may_be_too_large(postgres):
    postgres.create("id INT CHECK (pg_sleep(id) IS NOT NULL)")
    sink, rows = postgres.sink(timeout=0.3), [{"id": 9}, {"id": 9}]
    for batch, over_limit in [(rows, True), (rows[:1], False)]:
        with pytest.raises(Unavailable) as caught:
            sink(batch)
        assert caught.value.over_limit == over_limit


def test_a_standby_is_an_outage(postgres):
    postgres.create("id INT")
    url = postgres.server.url + "&options=-c%20default_transaction_read_only%3Don"
    with pytest.raises(Unavailable, match="read-only"):
        postgres.sink(url=url)([{"id": 1}])


@EITHER_PATH
def test_through_pgbouncer_in_transaction_mode(postgres, on_conflict):
    postgres.create("id INT")
    with PgBouncer(postgres.server) as bouncer:
        sink = postgres.sink(url=bouncer.url, on_conflict=on_conflict)
        with Batcher(sink, batch_size=20, concurrency=4) as batcher:
            batcher.put_many({"id": id} for id in range(2000))
        with postgres.server.psycopg.connect(bouncer.url) as next_client:
            assert next_client.execute("SHOW statement_timeout").fetchone() == ("0",)
    assert (batcher.stats().retries, postgres.ids()) == (0, list(range(2000)))


@pytest.mark.parametrize("place", [0, -1])
@pytest.mark.parametrize("fault", [{"id": "x"}, {"data": "\ud800"}], ids=["server", "client"])
def test_a_bad_row_in_a_copy_larger_than_the_socket_buffers(postgres, place, fault):
    postgres.create("id INT, data TEXT")
    sink, rows = postgres.sink(), [{"id": id, "data": "x" * 50_000} for id in range(400)]
    rows[place] |= fault
    with pytest.raises(BadItem):
        sink(rows)
    sink(rows[1:-1])
    assert postgres.ids() == list(range(1, 399))
