"""Names are stored in users' folders and ledgers. These were recorded from 0.2.0, and must never change."""

import json

import pytest

from forebay import Batcher, sinks
from tests import needs

NAMES = [
    ("urllib3", "https://host", "https://host"),
    ("urllib3", "HTTPS://Host.Example:8443/", "https://Host.Example:8443/"),
    ("urllib3", "https://host/hooks/abcdefghijklmnopqrstuvwxyz", "https://host/~930b28c78233"),
    ("urllib3", "https://host/hook\n", "https://host/~09aa4eacea6d"),
    ("urllib3", "https://app:pw@host/in?token=abc&z=1", "https://host/~0b3f3397e84b"),
    ("urllib3", "http://app:p@w@[::1]:80?flag", "http://[::1]:80/~43fb3ec1e6db"),
    ("urllib3", "https://host/a%20b/ü?credit=1&&b=2", "https://host/~7560e1f7950a"),
    ("urllib3", "opensearch://search", "http://search:9200/t"),
    (
        "urllib3",
        "elasticsearch+https://app:pw@search:9243/under/?api_key=k",
        "https://search:9243/~509aff1f4cdc/t",
    ),
    ("psycopg", "postgresql://app:p%2Fw@db/shop?sslmode=require", "postgresql://db:5432/shop/t"),
    ("psycopg", "postgres+psycopg://app:p@w@a:1,b:2/shop", "postgresql://a,b:1,2/shop/t"),
    ("psycopg", "postgresql:///shop?host=/run/pg&password=pw", "postgresql:///run/pg:5432/shop/t"),
    ("pymysql", "mysql+pymysql://app:pw@DB.Example/sh%6Fp", "mysql://db.example:3306/shop/t"),
    ("pymysql", "MariaDB://[::1]:3307/shop", "mysql://::1:3307/shop/t"),
    ("pymysql", "mysql:///shop?unix_socket=/run/my.sock", "mysql:///run/my.sock/shop/t"),
    ("redis", "redis://cache", "redis://cache/0/t"),
    ("redis", "rediss://:pw@Cache:6380/3", "rediss://Cache:6380/3/t"),
    ("redis", "redis://cache:6379\n", "redis://cache:6379/0/t"),
    ("redis", "redis://cache?db=2&password=pw", "redis://cache/2/t"),
    ("nats", "nats://token@a:4222,b:4222/", "nats://a:4222,b:4222/t"),
    ("nats", "TLS://app:pw@bus", "tls://bus/t"),
    ("confluent_kafka", "kafka://app:pw@a:9092,b:9092?client.id=x", "kafka://a:9092,b:9092/t"),
    (
        "clickhouse_connect",
        "clickhouse://app:pw@House:8123/logs?secure=true",
        "clickhouse://House:8123/logs/t",
    ),
    ("clickhouse_connect", "clickhouse+https://house", "clickhouse+https://house/t"),
    ("s3fs", "s3://bucket/events/{key}", "s3://bucket/events/{key}"),
    (
        "s3fs",
        "s3://bucket/events?endpoint_url=http://minio:9000&format=parquet",
        "s3://bucket/events?~91469ca864a3",
    ),
]
FORMER_NAMES = [
    ("https://host", "https://host"),
    ("HTTPS://Host.Example:8443/", "https://Host.Example:8443/"),
    ("https://host/hooks/abcdefghijklmnopqrstuvwxyz", "https://host/hooks/~71c480df"),
    ("https://host/hook\n", "https://host/hook"),
    ("https://app:pw@host/in?token=abc&z=1", "https://host/in?~3ad429a0"),
    ("http://app:p@w@[::1]:80?flag", "http://[::1]:80?~807d0fbc"),
    ("https://host/a%20b/ü?credit=1&&b=2", "https://host/a%20b/ü?~64c94b61"),
]
ENGINE_NAMES = [
    ("postgresql+psycopg://app:p%40w@db/shop?sslmode=require", "postgresql://db/shop/t"),
    ("postgresql+psycopg:///shop?options=-csearch_path%3Da&host=/run", "postgresql:///shop?~a23460fafe15/t"),
    ("mysql+pymysql://app@db:3307/shop?charset=utf8", "mysql://db:3307/shop/t"),
    ("sqlite:////data/app.db", "sqlite:////data/app.db/t"),
]


@pytest.mark.parametrize(("driver", "url", "name"), NAMES)
def test_a_url_keeps_its_name(driver, url, name, monkeypatch):
    needs.module(driver)
    monkeypatch.delenv("PGPORT", raising=False)
    table = None if url.lower().startswith(("http", "s3")) else "t"
    assert sinks.from_url(url, table).name == name


@pytest.mark.parametrize(("url", "name"), FORMER_NAMES)
def test_an_http_url_keeps_its_name_of_format_1(url, name):
    needs.module("urllib3")
    assert sinks.HTTP(url).former_name == name


@pytest.mark.parametrize(("url", "name"), ENGINE_NAMES)
def test_an_engine_keeps_its_name(url, name):
    for driver in "psycopg", "pymysql":
        needs.module(driver)
    sa = needs.module("sqlalchemy")
    table = sa.Table("t", sa.MetaData(), sa.Column("id", sa.Integer))
    assert sinks.SQLAlchemy(sa.create_engine(url), table).name == name


def test_an_engine_has_one_name_in_every_version_of_sqlalchemy_and_keeps_its_folder(tmp_path):
    """Only from 2.1 does SQLAlchemy quote the database when it spells a URL."""
    sa = needs.module("sqlalchemy")
    table = sa.Table("t", sa.MetaData(), sa.Column("id", sa.Integer))
    sink = sinks.SQLAlchemy(sa.create_engine(sa.URL.create("sqlite", database="/zoë/a@b.db")), table)
    assert sink.name == "sqlite:////zo%C3%AB/a%40b.db/t"
    with Batcher(lambda batch: None, name="sqlite:////zoë/a@b.db/t", dir=tmp_path) as former:
        former.put(1)
    with Batcher(sink, dir=tmp_path):
        assert json.loads((tmp_path / "forebay.json").read_text())["name"] == sink.name
