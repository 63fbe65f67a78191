"""`forebay dead`: look at, export, retry and purge dead letters. Only `retry` imports items' classes."""

from __future__ import annotations

import base64
import functools
import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any, get_args

import click

from forebay.cli.destination import open_sink
from forebay.cli.output import Exit, Failure, command_line, count, json_option, out, print_json, safe, say
from forebay.cli.stores import destination_options, file_errors, import_from_here, local_time
from forebay.dead_letters import DeadLetters
from forebay.model.dead_letter import Cause, DeadLetter
from forebay.model.options import Codec
from forebay.storage.letter_groups import Group
from forebay.storage.letter_store import Filter, home, matching
from forebay.storage.letter_table import FILE_NAME

_GROUPS_SHOWN = 10
_LETTERS_PER_GROUP = 3
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_REMEDY = "no: export it, repair it and pipe it again; if only its class was missing, restore that and retry"


@dataclass(frozen=True)
class _Chosen:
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


def _choosing_letters(command: Callable[..., None]) -> Callable[..., None]:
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
    @json_option
    @functools.wraps(command)
    def choose(
        folder: Path,
        listed: tuple[int, ...],
        ids: tuple[int, ...],
        cause: Cause | None,
        error: str | None,
        since: float | None,
        **rest: Any,
    ) -> None:
        store, wanted = DeadLetters(folder), [*listed, *ids]
        with file_errors():
            if missing := sorted(set(wanted) - {letter.id for letter in store.previews(ids=wanted)}):
                listing = command_line("dead", "list", folder)
                raise Failure(f"there is no dead letter {missing[0]}; {listing} shows those there are")
            if not store.count():
                for file in sorted(folder.glob(f"*/{FILE_NAME}")):
                    say(f"A folder inside has its own: {command_line('dead', 'list', file.parent)}")
            only = Filter(ids=wanted or None, cause=cause, error=error, since=since)
            command(_Chosen(folder, store, only), **rest)

    return choose


@click.group()
def dead() -> None:
    """Look at, repair and retry the items that were set aside.

    DIR is the batcher's dir or, if it has none, $FOREBAY_HOME/NAME, which its log message spells out.
    """


@dead.command("list")
@_choosing_letters
def list_(chosen: _Chosen, as_json: bool) -> None:
    """List dead letters, grouped by kind of error. With --json, an array of them all.

    \b
    Example:
      forebay dead list ./spool --cause bad_item
    """
    if as_json:
        _print_array(chosen.previews())
        return
    groups = chosen.store.groups_with_ids(_LETTERS_PER_GROUP, **chosen.filter)
    for group, ids in groups[:_GROUPS_SHOWN]:
        _print_group(group, chosen.store.previews(ids=ids))
    if hidden := [group.letters for group, _ in groups[_GROUPS_SHOWN:]]:
        _line(f"and {sum(hidden):,} with {count(len(hidden), 'other error')}")
    total = sum(group.letters for group, _ in groups)
    more = f" In full: {command_line('dead', 'show', chosen.folder)} [ID]" if total else ""
    _line(f"{count(total, 'dead letter')}.{more}")


@dead.command()
@_choosing_letters
def show(chosen: _Chosen, as_json: bool) -> None:
    """Show dead letters in full.

    \b
    Example:
      forebay dead show ./spool 17
    """
    if as_json:
        _print_array(chosen.previews())
        return
    _say_if_none(chosen)
    for letter in chosen.previews():
        _line(f"#{letter.id}", "bold")
        details = {
            "cause": letter.cause,
            "error": letter.error,
            "origin": letter.origin,
            "time": local_time(letter.time),
            "attempts": letter.attempts,
            "written": "maybe" if letter.maybe_written else "no",
            "replayable": "yes" if letter.replayable else _REMEDY,
            "item": _text(letter),
        }
        for label, value in details.items():
            if value is not None:
                _line(f"  {label:<12}{value}")


@dead.command()
@_choosing_letters
def export(chosen: _Chosen, as_json: bool) -> None:
    """Print the items as JSON Lines, to repair and pipe again. They stay in the store.

    Input that could not be read comes out as it came in, or as a JSON string if it spans lines. With --json,
    each line is a whole letter, with its item inside. An item that has no JSON form is left out, and the exit
    status is then 1.

    \b
    Example:
      forebay dead export ./spool > repair.jsonl
    """
    _say_if_none(chosen)
    stdout, left_out = sys.stdout.buffer, []
    for row in chosen.store.table.rows(*matching(**chosen.filter)):
        letter, whole = row.preview()
        if not whole:
            left_out.append(letter.id)
            continue
        line = _record(letter).encode() if as_json else _one_line(letter)
        stdout.write((safe(_decoded(line)).encode() if stdout.isatty() else line) + b"\n")
    stdout.flush()
    if left_out:
        show = command_line("dead", "show", chosen.folder, str(left_out[0]))
        raise Failure(
            f"{count(len(left_out), 'dead letter')} could not be exported, since only a repr or the encoded "
            f"bytes of the item can be shown; see {show}, and retry instead of purging"
        )


