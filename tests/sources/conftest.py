import pytest

from tests.servers.nats import NATSServer
from tests.servers.redis import RedisServer
from tests.sources.brokers import REAL_KAFKA, InKafka, InNATS, InRedis, MockKafka, RealKafka
from tests.sources.workers import Table


@pytest.fixture(scope="session")
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def nats_server():
    with NATSServer() as server:
        yield server


@pytest.fixture(scope="module")
def kafka_server():
    with RealKafka() if REAL_KAFKA else MockKafka() as server:
        yield server


@pytest.fixture(params=["redis", "nats", "kafka"])
def stream(request):
    kind = {"redis": InRedis, "nats": InNATS, "kafka": InKafka}[request.param]
    return kind(request.getfixturevalue(f"{request.param}_server"))


@pytest.fixture
def table(tmp_path):
    return Table(tmp_path / "rows.db")
