"""An experiment's results: whether they can be trusted, and each arm's change on the control."""

from collections import Counter
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.evaluation import metrics
from firstlight.evaluation.crossing import MAX_CROSSED, crossings
from firstlight.evaluation.slices import user_slices
from firstlight.evaluation.statistics import MIN_UNITS, Change, SampleRatio, relative_change, sample_ratio
from firstlight.evaluation.study import Study, Units
from firstlight.runtime.experiments import Experiment
from firstlight.schema import DAY, Array
from firstlight.settings.slot import FunnelSettings

# For each of activity, language, country and segment, the largest groups.
MAX_SLICES = 10
_SLOT_METRICS = ("slot_dwell_s", "slot_good_ctr")
_PAGE_METRICS = ("discoverable_corpus", "uploads")
_IN_SLOT = pc.field("source") == "fresh"

Arms = list[dict[str, Units]]


def study_of(experiment: Experiment, exposures: pa.Table, items: pa.Table, start: float, end: float) -> Study:
    rule = experiment.max_age_days, experiment.graduation
    return Study(exposures, items, start, end, *rule, "item" if experiment.split == "item" else "provider")


def corpus_metrics(experiment: Experiment, study: Study) -> dict[str, Units]:
    """Those that the design can measure. Arms that share the main feed compete in it, so there only the slot counts."""
    if not experiment.co_diverted:
        return {}
    if experiment.scope == "page":
        return metrics.corpus_metrics(study, experiment.k, experiment.discovered_positives, experiment.discovered_days)
    slot = replace(study, exposures=study.exposures.filter(_IN_SLOT))
    return {"duic": metrics.duic(slot, experiment.k), "impressed_items": metrics.impressed_items(slot)}


def by_corpus(experiment: Experiment, study: Study, described: pa.Table, held: Array | None = None) -> dict[str, Units]:
    """The user metrics of these exposures by the unit of the corpus, or of the part of it that `held` masks.

    In the slot's scope the main feed's share owes nothing to the draw of the corpus, so it is spread over the slots.
    """
    shared = described.slice(0, 0)
    if experiment.scope == "slot":
        in_slot = pc.equal(described["source"], "fresh").fill_null(False)
        described, shared = described.filter(in_slot), described.filter(pc.invert(in_slot))
    own, rest = (metrics.summed(study, part, "corpus") for part in (described, shared))
    return {name: _spread(units if held is None else units.where(held), rest[name]) for name, units in own.items()}


def _spread(units: Units, rest: Units) -> Units:
    assert units.denominators is not None
    weights = units.denominators if units.denominators.any() else np.ones(len(units))
    return Units(units.ids, units.values + rest.total * weights / weights.sum(), weights)


