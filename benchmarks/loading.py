"""What the benchmarks of databases share: the rows, and the ways to hand them to a writer."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from forebay import Batcher

COMMIT_EVERY = 5_000
"""How many rows a peer commits at a time. It is the SQL sinks' default `batch_size`."""

PUT, PUT_MANY = "put", "put_many of a list"
QUEUE_OF_ROWS, QUEUE_OF_LISTS = "queue.Queue of rows, and a thread", "queue.Queue of lists, and a thread"

Row = dict[str, Any]
Rows = list[Row]
Loop = Callable[[Iterable[Iterable[Row]]], None]
"""A bare loop. It connects, and commits each batch that it is given."""

in_column_order = itemgetter("id", "account", "kind", "amount", "at")


def events(count: int) -> Rows:
    return [
        {"id": n, "account": f"account-{n % 1000}", "kind": "click", "amount": n * 0.25, "at": 1.7e9 + n}
        for n in range(count)
    ]


def put(make_sink: Callable[[], Any], rows: Rows) -> None:
    with Batcher(make_sink()) as batcher:
        for row in rows:
            batcher.put(row)


def put_many(make_sink: Callable[[], Any], rows: Rows) -> None:
    with Batcher(make_sink()) as batcher:
        batcher.put_many(rows)


def bare(loop: Loop, rows: Rows) -> None:
    loop(_chunks(rows))


def queue_of_rows(loop: Loop, rows: Rows) -> None:
    """The thread sends each row as it arrives, and has no deadline for a batch. Both make it faster."""

    def batches(taken: Iterator[Row]) -> None:
        loop(chain([first], islice(taken, COMMIT_EVERY - 1)) for first in taken)

    _through_a_queue(batches, rows, capacity=2 * COMMIT_EVERY)


def queue_of_lists(loop: Loop, rows: Rows) -> None:
    _through_a_queue(loop, _chunks(rows), capacity=2)


def _through_a_queue(consume: Callable[[Iterator[Any]], None], items: Iterable[Any], capacity: int) -> None:
    pending: queue.Queue[Any] = queue.Queue(capacity)
    thread = threading.Thread(target=consume, args=[iter(pending.get, None)])
    thread.start()
    for item in items:
        pending.put(item)
    pending.put(None)
    thread.join()


def _chunks(rows: Rows) -> Iterator[Rows]:
    return (rows[first : first + COMMIT_EVERY] for first in range(0, len(rows), COMMIT_EVERY))
