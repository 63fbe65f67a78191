"""Inserting into a ClickHouse table, on clickhouse-connect."""

from __future__ import annotations

import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, unquote

from forebay.errors import BadItem, Broken, SinkError, TooLarge, Unavailable
from forebay.model.batch import Batch, Results
from forebay.recognition.http_status import failure_for
from forebay.rows import as_mapping, plain, snapshot
from forebay.sinks import messages
from forebay.sinks.clickhouse.types import MISFITS, Fit, fit_for
from forebay.sinks.connections import Connections, driver, redact, scrub, split_url

log = logging.getLogger("forebay")

# Whatever the server's version or the user's profile says. Those that a server lacks are left out.
_SETTINGS = {
    # An answer means that the rows are stored.
    "async_insert": 0,
    "distributed_foreground_insert": 1,
    "materialized_views_ignore_errors": 0,
    # A resend is dropped, in the table's views too.
    "insert_deduplicate": 1,
    "deduplicate_blocks_in_dependent_materialized_views": 1,
    # The batch is one block, so a bad row fails all of it.
    "input_format_parallel_parsing": 0,
    "max_insert_block_size": 2**31,
    "min_insert_block_size_rows": 2**31,
    "min_insert_block_size_bytes": 0,
    # No row is skipped and no value is guessed at.
    "input_format_allow_errors_num": 0,
    "input_format_allow_errors_ratio": 0,
    "input_format_skip_unknown_fields": 0,
    "input_format_null_as_default": 0,
    "input_format_defaults_for_omitted_fields": 1,
    "input_format_try_infer_dates": 0,
    "input_format_try_infer_datetimes": 0,
    "date_time_input_format": "best_effort",
    "date_time_overflow_behavior": "throw",
    "precise_float_parsing": 1,
}

_BAD_ROW = {6, 25, 26, 27, 38, 41, 53, 69, 70, 72, 117, 128, 130, 131, 153, 190, 321, 349, 376, 395}
_BAD_ROW |= {407, 441, 467, 469, 632, 675, 676, 691}
_BUSY = {202, 203, 242, 243, 252, 285, 286, 373, 745}
_INTERRUPTED = {3, 32, 33, 159, 209, 210, 225, 236, 241, 279, 319, 394, 999}
_MISCONFIGURED = {16, 47, 60, 81, 115, 164, 192, 193, 194, 452, 497, 516}
"""The server's text for these quotes no row, so it is passed on."""

_TLS_SCHEMES = ("clickhouses", "clickhouse+https")
_WHERE = re.compile(r"value of key [^\s)]+|Constraint `[^`]*`|while pushing to view \S+")
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=plain).encode


