"""The home's Feast store, and its point-in-time joins for training."""

import runpy
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from feast import Entity as FeastEntity
from feast import FeatureService, FeatureStore, FeatureView
from feast.repo_config import load_repo_config
from filelock import FileLock

from firstlight.data.records import ID, Entity, Records, query
from firstlight.features.dataset import Join
from firstlight.home import Home
from firstlight.schema import Array

_VIEWS: dict[Entity, str] = {"items": "item_content", "users": "user_profile"}


def open_store(home: Home) -> FeatureStore:
    """The store, with the definitions in the home's `feature_repo` applied."""
    repo = home.path / "feature_repo"
    config = load_repo_config(repo, repo / "feature_store.yaml")
    config.project = home.settings.instance
    defined = runpy.run_path(str(repo / "definitions.py")).values()
    with FileLock(home.folder("features") / "apply.lock"):
        store = FeatureStore(repo_path=str(repo), config=config)
        store.apply([part for part in defined if isinstance(part, FeastEntity | FeatureView | FeatureService)])
    return store


def point_in_time(records: Records, arrival: int, model: str) -> Join:
    """A join that gives each exposure the features of a model's service as they were just before it."""
    store = open_store(records.home)
    folder = records.home.folder("features")
    served = {view.name: view.features for view in store.get_feature_service(model).feature_view_projections}

    def fetch(entity: Entity, rows: pa.Table, features: list[str]) -> pa.Table:
        references = [f"{_VIEWS[entity]}:{feature}" for feature in features]
        # Feast turns deprecation warnings on, and they are about its own use of DuckDB.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return store.get_historical_features(rows.to_pandas(), references).to_arrow()

    def join(entity: Entity, exposures: pa.Table) -> tuple[pa.Table, Array]:
        name = ID[entity]
        versions = records.versions(entity, until=arrival)
        asked = _lookups(name, exposures, versions)
        if asked["event_timestamp"].null_count == len(asked):
            return versions.slice(0, 0), np.full(len(exposures), -1)

        # Feast first says which version each exposure saw, and then gives each version's wide columns once.
        with FileLock(folder / "offline.lock"):
            numbered = versions.append_column("version", pa.arange(0, len(versions)))
            pq.write_table(numbered, folder / f"{entity}.parquet")
            found = fetch(entity, query("SELECT DISTINCT * FROM asked", asked=asked.drop_null()), ["version"])
            version = query(
                f"SELECT version FROM asked LEFT JOIN found USING ({name}, event_timestamp) ORDER BY row",
                asked=asked.append_column("row", pa.arange(0, len(asked))),
                found=found,
            )["version"]
            used = pc.unique(version).drop_null().sort()
            table = versions.take(used)
            if len(table):
                features = [feature.name for feature in served[_VIEWS[entity]]]
                rows = table.select([name, "valid_from"]).rename_columns([name, "event_timestamp"])
                content = fetch(entity, rows, features).sort_by("version").drop_columns(["version", "event_timestamp"])
                for column in content.column_names:
                    field = table.field(column)
                    table = table.set_column(table.column_names.index(column), field, content[column].cast(field.type))
        return table, pc.index_in(version, used).fill_null(-1).to_numpy()

    return join


def _lookups(name: str, exposures: pa.Table, versions: pa.Table) -> pa.Table:
    """The time at which to look up each exposure's item or user; null where there is no such record.

    Feast joins a feature stamped exactly at the event's time, which could hold its outcome: hence the microsecond.
    Exposures after a record's last change all ask about that change, which leaves Feast far fewer distinct rows.
    """
    return query(
        f"""SELECT {name}, CASE WHEN changed IS NOT NULL THEN least(timestamp - INTERVAL 1 MICROSECOND, changed) END
                AS event_timestamp
            FROM exposures LEFT JOIN (SELECT {name}, max(valid_from) AS changed FROM versions GROUP BY 1) USING ({name})
            ORDER BY row""",
        exposures=exposures.select([name, "timestamp"]).append_column("row", pa.arange(0, len(exposures))),
        versions=versions.select([name, "valid_from"]),
    )
