"""What `DjangoModel` and `SQLAlchemy` do alike, on each database."""

import logging
import math
import os
import pickle
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from random import Random

import pytest

from forebay import BadItem, Batcher, Broken, Unavailable
from forebay.redaction import public_text
from tests.orm.support import EACH_ORM, EVERY, POSTGRES, REMOTE, numbered, on
from tests.servers.relay import Relay

UPSERT = {"model": "Tally", "key": ("page", "day"), "on_conflict": "update"}


@dataclass
class Record:
    n: int


@on(*EVERY)
def test_instances_dicts_and_records_get_their_defaults(orm):
    orm.db.sql("INSERT INTO owners (id) VALUES (7)")
    owner, before = orm.Owner(id=7), datetime.now(UTC).replace(microsecond=0)
    instance = orm.Event(n=1, owner=owner, data={"a": [1]})
    items = [
        instance,
        {"n": 2, "owner": owner, "state": "old"},
        {"owner_id": 7, "text": "%s :x"},
        Record(4),
        {},
    ]
    assert orm.send(items) == []
    assert orm.rows("n", "owner_id", "state", "text", "data") == [
        (1, 7, "new", None, {"a": [1]}),
        (2, 7, "old", None, None),
        (None, 7, "new", "%s :x", None),
        (4, None, "new", None, None),
        (None, None, "new", None, None),
    ]
    # Oracle's MySQL rounds a DATETIME to the nearest second, where MariaDB cuts the fraction off.
    latest = datetime.now(UTC) + timedelta(seconds=0.5 if orm.db.is_oracles else 0)
    assert all(before <= at <= latest for at in orm.column("at"))
    assert instance.id is None


@on(*EACH_ORM)
def test_a_snapshot_is_a_plain_copy_with_the_time_of_the_put(orm):
    instance = orm.Event(data={"a": [1]})
    sink = orm.sink()
    copy = sink.snapshot(instance)
    instance.data["a"].append(2)
    assert copy["data"] == {"a": [1]}
    assert not {b"django", b"sqlalchemy"} & set(pickle.dumps(copy).lower().replace(b".", b" ").split())
    assert type(copy) is dict
    assert sink.snapshot(copy) == copy
    assert sink.snapshot({})["at"] <= datetime.now(UTC)


@on(*EACH_ORM)
def test_put_refuses_what_it_cannot_copy(orm):
    snapshot = orm.sink().snapshot
    for item in (orm.Event(owner=orm.Owner()), {"owner": orm.Owner()}):
        with pytest.raises(ValueError, match='"owner" refers to an object'):
            snapshot(item)
    for item in (orm.Tally(), "text", None):
        with pytest.raises(TypeError):
            snapshot(item)


@on(*EVERY)
def test_values_are_stored_as_meant(orm):
    item = {
        "n": 3.0,
        "at": "2026-03-02T09:14:07+05:30",
        "text": {"a": None},
        "price": 1.1,
        "score": Decimal("0.5"),
        "slug": 7,
    }
    assert orm.send([item, {"n": "4"}]) == []
    at = datetime(2026, 3, 2, 3, 44, 7, tzinfo=UTC)
    assert orm.rows(*item)[0] == (3, at, '{"a":null}', Decimal("1.10"), 0.5, "7")
    assert orm.column("n") == [3, 4]


@on(*EVERY)
def test_values_mean_what_they_do_to_the_sql_sinks(orm):
    at = datetime(2026, 3, 2, 3, 44, 7, tzinfo=UTC)
    cases = {
        "n": ("3.0", 3),
        "text": (True, "true"),
        "at": ("02/Mar/2026:09:14:07 +0530", at),
        "price": (Decimal("1.025"), Decimal("1.03")),
        "data": ({"at": at, "n": Decimal("1.5")}, {"at": "2026-03-02T03:44:07Z", "n": 1.5}),
    }
    assert orm.send([{name: given for name, (given, _) in cases.items()}]) == []
    assert orm.rows(*cases) == [tuple(stored for _, stored in cases.values())]


