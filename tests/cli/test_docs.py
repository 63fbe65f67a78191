import re
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from forebay.cli import COMMANDS, main

MANUAL = "\n## ".join(page.read_text() for page in sorted(Path(__file__).parents[2].glob("docs/*.md")))


def commands(group=main, path=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))
        else:
            yield pytest.param((*path, name), command, id=" ".join((*path, name)))


def test_every_command_is_there():
    assert main.list_commands(click.Context(main)) == list(COMMANDS)


@pytest.mark.parametrize(("path", "command"), list(commands()))
def test_a_command_and_its_options_are_documented(path, command):
    section = MANUAL.partition(f"\n## `forebay {path[0]}`")[2].partition("\n## ")[0]
    assert f"forebay {' '.join(path)}" in section
    for option in (param for param in command.params if isinstance(param, click.Option)):
        assert option.help, f"{option.name} has no help"
        assert re.search(rf"{max(option.opts, key=len)}(?![\w-])", section), (
            f"{option.name} is not in the manual"
        )
    assert CliRunner().invoke(main, [*path, "--help"]).exit_code == 0
