from contextlib import closing

import pytest

from tests.servers.mysql import MariaDBServer
from tests.servers.postgres import PostgresServer
from tests.sinks.sql.databases import MariaDBDatabase, PostgresDatabase, SQLiteDatabase

ZONE = "America/New_York"


@pytest.fixture(scope="package")
def postgres_server():
    with PostgresServer(zone=ZONE) as server:
        yield server


@pytest.fixture(scope="package")
def mariadb_server(mysql_family):
    # The worst that a server may be set to: the sink must not rely on any of it.
    modes = "NO_BACKSLASH_ESCAPES" + (",EMPTY_STRING_IS_NULL" if mysql_family is MariaDBServer else "")
    with mysql_family(f"--sql-mode={modes}", "--max-allowed-packet=2M", zone=ZONE) as server:
        yield server


@pytest.fixture
def sqlite(tmp_path):
    with closing(SQLiteDatabase(tmp_path / "app.db")) as database:
        yield database


@pytest.fixture
def postgres(postgres_server):
    with closing(PostgresDatabase(postgres_server)) as database:
        yield database


@pytest.fixture
def mariadb(mariadb_server):
    with closing(MariaDBDatabase(mariadb_server)) as database:
        yield database


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def db(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["postgres", "mariadb"])
def remote(request):
    return request.getfixturevalue(request.param)
