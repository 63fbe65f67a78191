"""What `forebay dead` and `forebay spool` share."""

from __future__ import annotations

import errno
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, TypeVar

import click

from forebay.base_batcher import BaseBatcher
from forebay.cli.destination import destination_flags, import_object
from forebay.cli.output import CommandError
from forebay.errors import StorageError
from forebay.model.options import Codec
from forebay.storage.codec import find_codec

F = TypeVar("F", bound=Callable[..., Any])

_CALL_OPTIONS = ("batch_size", "capacity", "batch_bytes", "size", "key", "partition_by", "rate", "classify")


def destination_options(*, required: bool) -> Callable[[F], F]:
    """Add --to, --codec and the flags that `open_sink` takes."""
    default = "" if required else "  [default: where they were bound]"
    to = click.option(
        "--to", "dest", metavar="DEST", required=required, help=f"A URL as for pipe, or module:name.{default}"
    )
    codec = click.option(
        "--codec",
        metavar="MODULE[:NAME]",
        callback=lambda _context, _option, name: name and _codec(name),
        help="The batcher's codec, if it cannot be imported by the name that was stored.",
    )
    return lambda command: to(destination_flags(codec(command)))


def batcher_options(dest: str) -> dict[str, Any]:
    """A batcher's options that shape its calls, if `dest` names it, or names its sink in the same module.

    A sink that was written for a batcher with `key` counts on each batch holding one key.
    """
    if "://" in dest:
        return {}
    found, module = import_object(dest), import_object(dest.partition(":")[0])
    for candidate in (found, *vars(module).values()):
        # Not `isinstance`, which would evaluate a lazy proxy.
        if issubclass(type(candidate), BaseBatcher) and (candidate is found or candidate.sink == found):
            return {name: getattr(candidate.options, name) for name in _CALL_OPTIONS}
    return {}


def import_from_here() -> None:
    """Let the classes of stored items be found in the current folder, as under `python -m`."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def _codec(name: str) -> Codec:
    import_from_here()
    try:
        return find_codec(name) or pickle  # None would mean that no codec was given
    except StorageError:
        raise click.BadParameter("give a module, or module:name, that has dumps and loads") from None


@contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EPIPE, errno.ENOSPC):
            raise  # no fault of the path or the user
        raise CommandError(
            f"{error}; check the path, and run as the user that the batcher runs as"
        ) from error


def local_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).isoformat(" ", "seconds")
