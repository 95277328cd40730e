"""Weighted metrics in float64. A row of weight 2 counts exactly as that row given twice.

A binary label between 0 and 1 is a rate: that share of the row's weight is positive.
A metric that the rows do not define, such as the AUC of one class, is NaN.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

HIGHER_IS_BETTER = frozenset({"auc", "group_auc", "ndcg", "recall", "hit_rate"})


class CalibrationCurve(NamedTuple):
    """One entry for each bin that holds any weight, by rising probability."""

    predicted: Floats
    observed: Floats
    weight: Floats


def summarize(
    task: str,
    labels: ArrayLike,
    scores: ArrayLike,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    label_range: tuple[float, float] | None = None,
) -> dict[str, float]:
    """Every metric of a task, from raw scores. A regression's are clipped to `label_range`."""
    labels, scores, weights = as_columns(labels, scores, weights)
    found = {}
    if task == "binary":
        chances = sigmoid(scores)
        found["auc"] = auc(labels, scores, weights)
        found["logloss"] = logloss(labels, scores, weights)
        found["rmse"] = rmse(labels, chances, weights)
        found["calibration"] = calibration(labels, chances, weights)
        found["calibration_error"] = calibration_error(labels, chances, weights)
    elif task == "regression":
        clipped = scores if label_range is None else scores.clip(*label_range)
        found["rmse"] = rmse(labels, clipped, weights)
    elif groups is None:
        raise ValueError("ranking needs a group for each row, such as its user")
    if groups is not None:
        found["group_auc"] = group_auc(labels, scores, groups, weights)
    return found


def sigmoid(scores: ArrayLike) -> Floats:
    """Probabilities from raw scores, without overflow."""
    return np.exp(-np.logaddexp(0.0, -np.asarray(scores, dtype=np.float64)))


def logloss(labels: ArrayLike, scores: ArrayLike, weights: ArrayLike | None = None) -> float:
    """Mean negative log-likelihood from raw scores, so that nothing is clipped."""
    labels, scores, weights = as_columns(labels, scores, weights)
    rates = labels.clip(0, 1)
    losses = np.logaddexp(0.0, np.where(rates > 0, -scores, scores))
    return _mean(losses + np.where(rates % 1 > 0, scores, 0) * (1 - rates), weights)


def rmse(labels: ArrayLike, predictions: ArrayLike, weights: ArrayLike | None = None) -> float:
    """Root of the mean squared error."""
    labels, predictions, weights = as_columns(labels, predictions, weights)
    return math.sqrt(_mean((predictions - labels) ** 2, weights))


def auc(labels: ArrayLike, scores: ArrayLike, weights: ArrayLike | None = None) -> float:
    """The chance that a positive row outscores a negative one; a tie counts half."""
    labels, scores, weights = as_columns(labels, scores, weights)
    if not len(labels) or np.isnan(scores).any():
        return math.nan
    right, pairs = _ordered_pairs(
        labels.clip(0, 1), scores, weights, np.zeros(len(labels), np.int64)
    )
    return _ratio(right[0], pairs[0])


