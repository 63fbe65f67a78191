import os
import signal
import sys

import pytest

from tests import needs
from tests.process.hosts.support import module_command
from tests.process.program import as_process_1


def serve(host, *options, wrapper=(), **settings):
    host.serve(
        *wrapper, *module_command("uvicorn"), "asgi_app:app", "--port", host.port, *options, **settings
    )


@pytest.mark.parametrize("sink", ["built-in", "async"])
@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 0), (signal.SIGHUP, -signal.SIGHUP)],
)
def test_it_delivers_before_the_lifespan_closes_the_pool(host, sink, number, status):
    serve(host, SINK=sink)
    host.send(range(100))
    assert host.stop(number) == status
    host.assert_none_lost_or_doubled(100)


def test_several_workers_deliver(host):
    serve(host, "--workers", 2, SINK="async")
    host.send(range(100))
    host.stop()
    host.assert_none_lost_or_doubled(100)


def test_a_put_in_the_lifespans_shutdown_is_delivered(host):
    serve(host, PUT_IN_LIFESPAN="yes")
    assert host.stop() == -signal.SIGTERM
    assert host.rows() == [(-1, host.process.pid)]


@pytest.mark.parametrize(
    "settings", [{"SINK": "async"}, {"LAZY": "yes"}], ids=["made at import", "made then"]
)
def test_a_first_put_after_the_shutdown_has_begun_is_delivered(host, settings):
    serve(host, **settings)
    assert host.get("/7?during-shutdown")
    host.wait()
    assert host.rows() == [(7, host.process.pid)], host.log


def test_a_program_with_its_own_handler_can_put_after_the_server_has_stopped(host):
    needs.module("uvicorn")
    source = f"""
import signal, uvicorn
from asgi_app import app, events, row

signal.signal(signal.SIGTERM, lambda *_: None)
uvicorn.run(app, port={host.port})
events().put_nowait(row(-1))
"""
    host.serve(sys.executable, "-c", source)
    host.send(range(10))
    assert host.stop() == 0
    host.assert_none_lost_or_doubled(10, (-1, host.process.pid))


def test_a_script_that_runs_the_server_delivers_and_dies_by_the_signal(host):
    needs.module("uvicorn")
    source = f"from asgi_app import app; import uvicorn; uvicorn.run(app, port={host.port})"
    host.serve(sys.executable, "-c", source, SINK="async")
    host.send(range(10))
    assert host.stop() == -signal.SIGTERM
    host.assert_none_lost_or_doubled(10)


def test_it_delivers_as_process_1(host):
    serve(host, wrapper=as_process_1(), SINK="async")
    host.send(range(10))
    os.killpg(host.process.pid, signal.SIGTERM)
    host.wait()
    host.assert_none_lost_or_doubled(10)
    assert {pid for _, pid in host.acknowledged} == {1}
