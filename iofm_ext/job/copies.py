"""Rows that are copies of others, as overlapping exports, joins and oversampling make them.

A copy among the held-out rows rewards a model for memorising. But rows also meet by chance, or
because one visitor comes back, and those are evidence of their own.
"""

import numpy as np

from iofm_ext.data import Rows
from iofm_ext.job.weights import cell_hashes
from iofm_ext.training.sources import Source

_MOST_ROWS = 500_000  # on more, training ends before it can memorise
_LEAST_SHARE, _MOST_COPIES = 0.02, 4  # of the rows, and on average
_BEYOND_CHANCE = 10


def has_copies(rows: Source) -> bool:
    """Whether far more rows share their features than the fields' ids explain, and with them their
    label."""
    if not isinstance(rows, Rows) or len(rows) > _MOST_ROWS:
        return False
    if rows.weights is not None or rows.groups is not None:
        return False
    cells, labels = cell_hashes(rows), np.asarray(rows.labels)
    order = cells.argsort(kind="stable")
    _, firsts, counts = np.unique(cells[order], return_index=True, return_counts=True)
    repeated = firsts[counts > 1]
    if len(repeated) < _LEAST_SHARE * len(counts) or len(rows) > _MOST_COPIES * len(counts):
        return False
    # Two rows of each cell, so that a few very common ones do not decide.
    differing = np.count_nonzero(labels[order[repeated]] != labels[order[repeated + 1]])
    if len(repeated) * (1 - _chance_to_meet(labels)) < _BEYOND_CHANCE * (differing + 1):
        return False
    meetings = len(rows) ** 2 / 2 * np.prod(list(map(_chance_to_meet, rows.ids.numpy().T)))
    return bool(len(repeated) > _BEYOND_CHANCE * meetings)


def copy_counts(rows: Rows) -> np.ndarray:
    """As weights: the first of its kind stands for all, and the others for none.

    A row that is repeated far more than nearly all others, as a robot's is, would outweigh them.
    """
    kinds = cell_hashes(rows) + np.unique(np.asarray(rows.labels), return_inverse=True)[1]
    _, firsts, at, counts = np.unique(
        kinds, return_index=True, return_inverse=True, return_counts=True
    )
    merged = counts[at] <= _MOST_COPIES * np.quantile(counts[counts > 1], 0.95)
    return np.where(merged, np.bincount(firsts, counts, len(rows)), 1)


def _chance_to_meet(values: np.ndarray) -> float:
    shares = np.unique(values, return_counts=True)[1] / len(values)
    return float(shares @ shares)
