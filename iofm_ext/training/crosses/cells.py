"""The trained cells, and the scores that they give."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
import torch

from iofm_ext.data.rows import ABSENT, Rows
from iofm_ext.models import Terms
from iofm_ext.ops.problem import pair_fields
from iofm_ext.training.metrics import Floats, Integers

SHARES = np.linspace(0, 0.9, 10)


def expected(choices: Floats, losses: Floats) -> float:
    """Their mean, weighted by likelihood. On few rows, the best one would follow chance."""
    return float(np.average(choices, weights=np.exp(losses.min() - losses)))


def field_ids(rows: Rows) -> Integers:
    """[n, fields]: the highest id of each field, so that the order of its slots does not matter."""
    ids = rows.ids.numpy()
    if rows.values is not None:
        ids = np.where(rows.values.numpy() == 0, ABSENT, ids)
    if ids.shape[1] > len(rows.widths):
        ids = np.maximum.reduceat(ids, np.cumsum([0, *rows.widths[:-1]]), axis=1)
    return ids.astype(np.int64)


@dataclass(frozen=True, eq=False)
class Crosses:
    """score = (1 - share) * the network's + share * the sum of the weights of a row's cells.

    A cell weighs 0 if training never saw it, or if one of its fields is absent. The first cross
    has no fields, and so is the bias.
    """

    factors: Integers  # [fields, crosses]; random, and 0 where the field is not in the cross
    offsets: Integers  # [crosses]; random too
    priors: Floats  # [crosses]: the variance of a cell's weight before any row is seen
    share_losses: Floats  # for each of SHARES, the negative log-likelihood of unseen rows
    keys: Integers  # [cells], ascending
    weights: np.ndarray  # float32 [cells]
    curvatures: np.ndarray  # float32 [cells]: how firmly the rows so far hold each weight

    @cached_property
    def share(self) -> float:
        return expected(SHARES, self.share_losses)

    def keys_of(self, ids: Integers) -> Integers:
        """[n, crosses], of `field_ids`."""
        return ids @ self.factors + self.offsets

    def look_up(self, values: np.ndarray, keys: Integers) -> np.ndarray:
        """`values` has one number for each cell."""
        places = self.keys.searchsorted(keys)
        return values.take(places, mode="clip") * (self.keys.take(places, mode="clip") == keys)

    def parts(self, ids: Integers) -> np.ndarray:
        """[n, crosses]: the weight of each row's cell."""
        # A cross's keys lie together, so this order of searching stays in the cache.
        return self.look_up(self.weights, self.keys_of(ids).T).T

    def scores(self, ids: Integers) -> Floats:
        return self.parts(ids).sum(1, np.float64)

    def shifted(self, amount: float) -> Crosses:
        bias = self.keys == self.offsets[0]
        return replace(self, weights=self.weights + bias * np.float32(amount))

    def blended(self, scores: Floats, rows: Rows) -> Floats:
        return scores + self.share * (self.scores(field_ids(rows)) - scores)

    def blended_terms(self, terms: Terms, rows: Rows) -> Terms:
        """A cross's weight is shared evenly among the pairs of its fields."""
        parts = torch.from_numpy(self.parts(field_ids(rows)) * self.share).to(terms.linear)
        members = torch.from_numpy(self.factors != 0).to(parts)
        kept, alone = 1 - self.share, members.sum(0) == 1
        first, second = pair_fields(len(members), parts.device)
        joins = members[first] * members[second]  # [pairs, crosses]
        pairs = parts / joins.sum(0).clamp(min=1) @ joins.T
        return terms._replace(
            bias=kept * terms.bias
            + float(self.share * self.look_up(self.weights, self.offsets[0])),
            linear=kept * terms.linear + (parts * alone) @ members.T,
            pairs=pairs if terms.pairs is None else kept * terms.pairs + pairs,
            deep=None if terms.deep is None else kept * terms.deep,
        )

    def arrays(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
