"""The stats of a channel or an executor. Each numeric field's metadata has its `kind` and `help`."""

from __future__ import annotations

from dataclasses import dataclass

from forebay.model.stats import counter, gauge


@dataclass(frozen=True, slots=True, kw_only=True)
class ChannelStats:
    """One snapshot of a whole channel, the same from every handle."""

    rejected: int = counter("Sends refused at once with Full")
    timed_out: int = counter("Sends refused with PutTimeout")
    dropped: int = counter("Items dropped or overwritten before they were received")

    length: int = gauge("Items that wait to be received")
    reserved: int = gauge("Slots held by permits")
    high_watermark: int = gauge("Most slots ever in use")
    send_wait_max: float = gauge("Longest wait for room, in seconds")
    blocked_senders: int = gauge("Senders that wait for room")
    blocked_receivers: int = gauge("Receivers that wait for an item")
    senders: int = gauge("Open sender handles")
    receivers: int = gauge("Open receiver handles")


@dataclass(frozen=True, slots=True, kw_only=True)
class BroadcastStats(ChannelStats):
    """A broadcast channel's stats. `length` is the backlog of its slowest receiver."""

    lag_events: int = counter("Times a receiver got Lagged")
    missed: int = counter("Items that receivers were told they had missed")


@dataclass(frozen=True, slots=True, kw_only=True)
class ExecutorStats:
    """One snapshot of a `BoundedExecutor` or a `BoundedTaskGroup`."""

    rejected: int = counter("Tasks refused at once with Full")
    timed_out: int = counter("Tasks refused with PutTimeout")
    caller_runs: int = counter("Tasks that their submitter ran")

    length: int = gauge("Tasks that wait for a worker")
    running: int = gauge("Tasks that have a worker")
    high_watermark: int = gauge("Most tasks that ever waited for a worker, or that a task group ran at once")
    send_wait_max: float = gauge("Longest wait for room, in seconds")
    blocked_senders: int = gauge("Submitters that wait for room")
