import os
import signal

import pytest

from forebay import DeadLetters
from tests import needs
from tests.process.hosts.support import module_command

UVICORN = "uvicorn.workers.UvicornWorker"


def serve(host, worker, *options, **settings):
    needs.module("uvicorn" if worker == UVICORN else "gevent" if worker == "gevent" else "gunicorn")
    app = "asgi_app:app" if worker == UVICORN else "wsgi_app"
    place = "--bind", host.address, "--no-control-socket", "--config", "python:gunicorn_settings"
    host.serve(*module_command("gunicorn"), app, *place, "-w", 2, "-k", worker, *options, **settings)


def stop(host, number=signal.SIGTERM, **recycling):
    host.wait_for_workers(2, "Booted", **recycling)
    assert host.stop(number) == 0


@pytest.mark.parametrize(
    ("worker", "sink"), [("sync", "built-in"), ("gthread", "function"), ("gevent", "function")]
)
def test_preloaded_workers_deliver_and_leave_the_masters_items_alone(host, worker, sink):
    serve(host, worker, "--preload", SINK=sink, PUT_AT_IMPORT="yes")
    host.send(range(100))
    stop(host)
    host.assert_none_lost_or_doubled(100, *((number, host.process.pid) for number in range(-40, 0)))


def test_recycled_workers_deliver(host):
    serve(host, "sync", "--preload", "--max-requests", 10)
    host.send(range(60))
    stop(host, max_requests=10)
    host.assert_none_lost_or_doubled(60)
    assert len({pid for _, pid in host.acknowledged}) > 2


def test_gevent_workers_deliver_when_patched_before_the_import(host):
    serve(host, "gevent", SINK="built-in", DIR="spool")
    host.send(range(100))
    stop(host)
    host.assert_none_lost_or_doubled(100)


def test_a_quick_shutdown_delivers(host):
    serve(host, "sync", "--preload")
    host.send(range(20))
    stop(host, signal.SIGQUIT)
    host.assert_none_lost_or_doubled(20)


@pytest.mark.parametrize(("sink", "options"), [("async", ["--preload"]), ("function", [])])
def test_uvicorn_workers_deliver(host, sink, options):
    serve(host, UVICORN, *options, SINK=sink)
    host.send(range(100))
    stop(host)
    host.assert_none_lost_or_doubled(100)


def test_a_worker_gives_up_a_hung_sink_and_saves_before_it_is_killed(host, forebay_home):
    serve(host, "sync", "--preload", "--graceful-timeout", 10, SINK="hung")
    host.send(range(10))
    stop(host)
    assert sorted(letter.item["id"] for letter in DeadLetters(forebay_home / "events")) == list(range(10))


def test_a_uvicorn_worker_delivers_a_put_in_the_lifespans_shutdown(host):
    serve(host, UVICORN, "--preload", PUT_IN_LIFESPAN="yes")
    stop(host)
    assert [number for number, _ in host.rows()] == [-1, -1]


@pytest.mark.parametrize("worker", ["sync", "gthread"])
def test_a_hangup_of_the_whole_group_replaces_workers_and_loses_nothing(host, worker):
    """gunicorn resets SIGHUP in a worker, and its thread worker never puts on the main thread."""
    serve(host, worker, "--preload")
    host.send(range(20))
    host.wait_for_workers(2, "Booted")
    os.killpg(host.process.pid, signal.SIGHUP)
    host.wait_until(lambda: len(host.rows()) == 20 and host.log.count("Booted") >= 4, "new workers")
    host.assert_none_lost_or_doubled(20)


def test_with_dir_a_killed_server_loses_nothing(host):
    serve(host, "sync", "--preload", SINK="built-in", DIR="spool")
    host.send(range(100))
    host.kill()
    assert host.rows() == []
    serve(host, "sync", "--preload", SINK="built-in", DIR="spool")
    host.send([100])
    host.wait_until(lambda: len(host.rows()) >= 100, "the replay")
    stop(host)
    host.assert_none_lost_or_doubled(101)
