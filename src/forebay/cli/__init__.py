"""The `forebay` command. Each subcommand is the object of the same name in the module of that name."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

import click

from forebay.cli.output import CommandError, safe
from forebay.errors import ForebayError
from forebay.model.url import MAY_HOLD_A_SECRET

COMMANDS = ("pipe", "dead", "spool", "top", "demo")


class _Commands(click.Group):
    """Imports only the subcommand that runs, and shows errors with no traceback and no password."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["forebay.arguments"] = list(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                if sys.stdout:
                    sys.stdout.flush()  # at exit, Python would print a traceback for a closed pipe
        except click.UsageError as error:
            message = _without_secrets(error.format_message(), ctx.meta["forebay.arguments"])
            if message == error.format_message():
                raise
            raise click.UsageError(message, error.ctx) from None
        except BrokenPipeError:
            raise  # the reader of our output has left, which click ends quietly
        except (ForebayError, OSError) as error:
            raise CommandError(str(error)) from error


def _without_secrets(message: str, arguments: list[str]) -> str:
    """A usage error quotes the argument at fault, which may be a mistyped or misplaced URL."""
    for argument in sorted(arguments, key=len, reverse=True):
        value = argument.partition("=")[2] if argument.startswith("--") else argument
        if MAY_HOLD_A_SECRET.search(value):
            for spelling in repr(value)[1:-1], safe(value), value:
                message = message.replace(spelling, "<URL>")
    return message


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="forebay")
def main() -> None:
    """Batch your writes. Account for every item.

    Exit status: 0 all written, 1 failed, 2 usage, 3 finished with dead letters.
    """
