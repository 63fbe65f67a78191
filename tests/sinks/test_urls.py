import subprocess
import sys
from pathlib import Path

import pytest

from forebay import sinks
from forebay.model.url import URL
from forebay.sinks import from_url
from forebay.sinks.catalog import SINKS
from tests import needs

LOGIN = "app:hunter2@127.0.0.1"


@pytest.mark.parametrize(
    ("url", "table", "kind", "driver"),
    [
        (f"postgresql+psycopg://{LOGIN}/db", "t", "Postgres", "psycopg"),
        ("postgres://127.0.0.1/db?password=hunter2", "t", "Postgres", "psycopg"),
        (f"mysql+pymysql://{LOGIN}/db?charset=utf8&ssl_disabled=true", "t", "MySQL", "pymysql"),
        (f"MariaDB://{LOGIN}/db", "t", "MySQL", "pymysql"),
        (f"clickhouse://{LOGIN}/db", "t", "ClickHouse", "clickhouse_connect"),
        (f"https://{LOGIN}/in?token=hunter2", None, "HTTP", "urllib3"),
        (f"opensearch+https://{LOGIN}?api_key=hunter2", "t", "Elasticsearch", "urllib3"),
        ("s3://bucket/events?endpoint_url=http://127.0.0.1", None, "Files", "s3fs"),
        (f"rediss://{LOGIN}/0", "t", "RedisStream", "redis"),
        (f"nats://{LOGIN}", "t", "NATS", "nats"),
        (f"tls://{LOGIN}", "t", "NATS", "nats"),
        (f"kafka://{LOGIN}:9092,127.0.0.1:9093", "t", "Kafka", "confluent_kafka"),
    ],
)
def test_a_url_picks_its_sink_whose_name_has_no_password(url, table, kind, driver):
    needs.module(driver)
    sink = from_url(url, table)
    assert type(sink) is getattr(sinks, kind)
    assert "hunter2" not in f"{sink.name} {sink!r}"


@pytest.mark.parametrize(("scheme", "driver"), [("postgresql", "psycopg"), ("mysql", "pymysql")])
def test_a_name_follows_the_destination_and_not_the_login(scheme, driver):
    needs.module(driver)
    places = [("a/db", "t"), ("b/db", "t"), ("a:1/db", "t"), ("a/other", "t"), ("a/db", "u"), ("a/db", "s.t")]
    names = [from_url(f"{scheme}://{place}", table).name for place, table in places]
    assert len(set(names)) == len(places)
    assert from_url(f"{scheme}+driver://app:pw@a/db?connect_timeout=3", "t").name == names[0]


def test_type_checkers_are_shown_every_sink_of_the_catalog():
    source = Path(sinks.__file__).read_text()
    for kind in SINKS:
        assert f"from forebay.sinks.{kind.module} import {kind.name} as {kind.name}\n" in source
        assert getattr(sinks, kind.name).__name__ == kind.name


def test_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for url, table in [
        ("sqlite:///a%20b", "t"),
        (f"sqlite+pysqlite:///{tmp_path}/a b", "t"),
        ("jsonl:///a b", None),
        (f"jsonl:///{tmp_path}/a b", None),
        (f"file://{tmp_path}/a%20b", None),
    ]:
        assert str(from_url(url, table).path) == str(tmp_path / "a b")


@pytest.mark.parametrize(
    ("url", "table", "options", "complaint"),
    [
        ("events.db", "t", {}, "no known kind"),
        (f"oracle://{LOGIN}", "t", {}, "no known kind"),
        ("sqlite:///a.db", None, {}, "name of a table"),
        (f"kafka://{LOGIN}", None, {}, "name of a topic"),
        ("jsonl:///a", "t", {}, "has no table"),
        ("sqlite://a.db", "t", {}, "three slashes"),
        ("sqlite://", "t", {}, "three slashes"),
        ("sqlite:///:memory:", "t", {}, "path of a file"),
        ("sqlite:///a.db?mode=ro", "t", {}, "no parameters"),
        (f"https://{LOGIN}/in", None, {"create": True}, "create does not apply"),
        ("jsonl:///a", None, {"on_conflict": "ignore"}, "on_conflict does not apply"),
    ],
)
def test_what_cannot_be_meant_is_refused(url, table, options, complaint):
    with pytest.raises(ValueError, match=complaint) as caught:
        from_url(url, table, **options)
    assert "hunter2" not in str(caught.value)


def test_redact_and_scrub():
    url = "redis://app:p%40ss@[::1]:6379/0?token=abc123&db=0"
    assert URL(url).server + URL(url).path == "redis://[::1]:6379/0"
    assert URL(url).scrub(f"{url} refused\n p@ss and abc123") == "redis://[::1]:6379/0 refused *** and ***"


def test_what_follows_a_password_in_the_query_may_be_part_of_it():
    url = "redis://127.0.0.1/0?db=1&password=a&b=c"
    assert (
        URL(url).scrub("db: unexpected argument 'b' with value c")
        == "db: unexpected argument '***' with value ***"
    )


def test_no_driver_is_loaded_until_it_is_needed_and_a_missing_one_names_its_extra():
    script = """if True:
        import sys
        drivers = "psycopg pymysql clickhouse_connect urllib3 redis nats confluent_kafka".split()
        drivers += "fsspec pyarrow s3fs sqlalchemy".split()
        sys.modules.update(dict.fromkeys(drivers))
        from forebay.sinks import *
        for url in "postgresql://127.0.0.1/db", "mysql://127.0.0.1/db":
            try:
                from_url(url, "t")
            except ImportError as error:
                print(error)
    """
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert ".[postgres]" in said
    assert ".[mysql]" in said
