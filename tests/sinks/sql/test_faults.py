"""PostgreSQL and MariaDB when things go wrong."""

import subprocess
import sys
import traceback
from contextlib import contextmanager
from urllib.parse import quote

import pytest

from forebay import Batcher, Broken, Retry, Unavailable
from forebay.errors import SinkError
from forebay.redaction import full_text
from tests.servers.process import wait_until
from tests.servers.relay import Relay
from tests.sinks.sql.databases import numbered

QUICKLY = Retry(initial=0.01, max_delay=0.1)
PASSWORD = "pä55@w/rd:?#%"


def app_url(db, password=PASSWORD):
    return db.server.url_for(f"app:{quote(password, safe='')}")


@contextmanager
def stopped(server):
    server.stop()
    try:
        yield
    finally:
        server.start()


@pytest.mark.parametrize("concurrency", [1, 4])
def test_exactly_once_through_bad_rows_a_restart_and_lost_commit_replies(remote, concurrency):
    remote.create("id INT, n INT NOT NULL")
    bad = {137: None, 9_000: "many", 19_999: 2**40}
    rows = [{"id": id, "n": bad.get(id, 1)} for id in range(20_000)]
    letters = []
    with Relay(remote.server.port) as relay:
        sink = remote.sink(url=remote.server.url_for(port=relay.port))
        with Batcher(sink, concurrency=concurrency, retry=QUICKLY, dead_letters=letters.append) as batcher:
            relay.drop_reply_to(remote.commit, skip=2)  # among the halves of a split
            batcher.put_many(rows[:8_000])
            wait_until(lambda: relay.dropped)
            with stopped(remote.server):
                retries = batcher.stats().retries
                batcher.put_many(rows[8_000:10_000])
                wait_until(lambda: batcher.stats().retries > retries + 1)
            relay.drop_reply_to(remote.commit, skip=5)
            batcher.put_many(rows[10_000:])
            stats = batcher.flush(timeout=120)
    assert relay.dropped == 2
    assert remote.ids() == [id for id in range(20_000) if id not in bad]
    assert sorted(letter.item["id"] for letter in letters) == sorted(bad)
    assert (stats.written, stats.dead) == (19_997, 3)


def test_only_a_lost_commit_leaves_the_outcome_unknown(remote):
    remote.create("id INT")
    with Relay(remote.server.port) as relay:
        sink = remote.sink(url=remote.server.url_for(port=relay.port))
        sink(numbered([1]))
        for marker, maybe_written, ids in (b"forebay_ledger", False, [1]), (remote.commit, True, [1, 2]):
            sink.open()
            relay.drop_reply_to(marker)
            with pytest.raises(Unavailable) as caught:
                sink(numbered([2]))
            assert (caught.value.maybe_written, remote.ids()) == (maybe_written, ids)


def test_a_missing_table_is_broken_until_it_is_made(db):
    db.create("id INT", "others")
    with Batcher(db.sink(), retry=QUICKLY) as batcher:
        batcher.put_many({"id": id} for id in range(20))
        wait_until(lambda: batcher.stats().health == "broken")
        assert "no table" in batcher.stats().last_error
        db.create("id INT")
        stats = batcher.flush()
    assert (stats.health, stats.dead, db.ids()) == ("ok", 0, list(range(20)))


def test_a_wrong_password_is_broken_until_it_is_right_and_shows_nowhere(remote, caplog):
    remote.create("id INT")
    remote.add_user("another")
    remote.grant("INSERT", "events")
    sink = remote.sink(url=app_url(remote), ledger=False)
    with pytest.raises(Broken) as caught:
        sink.open()
    with Batcher(sink, retry=QUICKLY) as batcher:
        batcher.put({"id": 1})
        wait_until(lambda: batcher.stats().health == "broken")
        said = (
            f"{batcher.stats()} {sink!r} {batcher!r} {caplog.text} {traceback.format_exception(caught.value)}"
        )
        remote.set_password(PASSWORD)
        stats = batcher.flush()
    assert (stats.dead, remote.ids()) == (0, [1])
    assert "w/rd" not in said
    assert "w%2Frd" not in said


def test_a_password_function_is_called_for_each_connection(remote):
    remote.create("id INT")
    remote.add_user(PASSWORD)
    remote.grant("INSERT", "events")
    passwords = iter([PASSWORD, "rotated"])
    sink = remote.sink(url=app_url(remote, "expired"), password=lambda: next(passwords), ledger=False)
    sink([{"id": 1}])
    remote.set_password("rotated")
    sink.close()
    sink([{"id": 2}])
    sink.close()
    with pytest.raises(Unavailable, match="password function raised StopIteration"):
        sink([{"id": 3}])
    remote.sink(url=app_url(remote, "expired"), password="rotated", ledger=False)([{"id": 4}])
    assert remote.ids() == [1, 2, 4]


