"""Labels that look broken: wild ones from a slipped decimal point, or a failed join's zeros."""

import warnings

import numpy as np

from iofm_ext.data import Rows
from iofm_ext.job.dataset import Split
from iofm_ext.models import Model
from iofm_ext.training import metrics, predict_scores
from iofm_ext.training.sources import sample

type Range = tuple[float, float]

_FEWEST_LABELS, _MOST_WILD = 50, 3  # more may be a rare kind of row
_GAP, _GAP_BESIDE_EARLIER = 4, 1  # in widths of the other labels' range
_SAMPLED_ROWS, _SURELY_SOME = 20_000, 20


def label_limits(split: Split, held_out: bool, earlier: Range | None) -> Range | None:
    """Where to cap the encoded labels, if a few lie far from all others. Warns if so.

    Pairs of ids can fit one such row, and then spoil every row that shares a pair with it.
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


def warn_of_lost_class(earlier: Model, split: Split, labels: Range) -> None:
    """If the rows have one class, where the model to be trained further expects both."""
    if labels not in ((0, 0), (1, 1)):
        return
    scores = predict_scores(earlier, sample(split.rows, _SAMPLED_ROWS)).double().numpy()
    if (other := float(np.abs(metrics.sigmoid(scores) - labels[0]).sum())) > _SURELY_SOME:
        warnings.warn(
            f"every row has the label {split.encoder.targets.classes[int(labels[0])]!r}, where "
            f"the model expects {other / len(scores):.1%} of the other. It will learn that: "
            "if the labels are broken, go back to the earlier model",
            stacklevel=2,
        )
