"""A verdict as one HTML page, with its plots inline. It loads nothing from outside."""

import base64
import io
from collections.abc import Mapping
from typing import Any

from jinja2 import Environment
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from firstlight.evaluation.verdict import NAMES
from firstlight.schema import moment

_COLOURS = {"pass": "#1a7f37", "reject": "#cf222e", "inconclusive": "#9a6700"}
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ model }} version {{ version }}: {{ verdict }}</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; color: #1f2328 }
img { max-width: 100% } table { border-collapse: collapse } td, th { padding: .15rem 1rem .15rem 0; text-align: left }
{% for outcome, colour in colours.items() %}.{{ outcome }} { color: {{ colour }} } {% endfor %}
</style>
<h1>{{ model }} version {{ version }}: <span class="{{ verdict }}">{{ verdict }}</span></h1>
<ul>{% for reason in reasons %}<li>{{ reason }}</li>{% endfor %}</ul>
<p>Champion: {{ champion or "none" }}. Reference: {{ reference or "none" }}.
{% if checks %}{{ window.requests }} requests and {{ window.exposures }} exposures of held-out users, from
{{ time(window.start) }} to {{ time(window.end) }}, replayed as the traffic since {{ time(window.replay_start) }}.
K is {{ "%g" % k }}. Dwell is an estimate by a model fitted on the log, in seconds for each request.
Intervals are at 95%, and dwell's is widened for that model's own error.</p>
<img alt="Each change with its interval and bar, and DUIC at each K" src="data:image/svg+xml;base64,{{ plots }}">
<table><tr><th>Check<th>Against<th>Candidate<th>Theirs<th>Change<th>Interval<th>Needs<th>Outcome</tr>
{% for check in checks %}<tr><td>{{ names[check.metric] }}{% if check.users %}, {{ check.users }}{% endif %}
<td>{{ check.against }}<td>{{ "%.4g" % check.value }}<td>{{ "%.4g" % check.baseline }}
{% if check.change is none %}<td><td><td>{% else %}<td>{{ share(check.change) }}
<td>{{ share(check.low) }} to {{ share(check.high) }}<td>{{ share(check.bar) }}{% endif %}
<td class="{{ check.outcome }}">{{ check.outcome }}</tr>{% endfor %}</table>{% endif %}
{% if load and not load.fault %}<p>The load check passed.
{% if load.index_recall is not none %}Index recall: {{ "%.3f" % load.index_recall }}.{% endif %}
{% if load.keras_gap is none %}The version holds no Keras outputs to compare ONNX with.
{% else %}ONNX differs from Keras by at most {{ "%.1e" % load.keras_gap }}.{% endif %}</p>{% endif %}
<details><summary>Settings</summary><table>
{% for key, value in thresholds.items() %}<tr><td>gate.{{ key }}<td>{{ value }}</tr>{% endfor %}
</table></details></html>
"""


def verdict_page(verdict: Mapping[str, Any]) -> str:
    formats = {"time": lambda at: f"{moment(at):%Y-%m-%d %H:%M} UTC", "share": "{:+.1%}".format}
    plots = _plots(verdict) if verdict["checks"] else None
    template = Environment(autoescape=True).from_string(_PAGE)
    return template.render(**verdict, **formats, plots=plots, names=NAMES, colours=_COLOURS)


def _plots(verdict: Mapping[str, Any]) -> str:
    figure = Figure(figsize=(10, 3))
    changes, coverage = figure.subplots(1, 2, gridspec_kw={"left": 0.22, "right": 0.98, "bottom": 0.17, "wspace": 0.3})
    _changes(changes, [check for check in verdict["checks"] if check["change"] is not None and not check["users"]])
    for side, curve in verdict["coverage"].items():
        coverage.plot(list(curve), list(curve.values()), marker="o", label=side)
    coverage.set(xlabel="K", ylabel="Replayed DUIC@K", ylim=(0, None))
    coverage.legend(frameon=False, loc="upper right")
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    return base64.b64encode(image.getvalue()).decode()


def _changes(axes: Axes, checks: list[dict[str, Any]]) -> None:
    for row, check in enumerate(checks):
        colour = _COLOURS[check["outcome"]]
        axes.plot([100 * check["low"], 100 * check["high"]], [row, row], color=colour)
        axes.plot(100 * check["change"], row, "o", color=colour)
        axes.plot(100 * check["bar"], row, "|", color="black", markersize=14)
    axes.axvline(0, color="lightgrey", zorder=0)
    axes.set_yticks(range(len(checks)), ["{metric} against {against}".format(**check) for check in checks])
    axes.set(xlabel="Change, %. The interval must clear the black bar.", ylim=(len(checks) - 0.5, -0.5))
