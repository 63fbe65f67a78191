"""The words of a driver or a server reach an error's detail, and never its message."""

import traceback

import pytest

from forebay import Broken
from forebay.redaction import full_text
from forebay.sinks import ClickHouse, from_url
from tests import needs
from tests.sinks.trials import rows, write


@pytest.mark.parametrize(
    ("module", "url"),
    [
        ("redis", "redis://{}?password=a&hunter2=hunter3"),
        ("clickhouse_connect", "clickhouse://{}?password=a&hunter2=hunter3"),
        ("confluent_kafka", "kafka://{}?sasl.password=a&hunter2=hunter3"),
    ],
)
def test_the_rest_of_a_password_with_an_unescaped_ampersand_is_not_shown(module, url):
    needs.module(module)
    with pytest.raises(Broken, match=r"option|config") as caught:
        from_url(url.format(f"127.0.0.1:{needs.free_port()}"), "events")(rows(1))
    assert "hunter" not in "".join(traceback.format_exception_only(caught.value)) + full_text(caught.value)


def test_a_value_that_clickhouse_quotes_is_only_in_the_dead_letter(clickhouse, caplog):
    needs.module("clickhouse_connect")
    clickhouse.sql("CREATE TABLE quoted (s String, CONSTRAINT short CHECK length(s) < 3) ENGINE = Memory")
    _, (letter,) = write(ClickHouse(clickhouse.url, "quoted"), [{"s": "a"}, {"s": "Constraint `hunter2`"}])
    assert "hunter2" in letter.error and "VIOLATED_CONSTRAINT" in letter.error
    assert "dead letter" in caplog.text and "hunter2" not in caplog.text
