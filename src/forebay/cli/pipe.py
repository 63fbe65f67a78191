"""`forebay pipe`: from a file, stdin or a broker into a destination."""

from __future__ import annotations

import gc
import os
import re
import time
from contextlib import ExitStack, closing, suppress
from typing import Any

import click
from jiter import to_json

from forebay import Batcher, ForebayError, Retry, Sink, Stats, Unreadable
from forebay.cli import output
from forebay.cli.destination import DESTINATION_FLAGS, destination_flags, open_sink
from forebay.cli.flags import as_flags, batcher_flags
from forebay.cli.inputs import BrokerInput, Input, choose_input, letter_folder
from forebay.cli.output import Exit, Failure, say
from forebay.cli.progress import progress_bar
from forebay.cli.supervisor import Supervisor, TimeLimits
from forebay.model.options import Options

# Giving up is the supervisor's decision, and ends the run instead of making dead letters of good rows.
_RETRY = Retry(max_delay=5, give_up_after=None)
_CAPACITY_BYTES = 32 * 2**20


@click.command()
@click.argument("source")
@click.argument("dest")
@destination_flags
@click.option("--follow", is_flag=True, help="Keep reading the file as it grows and is rotated.")
@click.option("--from-start", is_flag=True, help="Write the whole file again, whatever --dir remembers.")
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
    source: str,
    dest: str,
    follow: bool,
    from_start: bool,
    group: str | None,
    dead_letters: str | None,
    max_outage: float | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Write JSON Lines, or a broker's messages, to a destination.

    SOURCE is a file, - for stdin, or a broker: nats://HOST/SUBJECT, redis://HOST/0/STREAM or
    kafka://HOST/TOPIC. DEST is a URL or module:function. A line that cannot be written becomes a dead
    letter, and the rest carries on. With --dir, a file is resumed where it was left.

    \b
      forebay pipe events.jsonl sqlite:///events.db --table events
      gzip -dc events.jsonl.gz | forebay pipe - myapp:save
      forebay pipe app.log postgresql:///app --table log --dir state --follow
    """
    reader = choose_input(source, follow=follow, from_start=from_start, group=group)
    sink = open_sink(dest, **{name: flags.pop(name) for name in DESTINATION_FLAGS})
    _refuse_loop(source, sink)
    options = {name: value for name, value in flags.items() if value is not None}
    _fit_to_source(options, reader)
    supervisor = Supervisor(TimeLimits(max_outage, reader.endless, options.get("put_timeout")))
    with ExitStack() as cleanup:
        cleanup.enter_context(supervisor.handling_signals())
        cleanup.enter_context(output.showing_logs(without=_topics_of_closing_line(reader)))
        if dead_letters:
            from forebay.cli.broker import PatientLetters

            letters = PatientLetters(dead_letters, supervisor.stop)
            options["dead_letters"] = cleanup.enter_context(closing(letters))
        batcher = _batcher(sink, options)
        began = time.monotonic()
        stats = _run(reader, batcher, supervisor, cleanup)
        if stats.accepted or stats.recovered or not supervisor.bad_input:
            say(_closing_line(reader, batcher, stats, time.monotonic() - began))
        if as_json:
            output.print_json(output.figures(stats, read=stats.accepted))
        for error in supervisor.errors:
            say(f"Error: {error}", "red")
    context.exit(Exit.after(stats, failed=bool(supervisor.errors) or not reader.complete()))


def _topics_of_closing_line(reader: Input) -> list[str]:
    ends_by_itself = reader.kept and not reader.endless
    return ["broken", "dead"] if ends_by_itself else ["broken"]


def _refuse_loop(source: str, sink: Sink[Any]) -> None:
    with suppress(OSError, TypeError):
        if os.path.samestat(os.stat(0 if source == "-" else source), os.stat(getattr(sink, "path", ""))):
            raise click.UsageError("SOURCE and DEST are the same file; write to another")


def _fit_to_source(options: dict[str, Any], reader: Input) -> None:
    if "put_timeout" in options and isinstance(reader, BrokerInput):
        raise click.UsageError(
            "a broker is read only as room comes, so --put-timeout cannot apply; use --max-outage"
        )
    if reader.kept and options.pop("overflow", "block") != "block":
        say("--overflow is for stdin and FIFOs. This SOURCE keeps its lines, so it waits for room.", "yellow")


def _batcher(sink: Sink[Any], options: dict[str, Any]) -> Batcher[Any]:
    options.setdefault("capacity", max(Options().capacity, 2 * options.get("batch_size", 0)))
    if options.get("overflow", "block") != "block" or "put_timeout" in options:
        # Then the batcher must be the one to find that memory is full, and not the reader before it.
        options.setdefault("capacity_bytes", max(_CAPACITY_BYTES, options.get("batch_bytes", 0)))
    if options.keys() & {"batch_bytes", "capacity_bytes"}:
        options["size"] = _size
    try:
        return Batcher(sink, retry=_RETRY, handle_sigterm=False, **options)
    except ValueError as error:
        raise click.UsageError(as_flags(error)) from None


def _size(item: Any) -> int:
    return len(item.data if isinstance(item, Unreadable) else to_json(item, fallback=str))


def _run(reader: Input, batcher: Batcher[Any], supervisor: Supervisor, cleanup: ExitStack) -> Stats:
    try:
        batcher.start()
        reader.open(batcher, supervisor.stop, cleanup)
    except (ForebayError, OSError) as error:
        batcher.close(timeout=0)
        raise Failure(re.sub(r"\bname=", "--name ", str(error))) from error

    # Rows hold no cycles, yet by default every few hundred of them set off a search for some.
    cleanup.callback(gc.set_threshold, *gc.get_threshold())
    gc.set_threshold(100_000)

    being_typed = reader.name == "stdin" and os.isatty(0)
    with progress_bar(os.path.basename(reader.name), wanted=not being_typed) as show:
        stats = supervisor.run(batcher, reader.read, lambda stats: show(stats, reader.poll()))
    try:
        return reader.finish(stats) if supervisor.reader_ended else stats
    except (ForebayError, OSError) as error:
        supervisor.errors.append(str(error))
        return stats


def _closing_line(reader: Input, batcher: Batcher[Any], stats: Stats, seconds: float) -> str:
    sentences = [output.closing_line(stats, seconds), *reader.remarks(stats)]
    if stats.dead and batcher.options.dead_letters is None:
        sentences.append(
            f"See the dead letters: {output.command_line('dead', 'list', letter_folder(batcher))}"
        )
    return " ".join(sentences)
