import csv
import gzip
import json
import time
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tests.conftest import run_cli

from firstlight.data.importing import ImportOptions, import_files, import_table
from firstlight.data.records import Records
from firstlight.errors import InputError
from firstlight.home import Home

HEADER = "timestamp,user_id,item_id,kind,dwell_s\n"
CLEAN = HEADER + "2026-03-04T10:00:00Z,007,é,click,12.5\n2026-03-04T11:00:00Z,008,猫,impression,\n"
TEN = datetime(2026, 3, 4, 10, tzinfo=UTC)
EXPECTED = [(TEN, "007", "é", "click", 12.5), (TEN.replace(hour=11), "008", "猫", "impression", None)]
ITEMS = "item_id,published_at,title,updated_at\n"


@pytest.fixture
def load(home, tmp_path):
    def load(stream, text, name="file.csv", into=home, **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return import_files(into, stream, [tmp_path / name], ImportOptions(**options))

    return load


def stored(home, stream="events", columns=("timestamp", "user_id", "item_id", "kind", "dwell_s")):
    return [tuple(row.values()) for row in Records(home).log.read(stream).select(columns).to_pylist()]


def with_times(first, second):
    return CLEAN.replace("2026-03-04T10:00:00Z", first).replace("2026-03-04T11:00:00Z", second)


JSONL = (
    '{"timestamp": 1772618400, "user_id": "007", "item_id": "é", "kind": "click", "dwell_s": 12.5}\n\n'
    '{"timestamp": "2026-03-04 11:00", "user_id": "008", "item_id": "猫", "kind": "impression"}'
)
THEIR_WORDS = {"user_id": "uid", "dwell_s": "watch:ms", "click": "tap,play", "impression": "view"}
AS_SAVED = {
    "semicolons": (CLEAN.replace(",", ";").replace("12.5", "12,5"), {}),
    "tabs": (CLEAN.replace(",", "\t"), {}),
    "windows": ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
    "headers": (CLEAN.replace(HEADER, "Timestamp, User ID ,itemId,KIND,Dwell S\n"), {}),
    "title and empty rows": ("March export,,,,\n\n" + CLEAN + "\n,,,,\n", {}),
    "joined files": (CLEAN.replace("12.5\n", f"12.5\n{HEADER}"), {}),
    "epochs": (with_times("1772618400", "1772622000000"), {}),
    "zones": (with_times("2026-03-04 15:30+05:30", "2026-03-04 11:00:00"), {}),
    "local": (with_times("2026-03-04 10:00:00 UTC", "2026-03-04 12:00:00"), {"timezone": "Europe/Paris"}),
    "day first": (with_times("04/03/2026 10:00", "04/03/2026 11:00"), {"time_format": "%d/%m/%Y %H:%M"}),
    "utf-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    "gzip": (gzip.compress(CLEAN.encode()), {"name": "[1].csv.gz"}),
    "json lines": (JSONL, {"name": "file.jsonl"}),
    "their words": (
        'timestamp,uid,item_id,kind,watch\n1772618400,007,é,Play,"12,500"\n1772622000,008,猫,view,\n',
        {"mapping": THEIR_WORDS, "decimal": "."},
    ),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_gives_the_same_records(home, load, form):
    text, options = AS_SAVED[form]
    assert load("events", text, **options).read == 2
    assert stored(home) == EXPECTED


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("03/04/2026,u,i,click,1", r'timestamp "03/04/2026" is not.*--time-format'),
        ("20260304,u,i,click,1", 'timestamp "20260304" is not'),
        pytest.param(f"{time.time() + 86_400:.0f},u,i,click,1", "is in the future", id="tomorrow"),
        ("2026-03-04,,i,click,1", "user_id is empty"),
        (f"2026-03-04,{'u' * 257},i,click,1", "longer than 256"),
        ("2026-03-04,u,1.23E+11,click,1", "rounded"),
        ("2026-03-04,u,i,view,1", r'kind "view".*--map click=WORD'),
        ("2026-03-04,u,i,click,NaN", "not a finite number"),
        ("2026-03-04,u,i,click,-1", "negative"),
        ("2026-03-04,u,i,click,900000", "dwell_s=COLUMN:ms"),
        ('2026-03-04,u,i,click,"1,234"', "--decimal"),
        ("2026-03-04,u,i,click,1,2", "more values than the header"),
        ('2026-03-04,"u,i,click,1', "unclosed quote"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_imported(home, load, row, message):
    with pytest.raises(InputError, match=f"(?s)file.csv, line 5: .*{message}"):
        load("events", f"{CLEAN}\n{row}\n")
    assert stored(home) == []


def test_a_folder_is_imported_whole_or_not_at_all(home, tmp_path):
    folder = tmp_path / "day"
    folder.mkdir()
    (folder / "_SUCCESS").touch()
    (folder / "a.csv").write_text(CLEAN)
    (folder / "b.jsonl").write_text(JSONL + "\n{")
    with pytest.raises(InputError, match=r"b\.jsonl, line 4"):
        import_files(home, "events", [folder])
    assert stored(home) == []
    (folder / "b.jsonl").write_text(JSONL)
    summary = import_files(home, "events", [folder])
    assert (summary.files, summary.read, summary.merged, stored(home)) == (2, 4, 2, EXPECTED)


def test_bad_rows_are_set_aside_with_their_lines(home, load):
    text = ITEMS + 'a,2026-01-01,"two\nlines",\nshort,row\n\nb,soon,x,\nc,2026-01-01,x,\n'
    summary = load("items", text, skip_bad_rows=True)
    rows = list(csv.DictReader(Path(summary.set_aside_file).read_text().splitlines()))
    assert [row["place"] for row in rows] == ["line 4", "line 6"]
    assert json.loads(rows[1]["record"])["published_at"] == "soon"
    assert (summary.read, summary.set_aside, stored(home, "items", ["item_id"])) == (4, 2, [("a",), ("c",)])


def test_column_names_get_hints(load):
    with pytest.raises(InputError, match=r"no column user_id. The closest: 'user'(.|\n)*--map user_id="):
        load("events", CLEAN.replace("user_id", "user"))
    summary = load("events", CLEAN.replace("dwell_s", "dwell_ms"), dry_run=True)
    assert summary.ignored_columns == ["dwell_ms"]
    assert "--map dwell_s=dwell_ms:ms" in summary.hints[0]


def test_importing_again_appends_nothing(home, load):
    load("events", CLEAN)
    head = Records(home).log.head()
    assert load("events", CLEAN).already_stored == 2
    assert Records(home).log.head() == head


def test_a_lone_click_joins_the_latest_impression_within_half_an_hour(home, load):
    rows = ["09:50,impression,r1", "10:00,impression,r2", "10:30,click,", "10:31,click,", "10:05,click,r3"]
    load("events", "user_id,item_id,timestamp,kind,request_id\n" + "".join(f"u,i,2026-03-04 {r}\n" for r in rows))
    found = Records(home).exposures().to_pylist()
    load("events", HEADER + "2026-03-05,v,i,impression,\n2026-03-05 00:01,v,j,click,\n2026-03-05 00:02,w,i,click,\n")
    assert [row[0].minute for row in stored(home)[-3:]] == [0, 1, 2]
    assert [(row["timestamp"].minute, row["request_id"], row["clicked"]) for row in found] == [
        (50, "r1", False),
        (0, "r2", True),
        (5, "r3", True),
        (31, None, True),
    ]


@pytest.mark.parametrize(
    ("stream", "header", "row"),
    [("items", ITEMS, "a,2026-01-01,{},{}\n"), ("users", "user_id,segment,updated_at\n", "a,{},{}\n")],
)
def test_an_undated_record_is_always_valid_until_it_changes(home, load, stream, header, row):
    steps = [("dated", "2026-03-04 10:00"), ("first", ""), ("first", ""), ("second", ""), ("second", ""), ("first", "")]
    start = datetime.now(UTC)
    assert [load(stream, header + row.format(*step)).added for step in steps] == [1, 1, 0, 1, 0, 1]
    dated, first, second, third = (since for (since,) in stored(home, stream, ["valid_from"]))
    assert (dated, first) == (TEN, None)
    assert start < second < third


def test_conflicting_versions_resolve_alike_in_any_order(load, tmp_path):
    one, other = "a,2026-01-01,one,2026-02-01\n", "a,2026-01-01,two,2026-02-01\n"
    titles = set()
    for index, imports in enumerate([[one + other], [other + one], [one, other], [other, one]]):
        home = Home.create(tmp_path / str(index))
        summaries = [load("items", ITEMS + rows, into=home) for rows in imports]
        assert len(imports) > 1 or summaries[0].conflicts == 1
        titles |= set(Records(home).current("items")["title"].to_pylist())
    assert len(titles) == 1


def test_embeddings_must_match_each_other_and_the_log(home, load):
    header = "item_id,published_at,topics,embedding\n"
    with pytest.raises(InputError, match=r"line 3: embedding .* differs in length"):
        load("items", header + "a,2026-01-01,,1|2\nb,2026-01-01,,1\nc,2026-01-01,,1|2\n")
    with pytest.raises(InputError, match="finite"):
        load("items", header + "a,2026-01-01,,1|inf\n")
    load("items", header + 'a,2026-01-01,x| y,"[1, 0.5]"\nb,2026-01-01,,\n')
    assert stored(home, "items", ["topics", "embedding"]) == [(["x", "y"], [1, 0.5]), (None, None)]
    with pytest.raises(InputError, match="differs in length"):
        load("items", header + "c,2026-01-01,,1|2|3\n")


def test_only_named_further_columns_are_stored(home, load):
    (home.path / "firstlight.toml").write_text("[features]\nuser_categorical = ['plan']\nuser_numeric = ['age']")
    home = Home.open(home.path)
    with pytest.raises(InputError, match='age "old" is not a plain number'):
        load("users", "user_id,age\na,old\n", into=home)
    text = "user_id,plan,age,email\na,01,30,x\nb,,,y\n"
    assert load("users", text, into=home).ignored_columns == ["email"]
    assert stored(home, "users", ["extras"]) == [([("age", "30.0"), ("plan", "01")],), (None,)]
    assert load("users", text, into=home).added == 0


def test_typed_columns_pass_the_same_rules(home, tmp_path):
    frame = pd.DataFrame({"item_id": [7.0, 8.0], "published_at": pd.Timestamp("2026-03-04 10:00")})
    frame = frame.assign(duration_s=[1.5, None], embedding=[[1.0], [2.0]], category=pd.Categorical(["a", "b"]))
    import_table(home, "items", frame)
    assert stored(home, "items", list(frame)) == [("7", TEN, 1.5, [1], "a"), ("8", TEN, None, [2], "b")]
    table = pa.table({"item_id": [1], "published_at": [TEN], "duration_s": [float("nan")]})
    pq.write_table(table, tmp_path / "[a].parquet")
    with pytest.raises(InputError, match=r"parquet, row 1: duration_s \"nan\""):
        import_files(home, "items", [tmp_path / "[a].parquet"])


def test_the_command_makes_a_home_and_a_dry_run_stores_nothing(tmp_path):
    (tmp_path / "events.csv").write_text(CLEAN.replace("click", "play"))
    command = ["import", "events", tmp_path / "events.csv", "--map", "click=play"]
    assert "user_id=007" in run_cli(tmp_path / "new", *command, "--dry-run").stdout
    assert json.loads(run_cli(tmp_path / "new", *command, "--json").stdout)["added"] == 2
