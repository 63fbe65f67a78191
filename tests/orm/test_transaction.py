"""`Transaction` and `DjangoTransaction`: the user's function in the ledger's transaction."""

import asyncio
import sqlite3
import threading
from contextlib import suppress

import pytest

from forebay import AsyncBatcher, Batcher, Retry
from forebay.errors import BadItem, Broken, PartlyWritten, Refusal, SinkError, Unavailable
from forebay.sinks import Transaction
from forebay.testing import InlineBatchers, check_sink
from tests import needs
from tests.orm.commits import CommitRelay
from tests.orm.functions import Lent, transaction
from tests.orm.shop import DRIVERS, EVERY_SINK, REMOTE_SINKS
from tests.orm.support import SQLALCHEMY, numbered
from tests.servers.postgres import PgBouncer
from tests.servers.relay import Relay

MARIADB = [name for name in EVERY_SINK if "mariadb" in name]
POSTGRES = [name for name in EVERY_SINK if "postgres" in name]
SQLITE = [name for name in EVERY_SINK if "sqlite" in name]


def with_shop(*names):
    """An ORM on a server is left to the slow tests."""
    slow = [name for name in REMOTE_SINKS if name not in DRIVERS]
    cases = [pytest.param(name, marks=[pytest.mark.slow] * (name in slow)) for name in names]
    return pytest.mark.parametrize("shop", cases, indirect=True)


def events(count, bad=()):
    return [{"id": id, "tenant": None if id in bad else 1} for id in range(count)]


def ids(letters):
    return [letter.item["id"] for letter in letters]


def markers(shop):
    return shop.db.sql("SELECT stream FROM forebay_ledger WHERE stream LIKE '%forebay.open:%'")


def assert_ended(shop, sink, count=4):
    """The one call of `write` has made a letter of each item, and each letter says why."""
    letters = shop.send(sink, events(count))
    assert ids(letters) == list(range(count)) and len(sink.calls) == 1
    assert all(letter.maybe_written and "write ended its transaction" in letter.error for letter in letters)
    return letters


@with_shop(*EVERY_SINK)
def test_write_gets_only_the_items_that_its_name_has_not_written(shop):
    shop.create("events")
    shop.write(transaction(shop), numbered(events(3)))
    changed = transaction(shop, lambda lent, items: lent.insert(items))
    for count in (5, 5):
        shop.write(changed, numbered(events(count)))
    assert changed.calls == [events(5)[3:]] and shop.db.ids() == [0, 1, 2, 3, 4]
    shop.write(transaction(shop, name="other"), numbered(events(1)))
    assert shop.db.ids() == [0, 0, 1, 2, 3, 4] and markers(shop) == []


@with_shop(*EVERY_SINK)
def test_errors_mean_what_they_do_from_a_built_in_sink(shop):
    shop.create("events")
    with pytest.raises(Refusal, match="NOT NULL"):
        shop.write(transaction(shop), numbered(events(3, bad=[2])))
    with pytest.raises(Broken, match="a table does not exist"):
        shop.write(transaction(shop, lambda lent, _: lent.run("DELETE FROM absent")), numbered(events(1)))
    assert shop.db.ids() == []
    [letter] = shop.send(transaction(shop), events(8, bad=[5]))
    assert (letter.item["id"], letter.maybe_written) == (5, False)
    assert shop.db.ids() == [0, 1, 2, 3, 4, 6, 7]


@with_shop(*DRIVERS)
def test_a_value_that_the_driver_cannot_send_is_no_outage(shop):
    shop.create("events")
    odd = [{"a": 1}, "a\0b", float("inf") if "mysql" in shop.url else 2**70, "\ud800"]
    for value in odd:
        if value != "a\0b" or "sqlite" not in shop.url:
            items = [*events(2), {"id": 2, "tenant": value}, {"id": 3, "tenant": 1}]
            assert ids(shop.send(transaction(shop), items)) == [2]
            assert shop.db.ids() == [0, 1, 3]
            shop.db.sql("DELETE FROM events")


