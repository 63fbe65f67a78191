"""The three databases behind one face. Each starts empty, and a test's table is `events`."""

import sqlite3
from contextlib import closing

from forebay import Batch, Span
from forebay.sinks import MySQL, Postgres, SQLite
from tests.servers.mysql import MySQLServer
from tests.servers.relay import MYSQL_COMMIT, POSTGRES_COMMIT


class Database:
    is_oracles = False

    def __init__(self):
        self.sinks = []

    def sink(self, table="events", **options):
        self.sinks.append(self.make(table, **options))
        return self.sinks[-1]

    def create(self, columns, table="events"):
        self.sql(f"CREATE TABLE {table} ({columns})")

    def rows(self, columns="*", table="events", order="1"):
        return self.sql(f"SELECT {columns} FROM {table} ORDER BY {order}")

    def ids(self, table="events"):
        return [id for (id,) in self.rows("id", table)]

    def close(self):
        for sink in self.sinks:
            sink.close()


class SQLiteDatabase(Database):
    serial = "INTEGER PRIMARY KEY"
    mark = '"'

    def __init__(self, path):
        super().__init__()
        self.path = path

    def make(self, table, **options):
        return SQLite(self.path, table, **options)

    def sql(self, statement):
        with closing(sqlite3.connect(self.path, isolation_level=None, timeout=30)) as connection:
            return connection.execute(statement).fetchall()


class ServerDatabase(Database):
    def __init__(self, server):
        super().__init__()
        self.server = server
        self.sql = server.sql

    def make(self, table, url=None, **options):
        return self.kind(url or self.server.url, table, **options)


class PostgresDatabase(ServerDatabase):
    kind = Postgres
    serial = "SERIAL PRIMARY KEY"
    mark = '"'
    commit = POSTGRES_COMMIT

    def __init__(self, server):
        super().__init__(server)
        self.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public; GRANT USAGE ON SCHEMA public TO PUBLIC")

    def add_user(self, password):
        self.sql(f"DROP ROLE IF EXISTS app; CREATE ROLE app LOGIN PASSWORD '{password}'")

    def set_password(self, password):
        self.sql(f"ALTER ROLE app PASSWORD '{password}'")

    def grant(self, rights, table):
        self.sql(f"GRANT {rights} ON {table} TO app")

    def someone_is_inserting(self):
        return self.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'")


class MariaDBDatabase(ServerDatabase):
    """MariaDB or, with `--mysql`, Oracle's MySQL."""

    kind = MySQL
    serial = "INT AUTO_INCREMENT PRIMARY KEY"
    mark = "`"
    commit = MYSQL_COMMIT

    def __init__(self, server):
        super().__init__(server)
        self.is_oracles = isinstance(server, MySQLServer)
        with server.connect() as connection, connection.cursor() as cursor:
            cursor.execute("DROP DATABASE test")
            cursor.execute("CREATE DATABASE test")

    def add_user(self, password):
        self.sql("DROP USER IF EXISTS app@'127.0.0.1'")
        self.sql(f"CREATE USER app@'127.0.0.1' IDENTIFIED BY '{password}'")

    def set_password(self, password):
        self.sql(f"ALTER USER app@'127.0.0.1' IDENTIFIED BY '{password}'")

    def grant(self, rights, table):
        self.sql(f"GRANT {rights} ON {table} TO app@'127.0.0.1'")

    def someone_is_inserting(self):
        return self.sql("SELECT 1 FROM information_schema.processlist WHERE info LIKE 'INSERT%'")


def kinds_of(sink):
    return {name: (column.type.kind, column.nullable) for name, column in sink.column_types().items()}


def numbered(numbers, stream="s", floor=None):
    """A batch of rows whose ids are their numbers in `stream`."""
    numbers = list(numbers)
    floors = {} if floor is None else {stream: floor}
    return Batch([{"id": n} for n in numbers], spans=[Span(stream, n, n) for n in numbers], floors=floors)
