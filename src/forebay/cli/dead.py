"""`forebay dead`: look at, export, retry and purge dead letters. Only `retry` imports items' classes."""

from __future__ import annotations

import base64
import json
import logging
import sys
from collections.abc import Iterable
from dataclasses import fields
from decimal import Decimal
from typing import Any

import click

from forebay.cli.letter_selection import Chosen, choosing_letters
from forebay.cli.output import CommandError, Exit, command_line, count, out, print_json, safe, say
from forebay.cli.remembered import open_retry_target
from forebay.cli.stores import batcher_options, destination_options, import_from_here, local_time
from forebay.dead_letters import DeadLetters, Retried
from forebay.model.dead_letter import DeadLetter
from forebay.model.options import Codec, Options
from forebay.storage.letters.groups import Group

_GROUPS_SHOWN = 10
_LETTERS_PER_GROUP = 3
_REMEDY = "no: export it, repair it and pipe it again; if only its class was missing, restore that and retry"


@click.group()
def dead() -> None:
    """Look at, repair and retry the items that were set aside.

    DIR is the batcher's dir or, if it has none, $FOREBAY_HOME/NAME, which its log message spells out.
    """


@dead.command("list")
@choosing_letters
def list_(chosen: Chosen, as_json: bool) -> None:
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
@choosing_letters
def show(chosen: Chosen, as_json: bool) -> None:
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
            "program": letter.program,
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
@choosing_letters
def export(chosen: Chosen, as_json: bool) -> None:
    """Print the items as JSON Lines, to repair and pipe again. They stay in the store.

    Input that could not be read comes out as it came in, or as a JSON string if it spans lines. With --json,
    each line is a whole letter, with its item inside. An item that has no JSON form is left out, and the exit
    status is then 1.

    \b
    Example:
      forebay dead export ./spool > repair.jsonl
    """
    _say_if_none(chosen)
    if sys.stdout is None:
        raise CommandError("stdout is closed, so nothing was exported; send it to a file")
    stdout, left_out = sys.stdout.buffer, []
    for letter, whole in chosen.store.exports(**chosen.filter):
        if not whole:
            left_out.append(letter.id)
            continue
        line = _record(letter).encode() if as_json else _one_line(letter)
        stdout.write((safe(_decoded(line)).encode() if stdout.isatty() else line) + b"\n")
    stdout.flush()
    if left_out:
        show = command_line("dead", "show", chosen.folder, str(left_out[0]))
        raise CommandError(
            f"{count(len(left_out), 'dead letter')} could not be exported, since only a repr or the encoded "
            f"bytes of the item can be shown; see {show}, and retry instead of purging"
        )


@dead.command()
@choosing_letters
@destination_options(required=False)
@click.option(
    "--batch-size", type=click.IntRange(1), metavar="N", help="Most letters in a batch.  [default: as before]"
)
@click.option(
    "--overwrite", is_flag=True, help="Let an upsert replace a row that is there, which may be newer."
)
def retry(
    chosen: Chosen,
    as_json: bool,
    dest: str | None,
    codec: Codec | None,
    batch_size: int | None,
    overwrite: bool,
    **flags: Any,
) -> None:
    """Send dead letters where they were bound, or to DEST, and remove each once it is written.

    Exit status: 0 all written, 1 the destination is down, 3 some are still dead.

    \b
    Examples:
      forebay dead retry ./spool
      forebay dead retry ./spool --to sqlite:///events.db --table events
    """
    store = DeadLetters(chosen.folder, codec=codec)
    if dest is None and not store.count(**chosen.filter):
        _report_retry(chosen, Retried(), as_json)
        return
    target = open_retry_target(store, chosen.filter, dest, flags)
    import_from_here()
    # The command prints its own summary, so the batcher's log is not shown.
    logging.getLogger("forebay").addHandler(logging.NullHandler())
    options = batcher_options(target.dest)
    if size := batch_size or options.get("batch_size") or target.batch_size:
        options |= {"batch_size": size, "capacity": max(size, Options().capacity)}
    try:
        done = store.retry(target.sink, overwrite=overwrite, **chosen.filter, **options)
    except KeyboardInterrupt:
        left = count(chosen.store.count(**chosen.filter), "dead letter")
        raise CommandError(
            f"interrupted, with {left} still in the store; run this again to carry on"
        ) from None
    if done.left and target.lacks_password:
        say("The URL's password is never stored. If it is needed, give the whole URL with --to.")
    _report_retry(chosen, done, as_json)


def _report_retry(chosen: Chosen, done: Retried, as_json: bool) -> None:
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
@choosing_letters
@click.option("--yes", "-y", is_flag=True, help="Do not ask, even on a terminal.")
def purge(chosen: Chosen, as_json: bool, yes: bool) -> None:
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


def _say_if_none(chosen: Chosen) -> None:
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
        record["item"] = json.loads(letter.item, parse_constant=str, parse_float=_float_or_text)
    return json.dumps(record, default=str)  # a key may be a date or a UUID


def _float_or_text(number: str) -> float | str:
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
