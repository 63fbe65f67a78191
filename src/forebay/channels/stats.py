"""Figures of a channel or an executor. Each numeric field's metadata has its `kind` and `help`."""

from __future__ import annotations

from dataclasses import dataclass, field


def _counter(help: str) -> int:
    return field(default=0, metadata={"kind": "counter", "help": help})


def _gauge(help: str) -> int:
    return field(default=0, metadata={"kind": "gauge", "help": help})


@dataclass(frozen=True, slots=True, kw_only=True)
class ChannelStats:
    """One snapshot of a whole channel, the same from every handle."""

    rejected: int = _counter("Sends refused at once with Full")
    timed_out: int = _counter("Sends refused with PutTimeout")
    dropped: int = _counter("Items dropped or overwritten before they were received")

    length: int = _gauge("Items that wait to be received")
    reserved: int = _gauge("Places held by permits")
    high_watermark: int = _gauge("Most places ever in use")
    send_wait_max: float = _gauge("Longest wait for room, in seconds")
    blocked_senders: int = _gauge("Senders that wait for room")
    blocked_receivers: int = _gauge("Receivers that wait for an item")
    senders: int = _gauge("Open sender handles")
    receivers: int = _gauge("Open receiver handles")


@dataclass(frozen=True, slots=True, kw_only=True)
class BroadcastStats(ChannelStats):
    """A broadcast channel's figures. `length` is the backlog of its slowest receiver."""

    lag_events: int = _counter("Times a receiver got Lagged")
    missed: int = _counter("Items that receivers were told they had missed")


@dataclass(frozen=True, slots=True, kw_only=True)
class ExecutorStats:
    """One snapshot of a `BoundedExecutor` or a `BoundedTaskGroup`."""

    rejected: int = _counter("Tasks refused at once with Full")
    timed_out: int = _counter("Tasks refused with PutTimeout")
    caller_runs: int = _counter("Tasks that their submitter ran")

    length: int = _gauge("Tasks that wait for a worker")
    running: int = _gauge("Tasks that have a worker")
    high_watermark: int = _gauge("Most tasks that ever waited for a worker, or that a task group ran at once")
    send_wait_max: float = _gauge("Longest wait for room, in seconds")
    blocked_senders: int = _gauge("Submitters that wait for room")
