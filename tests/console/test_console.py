"""The console and the report: as text, and in headless Chromium behind a real server."""

import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.expected_conditions import staleness_of
from selenium.webdriver.support.wait import WebDriverWait
from tests.conftest import require, run_cli
from tests.records import T0, click, item, shown, store
from tests.server import KEY, recommend, serving

from firstlight.console import pages
from firstlight.data.answers import TOPIC, Answer
from firstlight.evaluation.verdict import Check, Verdict
from firstlight.home import Home
from firstlight.jobs import experiments
from firstlight.jobs.check import run_checks
from firstlight.runtime.experiments import Arm, Design
from firstlight.schema import DAY, moment

EVIL = '"><img src=x onerror=alert(1)><script>alert(2)</script>`<i>`&#/?'
PATHS = ["/console", *(f"/console/{name}" for name in list(pages.TITLES)[1:]), "/console/data-docs/latest", "/docs"]
HEADINGS = ["Funnel", "Coverage and dwell", "Models", "Data checks", "Experiments", "Items", "this user", "Runbook"]


@pytest.fixture
def troubled(home):
    """Four days up to `T0`, whose last hour holds a bot, with HTML in every text that a user can set."""
    hours = range(-4 * 24, 0)
    events = [shown(f"u{hour}-{n}", "old", hour * 3_600 + n) for hour in hours for n in range(12)]
    events += [click(f"u{hour}-{n}", "old", hour * 3_600 + n) for hour in hours for n in range(5)]
    events += [click(EVIL, "old", n - 500) for n in range(400)] + [shown("u", EVIL, -1, source=EVIL)]
    evil = item(EVIL, -DAY, title=EVIL, provider_id=EVIL, topics=[EVIL], category=EVIL)
    log = store(home, items=[evil, item("old", -9 * DAY), item("later", DAY)], events=events).log
    verdict = Verdict(checks=[Check("dwell", "the champion", "reject", 1, 2, -0.1, -0.5, -0.6, -0.4, EVIL)]).as_dict()
    log.control("verdicts", {"ranker": verdict | {"model": "ranker", "version": "7"}})
    log.control("alerts", {"x": {"message": EVIL, "at": T0}})
    log.control("holds", {"ranker": {"by": EVIL, "reason": EVIL}})
    log.control(TOPIC, {"x": Answer("exclude", 0, 1, EVIL, EVIL, EVIL)._asdict()})
    experiments.create(home, Design(name="cap", split="user", arms=(Arm(name="a"), Arm(name="b"))), T0 - 2 * DAY)
    experiments.analyze_running(home)
    run_checks(home)
    return home


@contextmanager
def chromium():
    require(shutil.which("chromedriver"), "Chromium and its driver are not installed")
    options = webdriver.ChromeOptions()
    # The sandbox does not start in a container. The resolver rule keeps the browser to loopback.
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser


def resize(browser, width):
    metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def read(browser):
    """A page's text, once it is known to load nothing, to hold no injected element and to fit a phone."""
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert not browser.find_elements(By.CSS_SELECTOR, "script, img, main i")
    resize(browser, 375)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 375, browser.current_url
    resize(browser, 1280)
    return browser.find_element(By.TAG_NAME, "body").text


def follow(browser, element):
    element.click()
    WebDriverWait(browser, 60, 0.05).until(staleness_of(element))
    return read(browser)


def walk(browser, client):
    browser.get(str(client.base_url.copy_with(username="on-call", password=KEY, path="/console")))
    texts = {"Health": read(browser)}
    for link, heading in zip(list(pages.TITLES.values())[1:], HEADINGS, strict=True):
        texts[link] = follow(browser, browser.find_element(By.LINK_TEXT, link))
        assert heading in browser.find_element(By.TAG_NAME, "h1").text
    return texts | {link: follow(browser, browser.find_element(By.LINK_TEXT, link)) for link in ("API", "Data Docs")}


def look_up(browser, client, page, id_):
    browser.get(f"{client.base_url}/console/{page}")
    browser.find_element(By.NAME, "id").send_keys(id_)
    return follow(browser, browser.find_element(By.TAG_NAME, "button"))


@pytest.mark.slow
def test_a_browser_walks_every_page_of_an_empty_home(home):
    with serving(home) as client, chromium() as browser:
        texts = walk(browser, client)
        assert "The slot is empty" in texts["Health"]
        assert "No exposures yet" in texts["Coverage and dwell"]
        assert "No model has been judged" in texts["Models"]
        assert all("have not run yet" in texts[page] for page in ("Data checks", "Data Docs"))
        assert "No experiments yet" in texts["Experiments"]
        assert "No item is fresh" in texts["Items"]
        assert all(word in texts["API"] for word in ("/v1/recommend", "shadow", "dwell_s"))
        assert f"There is no item “{EVIL}”" in look_up(browser, client, "items", EVIL)
        assert "None of the 0 fresh items" in look_up(browser, client, "users", "anyone")


