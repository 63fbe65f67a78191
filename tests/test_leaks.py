"""The canary test: a secret in items, URLs and others' messages shows in nothing that forebay makes public.

Each case is a sink that fails. The cases of a test run at the same time, since each has to wait a second for
its status file.
"""

import errno
import json
import logging
import sqlite3
from contextlib import ExitStack, closing

import pytest
from click.testing import CliRunner

from forebay import Batcher, DeadLetters, Results, Retry, sinks
from forebay.cli import main
from forebay.errors import BadItem, Broken, ForebayError, ServerError, TooLarge, Unavailable
from forebay.storage import status
from tests import needs
from tests.servers.http import HTTPServer, Reply
from tests.servers.kafka import PRODUCE, KafkaCluster
from tests.servers.mysql import MariaDBServer
from tests.servers.nats import NATSServer
from tests.servers.postgres import PostgresServer
from tests.servers.process import wait_until
from tests.servers.redis import RedisServer
from tests.sinks.sql.databases import SQLiteDatabase

SECRET = "hunter2"
LOGIN = f"{SECRET}-user:{SECRET}-password"
ITEM = {"n": SECRET}


def fail(*_):
    raise RuntimeError(SECRET)


def raising(error):
    def sink(batch):
        raise error

    return sink


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("NO_PROXY", "*")


@pytest.fixture
def closed():
    """The address of a port on which nothing listens."""
    return f"127.0.0.1:{needs.free_port()}"


@pytest.fixture
def check(tmp_path, forebay_home, caplog, capfd, monkeypatch):
    """Drives `ITEM` through each case, a sink or a sink with options, and returns each one's `last_error`."""
    prometheus = needs.module("prometheus_client")
    collector = needs.module("forebay.integrations.prometheus").Collector
    caplog.set_level(logging.DEBUG, "forebay")
    monkeypatch.setattr("forebay.cli.top.SILENT_SECONDS", 0)  # the rates are of no interest
    public = []

    def note_error(call, **arguments):
        try:
            call(**arguments)
        except ForebayError as error:
            public.append(repr(error))

    def start(folder, sink, **options):
        options = {"dir": folder, "max_wait": 0, "retry": Retry(attempts=3, initial=0.01)} | options
        options["name"] = getattr(sink, "name", folder.name)
        batcher = Batcher(sink, key=lambda item: item["n"], **options)
        public.extend([batcher.name, repr(batcher), repr(sink)])
        return batcher

    def inspect(batcher, folder):
        wait_until(lambda: batcher.stats().last_error, f"{batcher.name} to fail")
        if batcher.options.dir:
            wait_until(lambda: any(each.stats.error_summary for each in status.read_all(folder)))
            public.extend(
                path.read_text() for path in [folder / "forebay.json", *folder.glob("status/*.json")]
            )
            for form in "--once", "--json":
                public.append(CliRunner().invoke(main, ["top", str(folder), form]).output)
                assert "Last error" in public[-1] or "error_summary" in public[-1]
        public.append(prometheus.generate_latest(collector(batcher, registry=None)).decode())
        assert "forebay_last_error{" in public[-1]
        public.append(batcher.stats().error_summary)
        return batcher.stats().last_error

    def run(*cases):
        with ExitStack() as stack:
            running = []
            for number, case in enumerate(cases):
                sink, options = case if isinstance(case, tuple) else (case, {})
                batcher = start(tmp_path / f"case-{number}", sink, **options)
                stack.callback(note_error, batcher.close, timeout=0.05)
                note_error(batcher.write, item=ITEM, timeout=0.02)
                running.append((batcher, tmp_path / f"case-{number}"))
            last_errors = [inspect(*each) for each in running]
            for batcher, _ in running:
                note_error(batcher.flush, timeout=0)
        assert caplog.records
        public.extend(
            [caplog.text, *capfd.readouterr(), *map(str, [*tmp_path.rglob("*"), *forebay_home.rglob("*")])]
        )
        assert [line for text in public for line in text.splitlines() if SECRET in line] == []
        return last_errors

    return run


def test_a_function_sink_with_every_kind_of_failure(check, tmp_path):
    async def awaited(batch):
        raise KeyError(SECRET)

    class WithHooks:
        __call__ = classify = close = fail

    class CannotOpen:
        __call__ = open = fail

    kinds = [BadItem, Broken, ServerError, TooLarge, Unavailable, ValueError, TimeoutError, SystemExit]
    last_errors = check(
        *(raising(kind(SECRET)) for kind in kinds),
        raising(OSError(errno.ENOENT, SECRET, SECRET)),
        lambda batch: Results([BadItem(SECRET)]),
        lambda batch: Results([Unavailable(SECRET)]),
        lambda batch: Results([KeyError(SECRET)]),
        awaited,
        WithHooks(),
        CannotOpen(),
        (fail, {"classify": lambda error: Broken(SECRET)}),
        (fail, {"dir": None}),
        (raising(BadItem(SECRET)), {"dead_letters": fail}),
    )
    assert all(SECRET in error for error in last_errors)
    (letter,) = DeadLetters(tmp_path / "case-0")
    assert SECRET in letter.error


