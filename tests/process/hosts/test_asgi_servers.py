"""Servers that stop their event loop without closing its asynchronous generators."""

import pytest

from forebay import DeadLetters
from tests.process.hosts.support import module_command


def gunicorn(host):
    place = "--bind", host.address, "--no-control-socket"
    return *module_command("gunicorn"), "asgi_app:app", *place, "-k", "asgi"


def granian(host, interface="asgi"):
    place = "--host", "127.0.0.1", "--port", host.port
    return *module_command("granian"), "asgi_app:app", *place, "--interface", interface


@pytest.mark.parametrize("server", [gunicorn, granian])
def test_an_async_sink_writes_before_the_lifespan_closes_its_pool(host, server):
    host.serve(*server(host), SINK="async")
    host.send(range(50))
    assert host.stop() == 0
    host.assert_none_lost_or_doubled(50)


@pytest.mark.slow
@pytest.mark.parametrize("server", [gunicorn, granian])
@pytest.mark.parametrize("setting", ["NO_LIFESPAN", "PUT_IN_LIFESPAN", "LAZY"])
def test_an_async_sink_writes_whatever_the_lifespan_does(host, server, setting):
    host.serve(*server(host), SINK="async without pool", **{setting: "yes"})
    host.send(range(50))
    assert host.stop() == 0
    first = -1 if setting == "PUT_IN_LIFESPAN" else 0
    assert [number for number, _ in host.rows()] == list(range(first, 50)), host.log


@pytest.mark.slow
@pytest.mark.parametrize("interface", ["asginl", "rsgi"])
def test_an_async_sink_writes_under_granian_with_no_lifespan(host, interface):
    host.serve(*granian(host, interface), SINK="async without pool")
    host.send(range(50))
    assert host.stop() == 0
    host.assert_none_lost_or_doubled(50)


@pytest.mark.slow
def test_a_gunicorn_worker_gives_up_a_hung_sink_and_saves_before_it_is_killed(host, forebay_home):
    host.serve(*gunicorn(host), "--graceful-timeout", 14, SINK="hung")
    host.send(range(10))
    assert host.stop() == 0
    assert sorted(letter.item["id"] for letter in DeadLetters(forebay_home / "events")) == list(range(10))
