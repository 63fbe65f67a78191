"""Batch your writes. Account for every item."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forebay.async_batcher import AsyncBatcher
    from forebay.batched_calls import AsyncBatched, Batched, batched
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
    from forebay.model.limits import Rate, Retry
    from forebay.model.parcel import Parcel, Unreadable
    from forebay.model.stats import Stats
    from forebay.model.traits import SinkTraits
    from forebay.waiting.receipt import Receipt

__all__ = [
    "AsyncBatched",
    "AsyncBatcher",
    "BadItem",
    "Batch",
    "Batched",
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
    "Rate",
    "Receipt",
    "Rejected",
    "Results",
    "Retry",
    "Sink",
    "SinkTraits",
    "Span",
    "Stats",
    "StillPending",
    "StorageError",
    "TooLarge",
    "Unavailable",
    "Unreadable",
    "Unwritten",
    "batched",
]

# Names are loaded on first use, so that the command can handle Ctrl-C before its slow imports begin.
_MODULES = (
    "errors",
    "model.batch",
    "model.dead_letter",
    "model.limits",
    "model.parcel",
    "model.stats",
    "model.traits",
    "async_batcher",
    "batcher",
    "batched_calls",
    "channels.executor",
    "channels.task_group",
    "dead_letters",
    "waiting.receipt",
)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # or a misspelt name would pass a type check

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for module in _MODULES:
            found = vars(import_module(f"{__name__}.{module}"))
            globals().update({each: found[each] for each in __all__ if each in found})
        return globals()[name]