def test_the_sinks_that_speak_http(check, closed):
    def echo(request):
        """Quotes the secret wherever a server could, with the status that the path asks for."""
        code = next((int(part) for part in request.path.split("/") if part.isdecimal()), 500)
        error = {"type": "mapper_parsing_exception", "reason": SECRET}
        items = [{"index": {"status": 400, "error": error}}]
        body = json.dumps({"errors": True, "error": error, "items": items}).encode()
        return Reply(code, {"Location": f"/{SECRET}", "Retry-After": SECRET}, body, lost=code == 0)

    with HTTPServer() as server:
        server.answer, address = echo, f"{LOGIN}@{server.host}:{server.port}"

        def url(code):
            return f"http://{address}/{code}/{SECRET}-path?token={SECRET}-token&{SECRET}-flag"

        last_errors = check(
            *(sinks.HTTP(url(code)) for code in (400, 0, 200, 207, 302, 401, 413, 429, 500)),
            *(sinks.HTTP(url(200), **{hook: fail}) for hook in ("results", "headers", "encode")),
            sinks.HTTP(url(200).replace("http", "https")),
            sinks.HTTP(f"http://{LOGIN}@{closed}/{SECRET}"),
            (sinks.HTTP(url(400)), {"dir": None}),
            *(sinks.Elasticsearch(f"http://{address}/{code}", "events") for code in (200, 400, 401, 500)),
            sinks.ClickHouse(f"clickhouse://{address}/default", "events"),
            sinks.ClickHouse(f"clickhouse://{LOGIN}@{closed}/default", "events"),
        )
    assert SECRET in last_errors[0]


def test_the_sinks_that_write_files(check, tmp_path):
    pyarrow = needs.module("pyarrow")
    (tmp_path / "file").touch()
    check(
        sinks.JSONLines(tmp_path / "file" / "events.jsonl"),
        sinks.Files(tmp_path / "file" / "events"),
        sinks.Files(tmp_path / "events", format="parquet", schema=pyarrow.schema({"n": pyarrow.int64()})),
    )


def test_sqlite_directly_and_through_each_orm(check, tmp_path):
    sqlalchemy, path = needs.module("sqlalchemy"), tmp_path / "app.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            f"""CREATE TABLE checked (n CHECK (n <> '{SECRET}')); CREATE TABLE triggered (n);
            CREATE TRIGGER refuse BEFORE INSERT ON triggered BEGIN SELECT RAISE(ABORT, '{SECRET}'); END"""
        )
    engine = sqlalchemy.create_engine(f"sqlite:///{path}", poolclass=sqlalchemy.NullPool)

    def by_hand(batch):
        with engine.begin() as connection:
            connection.execute(sqlalchemy.text("INSERT INTO checked VALUES (:n)"), list(batch))

    needs.module("django")
    with closing(needs.module("tests.orm.with_django").Orm("sqlite", SQLiteDatabase(path))) as django:
        last_errors = check(
            by_hand,
            django.sink(),
            *(sinks.SQLite(path, table) for table in ("checked", "triggered", "missing")),
            sinks.SQLAlchemy(
                engine, sqlalchemy.Table("triggered", sqlalchemy.MetaData(), autoload_with=engine)
            ),
        )
    assert SECRET in last_errors[0]


@pytest.mark.parametrize(
    ("kind", "trigger"),
    [
        (
            PostgresServer,
            "CREATE FUNCTION refuse() RETURNS trigger AS 'BEGIN RAISE ''%'', NEW.n; END' LANGUAGE plpgsql; "
            "CREATE TRIGGER refuse BEFORE INSERT ON triggered FOR EACH ROW EXECUTE FUNCTION refuse()",
        ),
        (
            MariaDBServer,
            "CREATE TRIGGER refuse BEFORE INSERT ON triggered FOR EACH ROW "
            "SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = NEW.n",
        ),
    ],
    ids=["postgres", "mariadb"],
)
def test_a_database_server(check, kind, trigger):
    tables = {"triggered": "text", "numbers": "integer", "short": "char(1)", "taken": "char(9) PRIMARY KEY"}
    with kind() as server:
        for table, column in tables.items():
            server.sql(f"CREATE TABLE {table} (n {column})")
        server.sql(f"INSERT INTO taken VALUES ('{SECRET}')")
        server.sql(trigger)
        last_errors = check(
            *(sinks.from_url(server.url, table) for table in tables),
            sinks.from_url(server.url_for(LOGIN), "numbers"),
            sinks.from_url(server.url_for(LOGIN, port=needs.free_port()), "numbers"),
            sinks.from_url(server.url, "numbers", password=fail),
        )
    assert SECRET in last_errors[0]


def test_the_brokers(check, closed):
    without_scripts = RedisServer("--rename-command", "EVAL", "")  # it quotes an unknown command's arguments
    with without_scripts as redis, NATSServer("--user", "a", "--pass", "b") as nats, KafkaCluster() as kafka:
        kafka.fail_next(PRODUCE, *[kafka.kafka.KafkaError.INVALID_RECORD] * 20)
        check(
            sinks.RedisStream(redis.url, "events"),
            sinks.RedisStream(f"redis://{LOGIN}@{redis.host}:{redis.port}", "events"),
            sinks.RedisStream(f"redis://{closed}?password={SECRET}&{SECRET}=1", "events"),
            sinks.NATS(f"nats://a:b@{nats.host}:{nats.port}", "events"),
            sinks.NATS(f"nats://{LOGIN}@{nats.host}:{nats.port}", "events"),
            sinks.NATS(f"nats://{SECRET}@{closed}", "events"),
            sinks.Kafka(kafka.servers, "events", key="n"),
            sinks.Kafka(closed, "events", config={"sasl.password": SECRET}, timeout=1),
            sinks.Kafka(closed, "events", timeout=0.2),
        )
