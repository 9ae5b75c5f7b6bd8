"""A sweep's plot."""

from collections import defaultdict
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from firstlight.simulation.sweep import OWN


def plot_sweep(result: dict[str, Any], file: Path) -> None:
    """Coverage against fresh dwell: a line for each swept setting, and a point for each other policy."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes, lines = figure.subplots(), defaultdict[str, list[tuple[float, float]]](list)
    markers = cycle("Xs^Dv")
    for name, found in result["policies"].items():
        point = found["duic"]["treatment"], found["fresh_dwell_s"]["treatment"] / result["days"] / 3_600
        key, _, value = name.partition("=")
        if value:
            lines[key].append(point)
            axes.annotate(value, point, xytext=(5, 5), textcoords="offset points", fontsize=8)
        elif name == OWN:
            axes.plot(*point, "k*", markersize=11, zorder=3, label=name)
        else:
            axes.plot(*point, next(markers), color="0.5", label=name)
    for key, points in lines.items():
        axes.plot(*zip(*points, strict=True), "o-", label=key)
    axes.set_xlabel(f"Coverage: items shown {result['k']} times or more in a day (DUIC@{result['k']})")
    axes.set_ylabel("Dwell on fresh items, in hours a day")
    axes.set_title(f"Simulated: {result['days']:g} days, seeds {', '.join(map(str, result['seeds']))}", loc="left")
    axes.margins(0.15)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(file, dpi=150)