@dead.command()
@_choosing_letters
@destination_options
def retry(
    chosen: _Chosen, as_json: bool, dest: str, table: str | None, codec: Codec | None, **sink_options: Any
) -> None:
    """Send dead letters to DEST, and remove each once it is written.

    Exit status: 0 all written, 1 the destination is down, 3 some are still dead.

    \b
    Example:
      forebay dead retry ./spool --to sqlite:///events.db --table events
    """
    sink = open_sink(dest, table, **sink_options)
    import_from_here()
    logging.getLogger("forebay").addHandler(logging.NullHandler())  # the lines below say it better
    try:
        done = DeadLetters(chosen.folder, codec=codec).retry(sink, **chosen.filter)
    except KeyboardInterrupt:
        left = count(chosen.store.count(**chosen.filter), "dead letter")
        raise Failure(f"interrupted, with {left} still in the store; run this again to carry on") from None
    if as_json:
        print_json(done._asdict())
    kept = {"failed again": done.failed, "not replayable": done.unreplayable, "not sent": done.left}
    say(", ".join([f"{done.written:,} written", *(f"{n:,} {what}" for what, n in kept.items() if n)]) + ".")
    if done.error:
        say(f"Last error: {done.error}", "red")
    if done.unreplayable:
        say(f"To repair what is not replayable: {command_line('dead', 'export', chosen.folder)}")
    sys.exit(Exit.FAILED if done.left else Exit.DEAD_LETTERS if any(kept.values()) else Exit.OK)


@dead.command()
@_choosing_letters
@click.option("--yes", "-y", is_flag=True, help="Do not ask, even on a terminal.")
def purge(chosen: _Chosen, as_json: bool, yes: bool) -> None:
    """Delete dead letters for good.

    \b
    Example:
      forebay dead purge ./spool --cause gave_up
    """
    if not yes and sys.stdin and sys.stdin.isatty() and (found := chosen.store.count(**chosen.filter)):
        click.confirm(f"Delete {count(found, 'dead letter')} for good?", abort=True, err=True)
    purged = chosen.store.purge(**chosen.filter)
    if as_json:
        print_json({"purged": purged})
    say(f"Purged {count(purged, 'dead letter')}.")


def _say_if_none(chosen: _Chosen) -> None:
    if not chosen.store.count(**chosen.filter):
        say("0 dead letters.")


def _line(text: str, style: str | None = None) -> None:
    out.print(safe(text), style=style, soft_wrap=True)


def _print_group(group: Group, first_letters: Iterable[DeadLetter]) -> None:
    _line(f"{group.letters:,} {group.cause}: {safe(group.error, 300)}", "bold")
    for letter in first_letters:
        columns = (f"#{letter.id}", local_time(letter.time), letter.origin, safe(_text(letter), 60))
        _line("  " + "  ".join(filter(None, columns)))
    if group.letters > _LETTERS_PER_GROUP:
        _line(f"  and {group.letters - _LETTERS_PER_GROUP:,} more, the last at {local_time(group.last_time)}")


def _print_array(letters: Iterable[DeadLetter]) -> None:
    """One JSON value, written as it is read."""
    click.echo("[", nl=False)
    for index, letter in enumerate(letters):
        click.echo((",\n" if index else "") + _record(letter), nl=False)
    click.echo("]")


def _record(letter: DeadLetter) -> str:
    record = {field.name: getattr(letter, field.name) for field in fields(letter)}
    record["item"] = _text(letter)
    if isinstance(letter.item, bytes):
        record["base64"] = base64.b64encode(letter.item).decode()
    elif letter.replayable:
        # NaN is no JSON, so here it becomes a string. A plain export leaves it for the user to repair.
        record["item"] = json.loads(letter.item, parse_constant=str, parse_float=_exactly)
    return json.dumps(record)


def _exactly(number: str) -> float | str:
    """A number with more digits than a float holds keeps them, as text."""
    return float(number) if Decimal(repr(float(number))) == Decimal(number) else number


def _text(letter: DeadLetter) -> str:
    return _decoded(letter.item) if isinstance(letter.item, bytes) else str(letter.item)


def _decoded(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _one_line(letter: DeadLetter) -> bytes:
    data: bytes = (
        letter.item if isinstance(letter.item, bytes) else letter.item.encode(errors="surrogatepass")
    )
    data = data.removesuffix(b"\n")
    return json.dumps(_decoded(data)).encode() if b"\n" in data else data
