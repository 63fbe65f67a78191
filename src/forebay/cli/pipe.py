"""`forebay pipe`: from files, stdin or a broker into a destination."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import fields, replace
from typing import Any

import click
from jiter import to_json

from forebay import Batcher, DeadLetters, ForebayError, Retry, Stats, Unreadable
from forebay.cli import output
from forebay.cli.arguments import TEXT_FLAGS, choose_input, read_options, text_flags
from forebay.cli.destination import DESTINATION_FLAGS, destination_flags, open_sink
from forebay.cli.flags import batcher_flags
from forebay.cli.help import GroupedCommand
from forebay.cli.inputs import BrokerInput, Input, PipeRun, letter_folder
from forebay.cli.inquiry import TableInquiry
from forebay.cli.mapping import RowMapper
from forebay.cli.output import CommandError, Exit, say
from forebay.cli.progress import progress_bar
from forebay.cli.supervisor import Supervisor, TimeLimits
from forebay.model.options import Options
from forebay.model.traits import SinkTraits
from forebay.sources.files.options import FileOptions

# Giving up is the supervisor's decision, and ends the run instead of making dead letters of good rows.
_RETRY = Retry(max_delay=5, give_up_after=None)
_CAPACITY_BYTES = 32 * 2**20


@click.command(cls=GroupedCommand)
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.argument("dest")
@destination_flags
@text_flags
@click.option(
    "--map", "map_with", metavar="MODULE:FUNCTION", help="Turns each row into a row, or None to skip it."
)
@click.option(
    "--dry-run", is_flag=True, help="Show how the input is read, and the columns. Write and remember nothing."
)
@click.option("--follow", is_flag=True, help="Keep reading as files grow, are rotated or appear.")
@click.option("--from-start", is_flag=True, help="Write the files again, whatever --dir remembers.")
@click.option(
    "--reload",
    multiple=True,
    metavar="PATH",
    type=click.Path(dir_okay=False),
    help="Load this file whole if it was edited or replaced, or is a copy. Repeatable.",
)
@click.option("--skip-copies", is_flag=True, help="Skip a file with the same text as one that was loaded.")
@click.option("--source-column", metavar="NAME", help="Add the file's path to each row, in this column.")
@click.option("--group", metavar="NAME", help="The consumer group, when SOURCE is a broker.")
@click.option("--dead-letters", metavar="URL", help="Send dead letters to a broker instead of the store.")
@click.option(
    "--max-outage",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="Fail once DEST has taken nothing for this long.  "
    "[default: 900; 15 if it fails from the start; no limit with --follow or a broker]",
)
@output.json_option
@batcher_flags
@click.pass_context
def pipe(
    context: click.Context,
    /,
    sources: tuple[str, ...],
    dest: str,
    map_with: str | None,
    dry_run: bool,
    group: str | None,
    dead_letters: str | None,
    max_outage: float | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Write files, or a broker's messages, to a destination.

    SOURCE is a file, folder or pattern, - for stdin, or a nats://, redis:// or kafka:// URL. DEST is a URL or
    module:function. A row that cannot be written becomes a dead letter, and the rest carry on.

    \b
      forebay pipe events.jsonl sqlite:///events.db --table events
      forebay pipe '*.csv.gz' postgresql:///shop --table sales --create --dry-run
      forebay pipe app.log myapp:save --dir state --follow
    """
    flags["follow"] &= not dry_run  # a dry run reads what is there now
    file_options = FileOptions(**{option.name: flags.pop(option.name) for option in fields(FileOptions)})
    reader = choose_input(sources, file_options, group=group)
    sink_flags = {name: flags.pop(name) for name in DESTINATION_FLAGS}
    sink = SinkTraits.of(open_sink(dest, json_text=False, **sink_flags))
    _refuse_loop(sources, sink)
    mapper = RowMapper(map_with) if map_with else None
    text_options = {name: flags.pop(name) for name in TEXT_FLAGS}
    options = {name: value for name, value in flags.items() if value is not None}
    _fit_to_source(options, text_options, reader)
    limits = TimeLimits(max_outage, reader.endless, options.get("put_timeout"))
    supervisor = Supervisor(limits)
    text_options |= {"types": sink_flags["types"], "stop": supervisor.stop, "follow": reader.endless}
    text_options["delete"] = sink_flags["delete"]
    text_options["added_columns"] = [file_options.source_column, sink_flags["extra_column"]]

    def make_run(sink: SinkTraits, batcher: Batcher[Any]) -> PipeRun:
        table = TableInquiry(sink, supervisor.stop, limits.outage_limit(never_worked=True))
        reading = read_options(table, mapped=mapper is not None, **text_options)
        return PipeRun(sink, batcher, table, reading, mapper, supervisor.stop)

    if dry_run:
        context.exit(_dry_run(reader, sink, make_run, options.get("dir"), as_json))
    with ExitStack() as cleanup:
        cleanup.enter_context(supervisor.handling_signals())
        cleanup.enter_context(output.showing_logs(without=_topics_of_closing_line(reader)))
        if dead_letters:
            from forebay.cli.broker import RetryingLetters

            letters = RetryingLetters(dead_letters, supervisor.stop)
            options["dead_letters"] = cleanup.enter_context(closing(letters))
        run = make_run(sink, _batcher(sink, options, reader))
        began = time.monotonic()
        stats = _run(reader, run, supervisor, cleanup)
        counts = {"skipped": mapper.skipped} if mapper else {}
        if sink.count_ignored and (ignored := sink.count_ignored()):
            counts["ignored"] = ignored
        errors = [*reader.errors(), *supervisor.errors]
        has_figures = stats.accepted or stats.recovered or any(counts.values())
        if has_figures or not (supervisor.bad_input or reader.errors()):
            summary = output.closing_line(stats, time.monotonic() - began, **counts)
            remarks = [*_widening_remarks(run), *reader.remarks(stats), *_letter_remarks(run.batcher, stats)]
            say(" ".join([summary, *remarks]))
        if as_json:
            output.print_json(output.figures(stats, read=stats.accepted + counts.get("skipped", 0), **counts))
        for error in errors:
            say(f"Error: {error}", "red")
    context.exit(Exit.after(stats, failed=bool(errors) or not reader.complete()))


