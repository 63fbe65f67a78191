"""Errors that real HTTP and gRPC clients raise against servers on loopback."""

import asyncio
import json
import os
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache

import pytest

from forebay.errors import BadItem, Broken, Refusal, ServerError, TooLarge, Unavailable
from forebay.recognition import recognize
from tests import needs
from tests.recognition.support import MAYBE_SENT, NOT_SENT, kind_of, raised_by


class ScriptedServer:
    """Reads each request, sends `reply` and hangs up. If `reply` is None, it never answers."""

    def __init__(self):
        self.reply = b""
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._serve, daemon=True).start()

    def answer(self, status, body="{}", headers=""):
        head = f"HTTP/1.1 {status} X\r\n{headers}Connection: close\r\nContent-Length: {len(body)}\r\n\r\n"
        self.reply = (head + body).encode()

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def _serve(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._handle, args=self.listener.accept()[:1], daemon=True).start()

    def _handle(self, connection):
        with connection, suppress(OSError):
            connection.recv(65536)
            if (reply := self.reply) is not None:
                connection.sendall(reply)
                connection.shutdown(socket.SHUT_WR)
            while connection.recv(65536):
                pass


@pytest.fixture
def server():
    with closing(ScriptedServer()) as server:
        yield server


@pytest.fixture
def closed_port():
    """Held, so that it is nobody else's, and never listened on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture(autouse=True)
def no_settings_from_the_machine(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("AWS_", "OPENAI_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)


@cache
def tls():
    """Trusts no authority, and so is quick to make."""
    ssl = needs.module("ssl")
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def with_requests(url, timeout=30, body=None):
    with needs.module("requests").Session() as session:
        session.trust_env = False
        session.post(url, json=body, timeout=(30, timeout)).raise_for_status()


def with_httpx(url, timeout=30):
    httpx = needs.module("httpx")
    httpx.post(url, timeout=httpx.Timeout(30, read=timeout), trust_env=False, verify=tls()).raise_for_status()


def with_aiohttp(url, timeout=30):
    aiohttp = needs.module("aiohttp")

    async def post():
        connector = aiohttp.TCPConnector(resolver=aiohttp.ThreadedResolver())
        async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
            await (await session.post(url, timeout=aiohttp.ClientTimeout(sock_read=timeout))).read()

    asyncio.run(post())


def with_urllib(url, timeout=30):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, b"", timeout).read()


def with_urllib3(url, timeout=30):
    urllib3 = needs.module("urllib3")
    retries = urllib3.Retry(0, allowed_methods=None, status_forcelist=[429, 503])
    with urllib3.PoolManager(retries=retries, timeout=urllib3.Timeout(30, read=timeout)) as pool:
        pool.request("POST", url)


def with_openai(url, timeout=30):
    openai = needs.module("openai")
    http = openai.DefaultHttpxClient(trust_env=False, verify=tls())
    limit = openai.Timeout(30, read=timeout)
    with openai.OpenAI(
        base_url=url, api_key="dummy", max_retries=0, timeout=limit, http_client=http
    ) as client:
        client.embeddings.create(model="dummy", input="text")


@cache
def aws_session():
    return needs.module("botocore.session").Session()


def with_botocore(url, timeout=30):
    config = needs.module("botocore.config").Config(
        retries={"total_max_attempts": 1}, read_timeout=timeout, proxies={}, defaults_mode="legacy"
    )
    login = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    with closing(
        aws_session().create_client("kinesis", "us-east-1", endpoint_url=url, config=config, **login)
    ) as client:
        client.put_record(StreamName="events", Data=b"1", PartitionKey="1")


RAISE_FOR_STATUS = [with_requests, with_httpx, with_aiohttp, with_urllib, with_openai, with_botocore]
CLIENTS = [*RAISE_FOR_STATUS, with_urllib3]


@pytest.mark.parametrize("post", RAISE_FOR_STATUS)
def test_an_error_goes_by_its_status_and_retry_after(post, server):
    kinds = {400: Refusal, 422: Refusal, 401: Broken, 413: TooLarge, 429: NOT_SENT}
    kinds |= {500: (ServerError, True), 503: (ServerError, False)}
    for status, kind in kinds.items():
        server.answer(status, headers="Retry-After: 5\r\n")
        error = raised_by(post, server.url)
        assert (kind_of(error), recognize(error).code) == (kind, str(status))
        if isinstance(kind, tuple):
            assert recognize(error).retry_after == 5


@pytest.mark.parametrize("post", CLIENTS)
def test_a_failure_to_connect_has_written_nothing(post, closed_port, monkeypatch):
    def no_such_host(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    assert kind_of(raised_by(post, f"http://127.0.0.1:{closed_port}")) == NOT_SENT
    monkeypatch.setattr(socket, "getaddrinfo", no_such_host)
    assert kind_of(raised_by(post, f"http://localhost:{closed_port}")) == NOT_SENT


@pytest.mark.parametrize("post", CLIENTS)
def test_a_reply_that_is_lost_cut_garbled_or_late_may_follow_a_write(post, server):
    for server.reply in b"", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{", b"nonsense\r\n\r\n":
        assert kind_of(raised_by(post, server.url)) == MAYBE_SENT, server.reply
    server.reply = None
    error = raised_by(post, server.url, timeout=0.05)
    assert kind_of(error) == MAYBE_SENT


@pytest.mark.parametrize("post", CLIENTS)
def test_a_failed_tls_handshake_is_an_outage(post, server):
    server.answer(400)
    assert type(recognize(raised_by(post, server.url.replace("http", "https")))) is Unavailable


def test_the_status_outlasts_urllib3s_own_retries(server):
    server.answer(503)
    assert kind_of(raised_by(with_urllib3, server.url)) == (ServerError, False)


def test_a_pool_that_has_run_out_has_written_nothing(server):
    server.answer(200)
    with needs.module("urllib3").connection_from_url(server.url, maxsize=1, block=True) as pool:
        held = pool.urlopen("POST", "/", preload_content=False)
        assert kind_of(raised_by(pool.urlopen, "POST", "/", pool_timeout=0.01)) == NOT_SENT
        held.close()


def test_a_value_or_reply_that_is_not_json_is_unrecognised(server):
    assert recognize(raised_by(with_requests, server.url, body=[float("nan")])) is None
    server.answer(502, "<html>")
    for library in "requests", "httpx":
        assert recognize(raised_by(needs.module(library).post(server.url).json)) is None


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("ProvisionedThroughputExceededException", NOT_SENT),
        ("ThrottlingException", NOT_SENT),
        ("ExpiredTokenException", Broken),
        ("ResourceNotFoundException", Broken),
        ("EntityTooLarge", TooLarge),
        ("ValidationException", Refusal),
    ],
)
def test_an_aws_400_goes_by_its_error_code(server, code, kind):
    server.answer(400, json.dumps({"__type": code}))
    assert kind_of(raised_by(with_botocore, server.url)) == kind


@pytest.fixture(params=["threads", "asyncio"])
def call_grpc(request, monkeypatch):
    """Calls a server that fails with the status named in the request, or else the given port."""
    monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")  # its hooks would run in later tests' children
    monkeypatch.setenv("GRPC_VERBOSITY", "ERROR")
    grpc, options = needs.module("grpc"), [("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]

    def fail(name, context):
        context.set_trailing_metadata([("grpc-retry-pushback-ms", "1500")])
        context.abort(grpc.StatusCode[name.decode()], "no")

    async def call_awaited(target, body):
        async with grpc.aio.insecure_channel(target, options) as channel:
            await channel.unary_unary("/test/fail")(body, timeout=30)

    def call(body, port=None):
        target = f"ipv4:127.0.0.1:{port or own_port}"
        if request.param == "asyncio":
            asyncio.run(call_awaited(target, body))
        else:
            with grpc.insecure_channel(target, options) as channel:
                channel.unary_unary("/test/fail")(body, timeout=30)

    handler = grpc.method_handlers_generic_handler(
        "test", {"fail": grpc.unary_unary_rpc_method_handler(fail)}
    )
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads, [handler], options=[("grpc.max_receive_message_length", 100)])
        own_port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield call
        server.stop(None).wait()


def test_a_grpc_error_goes_by_its_status(call_grpc, closed_port):
    kinds = {
        "UNAVAILABLE": MAYBE_SENT,
        "DEADLINE_EXCEEDED": MAYBE_SENT,
        "RESOURCE_EXHAUSTED": NOT_SENT,
        "INTERNAL": (ServerError, True),
        "INVALID_ARGUMENT": Refusal,
        "ALREADY_EXISTS": BadItem,
        "UNAUTHENTICATED": Broken,
    }
    assert {name: kind_of(raised_by(call_grpc, name.encode())) for name in kinds} == kinds
    assert recognize(raised_by(call_grpc, b"RESOURCE_EXHAUSTED")).retry_after == 1.5
    assert kind_of(raised_by(call_grpc, bytes(200))) == TooLarge
    assert kind_of(raised_by(call_grpc, b"", closed_port)) == NOT_SENT