@with_shop("driver-sqlite")
def test_a_function_that_changes_its_items_gets_them_unchanged_at_the_next_attempt(shop):
    def write(lent, items):
        lent.insert([{"id": item["id"], "tenant": item.pop("tenant", 9)} for item in items])

    shop.create("events")
    assert ids(shop.send(transaction(shop, write), events(4, bad=[3]))) == [3]
    assert shop.db.rows() == [(0, 1), (1, 1), (2, 1)]


def swallowing(lent, items):
    for item in items:
        with suppress(Exception):
            lent.insert([item])


@with_shop(*POSTGRES)
def test_an_aborted_transaction_fails_though_write_swallowed_the_error(shop):
    shop.create("events")
    with pytest.raises(SinkError, match="write swallowed an error"):
        shop.write(transaction(shop, swallowing), numbered(events(3, bad=[2])))
    [letter] = shop.send(transaction(shop, swallowing), events(6, bad=[2]))
    assert (letter.item["id"], letter.maybe_written) == (2, False)
    assert shop.db.ids() == [0, 1, 3, 4, 5]


@with_shop(*SQLITE, *MARIADB)
def test_an_error_that_aborts_only_its_statement_may_be_swallowed(shop):
    shop.create("events")
    assert shop.send(transaction(shop, swallowing), events(3, bad=[1])) == []
    assert shop.db.ids() == [0, 2]


@with_shop(*EVERY_SINK)
def test_write_may_use_savepoints(shop):
    def write(lent, items):
        for item in items:
            lent.run("SAVEPOINT mine")
            try:
                lent.insert([item])
            except Exception:
                lent.run("ROLLBACK TO SAVEPOINT mine")

    shop.create("events")
    assert shop.send(transaction(shop, write), events(3, bad=[1])) == []
    assert shop.db.ids() == [0, 2]


def roll_back_for_null(shop):
    shop.db.create("id INT, tenant INT NOT NULL ON CONFLICT ROLLBACK")


@with_shop(*SQLITE)
def test_a_row_for_which_sqlite_rolls_back_is_one_dead_letter(shop):
    roll_back_for_null(shop)
    [letter] = shop.send(transaction(shop), events(6, bad=[2]))
    assert (letter.item["id"], letter.maybe_written) == (2, False)
    assert shop.db.ids() == [0, 1, 3, 4, 5]


@with_shop(*SQLITE)
def test_nothing_is_committed_after_sqlites_rollback_is_swallowed(shop):
    roll_back_for_null(shop)
    letters = shop.send(transaction(shop, swallowing), events(6, bad=[2, 5]))
    assert [(letter.item["id"], letter.maybe_written) for letter in letters] == [(2, False), (5, False)]
    assert shop.db.ids() == [0, 1, 3, 4]


@with_shop(*MARIADB)
@pytest.mark.parametrize("swallows", [False, True])
def test_a_deadlock_is_an_outage_even_if_it_is_swallowed(shop, swallows):
    def write(lent, items):
        lent.insert(items)
        lent.run("UPDATE totals SET calls = 1 WHERE tenant = 1")
        waiter.start()  # whichever update comes last, the lighter transaction is the victim
        with suppress(*[Exception] * swallows):
            lent.run("UPDATE totals SET calls = 1 WHERE tenant = 2")
        lent.insert(items)

    shop.create("events", "totals")
    shop.db.sql("INSERT INTO totals VALUES " + ", ".join(f"({tenant}, 0)" for tenant in range(1, 99)))
    with shop.db.server.connect() as other, other.cursor() as cursor:
        other.begin()
        for tenant in range(2, 99):
            cursor.execute(f"UPDATE totals SET calls = 2 WHERE tenant = {tenant}")
        waiter = threading.Thread(
            target=cursor.execute, args=["UPDATE totals SET calls = 2 WHERE tenant = 1"]
        )
        with pytest.raises(Unavailable) as failure:
            shop.write(transaction(shop, write), numbered(events(2)))
        waiter.join()
    assert not failure.value.maybe_written and shop.db.ids() == []
    shop.write(transaction(shop), numbered(events(2)))
    assert shop.db.ids() == [0, 1]


