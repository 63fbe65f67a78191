"""Reads the state as `Stats`. Nothing here changes it."""

from __future__ import annotations

from dataclasses import fields
from itertools import islice
from typing import NamedTuple

from forebay.engine.core.pending.lifecycle import STOPPED
from forebay.engine.core.pending.state import Counters
from forebay.engine.core.pending_batch import PendingBatch
from forebay.engine.core.scheduling.jobs import OpenSink, Send
from forebay.engine.core.scheduling.scheduler import Scheduler
from forebay.engine.core.sending.failure import Failure
from forebay.engine.core.sending.suspects import Search
from forebay.model.stats import Health, Stats

_COPIED = {field.name for field in fields(Counters)} - {"accepted", "triggers", "histograms"}


STALLED_AFTER = 30.0
_WORST_FIRST: tuple[Health, ...] = ("broken", "stalled", "retrying")


def health(scheduler: Scheduler, now: float) -> Health:
    state = scheduler.state
    if state.phase in STOPPED:
        return "closed"
    problems = set(state.problems.values())
    for lane in state.lanes.values():
        problems.update("broken" if each.kind == "broken" else "retrying" for each in lane.failures())
    if is_refusing(scheduler):
        problems.add("broken")
    if longest_call(scheduler, now) >= STALLED_AFTER:
        problems.add("stalled")
    return next((each for each in _WORST_FIRST if each in problems), "ok")


def longest_call(scheduler: Scheduler, now: float) -> float:
    """Seconds for which the oldest call to the sink has been running."""
    began = (began for began, job in scheduler.running.values() if isinstance(job, Send | OpenSink))
    return now - min(began, default=now)


def outage(scheduler: Scheduler) -> BaseException | None:
    """An error that items are waiting out. With `key` there is none, since each key may have its own."""
    lanes = scheduler.state.failing_lanes if scheduler.state.options.key is None else ()
    return next((failure.error for lane in lanes for failure in lane.failures()), None)


def is_clear_outage(scheduler: Scheduler) -> bool:
    """Whether every item waits for a failure that none of them can have caused."""
    state = scheduler.state
    before_any_call = not state.problems.keys().isdisjoint(("open", "rate"))
    return before_any_call or (outage(scheduler) is not None and not state.accumulator.isolated)


def is_refusing(scheduler: Scheduler) -> bool:
    return scheduler.history.refusing and bool(scheduler.state.accumulator.isolated)


def _searches(scheduler: Scheduler) -> list[Search]:
    return [lane.search for lane in scheduler.state.failing_lanes if lane.search]


def suspects(scheduler: Scheduler) -> int:
    return sum(len(each.batch) for search in _searches(scheduler) for each in search.suspects)


class Hold(NamedTuple):
    """What is held as suspects. All but the count are of the lane that has held its suspects longest."""

    items: int
    oldest: list[PendingBatch]
    failure: Failure
    seconds_left: float
    seconds_until_probes: float


def hold(scheduler: Scheduler, now: float) -> Hold | None:
    search = min(_searches(scheduler), key=lambda each: each.oldest.batch.serial, default=None)
    if search is None:
        return None
    oldest = [each.batch for each in islice(search.suspects, 3)]
    seconds_left, seconds_until_probes = search.held_until() - now, search.no_probe_before() - now
    return Hold(suspects(scheduler), oldest, search.oldest.held_for, seconds_left, seconds_until_probes)


def stats(scheduler: Scheduler, now: float, *, accepted: int, disk_bytes: int, worker_alive: bool) -> Stats:
    state, counters = scheduler.state, scheduler.state.counters
    in_flight = sum(map(len, state.in_flight()))
    times = [batch.opened_at for batch in state.oldest_batches()]
    times += [backlog.oldest_time() for backlog in state.backlog.streams()]
    return Stats(
        **{name: getattr(counters, name) for name in _COPIED},
        accepted=accepted,
        retries=scheduler.history.retries,
        splits=scheduler.history.splits,
        batches=counters.triggers.total(),
        pending=state.pending,
        queued=state.held - in_flight,
        in_flight=in_flight,
        on_disk=state.backlog.count,
        disk_bytes=disk_bytes,
        blocked_producers=len(state.producers) + len(state.producers_of_failing_keys),
        oldest_age=now - min(times, default=now),
        triggers=dict(counters.triggers),
        worker_alive=worker_alive,
        last_error=state.last_error,
        error_summary=state.error_summary,
        error_class=state.error_class,
        out_of_order=scheduler.searches.out_of_order,
        suspects=suspects(scheduler),
        refusing=int(is_refusing(scheduler)),
        concurrency_limit=scheduler.concurrency.limit,
        health=health(scheduler, now),
    )
