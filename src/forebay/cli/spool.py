"""`forebay spool`: look at, check and drain what batchers have left in a `dir`."""

from __future__ import annotations

import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from rich.filesize import decimal
from rich.table import Table

from forebay.batcher import Batcher
from forebay.cli.output import (
    CommandError,
    Exit,
    closing_line,
    command_line,
    count,
    figures,
    json_option,
    out,
    print_json,
    safe,
    say,
    showing_logs,
)
from forebay.cli.remembered import open_drain_target
from forebay.cli.stores import batcher_options, destination_options, file_errors, import_from_here, local_time
from forebay.dead_letters import DeadLetters
from forebay.errors import StorageError
from forebay.model.options import Codec
from forebay.model.traits import SinkTraits
from forebay.storage.codec import find_codec
from forebay.storage.spool.survey import PartSurvey, Survey

_folder = click.argument(
    "folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)


@click.group()
def spool() -> None:
    """Look at, check and drain the items that wait in a batcher's dir."""


@spool.command()
@_folder
@json_option
def info(folder: Path, as_json: bool) -> None:
    """Show whose spool this is, and what each process's part of it holds.

    \b
    Example:
      forebay spool info ./spool
    """
    with file_errors():
        survey = Survey(folder)
        parts, dead = survey.parts(), _count_dead(folder)
    totals = _totals(survey, parts)
    if as_json:
        print_json({**totals, "dead_letters": dead})
        return
    held = f"{count(totals['pending'], 'item')} pending in {decimal(totals['bytes'])}"
    letters = "dead letters unknown" if dead is None else count(dead, "dead letter")
    out.print(safe(f"{survey.name or '(no name)'}: {held}, {letters}"), soft_wrap=True)
    if parts:
        out.print(_table(parts))
    if totals["damage"] or survey.kept_aside:
        found = "There is damage" if totals["damage"] else "Damage was kept aside earlier"
        say(f"{found}. For details: {command_line('spool', 'verify', folder)}", "red")


@spool.command()
@_folder
@json_option
def verify(folder: Path, as_json: bool) -> None:
    """Check every record, and change nothing. Exit status 1 means damage.

    \b
    Example:
      forebay spool verify ./spool
    """
    with file_errors():
        survey = Survey(folder)
        totals = _totals(survey, survey.parts())
    damage = totals["damage"]
    if as_json:
        print_json({**totals, "ok": not damage})
    else:
        lines = [f"{flaw['file']}: {flaw['what']} at byte {flaw['offset']}" for flaw in damage]
        lines += [f"{path}: kept aside earlier" for path in survey.kept_aside]
        found = f"{count(len(damage), 'damaged place')}, which a replay skips" if damage else "no damage"
        for line in [*lines, f"{count(totals['pending'], 'intact item')} pending; {found}."]:
            out.print(safe(line), soft_wrap=True)
    sys.exit(Exit.FAILED if damage else Exit.OK)


@spool.command()
@_folder
@destination_options(required=True)
@click.option("--keep-going", is_flag=True, help="Make dead letters of refused rows even if all are refused.")
@json_option
def drain(
    folder: Path, as_json: bool, dest: str, codec: Codec | None, keep_going: bool, **flags: Any
) -> None:
    """Write what ended processes have left to DEST. Running ones keep their own items.

    If the destination is down, the items stay in the spool and the exit status is 1.

    \b
    Example:
      forebay spool drain ./spool --to sqlite:///events.db --table events
    """
    started = time.monotonic()
    if "{key}" in dest:
        raise click.UsageError("only the batcher can fill in {key}; name it, as in --to myapp:events")
    with file_errors():
        sink = open_drain_target(DeadLetters(folder), dest, flags)
        import_from_here()
        survey = Survey(folder)
        codec = codec or _stored_codec(folder, survey)
    if survey.name is None:
        raise CommandError(
            f"{folder}/forebay.json is damaged; start the batcher itself, which mends it and drains"
        )
    options, traits = batcher_options(dest), SinkTraits.of(sink)
    if survey.keyed and not options and not traits.is_built_in:
        raise click.UsageError(
            f"the batcher had a key, and {dest} would get batches that mix keys; "
            "name the batcher, or another with the same sink and key, as in --to myapp:events"
        )
    name = None if survey.is_owned_by(traits.name, traits.former_name) else survey.name
    with showing_logs():
        batcher: Batcher[Any] = Batcher(
            sink, dir=folder, name=name, codec=codec, hold_refusals=not keep_going, **options
        )
        try:
            batcher.start()
            batcher.close()
        except KeyboardInterrupt:
            say("Stopping.")
        finally:
            stats = batcher.close(timeout=0)  # what is left is safe in the spool
    if as_json:
        print_json(figures(stats))
    say(closing_line(stats, time.monotonic() - started) if stats.recovered else "Nothing was recovered.")
    if stats.pending:
        cause = f" Last error: {stats.last_error}" if stats.last_error else ""
        say(f"The rest stay in the spool.{cause}", "red")
        if stats.last_error and not keep_going:
            say("If the rows themselves are at fault, --keep-going makes dead letters of those refused.")
    with file_errors():
        stranded = 0 if stats.pending else sum(part.pending for part in survey.parts() if not part.live)
    if stranded:
        say(f"{count(stranded, 'item')} could not be taken over, and stay in the spool.", "red")
    sys.exit(Exit.after(stats, failed=bool(stranded)))


def _count_dead(folder: Path) -> int | None:
    try:
        return DeadLetters(folder).count()
    except StorageError as error:
        say(str(error), "red")
        return None


def _stored_codec(folder: Path, survey: Survey) -> Codec | None:
    """With the wrong codec, every item would become a dead letter that cannot be retried."""
    names = sorted(survey.codecs())
    if len(names) > 1:
        raise CommandError(
            f"{folder} was written with {' and '.join(names)}; give a --codec that reads them all"
        )
    return find_codec(names[0]) if names else None


def _totals(survey: Survey, parts: list[PartSurvey]) -> dict[str, Any]:
    damage = [flaw._asdict() for part in parts for flaw in part.damage]
    if survey.name is None:
        damage.append({"file": "forebay.json", "offset": 0, "what": "a missing or damaged name"})
    return {
        "name": survey.name,
        "pending": sum(part.pending for part in parts),
        "bytes": sum(part.bytes for part in parts),
        "parts": [{**asdict(part), "damage": len(part.damage)} for part in parts],
        "damage": damage,
        "kept_aside": survey.kept_aside,
    }


def _table(parts: list[PartSurvey]) -> Table:
    table = Table("stream", "started", "process", "codec", box=None, pad_edge=False)
    for heading in ("pending", "size"):
        table.add_column(heading, justify="right")
    for part in parts:
        state = "running" if part.live else "ended"
        about = (part.stream[:8], local_time(part.started), state, safe(part.codec or "", 30))
        table.add_row(*about, f"{part.pending:,}", decimal(part.bytes))
    return table