@with_shop(*EVERY_SINK)
def test_a_commit_by_write_is_found_however_the_items_are_sent_again(shop):
    """A kill may come before the letters are stored, and the next start may cut other batches."""

    def commits(lent, items):
        lent.insert(items)
        lent.run("COMMIT")

    shop.create("events")
    items, mended = events(6), transaction(shop)
    with pytest.raises(PartlyWritten):
        shop.write(transaction(shop, commits), numbered(items[1:5], first=1))
    for first, end, error in [(0, 2, BadItem), (4, 6, BadItem), (2, 4, PartlyWritten), (1, 2, PartlyWritten)]:
        with pytest.raises(BadItem, match="write ended its transaction") as failure:
            shop.write(mended, numbered(items[first:end], first=first))
        assert type(failure.value) is error
    for first in 0, 5:
        shop.write(mended, numbered([items[first]], first=first))
    assert shop.db.ids() == [0, 1, 2, 3, 4, 5]
    shop.write(shop.keep(mended.for_retry()), numbered([items[4]], first=4))
    shop.write(mended, numbered(items[4:], first=4))
    with pytest.raises(PartlyWritten):
        shop.write(mended, numbered([items[3]], first=3))
    assert shop.db.ids() == [0, 1, 2, 3, 4, 4, 5]


def fails(lent, items):
    lent.insert([{"id": 9, "tenant": None}])


def returns(lent, items):
    pass


@with_shop(*EVERY_SINK)
@pytest.mark.parametrize("then", [returns, fails])
def test_a_batch_is_never_resent_once_write_has_committed(shop, then):
    def write(lent, items):
        lent.insert(items)
        lent.run("COMMIT")
        then(lent, items)

    shop.create("events")
    letters = assert_ended(shop, transaction(shop, write))
    assert shop.db.ids() == [0, 1, 2, 3] and (then is returns or "null" in letters[0].error.lower())
    assert shop.send(transaction(shop), events(1)) == []


@with_shop(*EVERY_SINK)
def test_a_batch_is_never_resent_once_write_has_rolled_back_and_gone_on(shop):
    def write(lent, items):
        lent.run("ROLLBACK")
        lent.run("BEGIN")
        lent.insert(items)
        lent.run("COMMIT")

    shop.create("events")
    assert_ended(shop, transaction(shop, write))
    assert shop.db.ids() == [0, 1, 2, 3]


@with_shop(*DRIVERS, *SQLALCHEMY)
@pytest.mark.parametrize("ending", ["commit", "rollback", "close", "with", "with and fail"])
def test_the_connections_own_methods_end_the_transaction(shop, ending):
    def write(lent, items):
        if ending.startswith("with"):
            with lent.connection:
                lent.insert(items)
                (fails if "fail" in ending else returns)(lent, items)
        else:
            lent.insert(items)
            getattr(lent.connection, ending)()

    shop.create("events")
    assert_ended(shop, transaction(shop, write))
    assert shop.db.ids() in ([], [0, 1, 2, 3])


@with_shop("driver-sqlite")
def test_executescript_ends_the_transaction(shop):
    shop.create("events")
    assert_ended(shop, transaction(shop, lambda lent, _: lent.connection.executescript("DELETE FROM events")))


@with_shop(*EVERY_SINK)
def test_ddl_ends_the_transaction_only_on_mysql(shop):
    def write(lent, items):
        lent.insert(items)
        lent.run("CREATE TABLE IF NOT EXISTS extra (id INT)")

    shop.create("events")
    if "mysql" in shop.url:
        assert_ended(shop, transaction(shop, write))
    else:
        assert shop.send(transaction(shop, write), events(4)) == []
    assert shop.db.ids() == [0, 1, 2, 3]


