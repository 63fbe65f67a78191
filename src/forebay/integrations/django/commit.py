"""A put that waits for the caller's transaction."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from django.db import transaction

from forebay.async_batcher import AsyncBatcher
from forebay.batcher import Batcher
from forebay.errors import Closed, Full
from forebay.integrations.backpressure import AFTER_COMMIT
from forebay.rows import deep_copy
from forebay.sinks.sql.django.sink import DjangoModel

schedule: Callable[[Callable[[], None], str | None], None] = transaction.on_commit
"""`forebay.testing` replaces this, since a test's transaction never commits."""


def put_on_commit(batcher: Batcher[Any] | AsyncBatcher[Any], item: Any, *, using: str | None = None) -> None:
    """Put `item` once the current transaction commits, and never if it, or its savepoint, is rolled back.

    Outside a transaction it puts at once. The item is copied now, if the batcher copies its items. An
    `AsyncBatcher` does not wait for room, since this is not a coroutine.

    Args:
        using: The alias of the database whose transaction to wait for.

    Raises:
        Full, Closed: As for `put`. In a transaction, they are raised where it ends, after the commit.
    """
    if not isinstance(batcher, Batcher | AsyncBatcher):
        raise TypeError(f"a {type(batcher).__name__} is not a batcher; write put_on_commit(batcher, item)")
    put = batcher.put if isinstance(batcher, Batcher) else batcher.put_nowait
    if not transaction.get_connection(using).in_atomic_block:
        put(item)
        return
    if (snapshot := batcher.options.snapshot) is not None:
        # DjangoModel's snapshot is safe to apply again at the put. It is applied now, so that an item that it
        # refuses rolls the transaction back.
        is_models = isinstance(getattr(snapshot, "__self__", None), DjangoModel)
        item = snapshot(item) if is_models else deep_copy(item)
    schedule(partial(_put_after_commit, put, item), using)


def _put_after_commit(put: Callable[[Any], None], item: Any) -> None:
    try:
        put(item)
    except (Full, Closed) as refusal:
        refusal.add_note(AFTER_COMMIT)
        raise
