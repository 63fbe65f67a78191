"""A child of Celery's prefork pool runs no exit hook."""

import signal

import pytest

from tests import needs
from tests.process.hosts.support import module_command
from tests.servers.redis import RedisServer


@pytest.mark.parametrize(
    ("options", "count", "number"),
    [(["--max-tasks-per-child", 1], 3, signal.SIGTERM), ([], 40, signal.SIGTERM), ([], 40, signal.SIGQUIT)],
    ids=["recycled", "warm shutdown", "cold shutdown"],
)
def test_prefork_children_deliver(host, options, count, number):
    celery = needs.module("celery")
    with (
        RedisServer() as redis,
        celery.Celery(broker=redis.url, backend=redis.url, set_as_current=False) as client,
    ):
        worker = "-A", "celery_app", "worker", "-c", 2, "--without-mingle", "--without-gossip"
        host.start(*module_command("celery"), *worker, *options, BROKER=redis.url, PUT_AT_IMPORT="yes")
        results = [client.send_task("track", [each]) for each in range(count)]
        host.acknowledged = [(each, result.get(timeout=60)) for each, result in enumerate(results)]
        del results  # their destructors need Redis
        client.control.broadcast("signal_between_events", {"number": number})
        host.wait()
    host.assert_none_lost_or_doubled(count, *((each, host.process.pid) for each in range(-40, 0)))
