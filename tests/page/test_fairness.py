import numpy as np
from tests.records import T0, click, item, shown, store
from typer.testing import CliRunner

from firstlight.cli import app
from firstlight.evaluation.fairness import group_quality
from firstlight.evaluation.study import Study


def test_only_the_group_that_is_served_worse_is_flagged(home):
    random, rates = np.random.default_rng(0), {"DE": 0.5, "FR": 0.5, "IS": 0.2}
    users = [{"user_id": f"{country}{n}", "country": country} for country in rates for n in range(60)]
    events = [
        (click if random.random() < rates[user["country"]] else shown)(user["user_id"], "a", n)
        for user in users
        for n in range(10)
    ]
    records = store(home, items=[item("a")], users=users, events=events)
    study = Study(records.exposures(), records.current("items"), T0, T0 + 100, 7, 20)
    rows = group_quality(study, records.current("users"), home.settings)
    assert {(row["group"], row["metric"]) for row in rows if row["flagged"]} == {("IS", "good_ctr"), ("IS", "dwell_s")}
    assert (
        "country IS" in CliRunner().invoke(app, ["fairness", "--home", str(home.path)], env={"COLUMNS": "200"}).output
    )
