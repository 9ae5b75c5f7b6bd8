"""A sweep's plot."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from firstlight.simulation.sweep import OWN


def plot_sweep(result: dict[str, Any], file: Path) -> None:
    """Coverage against fresh dwell: a line for each swept setting, and a point for each other policy."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes, lines = figure.subplots(), defaultdict[str, list[tuple[float, float]]](list)
    for name, found in result["policies"].items():
        point = found["duic"]["treatment"], found["fresh_dwell_s"]["treatment"] / result["days"] / 3_600
        key, _, value = name.partition("=")
        if value:
            lines[key].append(point)
        else:
            axes.plot(*point, "*" if name == OWN else "s", color="0.1" if name == OWN else "0.55", zorder=3)
        axes.annotate(value or name, point, xytext=(5, 5 if value else -12), textcoords="offset points", fontsize=8)
    for key, points in lines.items():
        axes.plot(*zip(*points, strict=True), "o-", label=key)
    axes.set_xlabel(f"Coverage: items shown {result['k']} times or more in a day (DUIC@{result['k']})")
    axes.set_ylabel("Dwell on fresh items, in hours a day")
    axes.set_title(f"Simulated: {result['days']:g} days, mean of {len(result['seeds'])} world(s)", loc="left")
    axes.margins(0.15)
    axes.grid(alpha=0.3)
    if lines:
        axes.legend()
    figure.savefig(file, dpi=150)