def _dry_run(
    reader: Input,
    sink: SinkTraits,
    make_run: Callable[[SinkTraits, Batcher[Any]], PipeRun],
    folder: str | None,
    as_json: bool,
) -> Exit:
    from forebay.cli.dry_run import DryRun
    from forebay.cli.dry_run_view import show

    if isinstance(reader, BrokerInput):
        raise click.UsageError("--dry-run is for a file or stdin; leave it out")
    batcher = DryRun(sink)
    with output.showing_logs():
        report = batcher.examine(reader, replace(make_run(batcher.traits, batcher), dry_dir=folder))
    return show(report, as_json=as_json)


def _topics_of_closing_line(reader: Input) -> list[str]:
    if reader.endless:
        return []
    return ["broken", "dead"] if reader.kept else ["broken"]


def _refuse_loop(sources: tuple[str, ...], sink: SinkTraits) -> None:
    for source in sources:
        with suppress(OSError, TypeError):
            if os.path.samestat(os.stat(0 if source == "-" else source), os.stat(sink.path or "")):
                raise click.UsageError("SOURCE and DEST are the same file; write to another")


def _fit_to_source(options: dict[str, Any], text_options: dict[str, Any], reader: Input) -> None:
    for name, value in text_options.items() if isinstance(reader, BrokerInput) else ():
        if value is not None:
            raise click.UsageError(f"{TEXT_FLAGS[name][0]} is for a file or stdin; leave it out")
    if "put_timeout" in options and isinstance(reader, BrokerInput):
        raise click.UsageError(
            "a broker is read only as room comes, so --put-timeout cannot apply; use --max-outage"
        )
    if reader.kept and options.pop("overflow", "block") != "block":
        say("--overflow is for stdin and FIFOs. This SOURCE keeps its lines, so it waits for room.", "yellow")


def _batcher(sink: SinkTraits, options: dict[str, Any], reader: Input) -> Batcher[Any]:
    batch_size = options.get("batch_size") or sink.batch_size or 0
    # Giving `capacity` lifts the batcher's default bound in bytes. Files and pipes have a bound of their own
    # in the reader, but a broker needs the batcher's.
    if not isinstance(reader, BrokerInput) or 2 * options.get("batch_size", 0) > Options().capacity:
        options.setdefault("capacity", max(Options().capacity, 2 * batch_size))
    if options.get("overflow", "block") != "block" or "put_timeout" in options:
        # These options act when the batcher is full. So it, and not the reader, must bound the bytes.
        options.setdefault("capacity_bytes", max(_CAPACITY_BYTES, options.get("batch_bytes", 0)))
    if options.keys() & {"batch_bytes", "capacity_bytes"} or ("rate" in options and options["rate"].size):
        options["size"] = _size
    with output.usage_errors():
        return Batcher(sink.sink, retry=_RETRY, handle_sigterm=False, **options)


def _size(item: Any) -> int:
    return len(item.data if isinstance(item, Unreadable) else to_json(item, fallback=str))


def _run(reader: Input, run: PipeRun, supervisor: Supervisor, cleanup: ExitStack) -> Stats:
    batcher = run.batcher
    try:
        batcher.start()
        reader.open(run, cleanup)
    except (ForebayError, OSError) as error:
        batcher.close(timeout=0)
        raise CommandError(str(error)) from error

    # Rows hold no reference cycles, yet by default the garbage collector runs every few hundred rows.
    cleanup.callback(gc.set_threshold, *gc.get_threshold())
    gc.set_threshold(100_000)

    being_typed = reader.name == "stdin" and os.isatty(0)
    with progress_bar(os.path.basename(reader.name.rstrip("/")), wanted=not being_typed) as show:
        stats = supervisor.run(batcher, reader.read, lambda stats: show(stats, reader.poll(stats)))
    try:
        return reader.finish(stats) if supervisor.reader_ended else stats
    except (ForebayError, OSError) as error:
        supervisor.errors.append(str(error))
        return stats


def _widening_remarks(run: PipeRun) -> list[str]:
    widenings = run.options.columns.widenings + (run.sink.list_widenings() if run.sink.list_widenings else [])
    return [f"{sentence[0].upper()}{sentence[1:]}." for sentence in widenings]


def _letter_remarks(batcher: Batcher[Any], stats: Stats) -> list[str]:
    if batcher.options.dead_letters is not None:
        return []
    folder, earlier = letter_folder(batcher), 0
    with suppress(ForebayError, OSError):
        earlier = max(DeadLetters(folder).count() - stats.dead, 0)
    said = [f"Still waiting from earlier runs: {output.count(earlier, 'dead letter')}."] if earlier else []
    if stats.dead or earlier:
        said.append(f"See the dead letters: {output.command_line('dead', 'list', folder)}")
    return said
