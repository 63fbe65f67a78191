"""Channels that cross threads and event loops. Each constructor gives `(sender, receiver)`.

A method that waits (`send`, `recv`) has an awaitable twin (`asend`, `arecv`) and a `_nowait` form.
"""

from forebay.channels.fanout import BroadcastReceiver, BroadcastSender, broadcast
from forebay.channels.latest import WatchReceiver, WatchSender, watch
from forebay.channels.queues import Permit, Receiver, Sender, bounded, unbounded
from forebay.channels.single import OneshotReceiver, OneshotSender, oneshot
from forebay.channels.stats import BroadcastStats, ChannelStats, ExecutorStats
from forebay.errors import Closed, Empty, Full, Lagged, PutTimeout

__all__ = [
    "BroadcastReceiver",
    "BroadcastSender",
    "BroadcastStats",
    "ChannelStats",
    "Closed",
    "Empty",
    "ExecutorStats",
    "Full",
    "Lagged",
    "OneshotReceiver",
    "OneshotSender",
    "Permit",
    "PutTimeout",
    "Receiver",
    "Sender",
    "WatchReceiver",
    "WatchSender",
    "bounded",
    "broadcast",
    "oneshot",
    "unbounded",
    "watch",
]
