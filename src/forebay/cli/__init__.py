"""The `forebay` command. Each subcommand is the object of the same name in the module of that name."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import click

from forebay.cli.output import Failure
from forebay.errors import ForebayError

COMMANDS = ("pipe", "dead", "spool", "top", "demo")


class _Commands(click.Group):
    """Imports only the subcommand that runs, and shows forebay's own errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for name in COMMANDS if find_spec(f"{__name__}.{name}")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ForebayError as error:
            raise Failure(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="forebay")
def main() -> None:
    """Batch your writes. Account for every item.

    Exit status: 0 all written, 1 failed, 2 usage, 3 finished with dead letters.
    """
