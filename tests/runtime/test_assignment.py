import numpy as np
import pyarrow as pa
from scipy import stats

from firstlight.data.records import query
from firstlight.runtime.assignment import bucket, buckets

IDS = ["007", "7", "", "naïve 🙂", "a:b", "007"]


def test_the_documented_sql_gives_the_same_buckets():
    sql = bucket.__doc__.split("In DuckDB: `")[1].split("`")[0]
    table = query(f"SELECT {sql} AS bucket FROM ids", ids=pa.table({"salt": ["trial"] * len(IDS), "id": IDS}))
    assert table["bucket"].to_pylist() == [bucket("trial", id) for id in IDS]


def test_many_agree_with_one():
    expected = [bucket("trial", id) for id in IDS]
    assert buckets("trial", pa.array(IDS)).tolist() == expected
    assert buckets("trial", pa.chunked_array([IDS[:2], IDS[2:]])).tolist() == expected
    assert buckets("trial", pa.chunked_array([], pa.string())).tolist() == []
    np.testing.assert_equal(buckets("trial", pa.array([None, "007"])), [np.nan, expected[0]])


def test_buckets_are_uniform_and_salts_independent():
    ids = pa.array(map(str, range(20_000)))
    first, second = buckets("a", ids), buckets("b", ids)
    assert stats.kstest(first, "uniform").pvalue > 0.001
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
