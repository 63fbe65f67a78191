"""Inserting into a ClickHouse table, on clickhouse-connect."""

from __future__ import annotations

import hashlib
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from forebay.errors import BadItem, Broken, SinkError, TooLarge, Unavailable
from forebay.model.batch import Batch, Results
from forebay.model.traits import built_in
from forebay.model.url import URL
from forebay.rows import snapshot
from forebay.sinks import messages
from forebay.sinks.clickhouse.client import client_options, open_client
from forebay.sinks.clickhouse.errors import failure_for
from forebay.sinks.clickhouse.table import NativeEncoder, deduplicates, quote
from forebay.sinks.connections import Connections, driver
from forebay.values import TableColumn

log = logging.getLogger("forebay")

# These settings override the server's defaults and the user's profile. Any that a server lacks is left out.
_SETTINGS = {
    # An answer means that the rows are stored.
    "async_insert": 0,
    "distributed_foreground_insert": 1,
    "materialized_views_ignore_errors": 0,
    # A resend is dropped, in the table's views too. Newer versions read the first of these.
    "deduplicate_insert": "enable",
    "insert_deduplicate": 1,
    "deduplicate_blocks_in_dependent_materialized_views": 1,
    # The blocks that are sent are stored as one, so a bad row fails all of them.
    "max_insert_block_size": 2**31,
    "min_insert_block_size_rows": 2**31,
    "min_insert_block_size_bytes": 0,
    # A column that a block leaves out takes its default. The statement names every column that must exist.
    "input_format_defaults_for_omitted_fields": 1,
    "input_format_skip_unknown_fields": 1,
    # Within a JSON column, no value is guessed at.
    "input_format_try_infer_dates": 0,
    "input_format_try_infer_datetimes": 0,
    "input_format_json_try_infer_numbers_from_strings": 0,
    "input_format_json_read_bools_as_numbers": 0,
    "date_time_input_format": "best_effort",
    "date_time_overflow_behavior": "throw",
}
_QUERY_MEMORY_LIMIT = re.compile(r"query memory limit|limit \(for query\)", re.IGNORECASE)


@built_in
class ClickHouse:
    """Inserts each batch into `table` as one block, under a deduplication token.

    A row is refused if a column would alter its value, except by the scale or precision that the column
    declares. The token drops a resend only in a replicated table, or one with
    `non_replicated_deduplication_window` set.

    Args:
        url: `clickhouse://user:password@host:8123/database`, to the HTTP port, with `?secure=true` for TLS.
            The rest of its query is read by clickhouse-connect.
        table: `name` or `database.name`.
        timeout: The longest wait to connect, and for each read or write, in seconds.
    """

    snapshot = staticmethod(snapshot)
    items_cause_server_errors = False

    def __init__(self, url: str, table: str, *, timeout: float = messages.TIMEOUT) -> None:
        driver("clickhouse_connect", "clickhouse")
        options = client_options(url, messages.check_timeout(timeout))
        if not isinstance(table, str) or not all(table.split(".", 1)):
            raise ValueError("table must be a name, or database.name")
        self.name = "/".join(filter(None, [URL(url).server, options["database"], table]))
        self._url, self._table = url, table
        self._quoted_table = ".".join(map(quote, table.split(".", 1)))
        self._warned = False
        self._clients = Connections(partial(open_client, url, options), reusable=_is_reusable)

    def __repr__(self) -> str:
        return f"<ClickHouse {self.name}>"

    def __call__(self, batch: Sequence[Any]) -> Results:
        with self._client() as client:
            # The table's columns are read for every batch, since they may have been altered.
            table = NativeEncoder(client, self._quoted_table)
            send = partial(self._insert, client, table, messages.as_batch(batch))
            return messages.deliver(batch, table.fit, send)

    def column_types(self) -> dict[str, TableColumn]:
        """The table's columns, by which `forebay pipe` converts cells of text."""
        with self._client() as client:
            columns = NativeEncoder(client, self._quoted_table).columns
        return {name: column.described for name, column in columns.items()}

    def close(self) -> None:
        self._clients.close()

    @contextmanager
    def _client(self) -> Iterator[Any]:
        try:
            with self._clients.borrow() as client:
                yield client
        except _driver_error() as error:
            failure = failure_for(error, self.name, self._url)
            # `_insert` handles the insert's own errors, so here no row is at fault or in doubt.
            kind = Unavailable if isinstance(failure, Unavailable) else Broken
            raise kind(str(failure), code=failure.code, detail=failure.detail) from None

    def _insert(
        self, client: Any, table: NativeEncoder, batch: Batch[Any], rows: list[dict[str, Any]]
    ) -> list[Any]:
        # With no conversion, the server refuses rows that were fitted to a type that has since changed.
        convert = any(column.converted for column in table.columns.values())
        wanted = _SETTINGS | {"input_format_native_allow_types_conversion": int(convert)}
        settings = {name: value for name, value in wanted.items() if name in client.server_settings}
        # The server drops any insert whose token it has seen. After the table is altered, a resent batch may
        # have more valid rows, so the token covers the rows as well as the batch's id.
        token = f"{batch.id}-{hashlib.sha256(repr(rows).encode()).hexdigest()[:16]}"
        settings |= {"insert_deduplication_token": token, "wait_end_of_query": 1}
        if not self._warned:
            self._warn_of_repeats(client)
        data = table.encode(rows)
        try:
            # The driver's insert methods send again by themselves when a reply is lost.
            client.command(table.statement(rows), data=data, settings=settings)
        except _driver_error() as error:
            failure = failure_for(error, self.name, self._url)
        else:
            return [None] * len(rows)
        if isinstance(failure, Unavailable):
            failure.over_limit = len(rows) > 1 and bool(_QUERY_MEMORY_LIMIT.search(failure.detail))
        elif "while pushing to view" in failure.detail:
            return self._view_failed(client, failure, len(rows))
        elif NativeEncoder(client, self._quoted_table).types() != table.types():
            raise Unavailable(f"{self.name} was altered during the insert")
        raise failure

    def _view_failed(self, client: Any, failure: SinkError, count: int) -> list[SinkError]:
        """The table may have kept the rows, so a split, with its new tokens, would double them."""
        can_resend = deduplicates(client, self._table)
        kind, remedy = (
            (Broken, "mend the view, and the batch will reach it")
            if can_resend
            else (BadItem, "the table may have the rows, but the view does not")
        )
        outcome = kind(
            f"{failure} in a materialized view; {remedy}", code=failure.code, detail=failure.detail
        )
        outcome.maybe_written = True
        if can_resend:
            raise outcome
        return [outcome] * count

    def _warn_of_repeats(self, client: Any) -> None:
        self._warned = True
        if not deduplicates(client, self._table):
            log.warning(
                "%s may store a batch twice if a reply is lost; to prevent that in a MergeTree table, run "
                "ALTER TABLE %s MODIFY SETTING non_replicated_deduplication_window = 1000",
                self.name,
                self._quoted_table,
            )


def _driver_error() -> type[Exception]:
    error: type[Exception] = driver("clickhouse_connect.driver.exceptions", "clickhouse").Error
    return error


def _is_reusable(client: Any, error: BaseException) -> bool:
    return isinstance(error, BadItem | TooLarge)
