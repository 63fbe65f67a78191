"""Adding entries to a Redis stream, on redis-py."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from forebay.errors import Broken, SinkError, TooLarge, Unavailable
from forebay.model.batch import Results
from forebay.rows import snapshot
from forebay.sinks import messages
from forebay.sinks.connections import Connections, driver, redact, scrub, split_url

_Entry: TypeAlias = tuple[bytes, tuple[str, int]]

_LEAST_LIMIT = 2**20  # that a server can be given for one value or one call
_ITEMS_PER_BITMAP = 4096
_BUSY = ("BUSY", "CLUSTERDOWN", "LOADING", "MASTERDOWN", "NOREPLICAS", "OOM", "READONLY", "TRYAGAIN")

# A script is not rolled back, so an item's bit is set exactly when its entry is in, wherever this stops.
_ADD = """
local stream, seconds, create = KEYS[1], ARGV[1], ARGV[2] == '1'
if not create and redis.call('EXISTS', stream) == 0 then
    return redis.error_reply('NOSTREAM the stream does not exist; create it, or pass create=True')
end
local ids, failure = {}, nil
for i = 3, #ARGV, 3 do
    local bitmap, bit, id = KEYS[tonumber(ARGV[i])], ARGV[i + 1], false
    if not bitmap or redis.call('SETBIT', bitmap, bit, 1) == 0 then
        id = redis.pcall('XADD', stream, '*', 'data', ARGV[i + 2])
        if type(id) == 'table' then
            if bitmap then redis.call('SETBIT', bitmap, bit, 0) end
            failure = id
            break
        end
    end
    ids[#ids + 1] = id
end
for i = 2, #KEYS do redis.call('EXPIRE', KEYS[i], seconds) end
return failure or ids
"""


class RedisStream:
    """Adds each row to `stream` as an entry with one field, `data`, that holds it as JSON.

    An item's result is its entry's id, or None if it had been added before.

    Args:
        url: As redis-py reads it, with `rediss://` for TLS.
        deduplicate_for: For how many seconds an item is remembered, so that sending it again adds nothing.
            It costs one bit an item, in keys that begin `forebay:{<stream>}:`. None remembers nothing.
        create: Whether the first entry may create the stream, as is usual in Redis.
        timeout: The longest wait to connect, and for each read or write, in seconds.
    """

    snapshot = staticmethod(snapshot)

    def __init__(
        self,
        url: str,
        stream: str,
        *,
        deduplicate_for: float | None = 3600,
        create: bool = True,
        timeout: float = messages.TIMEOUT,
    ) -> None:
        redis = driver("redis", "redis")
        parts = split_url(url)
        if parts.scheme not in ("redis", "rediss"):
            raise ValueError("the URL must begin with redis:// or rediss://")
        if (database := parts.path.strip("/")) and not database.isdecimal():  # redis-py would use 0
            raise ValueError("the URL's path must be a database number, as in redis://host:6379/0")
        if not isinstance(stream, str) or not stream:
            raise ValueError("stream must be the name of a Redis stream")
        if deduplicate_for is not None:
            messages.check_seconds("deduplicate_for", deduplicate_for)
        database = redis.connection.parse_url(url).get("db", 0)
        self.name = f"{redact(url).removesuffix(parts.path)}/{database}/{stream}"
        self._url, self._stream, self._create = url, stream, create
        self._seconds = math.ceil(deduplicate_for or 0)
        self._clients = Connections(partial(open_client, url, messages.check_seconds("timeout", timeout)))

    def __repr__(self) -> str:
        return f"<RedisStream {self.name}>"

    def __call__(self, batch: Sequence[Any]) -> Results:
        batch = messages.as_batch(batch)
        return messages.deliver(zip(batch, messages.identities(batch), strict=True), _pack, self._send)

    def close(self) -> None:
        self._clients.close()

    def _send(self, entries: list[_Entry]) -> list[str | None]:
        keys = {self._stream: 1}
        arguments: list[Any] = [self._seconds, int(self._create)]
        for data, (source, number) in entries:
            block, bit = divmod(number, _ITEMS_PER_BITMAP)
            bitmap = f"forebay:{{{self._stream}}}:{source}:{block}"
            arguments += (keys.setdefault(bitmap, len(keys) + 1) if self._seconds else 0, bit, data)
        errors = driver("redis.exceptions", "redis")
        sent = False
        try:
            with self._clients.borrow() as client:
                _check_size(client, entries, errors)
                sent = True
                return [entry or None for entry in client.eval(_ADD, len(keys), *keys, *arguments)]
        except errors.RedisError as error:
            raise failure_for(error, self.name, self._url, sent) from None


def failure_for(error: Exception, name: str, url: str, sent: bool = False) -> SinkError:
    """What an error of redis-py means. `sent` says that a write was under way."""
    errors = driver("redis.exceptions", "redis")
    # An unknown command is quoted back with its arguments, which are rows or a password.
    text = scrub(error, url).partition(", with args beginning")[0]
    message = f"{name}: {text}"
    if isinstance(error, errors.AuthenticationError):  # which is also a ConnectionError
        return Broken(f"{message}; check the user and password in the URL")
    busy = errors.BusyLoadingError, errors.OutOfMemoryError, errors.ReadOnlyError, errors.TryAgainError
    if isinstance(error, (*busy, errors.ClusterDownError)) or text.startswith(_BUSY):
        return Unavailable(message)
    if isinstance(error, errors.ResponseError) or "CERTIFICATE_VERIFY_FAILED" in text:
        return Broken(message)
    return Unavailable(message, maybe_written=sent)


def _pack(item: tuple[Any, tuple[str, int]]) -> _Entry:
    return messages.encode(item[0]), item[1]


def _check_size(client: Any, entries: list[_Entry], errors: Any) -> None:
    """Past its limits Redis just hangs up, which would look like an outage for ever."""
    sizes = [len(data) for data, _ in entries]
    total = sum(sizes) + 100 * len(sizes)  # with room for each entry's other arguments
    if total < _LEAST_LIMIT:
        return
    for setting, usual, size in [
        ("proto-max-bulk-len", 2**29, max(sizes)),
        ("client-query-buffer-limit", 2**30, total),
    ]:
        limit = usual
        with suppress(errors.ResponseError):  # hosted servers forbid CONFIG
            limit = int(client.config_get(setting).get(setting, usual))
        if size > limit:
            raise TooLarge(f"{size} bytes is over the server's {setting} of {limit}")


def open_client(url: str, timeout: float, *, decode_responses: bool = True) -> Any:
    """One connection, already open, that never retries by itself."""
    redis = driver("redis", "redis")
    try:
        return redis.Redis.from_url(
            url,
            single_connection_client=True,  # so it connects now, when a failure surely wrote nothing
            retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0),
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            decode_responses=decode_responses,
        )
    except TypeError as error:
        raise Broken(f"the URL's query has an option that redis-py does not know: {error}") from None
