import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from firstlight.data.writing import write_table
from firstlight.errors import InputError

PLAIN = ["007", "-5", "a=b", 'é, "x"']
FORMULAS = ["=1+1", "+1+1", "-1+1", "@A1", "\tx", " =1"]
TABLE = pa.table({"item_id": PLAIN + FORMULAS, "score": [-1e-9] * 10})


def test_text_in_csv_cannot_become_a_formula(tmp_path):
    write_table(TABLE, tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["item_id"] for row in rows] == PLAIN + [f"'{text}" for text in FORMULAS]
    assert float(rows[0]["score"]) == -1e-9


def test_other_formats_keep_text_as_it_is(tmp_path):
    write_table(TABLE, tmp_path / "it's.parquet")
    write_table(TABLE, tmp_path / "out.jsonl")
    assert pq.read_table(tmp_path / "it's.parquet") == TABLE
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == TABLE.to_pylist()


def test_an_unknown_suffix_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"\.parquet"):
        write_table(TABLE, tmp_path / "out.xlsx")
