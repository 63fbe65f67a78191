import pytest

from tests.servers.clickhouse import ClickHouseServer


@pytest.fixture(scope="session")
def clickhouse():
    with ClickHouseServer() as server:
        yield server
