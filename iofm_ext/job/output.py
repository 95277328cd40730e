"""The straight line from a network's scores to the raw scores that users get."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from iofm_ext.data import Rows
from iofm_ext.job.dataset import Split
from iofm_ext.job.plan import Plan
from iofm_ext.job.weights import rate_worth
from iofm_ext.models import Model
from iofm_ext.training import metrics, predict_scores
from iofm_ext.training.calibration import platt_scaling, shift_to_rate
from iofm_ext.training.metrics import Floats
from iofm_ext.training.sources import Source, read, sample, scan, survey

_CALIBRATION_ROUNDS = 20
_TRUSTS = 0.9 ** np.arange(66)
_SAMPLED_ROWS = 50_000
_HARMLESS_LOSS = 0.002  # in logloss, or as a share of RMSE


@dataclass(frozen=True)
class Output:
    """raw score = scale * the network's score + shift.

    That undoes the standardising of labels, or calibrates and corrects for down-sampling.
    """

    scale: float = 1.0
    shift: float = 0.0
    bounds: tuple[float, float] | None = None  # a regression's predictions stay within these
    unshrunk: tuple[float, float] | None = None  # the scale and shift before `shrunk`, if any
    fresh_shift: float = 0.0  # the part of the shift that training further inherits

    @property
    def kept(self) -> float:
        """The share of the scores' spread that `shrunk` left."""
        return self.scale / self.unshrunk[0] if self.unshrunk else 1.0


def label_scale(plan: Plan, split: Split, earlier: Output | None) -> Output:
    """The line that the network is trained under. Only a regression has one."""
    if plan.task != "regression":
        return Output()
    seen, origin = survey(split.rows, plan.task, "training"), split.encoder.label_origin
    low, high = (origin + label for label in seen.label_range)
    if earlier is not None:
        ends = (low, high, *(earlier.bounds or ()))
        scale, shift = earlier.unshrunk or (earlier.scale, earlier.shift)
        return Output(scale, shift, (min(ends), max(ends)))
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
class _Standardized:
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


def as_trained(source: Source, plan: Plan, split: Split, output: Output) -> Source:
    """With the labels on the scale that the network is trained on."""
    if plan.task != "regression":
        return source
    return _Standardized(source, output.shift - split.encoder.label_origin, output.scale)


def _validation(scores: Floats, split: Split) -> tuple[Floats, Floats, Floats]:
    """The held-out rows' labels, scores and weights."""
    valid = split.valid
    assert valid is not None and valid.labels is not None
    labels = valid.labels.double().numpy() + split.encoder.label_origin
    return metrics.as_columns(labels, scores, valid.weights)


def held_out_metrics(plan: Plan, scores: Floats, output: Output, split: Split) -> dict[str, float]:
    assert split.valid is not None
    labels, scores, weights = _validation(scores * output.scale + output.shift, split)
    found = metrics.summarize(plan.task, labels, scores, weights, split.valid.groups, output.bounds)
    return {name: value for name, value in found.items() if not math.isnan(value)}


def _best_constant(plan: Plan, mean_label: float) -> float:
    """As a raw score."""
    mean = torch.tensor(mean_label, dtype=torch.float64)
    return float(mean.logit(1e-6) if plan.task == "binary" else mean)


def trust(plan: Plan, scores: Floats, output: Output, split: Split, mean_label: float) -> float:
    """The largest share of the scores' departure from the best constant that is safe to keep.

    Early stopping picks the luckiest check, and on few rows luck looks like signal. So the gain
    over the constant must exceed what labels without signal would give by chance.
    """
    labels, scores, weights = _validation(scores, split)
    constant = _best_constant(plan, mean_label)
    departures = scores * output.scale + output.shift - constant
    if plan.task == "binary":
        worth = 1 if plan.count_unit else rate_worth(split.rows)
        spread = math.sqrt(metrics.sigmoid(constant) * metrics.sigmoid(-constant) / worth)
    else:
        spread, unit = 1.0, metrics.rmse(labels, np.full_like(labels, constant), weights)
        labels, departures = (labels - constant) / (unit or 1), departures / (unit or output.scale)

    def loss(kept: float) -> float:
        if plan.task == "binary":
            return metrics.logloss(labels, constant + kept * departures, weights)
        return metrics.rmse(labels, kept * departures, weights) ** 2 / 2

    squared_weights = weights * (plan.count_unit or weights)
    by_chance = spread * math.sqrt(squared_weights @ departures**2) / weights.sum()
    # The fewer the rows, the more checks there were to pick the luckiest from.
    standard_errors = 2 + 6 * math.sqrt(squared_weights.sum()) / weights.sum()
    limit = loss(0) + _HARMLESS_LOSS
    safe = (t for t in _TRUSTS if loss(t) + standard_errors * t * by_chance <= limit)
    return float(next(safe, _TRUSTS[-1]))


def shrunk(plan: Plan, output: Output, mean_label: float, kept: float) -> Output:
    """Rows keep their order."""
    shift = kept * output.shift + (1 - kept) * _best_constant(plan, mean_label)
    return replace(
        output, scale=kept * output.scale, shift=shift, unshrunk=(output.scale, output.shift)
    )


def level_bias(model: Model, rows: Source, rate: float) -> None:
    """Averaged and early-stopped weights can predict far fewer positives than their rows had."""
    some = sample(rows, _SAMPLED_ROWS)
    assert some.labels is not None
    columns = metrics.as_columns(some.labels, predict_scores(model, some), some.weights)
    if 0 < rate < 1 and columns[2].any():
        model.bias.detach().add_(shift_to_rate(*columns, rate))


def fresh_shift(scores: Floats, output: Output, split: Split, rate: float) -> float:
    """What rows that were held out at random need on top: a model is surer of its own rows."""
    labels, scores, weights = _validation(scores * output.scale + output.shift, split)
    return shift_to_rate(labels, scores, weights, rate) if 0 < rate < 1 else 0.0


def calibrated(scores: Floats, output: Output, split: Split) -> Output:
    """The straight line through the network's scores that best fits the validation rows."""
    labels, scores, weights = _validation(scores, split)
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