@on(*EACH_ORM)
def test_keys_match_in_any_letter_case(orm):
    assert (orm.send([{"N": 1, "Slug": "a"}]), orm.rows("n", "slug")) == ([], [(1, "a")])
    with pytest.raises(ValueError, match='two keys of the item name the column "n"'):
        orm.sink().snapshot({"n": 1, "N": 2})


@on(*POSTGRES)
def test_newer_compares_a_time_that_has_no_offset(orm):
    items = [{"slug": "a", "n": day, "at": datetime(2026, 1, day)} for day in (3, 5, 1)]
    assert (orm.send(items, key="slug", on_conflict="update", newer="at"), orm.column("n")) == ([], [5])


@on(*EVERY)
def test_a_value_that_would_be_altered_is_refused_by_its_columns_name(orm):
    bad = [
        ("n", "1_000"),
        ("n", 2**63),
        ("score", 2**53 + 1),
        ("score", "1e400"),
        ("score", Decimal("1e-400")),
        ("price", "999.999"),
        ("at", "2026-03-02+05:30"),
        ("at", "infinity"),
        ("data", {1: "a", "1": "b"}),
        ("data", [math.nan]),
        ("data", [Decimal("12345678.123456789")]),
    ]
    if orm.database != "sqlite":
        bad += [("slug", "a" + " " * 10), ("n", 2**31)]
    sink = orm.sink()
    for name, value in bad:
        with pytest.raises(BadItem) as raised:
            orm.write(sink, [{name: value}])
        assert f'"{name}"' in str(raised.value) or f"column '{name}'" in raised.value.detail
    assert orm.rows("n") == []


@on("django-mariadb", "sync-mariadb")
def test_mysql_is_strict_for_the_write_and_then_as_it_was(orm):
    options = {"ssl_disabled": True, "init_command": "SET sql_mode = '', time_zone = '-03:30'"}
    orm.db.sql("ALTER TABLE events MODIFY slug varchar(2)")
    if orm.library == "django":
        from django.db import connection

        orm.configure(OPTIONS=options, CONN_MAX_AGE=None)
        connection.ensure_connection()
    else:
        orm.options = lambda: {"connect_args": options}
        orm.configure()
    letters = orm.send([{"slug": "ab"}, {"n": 2**31}, {"slug": "xyz"}])
    assert (orm.rows("slug"), len(letters)) == ([("ab",)], 2)
    with closing(connection if orm.library == "django" else orm.engine.raw_connection()) as used:
        (cursor := used.cursor()).execute("SELECT @@sql_mode, @@time_zone")
        assert cursor.fetchone() == ("", "-03:30")


@on("django-mariadb", "sync-mariadb")
def test_a_table_that_cannot_roll_back_is_broken(orm):
    orm.db.sql("ALTER TABLE tallies ENGINE=MyISAM")
    with pytest.raises(Broken, match="MyISAM"):
        orm.sink("Tally")([{"page": "a", "size": 1}])
    assert orm.rows("page", model="Tally") == []


@on(*EVERY)
def test_a_bad_row_costs_only_itself_and_stays_out_of_logs(orm, caplog):
    caplog.set_level(logging.DEBUG, "forebay")
    bad = [
        {"n": 1.6},
        {"n": "canary"},
        {"n": 2**70},
        {"text": b"canary"},
        {"text": "canary\ud800"},
        {"at": 1701011200},
        {"data": {"canary": object}},
        {"owner_id": 404},
        {"state": None},
        {"slug": "canary"},
        {"unknown": "canary"},
    ]
    if orm.database != "postgres":
        bad.append({"score": math.nan})
    if orm.database != "sqlite":
        bad += [{"slug": "canary" * 2}, {"price": 1000}]
    good = [{"n": n} for n in range(len(bad))]
    letters = orm.send([{"slug": "canary"}, *(item for pair in zip(bad, good, strict=True) for item in pair)])
    assert orm.column("n") == [None, *range(len(bad))]
    assert len(letters) == len(bad)
    assert {letter.error.partition(":")[0] for letter in letters} == {"Refusal", "BadItem"}
    assert "canary" not in caplog.text


