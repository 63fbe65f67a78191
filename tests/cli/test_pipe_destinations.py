"""`forebay pipe` reaches every sink by its URL."""

import json
from datetime import date
from decimal import Decimal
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

        server.sql("CREATE TABLE exact (n DECIMAL(30, 15), j JSON)")
        write("".join(f'{{"n": 12345678.123456789, "j": "{text}"}}\n' for text in ("42", "null", "abc")))
        assert pipe("in.jsonl", server.url, "--table", "exact").exit_code == 0
        stored = server.sql("SELECT n, CONCAT(j, '') FROM exact ORDER BY 2")
        assert list(stored) == [
            (Decimal("12345678.123456789"), f'"{text}"') for text in ("42", "abc", "null")
        ]

        server.sql("CREATE TABLE typed (zip TEXT, n DECIMAL(9, 2), day DATE, ok BOOLEAN, j JSON)")
        write('ZIP; N ;Day;ok;j\n1.50;1.234,5;31/01/2026;TRUE;"[1]"\n', "typed.csv")
        assert pipe("typed.csv", server.url, "--table", "typed").exit_code == 0
        stored = server.sql("SELECT zip, n, day, ok, CONCAT(j, '') FROM typed")
        assert list(stored) == [("1.50", Decimal("1234.5"), date(2026, 1, 31), True, "[1]")]

        write("id,zip,late\n" + "1,12345,\n" * 6000 + "2,007,1.5\n", "new.csv")
        arguments = "new.csv", server.url, "--table", "made", "--create", "--dir", "made"
        assert pipe(*arguments).exit_code == 0
        stored = server.sql("SELECT DISTINCT id, zip, late FROM made ORDER BY id")
        assert list(stored) == [(1, "12345", None), (2, "007", 1.5)]
        server.sql("DROP TABLE made")
        assert "--from-start" in pipe(*arguments).stderr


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