class Analysis:
    """`study` covers the experiment, and `decisions` is the decision log."""

    def __init__(self, experiment: Experiment, study: Study, decisions: pa.Table) -> None:
        self.experiment, self.study, self._decisions = experiment, study, decisions
        self._places = range(len(experiment.arms))
        self._described = metrics.describe(study)
        self._exposure_arm = experiment.arms_of(self._described["user_id"])
        self._corpus = corpus_metrics(experiment, study)
        self._corpus_arm = experiment.arms_of(self._corpus["duic"].ids) if self._corpus else np.empty(0, np.int64)

    def result(self, users: pa.Table | None = None, settings: FunnelSettings | None = None) -> dict[str, Any]:
        """Ready for JSON. With `users` and the funnel's `settings`, it includes the slices."""
        corpus_units = np.bincount(self._corpus_arm + 1, minlength=len(self._places) + 1)[1:].tolist()
        arms = zip(self.experiment.arms, self.user_arms, corpus_units, strict=True)
        return {
            "arms": [{"name": arm.name, "users": len(own["dwell_s"]), "corpus": units} for arm, own, units in arms],
            "sample_ratio": {side: ratio._asdict() for side, ratio in self._sample_ratios.items()},
            "crossed": self._crossed,
            "withheld": self.withheld,
            "results": self._rows(self.corpus_arms) + self._user_rows(self.user_arms),
            "uploads_over_time": self._uploads_over_time(),
            "slices": [] if users is None or settings is None else self._slices(users, settings),
        }

    @cached_property
    def corpus_arms(self) -> Arms:
        """Each arm's corpus metrics."""
        return self._by_corpus_arm(self._corpus)

    @cached_property
    def user_arms(self) -> Arms:
        """Each arm's user metrics."""
        return self._user_arms(np.ones(len(self._described), bool))

    @cached_property
    def withheld(self) -> dict[str, str]:
        """The metrics that are not reported, each with the reason."""
        design, names = self.experiment, [*self._corpus, *self.user_arms[0]]
        if not design.co_diverted:
            unmeasured = dict.fromkeys(("duic", "impressed_items", *_PAGE_METRICS), "the arms share one corpus")
        elif design.scope == "slot":
            unmeasured = dict.fromkeys(_PAGE_METRICS, "the arms share the main feed")
        else:
            unmeasured = {"uploads": "a provider's items are in every arm"} if design.split == "item" else {}
        if self.study.end - self.study.start < design.discovered_days * DAY:
            unmeasured.setdefault("discoverable_corpus", f"no item has had its {design.discovered_days:g} days yet")
        spoiled: dict[str, str] = {}
        for where, counts in sorted(self._crossed.items()):
            if counts["crossed"] > MAX_CROSSED * counts["exposures"]:
                why = "{crossed:,} of {exposures:,} exposures crossed arms".format(**counts)
                why += " in the slot" if where == "slot" else " in the main feed"
                spoiled |= {name: why for name in names if where == "slot" or name not in _SLOT_METRICS}
        for side, ratio in self._sample_ratios.items():
            if ratio.mismatch:
                spoiled |= dict.fromkeys(names, f"the arms' {side} do not fit equal shares (p = {ratio.p_value:.1g})")
        return spoiled | unmeasured

    @cached_property
    def _crossed(self) -> dict[str, dict[str, int]]:
        return crossings(self.experiment, self.study, self._decisions)

    @cached_property
    def _sample_ratios(self) -> dict[str, SampleRatio]:
        counts = {"users": [len(arm["dwell_s"]) for arm in self.user_arms]}
        if self._corpus:
            counts[f"{self.experiment.split}s"] = [len(arm["duic"]) for arm in self.corpus_arms]
        return {side: sample_ratio(found, [1] * len(found)) for side, found in counts.items()}

    def _by_corpus_arm(self, measured: dict[str, Units]) -> Arms:
        arms = {name: self.experiment.arms_of(units.ids) for name, units in measured.items()}
        return [{name: units.where(arms[name] == place) for name, units in measured.items()} for place in self._places]

    def _own(self, place: int, among: Array | bool) -> pa.Table:
        return self._described.filter((self._exposure_arm == place) & among)

    def _user_arms(self, among: Array) -> Arms:
        return [metrics.summed(self.study, self._own(place, among), "user") for place in self._places]

    def _user_rows(self, arms: Arms, among: Array | bool = True) -> list[dict[str, Any]]:
        if not self.experiment.co_diverted:
            return self._rows(arms)
        masks = ((self._own(place, among), self._corpus_arm == place) for place in self._places)
        return self._rows(arms, [by_corpus(self.experiment, self.study, *mask) for mask in masks])

    def _rows(self, arms: Arms, drawn: Arms | None = None) -> list[dict[str, Any]]:
        def change(name: str, place: int) -> Change:
            corpus = (drawn[0][name], drawn[place][name]) if drawn else None
            return relative_change(arms[0][name], arms[place][name], corpus, self.experiment.scope == "page")

        return [
            {"arm": arm.name, "metric": name, **asdict(found := change(name, place)), "significant": found.significant}
            for place, arm in enumerate(self.experiment.arms[1:], 1)
            for name in arms[0]
            if name not in self.withheld
        ]

    def _uploads_over_time(self) -> list[dict[str, Any]]:
        if "uploads" in self.withheld:
            return []
        periods = self.study.periods(7 if self.study.end - self.study.start >= 14 * DAY else 1)
        return [
            {"start": period.opening, "end": period.end, **row}
            for period in periods
            for row in self._rows(self._by_corpus_arm({"uploads": metrics.uploads(period)}))
        ]

    def _slices(self, users: pa.Table, settings: FunnelSettings) -> list[dict[str, Any]]:
        rows, shown = [], Counter[str]()
        groups = sorted(user_slices(self.study, users, settings).items(), key=lambda pair: (pair[0][0], -len(pair[1])))
        for (dimension, group), ids in groups:
            shown[dimension] += 1
            if shown[dimension] <= MAX_SLICES and len(ids) * self.experiment.share >= MIN_UNITS:
                among = pc.is_in(self._described["user_id"], ids).to_numpy()
                found = self._user_rows(self._user_arms(among), among)
                rows += [{"dimension": dimension, "group": group, **row} for row in found]
        return rows