@on(*EVERY)
def test_an_error_quotes_the_database_only_in_its_detail(orm):
    sink = orm.sink()
    with pytest.raises(BadItem, match="unique") as raised:
        orm.write(sink, [{"slug": "canary".upper()}] * 2 + [{"text": "neighbour".upper()}])
    assert "CANARY" not in public_text(raised.value) + "".join(traceback.format_exception(raised.value))
    assert "slug" in raised.value.detail
    assert "NEIGHBOUR" not in raised.value.detail
    assert orm.rows("n") == []


@on(*EVERY)
def test_an_item_sent_again_is_written_once(orm):
    sink = orm.sink()
    assert sink.has_ledger
    orm.write(sink, numbered([{"slug": "a"}, {"slug": "b"}]))
    orm.write(sink, numbered([{"slug": "b"}, {"slug": "c"}], first=1))
    orm.write(sink, numbered([{"slug": "c"}], first=2))
    # The sink that needs no ORM reads the same records.
    orm.db.sink()(numbered([{"slug": "a"}]))
    assert orm.column("slug") == ["a", "b", "c"]


@on(*EACH_ORM)
def test_a_batcher_leaves_no_records_behind_and_the_ledger_is_optional(orm):
    with Batcher(orm.sink(ledger=False)) as batcher:
        batcher.put({"n": 1})
    assert orm.db.sql("SELECT 1 FROM sqlite_master WHERE name = 'forebay_ledger'") == []
    with Batcher(orm.sink()) as batcher:
        batcher.put({"n": 2})
    assert (orm.column("n"), orm.db.rows(table="forebay_ledger")) == ([1, 2], [])


@on(*REMOTE)
def test_a_lost_reply_to_the_commit_writes_nothing_twice(orm):
    with Relay(orm.db.server.port) as relay:
        orm.use_port(relay.port)
        sink = orm.sink()
        orm.write(sink, numbered([{"n": 0}]))
        batch = numbered([orm.Event(n=1), orm.Event(n=2)], first=1)
        # SQLAlchemy also commits on MySQL as it sets the isolation level.
        skip = (orm.library, orm.database) == ("sync", "mariadb")
        relay.drop_reply_to(b"COMMIT;" if orm.library == "async" else orm.db.commit, skip=skip)
        with pytest.raises(Unavailable) as raised:
            orm.write(sink, batch)
        assert (raised.value.maybe_written, relay.dropped, orm.column("n")) == (True, 1, [0, 1, 2])
        orm.write(sink, batch)
        assert orm.column("n") == [0, 1, 2]
        orm.close()


@on(*POSTGRES)
def test_a_connection_that_the_server_ended_is_replaced(orm):
    orm.configure(**{"CONN_MAX_AGE": None} if orm.library == "django" else {})
    sink = orm.sink()
    orm.write(sink, numbered([{"n": 0}]))
    orm.db.sql(
        "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity "
        "WHERE pid <> pg_backend_pid() AND query ILIKE ANY (ARRAY['COMMIT%', '%forebay_ledger%'])"
    )
    with pytest.raises(Unavailable) as raised:
        orm.write(sink, numbered([{"n": 1}], first=1))
    assert not raised.value.maybe_written
    orm.write(sink, numbered([{"n": 1}], first=1))
    assert orm.db.rows("n") == [(0,), (1,)]


@on("django-postgres", "sync-postgres")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_opens_a_connection_of_its_own(orm):
    orm.configure(**{"CONN_MAX_AGE": None} if orm.library == "django" else {})
    orm.db.sql("ALTER TABLE events ADD backend int DEFAULT pg_backend_pid()")
    sink = orm.sink()
    sink([{"n": 0}])
    if (child := os.fork()) == 0:
        try:
            sink([{"n": 1}])
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    sink([{"n": 2}])
    first, in_child, last = (backend for (backend,) in orm.db.rows("backend", order="n"))
    assert first == last != in_child


