"""Reads the state as `Stats`. Nothing here changes it."""

from __future__ import annotations

from dataclasses import fields

from forebay.engine.core.lifecycle import STOPPED
from forebay.engine.core.scheduler import Scheduler
from forebay.engine.core.state import Counters
from forebay.model.stats import Health, Stats

_COPIED = {field.name for field in fields(Counters)} - {"accepted", "triggers", "histograms"}


def health(scheduler: Scheduler) -> Health:
    state = scheduler.state
    if state.phase in STOPPED:
        return "closed"
    problems = {*state.problems.values(), *(delivery.trouble for delivery in state.deliveries)}
    return "broken" if "broken" in problems else "retrying" if "retrying" in problems else "ok"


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
        blocked_producers=len(state.producers),
        oldest_age=now - min(times, default=now),
        triggers=dict(counters.triggers),
        worker_alive=worker_alive,
        last_error=state.last_error,
        health=health(scheduler),
    )
