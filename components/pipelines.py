"""The daily, hourly and index pipelines. Each takes `at`, an ISO time, and `run`, the name of its record."""

from typing import Any

from kfp import dsl, kubernetes
from kfp.dsl import Artifact, Input, PipelineTask

from firstlight.settings import Settings
from firstlight.settings.platform import PlatformSettings

from . import steps


def daily(settings: Settings) -> Any:
    """The two-tower and then the ranker, which is judged on the two-tower that won; then the page's generators."""
    return _training("daily", ["two_tower", "ranker", *settings.page.generators], settings.platform)


def hourly(settings: Settings) -> Any:
    return _training("hourly", ["realtime"], settings.platform)


def index(settings: Settings) -> Any:
    @dsl.pipeline(name="firstlight-index")
    def pipeline(at: str = "", run: str = "by-hand") -> None:
        _place(steps.refresh_indexes(run=run, at=at), settings.platform)

    return pipeline


def _training(name: str, models: list[str], settings: PlatformSettings) -> Any:
    learnings = [_learning(model, settings) for model in models]

    @dsl.pipeline(name=f"firstlight-{name}")
    def pipeline(at: str = "", run: str = "by-hand") -> None:
        validated = _place(steps.validate(run=run, at=at), settings)
        with dsl.If(validated.outputs["Output"] == True, name="data-is-sound"):  # noqa: E712
            earlier: list[PipelineTask] = []
            for learning in learnings:
                task = learning(run=run, snapshot=validated.outputs["snapshot"])
                earlier = [task.set_caching_options(False).after(*earlier)]

    return pipeline


def _learning(name: str, settings: PlatformSettings) -> Any:
    """One model, from features to promotion."""

    @dsl.pipeline(name=name.replace("_", "-"))
    def pipeline(run: str, snapshot: Input[Artifact]) -> None:
        features = _place(steps.build_features(run=run, name=name, snapshot=snapshot), settings).outputs["features"]
        trained = _place(steps.train(run=run, name=name, features=features), settings)
        if settings.gpu:
            trained.set_accelerator_type(settings.gpu).set_accelerator_limit(1)
        model = trained.outputs["model"]
        if name != "ranker":
            model = _place(steps.index(run=run, snapshot=snapshot, model=model), settings).outputs["indexed"]
        version = _place(steps.register(run=run, model=model), settings).output

        with dsl.If(version != "none", name="there-is-a-candidate"):
            evaluated = _place(steps.evaluate(run=run, name=name, version=version, features=features), settings)
            verdict = evaluated.outputs["verdict"]
            gate = _place(steps.gate(run=run, verdict=verdict), settings)
            with dsl.If(gate.outputs["Output"] == "pass", name="the-gate-passes"):
                _place(steps.promote(run=run, verdict=verdict), settings)

    return pipeline


def _place(task: PipelineTask, settings: PlatformSettings) -> PipelineTask:
    """Where and how a step runs. The names are those of kubernetes/base; the local runner passes over them."""
    # Every step reads the log or the registry, which Kubeflow's cache key does not cover.
    task.set_caching_options(False).set_retry(settings.retries, backoff_duration="10s")
    task.set_container_image(settings.image)
    task.set_cpu_request(settings.cpu).set_memory_request(settings.memory).set_memory_limit(settings.memory)
    kubernetes.mount_pvc(task, "firstlight-home", "/data")
    kubernetes.add_node_selector(task, "firstlight/home", "true")
    kubernetes.set_security_context(task, run_as_user=50000, run_as_group=0, run_as_non_root=True)
    variables = ["FIRSTLIGHT_HOME", "FIRSTLIGHT_REGISTRY__TRACKING_URI"]
    kubernetes.use_config_map_as_env(task, "firstlight", {name: name for name in variables})
    login = {"username": "MLFLOW_TRACKING_USERNAME", "password": "MLFLOW_TRACKING_PASSWORD"}
    kubernetes.use_secret_as_env(task, "firstlight-mlflow", login)
    return task
