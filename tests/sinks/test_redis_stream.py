import json

import pytest

from forebay.errors import Broken, Unavailable
from forebay.sinks import RedisStream, from_url
from forebay.testing import check_sink
from tests import needs
from tests.servers.process import wait_until
from tests.servers.redis import RedisServer
from tests.servers.relay import Relay
from tests.sinks.trials import PASSWORD, broken_until, down, numbered, rows, write


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def admin(server):
    with server.connect(decode_responses=True) as client:
        yield client


def read(server, stream="events"):
    with server.connect() as client:
        return [json.loads(fields[b"data"]) for _, fields in client.xrange(stream)]


def test_conforms(server):
    check_sink(
        lambda: RedisStream(server.url, "events"),
        lambda: read(server),
        outage=lambda: down(server),
        deduplicates="items",
    )


def test_an_entry_is_one_json_field_and_its_id_is_the_result(server, admin):
    (entry,) = from_url(server.url, "events")([{"ok": True, "none": None, "in": {"n": [1]}}])
    assert admin.xrange("events") == [(entry, {"data": '{"ok":true,"none":null,"in":{"n":[1]}}'})]


@pytest.mark.parametrize(("window", "copies"), [(60, 1), (None, 2)])
def test_a_lost_reply_is_reported_and_the_resend_is_dropped(server, window, copies):
    with Relay(server.port) as relay:
        sink = RedisStream(f"redis://127.0.0.1:{relay.port}", "events", deduplicate_for=window)
        batch = numbered(rows(3))
        relay.drop_reply_to(b"EVAL")
        with pytest.raises(Unavailable) as caught:
            sink(batch)
        assert caught.value.maybe_written and read(server) == rows(3)
        sink(batch)
    assert read(server) == rows(3) * copies


def test_only_the_same_identity_in_the_same_stream_is_a_repeat(server, admin):
    sink, huge = RedisStream(server.url, "events"), 2**63 - 2
    for batch in [rows(2), rows(2), numbered(rows(2), huge), numbered(rows(2), huge, stream="other")]:
        assert None not in sink(batch)
    assert sink(numbered(rows(2), huge)) == [None, None]
    RedisStream(server.url, "copy")(numbered(rows(2), huge))
    assert (read(server), read(server, "copy")) == (rows(2) * 4, rows(2))


def test_items_are_forgotten_once_their_time_is_up(server, admin):
    sink, deadlines = RedisStream(server.url, "events", deduplicate_for=60), "forebay:{events}:deadlines"
    for stream in "old", "resent", "recent":
        sink(numbered(rows(1), stream=stream))
    now = admin.time()[0]
    assert [
        now < deadline <= now + 60 for _, deadline in admin.zrange(deadlines, 0, -1, withscores=True)
    ] == [True] * 3
    admin.zadd(deadlines, {f"forebay:{{events}}:{stream}:0": now - 1 for stream in ("old", "resent")})
    assert sink(numbered(rows(1), stream="resent")) != [None] == sink(numbered(rows(1), stream="recent"))
    remembered = {"forebay:{events}:resent:0", "forebay:{events}:recent:0"}
    assert set(admin.keys("forebay:*")) - {deadlines} == set(admin.zrange(deadlines, 0, -1)) == remembered


@pytest.mark.parametrize("policy", ["volatile-lru", "volatile-ttl"])
def test_eviction_does_not_make_it_forget_an_item(server, admin, policy):
    sink, batch = RedisStream(server.url, "events"), numbered(rows(3))
    sink(batch)
    admin.set("cached", 1, ex=3600)
    admin.config_set("maxmemory-policy", policy)
    admin.config_set("maxmemory", 1)
    wait_until(lambda: not admin.exists("cached"), "the eviction")
    admin.config_set("maxmemory", 0)
    assert (sink(batch), read(server)) == ([None] * 3, rows(3))


