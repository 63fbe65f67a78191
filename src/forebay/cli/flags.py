"""The batcher's options as flags, with the help and defaults that `Options` declares."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar, get_args

import click

from forebay.cli.output import safe
from forebay.model.options import Options, Overflow

F = TypeVar("F", bound=Callable[..., Any])


def _not_a_url(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    if text and "://" in text:  # its password would become the name of a folder
        raise click.BadParameter("this is a URL; give the path of a folder")
    return text


# The other options take functions or objects, or are the command's own business.
_FLAGS: dict[str, dict[str, Any]] = {
    "dir": {"type": click.Path(file_okay=False), "metavar": "DIR", "callback": _not_a_url},
    "batch_size": {"type": int, "metavar": "N"},
    "max_wait": {"type": float, "metavar": "SECONDS"},
    "capacity": {"type": int, "metavar": "N"},
    "batch_bytes": {"type": int, "metavar": "BYTES"},
    "capacity_bytes": {"type": int, "metavar": "BYTES"},
    "concurrency": {"type": int, "metavar": "N"},
    "overflow": {
        "type": click.Choice(get_args(Overflow)),
        "help": "What a line from stdin or a FIFO does with no room; reject stops reading and fails. "
        "A file or broker just waits.  [default: block]",
    },
    "put_timeout": {
        "type": float,
        "metavar": "SECONDS",
        "help": "Stop reading and fail once a line has waited this long for room.  [default: no limit]",
    },
    "fsync": {"is_flag": True},
    "max_disk": {"type": int, "metavar": "BYTES"},
    "max_dead": {"type": int, "metavar": "BYTES"},
    "name": {"metavar": "NAME"},
}

_NAME = "|".join([*_FLAGS, "key", "on_conflict", "table"])
# A name is taken for an option if it starts the message, has an underscore or comes before an equals sign.
_OPTION = re.compile(rf'(?:^|\b(?=\w+[_=]))({_NAME})\b(="|=|)')


def batcher_flags(command: F) -> F:
    """Add the flags. One that is left out is None, so that the batcher picks the default."""
    declared = {field.name: field for field in fields(Options)}
    for name, settings in reversed(_FLAGS.items()):
        default = "from DEST" if name == "name" else declared[name].default
        text = declared[name].metadata["help"] + (f"  [default: {default}]" if default else "")
        flag = click.option(f"--{name.replace('_', '-')}", default=None, **{"help": text} | settings)
        command = flag(command)
    return command


def as_flags(error: Exception) -> str:
    """Respell the options in an error: `max_wait` and `key="id"` become `--max-wait` and `--key "id"`."""

    def flag(name: re.Match[str]) -> str:
        return "--" + name[1].replace("_", "-") + (" " if name[2] == '="' else "") + name[2].lstrip("=")

    return safe(_OPTION.sub(flag, str(error)))
