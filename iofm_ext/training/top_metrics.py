"""NDCG, recall and hit rate of lists that are drawn from the whole catalogue."""

from collections.abc import Iterable

import numpy as np
import torch

from iofm_ext.data import Rows
from iofm_ext.data.catalogue import ITEM, Catalogue, pair_keys
from iofm_ext.data.log import Wanted
from iofm_ext.models import Model
from iofm_ext.training.retrieval import Best, Index, Sides, users_of

TOP = 10  # of validation, and the default elsewhere
_EXHAUSTIVE_LISTS = 200  # that are ranked whole, to see what a first stage loses


class Lists:
    """One list is judged for each user and context, by the items that its rows have.

    An item that the catalogue lacks counts as missed.
    """

    def __init__(self, wanted: Wanted, catalogue: Catalogue, include_seen: bool = False) -> None:
        rows = wanted.rows
        ids = rows.ids[:, ITEM].numpy().clip(min=0)
        kept = np.flatnonzero(include_seen | ~catalogue.has_seen(users_of(rows), ids))
        if not len(kept):
            raise ValueError("no row has an item that is new to its user, so nothing can be judged")
        slots = [rows.ids] if rows.values is None else [rows.ids, rows.values.view(torch.int32)]
        contexts = [part.numpy()[kept, ITEM + 1 :] for part in slots]
        keys = np.column_stack([wanted.users[kept], *contexts])
        _, first, lists = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        self.queries = rows.take(torch.from_numpy(kept[first]))
        items = np.unique(wanted.items[kept], return_inverse=True)[1]
        self._sizes = np.bincount(np.unique(pair_keys(lists, items)) >> 32)
        self._relevant = np.unique(pair_keys(lists, ids[kept])[ids[kept] > 0])

    def metrics(self, found: Iterable[Best], top: int) -> dict[str, float]:
        """Means over the lists, of which `found` has one for each of `queries`."""
        gains, hits, done = [], [], 0
        discounts = 1 / np.log2(np.arange(min(top, int(self._sizes.max()))) + 2)
        for items, _ in found:
            lists = np.arange(done, done := done + len(items))
            own = slice(*self._relevant.searchsorted(np.array([lists[0], done]) << 32))
            hit = np.isin(pair_keys(lists[:, None], items), self._relevant[own])
            gains.append(hit @ (1 / np.log2(np.arange(hit.shape[1]) + 2)))
            hits.append(hit.sum(1))
        ideal = discounts.cumsum()[self._sizes.clip(max=len(discounts)) - 1]
        return {
            "ndcg": float(np.mean(np.concatenate(gains) / ideal)),
            "recall": float(np.mean(np.concatenate(hits) / self._sizes)),
            "hit_rate": float(np.mean(np.concatenate(hits) > 0)),
        }


def first_stage_recall(
    index: Index, queries: Rows, top: int, include_seen: bool, shortlist: int
) -> float:
    """The share of the whole model's best items, in the whole catalogue, that the shortlist has."""
    sample = queries.take(torch.arange(0, len(queries), -(-len(queries) // _EXHAUSTIVE_LISTS)))
    found, exact = (
        np.concatenate([best.items for best in index.best(sample, top, include_seen, None, size)])
        for size in (shortlist, len(index.sides.prior))
    )
    lines = np.arange(len(sample))[:, None]
    kept = np.isin(pair_keys(lines, exact)[exact > 0], pair_keys(lines, found))
    return float(kept.mean()) if len(kept) else np.nan


class TopValidation:
    """Takes the place of `Validation`."""

    def __init__(self, lists: Lists, sides: Sides) -> None:
        self._lists, self._sides = lists, sides

    def __len__(self) -> int:
        return len(self._lists.queries)

    def measure(self, model: Model) -> dict[str, float]:
        return self._lists.metrics(Index(self._sides).best(self._lists.queries, TOP), TOP)