@pytest.mark.slow
def test_a_browser_explains_an_incident_and_html_stays_text(troubled, tmp_path):
    with serving(troubled, "--at", moment(T0).isoformat()) as client, chromium() as browser:
        recommend(client, "u1")
        texts = walk(browser, client)
        for expected in ("Not healthy", "stopped by events.bot", "2025-12-31 23:00 UTC", "the bandit alone", "100.0%"):
            assert expected in texts["Health"]
        assert all(EVIL in texts[page] for page in ("Models", "Data checks", "Items"))
        assert re.search(r"good_ctr \S+% \S+% to \S+%", texts["Experiments"])
        assert "events.bot" in texts["Data Docs"]
        assert "It can be shown" in (text := look_up(browser, client, "items", EVIL)) and text.count(EVIL) == 5
        assert "no longer fresh" in look_up(browser, client, "items", "old")
        assert "not published yet" in look_up(browser, client, "items", "later")
        assert look_up(browser, client, "users", EVIL).count(EVIL) == 5
        assert "It can be shown" in follow(browser, browser.find_element(By.LINK_TEXT, EVIL))

        run_cli(troubled.path, "report", "--out", tmp_path / "report.html", "--item", EVIL, "--user", "u2")
        browser.get((tmp_path / "report.html").as_uri())
        assert all(heading in read(browser) for heading in ("Not healthy", "It can be shown", "DUIC@", "The finalists"))
        targets = [link.get_dom_attribute("href") for link in browser.find_elements(By.TAG_NAME, "a")]
        assert all(browser.find_elements(By.ID, target.removeprefix("#")) for target in set(targets))


def test_every_page_needs_a_key_that_can_read_and_changes_nothing(troubled, start):
    client = start(
        registry__tracking_uri="https://me:secret@mlflow.example", console__airflow_url="https://air.example"
    )
    (troubled.path / "keys" / "serve").write_text("serve-only")
    client.worker.keys.reload()
    log = client.worker.records.log
    before = log.head(), log.trail()
    for path in PATHS:
        assert client.get(path, auth=("", "wrong")).headers["www-authenticate"].startswith("Basic")
        assert client.get(path, auth=("", "serve-only")).status_code == 403
        assert client.post(path).status_code == 405
        for query in ({}, {"id": EVIL, "region": EVIL}):
            answer = client.get(path, params=query).raise_for_status()
            assert "default-src 'none'" in answer.headers["content-security-policy"]
            assert not re.search("<script|<img|secret", answer.text)
    client.worker.decisions.flush()
    assert (log.head(), log.trail()) == before
    assert {"https://mlflow.example", "https://air.example/"} <= set(
        re.findall('href="(.*?)"', client.get(PATHS[0]).text)
    )


def test_an_arm_with_the_slot_off_is_given_as_the_reason(home, start):
    store(home, items=[item(f"i{n}") for n in range(12)], events=[click("u", "i0", 5)])
    arms = (Arm(name="off", slot=False), Arm(name="on"))
    experiment, client = experiments.create(home, Design(name="x", share=0.5, arms=arms), T0), start()
    by_arm = {experiment.arm_of(f"i{n}").name: f"i{n}" for n in range(12)}
    for page, why in (("items", "in an arm with the slot off"), ("users", "the slot is off in this")):
        told = {arm: why in client.get(f"/console/{page}", params={"id": id_}).text for arm, id_ in by_arm.items()}
        assert told == {"off": True, "on": False}


def test_the_runbook_has_an_entry_for_every_alert_and_check(troubled):
    store(troubled, users=[{"user_id": "u"}], items=[item(str(n), -n, embedding=[n], title="a") for n in range(100)])
    names = ("item_numeric", "user_numeric")
    (troubled.path / "firstlight.toml").write_text("[features]\n" + "".join(f"{name} = ['age']\n" for name in names))
    entries = {outcome.entry for outcome in run_checks(Home.open(troubled.path)).outcomes} | {"featuresskew"}
    root = Path(__file__).parents[2]
    alerts = re.findall(
        r"alert: (\w+)(?:.|\n)*?runbook.md#(\w+)", (root / "kubernetes/monitoring/alerts.yaml").read_text()
    )
    assert all(name.lower() == entry for name, entry in alerts)
    headings = set(re.findall('<h3 id="(.*?)"', pages.runbook()["text"]))
    assert headings == entries | {entry for _, entry in alerts} | {"the-slot-is-paused"}
