"""The `Files` sink: its URL and options, and what a store's failure means."""

from __future__ import annotations

import errno
import gzip
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from forebay.errors import Broken, SinkError, Unavailable
from forebay.model.batch import Batch, Results
from forebay.model.spelling import spell
from forebay.model.traits import built_in
from forebay.model.url import URL, hide, secrets_in
from forebay.recognition import recognize
from forebay.rows import snapshot
from forebay.sinks import messages
from forebay.sinks.connections import Connections, driver
from forebay.sinks.files.columns import normal_row
from forebay.sinks.files.parquet import ParquetWriter
from forebay.sinks.files.paths import ObjectPaths
from forebay.sinks.files.store import ABANDONED_AFTER, Store
from forebay.sinks.urls import local_path
from forebay.values import check_types

R = TypeVar("R")
Format = Literal["jsonl.gz", "jsonl", "parquet"]


@built_in
class Files:
    """Writes each batch as one object, which appears whole or not at all. A retry overwrites it.

    Unless the batcher is given others, a batch is up to 50,000 rows, and waits for up to a minute.

    Args:
        url: A local folder, or an fsspec URL such as `s3://bucket/events`. Its path may hold `{key}` for the
            batch's key, and `{date}` or such as `{date:%Y/%m/%d/%H}` for the time of the write, in UTC.
            A URL's query may give `format` and `endpoint_url`.
        format: "jsonl.gz" (the default), "jsonl" or "parquet".
        schema: A `pyarrow.Schema`, for Parquet. A row that does not fit it is refused. Without it, the
            schema starts as that of the objects already there, and grows to hold new keys and values.
        types: For Parquet without `schema`, the types of some new columns, as in `{"zip": "text"}`.
        storage_options: For the fsspec file system, such as its credentials.
        timeout: The longest that an upload to an object store may take, in seconds.
    """

    snapshot = staticmethod(snapshot)
    items_cause_server_errors = False
    batch_size = 50_000
    max_wait = 60.0

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        format: Format | None = None,
        schema: Any = None,
        types: Mapping[str, str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float = messages.TIMEOUT,
    ) -> None:
        place = _locate(url)
        self._format = format or place.format or "jsonl.gz"
        if self._format not in get_args(Format) or place.format not in (None, self._format):
            raise ValueError('format must be "jsonl.gz", "jsonl" or "parquet", and be given only once')
        if schema is not None and self._format != "parquet":
            raise ValueError('schema is for format="parquet"; leave it out')
        if types and (schema is not None or self._format != "parquet"):
            raise ValueError(f"{spell('types=')} is for Parquet that has no schema; leave it out")
        self.name = place.name
        self.path = place.folder.partition("{")[0] if place.protocol == "file" else None
        self._paths = ObjectPaths(place.folder, self._format)
        self._parquet: ParquetWriter | None = None
        if self._format == "parquet":
            parquet = self._parquet = ParquetWriter(self._paths, schema, check_types(types))
            self.column_types = partial(self._using_store, parquet.column_types)
            self.expect_columns, self.list_widenings = parquet.examples.update, parquet.widenings.copy
            self.makes_columns = schema is None
        options = place.options | dict(storage_options or {})
        self._secrets = [*place.secrets, *secrets_in(options)]
        connect = partial(Store, place.protocol, options, messages.check_timeout(timeout))
        self._stores = Connections(connect, disconnect=_leave_open, reusable=_is_reusable)
        self._next_sweep = time.monotonic()

    def __repr__(self) -> str:
        return f"<Files {self.name}>"

    def __call__(self, batch: Sequence[Any]) -> Results:
        pack = normal_row if self._parquet else messages.encode
        return messages.deliver(batch, pack, partial(self._write, messages.as_batch(batch)))

    def close(self) -> None:
        self._stores.close()

    def _write(self, batch: Batch[Any], packed: list[Any]) -> Sequence[Any]:
        return self._using_store(partial(self._put, self._paths.of(batch), packed))

    def _put(self, path: str, packed: list[Any], store: Store) -> Sequence[Any]:
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + ABANDONED_AFTER
            store.sweep(*self._paths.pattern())
        if self._parquet:
            return [refusal or path for refusal in self._parquet.write(store, path, packed)]
        data = b"\n".join(packed) + b"\n"
        store.put(path, data if self._format == "jsonl" else gzip.compress(data, 6, mtime=0))
        return [path] * len(packed)

    def _using_store(self, work: Callable[[Store], R]) -> R:
        try:
            with self._stores.borrow() as store:
                return work(store)
        except SinkError:
            raise
        except Exception as error:
            failure = self._failure(error)
        raise failure  # outside `except`, so that the driver's error is not chained

    def _failure(self, error: Exception) -> SinkError:
        """Never a refusal or a `ServerError`: no row is at fault, and a split would multiply the objects."""
        meaning = _meaning(error)
        code = getattr(meaning, "code", None) or errno.errorcode.get(getattr(error, "errno", 0))
        message = f"cannot write to {self.name} ({', '.join(filter(None, [type(error).__name__, code]))})"
        detail = hide(error, self._secrets)
        if isinstance(meaning, Unavailable):
            return Unavailable(message, meaning.retry_after, meaning.maybe_written, code=code, detail=detail)
        remedy = "check the bucket or folder, the credentials and their permissions"
        return Broken(f"{message}; {remedy}", code=code, detail=detail)


