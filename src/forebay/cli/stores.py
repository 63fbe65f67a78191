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
from forebay.cli.output import Failure
from forebay.errors import StorageError
from forebay.model.options import Codec
from forebay.storage.codec import find_codec

F = TypeVar("F", bound=Callable[..., Any])

_SHAPE_CALLS = ("batch_size", "capacity", "batch_bytes", "size", "key", "partition_by", "rate", "classify")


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
    """If `dest`, which has been opened, names a batcher: the options that shape its calls to the sink."""
    found = None if "://" in dest else import_object(dest)
    if not isinstance(found, BaseBatcher):
        return {}
    return {name: getattr(found.options, name) for name in _SHAPE_CALLS}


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
        raise Failure(f"{error}; check the path, and run as the user that the batcher runs as") from error


def local_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).isoformat(" ", "seconds")
