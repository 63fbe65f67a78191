"""The network side of the HTTP sink: the deadline, TLS and proxies."""

import os
import socket
import ssl
from types import SimpleNamespace

import pytest

from forebay.errors import Broken, TooLarge, Unavailable
from forebay.sinks import HTTP
from tests import needs
from tests.servers.http import HTTPServer, Reply, self_signed
from tests.servers.proxy import Proxy
from tests.sinks.trials import PASSWORD, rows

needs.module("urllib3")


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return self_signed(tmp_path_factory.mktemp("tls"))


@pytest.fixture(params=["http", "https"])
def server(request, certificate, monkeypatch):
    context, pem = certificate
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    with HTTPServer(tls=context if request.param == "https" else None) as server:
        server.proxy_variable = f"{request.param.upper()}_PROXY"
        yield server


@pytest.mark.parametrize("part", ["head", "body"])
def test_a_reply_that_trickles_in_meets_the_deadline(server, part):
    server.replies.append(Reply(trickle=part))
    with pytest.raises(Unavailable, match="timed out") as caught:
        HTTP(server.url, timeout=0.5)(rows(1))
    assert caught.value.maybe_written or not server.requests


def test_an_upload_that_is_never_read_meets_the_deadline():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(Unavailable, match="timed out"):
            HTTP(url, timeout=0.3, encode=lambda _: bytes(30_000_000))(rows(1))


def test_a_name_lookup_that_outlasts_the_timeout_does_not_fail_the_request(server, monkeypatch):
    clock, look_up = SimpleNamespace(monotonic=lambda: 0), socket.getaddrinfo

    def slowly(*arguments):
        clock.monotonic = lambda: 100
        return look_up(*arguments)

    monkeypatch.setattr("forebay.sinks.http.connection.time", clock)
    monkeypatch.setattr(socket, "getaddrinfo", slowly)
    HTTP(server.url)(rows(1))
    assert (server.rows, clock.monotonic()) == (rows(1), 100)


def test_a_413_in_mid_upload_is_seen_and_the_next_request_works(server):
    server.largest_body = 200
    sink = HTTP(server.url, encode=lambda sent: bytes(30_000_000) if len(sent) > 1 else sent)
    with pytest.raises(TooLarge):
        sink(rows(2))
    sink(rows(1))
    assert server.rows == rows(1)


def test_a_connection_is_reused_and_replaced_once_the_server_has_closed_it(server):
    sink = HTTP(server.url)
    sink(rows(1))
    sink(rows(1, first=1))
    assert len(server._connections) == 1
    server.restart()
    sink(rows(1, first=2))
    assert server.rows == rows(3)


def test_a_certificate_is_checked(certificate):
    context, pem = certificate
    with HTTPServer(tls=context) as server:
        with pytest.raises(Broken, match="certificate") as caught:
            HTTP(server.url)(rows(1))
        assert not caught.value.maybe_written
        HTTP(server.url, tls=ssl.create_default_context(cafile=pem))(rows(2))
        assert server.rows == rows(2)


@pytest.mark.parametrize("through_proxy", [False, True])
def test_a_trusted_certificate_for_another_host_is_refused(tmp_path, monkeypatch, through_proxy):
    context, pem = self_signed(tmp_path, "DNS:other.test")
    with HTTPServer(tls=context) as server, Proxy(server) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url if through_proxy else "")
        with pytest.raises(Broken, match="certificate"):
            HTTP(server.url, tls=ssl.create_default_context(cafile=pem))(rows(1))
        assert (server.requests, len(proxy.asked)) == ([], through_proxy)


@pytest.mark.parametrize("proxy_has_tls", [False, True])
def test_the_proxy_in_the_environment_is_used_with_its_login(server, certificate, monkeypatch, proxy_has_tls):
    with Proxy(server, tls=certificate[0] if proxy_has_tls else None) as proxy:
        monkeypatch.setenv(server.proxy_variable, proxy.url.replace("//", "//me:p%40ss@"))
        HTTP(server.url)(rows(2))
    tunnelled = server.url.startswith("https")
    line = f"CONNECT {server.host}:{server.port}" if tunnelled else f"POST {server.url}"
    assert (proxy.asked, server.rows) == ([(line, "Basic bWU6cEBzcw==")], rows(2))
    assert server.requests[0].headers["Host"] == f"{server.host}:{server.port}"
    assert not tunnelled or "Proxy-Authorization" not in server.requests[0].headers


@pytest.mark.parametrize(
    ("exempt", "proxied"),
    [("*", 0), ("a.test, 127.0.0.1", 0), ("127.0.0.0/8", 0), ("127.0.0.1:{port}", 0), ("127.0.0.1:1", 1)],
)
def test_no_proxy_is_obeyed(server, monkeypatch, exempt, proxied):
    with Proxy(server) as proxy:
        monkeypatch.setenv(server.proxy_variable.lower(), proxy.url.removeprefix("http://"))
        monkeypatch.setenv("NO_PROXY", exempt.format(port=server.port))
        HTTP(server.url)(rows(1))
    assert (len(proxy.asked), server.rows) == (proxied, rows(1))


def test_a_proxy_that_refuses_or_is_misspelt_is_broken_and_shows_no_password(server, monkeypatch):
    with Proxy(server) as proxy:
        proxy.refusal = 407
        address = proxy.url.removeprefix("http://")
        for url, said in [
            (f"http://me:{PASSWORD}@{address}", "407"),
            (f"socks5://me:{PASSWORD}@{address}", server.proxy_variable),
            (f"http://{address}/{PASSWORD}@{address}", server.proxy_variable),
        ]:
            monkeypatch.setenv(server.proxy_variable, url)
            with pytest.raises(Broken, match=said) as caught:
                HTTP(server.url)(rows(1))
            assert PASSWORD not in f"{caught.value} {caught.value.detail}"
    assert server.requests == []