@with_shop(*REMOTE_SINKS)
def test_a_commit_by_write_is_found_though_its_reply_was_lost(shop):
    def write(lent, items):
        lent.insert(items)
        relay.drop_reply_to(shop.db.commit)
        lent.run("COMMIT")

    shop.create("events")
    with Relay(shop.db.server.port) as relay:
        shop.use(shop.db.server.url_for(port=relay.port))
        assert_ended(shop, transaction(shop, write))
        assert relay.dropped == 1 and shop.db.ids() == [0, 1, 2, 3]


@with_shop(*REMOTE_SINKS)
def test_a_batch_whose_commit_reply_was_lost_is_not_given_to_write_again(shop):
    shop.create("events")
    with CommitRelay(shop.db.server.port) as relay:
        shop.use(shop.db.server.url_for(port=relay.port))
        relay.lose_every, sink = 1, transaction(shop)
        assert shop.send(sink, events(4)) == []
        assert relay.dropped == 1 and len(sink.calls) == 1 and shop.db.ids() == [0, 1, 2, 3]


@with_shop(*REMOTE_SINKS)
@pytest.mark.parametrize("body", [Lent.insert, swallowing])
def test_a_connection_that_is_lost_in_write_is_an_outage(shop, body):
    shop.create("events")
    with Relay(shop.db.server.port) as relay:
        shop.use(shop.db.server.url_for(port=relay.port))
        relay.drop_reply_to(b"INSERT INTO events")
        assert shop.send(transaction(shop, body), events(4)) == []
        assert relay.dropped == 1 and shop.db.ids() == [0, 1, 2, 3]


@pytest.mark.slow
@with_shop("driver-postgres", "driver-mariadb")
def test_a_batch_for_which_write_is_silent_too_long_is_marked_as_over_the_limit(shop):
    def write(lent, items):
        lent.insert(items)
        threading.Event().wait(2.5)

    shop.create("events")
    with pytest.raises(Unavailable, match="silent for longer") as failure:
        shop.write(transaction(shop, write, timeout=1), numbered(events(2)))
    assert failure.value.over_limit and shop.db.ids() == []


@with_shop(*MARIADB)
def test_a_row_over_max_allowed_packet_is_one_dead_letter(shop):
    shop.db.create("id INT, tenant LONGTEXT")
    assert ids(shop.send(transaction(shop), [{"id": 9, "tenant": "x" * 2**21}, *events(2)])) == [9]
    assert shop.db.ids() == [0, 1]


@with_shop(*POSTGRES)
def test_write_may_change_the_search_path(shop):
    def write(lent, items):
        lent.run("SET search_path = tenant")
        lent.insert(items)

    shop.db.sql("DROP SCHEMA IF EXISTS tenant CASCADE; CREATE SCHEMA tenant")
    shop.db.create("id INT, tenant INT", "tenant.events")
    sink = transaction(shop, write)
    for count in (2, 3):
        shop.write(sink, numbered(events(count)))
    assert shop.db.ids("tenant.events") == [0, 1, 2]


@with_shop("driver-postgres")
def test_it_works_through_pgbouncer(shop):
    def write(connection, items):
        connection.cursor().executemany("INSERT INTO events VALUES (%(id)s, %(tenant)s)", items)

    shop.create("events")
    with PgBouncer(shop.db.server) as bouncer:
        for _ in range(
            2
        ):  # the second client gets the session in which the first may have prepared a statement
            sink = shop.keep(Transaction(bouncer.url, write, name="billing"))
            assert shop.send(sink, events(20), batch_size=2) == []
    assert shop.db.ids() == sorted([*range(20)] * 2)


