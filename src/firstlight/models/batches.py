"""Exposures as training batches: each with the history, popularity and evidence from strictly before it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from firstlight.features.buckets import evidence, history_buckets, place_buckets
from firstlight.features.dataset import Dataset
from firstlight.features.encoder import EncodedItems, Encoder, Inputs
from firstlight.features.history import is_positive
from firstlight.features.trend import Trend
from firstlight.schema import Array
from firstlight.settings.models import ModelSettings

Batch = dict[str, Inputs]
_MIN_STEPS, _MIN_BATCH = 32, 64
# Training reads this many of the newest entries in full.
_WHOLE_HISTORY = 32
# The share of examples trained with no history, so that a profile learns to stand alone.
_AS_NEW_USER = 0.05


def evidence_before(dataset: Dataset) -> tuple[Array, Array]:
    """For each exposure, its item's positives and trials at strictly earlier times."""
    entries = dataset.timelines.entries
    order = np.lexsort((entries["time"], entries["item"]))
    item, time, place = entries["item"][order], entries["time"][order], np.arange(len(order))
    first = item.searchsorted(item)
    cut = np.maximum.accumulate(np.where((place == first) | (time != np.roll(time, 1)), place, 0))
    running = np.append(0, np.cumsum(is_positive(entries["flags"][order])))
    positives, trials = np.empty((2, len(order)), np.float32)
    positives[order], trials[order] = running[cut] - running[first], cut - first
    return positives, trials


