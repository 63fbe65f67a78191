"""`forebay pipe` reaches every sink by its URL."""

import json
from pathlib import Path

import pytest

from tests.cli.piping import append, lines, pipe, write
from tests.servers.clickhouse import ClickHouseServer
from tests.servers.http import HTTPServer, Reply
from tests.servers.kafka import KafkaCluster
from tests.servers.mysql import MariaDBServer
from tests.servers.nats import NATSServer
from tests.servers.postgres import PostgresServer
from tests.servers.redis import RedisServer

pytestmark = pytest.mark.usefixtures("in_tmp_path")

ROWS = [{"id": id} for id in range(3)]


def deliver(*dest):
    """Pipe `ROWS` in two runs, the second of which resumes."""
    write(lines([0, 1]))
    for more in ("", lines([2])):
        append(more)
        result = pipe("in.jsonl", *dest, "--dir", "state")
        assert result.exit_code == 0, result.stderr


def fails(*dest):
    """`dest` must stay broken: a retry that was under way as the run gave up may arrive later."""
    write(lines([0]))
    result = pipe("in.jsonl", *dest, "--json", "--max-outage", 3600)
    assert (result.exit_code, json.loads(result.stdout)["dead"]) == (1, 0)
    assert "hunter2" not in result.output
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize("kind", [PostgresServer, MariaDBServer])
def test_a_sql_server(kind):
    with kind() as server:
        assert "nowhere" in fails(server.url, "--table", "nowhere")
        assert "stranger" in fails(server.url_for("stranger:hunter2"), "--table", "events")
        server.sql("CREATE TABLE events (id INT)")
        deliver(server.url, "--table", "events")
        assert [{"id": id} for (id,) in server.sql("SELECT id FROM events ORDER BY id")] == ROWS


def test_clickhouse():
    with ClickHouseServer() as server:
        assert "nowhere" in fails(server.url, "--table", "nowhere")
        server.sql("CREATE TABLE events (id Int32) ENGINE = MergeTree ORDER BY id")
        deliver(server.url, "--table", "events")
        assert server.sql("SELECT id FROM events ORDER BY id") == ROWS


def test_http():
    with HTTPServer() as server:
        server.answer = lambda request: Reply(401 if "token" in request.path else 200)
        assert "401" in fails(f"{server.url}?token=hunter2")
        deliver(server.url)
        assert server.rows == ROWS


BOTH_SPELLINGS = pytest.mark.parametrize("ending", [" --table events", "/events"])


@BOTH_SPELLINGS
def test_redis(ending):
    with RedisServer() as server, server.connect() as client:
        deliver(*(server.url + ending).split())
        assert client.xlen("events") == len(ROWS)


@BOTH_SPELLINGS
def test_nats(ending):
    with NATSServer() as server:
        server.add_stream("EVENTS", "events")
        deliver(*(server.url + ending).split())
        assert [json.loads(message.data) for message in server.messages("EVENTS")] == ROWS


@BOTH_SPELLINGS
def test_kafka(ending):
    with KafkaCluster() as cluster:
        cluster.add_topic("events")
        deliver(*(cluster.url + ending).split())
        assert [json.loads(message.value()) for message in cluster.messages("events")] == ROWS


def test_a_json_lines_file():
    deliver("jsonl:///out.jsonl")
    assert list(map(json.loads, Path("out.jsonl").read_text().splitlines())) == ROWS