class _Place(NamedTuple):
    """What a URL or a path says."""

    name: str
    protocol: str
    folder: str
    """As the file system spells it."""
    options: dict[str, Any]
    format: str | None
    secrets: list[str]


def _locate(url: str | os.PathLike[str]) -> _Place:
    fsspec = driver("fsspec", "files")
    if not isinstance(url, str | os.PathLike) or not (url := os.fspath(url)):
        raise ValueError("the URL must be a folder's path, or such as s3://bucket/events")
    if "://" not in url:
        return _local(url, None)
    parts, base = URL(url), url.partition("?")[0]
    options = parts.options()
    format = options.pop("format", None)
    if options.keys() - ({"endpoint_url"} if parts.scheme not in ("file", "files") else set()):
        raise ValueError("the URL has an unknown parameter; it may give format, and a store's endpoint_url")
    if parts.scheme in ("file", "files"):
        return _local(local_path(parts.scheme, base), format)
    if parts.scheme.startswith("http") or "::" in parts.server or not (parts.hosts or parts.path.strip("/")):
        raise ValueError("the URL must name one store and a folder in it, as s3://bucket/events does")
    if parts.scheme in ("s3", "s3a"):
        driver("s3fs", "s3")
        if "@" in parts.netloc:
            raise ValueError("an s3:// URL holds no login; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    kind = fsspec.get_filesystem_class(parts.scheme)
    name = URL(base + "".join(f"?{key}={value}" for key, value in options.items()), strict=False).name()
    options = kind._get_kwargs_from_urls(base) | options  # the two methods by which fsspec reads a URL
    return _Place(name, parts.scheme, kind._strip_protocol(base), options, format, parts.secrets)


def _local(path: str, format: str | None) -> _Place:
    here = os.getcwd().replace("{", "{{").replace("}", "}}")  # only `path` is a template
    folder = os.path.normpath(os.path.join(here, os.path.expanduser(path)))
    return _Place(f"files:///{folder}", "file", folder, {}, format, [])


def _meaning(error: BaseException) -> SinkError | None:
    """s3fs turns each reply into an `OSError`, whose cause has the status."""
    return recognize(error.__cause__ or error) or recognize(error)


def _leave_open(store: Store) -> None:
    """An fsspec file system has no `close`. It ends its session when it is collected."""


def _is_reusable(store: Store, error: BaseException) -> bool:
    """An object store's client reconnects by itself, but only a new one reads its credentials afresh."""
    return store.is_object_store and isinstance(_meaning(error), Unavailable)
