"""`Transaction` and `DjangoTransaction` behind `forebay pipe`, `forebay dead retry` and a broker."""

import json
import sys
from pathlib import Path
from types import ModuleType

import pytest
from click.testing import CliRunner

from forebay.cli import main
from tests.orm.functions import Lent, transaction
from tests.orm.shop import with_shop
from tests.servers.process import wait_until
from tests.servers.redis import RedisServer
from tests.sources.brokers import InRedis
from tests.sources.workers import Worker

EACH_LIBRARY = ["driver-sqlite", "driver-mariadb", "django-sqlite", "async-sqlite"]


@pytest.fixture
def app(shop, tmp_path, monkeypatch):
    """The module `myapp`. The file `in.jsonl` has five events, of which the table refuses the third."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setitem(sys.modules, "myapp", module := ModuleType("myapp"))
    shop.create("events")
    lines = [json.dumps({"id": id, "tenant": None if id == 2 else 1}) + "\n" for id in range(5)]
    Path("in.jsonl").write_text("".join(lines))
    return module


def command(line, exits=0):
    result = CliRunner().invoke(main, line.split())
    assert result.exit_code == exits, result.output
    return result.output


def with_a_default_tenant(lent, items):
    lent.insert([item | {"tenant": item["tenant"] or 0} for item in items])


@with_shop(*EACH_LIBRARY)
def test_pipe_and_a_retry_with_a_mended_function(shop, app):
    app.sink = transaction(shop)
    command("pipe in.jsonl myapp:sink --dir state", exits=3)
    command("pipe in.jsonl myapp:sink --dir state")
    assert shop.db.ids() == [0, 1, 3, 4]
    app.sink = transaction(shop, with_a_default_tenant)
    for _ in range(2):
        command("dead retry state")
    assert shop.db.ids() == [0, 1, 2, 3, 4] and app.sink.calls == [[{"id": 2, "tenant": None}]]


@with_shop(*EACH_LIBRARY)
def test_the_letters_of_a_function_that_commits_say_why_and_can_be_retried(shop, app):
    app.sink = transaction(shop, lambda lent, _: lent.run("COMMIT"))
    command("pipe in.jsonl myapp:sink --dir state", exits=3)
    assert "write ended its transaction" in command("dead list state")
    command("dead retry state", exits=3)
    assert len(app.sink.calls) == 2
    app.sink = transaction(shop, with_a_default_tenant)
    command("dead retry state")
    assert shop.db.ids() == [0, 1, 2, 3, 4]


@pytest.fixture(scope="module")
def redis_server():
    with RedisServer() as server:
        yield server


@with_shop(*EACH_LIBRARY)
def test_messages_that_a_broker_delivers_again_are_not_given_to_write(shop, redis_server):
    shop.create("events")
    stream, sink = InRedis(redis_server), transaction(shop, Lent.insert)
    for ids in (range(20), range(20, 30)):
        stream.publish([json.dumps({"id": id, "tenant": 1}).encode() for id in ids])
        with Worker(stream.source(), sink) as worker:
            worker.wait_for(written=ids.stop)
            wait_until(lambda: not stream.unacknowledged())
        stream.rewind()
    assert shop.db.ids() == [item["id"] for call in sink.calls for item in call] == list(range(30))
