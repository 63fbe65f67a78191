"""Every command and flag has help, and is in the manual."""

import re
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from forebay.cli import COMMANDS, main
from scripts.update_docs import commands, flags

PAGE = (Path(__file__).parents[2] / "docs/cli.md").read_text()
# What the page says once for several commands: its opening, and the flags that describe DEST.
SHARED = PAGE.partition("\n## ")[0] + re.search(r"generated: pipe, .*?\n\n", PAGE, re.S)[0]


def test_every_command_is_there():
    assert main.list_commands(click.Context(main)) == list(COMMANDS)


@pytest.mark.parametrize("name", dict(commands()))
def test_a_command_and_its_flags_are_documented(name):
    words = name.split()
    section = PAGE.partition(f"\n## `forebay {words[0]}`")[2].partition("\n## ")[0]
    assert re.search(rf"[` ]{words[-1]}[` ]", section)
    for flag, spelling, text in flags(name):
        assert text, f"{spelling} has no help"
        assert re.search(rf"{max(flag.opts, key=len)}(?![\w-])", section + SHARED), f"{spelling} is missing"
    assert CliRunner().invoke(main, [*words, "--help"]).exit_code == 0
