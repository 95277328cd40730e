"""What a recommender knows beside its weights: the items, and who has had which, in order."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from iofm_ext.data.encode.features import State
from iofm_ext.data.read.blocks import positions_within
from iofm_ext.data.rows import Rows

USER, ITEM = 0, 1  # their fields, and so their slots in a row; the history is the last field
_FACTS = ("timed", "integer_ids", "half_life")


@dataclass(frozen=True, eq=False)
class Catalogue:
    """An event is a distinct (user, item, time). They are sorted by user and then by time."""

    items: Rows  # one for each item id, in which only the item and its features are present
    starts: np.ndarray  # [user ids + 1]: where each user's events begin
    seen: np.ndarray  # [events]: item ids
    times: np.ndarray  # [events]; all 0 unless `timed`
    timed: bool
    integer_ids: bool  # whether the log wrote its items as integers
    half_life: int | None = None  # the later first times after which one counts half in `prior`

    @property
    def users(self) -> np.ndarray:
        """The user of each event."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    @cached_property
    def first_times(self) -> np.ndarray:
        """Whether each event is the first of its user with its item."""
        first = np.zeros(len(self.seen), bool)
        first[np.unique(pair_keys(self.users, self.seen), return_index=True)[1]] = True
        return first

    @cached_property
    def popularity(self) -> np.ndarray:
        """How many users have had each item."""
        return np.bincount(self.seen[self.first_times], minlength=len(self.items))

    @cached_property
    def prior(self) -> np.ndarray:
        """The part of each item's score that is not learnt. A new item gets the median one's."""
        counts = self.popularity
        if self.half_life:
            seen, times = self.seen[self.first_times], self.times[self.first_times]
            later = len(times) - np.sort(times).searchsorted(times, "right")
            weights = 0.5 ** (later / self.half_life)
            counts = np.bincount(seen, weights / weights.mean(), len(counts))
        usual = np.median(counts[counts >= min(counts.max(), 1)])
        return np.log1p(np.where(self.popularity, counts, usual)).astype(np.float32)

    def including(
        self, users: np.ndarray, items: np.ndarray, times: np.ndarray
    ) -> tuple[Catalogue, np.ndarray]:
        """With these events too, and the place of each among all."""
        earlier = len(self.seen)
        users, items = np.append(self.users, users), np.append(self.seen, items)
        times = np.append(self.times, times)
        # Events of one time are in an order that owes nothing to the file or to the items' ids.
        ties = _scrambled(pair_keys(users, items))
        order = np.lexsort((ties, times, users))
        new = _changes(ties[order], times[order])
        places = np.empty_like(order)
        places[order] = new.cumsum() - 1
        kept = order[new]
        starts = users[kept].searchsorted(np.arange(len(self.starts)))
        return replace(self, starts=starts, seen=items[kept], times=times[kept]), places[earlier:]

    def spans_before(self, places: np.ndarray) -> np.ndarray:
        """For events, [n, 4]: where the user's begin, their number, and a history's end and length.

        A history runs backwards from its end, and wraps around. With times it holds the strictly
        earlier events; without, all of the user's others.
        """
        users = self.users
        start, size = self.starts[users[places]], np.diff(self.starts)[users[places]]
        if not self.timed:
            return np.stack([start, size, places - start, size - 1], 1)
        moments = np.maximum.accumulate(np.arange(len(users)) * _changes(users, self.times))
        end = moments[places] - start
        return np.stack([start, size, end, end], 1)

    def spans_now(self, users: np.ndarray) -> np.ndarray:
        """As `spans_before`, after all that these users have done."""
        start = self.starts[users]
        size = self.starts[users + 1] - start
        return np.stack([start, size, size, size], 1)

    def seen_by(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All their events, as positions in `users` and items."""
        start, size = self.spans_now(users).T[:2]
        events = np.repeat(start, size) + positions_within(size)
        return np.repeat(np.arange(len(users)), size), self.seen[events]

    def has_seen(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        return np.isin(pair_keys(users, items), pair_keys(self.users, self.seen))

    def state(self) -> State:
        header = {name: getattr(self, name) for name in _FACTS} | {"widths": self.items.widths}
        arrays = {name: tensor.numpy() for name, tensor in self.items.tensors().items()}
        return header, arrays | {"starts": self.starts, "seen": self.seen, "times": self.times}

    @classmethod
    def from_state(cls, state: State) -> Catalogue:
        header, arrays = state
        ids, values = (torch.from_numpy(arrays[name]) for name in ("ids", "values"))
        starts, seen, times = (arrays[name] for name in ("starts", "seen", "times"))
        items = Rows(ids, values, header["widths"])
        return cls(items, starts, seen, times, **{k: v for k, v in header.items() if k in _FACTS})


def pair_keys(users: np.ndarray, items: np.ndarray) -> np.ndarray:
    return users.astype(np.int64) << 32 | items


def _scrambled(keys: np.ndarray) -> np.ndarray:
    """Distinct keys stay distinct."""
    mixed = keys.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ (mixed >> 32)) * np.uint64(0xBF58476D1CE4E5B9)


def _changes(*columns: np.ndarray) -> np.ndarray:
    """Whether each row differs from the one before."""
    return np.append(True, np.any([column[1:] != column[:-1] for column in columns], 0))
