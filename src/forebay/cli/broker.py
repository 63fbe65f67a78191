"""Turns a broker's URL into the SOURCE of `pipe`, or into a home for its dead letters."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from forebay import Batcher, DeadLetter
from forebay.cli.output import CommandError, usage_errors
from forebay.sources import BrokerLetters, Source, from_url
from forebay.sources.brokers.consume import consume_with
from forebay.sources.brokers.decoding import JSONDecoder
from forebay.sources.brokers.urls import is_broker
from forebay.waiting.stuck import Outage


class BrokerReader:
    """Reads a source into `pipe`'s batcher when it is called, until the event is set."""

    def __init__(self, source: Source, decoder: JSONDecoder) -> None:
        self.source, self._decoder = source, decoder

    def __call__(self, batcher: Batcher[Any], stop: threading.Event) -> None:
        name = self.source.name
        if name in (batcher.name, getattr(batcher.options.dead_letters, "name", None)):
            raise CommandError(f"{name} would be both read and written, without end; write to another")
        consume_with(self._decoder, self.source, batcher, stop)

    def remarks(self) -> list[str]:
        """Sentences for the end of the run, on messages that never reached the batcher."""
        counts = {
            "Tombstones skipped": self.source.tombstones,
            "Messages that the broker deleted before they were read": self.source.lost,
        }
        return [f"{what}: {count:,}." for what, count in counts.items() if count]


def open_broker(
    url: str,
    group: str | None,
    transform: Callable[[list[Any]], list[Any]] | None = None,
    exact: bool = False,
) -> BrokerReader:
    """Check the URL. `transform` and `exact` are as for `JSONDecoder`."""
    if not is_broker(url):
        raise click.UsageError(
            "SOURCE is a URL, but not of NATS, Redis or Kafka; give a file's path or - first, and then DEST"
        )
    if not group:
        raise click.UsageError("SOURCE is a broker, so it needs --group, the name of a consumer group")
    with usage_errors("SOURCE: "):
        return BrokerReader(from_url(url, group), JSONDecoder(exact, transform))


class RetryingLetters(BrokerLetters):
    """Waits out the broker's faults until `stop` is set. To raise would break the batcher and end the run."""

    def __init__(self, url: str, stop: threading.Event) -> None:
        with usage_errors("--dead-letters: "):
            super().__init__(url)
        self._stop, self._outage = stop, Outage()

    def __call__(self, letter: DeadLetter) -> None:
        self._outage.call(partial(super().__call__, letter), self._stop)
