"""Turns DEST, a URL or `module:function`, into a sink."""

from __future__ import annotations

import inspect
import os
import pkgutil
import re
import sys
from contextlib import suppress
from typing import Any

import click

from forebay import Batcher, Sink
from forebay.cli.flags import as_flags
from forebay.cli.output import Failure, keep_stdout_for_json, safe

_FUNCTION = re.compile(r"[\w.]+:[\w.]+")


def open_sink(dest: str, table: str | None = None, **options: Any) -> Sink[Any]:
    """The sink that `dest` names, not yet connected. A SQLite table is made and widened as needed.

    Args:
        options: For the sink's constructor, such as `key` and `on_conflict`. Empty ones are left out.
    """
    options = {name: value for name, value in options.items() if value not in (None, ())}
    if "://" in dest:
        return _from_url(dest, table, options)
    if not _FUNCTION.fullmatch(dest) or dest.startswith(("sqlite:", "jsonl:")):
        # DEST is not repeated: a mistyped URL may hold a password.
        raise click.UsageError(
            "DEST is neither a URL nor module:function; "
            "give one such as sqlite:///events.db, jsonl:///out.jsonl or myapp:save"
        )
    if given := [*options, *(["table"] if table else [])]:
        raise click.UsageError(f"--{given[0].replace('_', '-')} means nothing to a function; leave it out")
    return _from_module(dest)


def _from_url(url: str, table: str | None, options: dict[str, Any]) -> Sink[Any]:
    from forebay.sinks import from_url

    if url.lower().startswith("sqlite"):
        options.setdefault("create", True)
    if not table:
        from forebay.sources.brokers.urls import parse

        with suppress(ValueError):  # a broker's may be spelt as for SOURCE, with the name at its end
            _, url, table, _ = parse(url)
    try:
        return from_url(url, table, **options)
    except (ValueError, TypeError) as error:
        raise click.UsageError(as_flags(error)) from None
    except ImportError as error:
        raise Failure(str(error)) from None


def _from_module(dest: str) -> Sink[Any]:
    keep_stdout_for_json()
    # A console script has its own folder on the path, where `python -m` has the current one.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        sink: Sink[Any] = pkgutil.resolve_name(dest)
    except SystemExit:
        raise click.UsageError(
            f'importing {dest} ends the program; put what runs it under if __name__ == "__main__"'
        ) from None
    except Exception as error:
        cause = safe(f"{type(error).__name__}: {error}")
        if ".py:" in dest:
            cause += f"; write {dest.replace('.py:', ':')}"
        raise click.UsageError(f"cannot load {dest} from this folder or the Python path: {cause}") from None
    if isinstance(sink, type) or not _takes_a_batch(sink):
        raise click.UsageError(f"{dest} is not a sink; name a function or object that takes a list of rows")
    try:
        Batcher(sink, handle_sigterm=False)  # which checks it, and starts nothing
    except ValueError as error:
        raise click.UsageError(safe(error)) from None
    return sink


def _takes_a_batch(sink: Sink[Any]) -> bool:
    """Otherwise each call would raise a `TypeError`, and the rows would get the blame."""
    try:
        inspect.signature(sink, follow_wrapped=False).bind([])
    except TypeError:
        return False
    except ValueError:
        pass  # some built-in functions have no signature
    return True
