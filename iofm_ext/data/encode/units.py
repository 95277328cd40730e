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
        self._keys, self._sizes = np.empty(0, np.int64), np.empty(0, np.float32)
        self._share, self._random = 1.0, np.random.default_rng(0)

    def add(self, entries: Entries, training: np.ndarray) -> None:
        if entries.values is None:
            return
        drawn = training & (self._random.random(len(training)) < self._share)
        at = np.flatnonzero(np.repeat(drawn, entries.lengths))
        at = at[entries.values[at] != 0]
        keys = entries.indexes[at].astype(np.int64)
        if entries.fields is not None:
            keys |= entries.fields[at].astype(np.int64) << 32
        self._keys = np.append(self._keys, keys)
        self._sizes = np.append(self._sizes, np.abs(entries.values[at]))
        if len(self._keys) > _MOST_VALUES:
            share = _MOST_VALUES / 2 / len(self._keys)
            kept = self._random.random(len(self._keys), np.float32) < share
            self._keys, self._sizes = self._keys[kept], self._sizes[kept]
            self._share *= share

    def of(self, keys: np.ndarray, largest: np.ndarray) -> np.ndarray:
        """`keys` ascend. A feature that the sample hardly has goes by its `largest`."""
        sizes = self._sizes[np.lexsort((self._sizes, self._keys))]
        found, counts = np.unique(self._keys, return_counts=True)
        usual, high = (
            sizes[counts.cumsum() - counts + (quantile * (counts - 1)).astype(np.int64)]
            for quantile in (_USUAL, _HIGH)
        )
        known = (counts >= _FEWEST_VALUES) & np.isin(found, keys)
        units = np.where(largest, largest, 1)
        units[keys.searchsorted(found[known])] = np.maximum(usual, high / _HIGH_IN_UNITS)[known]
        units[(units > _SMALL) & (units < 1)] = 1
        return np.maximum(units, np.finfo(np.float32).tiny)
