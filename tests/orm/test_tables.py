"""`Tables` and `delete=`, on every SQL and ORM sink."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random

import pytest

from forebay import BadItem, Batcher, DeadLetters, Retry
from forebay.model.traits import SinkTraits
from forebay.sinks import JSONLines, MySQL, Postgres, SQLite, Tables
from forebay.testing import InlineBatchers, check_sink
from tests.orm.commits import losing_commit_replies, run_and_kill
from tests.orm.feed import UPSERT, Model, mirror
from tests.orm.shop import DRIVERS, EVERY_SINK, with_shop
from tests.orm.support import numbered

EACH_KIND = [*DRIVERS, "django-sqlite", "sync-sqlite"]
QUICKLY = Retry(initial=0.01, max_delay=0.1)


def metered(event):
    yield "events", event
    yield "totals", {"tenant": event["tenant"], "calls": 1}


def metering(shop, route=metered, name="metering", **options):
    tables = {
        "events": shop.table("events", **options),
        "totals": shop.table("totals", key="tenant", on_conflict="update", add="calls", **options),
    }
    return shop.keep(Tables(tables, route, name=name))


def stored(shop):
    return shop.db.rows(table="orders"), shop.db.rows(table="parts")


@with_shop(*EVERY_SINK)
@pytest.mark.parametrize("on_delete", ["", "ON DELETE CASCADE"])
def test_the_tables_end_as_if_the_items_were_applied_one_by_one(shop, on_delete):
    """FOREBAY_FEED_BATCHES sets how long it runs. A batch that fails is not split, so its order is tested."""
    shop.create("orders", "parts", on_delete=on_delete)
    sink, random = mirror(shop), Random(shop.library + on_delete)
    model, number = Model(random, cascades=bool(on_delete)), 0
    for _ in range(int(os.environ.get("FOREBAY_FEED_BATCHES", "6"))):
        items = [model.next_item() for _ in range(random.choice([1, 3, 12, 40]))]
        shop.write(sink, numbered(items, first=number))
        number += len(items)
        assert stored(shop) == model.rows()


@with_shop(*EVERY_SINK)
def test_a_later_item_does_not_mend_a_broken_foreign_key(shop):
    def order(id, **more):
        return [("orders", {"id": id, "version": 0} | more)]

    def part(id, order_id=None, **more):
        return [("parts", {"id": id, "order_id": order_id, "qty": 1} | more)]

    shop.create("orders", "parts")
    sink = mirror(shop)
    shop.write(sink, [order(1), part(1, 1), order(1), part(2, 1), part(3, 2) + order(2), order(2)])
    for batch in [
        [part(4, 3), order(3)],
        [part(4, "3"), order(3)],
        [part(4, 3), part(4, 1)],
        [order(3), order(3, deleted=True), part(4, 3), order(3)],
        [order(2, deleted=True), part(3, deleted=True)],
    ]:
        with pytest.raises(BadItem):
            shop.write(sink, batch)
    assert (shop.db.ids("orders"), shop.db.ids("parts")) == ([1, 2], [1, 2, 3])


@pytest.mark.slow
@with_shop(*DRIVERS)
def test_the_same_items_are_dead_whatever_the_batch_size(shop):
    shop.create("orders", "parts")
    sink, random = mirror(shop), Random(2)
    model = Model(random, cascades=False)
    for _ in range(int(os.environ.get("FOREBAY_FEED_BATCHES", "3"))):
        items = [model.next_careless_item() for _ in range(random.choice([12, 40]))]
        letters = shop.send(sink, [item for item, _ in items])
        assert [letter.item for letter in letters] == [item for item, is_bad in items if is_bad]
        assert stored(shop) == model.rows()


@with_shop(*DRIVERS)
def test_rows_of_one_table_may_depend_on_one_another(shop):
    shop.db.create("id INT PRIMARY KEY, up INT, slug INT UNIQUE, FOREIGN KEY (up) REFERENCES events (id)")
    sink = Tables({"e": shop.table("events", **UPSERT)}, lambda rows: [("e", row) for row in rows], name="n")
    shop.keep(sink)([[{"id": 5, "slug": 0}, {"id": 3, "up": 5}]])
    sink([[{"id": 5, "slug": 1}, {"id": 3, "slug": 0}]])  # sorted by key, these two would clash
    with pytest.raises(BadItem):
        sink([[{"id": 8, "up": 7}], [{"id": 7, "up": None}]])
    assert shop.db.rows() == [(3, 5, 0), (5, None, 1)]


@with_shop(*EVERY_SINK)
def test_an_item_is_written_whole_or_is_dead_whole(shop):
    shop.create("orders", "parts")

    def order(id, **part):
        return [("orders", {"id": id, "version": 0}), ("parts", {"id": id, "order_id": id, "qty": 1} | part)]

    bad = [order(1, qty=-1), order(2, order_id=404), [*order(3), ("canary", {})], [*order(4), None], None]
    bad += [[("orders", {"id": 0, "version": 1, "deleted": True})]]  # it still has a part
    letters = shop.send(mirror(shop), [order(0), *bad, order(5)], partition_by=lambda item: 0)
    letters.sort(key=lambda letter: bad.index(letter.item))
    assert [letter.item for letter in letters] == bad
    assert (shop.db.ids("orders"), shop.db.ids("parts")) == ([0, 5], [0, 5])
    assert 'in "parts", ' in letters[0].error
    assert 'route named an unknown table; choose from "orders", "parts"' in letters[2].error
    assert "route raised TypeError" in letters[3].error


@with_shop(*EVERY_SINK)
def test_one_record_under_the_name_covers_all_tables(shop):
    shop.create("events", "totals")
    events = [{"id": id, "tenant": 7} for id in range(3)]
    shop.write(metering(shop), numbered(events[:2]))
    shop.write(metering(shop), numbered(events))
    only_events = Tables({"e": shop.table("events")}, lambda event: [("e", event)], name="metering")
    shop.write(shop.keep(only_events), numbered(events))
    assert (shop.db.ids(), shop.db.rows(table="totals")) == ([0, 1, 2], [(7, 3)])
    assert shop.db.sql("SELECT ranges FROM forebay_ledger WHERE target = 'metering'") == [("[0,3]",)]
    assert len(shop.db.rows(table="forebay_ledger")) == 1


@with_shop(*DRIVERS)
def test_making_a_table_clears_no_records_and_commits_no_rows(shop):
    shop.db.create("id INT CHECK (id >= 0), tenant INT")
    events = [{"id": id, "tenant": 7} for id in range(3)]
    shop.write(metering(shop, lambda event: [("events", event)], "totals", create=True), numbered(events[:2]))
    sink = metering(shop, name="totals", create=True)
    with pytest.raises(BadItem):
        sink(numbered([{"id": 9, "tenant": 7, "new": 1}, {"id": -1, "tenant": 7}], first=9))
    sink(numbered(events))
    sink(numbered(events))
    assert (shop.db.ids(), shop.db.rows(table="totals")) == ([0, 1, 2], [(7, 1)])


@with_shop(*DRIVERS)
def test_a_name_shares_no_records_with_a_table_of_that_name(shop):
    shop.create("events")
    batch = numbered([{"id": 1, "tenant": 7}])
    named = shop.keep(Tables({"e": shop.table("events")}, lambda event: [("e", event)], name="copy"))
    named(batch)
    for _ in range(2):
        shop.table("copy", create=True)(batch)
        named(batch)
        assert shop.db.ids() == shop.db.ids("copy") == [1]
        shop.db.sql("DROP TABLE copy")


def test_a_corrected_file_may_be_loaded_again_only_if_every_table_allows_it(tmp_path):
    def traits(**options):
        first, second = (
            SQLite(tmp_path / "a", "a", **UPSERT, newer="at"),
            SQLite(tmp_path / "a", "b", **options),
        )
        found = SinkTraits.of(Tables({"a": first, "b": second}, list, name="n"))
        return found.is_idempotent, found.keeps_newer

    assert traits() == traits(**UPSERT, add="n") == (False, False)
    assert traits(**UPSERT) == traits(**UPSERT, newer="at", delete="deleted") == (True, False)
    assert traits(**UPSERT, newer="at") == (True, True)


@with_shop(*DRIVERS)
def test_an_item_may_take_from_several_counters_that_must_stay_positive(shop):
    for table in "events", "totals":
        shop.db.create("id INT PRIMARY KEY, n INT CHECK (n >= 0)", table)
    sinks = {table: shop.table(table, **UPSERT, add="n") for table in ("events", "totals")}

    def route(n):
        return [(table, {"id": id, "n": n}) for table in sinks for id in (1, 2)]

    sink = shop.keep(Tables(sinks, route, name="stock"))
    assert [letter.item for n in (5, -2, -4, -1) for letter in shop.send(sink, [n])] == [-4]
    assert shop.db.rows() == shop.db.rows(table="totals") == [(1, 2), (2, 2)]


@with_shop("driver-postgres")
def test_each_table_keeps_its_copy_and_all_share_one_message(shop, monkeypatch):
    from forebay.sinks.sql.postgres.libpq import Libpq

    shop.create("events", "orders")
    tables = {table: shop.table(table) for table in ("events", "orders")}
    sink = shop.keep(Tables(tables, lambda n: [("orders", {"id": n}), ("events", {"tenant": n})], name="n"))
    for first in range(0, 6, 2):
        sink(numbered([first, first + 1], first=first))
    run, sent = Libpq.run, []
    monkeypatch.setattr(Libpq, "run", lambda db, *given: (run(db, *given), sent.append(db.message))[0])
    sink(numbered([6, 7], first=6))
    assert [(message.count("FORMAT binary"), message.endswith("COMMIT")) for message in sent] == [(2, True)]
    with pytest.raises(BadItem):
        sink(numbered([8, 0], first=8))  # the second COPY fails
    assert (shop.db.ids("orders"), sink.partition_by) == (list(range(8)), None)
    assert len(shop.db.rows()) == 8


@with_shop("driver-sqlite")
def test_a_route_may_change_its_item_and_ignored_rows_are_counted(shop):
    shop.create("orders", "parts")

    def route(order):
        parts = order["body"].pop("parts", [])
        return [("orders", order["body"]), *(("parts", part) for part in parts)]

    tables = {"orders": shop.table("orders", on_conflict="ignore"), "parts": shop.table("parts")}
    sink = shop.keep(Tables(tables, route, name="orders"))
    orders = [
        {"body": {"id": id // 2, "parts": [{"id": id, "order_id": 0, "qty": 1 - id}]}} for id in range(3)
    ]
    assert len(shop.send(sink, orders)) == 1
    assert (shop.db.ids("parts"), sink.count_ignored()) == ([0, 1], 1)


@with_shop("driver-sqlite")
def test_items_keep_their_order_at_any_concurrency_and_the_sink_can_be_pickled(shop):
    shop.create("orders", "parts")
    model = Model(Random(1), cascades=False)
    with Batcher(pickle.loads(pickle.dumps(mirror(shop))), concurrency=4, batch_size=20) as batcher:
        batcher.put_many(model.next_item() for _ in range(400))
    assert (stored(shop), batcher.stats().dead) == (model.rows(), 0)


@with_shop("django-sqlite", "sync-sqlite")
def test_inline_batchers_write_all_tables_in_a_tests_transaction(shop):
    shop.create("events", "totals")
    batcher = Batcher(metering(shop))
    with ExitStack() as stack:
        inline = stack.enter_context(InlineBatchers())
        if shop.library == "django":
            from django.db import connection, transaction

            stack.enter_context(transaction.atomic())
            stack.callback(transaction.set_rollback, True)
            execute = connection.cursor().execute
        else:
            inline.use(connection := stack.enter_context(shop.engine.connect()))
            execute = connection.exec_driver_sql
        batcher.put({"id": 1, "tenant": 7})
        assert list(map(tuple, execute("SELECT * FROM totals").fetchall())) == [(7, 1)]
    assert shop.db.rows() == []


@with_shop("driver-sqlite", "driver-postgres")
def test_it_conforms(shop):
    shop.db.create("id INT, seq " + shop.db.serial)
    shop.db.create("id INT, text TEXT", "texts")

    def make():
        tables = {table: shop.table(table) for table in ("events", "texts")}
        return Tables(tables, lambda row: [("events", {"id": row["id"]}), ("texts", row)], name="both")

    def read():
        joined = shop.db.rows("id, text", "events FULL JOIN texts USING (id)", order="seq")
        return [{"id": id, "text": text} for id, text in joined]

    check_sink(make, read, deduplicates="items", fork=False)


def test_mistakes_are_named(tmp_path):
    url, lite = "postgresql://db.invalid/app", SQLite(tmp_path / "a.db", "a")
    for one, other, complaint in [
        (lite, SQLite(tmp_path / "b.db", "b"), "different databases"),
        (lite, Postgres(url, "b"), "different databases"),
        (Postgres(url, "a"), Postgres(url + "2", "b"), "different databases"),
        (Postgres(url, "a"), Postgres(url + "?options=-csearch_path%3Dx", "b"), "different databases"),
        (MySQL("mysql://db.invalid/a", "a"), MySQL("mysql://db.invalid/b", "b"), "different databases"),
        (lite, SQLite(tmp_path / "a.db", "a", **UPSERT), "write one table"),
        (lite, JSONLines(tmp_path / "a.jsonl"), '"other" is a JSONLines'),
    ]:
        with pytest.raises(ValueError, match=complaint):
            Tables({"one": one, "other": other}, metered, name="n")
    for tables, route, name, complaint in [
        ([lite], metered, "n", "must map names"),
        ({"a": lite}, lambda item, more: [], "n", "route must be"),
        ({"a": lite}, metered, "", "name is ''"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            Tables(tables, route, name=name)
    Tables({"one": Postgres(url, "a", timeout=5), "other": Postgres(url, "x.a")}, metered, name="n")
    with pytest.raises(ValueError, match="delete= applies to updates"):
        SQLite(tmp_path / "a.db", "a", key="id", delete="deleted")


class TestDeletes:
    @with_shop(*EVERY_SINK)
    def test_an_older_delete_is_skipped_and_the_flag_is_not_stored(self, shop):
        shop.create("orders")
        sink = shop.table("orders", **UPSERT, newer="version", delete="deleted")
        rows = [{"id": id, "state": "new", "version": 5, "deleted": "false"} for id in range(4)]
        rows += [
            {"id": 0, "version": 4, "deleted": True},
            {"id": 1, "version": 5, "Deleted": "true", "state": "far too long to store", "unknown": 1},
            {"id": 2, "version": 6, "deleted": 1},
            {"id": 2, "version": 7, "deleted": None},
            {"id": 9, "version": 9, "deleted": True},
        ]
        shop.write(sink, rows)
        assert shop.db.rows(table="orders") == [(0, "new", 5), (2, None, 7), (3, "new", 5)]

    @with_shop(*EACH_KIND)
    def test_one_that_is_unclear_is_refused(self, shop):
        shop.create("orders")
        bad = [{"id": 1, "deleted": "maybe"}, {"deleted": True}, {"id": None, "deleted": True}]
        letters = shop.send(shop.table("orders", **UPSERT, delete="deleted"), [{"id": 1}, *bad])
        assert (len(letters), shop.db.ids("orders")) == (3, [1])
        assert 'column "deleted"' in letters[0].error

    @with_shop("driver-mariadb", "django-mariadb", "sync-mariadb")
    @pytest.mark.parametrize("newer", [None, "at"])
    def test_a_key_matches_as_the_database_compares_it(self, shop, newer):
        shop.create("counters")
        sink = shop.table("counters", key=("page", "country"), on_conflict="update", newer=newer, delete="d")
        sink([{"page": page, "country": "in", "at": 1} for page in "abc"])
        sink([{"page": page, "country": "in", "at": 1, "d": True} for page in "Ab"])
        assert shop.db.rows("page", "counters") == [("c",)]

    @with_shop("django-sqlite")
    def test_an_instance_may_carry_the_flag(self, shop):
        from tests.orm.shop_models import Orders

        shop.create("orders", "parts")
        gone = Orders(id=1)
        gone.delete = True
        shop.send(shop.table("orders", **UPSERT, delete="delete"), [Orders(id=1), Orders(id=2), gone])
        assert shop.db.ids("orders") == [2]

    @with_shop(*EACH_KIND)
    def test_every_retried_letter_needs_overwrite(self, shop, tmp_path):
        shop.create("orders", "parts")
        sink, item = mirror(shop), [("orders", {"id": 1, "version": 1}), ("parts", {"id": 1, "order_id": 2})]
        with Batcher(sink, dir=tmp_path / "dir") as batcher:
            batcher.put(item)
        shop.db.sql("INSERT INTO orders (id) VALUES (2)")
        letters = DeadLetters(tmp_path / "dir")
        letters.retry(sink)
        assert (["--overwrite" in letter.error for letter in letters], shop.db.ids("parts")) == ([True], [])
        letters.retry(sink, overwrite=True)
        assert (list(letters), shop.db.ids("orders"), shop.db.ids("parts")) == ([], [1, 2], [1])


@pytest.mark.slow
@with_shop("driver-postgres", "driver-mariadb", "sync-postgres", "sync-mariadb")
def test_four_workers_that_upsert_and_delete_the_same_rows_all_finish(shop):
    shop.create("orders", "totals")

    def route(row):
        return [("orders", row), ("totals", {"tenant": row["id"], "calls": 1})]

    def work(seed):
        tables = {
            "orders": shop.table("orders", **UPSERT, delete="deleted"),
            "totals": shop.table("totals", key="tenant", on_conflict="update", add="calls"),
        }
        random = Random(seed)
        with Batcher(Tables(tables, route, name="n"), batch_size=50, retry=QUICKLY) as batcher:
            batcher.put_many(
                {"id": random.randrange(20), "deleted": random.random() < 0.1} for _ in range(200)
            )
            return batcher.flush(timeout=120).dead

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [0] * 4
    assert shop.db.sql("SELECT sum(calls) FROM totals") == [(800,)]


MIRROR = """
import os, sys
from random import Random
from forebay import Batcher, Retry
from tests.orm.feed import Model, mirror
from tests.orm.shop import Shop

