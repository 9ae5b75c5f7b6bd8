"""Policies compared on branches of one world, with the same luck: what each would do if it had all the traffic."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow.compute as pc
from pydantic import ValidationError

from firstlight.errors import InputError
from firstlight.evaluation import metrics
from firstlight.evaluation.statistics import paired_change
from firstlight.features.user_state import UserState
from firstlight.funnel.inputs import Request
from firstlight.funnel.slot import Fill, Pick
from firstlight.runtime.engine import Engine
from firstlight.schema import DAY, moment
from firstlight.settings import Settings, explain
from firstlight.settings.section import Section
from firstlight.simulation.loop import Loop, Slot
from firstlight.simulation.world import WorldConfig

log = logging.getLogger(__name__)

MODELS = ("two_tower", "realtime", "ranker")
WARM_UP_DAYS = 14
OWN = "your settings"


class NewestFirst(Engine):
    def fill(self, user: UserState, request: Request, rng: np.random.Generator, lap: object = None) -> Fill:
        rows = self.funnel.eligible(self.funnel.servable, request)
        newest = rows[(-self.state.table["published"][rows]).argsort()[:1]]
        return Fill(picks=[Pick(int(row), "newest", 0.0) for row in newest])


@dataclass(frozen=True)
class Variant:
    changes: Mapping[str, Any] = field(default_factory=dict)
    """Settings, as in `{"funnel.low_cap": 4}`."""
    models: tuple[str, ...] = MODELS
    engine: type[Engine] = Engine

    def settings(self, base: Settings) -> Settings:
        sections: dict[str, Any] = {}
        for key, value in self.changes.items():
            section, _, name = key.partition(".")
            if section not in ("funnel", *MODELS) or not name:
                raise InputError(f"{key} cannot be swept. Give a key of funnel, {', '.join(MODELS)}: funnel.nominated.")
            sections.setdefault(section, dict(getattr(base, section)))[name] = value
        try:
            # Built by section, since `Settings` would let the environment win over a change.
            return base.model_copy(update={name: type(getattr(base, name))(**keys) for name, keys in sections.items()})
        except ValidationError as error:
            raise InputError(f"The sweep has a bad setting:\n{explain(error)}") from error


# What platforms do today. Each keeps the slot's rules: fresh, not graduated, and not seen before.
SIMPLE = {
    "random": Variant({"funnel.uniform_share": 1}, ()),
    "newest first": Variant({}, (), NewestFirst),
    "Thompson": Variant({"funnel.uniform_share": 0, "funnel.nominated": 5_000}, ()),
    "Thompson on a sample": Variant({"funnel.uniform_share": 0}, ()),
}


class Trial:
    """One warmed-up world. Models are trained into `folder`, once for each setting of theirs."""

    def __init__(self, warm: Loop, folder: Path, realtime_every_hours: float) -> None:
        self.warm, self._folder, self._retrain = warm, folder, {"realtime": realtime_every_hours / 24}
        self._trained: dict[tuple[str, Section], Path] = {}

    def run(self, variant: Variant | None, days: float) -> Loop:
        """With no variant, there is no slot."""
        if variant is None:
            return self.warm.run(days, None)
        settings = variant.settings(self.warm.settings)
        models = {kind: self._model(kind, settings) for kind in variant.models}
        return self.warm.run(days, Slot(models, settings, variant.engine), self._retrain)

    def _model(self, kind: str, settings: Settings) -> Path:
        key = kind, getattr(settings, kind)
        if key not in self._trained:
            log.debug("Training %s", kind)
            self._trained[key] = self.warm.train(kind, self._folder / str(len(self._trained)), settings=settings)
        return self._trained[key]


def figures(loop: Loop, k: int, days: float | None = None) -> dict[str, float]:
    """A run's metrics over the whole page, or those of its first `days`. The slot's two are true expectations."""
    study = loop.study() if days is None else replace(loop.study(), end=loop.start + days * DAY)
    truth = loop.truth().filter(pc.field("timestamp") < moment(study.end))
    by_user = metrics.user_metrics(study)
    return {name: units.total for name, units in by_user.items() if units.denominators is None} | {
        "duic": metrics.duic(study, k).total,
        "impressed_items": metrics.impressed_items(study).total,
        "uploads": metrics.uploads(study).total,
        "slot_good_ctr": pc.mean(truth["good_click"]).as_py() or 0.0,
        "slot_dwell_s": pc.sum(truth["dwell_s"]).as_py() or 0.0,
    }


def sweep(
    worlds: Sequence[WorldConfig],
    settings: Settings,
    variants: Mapping[str, Variant | None],
    days: float,
    realtime_every_hours: float,
    k: int | None = None,
) -> dict[str, Any]:
    """Each variant's `figures`, as a change on the variant named `OWN`. `treatment` is its mean over the worlds."""
    for given in filter(None, variants.values()):
        given.settings(settings)  # a bad one stops the sweep before anything is trained
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in variants}
    for config in worlds:
        with TemporaryDirectory() as folder:
            trial = Trial(Loop.warm_up(config, WARM_UP_DAYS, settings), Path(folder), realtime_every_hours)
            k = k or metrics.usual_k(trial.warm.exposures, settings.gate.duic_k)
            for name, variant in variants.items():
                log.debug("Seed %d: %s", config.seed, name)
                runs[name].append(figures(trial.run(variant, days), k))
    policies = {
        name: {
            metric: asdict(paired_change(*([run[metric] for run in side] for side in (runs[OWN], found))))
            for metric in found[0]
        }
        for name, found in runs.items()
    }
    return {"simulated": True, "seeds": [config.seed for config in worlds], "days": days, "k": k, "policies": policies}
