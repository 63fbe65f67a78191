"""Batch your writes. Account for every item."""

from forebay.async_batcher import AsyncBatcher
from forebay.batcher import Batcher
from forebay.channels.executor import BoundedExecutor
from forebay.channels.task_group import BoundedTaskGroup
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
from forebay.model.batch import Batch, Results, Sink, Span
from forebay.model.dead_letter import DeadLetter
from forebay.model.options import Retry
from forebay.model.parcel import Parcel, Unreadable
from forebay.model.stats import Stats
from forebay.waiting.receipt import Receipt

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
