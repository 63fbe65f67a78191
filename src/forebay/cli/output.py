"""What the commands show: results on stdout, everything else on stderr, and users' text always as text."""

from __future__ import annotations

import json
import logging
import os
import shlex
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from enum import IntEnum

import click
from rich.console import Console

from forebay.model.stats import Stats


class _StderrConsole(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit. But Ctrl-C also ends the `tee` in `2>&1 | tee log`, and the drain must go on.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())


out = Console(markup=False, emoji=False, highlight=False)
err = _StderrConsole(markup=False, emoji=False, highlight=False, stderr=True)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON on stdout.")


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    DEAD_LETTERS = 3

    @classmethod
    def after(cls, stats: Stats, *, failed: bool = False) -> Exit:
        """The status of a run that ended with these figures."""
        if failed or stats.pending:
            return cls.FAILED
        return cls.DEAD_LETTERS if stats.dead else cls.OK


class CommandError(click.ClickException):
    """Ends the command with status 1 and one message, which names the cause and the way out."""

    exit_code = Exit.FAILED

    def format_message(self) -> str:
        return safe(self.message)


@contextmanager
def usage_errors(prefix: str = "") -> Iterator[None]:
    """Show what a constructor says of its arguments as a usage error, and a missing driver as a failure."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise click.UsageError(safe(f"{prefix}{error}")) from None
    except ImportError as error:
        raise CommandError(str(error)) from None


def safe(text: object, limit: int | None = None) -> str:
    """`text` on one line, with what a terminal would act on spelled out, cut to `limit` characters."""
    shown = str(text)
    if limit is not None and len(shown) > limit:
        shown = shown[: limit - 1] + "…"
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shown)


def say(text: object, style: str | None = None) -> None:
    """Print one line on stderr. It is never wrapped, so a command in it can be copied."""
    with surviving_stderr():
        err.print(safe(text), style=style, soft_wrap=True)


@contextmanager
def surviving_stderr() -> Iterator[None]:
    """Carry on if stderr cannot be written, as when its terminal has closed."""
    try:
        yield
    except OSError:
        err.on_broken_pipe()


def keep_stdout_for_json() -> None:
    """With --json, send what users' code prints to stderr until the command ends."""
    context = click.get_current_context(silent=True)
    if context is not None and context.params.get("as_json") and "forebay.stdout" not in context.meta:
        context.meta["forebay.stdout"] = sys.stdout
        context.with_resource(redirect_stdout(sys.stderr))


def print_json(value: object) -> None:
    """Print `value` as one line of ASCII JSON on stdout."""
    click.echo(json.dumps(value), click.get_current_context().meta.get("forebay.stdout"))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def command_line(*words: str | os.PathLike[str]) -> str:
    """A forebay command, quoted so that it can be pasted into a shell."""
    return shlex.join(["forebay", *(os.fspath(word) for word in words)])


def figures(stats: Stats, **more: object) -> dict[str, object]:
    """What `--json` prints at the end of a run."""
    return {**more, **asdict(stats)}


def closing_line(stats: Stats, seconds: float, *, skipped: int = 0, ignored: int = 0) -> str:
    """One sentence in which what came in adds up to where it went.

    Args:
        skipped: Rows that `--map` left out, which the batcher never saw.
        ignored: Rows that the batcher counts as written, but that the table kept its own row in place of.
    """
    read = stats.accepted + skipped
    came = [f"Read {read:,}"] if read or not stats.recovered else []
    if stats.recovered:
        came.append(f"{'recovered' if came else 'Recovered'} {stats.recovered:,}")
    ignored = min(ignored, stats.written)
    went = [f"{stats.written - ignored:,} written", count(stats.dead, "dead letter")]
    if ignored:
        went.append(f"{ignored:,} ignored as already in the table")
    if skipped:
        went.append(f"{skipped:,} skipped by --map")
    if stats.dropped:
        went.append(f"{stats.dropped:,} dropped")
    if stats.pending:
        went.append(f"{stats.pending:,} unwritten")
    return f"{' and '.join(came)} in {seconds:.1f} s: {', '.join(went)}."


class _PlainHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "red" if record.levelno >= logging.ERROR else "yellow")


@contextmanager
def showing_logs(*, without: Collection[str] = ()) -> Iterator[None]:
    """Show forebay's warnings and errors as plain lines, above any progress bar.

    Args:
        without: The topics of messages that the command would only repeat.
    """
    logger, handler = logging.getLogger("forebay"), _PlainHandler(logging.WARNING)
    handler.addFilter(lambda record: getattr(record, "forebay_topic", None) not in without)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
