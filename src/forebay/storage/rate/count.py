"""The rule of a shared rate. The script in `in_redis` is the same rule, so change both together.

A count lists what has been `sent`, each entry with the milliseconds for which it still counts. Calls that
stop counting at about the same time share an entry, so the list stays short however high the rate is.

A batcher that is refused joins the list of those `waiting`, and what it needs is kept from all who come after
it. Otherwise a large retry, or a process far from the count, might never get a turn. It loses its place if it
does not ask again in time, so a process that dies holds nothing for long.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from typing import TypedDict

from forebay.model.limits import Rate, RateReply, RateRequest

TIMEOUT = 2.0
"""Seconds to wait for the file's lock, or for Redis."""
STEPS_IN_PERIOD = 100
"""A call may count for one such step longer than it must."""
PLACE_KEPT_MS = 1000
"""How late a waiting batcher may be in asking again."""


class Entry(TypedDict):
    ms: int
    load: list[float]
    """Calls, items and size."""


class Waiting(Entry):
    name: str


class Count(TypedDict):
    at: int
    """The clock, in milliseconds, when the entries were last brought up to date."""
    sent: list[Entry]
    waiting: list[Waiting]


def empty_count() -> Count:
    return {"at": 0, "sent": [], "waiting": []}


def milliseconds(rate: Rate, request: RateRequest) -> tuple[int, int]:
    """How long the call counts, and the length of a step."""
    return math.ceil(1000 * (rate.per + request.margin)), math.ceil(1000 * rate.per / STEPS_IN_PERIOD)


def take(count: Count, rate: Rate, name: str, request: RateRequest, now: int) -> RateReply:
    """Charge `count` with one call of as many items as fit, or else keep a place for the batcher `name`."""
    lasts, step = milliseconds(rate, request)
    _advance(count, now)
    sent, waiting = count["sent"], count["waiting"]
    place = next((index for index, each in enumerate(waiting) if each["name"] == name), len(waiting))
    ahead = [*sent, *waiting[:place]]
    room = [limit - sum(each["load"][kind] for each in ahead) for kind, limit in enumerate(rate.limits)]
    need = [1, request.least, request.size_of(request.least)]

    # A call that is over a limit by itself goes once nothing else counts.
    if ahead and not _fits(need, room):
        wait = step
        for entry in sent:
            wait = entry["ms"]
            room = _added(room, entry["load"])
            if _fits(need, room):
                break
        waiting[place : place + 1] = [{"name": name, "ms": wait + PLACE_KEPT_MS, "load": need}]
        return RateReply(0, wait / 1000)

    fitting = bisect_right(request.totals, room[2]) if request.totals else request.most
    items = max(int(min(fitting, room[1])), request.least)
    _charge(sent, [1, items, request.size_of(items)], lasts, step)
    del waiting[place : place + 1]
    return RateReply(items)


def _advance(count: Count, now: int) -> None:
    """A clock that was set back counts as having stood still, so that it blocks nobody."""
    elapsed, count["at"] = max(now - count["at"], 0), now
    for entry in (*count["sent"], *count["waiting"]):
        entry["ms"] -= elapsed
    count["sent"] = [entry for entry in count["sent"] if entry["ms"] > 0]
    count["waiting"] = [entry for entry in count["waiting"] if entry["ms"] > 0]


def _charge(sent: list[Entry], load: list[float], lasts: int, step: int) -> None:
    """Keep `sent` in order of expiry."""
    index = sum(entry["ms"] < lasts for entry in sent)
    if index < len(sent) and sent[index]["ms"] <= lasts + step:
        sent[index]["load"] = _added(sent[index]["load"], load)
    else:
        sent.insert(index, {"ms": lasts + step, "load": load})


def _fits(load: list[float], room: list[float]) -> bool:
    return all(amount <= free for amount, free in zip(load, room, strict=True))


def _added(first: list[float], second: list[float]) -> list[float]:
    return [a + b for a, b in zip(first, second, strict=True)]
