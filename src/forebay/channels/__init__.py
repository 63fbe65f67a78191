"""Channels that cross threads and event loops. Each constructor gives `(sender, receiver)`.

A method that waits (`send`, `recv`) has an awaitable twin (`asend`, `arecv`) and a `_nowait` form.
"""

from forebay.channels.broadcast_channel import BroadcastReceiver, BroadcastSender, broadcast
from forebay.channels.oneshot_channel import OneshotReceiver, OneshotSender, oneshot
from forebay.channels.queues import Permit, Receiver, Sender, bounded, unbounded
from forebay.channels.stats import BroadcastStats, ChannelStats, ExecutorStats
from forebay.channels.watch_channel import WatchReceiver, WatchSender, watch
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
