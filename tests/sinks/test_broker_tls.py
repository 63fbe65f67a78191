"""TLS that was asked for is verified, by the NATS, Redis, Kafka and ClickHouse sinks and by the sources."""

import ssl
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from forebay import Batcher, Broken, Unavailable
from forebay.redaction import full_text
from forebay.sinks import NATS, ClickHouse, Kafka, RedisStream
from forebay.sinks.nats import endpoint
from forebay.sources import KafkaSource, NATSSource, RedisSource, consume
from forebay.testing import RecordingSink
from tests import needs
from tests.servers.http import self_signed
from tests.servers.nats import NATSServer
from tests.servers.redis import RedisServer
from tests.servers.tls import TLSRelay
from tests.sinks.trials import PASSWORD, rows
from tests.sources.brokers import MockKafka
from tests.sources.workers import Worker


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """Each is its own authority. Servers use `ours`, which names 127.0.0.1 and not localhost."""
    context, ours = self_signed(tmp_path_factory.mktemp("ours"))
    return SimpleNamespace(context=context, ours=ours, other=self_signed(tmp_path_factory.mktemp("other"))[1])


# Each of these gives a function from a host and an authority to a sink, and a source if there is one.


@contextmanager
def nats(certificates, request):
    config = f'tls {{cert_file: "{certificates.ours}", key_file: "{certificates.ours}"}}'
    with NATSServer(config=config) as server:
        server.options_for_client = {"tls": ssl.create_default_context(cafile=certificates.ours)}
        server.add_stream("events")

        def make(host, authority):
            options = {"tls": ssl.create_default_context(cafile=authority)} if authority else {}
            url = f"tls://{host}:{server.port}"
            return NATS(url, "events", options=options), NATSSource(url, "events", "g", options=options)

        yield make


@contextmanager
def redis(certificates, request):
    port, pem = needs.free_port(), certificates.ours
    with RedisServer(
        "--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"
    ):

        def make(host, authority):
            url = f"rediss://{host}:{port}/0" + (f"?ssl_ca_certs={authority}" if authority else "")
            return RedisStream(url, "events"), RedisSource(url, "events", "g")

        yield make


@contextmanager
def kafka(certificates, request):
    with (
        MockKafka(controller=False) as cluster,
        TLSRelay(int(cluster.servers.split(":")[1]), certificates.context) as relay,
    ):
        cluster.add_topic("events")
        cluster.mock("broker_set_host_port", 1, b"127.0.0.1", relay.port)

        def make(host, authority):
            query = f"ssl.ca.location={authority}" if authority else "security.protocol=SSL"
            url = f"kafka://{host}:{relay.port}?{query}&broker.address.family=v4"
            return Kafka(url, "events"), KafkaSource(url, "events", "g")

        yield make


@contextmanager
def clickhouse_over_tls(certificates, request):
    needs.module("clickhouse_connect")
    server = request.getfixturevalue("clickhouse")
    server.sql("CREATE TABLE IF NOT EXISTS secure (id UInt8) ENGINE = Null")
    with TLSRelay(server.port, certificates.context) as relay:

        def make(host, authority):
            query = f"ca_cert={authority}" if authority else "secure=true"
            return ClickHouse(f"clickhouse://{host}:{relay.port}?{query}", "secure"), None

        yield make


@pytest.mark.parametrize("serve", [nats, redis, kafka, clickhouse_over_tls])
def test_only_a_trusted_certificate_for_the_host_is_accepted(serve, certificates, request, monkeypatch):
    monkeypatch.setattr("forebay.sources.brokers.kafka.TIMEOUT", 1)
    with serve(certificates, request) as make:
        for wrong in ("127.0.0.1", None), ("127.0.0.1", certificates.other), ("localhost", certificates.ours):
            sink, source = make(*wrong)
            with pytest.raises(Broken, match="certificate"):
                sink(rows(1, first=9))
            if source:
                with Batcher(RecordingSink()) as batcher, pytest.raises(Broken, match="certificate"):
                    consume(source, batcher)
        sink, source = make("127.0.0.1", certificates.ours)
        assert not any(isinstance(outcome, Exception) for outcome in sink(rows(2)))
        sink.close()
        if source:
            with Worker(source, received := RecordingSink()) as worker:
                worker.wait_for(written=2)
            assert received.items == rows(2)


def test_nats_sends_no_password_to_a_server_without_tls():
    with NATSServer("-DV") as server, Batcher(RecordingSink()) as batcher:
        address = f"app:{PASSWORD}@{server.host}:{server.port}"
        for url, options in [
            (f"tls://{address}", {}),
            (f"nats://{address}", {"tls": ssl.create_default_context()}),
            (f"nats://{address}", {"tls_hostname": "nats.example"}),
        ]:
            with pytest.raises(Broken, match="over TLS"):
                NATS(url, "events", options=options)(rows(1))
            with pytest.raises(Broken, match="over TLS"):
                consume(NATSSource(url, "events", "g", options=options), batcher)
        assert "Client connection created" in server.log() and "CONNECT {" not in server.log()


def test_a_nats_driver_that_would_fall_back_to_plain_text_is_refused(monkeypatch):
    needs.module("nats")
    monkeypatch.setattr(endpoint, "version", lambda _: "2.16.1")
    assert NATS("nats://127.0.0.1:1", "events").name
    with pytest.raises(ImportError, match=r"upgrade it to 2\.17"):
        NATS("tls://127.0.0.1:1", "events")


@pytest.mark.parametrize("form", ["rediss://{}", "redis://{}?ssl=true", "redis://{}?ssl_cert_reqs=required"])
def test_redis_does_not_fall_back_to_plain_text(form):
    with RedisServer() as server, server.connect() as client:
        with pytest.raises((Broken, Unavailable)):
            RedisStream(form.format(f"{server.host}:{server.port}"), "events", timeout=0.2)(rows(1))
        assert not client.exists("events")


@pytest.mark.parametrize(
    "form",
    [
        "clickhouse://{}?secure=true",
        "clickhouse://{}?verify=true",
        "https://{}",
        "clickhouses://{}?interface=http",
    ],
)
def test_clickhouse_does_not_fall_back_to_plain_text(clickhouse, form):
    needs.module("clickhouse_connect")
    with pytest.raises((Broken, Unavailable)) as caught:
        ClickHouse(form.format(f"{clickhouse.host}:{clickhouse.port}"), "missing", timeout=1)(rows(1))
    assert "https://" in full_text(caught.value) and "UNKNOWN_TABLE" not in str(caught.value)


def test_a_path_for_clickhouses_verify_does_not_turn_verification_off():
    needs.module("clickhouse_connect")
    with pytest.raises(ValueError, match="ca_cert"):
        ClickHouse("clickhouses://127.0.0.1:1?verify=ca.pem", "t")
