"""The same tables behind every kind of SQL and ORM sink. A child process can make a `Shop` too."""

import asyncio
import inspect
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from forebay.sinks import SQLAlchemy, from_url
from forebay.testing import ManualBatcher
from tests import needs
from tests.orm.support import EVERY

DRIVERS = ["driver-sqlite", "driver-postgres", "driver-mariadb"]
EVERY_SINK = DRIVERS + EVERY
REMOTE_SINKS = [name for name in EVERY_SINK if "sqlite" not in name]

TABLES = {
    "counters": "id {serial}, page VARCHAR(9), country VARCHAR(9), n BIGINT, at INT, stamp VARCHAR(40), "
    "UNIQUE (page, country)",
    "orders": "id INT PRIMARY KEY, state VARCHAR(9), version INT",
    "parts": "id INT PRIMARY KEY, order_id INT NOT NULL, qty INT CHECK (qty >= 0), "
    "FOREIGN KEY (order_id) REFERENCES orders (id) {on_delete}",
    "events": "id INT, tenant INT NOT NULL",
    "totals": "tenant INT PRIMARY KEY, calls INT",
}


def with_shop(*names):
    return pytest.mark.parametrize("shop", names, indirect=True)


class Shop:
    """Makes sinks with one library: "driver", "django", or SQLAlchemy's "sync" or "async"."""

    def __init__(self, library, url):
        self.library, self._sinks, self._engines = library, [], []
        self._runner = asyncio.Runner()
        self.use(url)

    def create(self, *tables, on_delete=""):
        for table in tables:
            self.db.create(TABLES[table].format(serial=self.db.serial, on_delete=on_delete), table)

    def use(self, url):
        """Make later sinks reach the database at `url`."""
        self.url, self._vendor = url, url.partition(":")[0]
        if self.library == "django":
            needs.module("tests.orm.shop_models").configure(self._vendor, urlsplit(url))
        elif self.library != "driver":
            self.engine = self._engine(self.library)

    def table(self, name, **options):
        if self.library == "driver":
            return self.keep(from_url(self.url, name, **options))
        if self.library == "django":
            model = needs.module("tests.orm.shop_models").MODELS[name]
            return self.keep(needs.module("forebay.integrations.django").DjangoModel(model, **options))
        sa, reader = needs.module("sqlalchemy"), self._engine("sync")
        table = sa.Table(name, sa.MetaData(), autoload_with=reader)
        reader.dispose()
        return self.keep(SQLAlchemy(self.engine, table, **options))

    def keep(self, sink):
        self._sinks.append(sink)
        return sink

    def write(self, sink, batch):
        outcome = sink(batch)
        return self._runner.run(outcome) if inspect.iscoroutine(outcome) else outcome

    def send(self, sink, items, **options):
        """Put `items` through a batcher, and give the dead letters."""
        options = {"snapshot": getattr(sink, "snapshot", None)} | options
        with ManualBatcher(lambda batch: self.write(sink, batch), **options) as batcher:
            batcher.put_many(items)
        return batcher.dead_letters

    def close(self):
        for sink in self._sinks:
            sink.close()
        for engine in self._engines:
            if inspect.iscoroutine(disposal := engine.dispose()):
                self._runner.run(disposal)
        self._runner.close()
        if self.library == "django":
            with suppress(Exception):
                needs.module("django.db").connections.close_all()

    def _engine(self, library):
        sa = needs.module("sqlalchemy")
        drivers = {"sqlite": "pysqlite", "postgresql": "psycopg", "mysql": "pymysql"}
        url, arguments = sa.make_url(self.url), {"ssl_disabled": True} if self._vendor == "mysql" else {}
        create = sa.create_engine
        if library == "async":
            drivers = {"sqlite": "aiosqlite", "postgresql": "asyncpg"}
            needs.module(drivers[self._vendor])
            create = needs.module("sqlalchemy.ext.asyncio").create_async_engine
            url, arguments = url.set(query={}), {} if self._vendor == "sqlite" else {"ssl": False}
        engine = create(url.set(drivername=f"{self._vendor}+{drivers[self._vendor]}"), connect_args=arguments)
        if self._vendor == "sqlite":
            sa.event.listen(getattr(engine, "sync_engine", engine), "connect", _enforce_foreign_keys)
        self._engines.append(engine)
        return engine


def _enforce_foreign_keys(connection, _):
    connection.cursor().execute("PRAGMA foreign_keys = ON")
