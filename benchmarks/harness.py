"""Runs contenders in interleaved rounds, so that a noisy moment hits them all alike."""

from __future__ import annotations

import gc
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Run:
    """One round of one contender: `delivered` is counted at the destination."""

    seconds: float
    offered: int
    delivered: int


@dataclass(frozen=True)
class Target:
    """`ours` should reach `ratio` times the rate of the fastest of `theirs`. With none, it is only shown."""

    ours: str
    theirs: Sequence[str]
    ratio: float | None = None


@dataclass(frozen=True)
class Comparison:
    title: str
    contenders: dict[str, Callable[[], Run]]
    targets: Sequence[Target] = ()

    def report(self, rounds: int) -> list[str]:
        runs: dict[str, list[Run]] = {name: [] for name in self.contenders}
        for _ in range(rounds):
            for name, contender in self.contenders.items():
                gc.collect()
                runs[name].append(contender())
        rates = {name: median(run.offered / run.seconds for run in some) for name, some in runs.items()}
        lines = []
        for name, some in runs.items():
            lost = sum(run.offered - run.delivered for run in some) / sum(run.offered for run in some)
            lines.append(f"{name:<44}{rates[name]:>14,.0f} items/s   lost {100 * lost:.3g}%")
        for target in self.targets:
            best = max(target.theirs, key=rates.__getitem__)
            ratio = rates[target.ours] / rates[best]
            line = f"=> {target.ours} / {best} = {ratio:.2f}"
            if target.ratio is not None:
                line += f" (target {target.ratio:g}: {'met' if ratio >= target.ratio else 'MISSED'})"
            lines.append(line)
        return lines


@dataclass(frozen=True)
class Figures:
    """Measurements that are not rates. `measure` gives one round's values by label."""

    title: str
    measure: Callable[[], dict[str, float]]

    def report(self, rounds: int) -> list[str]:
        taken = [self.measure() for _ in range(rounds)]
        return [f"{label:<44}{median(map(operator.itemgetter(label), taken)):>14,.2f}" for label in taken[0]]
