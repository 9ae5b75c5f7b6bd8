"""Metrics, the rules and dashboard that read them, the runbook, and the server's log."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from tests.conftest import require
from tests.records import T0, click, item, store
from tests.server import eventually, recommend, serving

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "kubernetes" / "monitoring"


def samples(client):
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    return {
        (each.name, *(value for _, value in sorted(each.labels.items()))): each.value
        for family in families
        for each in family.samples
    }


def test_every_metric_that_an_alert_or_a_panel_names_is_served(home, start):
    log = store(home, items=[item("a"), item("old", -1e7)], events=[click("v", "a", 600)]).log
    log.control("champions", {"realtime": {"version": "1", "folder": "realtime/1", "promoted": T0, "indexed": T0}})
    log.control("checks", {"last": {"failed": ["events.bot"], "warned": ["events.low_volume"]}})
    for topic, value in (("verdicts", {"verdict": "reject"}), ("holds", {"by": "x"}), ("alerts", {"message": "x"})):
        log.control(topic, {"realtime": value})
    client = start()
    before = samples(client)
    recommend(client, "u", slots=2)
    found = samples(client)
    for file in ("alerts.yaml", "dashboard.json"):
        named = set(re.findall(r"firstlight_\w+", (MONITORING / file).read_text()))
        assert len(named) > 10 and named <= {key[0] for key in found}
    assert found["firstlight_log_lag_seconds",] == 3_000
    assert (found["firstlight_items", "low"], found["firstlight_items", "expired"]) == (1, 1)
    assert found["firstlight_verdicts_total", "realtime", "reject"] == 1
    assert found["firstlight_slots_total",] - before["firstlight_slots_total",] == 2


def test_the_rules_and_the_panels_queries_pass_promtool_and_the_rules_fire(tmp_path):
    require(shutil.which("promtool"), "promtool is not installed")
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    rules = [{"record": f"p{p['id']}{t['refId']}", "expr": t["expr"]} for p in panels for t in p["targets"]]
    (tmp_path / "panels.yaml").write_text(yaml.dump({"groups": [{"name": "panels", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", MONITORING / "alerts.yaml", tmp_path / "panels.yaml"], check=True)

    def case(series, alerts):
        firing = [{"labels": f'{{alertname="Firstlight{name}"}}', "value": 1} for name in alerts]
        query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "40m"}
        given = [{"series": f"firstlight_{name}", "values": values} for name, values in series.items()]
        return {"interval": "1m", "input_series": given, "promql_expr_test": [query | {"exp_samples": firing}]}

    up = {"champions": "3x45", "slots_total": "0+60x45"}
    well = up | {"served_total": "0+59x45", "log_lag_seconds": "30x45"}
    ill = up | {'check_failed{check="events.bot"}': "1x45", "log_lag_seconds": "9000x45"}
    cases = [case(well, []), case(ill, ["SlotEmpty", "FeedLagging", "TrainingStopped"]), case({}, ["ServerDown"])]
    (tmp_path / "cases.yaml").write_text(yaml.dump({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": cases}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "cases.yaml"], check=True)


@pytest.mark.slow
def test_workers_add_up_and_log_the_request_id(home, capfd):
    with serving(home, "--workers", 2) as client:
        client.headers["Connection"] = "close"
        client.post("/v1/items", json=[{"item_id": "a"}]).raise_for_status()
        processes, lines = set(), []

        def both_answer():
            refused = client.post("/v1/recommend", json={})
            eventually(lambda: lines.extend(capfd.readouterr().err.splitlines()) or "422" in "".join(lines[-5:]))
            logged = [json.loads(line) for line in lines if refused.headers["x-request-id"] in line]
            processes.update(line["process"] for line in logged)
            return len(processes) == 2

        eventually(both_answer)
        answers = [client.post("/v1/recommend", json={"user_id": f"u{n}"}) for n in range(60)]
        assert all(answer.json()["request_id"] == answer.headers["x-request-id"] for answer in answers)
        eventually(lambda: samples(client)["firstlight_request_seconds_count", "/v1/recommend", "200"] == 60)
        for _ in range(6):
            found = samples(client)
            assert found["firstlight_slots_total",] == found["firstlight_stage_seconds_count", "rank"] == 60
            assert found["firstlight_items", "low"] == 1