class ClickHouse:
    """Inserts each batch into `table` as one block, under a deduplication token.

    A value that its column would alter is a bad item, except that a time or a float is kept to the column's
    precision. The token drops a resend only in a replicated table, or one with
    `non_replicated_deduplication_window` set.

    Args:
        url: `clickhouse://user:password@host:8123/database`, to the HTTP port, with `?secure=true` for TLS.
            The rest of its query is read by clickhouse-connect.
        table: `name` or `database.name`.
        timeout: The longest wait to connect, and for each read or write, in seconds.
    """

    snapshot = staticmethod(snapshot)

    def __init__(self, url: str, table: str, *, timeout: float = messages.TIMEOUT) -> None:
        driver("clickhouse_connect", "clickhouse")
        parts = split_url(url)
        if not parts.hostname:
            raise ValueError("the URL names no host; write clickhouse://user:password@host:8123/database")
        if not isinstance(table, str) or not all(table.split(".", 1)):
            raise ValueError("table must be a name, or database.name")
        query = dict(parse_qsl(parts.query))
        secure = query.pop("secure", "false").lower() not in ("false", "0", "no")
        secure |= query.pop("protocol", None) == "https" or parts.scheme in _TLS_SCHEMES
        database = query.pop("database", None) or unquote(parts.path.strip("/"))
        timeout = max(1, round(messages.check_seconds("timeout", timeout)))
        options: dict[str, Any] = {
            "host": parts.hostname,
            "port": parts.port,
            "username": unquote(parts.username or "") or None,
            "password": unquote(parts.password or ""),
            "database": database or None,
            "secure": secure,
            "connect_timeout": timeout,
            "send_receive_timeout": timeout,
        }
        self.name = "/".join(filter(None, [redact(url).removesuffix(parts.path), database, table]))
        self._url = url
        self._table = ".".join(map(_quote, table.split(".", 1)))
        self._warned = False
        self._clients = Connections(partial(_connect, options | query), reusable=_after_a_bad_row)

    def __repr__(self) -> str:
        return f"<ClickHouse {self.name}>"

    def __call__(self, batch: Sequence[Any]) -> Results:
        errors = driver("clickhouse_connect.driver.exceptions", "clickhouse")
        try:
            with self._clients.borrow() as client:
                # Read for every batch: rows checked against a type that has since narrowed would be altered.
                columns = self._columns(client)
                send = partial(self._insert, client, messages.as_batch(batch), columns)
                return messages.deliver(batch, partial(self._pack, columns), send)
        except errors.Error as error:
            failure = self._failure(error)
            # No row has been sent, so none is at fault or in doubt.
            raise (Unavailable if isinstance(failure, Unavailable) else Broken)(str(failure)) from None

    def close(self) -> None:
        self._clients.close()

    def _columns(self, client: Any) -> dict[str, tuple[str, Fit]]:
        answer = client.raw_query(f"DESCRIBE TABLE {self._table}", fmt="JSONEachRow")
        return {
            column["name"]: (name := re.sub(r"(?<=\()\n *|\n *(?= )", "", column["type"]), fit_for(name))
            for column in map(json.loads, answer.splitlines())
            if column["default_type"] not in ("ALIAS", "MATERIALIZED")
        }

    def _pack(self, columns: Mapping[str, tuple[str, Fit]], row: Any) -> bytes:
        fitted = {}
        for key, value in as_mapping(row).items():
            if key not in columns:
                raise BadItem(f"table {self._table} has no column {key!r} to insert into; add it")
            type_name, fit = columns[key]
            try:
                fitted[key] = fit(value)
            except MISFITS:
                what = "None" if value is None else f"this {type(value).__name__}"
                raise BadItem(f"column {key!r}, of type {type_name}, cannot hold {what} unaltered") from None
        return _encode(fitted).encode(errors="surrogateescape")

    def _insert(
        self, client: Any, batch: Batch[Any], columns: Mapping[str, Any], rows: list[bytes]
    ) -> list[Any]:
        statement = f"INSERT INTO {self._table} ({','.join(map(_quote, columns))}) FORMAT JSONEachRow"
        data = b"\n".join(rows)
        settings = {name: value for name, value in _SETTINGS.items() if name in client.server_settings}
        # Other rows under a known token are dropped as if stored, and a change to the table can let more in.
        token = f"{batch.id}-{hashlib.sha256(data).hexdigest()[:16]}"
        settings |= {"insert_deduplication_token": token, "wait_end_of_query": 1}
        errors = driver("clickhouse_connect.driver.exceptions", "clickhouse")
        if not self._warned:
            self._warn_of_repeats(client)
        try:
            # The driver's insert methods send again by themselves when a reply is lost.
            client.command(statement, data=data, settings=settings)
        except errors.Error as error:
            failure = self._failure(error)
            if "while pushing to view" in str(error) and not isinstance(failure, Unavailable):
                return self._view_failed(client, failure, len(rows))
            if re.search("query memory limit|limit \\(for query\\)", str(error), re.I) and batch.attempt > 2:
                failure = TooLarge(str(failure)) if len(rows) > 1 else failure
            raise failure from None
        return [None] * len(rows)

    def _view_failed(self, client: Any, failure: SinkError, count: int) -> list[BadItem]:
        """The table may have kept the rows, so a split, with its new tokens, would double them."""
        if self._deduplicates(client):
            broken = Broken(f"{failure}; mend the view, and the batch will reach it")
            broken.maybe_written = True
            raise broken from None
        return [messages.in_doubt(f"{failure}; the table may have the rows, but the view does not")] * count

    def _deduplicates(self, client: Any) -> bool:
        try:
            definition = client.raw_query(f"SHOW CREATE TABLE {self._table}", fmt="TabSeparatedRaw").decode()
        except driver("clickhouse_connect.driver.exceptions", "clickhouse").Error:
            return False
        window = re.search(r"replicated_deduplication_window = '?(\d+)", definition)
        return int(window[1]) > 0 if window else bool(re.search("ENGINE = (Replicated|Shared)", definition))

    def _warn_of_repeats(self, client: Any) -> None:
        self._warned = True
        if not self._deduplicates(client):
            log.warning(
                "%s may store a batch twice if a reply is lost; to prevent that in a MergeTree table, run "
                "ALTER TABLE %s MODIFY SETTING non_replicated_deduplication_window = 1000",
                self.name,
                self._table,
            )

    def _failure(self, error: Any) -> SinkError:
        text, code = scrub(error, self._url), error.code
        if code is None:
            return self._failure_on_the_way(error, text)
        # The server's own text quotes the data around a fault.
        message = ", ".join([f"{self.name}: {error.name or 'error'} ({code})", *_WHERE.findall(text)[-1:]])
        if code in _BAD_ROW:
            return BadItem(message)
        if code == 252 and "too many partitions" in text.lower():
            return TooLarge(f"{message}, too many partitions in one insert")
        if code in _BUSY | _INTERRUPTED:
            return Unavailable(message, maybe_written=code in _INTERRUPTED)
        if code in _MISCONFIGURED:
            return Broken(f"{self.name}: {text.rpartition('Exception: ')[2].partition(' (version')[0]}")
        return Broken(message)

    def _failure_on_the_way(self, error: Exception, text: str) -> SinkError:
        """The network, a proxy or the driver failed, and ClickHouse itself said nothing."""
        if status := re.search(r"received HTTP status (\d+)", text):
            message = f"{self.name} answered HTTP {status[1]} with no ClickHouse code; is it the HTTP port?"
            failure = failure_for(int(status[1]), message=message)
            return Broken(message) if isinstance(failure, BadItem) else failure
        if type(error).__name__ == "OperationalError" and "CERTIFICATE_VERIFY_FAILED" not in text:
            return Unavailable(f"{self.name}: {text}", maybe_written=True)
        return Broken(f"{self.name}: {text}")


def _quote(name: str) -> str:
    # The driver's own quoting lets through a name that looks quoted already.
    return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"


def _after_a_bad_row(client: Any, error: BaseException) -> bool:
    return isinstance(error, BadItem | TooLarge)


def _connect(options: dict[str, Any]) -> Any:
    # The default pool is shared by every client, and with a forked child.
    ours = {"dedicated_pool": True, "autogenerate_session_id": False, "query_retries": 0}
    try:
        client = driver("clickhouse_connect", "clickhouse").get_client(**options | ours)
    except TypeError as error:
        raise Broken(
            f"the URL's query has an option that clickhouse-connect does not know: {error}"
        ) from None
    client.http_retries = False  # nor does it then follow a redirect, which can turn the insert into a GET
    return client
