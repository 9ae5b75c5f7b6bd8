"""Runs data checks with Great Expectations."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import great_expectations as gx
import pandas as pd
import pyarrow as pa
from great_expectations.data_context.types.base import (
    DataContextConfig,
    InMemoryStoreBackendDefaults,
    ProgressBarsConfig,
)
from great_expectations.expectations.expectation import Expectation

from firstlight.errors import FirstlightError

SAMPLE_ROWS = 3


@dataclass(frozen=True)
class Check:
    name: str
    rows: pa.Table
    expectation: Expectation
    # What is wrong when it fails, and what to do.
    fault: str
    fix: str
    blocks: bool = True


@dataclass(frozen=True)
class Outcome:
    name: str
    blocks: bool
    passed: bool
    rows: int
    # None where the check judges the table and not its rows.
    offending: int | None
    sample: list[dict[str, Any]]
    fault: str
    fix: str

    def __str__(self) -> str:
        count = "" if self.offending is None else f"{self.offending:,} of {self.rows:,} "
        sample = "".join(f"\n    {json.dumps(row, ensure_ascii=False)}" for row in self.sample)
        return f"{self.name}: {count}{self.fault}. {self.fix}.{sample}"


def evaluate(checks: Iterable[Check]) -> list[Outcome]:
    config = DataContextConfig(
        store_backend_defaults=InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
        progress_bars=ProgressBarsConfig(globally=False),
        analytics_enabled=False,
    )
    context = gx.get_context(config, mode="ephemeral")
    asset = context.data_sources.add_pandas("log").add_dataframe_asset("records")
    batches = asset.add_batch_definition_whole_dataframe("all")
    outcomes = []
    for check in checks:
        # Great Expectations copies the frame for each metric, so it gets only the column that it judges.
        column = getattr(check.expectation, "column", None)
        frame = (check.rows.select([column]) if column else check.rows).to_pandas(types_mapper=_keep_text_in_arrow)
        verdict = batches.get_batch({"dataframe": frame}).validate(check.expectation, result_format="SUMMARY")
        if not verdict.result:
            raise FirstlightError(f"The check {check.name} could not run: {verdict.exception_info}")
        outcomes.append(_outcome(check, bool(verdict.success), verdict.result))
    return outcomes


def _keep_text_in_arrow(type_: pa.DataType) -> Any:
    return pd.StringDtype("pyarrow") if type_ == pa.string() else None


def _outcome(check: Check, passed: bool, result: dict[str, Any]) -> Outcome:
    indices = [] if passed else result.get("partial_unexpected_index_list", [])[:SAMPLE_ROWS]
    rows = [check.rows.slice(index, 1).to_pylist()[0] for index in indices]
    sample = [{name: str(value)[:80] for name, value in row.items() if value is not None} for row in rows]
    offending = result.get("unexpected_count")
    return Outcome(check.name, check.blocks, passed, len(check.rows), offending, sample, check.fault, check.fix)
