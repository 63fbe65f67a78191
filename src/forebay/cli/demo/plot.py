"""Draws the items held over time. Importing it needs matplotlib."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from forebay.cli.demo.database import DemoResult
from forebay.cli.demo.loops import CAPACITY
from forebay.cli.demo.scenarios import FOREBAY, HAND_ROLLED, SCENARIOS, Scenario

FORMATS = sorted(FigureCanvasBase.get_supported_filetypes().keys() & {"png", "svg", "pdf", "jpg", "webp"})

_COLOURS = {HAND_ROLLED: "#d55e00", FOREBAY: "#0072b2"}


def draw(results: Mapping[str, Mapping[str, DemoResult]], path: Path) -> None:
    """One panel for each scenario in `results` that can be drawn."""
    names = [name for name in results if SCENARIOS[name].has_plot]
    columns = min(len(names), 2 if len(names) == 4 else 3)
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(max(5 * columns, 7), 3.7 * rows), dpi=120, layout="constrained")
    for place, name in enumerate(names, 1):
        _panel(figure.add_subplot(rows, columns, place), SCENARIOS[name], results[name])
    figure.savefig(path)


def _panel(axes: Axes, scenario: Scenario, runs: Mapping[str, DemoResult]) -> None:
    for writer_name, run in runs.items():
        lost = f" ({run.figures['lost']:,} lost)" if run.figures["lost"] else ""
        axes.plot(*zip(*run.held, strict=True), label=writer_name + lost, color=_COLOURS.get(writer_name))
    if max(run.figures["most_held"] for run in runs.values()) > CAPACITY / 2:
        axes.axhline(CAPACITY, color="grey", linestyle=":", linewidth=1, label="forebay's capacity")
    axes.set_title(scenario.title, loc="left", fontweight="bold", pad=38)
    description = textwrap.fill(scenario.description, 66)
    axes.annotate(
        description, (0, 1), (0, 34), "axes fraction", "offset points", va="top", size=8.5, color="dimgrey"
    )
    axes.set(xlabel="seconds", ylabel="items put and not yet written", xlim=0, ylim=0)
    axes.locator_params(nbins=6)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9)