@pytest.mark.parametrize("rest", ["zebra=quagga", "sslmode=quagga", "connect_timeout=quagga"])
def test_nothing_after_an_ampersand_in_a_password_is_shown(remote, rest):
    url = f"{remote.server.url_for('app').partition('?')[0]}?password=okapi&{rest}"
    with pytest.raises((ValueError, SinkError)) as caught:
        remote.sink(url=url).open()
    said = full_text(caught.value) + "".join(traceback.format_exception(caught.value))
    assert not any(word in said for word in ("okapi", "zebra", "quagga"))


@pytest.mark.parametrize(("user", "cause"), [("app:hunter2", "password"), (None, "no table")])
def test_pipe_exits_1_with_the_cause(remote, user, cause):
    remote.add_user("another")
    url = remote.server.url_for(user) if user else remote.server.url
    command = [sys.executable, "-m", "forebay", "pipe", "-", url, "--table", "events"]
    done = subprocess.run(command, input='{"id": 1}\n', capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert cause in " ".join(done.stderr.split())
    assert "hunter2" not in done.stdout + done.stderr


def test_a_role_that_may_not_create_the_ledger_is_told_what_to_run(remote):
    remote.create("id INT")
    remote.add_user(PASSWORD)
    remote.grant("INSERT", "events")
    sink = remote.sink(url=app_url(remote))
    with pytest.raises(Broken, match="ledger=False") as caught:
        sink(numbered([1]))
    remote.sql(str(caught.value).partition("has run: ")[2])
    with pytest.raises(Broken, match="SELECT, INSERT, UPDATE and DELETE"):
        sink(numbered([1]))
    remote.grant("SELECT, INSERT, UPDATE, DELETE", "forebay_ledger")
    sink(numbered([1]))
    assert remote.ids() == [1]


def test_an_unknown_database_is_broken_and_a_closed_port_is_not(remote):
    url = remote.server.url.replace("/postgres?", "/nowhere?").replace("/test", "/nowhere")
    with pytest.raises(Broken, match="database") as caught:
        remote.sink(url=url).open()
    assert "nowhere" in caught.value.detail
    with stopped(remote.server), pytest.raises(Unavailable):
        remote.sink().open()


def test_a_lock_that_is_not_freed_is_an_outage_and_leaves_no_rows(remote):
    remote.create("id INT PRIMARY KEY")
    sink = remote.sink(timeout=1)
    sink(numbered([0]))
    with remote.server.connect() as other:
        other.cursor().execute("BEGIN")
        other.cursor().execute("INSERT INTO events VALUES (2)")
        with pytest.raises(Unavailable) as caught:
            sink([{"id": 1}, {"id": 2}])
        other.rollback()
    assert (caught.value.maybe_written, caught.value.over_limit, remote.ids()) == (False, False, [0])


def test_a_server_that_stops_answering_is_an_outage(remote):
    remote.create("id INT")
    with Relay(remote.server.port) as relay:
        sink = remote.sink(url=remote.server.url_for(port=relay.port), timeout=1)
        sink(numbered([1]))
        relay.go_silent()
        with pytest.raises(Unavailable):
            sink(numbered([2]))


def test_forget_does_not_connect_if_nothing_else_has(remote):
    with Relay(remote.server.port) as relay:
        remote.sink(url=remote.server.url_for(port=relay.port)).forget(["s"])
    assert relay.connections == 0


def test_a_child_that_exits_normally_leaves_its_parents_connection_alone(remote):
    remote.create("id INT")
    script = """if True:
        import gc, os, sys
        from forebay.sinks import from_url
        sink = from_url(sys.argv[1], "events")
        sink([{"id": 1}])
        if os.fork() == 0:
            sink([{"id": 2}])
            sink.close()
            del sink
            gc.collect()
            sys.exit()
        assert os.wait()[1] == 0
        sink([{"id": 3}])
    """
    subprocess.run([sys.executable, "-c", script, remote.server.url], check=True, timeout=60)
    assert remote.ids() == [1, 2, 3]


def test_a_table_in_another_schema_has_its_ledger_there(remote):
    remote.sql("CREATE SCHEMA elsewhere")
    dotted = f"elsewhere.{remote.mark}a.b{remote.mark}"
    for table, sink in [
        ("elsewhere.events", remote.sink("elsewhere.events")),
        (dotted, remote.sink("a.b", schema="elsewhere")),
    ]:
        remote.create("id INT", table)
        sink(numbered([1]))
        assert remote.ids(table) == [1]
    assert len(remote.rows(table="elsewhere.forebay_ledger")) == 2
