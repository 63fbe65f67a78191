import pytest

from forebay import Batch, Batcher
from forebay.errors import Broken, Refusal, TooLarge, Unavailable
from forebay.sinks import ClickHouse, from_url
from forebay.sinks.clickhouse.table import NativeEncoder
from forebay.testing import check_sink
from tests import needs
from tests.servers.process import wait_until
from tests.servers.relay import Relay
from tests.sinks.trials import PASSWORD, QUICK, broken_until, down, one_batch_of, rows, write

needs.module("clickhouse_connect")

PLAIN = "ENGINE = MergeTree ORDER BY tuple()"
DEDUPLICATING = f"{PLAIN} SETTINGS non_replicated_deduplication_window = 100"
WRONG_WINDOW = f"{PLAIN} SETTINGS replicated_deduplication_window = 100"
COMMENTED = f"{PLAIN} COMMENT 'ENGINE = Replicated, SETTINGS non_replicated_deduplication_window = 1'"


@pytest.fixture
def server(clickhouse):
    yield clickhouse
    clickhouse.configure()
    clickhouse.sql("DROP VIEW IF EXISTS v SYNC")
    clickhouse.sql("DROP TABLE IF EXISTS t SYNC")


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


ID = "12345678-1234-5678-1234-567812345678"


def test_a_missing_key_takes_the_default_and_a_key_with_no_column_is_refused(server):
    server.configure(profile={"input_format_defaults_for_omitted_fields": 0})
    sink = table(server, "id UInt32 DEFAULT 9, n Nullable(UInt8) DEFAULT id + 6, m UInt8 MATERIALIZED 1")
    items = [
        {"id": 0},
        {"id": 1, "n": None},
        {},
        {"n": 2, "id": 2},
        {"plan": 1, "tier": 1},
        {"id": 4, "m": 2},
    ]
    *_, unknown, computed = sink(items)
    sink([{}])
    stored = [(0, 6), (1, None), (9, 15), (2, 2), (9, 15)]
    assert [
        (row["id"], row["n"]) for row in server.sql("SELECT * FROM t ORDER BY _part, _part_offset")
    ] == stored
    assert "no column 'plan', 'tier'" in str(unknown) and isinstance(computed, Refusal)


def test_keys_match_columns_in_any_letter_case_unless_that_is_ambiguous(server):
    sink = table(server, "id UInt32, userId UInt8, v UInt8, V UInt8, ab UInt8, AB UInt8")
    outcomes = sink([{"ID": 1, "userid": 2, "V": 3}, {"id": 2, "Id": 3}, {"id": 4, "Ab": 5}])
    assert [type(each) for each in outcomes[1:]] == [Refusal, Refusal]
    assert server.sql("SELECT id, userId, v, V FROM t") == [{"id": 1, "userId": 2, "v": 0, "V": 3}]


def test_a_row_means_the_same_whatever_keys_its_neighbours_have(server):
    sink = table(
        server, "id UInt32, e Enum8('a' = 1, 'b' = 2), t Tuple(Enum8('c' = 3), DateTime('Asia/Tokyo'))"
    )
    sink([{"id": 0}])
    sink([{"id": 0}, {"id": 1, "e": "b", "t": ["c", 5]}])
    alone, beside_another, _ = read(server)
    assert alone == beside_another == {"id": 0, "e": "a", "t": ["c", "1970-01-01 09:00:00"]}


def test_an_ephemeral_column_feeds_a_default(server):
    if server.version() < (26,):
        pytest.skip("the stand-in inserts FROM INFILE, which ignores ephemeral columns in this version")
    table(server, "id UInt32, raw UInt8 EPHEMERAL 1, n UInt8 DEFAULT raw + 6")(
        [{"id": 0}, {"id": 1, "raw": 2}]
    )
    assert read(server) == [{"id": 0, "n": 7}, {"id": 1, "n": 8}]


def test_a_column_that_narrows_is_noticed(server):
    sink = table(server)
    sink(rows(1))
    server.sql("ALTER TABLE t MODIFY COLUMN id UInt8")
    with pytest.raises(Refusal, match='"id" cannot hold a number outside 0 to 255'):
        sink([{"id": 300}])


