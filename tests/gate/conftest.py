"""A small simulated platform, and versions that need no training library."""

import shutil

import mlflow
import pytest
from examples.own_model import DIM, export, train

from firstlight.data.records import Records
from firstlight.home import Home
from firstlight.jobs.index import write_index
from firstlight.jobs.own_model import training_data
from firstlight.jobs.snapshot import Snapshot
from firstlight.registry.versions import Registry
from firstlight.runtime import releases
from firstlight.runtime.follower import Follower
from firstlight.simulation.world import World, WorldConfig


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """A home with a week's log and an empty registry, and the files of a sound model beside it."""
    home = Home.create(tmp_path_factory.mktemp("gate") / "home")
    for stream, table in zip(("items", "users", "events"), World(WorldConfig()).warm_up(7), strict=True):
        Records(home).log.append(stream, table)
    mlflow.MlflowClient(home.tracking_uri).search_experiments()
    snapshot, folder = Snapshot(home), home.path.parent / "model"
    snapshot.resolve_thresholds()
    dataset, encoder = training_data(snapshot, "two_tower", DIM)
    folder.mkdir()
    export(train(dataset, encoder), folder)
    encoder.save(folder)
    write_index(snapshot, "two_tower", folder)
    return snapshot, folder


class Platform:
    def __init__(self, home, folder):
        self.home, self.folder = home, folder
        self.records, self.registry = Records(home), Registry(home)

    def configure(self, settings):
        (self.home.path / "firstlight.toml").write_text(settings)
        self.__init__(Home.open(self.home.path), self.folder)

    def register(self, folder=None, at=1.0):
        return self.registry.register("two_tower", folder or self.folder, {}, {}, {"cursor": f'{{"at": {at}}}'})

    def judged(self, outcome="pass", at=1.0, **more):
        """A new version with a verdict against the present champion, without the cost of a replay."""
        version, champion = self.register(at=at), self.release.get("version")
        verdict = {"model": "two_tower", "version": version, "verdict": outcome, "champion": champion, **more}
        self.registry.record("two_tower", version, verdict | {"digest": releases.digest(self.folder)}, "")
        return verdict

    def files(self, version):
        logged = self.registry.get("two_tower", version).source.removeprefix("models:/")
        return self.home.folder("mlflow") / "artifacts" / "models" / logged / "artifacts"

    @property
    def release(self):
        return releases.champions(self.records).get("two_tower", {})

    @property
    def aliases(self):
        return self.registry.aliases("two_tower")

    def serving(self):
        """The version that a server which starts now loads."""
        follower = Follower(self.records, lambda: self.records.at(None))
        follower.catch_up()
        follower.load_champions()
        return follower.engine.versions().get("two_tower")


@pytest.fixture
def platform(template, tmp_path):
    snapshot, folder = template
    shutil.copytree(snapshot.home.path, tmp_path / "home", ignore=shutil.ignore_patterns("features"))
    return Platform(Home.open(tmp_path / "home"), folder)
