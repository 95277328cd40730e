"""The size by which each libFM feature's values are divided.

By the largest value, one outlier would shrink all the others to nothing.
"""

import numpy as np

from iofm_ext.data.read.blocks import Entries

LARGEST_VALUE = 32  # in units; it clips only what is far above nearly all training values
_USUAL, _HIGH, _HIGH_IN_UNITS = 0.9, 0.995, 4  # two quantiles
_SMALL = 1 / 8  # from here to 1, sizes are likely to be meant, as in normalised rows
_FEWEST_VALUES, _MOST_VALUES = 20, 2**19


class Units:
    """From a sample of the training rows, thinned as it grows."""

    def __init__(self) -> None:
        self._keys, self._sizes = [np.empty(0, np.int64)], [np.empty(0, np.float32)]
        self._share, self._random = 1.0, np.random.default_rng(0)

    def add(self, entries: Entries, training: np.ndarray) -> None:
        if entries.values is None:
            return
        drawn = training & (self._random.random(len(training)) < self._share)
        at = np.flatnonzero(np.repeat(drawn, entries.lengths))
        at = at[entries.values[at] != 0]
        fields = 0 if entries.fields is None else entries.fields[at].astype(np.int64)
        self._keys.append(fields << 32 | entries.indexes[at].astype(np.int64))
        self._sizes.append(np.abs(entries.values[at]))
        if (count := sum(map(len, self._keys))) > _MOST_VALUES:
            share = _MOST_VALUES / 2 / count
            kept = self._random.random(count, np.float32) < share
            self._keys = [np.concatenate(self._keys)[kept]]
            self._sizes = [np.concatenate(self._sizes)[kept]]
            self._share *= share

    def of(self, keys: np.ndarray, largest: np.ndarray) -> np.ndarray:
        """`keys` ascend. A feature that the sample hardly has goes by its `largest`."""
        sampled, sizes = np.concatenate(self._keys), np.concatenate(self._sizes)
        order = np.lexsort((sizes, sampled))
        firsts, ends = (sampled[order].searchsorted(keys, side) for side in ("left", "right"))
        known = ends - firsts >= _FEWEST_VALUES
        usual, high = (
            sizes[order[(firsts + quantile * (ends - 1 - firsts))[known].astype(np.int64)]]
            for quantile in (_USUAL, _HIGH)
        )
        units = np.where(largest, largest, 1)
        units[known] = np.maximum(usual, high / _HIGH_IN_UNITS)
        units[(units > _SMALL) & (units < 1)] = 1
        return np.maximum(units, np.finfo(np.float32).tiny)
