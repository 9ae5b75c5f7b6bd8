"""Runs data checks with Great Expectations, and renders its Data Docs."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import great_expectations as gx
import pyarrow as pa
from great_expectations.core import ExpectationSuiteValidationResult, ExpectationValidationResult, RunIdentifier
from great_expectations.data_context.types.base import (
    DataContextConfig,
    InMemoryStoreBackendDefaults,
    ProgressBarsConfig,
)
from great_expectations.expectations.expectation import ColumnMapExpectation
from great_expectations.render.renderer import ValidationResultsPageRenderer
from great_expectations.render.view import DefaultJinjaPageView

from firstlight.data.findings import Outcome
from firstlight.errors import FirstlightError

SAMPLE_ROWS = 3
# The most that Great Expectations will list.
_LISTED_ROWS = 200

# Data Docs load their scripts, styles and images from other hosts, so those go, and this stands in for them.
_OUTSIDE = re.compile(r"<(script|style|nav)\b.*?</\1>|</?(link|img|a)\b[^>]*>", re.DOTALL)
_STYLE = """<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70rem; margin: auto; padding: 1rem; overflow-wrap: anywhere }
h5 { font-size: 1.1em; margin: 1.5em 0 0 } table { border-collapse: collapse; width: 100% } i { font-style: normal }
td, th { border-bottom: 1px solid #ccc; padding: .3rem .6rem; text-align: left }
.modal, footer, .col-lg-2, .collapse, p:has(+ .collapse), #section-1 i { display: none }
i.text-danger::before { content: "Failed"; color: #b3261e } i.text-success::before { content: "Passed"; color: #14713d }
</style></head>"""


@dataclass(frozen=True)
class Check:
    name: str
    """Its first word names the suite."""
    rows: pa.Table
    expectation: ColumnMapExpectation
    """Over a column of numbers or truth values, which keeps users' text out of the Data Docs."""
    # What is wrong when it fails, and what to do.
    fault: str
    fix: str
    blocks: bool = True
    trace: Callable[[list[int]], dict[str, Any]] | None = None
    """Where `rows` are summaries: given the failing ones, the fields of the outcome that say what lies behind them."""


def sample_of(rows: pa.Table) -> list[dict[str, str]]:
    listed = rows.slice(0, SAMPLE_ROWS).to_pylist()
    return [{name: str(value)[:80] for name, value in row.items() if value is not None} for row in listed]


def validate(checks: Sequence[Check]) -> list[ExpectationValidationResult]:
    """Each check's result. A suite's checks over equally many rows share a batch, with a column for each."""
    config = DataContextConfig(
        store_backend_defaults=InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
        progress_bars=ProgressBarsConfig(globally=False),
        analytics_enabled=False,
    )
    asset = gx.get_context(config, mode="ephemeral").data_sources.add_pandas("log").add_dataframe_asset("records")
    batches = asset.add_batch_definition_whole_dataframe("all")
    suites: defaultdict[tuple[str, int], list[Check]] = defaultdict(list)
    for check in checks:
        suites[check.name.partition(".")[0], len(check.rows)].append(check)
    results: dict[str, ExpectationValidationResult] = {}
    for (name, _), members in suites.items():
        table = pa.table({check.name: check.rows[check.expectation.column] for check in members})
        suite = gx.ExpectationSuite(name, [check.expectation.copy(update={"column": check.name}) for check in members])
        batch = batches.get_batch({"dataframe": table.to_pandas()})
        form = {"result_format": "SUMMARY", "partial_unexpected_count": _LISTED_ROWS}
        results |= {_column(result): result for result in batch.validate(suite, result_format=form).results}
    return [results[check.name] for check in checks]


def outcome(check: Check, result: ExpectationValidationResult) -> Outcome:
    if not result.result:
        raise FirstlightError(f"The check {check.name} could not run: {result.exception_info}")
    fields = {"rows": len(check.rows), "offending": result.result["unexpected_count"], "fault": check.fault}
    if not result.success:
        places = result.result["partial_unexpected_index_list"]
        first = check.rows.take(places)
        since = first["timestamp"][0].as_py() if "timestamp" in first.column_names else None
        fields |= check.trace(places) if check.trace else {"sample": sample_of(first)}
        fields |= {"since": since.timestamp()} if since else {}
    return Outcome(check.name, check.blocks, bool(result.success), fix=check.fix, **fields)


def data_docs(results: list[ExpectationValidationResult]) -> str:
    """One page for a whole run, which loads nothing."""
    passed = sum(bool(result.success) for result in results)
    statistics = {
        "evaluated_expectations": len(results),
        "successful_expectations": passed,
        "unsuccessful_expectations": len(results) - passed,
        "success_percent": 100 * passed / len(results),
    }
    meta = {
        "run_id": RunIdentifier("check", datetime.now(UTC)),
        "expectation_suite_name": "Data checks",
        "great_expectations_version": gx.__version__,
    }
    whole = ExpectationSuiteValidationResult(
        passed == len(results), results, "Data checks", statistics=statistics, meta=meta
    )
    page = DefaultJinjaPageView().render(ValidationResultsPageRenderer().render(whole), show_how_to_buttons=False)
    return _OUTSIDE.sub("", page).replace("</head>", _STYLE, 1)


def _column(result: ExpectationValidationResult) -> str:
    assert result.expectation_config
    return str(result.expectation_config.kwargs["column"])
