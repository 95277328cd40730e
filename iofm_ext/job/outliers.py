"""A regression's wild labels, such as a slipped decimal point makes.

Pairs of ids can fit one such row, and then spoil every row that shares a pair with it.
"""

import warnings

import numpy as np

from iofm_ext.data import Rows
from iofm_ext.job.dataset import Split

type Range = tuple[float, float]

_FEWEST_LABELS, _MOST_WILD = 50, 3  # more may be a rare kind of row
_GAP, _GAP_BESIDE_EARLIER = 4, 1  # in widths of the other labels' range


def label_limits(split: Split, held_out: bool, earlier: Range | None) -> Range | None:
    """Where to cap the encoded labels, if a few lie far from all others. Warns if so.

    `earlier` is the range of a model that is trained further, whose rows are not there to resist.
    """
    if not isinstance(split.rows, Rows):  # on disk, they are very many
        return None
    parts = [split.rows, *([split.valid] if held_out and split.valid else [])]
    labels = known = np.concatenate([np.asarray(rows.labels).astype(np.float64) for rows in parts])
    most, origin = min(len(labels) // 3 or 1, _MOST_WILD), split.encoder.label_origin
    if earlier:
        known = np.append(labels, np.repeat(earlier, most + 1) - origin)
    elif np.count_nonzero(labels != np.median(labels)) < _FEWEST_LABELS:
        return None
    gap = _GAP_BESIDE_EARLIER if earlier else _GAP
    low, high = -_ceiling(-known, most, gap), _ceiling(known, most, gap)
    if not len(wild := labels[(labels < low) | (labels > high)]):
        return None
    warnings.warn(
        f"{len(wild):,} of the labels, such as {wild[0] + origin:.7g}, lie far from all others: "
        f"training takes that one as {wild[0].clip(low, high) + origin:.7g}, unless "
        "standardize is off",
        stacklevel=2,
    )
    return low, high


def _ceiling(labels: np.ndarray, most: int, gap: float) -> float:
    labels = np.sort(labels)
    top = labels[-most - 1 :]
    widths = top[:-1] - labels[most]
    apart = (np.diff(top) > gap * widths) & (widths > 0)
    return float((top[:-1] + widths)[apart].min(initial=np.inf))
