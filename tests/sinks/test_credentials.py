"""No part of a password shows, however it is spelt and wherever its URL is given."""

import socket
from pathlib import Path
from urllib.parse import quote

import pytest
from click.testing import CliRunner

from forebay import sinks, sources
from forebay.cli import main
from tests import needs

DRIVERS = {
    "postgresql": "psycopg",
    "mysql": "pymysql",
    "clickhouse": "clickhouse_connect",
    "http": "urllib3",
    "elasticsearch": "urllib3",
    "redis": "redis",
    "nats": "nats",
    "kafka": "confluent_kafka",
}
BROKERS = ["redis", "nats", "kafka"]
# With 127.0.0.1 as the user, a parser that ends the login too early still finds only the test's own port.
AMBIGUOUS = [
    f"{start}{rest}"
    for start in ("{port}", "hunter2@127.0.0.1:{port}")
    for rest in ("/hunter2", "/hunter2/x", "?hunter2", "?hunter2=x", "?x=hunter2", "/x?y=hunter2", "#hunter2")
]


@pytest.fixture(scope="module")
def port():
    """Held, so that it is nobody else's, and never listened on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def url_for(scheme, password, port):
    return f"{scheme}://127.0.0.1:{password.format(port=port)}@127.0.0.1:{port}"


def sink_for(url):
    scheme = url.partition(":")[0]
    needs.module(DRIVERS[scheme])
    return sinks.from_url(url, None if scheme == "http" else "events")


def refusal(make, *arguments):
    """The text of the error and of all that hangs on it, whether or not a traceback would show that."""
    with pytest.raises(ValueError, match="URL") as caught:
        make(*arguments)
    error, said = caught.value, ""
    while error is not None:
        said += repr(error)
        error = error.__cause__ or error.__context__
    return said


@pytest.mark.parametrize("scheme", DRIVERS)
def test_an_ambiguous_url_is_refused_unseen(scheme, port):
    needs.module(DRIVERS[scheme])
    for password in AMBIGUOUS:
        url = url_for(scheme, password, port)
        refusals = [refusal(sink_for, url)]
        if scheme in BROKERS:
            refusals.append(refusal(sources.from_url, f"{url}/events", "workers"))
            refusals.append(refusal(sources.BrokerLetters, f"{url}/events"))
        for said in refusals:
            assert "percent-encode" in said
            assert "hunter2" not in said
            assert "127.0.0.1" not in said


@pytest.mark.parametrize("scheme", DRIVERS)
def test_an_encoded_password_or_one_with_only_an_at_sign_changes_no_name(scheme, port):
    database = "/db" if scheme == "mysql" else ""
    plain = sink_for(url_for(scheme, "plain", port) + database).name
    for password in quote("hunter2/?#@[]%", safe=""), "x@hunter2", "hunter2:x,y":
        assert sink_for(url_for(scheme, password, port) + database).name == plain


@pytest.mark.parametrize("scheme", DRIVERS)
def test_a_password_in_the_query_is_not_cut_short(scheme, port):
    for rest in "#hunter2", "@hunter2", *(["&hunter2"] if scheme != "http" else []):
        said = refusal(sink_for, f"{scheme}://127.0.0.1:{port}/0?password=x{rest}")
        assert "percent-encode" in said
        assert "hunter2" not in said


@pytest.mark.parametrize("password", ["hunter2%zz", "hunter2%00", "hunter2%ff", "x@hunter2%"])
def test_what_libpq_cannot_read_is_not_quoted(password, port):
    said = refusal(sink_for, url_for("postgresql", password, port))
    assert "percent-encode" in said
    assert "hunter2" not in said
    assert "hunter2" not in refusal(sink_for, f"postgresql://127.0.0.1:{port}/db?password=x&hunter2=y")


def test_a_url_is_not_taken_for_a_path(port):
    url = url_for("postgresql", "hunter2", port)
    assert "hunter2" not in refusal(sinks.JSONLines, url) + refusal(sinks.SQLite, url, "events")


def test_a_url_that_was_never_set_is_named_as_such():
    needs.module("urllib3")
    assert "NoneType" in refusal(sinks.HTTP, None)


@pytest.mark.parametrize(
    "command",
    [
        "pipe in.jsonl {ambiguous}",
        "pipe in.jsonl sqlite:///a.db {url}",
        "pipe in.jsonl jsonl:///out --dir {url}",
        "pipe in.jsonl jsonl:///out --batch-size={url}",
        "pipe in.jsonl jsonl:///out --dead-letters {ambiguous_broker}",
        "pipe {ambiguous_broker} jsonl:///out --group workers",
        "pipe {mistyped} jsonl:///out",
        "dead retry . --to {ambiguous}",
        "dead retry . {url}",
        "dead list {url}",
        "dead list {in_query}",
        "spool drain . --to {ambiguous}",
        "spool drain {url} --to jsonl:///out",
        "top {url}",
        "{url}",
    ],
)
def test_a_command_does_not_repeat_a_url_that_is_wrong_or_misplaced(command, port, tmp_path, monkeypatch):
    needs.module("urllib3")
    needs.module("redis")
    monkeypatch.chdir(tmp_path)
    Path("in.jsonl").write_text('{"id": 1}\n')
    url = url_for("http", "it's\\ \"hunter2", port)
    urls = {
        "url": url,
        "mistyped": url.replace("://", ":/"),
        "in_query": f"http://127.0.0.1:{port}/?token=hunter2",
        "ambiguous": url_for("http", "{port}/x?y=hunter2", port),
        "ambiguous_broker": url_for("redis", "{port}/hunter2?x=y", port) + "/events",
    }
    result = CliRunner().invoke(main, [word.format(**urls) for word in command.split()])
    assert "hunter2" not in result.output
    assert result.exit_code == 2
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]
