"""Straight lines through raw scores that give better probabilities."""

import numpy as np
from numpy.typing import ArrayLike

from iofm_ext.training.metrics import Floats, as_columns, sigmoid

_NEWTON_STEPS = 50
_STEP_LENGTHS = 0.5 ** np.arange(30)


def shift_to_rate(labels: Floats, scores: Floats, weights: Floats, rate: float) -> float:
    """The shift after which rows like this sample are predicted positive at the `rate` of them all.

    A sample with more positives than its share has higher scores too, as far as they tell labels.
    """
    weights = weights / weights.sum()
    chances, own_rate = sigmoid(scores), weights @ labels
    told = min(weights @ (chances - weights @ chances) ** 2 / (rate * (1 - rate)), 1)
    target, shift = np.clip(rate + told * (own_rate - rate), 1e-9, 1 - 1e-9), 0.0
    for step in _STEP_LENGTHS:  # a bisection, within 4 either way
        shift += 2 * step * np.sign(target - weights @ sigmoid(scores + shift))
    return float(shift)


def platt_scaling(
    labels: ArrayLike, scores: ArrayLike, weights: ArrayLike | None = None
) -> tuple[float, float]:
    """`scale, shift` such that `sigmoid(scale * score + shift)` fits held-out labels.

    Where the labels give no positive scale, it is `1, 0`: calibration never reorders rows.
    """
    labels, scores, weights = as_columns(labels, scores, weights)
    positives, negatives = weights @ labels, weights @ (1 - labels)
    if not positives or not negatives:
        return 1.0, 0.0
    # Platt's softened targets keep the scale finite where the scores separate the classes.
    targets = labels * (positives + 1) / (positives + 2) + (1 - labels) / (negatives + 2)
    inputs = np.stack([scores, np.ones_like(scores)])

    def loss(line: Floats) -> float:
        logits = line @ inputs
        return float(weights @ (np.logaddexp(0.0, logits) - targets * logits))

    line = np.array([0.0, np.log((positives + 1) / (negatives + 1))])
    for _ in range(_NEWTON_STEPS):
        chances = sigmoid(line @ inputs)
        curvature = (inputs * weights * chances * (1 - chances)) @ inputs.T
        step = np.linalg.pinv(curvature) @ (inputs @ (weights * (chances - targets)))
        if np.abs(step).max() < 1e-7:
            break
        before = loss(line)
        line -= step * next((t for t in _STEP_LENGTHS if loss(line - t * step) <= before), 0.0)
    return (float(line[0]), float(line[1])) if line[0] > 0 else (1.0, 0.0)