library, url, folder, run = sys.argv[1:]
options = {"batch_size": 15, "capacity": 45, "put_timeout": None, "concurrency": 2}
sink = mirror(Shop(library, url))
batcher = Batcher(sink, dir=folder, retry=Retry(initial=0.01, max_delay=0.05), **options)
model = Model(Random(run), cascades=True, first_id=100 * int(run))
while True:
    batcher.put(model.next_item())
    os.write(1, b".")
"""


@pytest.mark.slow
@with_shop(*DRIVERS, "django-postgres", "sync-mariadb")
def test_a_mirror_is_exact_through_kills_and_lost_commit_replies(shop, tmp_path):
    """Each run has rows of its own."""
    shop.create("orders", "parts", on_delete="ON DELETE CASCADE")
    with losing_commit_replies(shop, every=3):
        acknowledged = run_and_kill(MIRROR, shop, tmp_path / "dir", puts=100)
        with Batcher(mirror(shop), dir=tmp_path / "dir", retry=QUICKLY):
            pass
    assert list(DeadLetters(tmp_path / "dir")) == []
    for run, count in enumerate(acknowledged):
        model = Model(Random(str(run)), cascades=True, first_id=100 * run)
        found = tuple([row for row in rows if row[0] // 100 == run] for rows in stored(shop))
        for _ in range(count):
            model.next_item()
        if found != model.rows():
            model.next_item()  # a kill may come between a put and its dot
        assert found == model.rows()