@with_shop(*DRIVERS)
def test_write_may_change_the_form_of_rows(shop):
    def write(lent, items):
        if lent.vendor == "mysql":
            lent.connection.cursorclass = needs.module("pymysql.cursors").DictCursor
        elif lent.vendor == "sqlite":
            lent.connection.row_factory = lambda cursor, row: dict(sqlite3.Row(cursor, row))
        else:
            lent.connection.row_factory = needs.module("psycopg.rows").dict_row
        lent.insert(items)

    shop.create("events")
    sink = transaction(shop, write)
    for count in (2, 3):
        shop.write(sink, numbered(events(count)))
    assert shop.db.ids() == [0, 1, 2]


@with_shop("sync-sqlite", "sync-postgres", "sync-mariadb")
@pytest.mark.parametrize("swallows", [False, True])
def test_an_orm_session_may_commit_and_may_fail(shop, swallows):
    sa, orm = needs.module("sqlalchemy"), needs.module("sqlalchemy.orm")

    class Event(orm.declarative_base()):
        __tablename__ = "events"
        id, tenant = sa.Column(sa.Integer, primary_key=True), sa.Column(sa.Integer)

    def write(connection, items):
        with orm.Session(connection) as session:
            for item in items:
                with suppress(*[sa.exc.IntegrityError] * swallows):
                    session.add(Event(**item))
                    session.flush()
            with suppress(*[Exception] * swallows):
                session.commit()

    shop.create("events")
    [letter] = shop.send(shop.keep(Transaction(shop.engine, write, name="billing")), events(5, bad=[3]))
    assert (letter.item["id"], letter.maybe_written) == (3, False) and "NOT NULL" in letter.error
    assert shop.db.ids() == [0, 1, 2, 4]


@with_shop("sync-sqlite", "sync-postgres", "sync-mariadb")
def test_a_commit_is_found_though_a_session_then_rolled_back(shop):
    def write(lent, items):
        lent.insert(items)
        lent.run("COMMIT")
        with needs.module("sqlalchemy.orm").Session(lent.connection) as session, session.begin():
            session.connection().exec_driver_sql("INSERT INTO events VALUES (9, NULL)")

    shop.create("events")
    assert_ended(shop, transaction(shop, write))
    assert shop.db.ids() == [0, 1, 2, 3]


@with_shop("async-sqlite", "async-postgres")
def test_an_async_function_runs_under_an_async_batcher(shop):
    insert = needs.module("sqlalchemy").text("INSERT INTO events VALUES (:id, :tenant)")

    async def write(connection, items):
        await connection.execute(insert, items)
        if items[0]["id"] == 9:
            await connection.commit()

    async def main():
        sink = Transaction(shop.engine, write, name="billing")
        async with AsyncBatcher(sink, dead_letters=letters.append) as batcher:
            await batcher.put_many(events(4, bad=[1]))
            await batcher.flush()
            await batcher.put({"id": 9, "tenant": 1})
        await shop.engine.dispose()

    shop.create("events")
    letters = []
    asyncio.run(main())
    assert [(letter.item["id"], letter.maybe_written) for letter in letters] == [(1, False), (9, True)]
    assert shop.db.ids() == [0, 2, 3, 9]


@with_shop("django-sqlite", "django-postgres", "django-mariadb")
def test_django_runs_write_inside_atomic(shop):
    atomic = needs.module("django.db.transaction")
    model, committed = needs.module("tests.orm.shop_models").MODELS["events"], []

    def write(lent, items):
        atomic.on_commit(lambda: committed.extend(items))
        for item in items:
            with suppress(Exception):  # a failed save marks the block for rollback on any database
                model.objects.create(**item)

    shop.create("events")
    [letter] = shop.send(transaction(shop, write), events(4, bad=[3]))
    assert letter.item["id"] == 3 and "write swallowed an error" in letter.error
    assert shop.db.ids() == [0, 1, 2] and committed == events(3)


