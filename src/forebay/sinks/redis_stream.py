"""Adding entries to a Redis stream, on redis-py."""

from __future__ import annotations

import binascii
import itertools
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from forebay.errors import Broken, SinkError, TooLarge, Unavailable
from forebay.model.batch import Results
from forebay.model.spelling import spell
from forebay.model.traits import built_in
from forebay.model.url import URL
from forebay.rows import snapshot
from forebay.sinks import messages
from forebay.sinks.connections import Connections, driver

_Entry: TypeAlias = tuple[bytes, tuple[str, int]]

_LEAST_LIMIT = 2**20  # the lowest limit that a server can have on one value or one call
_ITEMS_PER_BITMAP = 4096
_BUSY = ("BUSY", "CLUSTERDOWN", "LOADING", "MASTERDOWN", "NOREPLICAS", "OOM", "READONLY", "TRYAGAIN")
_CLUSTER_SLOTS = 16384

# KEYS are the stream and, if items are remembered, an index of deadlines and then the bitmaps. None has a
# TTL, since a volatile-* eviction policy would take it first. Each call deletes the bitmaps that are due.
# A script is not rolled back, so an item's bit is set exactly when its entry is in, wherever this stops.
_ADD = """
local stream, deadlines, seconds, create = KEYS[1], KEYS[2], ARGV[1], ARGV[2] == '1'
if not create and redis.call('EXISTS', stream) == 0 then return redis.error_reply('NOSTREAM missing') end
local now = deadlines and tonumber(redis.call('TIME')[1])
for i = 3, #KEYS do
    local deadline = tonumber(redis.call('ZSCORE', deadlines, KEYS[i]))
    if deadline and deadline < now then redis.call('DEL', KEYS[i]) end
    redis.call('ZADD', deadlines, now + seconds, KEYS[i])
    redis.call('PERSIST', KEYS[i])
end
if deadlines then
    for _, due in ipairs(redis.call('ZRANGEBYSCORE', deadlines, 0, now - 1, 'LIMIT', 0, 1000 + #KEYS)) do
        redis.call('DEL', due)
        redis.call('ZREM', deadlines, due)
    end
end
local ids = {}
for i = 3, #ARGV, 3 do
    local bitmap, bit, id = KEYS[tonumber(ARGV[i])], ARGV[i + 1], false
    if not bitmap or redis.call('SETBIT', bitmap, bit, 1) == 0 then
        id = redis.pcall('XADD', stream, '*', 'data', ARGV[i + 2])
        if type(id) == 'table' then
            if bitmap then redis.call('SETBIT', bitmap, bit, 0) end
            return id
        end
    end
    ids[#ids + 1] = id
end
return ids
"""


@built_in
class RedisStream:
    """Adds each row to `stream` as an entry with one field, `data`, that holds it as JSON.

    An item's result is its entry's id, or None if it had been added before.

    Args:
        url: As redis-py reads it, with `rediss://` for TLS.
        deduplicate_for: For how many seconds an item is remembered, so that sending it again adds nothing.
            It costs one bit an item, in keys that begin `forebay:{`. None remembers nothing.
        create: Whether the first entry may create the stream, as is usual in Redis.
        timeout: The longest wait to connect, and for each read or write, in seconds.
    """

    snapshot = staticmethod(snapshot)
    items_cause_server_errors = False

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
        parts = URL(url)
        if parts.scheme not in ("redis", "rediss"):
            raise ValueError("the URL must begin with redis:// or rediss://")
        if (database := parts.path.strip("/")) and not database.isdecimal():  # redis-py would use 0
            raise ValueError("the URL's path must be a database number, as in redis://host:6379/0")
        if not isinstance(stream, str) or not stream:
            raise ValueError("stream must be the name of a Redis stream")
        if deduplicate_for is not None:
            messages.check_timeout(deduplicate_for, "deduplicate_for")
        database = redis.connection.parse_url(url).get("db", 0)
        self.name = f"{parts.server}/{database}/{stream}"
        self._url, self._stream, self._create = url, stream, create
        self._prefix = _key_prefix(stream)
        self._seconds = math.ceil(deduplicate_for or 0)
        self._clients = Connections(partial(open_client, url, messages.check_timeout(timeout)))

    def __repr__(self) -> str:
        return f"<RedisStream {self.name}>"

    def __call__(self, batch: Sequence[Any]) -> Results:
        batch = messages.as_batch(batch)
        return messages.deliver(zip(batch, messages.identities(batch), strict=True), _pack, self._send)

    def close(self) -> None:
        self._clients.close()

    def _send(self, entries: list[_Entry]) -> list[str | None]:
        keys = {self._stream: 1, f"{self._prefix}deadlines": 2} if self._seconds else {self._stream: 1}
        arguments: list[Any] = [self._seconds, int(self._create)]
        for data, (source, number) in entries:
            block, bit = divmod(number, _ITEMS_PER_BITMAP)
            bitmap = f"{self._prefix}{source}:{block}"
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
    detail = URL(url).scrub(error).partition(", with args beginning")[0]
    # The driver strips the codes that it has a class for.
    word = re.match(r"[A-Z]{3,12}\b", detail) if isinstance(error, errors.ResponseError) else None
    code = word[0] if word else type(error).__name__
    remedies = {
        "NOSTREAM": f"; the stream does not exist: create it, or pass {spell('create=True')}",
        "WRONGTYPE": "; the key is not a stream",
    }
    message = f"{name}: {code}{remedies.get(code, '')}"
    if isinstance(error, errors.AuthenticationError):  # which is also a ConnectionError
        return Broken(f"{message}; check the user and password in the URL", code=code, detail=detail)
    if "CERTIFICATE_VERIFY_FAILED" in detail:
        return Broken(f"{name}: its TLS certificate is not trusted, or is for another host", detail=detail)
    busy = errors.BusyLoadingError, errors.OutOfMemoryError, errors.ReadOnlyError, errors.TryAgainError
    if isinstance(error, (*busy, errors.ClusterDownError)) or code.startswith(_BUSY):
        return Unavailable(message, code=code, detail=detail)
    if isinstance(error, errors.ResponseError):
        return Broken(message, code=code, detail=detail)
    return Unavailable(message, maybe_written=sent, code=code, detail=detail)


def _key_prefix(stream: str) -> str:
    """Begins the keys that remember items. A clustered server needs them in the stream's hash slot."""
    if "}" not in stream:
        return f"forebay:{{{stream}}}:"
    own_tag = re.match(r"[^{]*\{([^}]+)\}", stream)
    slot = _slot(own_tag[1] if own_tag else stream)
    # A hash tag cannot hold a brace, as a name can. So the tag is the first number with the stream's slot.
    tag = next(number for number in itertools.count() if _slot(str(number)) == slot)
    return f"forebay:{{{tag}}}{stream}:"


def _slot(tag: str) -> int:
    return binascii.crc_hqx(tag.encode(), 0) % _CLUSTER_SLOTS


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
    # Before version 6, redis-py takes a trusted certificate of any host. The URL can still override this.
    tls = {"ssl_check_hostname": True} if url.startswith("rediss") and "ssl_cert_reqs=none" not in url else {}
    try:
        return redis.Redis.from_url(
            url,
            single_connection_client=True,  # so it connects now, when a failure surely wrote nothing
            retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0),
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            decode_responses=decode_responses,
            **tls,
        )
    except TypeError as error:
        message = "the URL's query has an option that redis-py does not know; for TLS, use rediss://"
        raise Broken(message, detail=URL(url).scrub(error)) from None
