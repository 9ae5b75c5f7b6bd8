"""A nominator of your own, from training to serving: `python examples/own_model.py`, with FIRSTLIGHT_HOME set.

It factorises which content tokens each user liked. Any framework will do that exports the two towers to ONNX.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from scipy import sparse
from sklearn.decomposition import TruncatedSVD

from firstlight.home import Home
from firstlight.jobs.gate import gate
from firstlight.jobs.own_model import register, training_data
from firstlight.jobs.promote import advance
from firstlight.jobs.snapshot import Snapshot

DIM = 24
# An item is the direction of its tokens' weighted sum.
ITEM_TOWER = """<ir_version: 8, opset_import: ["" : 17]>
item_tower (int32[N, T] tokens, float[N, T] weights, float[N, E] embedding, float[N, P] popularity, int32[N] age)
=> (float[N, D] item) {
    rows = Gather(table, tokens)
    summed = Einsum <equation = "nt,ntd->nd"> (weights, rows)
    item = LpNormalization(summed)
}"""
# A user is the sum of what they were shown, weighted by their reaction: skipped, clicked, positive or disliked.
QUERY_TOWER = """<ir_version: 8, opset_import: ["" : 17]>
query_tower (int32[1, F] profile, int32[4, H] buckets, float[H, D] vectors) => (float[1, D] user)
<int64[1] first = {0}, float[4] worth = {-0.2, 0, 1, -1}> {
    reactions = Gather(buckets, first)
    weights = Gather(worth, reactions)
    user = MatMul(weights, vectors)
}"""


def train(dataset, encoder):
    """A vector for each token. Only `labelled` exposures may be learned from: the rest are the gate's."""
    liked = dataset.labelled & dataset.exposures["positive"].to_numpy()
    users, items = dataset.timelines.user[liked], encoder.items(dataset.items)
    likes = sparse.csr_array(
        (np.ones(len(users)), (users, dataset.item_row[liked])), (users.max() + 1, len(dataset.items))
    )
    content = sparse.csr_array((items.weights, items.tokens, items.offsets), (len(dataset.items), len(encoder.tokens)))
    return TruncatedSVD(DIM, random_state=0).fit(likes @ content).components_.T


def export(table, folder):
    item_tower = onnx.parser.parse_model(ITEM_TOWER)
    item_tower.graph.initializer.append(onnx.numpy_helper.from_array(table.astype(np.float32), "table"))
    onnx.save(item_tower, folder / "item_tower.onnx")
    onnx.save(onnx.parser.parse_model(QUERY_TOWER), folder / "query_tower.onnx")


if __name__ == "__main__":
    snapshot = Snapshot(Home.open())
    dataset, encoder = training_data(snapshot, "two_tower", DIM)
    with TemporaryDirectory() as folder:
        export(train(dataset, encoder), Path(folder))
        version = register(snapshot, encoder, Path(folder))
    verdict = gate(snapshot, "two_tower", version)
    print(*verdict["reasons"], advance(snapshot.home, verdict)["reason"], sep="\n")
