"""A log of positives, as training rows and each user's latest items for validation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from iofm_ext.data.catalogue import ITEM, USER, pair_keys
from iofm_ext.data.log import Log, Wanted, read_wanted
from iofm_ext.job.dataset import Split
from iofm_ext.job.plan import Plan
from iofm_ext.training.softmax import Positives
from iofm_ext.training.top_metrics import Lists

# Items: stopping on fewer would follow noise, and each may cost a pass over the catalogue.
_FEWEST_HELD, _MOST_HELD = 20, 10_000


@dataclass(frozen=True)
class LogDataset:
    """Takes the place of `Dataset`."""

    log: Log
    valid: Any

    def split(self, plan: Plan) -> Split:
        if self.valid is not None:
            return self._split(
                np.arange(len(self.log.rows)), read_wanted(self.log.encoder, self.valid)
            )
        held = self._latest(plan.hold_out, plan.seed)
        if not held.any():
            return self.whole(plan)
        rows = self.log.rows.take(torch.from_numpy(held))
        users, items = rows.ids[:, USER].numpy(), rows.ids[:, ITEM].numpy()
        once = np.unique(pair_keys(users, items), return_index=True)[1]
        wanted = Wanted(rows.take(torch.from_numpy(once)), users[once], items[once])
        return self._split(np.flatnonzero(~held), wanted)

    def whole(self, plan: Plan) -> Split:
        return self._split(np.arange(len(self.log.rows)), None)

    def _split(self, kept: np.ndarray, wanted: Wanted | None) -> Split:
        encoder, rows, times, earlier = self.log
        rows = rows.take(torch.from_numpy(kept))
        users, items = rows.ids[:, USER].numpy(), rows.ids[:, ITEM].numpy()
        catalogue, places = earlier.including(users, items, times[kept])
        repeats = np.ones(len(rows), bool)
        distinct, first = np.unique(places, return_index=True)
        repeats[first] = ~catalogue.first_times[distinct]

        # Play counts and repeats are both so skewed that a few pairs would be all that is learnt.
        _, pairs, counts = np.unique(
            pair_keys(users, items), return_inverse=True, return_counts=True
        )
        weights = torch.from_numpy(np.where(repeats, 1 / counts[pairs], 1).astype(np.float32))
        if rows.weights is not None:
            weights *= rows.weights.log1p()
        lists = Lists(wanted, catalogue) if wanted else None
        positives = Positives(catalogue, catalogue.spans_before(places), repeats, lists)
        return Split(
            encoder, replace(rows, weights=weights), wanted.rows if wanted else None, positives
        )

    def _latest(self, share: float, seed: int) -> np.ndarray:
        """Whether each row is at or after the first of its user's last `share` of new items."""
        _, rows, times, earlier = self.log
        users, items = rows.ids[:, USER].numpy(), rows.ids[:, ITEM].numpy()
        catalogue, places = earlier.including(users, items, times)
        new = np.unique(places[catalogue.first_times[places] & ~earlier.has_seen(users, items)])
        counts = np.bincount(catalogue.users[new], minlength=len(catalogue.starts) - 1)
        random = np.random.default_rng(seed)
        due = (share * counts + random.random(len(counts))).astype(np.int64)
        due = np.minimum(due, counts - (np.diff(earlier.starts) == 0))  # a user keeps an item
        chosen = random.permutation(np.flatnonzero(due > 0))
        chosen = chosen[due[chosen].cumsum() - due[chosen] < _MOST_HELD]
        cuts = np.full(len(counts), len(catalogue.seen))
        if due[chosen].sum() >= _FEWEST_HELD:
            cuts[chosen] = new[(counts.cumsum() - due)[chosen]]
        held = places >= cuts[users]
        return held & ~held.all()
