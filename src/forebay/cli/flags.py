"""The batcher's options as flags, made from what `Options` declares, and options in messages as flags."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial, wraps
from typing import Any, TypeVar, cast, get_args

import click

from forebay.model.limits import Rate
from forebay.model.options import Options, Overflow
from forebay.model.spelling import spelled_by

F = TypeVar("F", bound=Callable[..., Any])

_SHARED = re.compile(r"(?:^|,)\s*shared=(.*?)(?=,\s*(?:calls|items|size|per)=|$)", re.DOTALL)
"""Within `--rate`. A path or a password may hold commas, so the value ends only where a limit begins."""


def _not_a_url(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    if text and "://" in text:  # a URL's password would end up in a folder's name
        raise click.BadParameter("this is a URL; give the path of a folder")
    return text


def _rate(_context: click.Context, _option: click.Parameter, text: str | None) -> Rate | None:
    if text is None:
        return None
    shared = _SHARED.search(text)
    try:
        pairs = (part.strip().rpartition("=") for part in _SHARED.sub("", text).strip(",").split(","))
        limits: dict[str, Any] = {
            name or "items": (float if name == "per" else int)(n) for name, _, n in pairs
        }
        rate = Rate(**limits)
    except (TypeError, ValueError):
        raise click.BadParameter(
            "give calls=, items= or size= above 0, and per= in seconds if it is not 1, as in calls=60,per=60"
        ) from None
    try:
        return rate if shared is None else replace(rate, shared=shared[1])
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


_BY_KIND: dict[str, dict[str, Any]] = {
    "N": {"type": int},
    "BYTES": {"type": int},
    "SECONDS": {"type": float},
    "NAME": {},
    "DIR": {"type": click.Path(file_okay=False), "callback": _not_a_url},
    "CHOICE": {"type": click.Choice(get_args(Overflow)), "metavar": None},
    "SWITCH": {"is_flag": True, "metavar": None},
}

# These options mean something narrower to a command that reads its items than to a program that puts them.
_HELP = {
    "dir": "Remember progress and dead letters here, so that no row is loaded twice.",
    "capacity_bytes": "Most bytes of rows, as JSON, held in memory.  [default: 16 MiB of a file or stdin]",
    "overflow": "What a line from stdin or a FIFO does with no room; reject stops reading and fails. "
    "A file or broker just waits.  [default: block]",
    "put_timeout": "Stop reading and fail once a line has waited this long for room.  [default: no limit]",
}

_DECLARED = [option for option in fields(Options) if option.metadata["flag"]]


def batcher_flags(command: F) -> F:
    """Add the flags. One that is left out is None, so that the batcher picks the default."""
    command = click.option(
        "--keep-going",
        "hold_refusals",
        flag_value=False,
        default=None,
        help="Make dead letters of refused rows even if DEST refuses them all, instead of stopping.",
    )(command)
    command = click.option(
        "--rate",
        metavar="LIMITS",
        callback=_rate,
        help="The most to send DEST, as in calls=10,items=500,size=1000000,per=1. A bare N is items=N. "
        "Add shared=FILE or shared=redis://HOST/0/KEY to share it with other processes.",
    )(command)
    for option in reversed(_DECLARED):
        kind, default = option.metadata["flag"], option.metadata["shown"] or option.default
        text = _HELP.get(option.name) or option.metadata["help"] + (
            f"  [default: {default}]" if default else ""
        )
        settings = {"metavar": kind, "help": text, **_BY_KIND[kind]}
        command = click.option(flag_for(option.name), default=None, **settings)(command)
    return command


def flag_for(option: str) -> str:
    return {"ledger": "--no-ledger", "types": "--type"}.get(option, f"--{option.replace('_', '-')}")


def flags_in_messages(command: F) -> F:
    """While `command` runs, the library's messages name its flags in place of the options behind them."""

    @wraps(command)
    def run(*arguments: Any, **flags: Any) -> Any:
        declared = click.get_current_context().command.params
        by_name = {each.name: each for each in declared if isinstance(each, click.Option)}
        with spelled_by(partial(_as_flag, by_name)):
            return command(*arguments, **flags)

    return cast(F, run)


def _as_flag(flags: dict[str, click.Option], argument: str) -> str:
    """`create=True` is `--create`, `key="id"` is `--key "id"`, and an option with no flag stays as it is."""
    name, _, value = argument.partition("=")
    if (flag := flags.get(name)) is None:
        return argument
    if flag.is_flag or not value:
        return flag.opts[0]
    if isinstance(flag.type, click.Choice):
        value = value.strip('"')
    return f"{flag.opts[0]} {value}"
