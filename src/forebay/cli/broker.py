"""Turns a broker's URL into the SOURCE of `pipe`, or into a home for its dead letters."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from forebay import Batcher
from forebay.cli.output import Failure, safe
from forebay.sources import BrokerLetters, consume, from_url


def open_broker(url: str, group: str) -> Callable[[Batcher[Any], threading.Event], None]:
    """Check the URL, and give a function that reads from it until the event is set."""
    with _explained("SOURCE"):
        source = from_url(url, group)

    def read(batcher: Batcher[Any], stop: threading.Event) -> None:
        if source.name in (batcher.name, getattr(batcher.options.dead_letters, "name", None)):
            raise Failure(f"{source.name} would be both read and written, without end; write to another")
        consume(source, batcher, stop=stop)

    return read


def open_dead_letters(url: str) -> BrokerLetters:
    with _explained("--dead-letters"):
        return BrokerLetters(url)


@contextmanager
def _explained(argument: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise click.UsageError(safe(f"{argument}: {error}")) from None
    except ImportError as error:
        raise Failure(str(error)) from None
