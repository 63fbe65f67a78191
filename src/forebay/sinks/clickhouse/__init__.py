"""The ClickHouse sink."""

from forebay.sinks.clickhouse.sink import ClickHouse

__all__ = ["ClickHouse"]
