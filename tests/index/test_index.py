import subprocess
import sys

import numpy as np
import pytest

from firstlight.errors import FirstlightError
from firstlight.index import ExactIndex, build_index, building, load_index
from firstlight.index.approximate import ScannIndex

K = 20


def clustered(n, seed):
    centres = np.random.default_rng(0).normal(size=(40, 15))
    rng = np.random.default_rng(seed)
    return (centres[rng.integers(40, size=n)] + 0.5 * rng.normal(size=(n, 15))).astype(np.float32)


@pytest.fixture(scope="module")
def vectors():
    return clustered(building.EXACT_BELOW, 1)


@pytest.fixture(scope="module")
def scann(vectors):
    return build_index(vectors, clustered(200, 2), K)


@pytest.fixture(params=["exact", "exact reloaded", "scann", "scann reloaded"])
def index(request, vectors, tmp_path):
    index = request.getfixturevalue("scann") if "scann" in request.param else ExactIndex(vectors)
    if "reloaded" not in request.param:
        return index
    index.save(tmp_path / "saved")
    loaded = load_index((tmp_path / "saved").rename(tmp_path / "moved"))
    assert (type(loaded), len(loaded), loaded.recall) == (type(index), len(index), index.recall)
    assert not list(tmp_path.rglob("*.pkl"))
    return loaded


def test_a_large_corpus_gets_scann_with_its_measured_recall(scann):
    assert isinstance(scann, ScannIndex)
    assert 0.95 <= scann.recall < 1


@pytest.mark.parametrize("k", [1, K, 200, 15_000, 30_000])
def test_search_agrees_with_numpy_on_new_queries(index, vectors, k):
    recalls = []
    for query in clustered(50 if k <= 200 else 2, 3):
        truth = vectors @ query
        rows, scores = index.search(query, k)
        assert len(rows) == len(np.unique(rows)) == min(k, len(vectors))
        np.testing.assert_allclose(scores, truth[rows], atol=1e-4)
        assert (np.diff(scores) <= 0).all()
        recalls.append(np.isin(rows, np.argsort(-truth)[:k]).mean())
    assert np.mean(recalls) >= (1 if isinstance(index, ExactIndex) else 0.95)


def test_no_results_are_asked_for(index, vectors):
    assert [len(part) for part in index.search(vectors[0], 0)] == [0, 0]


def test_leaves_that_hold_too_few_still_give_k(scann, vectors):
    narrow = ScannIndex(scann.searcher, scann.exact, k=5_000, leaves=1)
    assert len(narrow.search(vectors[0], 5_000)[0]) == 5_000


@pytest.mark.parametrize("n", [0, 1, 5])
def test_small_corpora_are_exact_and_never_padded(n, tmp_path):
    build_index(clustered(n, 1), clustered(0, 2), K).save(tmp_path)
    index = load_index(tmp_path)
    assert isinstance(index, ExactIndex)
    assert sorted(index.search(clustered(1, 3)[0], K)[0]) == list(range(n))


def test_exact_search_stays_when_recall_cannot_be_shown(vectors, monkeypatch):
    assert isinstance(build_index(vectors, np.ones((500, 15), np.float32), K), ExactIndex)
    monkeypatch.setattr(building, "TUNING_RECALL", 0.1)
    assert isinstance(build_index(vectors, clustered(200, 2), K), ExactIndex)


def test_a_collapsed_model_can_be_indexed():
    index = build_index(np.ones((building.EXACT_BELOW, 15), np.float32), clustered(20, 2), K)
    assert len(set(index.search(clustered(1, 3)[0], K)[0])) == K


def test_vectors_must_be_finite():
    with pytest.raises(FirstlightError, match="finite"):
        build_index(np.full((3, 2), np.nan, np.float32), np.ones((1, 2), np.float32), K)


SEARCH = "import numpy; load_index(folder).search(numpy.ones(15, 'f'), 5)"
TENSORFLOW = "import tensorflow; assert tensorflow.reduce_sum([1, 2]) == 3"


@pytest.mark.parametrize(
    "steps",
    [
        ["assert 'scann' not in sys.modules", SEARCH, "assert 'tensorflow' not in sys.modules"],
        pytest.param([SEARCH, TENSORFLOW, SEARCH], marks=pytest.mark.slow),
        pytest.param([TENSORFLOW, SEARCH, TENSORFLOW], marks=pytest.mark.slow),
    ],
    ids=["alone", "before tensorflow", "after tensorflow"],
)
def test_scann_leaves_tensorflow_alone(scann, tmp_path, steps):
    scann.save(tmp_path)
    start = "import sys, pathlib; from firstlight.index import load_index; folder = pathlib.Path(sys.argv[1])"
    subprocess.run([sys.executable, "-c", "\n".join([start, *steps]), tmp_path], check=True)
