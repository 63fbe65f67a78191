import asyncio
import json
import os
import signal
import subprocess
import sys

import pytest

from forebay import AsyncBatcher, Batcher
from forebay.errors import Broken, Refusal, Unavailable
from forebay.sinks import NATS, from_url
from forebay.testing import check_sink
from tests import needs
from tests.servers.nats import NATSCluster, NATSServer
from tests.servers.process import wait_until
from tests.servers.relay import Relay
from tests.sinks.trials import PASSWORD, QUICK, broken_until, down, numbered, rows, write


@pytest.fixture
def server():
    with NATSServer() as server:
        server.add_stream("events")
        yield server


def read(server, stream="events"):
    return [json.loads(message.data) for message in server.messages(stream)]


def test_conforms(server):
    check_sink(
        lambda: NATS(server.url, "events"),
        lambda: read(server),
        outage=lambda: down(server),
        deduplicates="items",
    )


def test_a_message_is_json_with_its_identity_and_its_sequence_is_the_result(server):
    assert from_url(server.url, "events")(numbered([{"in": {"n": [1]}}], first=5)) == [1]
    (message,) = server.messages("events")
    assert (message.data, message.headers) == (b'{"in":{"n":[1]}}', {"Nats-Msg-Id": "events:run:5"})


def test_works_behind_an_async_batcher(server):
    async def main():
        async with AsyncBatcher(NATS(server.url, "events"), concurrency=2) as batcher:
            return await asyncio.gather(*map(batcher.write, rows(10)))

    assert sorted(asyncio.run(main())) == list(range(1, 11))


def test_can_connect_by_name_while_the_interpreter_exits(server):
    code = (
        "import atexit, sys, forebay.sinks as s; atexit.register(s.NATS(sys.argv[1], 'events'), [{'id': 0}])"
    )
    subprocess.run([sys.executable, "-c", code, server.url.replace("127.0.0.1", "localhost")], check=True)
    assert read(server) == rows(1)


def test_greenlets_run_their_event_loops_one_at_a_time(server):
    needs.module("gevent")
    code = """
from gevent import monkey, spawn
monkey.patch_all()
import sys, forebay.sinks
sink = forebay.sinks.NATS(sys.argv[1], "events")
for greenlet in [spawn(sink, [{"id": 0}]) for _ in range(3)]:
    greenlet.get()
"""
    subprocess.run([sys.executable, "-c", code, server.url], check=True)
    assert read(server) == rows(1) * 3


def test_lost_acknowledgements_are_in_doubt_and_the_resend_is_dropped(server):
    with Relay(server.port) as relay:
        sink, batch = NATS(f"nats://127.0.0.1:{relay.port}", "events"), numbered(rows(3))
        relay.drop_reply_to(b"HPUB")
        assert [outcome.maybe_written for outcome in sink(batch)] == [True] * 3
        assert sink(batch) == [1, 2, 3]
    assert read(server) == rows(3)


def test_one_item_can_go_to_two_subjects_of_one_stream(server):
    server.add_stream("both", "left", "right")
    for subject in ("left", "right"):
        NATS(server.url, subject)(numbered(rows(2)))
    assert read(server, "both") == rows(2) * 2


def test_a_connection_dropped_while_idle_costs_no_failure(server):
    sink = NATS(server.url, "events")
    sink(rows(1))
    server.restart()
    assert sink(rows(1)) == [2]


@pytest.mark.parametrize("count", [1, 40], ids=["waiting for replies", "with the socket full"])
def test_a_server_that_hangs_times_out(server, count, monkeypatch):
    sink, publish = NATS(server.url, "events", timeout=1), server.nats.NATS.publish

    def freeze_first(*arguments, **options):
        server.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, server.process.pid, os.WSTOPPED | os.WNOWAIT)  # its threads stop one by one
        return publish(*arguments, **options)

    monkeypatch.setattr(server.nats.NATS, "publish", freeze_first)
    outcomes = sink([{"pad": "x" * 1_000_000}] * count)
    assert outcomes[-1].maybe_written and isinstance(outcomes[-1], Unavailable)


def test_a_row_that_fits_only_without_its_header_costs_only_itself(server):
    snug = {"pad": "x" * (2**20 - len('{"pad":""}'))}
    first, bad, last = NATS(server.url, "events")([{"id": 0}, snug, {"id": 1}])
    assert (first, type(bad), last) == (1, Refusal, 2)


def test_a_row_over_the_streams_limit_costs_only_itself(server):
    server.add_stream("small", max_msg_size=200)
    _, letters = write(NATS(server.url, "small"), [{"id": 0}, {"pad": "x" * 200}, {"id": 1}])
    assert (len(letters), read(server, "small")) == (1, rows(2))


def test_what_a_full_stream_refused_is_not_later_taken_for_a_repeat(server):
    server.add_stream("full", max_msgs=2, discard="new")
    sink = NATS(server.url, "full")
    assert [type(outcome) for outcome in sink(numbered(rows(3)))] == [int, int, Unavailable]
    server.jetstream(lambda js: js.purge_stream("full"))
    sink(numbered(rows(1, first=2), first=2))
    assert read(server, "full") == rows(1, first=2)


