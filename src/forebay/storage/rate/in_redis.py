"""A shared rate's count in Redis, for processes on any machine. Only the server's clock is read."""

from __future__ import annotations

import json
import os

from forebay.errors import Broken, Unavailable
from forebay.model.limits import Rate, RateReply, RateRequest, split_redis_url
from forebay.model.url import URL
from forebay.storage.rate.count import PLACE_KEPT_MS, TIMEOUT, milliseconds

KEY_PREFIX = "forebay:rate:"

# `count.take`, step for step. It runs in the server, so a request is one round trip and never has to retry.
SCRIPT = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local request = cjson.decode(ARGV[1])
local count = cjson.decode(redis.call('GET', KEYS[1]) or '{"at":0,"sent":[],"waiting":[]}')

local function advanced(entries)
    local left = {}
    for _, entry in ipairs(entries) do
        entry.ms = entry.ms - math.max(now - count.at, 0)
        if entry.ms > 0 then table.insert(left, entry) end
    end
    return left
end
local function add(to, load, sign)
    for kind = 1, 3 do to[kind] = to[kind] + sign * load[kind] end
end
local function fits(load, room)
    return load[1] <= room[1] and load[2] <= room[2] and load[3] <= room[3]
end
local function size_of(items)
    return request.totals[items] or 0
end

local sent, waiting = advanced(count.sent), advanced(count.waiting)
local room, place = {}, 1
for kind = 1, 3 do room[kind] = tonumber(request.limits[kind]) or math.huge end
for _, entry in ipairs(sent) do add(room, entry.load, -1) end
while waiting[place] and waiting[place].name ~= request.name do
    add(room, waiting[place].load, -1)
    place = place + 1
end
local need, items, wait = {1, request.least, size_of(request.least)}, 0, 0

if (#sent > 0 or place > 1) and not fits(need, room) then
    wait = request.step
    for _, entry in ipairs(sent) do
        wait = entry.ms
        add(room, entry.load, 1)
        if fits(need, room) then break end
    end
    waiting[place] = {name = request.name, ms = wait + request.place_kept, load = need}
else
    items = request.least
    while items < request.most and fits({0, items + 1, size_of(items + 1)}, room) do items = items + 1 end
    local load, index = {1, items, size_of(items)}, 1
    while sent[index] and sent[index].ms < request.lasts do index = index + 1 end
    if sent[index] and sent[index].ms <= request.lasts + request.step then
        add(sent[index].load, load, 1)
    else
        table.insert(sent, index, {ms = request.lasts + request.step, load = load})
    end
    if waiting[place] then table.remove(waiting, place) end
end

local expiry = (#sent > 0 and sent[#sent].ms or request.step) + request.place_kept
redis.call('SET', KEYS[1], cjson.encode({at = now, sent = sent, waiting = waiting}), 'PX', expiry)
return {items, wait}
"""


class RedisCount:
    """Owns a client of redis-py, which connects on first use and replaces a connection that has dropped."""

    def __init__(self, rate: Rate) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError as error:
            raise ImportError(
                "a rate that is shared through Redis needs forebay's redis extra: "
                'pip install ".[redis]" in a clone'
            ) from error
        server, key = split_redis_url(str(rate.shared))
        self._rate = rate
        self._url = URL(str(rate.shared))
        self._key = KEY_PREFIX + key
        self._name = os.urandom(8).hex()
        self._needs_mending = (redis.AuthenticationError, redis.exceptions.NoPermissionError, TypeError)
        """A `TypeError` comes of an option in the URL that redis-py does not know."""
        self._client = redis.Redis.from_url(
            server, retry=Retry(NoBackoff(), 0), socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT
        )
        self._script = self._client.register_script(SCRIPT)

    def take(self, request: RateRequest) -> RateReply:
        rate = self._rate
        lasts, step = milliseconds(rate, request)
        arguments = {
            "name": self._name,
            "limits": [rate.calls, rate.items, rate.size],
            "least": request.least,
            "most": request.most,
            "totals": request.totals,
            "lasts": lasts,
            "step": step,
            "place_kept": PLACE_KEPT_MS,
        }
        try:
            items, wait = self._script([self._key], [json.dumps(arguments)])
            return RateReply(items, wait / 1000)
        except Exception as error:
            message = f"cannot use the shared rate {self._url.name()}: {type(error).__name__}"
            # An unknown command is quoted back with its arguments, which may be the password.
            detail = self._url.scrub(error).partition(", with args beginning")[0]
            if isinstance(error, self._needs_mending):
                failure: Exception = Broken(f"{message}; check the URL's login and options", detail=detail)
            else:
                failure = Unavailable(message, detail=detail)
        raise failure  # out here, so that the driver's error is not its context

    def close(self) -> None:
        self._client.close()