def group_auc(
    labels: ArrayLike, scores: ArrayLike, groups: ArrayLike, weights: ArrayLike | None = None
) -> float:
    """The AUC within each group, averaged by the groups' weights, over groups that have one.

    Labels may be graded: a group's AUC is the share of its pairs of unequal labels that the scores
    put in the right order.
    """
    labels, scores, weights = as_columns(labels, scores, weights)
    if np.shape(groups) != labels.shape:
        raise ValueError(f"got {len(labels)} labels, but groups of shape {np.shape(groups)}")
    if not len(labels) or np.isnan(scores).any():
        return math.nan
    group, grade = _ranks(groups), _ranks(labels)
    grades = int(grade.max()) + 1
    group_weight = _sums(group, weights)
    totals = np.zeros((2, len(group_weight)))
    # Two grades first differ at one bit, so each bit is a binary problem among rows that share the
    # higher bits: log(grades) sorts, not one for each pair of grades.
    for bit in range((grades - 1).bit_length()):
        keys, part = np.unique(group * grades + (grade >> (bit + 1)), return_inverse=True)
        counts = _ordered_pairs((grade >> bit) & 1, scores, weights, part)
        totals += [_sums(keys // grades, count) for count in counts]
    right, pairs = totals
    defined = pairs > 0
    return _mean(right[defined] / pairs[defined], group_weight[defined])


def calibration(labels: ArrayLike, chances: ArrayLike, weights: ArrayLike | None = None) -> float:
    """Predicted positives over observed positives: 1 is right, and above 1 predicts too many."""
    labels, chances, weights = as_columns(labels, chances, weights)
    return _ratio(_mean(chances, weights), _mean(labels, weights))


def calibration_curve(
    labels: ArrayLike, chances: ArrayLike, weights: ArrayLike | None = None, bins: int = 10
) -> CalibrationCurve:
    """Predicted and observed rates in bins of about equal weight: click rates crowd near 0."""
    labels, chances, weights = as_columns(labels, chances, weights)
    level = _ranks(chances)
    level_weight = _sums(level, weights)
    middle = (np.cumsum(level_weight) - level_weight / 2) / (weights.sum() or 1.0)
    row_bin = np.minimum(middle * bins, bins - 1).astype(np.int64)[level]
    predicted, observed, weight = (_sums(row_bin, weights * x) for x in (chances, labels, 1))
    used = weight > 0
    weight = weight[used]
    return CalibrationCurve(predicted[used] / weight, observed[used] / weight, weight)


def calibration_error(
    labels: ArrayLike, chances: ArrayLike, weights: ArrayLike | None = None, bins: int = 10
) -> float:
    """The mean gap between predicted and observed rates along the calibration curve."""
    curve = calibration_curve(labels, chances, weights, bins)
    return _mean(np.abs(curve.predicted - curve.observed), curve.weight)


def _ordered_pairs(
    positive: Floats | Integers, scores: Floats, weights: Floats, group: Integers
) -> tuple[Floats, Floats]:
    """For groups numbered from 0: the weight of rightly ordered pairs, and that of all pairs."""
    level = _ranks(scores)
    levels = int(level.max()) + 1
    if group.any():
        keys, tie = np.unique(group * levels + level, return_inverse=True)
    else:
        keys, tie = np.arange(levels), level
    tie_group = keys // levels
    positives = _sums(tie, weights * positive)
    negatives = _sums(tie, weights * (1 - positive))
    group_negatives = _sums(tie_group, negatives)
    earlier_groups = np.cumsum(group_negatives) - group_negatives
    beaten = np.cumsum(negatives) - negatives / 2 - earlier_groups[tie_group]
    right = _sums(tie_group, positives * beaten)
    pairs = _sums(tie_group, positives) * group_negatives
    return right, pairs


def as_columns(
    labels: ArrayLike, scores: ArrayLike, weights: ArrayLike | None
) -> tuple[Floats, Floats, Floats]:
    labels, scores = np.asarray(labels, np.float64), np.asarray(scores, np.float64)
    weights = np.ones_like(labels) if weights is None else np.asarray(weights, np.float64)
    if labels.ndim != 1 or not labels.shape == scores.shape == weights.shape:
        raise ValueError(
            "labels, scores and weights must be vectors of one length, not of shapes "
            f"{labels.shape}, {scores.shape} and {weights.shape}"
        )
    return labels, scores, weights


def _ranks(values: ArrayLike) -> Integers:
    return np.unique(np.asarray(values), return_inverse=True)[1]


def _sums(bins: Integers, values: Floats) -> Floats:
    return np.asarray(np.bincount(bins, values), np.float64)


def _mean(values: Floats, weights: Floats) -> float:
    return _ratio((values * weights).sum(), weights.sum())


def _ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator > 0 else math.nan
