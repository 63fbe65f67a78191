"""Batch your writes. Account for every item."""

from forebay.async_batcher import AsyncBatcher
from forebay.batch import Batch, Results, Sink, Span
from forebay.batcher import Batcher
from forebay.dead_letters import DeadLetters
from forebay.errors import (
    BadItem,
    Broken,
    Closed,
    Empty,
    ForebayError,
    Full,
    Lagged,
    PutTimeout,
    Rejected,
    StillPending,
    StorageError,
    TooLarge,
    Unavailable,
    Unwritten,
)
from forebay.executor import BoundedExecutor
from forebay.letter import DeadLetter
from forebay.options import Retry
from forebay.parcel import Parcel, Unreadable
from forebay.receipt import Receipt
from forebay.stats import Stats
from forebay.task_group import BoundedTaskGroup

__all__ = [
    "AsyncBatcher",
    "BadItem",
    "Batch",
    "Batcher",
    "BoundedExecutor",
    "BoundedTaskGroup",
    "Broken",
    "Closed",
    "DeadLetter",
    "DeadLetters",
    "Empty",
    "ForebayError",
    "Full",
    "Lagged",
    "Parcel",
    "PutTimeout",
    "Receipt",
    "Rejected",
    "Results",
    "Retry",
    "Sink",
    "Span",
    "Stats",
    "StillPending",
    "StorageError",
    "TooLarge",
    "Unavailable",
    "Unreadable",
    "Unwritten",
]