def test_a_missing_stream_is_broken_until_it_is_added(server):
    assert "add a stream" in broken_until(lambda: server.add_stream("new"), NATS(server.url, "new"), rows(3))
    assert read(server, "new") == rows(3)


def test_a_plain_subscriber_is_not_taken_for_a_stream(server):
    async def publish_beside_a_subscriber(js):
        await js._nc.subscribe("plain", cb=answer)
        await js._nc.flush()
        await asyncio.to_thread(NATS(server.url, "plain", timeout=1), rows(1))

    async def answer(message):
        await message.respond(b'{"ok": true}')

    with pytest.raises(Broken, match="add a stream"):
        server.jetstream(publish_beside_a_subscriber)


def accounts(app):
    return f"authorization {{ users = [{{user: admin, password: admin}}, {{user: app, {app}}}] }}"


@pytest.mark.parametrize(
    "fault", ["password: other", f'password: "{PASSWORD}", permissions: {{publish: {{deny: events}}}}']
)
def test_a_wrong_password_or_missing_right_is_broken_until_it_is_mended(fault):
    with NATSServer(config=accounts(fault), login="admin:admin") as server:
        server.add_stream("events")

        def mend():
            server.config = accounts(f'password: "{PASSWORD}", permissions: {{publish: events}}')
            server.restart()

        sink = NATS(server.url.replace("admin:admin", f"app:{PASSWORD}"), "events")
        assert "violation" in broken_until(mend, sink, rows(3)).lower()
        assert read(server) == rows(3)


def test_a_cluster_that_loses_its_leader_holds_each_row_once():
    async def fetch_one_by_one(js):  # a consumer might be placed on the dead node
        count = (await js.stream_info("events")).state.messages
        return [await js.get_msg("events", sequence + 1) for sequence in range(count)]

    with NATSCluster() as cluster:
        cluster.nodes[0].add_stream("events", num_replicas=3)
        name = cluster.nodes[0].jetstream(lambda js: js.stream_info("events")).cluster.leader
        leader, *others = sorted(cluster.nodes, key=lambda node: name not in node.options)
        url = "nats://" + ",".join(f"{node.host}:{node.port}" for node in [leader, *others])
        with Batcher(NATS(url, "events", timeout=2), batch_size=10, retry=QUICK) as batcher:
            batcher.put_many(rows(1000))
            wait_until(lambda: batcher.stats().written)
            leader.kill()
            assert batcher.flush(timeout=90).written == 1000
        fetched = others[0].jetstream(fetch_one_by_one)
    assert sorted(json.loads(message.data)["id"] for message in fetched) == list(range(1000))


@pytest.mark.parametrize("subject", ["", "a b", "a.*", "a.>", "a..b", "a\r\nPUB"])
def test_a_bad_subject_is_refused_at_once(subject):
    needs.module("nats")
    with pytest.raises(ValueError, match="subject"):
        NATS("nats://127.0.0.1:1", subject)


@pytest.mark.parametrize(
    ("options", "login"),
    [
        (["--user", "me@home", "--pass", "a/b?c#d@e%41"], "me%40home:a%2Fb%3Fc%23d%40e%2541"),
        (["--auth", "a/b"], "a%2Fb"),
    ],
)
def test_a_percent_encoded_login_is_decoded(options, login):
    with NATSServer(*options, login=login) as server:
        sink = NATS(server.url, "events")
        with pytest.raises(Broken, match="no JetStream stream"):  # which only a user who is let in can learn
            sink(rows(1))
        sink.close()


def test_an_nkey_logs_in_and_a_missing_file_or_package_is_named(tmp_path, monkeypatch):
    nkeys, seed = needs.module("nkeys"), tmp_path / "seed"
    secret = nkeys.encode_seed(bytes(range(32)), nkeys.PREFIX_BYTE_USER)
    user = nkeys.from_seed(bytearray(secret)).public_key.decode()
    with NATSServer(config=f"authorization {{ users = [{{nkey: {user}}}] }}") as server:
        options = server.options_for_client = {"nkeys_seed": str(seed)}
        sink = NATS(server.url, "events", options=options)
        with pytest.raises(Broken, match="file of credentials"):
            sink(rows(1))
        seed.write_bytes(secret)
        server.add_stream("events")
        assert sink(rows(1)) == [1]
        monkeypatch.setitem(sys.modules, "nkeys", None)
        with pytest.raises(ImportError, match="nkeys"):
            NATS(server.url, "events", options={"user_credentials": "user.creds"})


def test_a_sink_that_is_collected_during_anothers_call_disconnects_and_does_not_hang_it(server, monkeypatch):
    dropped, publish = [NATS(server.url, "events")], server.nats.NATS.publish
    dropped[0](rows(1))
    with dropped[0]._sessions.borrow() as session:
        client = session._client

    def collect_first(*arguments, **options):
        dropped.clear()
        return publish(*arguments, **options)

    monkeypatch.setattr(server.nats.NATS, "publish", collect_first)
    assert NATS(server.url, "events")(rows(1)) == [2]
    wait_until(lambda: client.is_closed)