def test_any_name_of_a_stream_works_on_a_server_that_checks_hash_slots():
    options = "--cluster-enabled", "yes", "--cluster-port", needs.free_port()
    with RedisServer(*options) as server, server.connect() as admin:
        admin.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        wait_until(lambda: admin.cluster("INFO")["cluster_state"] == "ok", "the slots to be served")
        for stream in "app", "{app}", "{app}:ev", "ev:{app}:{x}", "a{b", "a}b", "a{}b{c}":
            for _ in range(2):
                RedisStream(server.url, stream)(numbered(rows(2)))
            assert read(server, stream) == rows(2)


def test_a_failure_midway_neither_loses_nor_doubles(server, admin):
    sink, batch = RedisStream(server.url, "events"), numbered(rows(3))
    admin.xadd("events", {"data": "{}"}, id=f"{2**64 - 1}-{2**64 - 2}")  # room for one more id
    with pytest.raises(Broken) as caught:
        sink(batch)
    assert "exhausted" in caught.value.detail and "exhausted" not in str(caught.value)
    admin.rename("events", "full")
    sink(batch)
    assert read(server, "full") + read(server) == [{}, *rows(3)]


def test_a_key_of_another_type_is_broken_until_it_is_removed(server, admin):
    admin.set("events", "text")
    assert "WRONGTYPE" in broken_until(
        lambda: admin.delete("events"), RedisStream(server.url, "events"), rows(3)
    )
    assert read(server) == rows(3)


def test_without_create_a_missing_stream_is_broken_until_it_is_made(server, admin):
    sink = RedisStream(server.url, "events", create=False)
    assert "does not exist" in broken_until(
        lambda: admin.xgroup_create("events", "g", mkstream=True), sink, rows(3)
    )


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [
        ("resetpass >other", f">{PASSWORD}"),
        *[(f"-{name}", f"+{name}") for name in ["xadd", "setbit", "zadd"]],
    ],
)
def test_a_wrong_password_or_missing_right_is_broken_until_it_is_mended(server, admin, fault, remedy):
    admin.execute_command("ACL", "SETUSER", "app", "on", f">{PASSWORD}", "~*", "+@all", *fault.split())
    sink = RedisStream(server.url.replace("//", f"//app:{PASSWORD}@"), "events")
    broken_until(lambda: admin.execute_command("ACL", "SETUSER", "app", remedy), sink, rows(3))
    assert read(server) == rows(3)


@pytest.mark.parametrize(("setting", "value"), [("maxmemory", 1), ("min-replicas-to-write", 1)])
def test_a_server_that_cannot_take_writes_for_now_is_unavailable(server, admin, setting, value):
    sink, batch = RedisStream(server.url, "events"), numbered(rows(3))
    admin.config_set(setting, value)
    with pytest.raises(Unavailable) as caught:
        sink(batch)
    admin.config_set(setting, 0)
    sink(batch)
    assert (caught.value.maybe_written, read(server)) == (False, rows(3))


def test_a_server_that_hangs_times_out(server, admin):
    admin.client_pause(60_000, all=False)
    with pytest.raises(Unavailable, match="Timeout"):
        RedisStream(server.url, "events", timeout=0.3)(rows(1))


@pytest.mark.parametrize("limit", ["proto-max-bulk-len", "client-query-buffer-limit"])
def test_a_row_over_the_servers_limit_costs_only_itself(server, admin, limit):
    admin.config_set(limit, "1mb")
    _, letters = write(RedisStream(server.url, "events"), [*rows(2), {"pad": "x" * 2**23}, *rows(2, first=2)])
    assert (len(letters), read(server)) == (1, rows(4))


def test_the_name_tells_databases_apart_and_a_path_must_be_one(server):
    base = f"redis://127.0.0.1:{server.port}"
    names = [RedisStream(base + rest, "events").name for rest in ["", "/0", "/1", "?db=1"]]
    assert names == [f"{base}/{database}/events" for database in "0011"]
    with pytest.raises(ValueError, match="database number"):
        RedisStream(f"{base}/events", "events")
