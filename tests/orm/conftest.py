from contextlib import closing

import pytest

from tests import needs
from tests.orm.shop import Shop
from tests.servers.postgres import PostgresServer
from tests.sinks.sql.databases import MariaDBDatabase, PostgresDatabase, SQLiteDatabase

MODULES = {"django": "with_django", "sync": "with_sqlalchemy", "async": "with_sqlalchemy"}


@pytest.fixture(scope="package")
def postgres_server():
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="package")
def mariadb_server(mysql_family):
    with mysql_family("--max-allowed-packet=1M", zone="America/New_York") as server:
        yield server


def empty_database(request, tmp_path, database):
    if database == "sqlite":
        return SQLiteDatabase(tmp_path / "app.db")
    kind = PostgresDatabase if database == "postgres" else MariaDBDatabase
    return kind(request.getfixturevalue(f"{database}_server"))


@pytest.fixture
def shop(request, tmp_path):
    """A `Shop` on the empty database `shop.db`, chosen by a parameter such as "driver-postgres"."""
    library, database = request.param.split("-")
    db = empty_database(request, tmp_path, database)
    with closing(Shop(library, f"sqlite:///{db.path}" if database == "sqlite" else db.server.url)) as shop:
        shop.db = db
        yield shop


@pytest.fixture
def orm(request, tmp_path):
    """An ORM on an empty database, chosen by a parameter such as "django-postgres"."""
    library, database = request.param.split("-")
    needs.module("django" if library == "django" else "sqlalchemy")
    db = empty_database(request, tmp_path, database)
    # Imported only now: pytest-django takes over a Django that is configured while tests are collected.
    module = needs.module(f"tests.orm.{MODULES[library]}")
    with closing((module.AsyncOrm if library == "async" else module.Orm)(database, db)) as orm:
        yield orm