@dataclass
class Batches:
    dataset: Dataset
    encoder: Encoder
    items: EncodedItems
    settings: ModelSettings
    random: np.random.Generator

    def __post_init__(self) -> None:
        self.entries = self.dataset.timelines.entries
        self.keys = self.dataset.items["key"].to_numpy()
        # Item rows to leave out of histories, through which they would be trained too.
        self.hidden = np.zeros(len(self.keys), bool)
        # The last profile is the unknown user's, which a row of -1 finds.
        self.profiles = self.encoder.users([*self.dataset.users.to_pylist(), {}])

    def epoch(self, examples: Array, pool: Array, training: bool) -> Iterator[Batch]:
        """One pass over the exposures `examples`, with negatives from the item rows that `pool` marks."""
        size = min(max(len(examples) // _MIN_STEPS, _MIN_BATCH), self.settings.batch_size)
        trend = Trend(self.encoder.trend.counts.copy(), self.encoder.trend.at)
        if not self.encoder.card.ids:
            counts = np.bincount(self.dataset.item_row[examples], minlength=len(pool))
            proposal = _proposal(counts, pool)
            for rows in np.array_split(self.random.permutation(examples), -(-len(examples) // size)):
                yield self.batch(rows, proposal, trend, training)
            return
        # Popularity is replayed in time order, and a batch reads it as it was before its first example.
        examples = examples[np.argsort(self.entries["time"][examples], kind="stable")]
        (ids, times), counted = self.positives(examples), 0
        for rows in np.array_split(examples, -(-len(examples) // size)):
            start, end = self.entries["time"][rows[[0, -1]]]
            earlier = times.searchsorted(start)
            trend.add(ids[counted:earlier], times[counted:earlier], start)
            counted = earlier
            proposal = _proposal(trend.counts[self.items.ids, 2], pool & (self.items.published <= end))
            yield self.batch(rows, proposal, trend, training)

    def positives(self, examples: Array) -> tuple[Array, Array]:
        """The ID row and the time of each positive, as a trend counts them."""
        rows = examples[is_positive(self.entries["flags"][examples])]
        return self.items.ids[self.dataset.item_row[rows]], self.entries["time"][rows]

    def batch(self, rows: Array, proposal: Array, trend: Trend, training: bool) -> Batch:
        """The batch for some exposures. In training, parts of items and of long histories are left out at random."""
        own, targets = np.unique(self.dataset.item_row[rows], return_inverse=True)
        drawn, log_q = self._negatives(own, proposal)
        candidates = np.append(own, drawn)
        index, position, owner = self.dataset.timelines.histories(rows)
        past = self.dataset.item_row[index]
        hits = self._hits(candidates, targets, owner, past)

        # An old entry is sampled, and then counts for those that were not.
        counts = np.maximum((position + 1) / _WHOLE_HISTORY, 1).astype(np.float32) ** training
        sampled = self.random.random(len(past), np.float32) * counts < 1
        remembers = self.random.random(len(rows)) >= _AS_NEW_USER * training
        kept = (sampled & remembers[owner] & (past >= 0) & ~self.hidden[past]).nonzero()[0]
        item_rows, place = _number(candidates, past[kept], len(self.keys))
        times = self.entries["time"][rows][owner[kept]]
        buckets = history_buckets(self.entries.take(index[kept]), position[kept], times)
        profile = self.profiles[self.dataset.user_row[rows]]
        profile_rows, profile = _number(own[:0], profile, len(self.encoder.profiles) + 1)
        query = {"profile": profile, "buckets": buckets, "index": place, "owner": owner[kept], "counts": counts[kept]}

        item = self.items.ragged(item_rows, trend)
        shown = self.random.random(len(item["owner"])) >= self.settings.token_dropout * training
        # An item that would lose every token keeps them all.
        shown |= np.bincount(item["owner"], shown)[item["owner"]] == 0
        item |= {name: item[name][shown] for name in ("tokens", "weights", "owner")}
        token_rows, item["tokens"] = _number(own[:0], item["tokens"], len(self.encoder.tokens))

        positive = is_positive(self.entries["flags"][rows])
        hits = hits[positive[hits[:, 0]]]
        hits[:, 0] = (np.cumsum(positive) - 1)[hits[:, 0]]
        labels = {"targets": targets, "positives": positive.nonzero()[0], "log_q": log_q, "hits": hits}
        if self.encoder.card.kind == "ranker":
            labels |= self._pairs(rows, targets)
        return {"rows": {"item": token_rows, "query": profile_rows}, "item": item, "query": query, "labels": labels}

    def _negatives(self, own: Array, proposal: Array) -> tuple[Array, Array]:
        """Items drawn beside the batch's own, and the logQ of both. The batch's own are there for certain."""
        draws = self.settings.negatives if proposal[-1] else 0
        drawn = np.setdiff1d(proposal.searchsorted(self.random.random(draws) * proposal[-1], side="right"), own)
        chance = (proposal[drawn] - np.where(drawn > 0, proposal[drawn - 1], 0)) / proposal[-1]
        return drawn, np.append(np.zeros(len(own)), np.log1p(-((1 - chance) ** draws))).astype(np.float32)

    def _hits(self, candidates: Array, targets: Array, owner: Array, past: Array) -> Array:
        """Pairs of an example and a candidate that is no negative for it: seen already, or a version of its item."""
        column = np.full(len(self.keys) + 1, -1)
        column[candidates] = np.arange(len(candidates))
        place = column[past]
        seen = place >= 0
        _, item, versions = np.unique(self.keys[candidates], return_inverse=True, return_counts=True)
        repeated = (versions[item] > 1).nonzero()[0]
        example, version = (item[targets, None] == item[repeated]).nonzero()
        hits = np.stack([np.append(owner[seen], example), np.append(place[seen], repeated[version])], axis=1)
        others: Array = hits[hits[:, 1] != targets[hits[:, 0]]]
        return others

    def _pairs(self, rows: Array, targets: Array) -> Inputs:
        """The ranker's examples: the exposures, then each user with the item of another's, as a negative.

        The other exposure is the one just before, so that the age of its evidence does not give it away.
        """
        user, place = self.dataset.timelines.user[rows], np.arange(len(rows))
        order, other = np.argsort(self.entries["time"][rows], kind="stable"), place.copy()
        other[order[1:]] = order[:-1]
        sampled = (user != user[other]) & (targets != targets[other])
        shown, zeros = np.append(place, other[sampled]), np.zeros(sampled.sum(), np.float32)
        return {
            "pair_user": np.append(place, place[sampled]),
            "pair_item": targets[shown],
            "evidence": self._evidence[rows[shown]],
            "place": self._places[rows[shown]],
            "good_click": np.append(is_positive(self.entries["flags"][rows]), zeros),
            "dwell": np.append(self.dwell[rows], zeros),
        }

    @cached_property
    def _evidence(self) -> Array:
        return evidence(*evidence_before(self.dataset))

    @cached_property
    def _places(self) -> Array:
        return place_buckets(self.dataset.exposures["position"].to_numpy().astype(float))

    @cached_property
    def dwell(self) -> Array:
        """Dwell, capped so that a tab left open does not steer the model."""
        dwell = self.entries["dwell"]
        watched = dwell[self.dataset.labelled & (dwell > 0)]
        capped: Array = np.minimum(dwell, np.quantile(watched, 0.995) if len(watched) else 0, dtype=np.float32)
        return capped


def _proposal(counts: Array, pool: Array) -> Array:
    """Cumulative weights for mixed negatives: half by popularity, half uniform."""
    counts = counts * pool
    return np.cumsum(counts / max(counts.sum(), 1) + pool / max(pool.sum(), 1))


def _number(first: Array, values: Array, size: int) -> tuple[Array, Array]:
    """`first`, then the other distinct `values`, which are below `size`; and the place of each value among them."""
    present = np.zeros(size, bool)
    present[values] = True
    present[first] = False
    distinct = np.append(first, present.nonzero()[0])
    place = np.empty(size, np.int32)
    place[distinct] = np.arange(len(distinct))
    return distinct, place[values]
