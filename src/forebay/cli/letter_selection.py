"""The arguments with which every `forebay dead` command selects letters."""

from __future__ import annotations

import functools
import os
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, get_args

import click

from forebay.cli.output import CommandError, command_line, json_option, safe, say
from forebay.cli.stores import file_errors
from forebay.dead_letters import DeadLetters
from forebay.model.dead_letter import Cause, DeadLetter
from forebay.storage.letters.store import Filter, home
from forebay.storage.letters.table import FILE_NAME

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


@dataclass(frozen=True)
class Chosen:
    """The letters that a command's arguments select."""

    folder: Path
    store: DeadLetters
    filter: Filter

    def previews(self) -> Iterable[DeadLetter]:
        return self.store.previews(**self.filter)


class _Id(click.IntRange):
    name = "letter number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        value = str(value).removeprefix("#")  # as `list` shows it
        return super().convert(value, param, ctx)


def _moment(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip()):
        return max(time.time() - float(age[1]) * _SECONDS[age[2]], 0)
    try:
        return max(datetime.fromisoformat(text.strip()).timestamp(), 0)
    except (ValueError, OverflowError):
        raise click.BadParameter(
            "give an age such as 30m, 2h or 7d, or a time such as 2026-03-02T09:00"
        ) from None


def _not_empty(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    if text == "":  # It would match every letter, as when a shell variable is unset.
        raise click.BadParameter("give some text to look for")
    return text


def _existing(_context: click.Context, _argument: click.Parameter, given: str | None) -> Path:
    if given is not None and os.path.exists(given):
        return Path(given)
    problem = "DIR is missing" if given is None else f"{given} does not exist"
    way_out = "give the batcher's dir, or the folder that its log message names"
    if (root := home("any").parent).is_dir():
        way_out += f". For batchers with no dir: {command_line('dead', 'list', root)}"
    raise click.UsageError(safe(f"{problem}; {way_out}"))


def choosing_letters(command: Callable[..., None]) -> Callable[..., None]:
    @click.argument("folder", metavar="DIR", required=False, callback=_existing)
    @click.argument("listed", metavar="[ID]...", nargs=-1, type=_Id(1))
    @click.option(
        "--id", "ids", multiple=True, type=_Id(1), metavar="N", help="Only this letter. Repeatable."
    )
    @click.option("--cause", type=click.Choice(get_args(Cause)), help="Only letters with this cause.")
    @click.option(
        "--error", metavar="TEXT", callback=_not_empty, help="Only letters whose error has this text."
    )
    @click.option(
        "--since",
        metavar="WHEN",
        callback=_moment,
        help="Only letters from this time on, or as recent as 2h or 7d.",
    )
    @click.option("--program", metavar="PATH", help="Only letters of this program, if several share DIR.")
    @json_option
    @functools.wraps(command)
    def choose(
        folder: Path,
        listed: tuple[int, ...],
        ids: tuple[int, ...],
        cause: Cause | None,
        error: str | None,
        since: float | None,
        program: str | None,
        **rest: Any,
    ) -> None:
        store, wanted = DeadLetters(folder), [*listed, *ids]
        with file_errors():
            if missing := sorted(set(wanted) - {letter.id for letter in store.previews(ids=wanted)}):
                listing = command_line("dead", "list", folder)
                raise CommandError(f"there is no dead letter {missing[0]}; {listing} shows those there are")
            if not store.count():
                for file in sorted(folder.glob(f"*/{FILE_NAME}")):
                    say(f"A folder inside has its own: {command_line('dead', 'list', file.parent)}")
            only = Filter(ids=wanted or None, cause=cause, error=error, since=since, program=program)
            command(Chosen(folder, store, only), **rest)

    return choose
