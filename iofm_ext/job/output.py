"""The straight line from a network's scores to the raw scores that users get."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from iofm_ext.data import Rows
from iofm_ext.job.dataset import Split
from iofm_ext.job.plan import Plan
from iofm_ext.models import Model
from iofm_ext.training import metrics, predict_scores
from iofm_ext.training.calibration import platt_scaling
from iofm_ext.training.sources import Source, read, scan, survey

_CALIBRATION_ROUNDS = 20


@dataclass(frozen=True)
class Output:
    """raw score = scale * the network's score + shift.

    That undoes the standardising of labels, or calibrates and corrects for down-sampling.
    """

    scale: float = 1.0
    shift: float = 0.0
    bounds: tuple[float, float] | None = None  # a regression's predictions stay within these


def label_scale(plan: Plan, split: Split, earlier: Output | None) -> Output:
    """The line that the network is trained under. Only a regression has one."""
    if plan.task != "regression":
        return Output()
    seen, origin = survey(split.rows, plan.task, "training"), split.encoder.label_origin
    low, high = (origin + label for label in seen.label_range)
    if earlier is not None:
        ends = (low, high, *(earlier.bounds or ()))
        return replace(earlier, bounds=(min(ends), max(ends)))
    if not plan.standardize:
        return Output(bounds=(low, high))
    squares = 0.0
    for rows in scan(split.rows):
        assert rows.labels is not None
        errors = (rows.labels.double() - seen.mean_label).square()
        squares += float((errors if rows.weights is None else errors * rows.weights).sum())
    spread = math.sqrt(squares / (seen.mean_weight * len(split.rows)))
    return Output(spread or 1.0, origin + seen.mean_label, (low, high))


@dataclass(frozen=True)
class Standardized:
    """Rows whose labels are shifted and scaled as they are read."""

    source: Source
    shift: float
    scale: float

    def __len__(self) -> int:
        return len(self.source)

    def read(self, start: int, stop: int) -> Rows:
        rows = read(self.source, start, stop)
        assert rows.labels is not None
        return replace(rows, labels=((rows.labels.double() - self.shift) / self.scale).float())


def calibrated(model: Model, output: Output, split: Split) -> Output:
    """The straight line through the network's scores that best fits the validation rows."""
    valid = split.valid
    assert valid is not None and valid.labels is not None
    labels = valid.labels.double().numpy() + split.encoder.label_origin
    weights = np.ones_like(labels) if valid.weights is None else valid.weights.numpy()
    scores = predict_scores(model, valid).double().numpy()
    if output.bounds is None:
        return Output(*platt_scaling(labels, scores, weights))

    def error(line: Output) -> float:
        predicted = np.clip(scores * line.scale + line.shift, low, high)
        return metrics.rmse(labels, predicted, weights) if line.scale > 0 else math.inf

    (low, high), lines = output.bounds, [output]
    for _ in range(_CALIBRATION_ROUNDS):  # least squares on the rows that are not clipped
        raw = scores * lines[-1].scale + lines[-1].shift
        free = (low < raw) & (raw < high) & (weights > 0)
        if not free.any() or np.ptp(scores[free]) < 1e-6:
            break
        scale, shift = np.polyfit(scores[free], labels[free], 1, w=np.sqrt(weights[free]))
        lines.append(Output(float(scale), float(shift), output.bounds))
    return min(lines, key=error)
