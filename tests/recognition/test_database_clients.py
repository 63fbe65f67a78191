"""Errors that real database drivers and ORMs raise against servers on loopback."""

import asyncio
import os
import sqlite3
from contextlib import closing

import pytest

from forebay.errors import BadItem, Broken, Refusal
from forebay.recognition import recognize
from tests import needs
from tests.recognition.support import MAYBE_SENT, NOT_SENT, kind_of, raised_by
from tests.servers.postgres import PostgresServer
from tests.servers.redis import RedisServer

HOST = "127.0.0.1"
SCHEMA = [
    "CREATE TABLE t (id integer PRIMARY KEY, n integer NOT NULL CHECK (n > 0))",
    "INSERT INTO t VALUES (1, 1)",
]
KINDS = {
    "INSERT INTO t VALUES (1, 1)": BadItem,
    "INSERT INTO t (id) VALUES (2)": Refusal,
    "INSERT INTO t VALUES (2, 0)": Refusal,
    "INSERT INTO t VALUES ('two', 1)": Refusal,
    "INSERT INTO t (id, renamed) VALUES (2, 1)": Broken,
    "INSERT INTO missing VALUES (1)": Broken,
}


@pytest.fixture(autouse=True)
def no_settings_from_the_machine(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)


def serving(kind):
    with kind() as server:
        for statement in SCHEMA:
            server.sql(statement)
        yield server.port


@pytest.fixture(scope="module")
def postgres():
    yield from serving(PostgresServer)


@pytest.fixture(scope="module")
def mariadb(mysql_family):
    yield from serving(mysql_family)


def postgres_url(port, driver=""):
    return f"postgresql{driver}://postgres@{HOST}:{port}/postgres"


def with_psycopg(port, statement):
    with needs.module("psycopg").connect(postgres_url(port)) as connection:
        connection.execute(statement)


def with_asyncpg(port, statement, *values):
    async def run():
        connection = await needs.module("asyncpg").connect(postgres_url(port), ssl=False)
        try:
            await connection.execute(statement, *values)
        finally:
            await connection.close()

    asyncio.run(run())


def with_pymysql(port, statement):
    login = {"host": HOST, "port": port, "user": "root", "database": "test", "ssl_disabled": True}
    with needs.module("pymysql").connect(**login) as connection:
        connection.cursor().execute(statement)


def with_sqlite3(path, statement):
    with closing(sqlite3.connect(path, timeout=0)) as connection, connection:
        connection.execute(statement)


def with_sqlalchemy(url, statement):
    sqlalchemy = needs.module("sqlalchemy")
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).begin() as connection:
        connection.exec_driver_sql(statement)


def with_sqlalchemy_on_psycopg(port, statement):
    with_sqlalchemy(postgres_url(port, "+psycopg"), statement)


def with_sqlalchemy_on_pymysql(port, statement):
    with_sqlalchemy(f"mysql+pymysql://root@{HOST}:{port}/test?ssl_disabled=true", statement)


def with_sqlalchemy_on_sqlite3(path, statement):
    with_sqlalchemy(f"sqlite:///{path}?timeout=0", statement)


def with_sqlalchemy_on_asyncpg(port, statement):
    async def run():
        create = needs.module("sqlalchemy.ext.asyncio").create_async_engine
        engine = create(postgres_url(port, "+asyncpg"), poolclass=needs.module("sqlalchemy").NullPool)
        async with engine.begin() as connection:
            await connection.exec_driver_sql(statement)

    asyncio.run(run())


def with_django(port, statement):
    """Django's own translation of errors, which needs no settings and so changes none for other tests."""
    wrapper = type("Wrapper", (), {"Database": needs.module("psycopg")})()
    with needs.module("django.db.utils").DatabaseErrorWrapper(wrapper):
        with_psycopg(port, statement)


