"""Shows the many flags of `pipe --help` in groups."""

from __future__ import annotations

import click

# The flags of each group, in order. A flag that is not here is in the last group.
_GROUPS = {
    "Most used": "--table --create --dir --dry-run",
    "Input": "--format --encoding --records --delimiter --header-line --no-header --columns --null "
    "--keep-empty --decimal-comma --day-first --map --source-column --group",
    "Destination": "--key --on-conflict --add --newer --delete --type --extra --extra-column --no-ledger "
    "--dead-letters --keep-going",
    "Progress": "--follow --reload --skip-copies --from-start --name --json --help",
    "Tuning": "",
}


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        left = {max(option.opts, key=len): option for option in options}
        for title, flags in _GROUPS.items():
            group = [left.pop(flag) for flag in flags.split() or list(left) if flag in left]
            with formatter.section(title):
                formatter.write_dl([row for option in group if (row := option.get_help_record(ctx))], 22)
