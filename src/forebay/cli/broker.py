"""Turns a broker's URL into the SOURCE of `pipe`, or into a home for its dead letters."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from forebay import Batcher, DeadLetter, Unavailable
from forebay.cli.output import Failure, safe
from forebay.sources import BrokerLetters, consume, from_url
from forebay.sources.brokers.consumer_loop import Outage
from forebay.sources.brokers.urls import is_broker

_RETRY_SECONDS = 0.5


def open_broker(url: str, group: str | None) -> Callable[[Batcher[Any], threading.Event], None]:
    """Check the URL, and give a function that reads from it until the event is set."""
    if not is_broker(url):
        raise click.UsageError(
            "SOURCE is a URL, but not of NATS, Redis or Kafka; give a file's path or - first, and then DEST"
        )
    if not group:
        raise click.UsageError("SOURCE is a broker, so it needs --group, the name of a consumer group")
    with _explained("SOURCE"):
        source = from_url(url, group)

    def read(batcher: Batcher[Any], stop: threading.Event) -> None:
        if source.name in (batcher.name, getattr(batcher.options.dead_letters, "name", None)):
            raise Failure(f"{source.name} would be both read and written, without end; write to another")
        consume(source, batcher, stop=stop)

    return read


class PatientLetters(BrokerLetters):
    """Waits out the broker's faults until `stop` is set. To raise would break the batcher and end the run."""

    def __init__(self, url: str, stop: threading.Event) -> None:
        with _explained("--dead-letters"):
            super().__init__(url)
        self._stop, self._outage = stop, Outage()

    def __call__(self, letter: DeadLetter) -> None:
        while True:
            try:
                super().__call__(letter)
            except Unavailable as error:
                if not self._outage.should_retry(error) or self._stop.wait(_RETRY_SECONDS):
                    raise
            else:
                return self._outage.end()


@contextmanager
def _explained(argument: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise click.UsageError(safe(f"{argument}: {error}")) from None
    except ImportError as error:
        raise Failure(str(error)) from None