@on("django-mariadb", "sync-mariadb")
def test_a_batch_over_the_packet_limit_is_split_and_such_a_row_is_dead(orm):
    items = [{"n": n, "text": "x" * 300_000} for n in range(4)] + [{"n": 4, "text": "x" * 2**20}, {"n": 5}]
    [letter] = orm.send(items)
    assert (orm.column("n"), "max_allowed_packet" in letter.error) == ([0, 1, 2, 3, 5], True)


@on("django-postgres")
def test_a_batch_that_keeps_timing_out_is_split(orm):
    orm.db.sql(
        "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        "IF (SELECT count(*) FROM rows) > 1 THEN RAISE query_canceled; END IF; RETURN NULL; END $$; "
        "CREATE TRIGGER slow AFTER INSERT ON events REFERENCING NEW TABLE AS rows EXECUTE FUNCTION slow()"
    )
    assert (orm.send([{"n": 0}, {"n": 1}]), orm.column("n")) == ([], [0, 1])


@on(*EVERY)
def test_a_missing_table_is_broken_and_blames_no_row(orm):
    orm.db.sql("DROP TABLE events")
    with pytest.raises(Broken, match="table does not exist"):
        orm.write(orm.sink(), numbered([{"n": 1}]))


@on(*EVERY)
def test_an_update_sets_what_it_gives_and_adds_in_order(orm):
    options = UPSERT | {"add": "hits"}
    assert orm.send([{"page": "a", "size": 1}, {"page": "a", "hits": 1}], **options) == []
    [id] = orm.column("id", "Tally")
    items = [
        {"page": "a", "hits": 2},
        {"page": "b", "size": 5, "hits": None},
        orm.Tally(page="a", day="1", size=2, hits=3),
        {"page": "b", "hits": 4},
        {"page": "a", "hits": None, "version": 9},
        {"page": "a", "day": 2, "size": 3, "hits": 1},
        {"page": "c", "hits": 1},
    ]
    assert [letter.item["page"] for letter in orm.send(items, **options)] == ["c"]  # new, and has no size
    assert orm.rows("page", "day", "size", "hits", "version", model="Tally") == [
        ("a", 1, 2, 106, 9),
        ("a", 2, 3, 1, None),
        ("b", 1, 5, 4, None),
    ]
    assert orm.column("id", "Tally")[0] == id


@on(*EACH_ORM)
def test_a_sum_past_the_columns_digits_is_refused(orm):
    items = [{"slug": "a", "price": price} for price in (999, 1, "0.5")]
    [letter] = orm.send(items, key="slug", on_conflict="update", add="price")
    assert (letter.item["price"], orm.column("price")) == (1, [Decimal("999.5")])


@on(*EACH_ORM)
def test_an_older_update_only_adds(orm):
    options = UPSERT | {"add": "hits", "newer": "version"}
    items = [
        {"page": "a", "size": size, "hits": 1, "version": v} for size, v in enumerate([5, 4, 6, 6, 2, None])
    ]
    assert [letter.item["size"] for letter in orm.send(items, **options)] == [5]
    assert orm.rows("size", "hits", "version", model="Tally") == [(3, 5, 6)]


@on("django-postgres", "django-mariadb", "sync-postgres")
def test_an_update_moves_only_the_stamp_that_is_for_updates(orm):
    options = {"key": "slug", "on_conflict": "update"}
    orm.send([{"slug": "a", "n": 1}], **options)
    [(at, changed)] = orm.rows("at", "changed")
    orm.send([{"slug": "a", "n": 2}], **options)
    assert (orm.rows("n", "at"), orm.column("changed") != [changed]) == ([(2, at)], True)


@on("django-mariadb", "sync-mariadb")
def test_keys_that_only_the_database_finds_equal_are_one_row(orm):
    items = [{"page": page, "size": 0, "hits": 1} for page in ("a", "A", "b", "A", "a")]
    assert orm.send(items, **UPSERT, add="hits") == []
    assert orm.rows("page", "hits", model="Tally") == [("a", 4), ("b", 1)]


