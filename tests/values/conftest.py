from contextlib import ExitStack, closing

import pytest

from tests import needs
from tests.servers.clickhouse import ClickHouseServer
from tests.servers.postgres import PostgresServer
from tests.sinks.sql.databases import MariaDBDatabase, PostgresDatabase, SQLiteDatabase
from tests.values import destinations
from tests.values.cases import ZONE


@pytest.fixture(scope="package")
def postgres_server():
    with PostgresServer(zone=ZONE) as server:
        yield server


@pytest.fixture(scope="package")
def mariadb_server(mysql_family):
    with mysql_family(zone=ZONE) as server:
        yield server


@pytest.fixture(scope="package")
def clickhouse():
    with ClickHouseServer() as server:
        yield server


@pytest.fixture
def open_database(request, tmp_path):
    """Gives an empty database by its name, and closes it after the test."""

    def open_database(name):
        if name == "sqlite":
            return cleanup.enter_context(closing(SQLiteDatabase(tmp_path / "app.db")))
        kind = {"postgres": PostgresDatabase, "mariadb": MariaDBDatabase}[name]
        return cleanup.enter_context(closing(kind(request.getfixturevalue(f"{name}_server"))))

    with ExitStack() as cleanup:
        yield open_database


@pytest.fixture
def destination(request, tmp_path, open_database):
    """Chosen by a parameter such as "django-postgres": what writes the rows, and where they are stored."""
    writer, store = request.param.split("-")
    dialect = "mysql" if store == "mariadb" else store
    with ExitStack() as cleanup:
        if store == "parquet":
            found = destinations.ParquetFolder(tmp_path / "objects")
        elif store == "clickhouse":
            found = destinations.ClickHouseTable(request.getfixturevalue("clickhouse"))
        elif writer in ("sink", "csv"):
            found = destinations.Driver(dialect, open_database(store))
        else:
            library = "django" if writer == "django" else "sqlalchemy"
            needs.module(library)
            # Imported only now: pytest-django takes over a Django that is configured during collection.
            module = needs.module(f"tests.orm.with_{library}")
            orm = (module.AsyncOrm if writer == "async" else module.Orm)(store, open_database(store))
            table = destinations.DjangoTable if writer == "django" else destinations.SQLAlchemyTable
            found = table(dialect, cleanup.enter_context(closing(orm)))
        if writer == "csv":
            found = destinations.Cells(found, tmp_path)
        found.words = {writer, store, dialect, f"{writer}_{store}"}
        yield cleanup.enter_context(closing(found))