@pytest.mark.parametrize(
    "run", [with_psycopg, with_asyncpg, with_sqlalchemy_on_psycopg, with_sqlalchemy_on_asyncpg, with_django]
)
def test_postgres_errors_go_by_their_sqlstate(run, postgres):
    kinds = KINDS | {
        "SELECT pg_terminate_backend(pg_backend_pid())": MAYBE_SENT,
        "DO $$ BEGIN RAISE deadlock_detected; END $$": NOT_SENT,
        "DO $$ BEGIN RAISE config_file_error; END $$": None,  # which drivers call an OperationalError
    }
    assert {statement: kind_of(raised_by(run, postgres, statement)) for statement in kinds} == kinds
    assert recognize(raised_by(run, postgres, "INSERT INTO t (id) VALUES (2)")).code == "23502"
    assert kind_of(raised_by(run, needs.free_port(), "SELECT 1")) == NOT_SENT


def test_a_login_that_postgres_refuses_is_broken(postgres):
    for url in f"postgresql://nobody:dummy@{HOST}:{postgres}/postgres", f"{postgres_url(postgres)}_missing":
        assert kind_of(raised_by(needs.module("psycopg").connect, url)) == Broken


def test_a_value_that_the_driver_cannot_send_is_a_refusal(postgres):
    assert kind_of(raised_by(with_asyncpg, postgres, "INSERT INTO t VALUES (2, $1)", "one")) == Refusal
    with needs.module("psycopg").connect(postgres_url(postgres)) as connection:
        assert kind_of(raised_by(connection.execute, "SELECT %s", ["\0"])) == Refusal


@pytest.mark.parametrize("run", [with_pymysql, with_sqlalchemy_on_pymysql])
def test_mysql_errors_go_by_their_number(run, mariadb):
    kinds = KINDS | {"SET no_such_setting = 1": None}
    assert {statement: kind_of(raised_by(run, mariadb, statement)) for statement in kinds} == kinds
    assert kind_of(raised_by(run, needs.free_port(), "SELECT 1")) == NOT_SENT


@pytest.mark.mariadb_only  # Oracle's MySQL first answers that it has interrupted the statement
@pytest.mark.parametrize("run", [with_pymysql, with_sqlalchemy_on_pymysql])
def test_a_mariadb_connection_that_is_killed_may_have_written(run, mariadb):
    assert kind_of(raised_by(run, mariadb, "KILL connection_id()")) == MAYBE_SENT


@pytest.mark.parametrize("run", [with_sqlite3, with_sqlalchemy_on_sqlite3])
def test_sqlite_errors_go_by_their_code(run, tmp_path):
    path, kinds = tmp_path / "test.db", KINDS | {"NONSENSE": None}
    for statement in SCHEMA:
        run(path, statement)
    assert {statement: kind_of(raised_by(run, path, statement)) for statement in kinds} == kinds
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert kind_of(raised_by(run, path, "INSERT INTO t VALUES (2, 1)")) == NOT_SENT


def test_a_pool_that_has_run_out_has_written_nothing(tmp_path):
    create = needs.module("sqlalchemy").create_engine
    engine = create(f"sqlite:///{tmp_path}/test.db", pool_size=1, max_overflow=0, pool_timeout=0.01)
    with engine.connect():
        assert kind_of(raised_by(engine.connect)) == NOT_SENT
    engine.dispose()


def test_redis_errors():
    redis = needs.module("redis")
    once = {"retry": redis.retry.Retry(redis.backoff.NoBackoff(), 0)}
    with RedisServer() as server, server.connect(**once) as client:
        client.set("text", "a")
        assert kind_of(raised_by(client.incr, "text")) is None
        assert kind_of(raised_by(client.set, "text", None)) == Refusal
        with server.connect(username="nobody", password="dummy", **once) as stranger:
            assert kind_of(raised_by(stranger.ping)) == Broken
        with server.connect(socket_timeout=0.05, **once) as impatient:
            assert kind_of(raised_by(impatient.blpop, "empty")) == MAYBE_SENT
        client.config_set("maxmemory", 1)
        assert kind_of(raised_by(client.set, "more", "b")) == NOT_SENT
    with server.connect(**once) as client:
        assert kind_of(raised_by(client.ping)) == NOT_SENT