@pytest.mark.parametrize(
    ("change", "stored"),
    [
        ("MODIFY COLUMN n UInt8", [{"id": 1, "n": 5}]),
        ("MODIFY COLUMN n String", [{"id": 0, "n": "300"}, {"id": 1, "n": "5"}]),
        ("DROP COLUMN n", []),
    ],
)
def test_a_change_in_the_middle_of_a_call_gives_what_a_fresh_writer_would(
    server, change, stored, monkeypatch
):
    sink, encode = table(server, "id UInt32, n UInt32"), NativeEncoder.encode

    def alter_first(self, rows):
        monkeypatch.undo()
        server.sql(f"ALTER TABLE t {change}")
        return encode(self, rows)

    monkeypatch.setattr(NativeEncoder, "encode", alter_first)
    _, letters = write(sink, [{"id": 0, "n": 300}, {"id": 1, "n": 5}])
    assert (read(server), len(letters)) == (stored, 2 - len(stored))


@pytest.mark.slow
def test_a_renamed_column_holds_the_rows_until_it_is_back(server):
    sink, letters = table(server, "number UInt32"), []
    with Batcher(sink, retry=QUICK, dead_letters=letters.append, **one_batch_of(110)) as batcher:
        batcher.put_many(rows(110))
        held = wait_until(lambda: (now := batcher.stats()).refusing and now, "the rows to be held")
        server.sql("ALTER TABLE t RENAME COLUMN number TO id")
        batcher.flush(timeout=60)
    assert (held.health, letters, read(server)) == ("broken", [], rows(110))
    assert "no column 'id'" in held.error_summary


def test_column_types_name_each_kind(server):
    columns = "a LowCardinality(Nullable(String)), b Decimal(5, 2), c DateTime64(3), d Array(UInt8), e Point"
    found = table(server, columns).column_types()
    assert {name: (column.type.kind, column.nullable) for name, column in found.items()} == {
        "a": ("text", True),
        "b": ("decimal", False),
        "c": ("timestamptz", False),
        "d": ("json", False),
        "e": ("json", False),
    }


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
    items = [{"id": n, "u": "private" if n == 7 else ID} if n % 3 else {"id": n} for n in range(16)]
    _, letters = write(sink, items)
    assert [row["id"] for row in read(server)] == [n for n in range(16) if n not in (7, 13)]
    assert 'column "u"' in letters[0].error and "private" not in letters[0].error
    assert "lucky" in letters[1].error


def test_only_the_same_rows_under_the_same_id_are_dropped_whatever_the_profile(server):
    off = {"deduplicate_insert": "disable"} if server.version() >= (26,) else {}
    server.configure(profile=off | {"insert_deduplicate": 0})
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


@pytest.mark.parametrize(
    ("engine", "copies"), [(DEDUPLICATING, 1), (PLAIN, 2), (WRONG_WINDOW, 2), (COMMENTED, 2)]
)
def test_a_lost_reply_is_reported_and_a_table_that_cannot_drop_the_resend_is_too(
    server, engine, copies, caplog
):
    table(server, engine=engine)
    with Relay(server.port) as relay:
        sink, batch = ClickHouse(f"clickhouse://127.0.0.1:{relay.port}", "t"), Batch(rows(1))
        relay.drop_reply_to(b"FORMAT+Native")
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


@pytest.mark.parametrize("engine", [PLAIN, WRONG_WINDOW])
def test_a_view_that_throws_is_not_tried_again_if_that_would_double_rows(server, engine):
    sink = table(server, engine=engine)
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
    ("answer", "over_limit", "kind"),
    [
        ([200, *coded(319)], False, Unavailable),
        ([400, *coded(99999)], False, Broken),
        ([500, *coded(241, "Query memory limit exceeded")], True, Unavailable),
        ([500, *coded(241, "(total) memory limit exceeded")], False, Unavailable),
        ([303, {"Location": "/ping"}, ""], False, Broken),
        ([400, {}, "from a proxy"], False, Broken),
        ([413, {}, "from a proxy"], False, TooLarge),
        ([502, {}, "from a proxy"], False, Unavailable),
    ],
)
def test_an_answer_is_judged_by_its_code_and_only_then_by_its_status(server, answer, over_limit, kind):
    sink = table(server)
    server.configure(answer_inserts=answer)
    with pytest.raises(kind) as caught:
        sink(Batch(rows(2)))
    assert getattr(caught.value, "over_limit", False) == over_limit


def test_a_missing_table_is_broken_until_it_is_made(server):
    assert "UNKNOWN_TABLE" in broken_until(lambda: table(server), ClickHouse(server.url, "t"), rows(3))
    assert read(server) == rows(3)


def test_a_wrong_password_is_broken_until_it_is_right(server):
    table(server)
    server.configure(password="other")
    sink = ClickHouse(server.url.replace("//", f"//default:{PASSWORD}@"), "t")
    assert "Authentication" in broken_until(lambda: server.configure(password=PASSWORD), sink, rows(3))
