"""The steps of a Redis reader that must be atomic, or that would cost a round trip for every entry.

Each takes the stream as its key, and the group, the consumer and the group's mark as its first arguments.
Redis gives a stream no identity, so the mark is one: an idle consumer with a random name. It is replicated
with the group and goes when the stream does, which no key beside the stream would.
"""

MARK_PREFIX = "forebay-id-"
WORKER_PREFIX = "forebay-worker-"

_PRELUDE = f"""
local stream, group, me, mark = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local function record(flat)
    local fields = {{}}
    for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
    return fields
end
local function records(...)
    local found = {{}}
    for i, flat in ipairs(redis.call('XINFO', ...)) do found[i] = record(flat) end
    return found
end
-- At maxmemory, Redis lets a script go on if its first write needs no memory. This one changes nothing.
local function allow_at_maxmemory() redis.call('XACK', stream, group, '0-0') end
local function begins(text, prefix) return text:sub(1, #prefix) == prefix end
local function find_consumers()
    local found, known = nil, false
    for _, consumer in ipairs(records('CONSUMERS', stream, group)) do
        if begins(consumer.name, '{MARK_PREFIX}') then found = consumer.name end
        known = known or consumer.name == me
    end
    return found, known
end
"""

# Our own consumer shows that this is still the group we joined, even if someone has tidied the mark away.
_SAME_GROUP = """
local found, known = find_consumers()
if known and not found then
    allow_at_maxmemory()
    redis.call('XGROUP', 'CREATECONSUMER', stream, group, mark)
elseif found ~= mark then
    return redis.error_reply('NOGROUP the group has been replaced')
end
"""

# An entry with one field, `data`, holds a message. Any other is sent on as a JSON object of its fields.
_ENTRIES = """
local count, bytes, out = tonumber(ARGV[4]), tonumber(ARGV[5]), {}
local function add(id, fields)
    local payload = fields and fields[2] or false
    if fields and (#fields ~= 2 or fields[1] ~= 'data') then
        local parts = {}
        for i = 1, #fields, 2 do
            parts[#parts + 1] = cjson.encode(fields[i]) .. ':' .. cjson.encode(fields[i + 1])
        end
        payload = '{' .. table.concat(parts, ',') .. '}'
    end
    out[#out + 1] = id
    out[#out + 1] = payload
    count, bytes = count - 1, bytes - (payload and #payload or 0)
end
local function oldest() return redis.call('XPENDING', stream, group)[2] end
"""

JOIN = f"""{_PRELUDE}
allow_at_maxmemory()
local made = redis.pcall('XGROUP', 'CREATE', stream, group, '0', 'MKSTREAM')
if made.err and not begins(made.err, 'BUSYGROUP') then return made end
mark = find_consumers() or mark
redis.call('XGROUP', 'CREATECONSUMER', stream, group, mark)
redis.call('XGROUP', 'CREATECONSUMER', stream, group, me)
return mark
"""
"""Gives the group's mark, which is the one offered if it had none."""

# Redis 7 counts a stream's entries and those that a group has read. If all that the group has read are gone,
# any more that are gone were trimmed unread. The group's count is then corrected, so they are reported once.
_LOST = """
local function group_info()
    for _, each in ipairs(records('GROUPS', stream)) do
        if each.name == group then return each end
    end
end
local function trimmed_unread()
    local info = group_info()
    local last, read = info['last-delivered-id'], info['entries-read']
    if not read or redis.call('XRANGE', stream, '-', last, 'COUNT', 1)[1] then return 0 end
    local whole = record(redis.call('XINFO', 'STREAM', stream))
    local gone = whole['entries-added'] - whole.length
    if gone <= read then return 0 end
    redis.call('XGROUP', 'SETID', stream, group, last, 'ENTRIESREAD', gone)
    return gone - read
end
"""

READ = f"""{_PRELUDE}{_SAME_GROUP}{_ENTRIES}{_LOST}
local allowed, lost = pcall(trimmed_unread)
while count > 0 and bytes > 0 do
    local step = math.min(count, #out == 0 and 1 or 16)
    local reply = redis.call('XREADGROUP', 'GROUP', group, me, 'COUNT', step, 'STREAMS', stream, '>')
    if not reply then break end
    for _, entry in ipairs(reply[1][2]) do add(entry[1], entry[2]) end
end
return {{oldest(), group_info()['last-delivered-id'], out, allowed and lost or 0}}
"""
"""Takes a count and a size. Gives the oldest pending id, the last one delivered, ids with payloads, and how
many entries were lost."""

# Claiming an entry that has been trimmed would strike it off the pending list with no dead letter.
CLAIM = f"""{_PRELUDE}{_SAME_GROUP}{_ENTRIES}
local cursor = false
for _, pending in ipairs(redis.call('XPENDING', stream, group, 'IDLE', ARGV[6], ARGV[7], '+', count)) do
    local id = pending[1]
    local entry = redis.call('XRANGE', stream, id, id)[1]
    if entry then redis.call('XCLAIM', stream, group, me, 0, id, 'JUSTID') end
    add(id, entry and entry[2])
    if count == 0 or bytes <= 0 then cursor = '(' .. id break end
end
for _, consumer in ipairs(records('CONSUMERS', stream, group)) do
    if begins(consumer.name, '{WORKER_PREFIX}') and consumer.name ~= me and consumer.pending == 0
        and consumer.idle > 10 * ARGV[6] then
        redis.call('XGROUP', 'DELCONSUMER', stream, group, consumer.name)
    end
end
return {{oldest(), cursor, out}}
"""
"""As `READ`, for entries idle for so many milliseconds, from a cursor. The next cursor comes second."""

ACKNOWLEDGE = f"""{_PRELUDE}{_SAME_GROUP}
local ids = {{}}
for id in ARGV[4]:gmatch('%S+') do ids[#ids + 1] = id end
for i = 1, #ids, 1000 do redis.call('XACK', stream, group, unpack(ids, i, math.min(i + 999, #ids))) end
"""
"""Takes ids, joined by spaces."""

SET_IDLE = f"""{_PRELUDE}{_SAME_GROUP}
for id in ARGV[4]:gmatch('%S+') do
    local ours = redis.call('XPENDING', stream, group, id, id, 1, me)[1]
    if ours and redis.call('XRANGE', stream, id, id)[1] then
        redis.call('XCLAIM', stream, group, me, 0, id, 'IDLE', ARGV[5], 'JUSTID')
    end
end
"""
"""Takes ids and milliseconds. Those that are still ours are made to look that idle."""

LEAVE = f"""{_PRELUDE}{_SAME_GROUP}
if not redis.call('XPENDING', stream, group, '-', '+', 1, me)[1] then
    redis.call('XGROUP', 'DELCONSUMER', stream, group, me)
end
"""
"""Deleting a consumer discards its pending entries, so one that has any is left for `CLAIM` to tidy."""