@with_shop("django-sqlite", "django-postgres", "django-mariadb")
def test_closing_djangos_connection_ends_the_transaction(shop):
    shop.create("events")
    assert_ended(shop, transaction(shop, lambda lent, _: lent.connection.close()))


@with_shop("sync-sqlite", "sync-postgres", "django-sqlite", "django-postgres")
def test_inline_batchers_write_in_the_tests_transaction(shop):
    shop.create("events")
    sink = transaction(shop)
    with (
        pytest.raises(ZeroDivisionError),
        (
            needs.module("django.db.transaction").atomic()
            if shop.library == "django"
            else shop.engine.begin()
        ) as connection,
        InlineBatchers() as inline,
        Batcher(sink) as batcher,
    ):
        if connection is not None:
            inline.use(connection)
        inline.expect_dead_letters(1)
        batcher.put_many(events(3, bad=[1]))
        connection = connection or needs.module("django.db").connection
        assert Lent(shop, connection).run("UPDATE events SET tenant = 2") == 2
        raise ZeroDivisionError
    assert shop.db.ids() == []


@pytest.mark.slow
@with_shop(*EVERY_SINK)
def test_check_sink(shop):
    def write(lent, rows):
        for row in rows:
            lent.run("INSERT INTO events (id, text) VALUES (?, ?)", row["id"], row["text"])

    charset = "CHARACTER SET utf8mb4" if "mysql" in shop.url else ""
    shop.db.create(f"place {shop.db.serial}, id INT, text TEXT {charset} NOT NULL")
    check_sink(
        lambda: transaction(shop, write),
        lambda: [{"id": id, "text": text} for id, text in shop.db.rows("id, text", order="place")],
        bad_row={"id": 0, "text": None},
        deduplicates="items",
    )


def test_work_that_write_only_returns_is_not_counted_as_written(tmp_path):
    async def later():
        pass

    unstarted = later()
    for returned in (unstarted, (each for each in ()), [None, BadItem("no")]):
        sink = Transaction(f"sqlite:///{tmp_path}/app.db", lambda *_, given=returned: given, name="billing")
        with pytest.raises(Broken, match="write returned"):
            sink(numbered(events(2)))
        sink.close()
    unstarted.close()


def test_a_batch_that_is_partly_written_is_never_split():
    def sink(batch):
        calls.append(list(batch))
        raise PartlyWritten("half of it")

    calls, letters = [], []
    with Batcher(sink, dead_letters=letters.append, retry=Retry(initial=0.01), max_wait=60) as batcher:
        batcher.put_many([1, 2, 3])
    assert calls == [[1, 2, 3]] and [letter.maybe_written for letter in letters] == [True] * 3


async def waits(connection, items):
    pass


def yields(connection, items):
    yield


@pytest.mark.parametrize(
    ("database", "write", "options", "complaint"),
    [
        ("app.db", returns, {}, "no URL of a SQL sink"),
        ("redis://app:secret@host", returns, {}, "no URL of a SQL sink"),
        (None, returns, {}, "database is a NoneType"),
        ("sqlite:///:memory:", returns, {}, "give the path of a file"),
        ("sqlite:///app.db", returns, {"timeout": 5}, "apply only to a postgresql"),
        ("sqlite:///app.db", returns, {"name": ""}, "name is ''"),
        ("sqlite:///app.db", "bill", {}, "write is a str"),
        ("sqlite:///app.db", lambda items: None, {}, r"write\(connection, items\)"),
        ("sqlite:///app.db", waits, {}, "only a SQLAlchemy AsyncEngine"),
        ("sqlite:///app.db", yields, {}, "remove the yield"),
    ],
)
def test_mistakes_are_refused_at_once(database, write, options, complaint):
    with pytest.raises(ValueError, match=complaint) as refusal:
        Transaction(database, write, **{"name": "billing"} | options)
    assert "secret" not in str(refusal.value)