@on("django-sqlite", "django-postgres", "django-mariadb", "sync-sqlite", "sync-postgres", "sync-mariadb")
def test_writers_that_race_for_the_same_keys_lose_no_count(orm):
    def work(step):
        with Batcher(orm.sink(**UPSERT, add="hits", ledger=False), batch_size=10) as batcher:
            batcher.put_many({"page": str(n * step % 10), "size": 0, "hits": 1} for n in range(30))
        return batcher.stats().dead

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, [1, 3, 7])) == [0, 0, 0]
    assert orm.column("hits", "Tally") == [9] * 10


@on("django-sqlite", "django-mariadb", "sync-sqlite", "sync-postgres")
@pytest.mark.parametrize("key", ["slug", None])
def test_ignore_skips_repeats_but_not_bad_rows(orm, key):
    orm.send([{"slug": "a", "n": 0}])
    items = [{"slug": "a", "n": 1}, {"slug": "b", "n": 2}, {"slug": "b", "n": 3}, {"n": 4}, {"n": 5}]
    letters = orm.send([*items, {"n": 6, "state": None}], key=key, on_conflict="ignore")
    assert (orm.column("n"), [letter.item["n"] for letter in letters]) == ([0, 2, 4, 5], [6])


@on(*EACH_ORM)
def test_ignored_rows_are_counted_and_a_key_gets_its_default_without_a_put(orm):
    sink = orm.sink("Tally", key=("page", "day"), on_conflict="ignore")
    sink([{"page": "a", "size": 0}] * 3)
    assert (sink.ignored, orm.column("day", "Tally")) == (2, [1])


@on(*EACH_ORM)
def test_an_index_that_the_model_lacks_is_ignored_only_without_a_key(orm):
    orm.db.sql("CREATE UNIQUE INDEX by_n ON events (n)")
    assert orm.send([{"n": 1}, {"n": 1}, {"n": 2}], on_conflict="ignore") == []
    assert len(orm.send([{"n": 2}, {"n": 3}], key="slug", on_conflict="ignore")) == 1
    assert orm.column("n") == [1, 2, 3]


@on(*EACH_ORM)
def test_a_retried_letter_overwrites_a_row_only_if_asked(orm):
    sink = orm.sink(key="slug", on_conflict="update")
    sink([{"slug": "a", "n": 20}])
    with pytest.raises(BadItem, match="--overwrite"):
        sink.for_retry(overwrite=False)([{"slug": "a", "n": 10}])
    assert orm.column("n") == [20]
    sink.for_retry(overwrite=True)([{"slug": "a", "n": 10}])
    assert orm.column("n") == [10]


@on(*EACH_ORM)
def test_a_sink_that_updates_partitions_by_its_key(orm):
    sink = orm.sink(**UPSERT)
    items = [{"page": "a"}, orm.Tally(page="a", day="1"), {"page": "b"}]
    one, same, other = (sink.partition_by(sink.snapshot(item)) for item in items)
    assert one == same != other
    assert orm.sink().partition_by is None


@on(*EACH_ORM)
def test_mistakes_in_the_options_are_named(orm):
    with pytest.raises(ValueError, match=r'key= names "sulg"; choose from .*slug'):
        orm.sink(key="sulg", on_conflict="update")
    with pytest.raises(ValueError, match="no unique constraint"):
        orm.sink(key="n", on_conflict="update")
    with pytest.raises(ValueError, match='pass on_conflict="update"'):
        orm.sink(add="n")


@on("django-mariadb", "sync-mariadb")
def test_floats_inside_json_keep_every_digit(orm):
    """The JSON parser of Oracle's MySQL would change about one in ten."""
    random, sink = Random(1), orm.sink(key="slug", on_conflict="update")
    for _ in "insert", "update":
        documents = [{"é'%s:x\\": [random.random() for _ in range(50)], "n": [None, True, 2**63]}, 0.1 + 0.2]
        documents += [{"plain": 1.5}, ["1e5", {}], None]
        orm.write(sink, [{"slug": str(n), "data": data} for n, data in enumerate(documents)])
        assert orm.column("data") == documents
