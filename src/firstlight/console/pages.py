"""Turns views into HTML. Every value is escaped."""

import functools
import re
from importlib.resources import files
from itertools import pairwise
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markdown_it import MarkdownIt
from markupsafe import Markup

from firstlight.schema import DAY, moment

# No script runs, and nothing is fetched.
POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; base-uri 'none'"
TITLES = {
    "overview": "Health",
    "funnel": "Funnel",
    "trends": "Coverage and dwell",
    "models": "Models",
    "checks": "Data checks",
    "experiments": "Experiments",
    "items": "Items",
    "users": "Users",
    "runbook": "Runbook",
}


def render(views: dict[str, dict[str, Any]], links: dict[str, str | None], now: float, live: bool = True) -> str:
    """One document of these views. In one that is not `live`, links lead to its own sections."""
    shared = {"live": live, "links": links, "views": TITLES, "now": now}
    sections = {
        name: Markup(_environment().get_template(f"{name}.html").render(shared | values))
        for name, values in views.items()
    }
    return _environment().get_template("page.html").render(shared, sections=sections, policy=POLICY)


@functools.cache
def runbook() -> dict[str, Any]:
    """Headings get the anchors that GitHub gives them."""
    text = files(__package__).joinpath("runbook.md").read_text("utf-8")
    markdown = MarkdownIt("js-default")
    # Links to the other docs have nowhere to lead here.
    tokens = markdown.parse(re.sub(r"\[([^]]+)\]\(([^#)][^)]*)\)", r"\1 (`docs/\2`)", text))
    for token, heading in pairwise(tokens):
        if token.type == "heading_open":
            token.attrSet("id", re.sub(r"[^\w -]", "", heading.content.lower()).replace(" ", "-"))
    return {"text": Markup(markdown.renderer.render(tokens, markdown.options, {}))}


@functools.cache
def _environment() -> Environment:
    loader = PackageLoader(__package__)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "time": lambda at: f"{moment(at):%Y-%m-%d %H:%M} UTC",
        "span": _span,
        "count": "{:,.0f}".format,
        "figure": _figure,
        "brief": _brief,
        "percent": "{:.1%}".format,
        "change": "{:+.1%}".format,
        "code": _code,
    }
    return environment


def _span(seconds: float) -> str:
    for unit, length in (("days", DAY), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(seconds, 0):.0f} seconds"


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 1_000 else f"{value:.3g}"


def _brief(value: float) -> str:
    size, suffix = next((unit for unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if value >= unit[0]), (1, ""))
    return _figure(round(value / size, 3)) + suffix


def _code(text: str) -> Markup:
    """Text whose `backticks` mark code."""
    parts = enumerate(text.split("`"))
    return Markup().join(Markup("<code>{}</code>").format(part) if n % 2 else part for n, part in parts)
