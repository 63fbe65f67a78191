"""A `logging.Handler` that batches records to any sink."""

from __future__ import annotations

import logging
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from forebay.batcher import Batcher
from forebay.errors import Full, StillPending, Unwritten
from forebay.integrations.logging.records import as_row
from forebay.integrations.logging.recursion_filter import RecursionFilter
from forebay.model.batch import Sink
from forebay.model.limits import Retry
from forebay.model.traits import SinkTraits
from forebay.redaction import public_text
from forebay.sinks import from_url
from forebay.sinks.urls import kind_of

__all__ = ["BatchingHandler", "as_row"]

WAIT_SECONDS = 5.0

_open_handlers: weakref.WeakValueDictionary[int, BatchingHandler] = weakref.WeakValueDictionary()
_stderr_format = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")


class BatchingHandler(logging.Handler):
    """Puts each record into a `Batcher`. A record that it cannot put is printed on stderr.

    When the batcher is full, a log call waits for `put_timeout`, here 5 s by default. If that times out, no
    call waits again until there is room. With `dir`, `overflow` is "spill" by default.

    It never ships what forebay logs, or what the sink of any such handler logs. Their warnings and errors
    are printed on stderr if no other handler takes them.

    Args:
        sink: A sink, or a URL for `forebay.sinks.from_url`. A SQLite table is made if need be.
        table: For a URL.
        row: Makes a record into an item, in place of `as_row`.
        ignore: More loggers to treat as the sink's, with those below them.
        options: For the batcher. `retry` may be a mapping, as in a configuration file.

    Attributes:
        batcher: For its `stats()`, and for metrics.
    """

    def __init__(
        self,
        sink: Sink[Any] | str,
        level: int | str = logging.NOTSET,
        *,
        table: str | None = None,
        row: Callable[[logging.LogRecord], object] | None = None,
        ignore: Iterable[str] = (),
        **options: Any,
    ) -> None:
        if row is not None and not callable(row):
            raise ValueError("row is not callable; give a function, as in ext://myapp.logs.to_row")
        sink = _open(sink, table)
        self.batcher: Batcher[Any] = Batcher(sink, **_with_defaults(sink, options))
        self._row = row
        self._ignored = tuple(
            f"{name}." for name in ["forebay", *([ignore] if isinstance(ignore, str) else ignore)]
        )
        self._recursion_filter = RecursionFilter(sink)
        self._announced_paths: set[str] = set()
        self._full = False
        self._reported_error: type[Exception] | None = None
        super().__init__(level)  # last, since it registers the handler for `logging.shutdown`
        _open_handlers[id(self)] = self

    def handle(self, record: logging.LogRecord) -> bool:
        """Emit `record` under no lock, or a call that waits for room would keep the sink from logging."""
        passed = self.filter(record)
        if passed:
            self.emit(passed if isinstance(passed, logging.LogRecord) else record)
        return bool(passed)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if f"{record.name}.".startswith(self._ignored) or any(
                each._is_from_sink(record) for each in _all_open()
            ):
                self._skip(record)
            else:
                self._put(as_row(record, self.formatter) if self._row is None else self._row(record))
        except Exception as error:
            self._print_instead(record, error)

    def flush(self) -> None:
        """Wait up to 5 s for the records so far to be written. Those that are not stay pending."""
        with suppress(StillPending):
            self.batcher.flush(0 if _is_reconfiguring() else WAIT_SECONDS)

    def close(self) -> None:
        """Close the batcher. Records that cannot be written become dead letters, or stay in `dir`."""
        # dictConfig closes every handler, even one that it leaves attached, and holds a lock meanwhile that
        # the sink needs in order to log. So the batcher is then closed when it is collected, or at exit.
        if not _is_reconfiguring():
            try:
                self.batcher.close()
            except Unwritten as error:
                _print(f"forebay: {error}")
            _open_handlers.pop(id(self), None)
        super().close()

    def _put(self, item: object) -> None:
        try:
            (self.batcher.put_nowait if self._full else self.batcher.put)(item)
        except Full:
            self._full = self.batcher.stats().pending > 0
            raise
        except StillPending:
            pass  # accepted, though its sync is late
        self._full, self._reported_error = False, None

    def _is_from_sink(self, record: logging.LogRecord) -> bool:
        if self.batcher.is_calling() or record.threadName == f"forebay-{self.batcher.name}":
            self._recursion_filter.note_sink_record(record)
            return True
        if record.thread not in (
            None,
            threading.get_ident(),
        ) or not self._recursion_filter.is_from_sink_thread(record):
            return False
        # Dropping the record rests on a guess, so the user is told once.
        if record.pathname not in self._announced_paths:
            self._announced_paths.add(record.pathname)
            _print(f"forebay: not shipping what {record.pathname} logs on a thread that serves the sink")
        return True

    def _skip(self, record: logging.LogRecord) -> None:
        """Having any handler at all turns off `logging.lastResort`, so the first `BatchingHandler` prints."""
        if record.levelno < logging.WARNING:
            return
        handlers = [each for each in _handlers_of(record) if record.levelno >= each.level]
        if self not in handlers or (
            self is handlers[0] and all(isinstance(each, BatchingHandler) for each in handlers)
        ):
            _print(_stderr_format.format(record))

    def _print_instead(self, record: logging.LogRecord, error: Exception) -> None:
        kind = Full if isinstance(error, Full) else type(error)
        if self._reported_error is not kind:
            self._reported_error = kind
            _print(f"forebay: printing log records that cannot be shipped ({public_text(error)})")
        try:
            _print(_stderr_format.format(record))
        except Exception:
            self.handleError(record)


def _open(sink: Sink[Any] | str, table: str | None) -> Sink[Any]:
    if isinstance(sink, str):
        return from_url(sink, table, **({"create": True} if kind_of(sink).creates else {}))
    if table is not None:
        raise ValueError("table goes with a URL, and this sink is not one; leave it out")
    return sink


def _with_defaults(sink: Sink[Any], given: dict[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {"put_timeout": WAIT_SECONDS}
    if given.get("dir") is not None:
        options["overflow"] = "spill"
    if name := SinkTraits.of(sink).name:
        options["name"] = f"log-{name}"
    elif given.get("dir") is None:
        options["name"] = "log"
    options |= given
    if isinstance(options.get("retry"), Mapping):
        options["retry"] = Retry(**options["retry"])
    return options


def _all_open() -> list[BatchingHandler]:
    return [handler for reference in _open_handlers.valuerefs() if (handler := reference()) is not None]


def _handlers_of(record: logging.LogRecord) -> list[logging.Handler]:
    """The handlers of the record's logger and its ancestors. It takes no lock, as `getLogger` would."""
    found = logging.root.manager.loggerDict.get(record.name)
    logger: logging.Logger | None = found if isinstance(found, logging.Logger) else logging.root
    handlers = []
    while logger is not None:
        handlers += [each for each in logger.handlers if not isinstance(each, logging.NullHandler)]
        logger = logger.parent if logger.propagate else None
    return handlers


def _is_reconfiguring() -> bool:
    return bool(logging._lock._is_owned())  # type: ignore[attr-defined]


def _print(line: str) -> None:
    with suppress(Exception):  # there may be no stderr
        sys.stderr.write(f"{line}\n")
        sys.stderr.flush()
