"""What an experiment can hope to detect, judged from the log before it."""

from typing import Any

import pyarrow as pa

from firstlight.evaluation import metrics
from firstlight.evaluation.experiment import by_corpus, corpus_metrics, study_of
from firstlight.evaluation.statistics import days_needed, detectable_effect
from firstlight.runtime.experiments import Experiment
from firstlight.schema import DAY, seconds

WINDOWS_DAYS = (1, 3, 7, 14)


def plan(experiment: Experiment, exposures: pa.Table, items: pa.Table, effect: float) -> dict[str, Any]:
    """Each metric's `detectable` change after `days`, the longest window that the log covers, and its `days_needed`.

    Either is None where the log is too thin to say, or no length of experiment would be enough.
    """
    times = seconds(exposures["timestamp"])
    # Whole UTC days, which are what DUIC counts.
    end = float(times.max() // DAY * DAY) if len(times) else 0.0
    windows = [days for days in WINDOWS_DAYS if len(times) and end - days * DAY >= times.min() // DAY * DAY]
    found: dict[str, dict[float, float | None]] = {}
    adding = experiment.scope == "page"
    for days in windows:
        study, share = study_of(experiment, exposures, items, end - days * DAY, end), experiment.share
        described = metrics.describe(study)
        drawn = by_corpus(experiment, study, described) if experiment.co_diverted else {}
        for name, units in (corpus_metrics(experiment, study) | metrics.summed(study, described, "user")).items():
            found.setdefault(name, {})[days] = detectable_effect(units, share, share, drawn.get(name), adding)
    rows = [
        {"metric": name, "detectable": by_days[windows[-1]]}
        | {"days_needed": days_needed({days: size for days, size in by_days.items() if size}, effect)}
        for name, by_days in found.items()
    ]
    return {"days": max(windows, default=0), "effect": effect, "metrics": rows}
