import pyarrow.parquet as pq
import pytest

from firstlight.data.importing import ImportOptions, import_files
from firstlight.data.records import Records
from firstlight.errors import InputError
from firstlight.jobs.check import check

pytestmark = pytest.mark.slow


def items_like(home, task):
    """Our items and the task's, which were made from the same files by other code."""
    theirs = pq.read_table(task / "items.parquet").sort_by("item_id")
    return Records(home).current("items").select(theirs.column_names).to_pylist(), theirs.to_pylist()


def test_kuairand_gives_the_right_values(home, shared_data):
    for stream, start in (("events", "log"), ("items", "video"), ("users", "user")):
        import_files(home, stream, (shared_data / "kuairand").glob(f"{start}*"), ImportOptions(preset="kuairand"))
    exposures = Records(home).exposures().to_pandas()
    assert (len(exposures), exposures.clicked.sum(), exposures.positive.sum()) == (222_444, 100_008, 83_837)
    assert exposures.dwell_s.sum() == pytest.approx(4_587_142.48, abs=0.01)
    assert exposures.disliked.any()
    ours, theirs = items_like(home, shared_data / "tasks" / "kuairand")
    assert ours == [row | {"topics": row["topics"] or None} for row in theirs]
    assert Records(home).current("users")["segment"][0].as_py() == "full_active"
    assert not check(home).warned


def test_a_film_is_published_at_its_first_rating(home, shared_data):
    folder, options = shared_data / "movietweetings", ImportOptions(preset="movielens")
    with pytest.raises(InputError, match="Import the events first"):
        import_files(home, "items", [folder / "movies.dat"], options)
    assert import_files(home, "events", [folder / "ratings.dat"], options).added == 100_000
    import_files(home, "items", [folder / "movies.dat"], options)
    ours, theirs = items_like(home, shared_data / "tasks" / "movietweetings")
    assert ours == [row | {"topics": row["topics"] or None} for row in theirs]
    assert not Records(home).has_dwell


@pytest.mark.parametrize("task", ["kuairand", "kuairand_day", "movietweetings"])
def test_the_tasks_pass_the_checks(home, shared_data, task):
    for stream in ("items", "events"):
        import_files(home, stream, [shared_data / "tasks" / task / f"{stream}.parquet"])
    assert not check(home).warned
