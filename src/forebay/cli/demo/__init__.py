"""`forebay demo`: the classic failures of batching, run live and measured."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import click
from rich import box
from rich.table import Table
from rich.text import Text

from forebay.cli.demo.database import DemoResult
from forebay.cli.demo.scenarios import SCENARIOS, Scenario
from forebay.cli.output import CommandError, err, json_option, out, print_json, say

_LABELS = {
    "most_held": "most\nheld",
    "newest_written": "newest\nwritten",
    "most_in_memory": "most in\nmemory",
    "producer_seconds": "producer\ntook",
}
_SECONDS = ("longest_wait", "producer_seconds")


@click.command()
@click.argument("names", metavar="[SCENARIO]...", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option(
    "--plot",
    metavar="[FILE]",
    is_flag=False,
    flag_value="forebay-demo.png",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the items held over time, in FILE or forebay-demo.png.",
)
@json_option
def demo(names: tuple[str, ...], plot: Path | None, as_json: bool) -> None:
    """Run the classic failures, with a hand-rolled loop beside forebay.

    Every figure is measured as it runs. It needs no server, and keeps its files in a temporary folder.

    \b
    Scenarios, all by default:
      unbounded-batch  unbounded-in-flight  restarting-timer
      bad-row  outage  shutdown  kill  overflow

    \b
    Examples:
      forebay demo
      forebay demo outage --plot outage.png
    """
    chosen = {name: SCENARIOS[name] for name in names or SCENARIOS}
    draw = _plot_function(plot, chosen) if plot else None
    results = {}
    with _without_logs():
        for name, scenario in chosen.items():
            with err.status(f"Running {name}"), tempfile.TemporaryDirectory(prefix="forebay-demo-") as folder:
                results[name] = runs = dict(scenario.run(Path(folder)))
            if not as_json:
                _show(scenario, runs)
    if as_json:
        print_json(
            {
                name: {writer_name: run.figures for writer_name, run in runs.items()}
                for name, runs in results.items()
            }
        )
    if plot and draw:
        try:
            draw(results, plot)
        except OSError as error:
            raise CommandError(f"cannot write the plot: {error}; choose another file") from error
        say(f"The plot is in {plot}")


def _plot_function(
    path: Path, chosen: Mapping[str, Scenario]
) -> Callable[[Mapping[str, Mapping[str, DemoResult]], Path], None]:
    """Check that the plot can be drawn before any scenario runs."""
    try:
        from forebay.cli.demo.plot import FORMATS, draw
    except ModuleNotFoundError as error:
        raise CommandError("--plot needs matplotlib; install forebay with its plot extra") from error
    if path.suffix[1:].lower() not in FORMATS:
        raise click.UsageError(f"give --plot a file that ends in .{', .'.join(FORMATS)}, after any scenario")
    if not path.parent.is_dir():
        raise click.UsageError("the folder of the --plot file is missing; make it first")
    if not any(scenario.has_plot for scenario in chosen.values()):
        raise click.UsageError("shutdown and kill have no plot; add another scenario, or leave out --plot")
    return draw


def _show(scenario: Scenario, runs: Mapping[str, DemoResult]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, header_style="none")
    table.add_column(no_wrap=True)
    for figure in scenario.columns:
        table.add_column(_LABELS.get(figure, figure.replace("_", "\n")), justify="right")
    for writer_name, run in runs.items():
        table.add_row(writer_name, *(_cell(figure, run.figures[figure]) for figure in scenario.columns))
    out.print(Text(scenario.title, "bold"), Text(scenario.description, "dim"), sep="\n")
    out.print(table)
    out.line()


def _cell(figure: str, value: float) -> Text:
    is_bad = value and figure in ("lost", "written_twice")
    return Text(f"{value:.2f} s" if figure in _SECONDS else f"{value:,}", "bold red" if is_bad else "")


@contextmanager
def _without_logs() -> Iterator[None]:
    """Silence forebay's log, since the tables report the same failures."""
    logger, handler = logging.getLogger("forebay"), logging.NullHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
