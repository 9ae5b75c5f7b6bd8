"""A version as an MLflow model. MLflow stores this file with the version and runs it on load, so nothing is pickled."""

from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel, PythonModelContext

from firstlight.registry.signature import embed
from firstlight.runtime.towers import load_towers


class FirstlightModel(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        self.towers = load_towers(Path(context.artifacts["model"]))

    def predict(
        self, context: PythonModelContext, model_input: pd.DataFrame, params: dict[str, Any] | None = None
    ) -> Any:
        return embed(self.towers, model_input, (params or {}).get("tower", "item"))


set_model(FirstlightModel())
