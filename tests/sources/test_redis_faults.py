import pytest

from tests.servers.redis import RedisServer
from tests.sources.brokers import InRedis
from tests.sources.faults import survive


@pytest.mark.slow
def test_exactly_once_as_a_worker_redis_and_the_database_die(tmp_path):
    with RedisServer() as server:

        def crash_redis():
            server.kill()
            server.start()

        survive(InRedis(server), tmp_path / "workers.log", crash_redis)
