"""What weights say about the amount of data: they count rows, or they only give some more say.

A count of 1,000 is a thousand observations, but a class weight of 1,000 is still one. Taking the
second for the first would leave a model without penalty and without honest validation rows.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch

from iofm_ext.data import Rows
from iofm_ext.training.sources import Source, read, scan, survey

_SAMPLED_ROWS = 500_000
_SAMPLED_LABELS = 10_000  # that tell whether any are rates
_LIGHTEST = 50  # distinct weights; float32 blurs the steps between heavy ones
_CERTAIN = 4  # standard errors
_FEWEST_REPEATS = 5  # that chance must predict, before their absence means anything


@dataclass(frozen=True)
class Weighing:
    observations: float  # how many unweighted rows would tell as much
    unit: float | None = None  # the weight of one observation, if the weights are counts
    ceiling: float | None = None  # for held-out rows, where a few weights dwarf the others


def weigh(*sources: Source) -> Weighing:
    """Of the rows of all `sources` together."""
    size = sum(map(len, sources))
    if not size or read(sources[0], 0, 1).weights is None:
        return Weighing(size)
    total = squares = 0.0
    divisor, whole = 0, True
    sample, spread = [], []
    for rows in (rows for source in sources for rows in scan(source)):
        assert rows.weights is not None and rows.labels is not None
        weights = rows.weights.double().numpy()
        total, squares = total + weights.sum(), squares + weights @ weights
        spread.append(np.stack([weights, rows.labels.numpy()])[:, :: -(-size // _SAMPLED_ROWS)])
        if whole := whole and bool(((weights % 1 == 0) & (weights < 2**62)).all()):
            divisor = int(np.gcd.reduce(weights.astype(np.int64), initial=divisor))
        cells = cell_hashes(rows)
        # Sampling by the cell keeps its rows together. Unknown ids would merge cells.
        kept = (cells >> 20) % -(-size // _SAMPLED_ROWS) == 0
        kept &= (weights > 0) & (rows.ids != 0).all(1).numpy()
        sample.append((cells[kept], rows.labels.numpy()[kept], weights[kept]))
    if not total:
        raise ValueError("every training row has a weight of zero")
    cells, labels, weights = map(np.concatenate, zip(*sample, strict=True))
    if whole and _are_click_rates(labels, weights):
        return Weighing(total, 1.0)
    unit = float(divisor) if whole else _common_step(weights)
    if unit and _is_aggregated(cells, labels, weights):
        return Weighing(total / unit, unit)
    return _tempered(total**2 / squares, np.hstack(spread), size)


def _tempered(effective: float, sample: np.ndarray, size: int) -> Weighing:
    """By Kish's `effective` size alone, a few giants would make thousands of rows count as ten.

    Weights that go with the label, as a class's or an order's value, do leave so few to learn from.
    """
    weights, labels = sample
    ceiling = float(np.quantile(weights, 0.99))
    heavy = (labels - labels.mean())[weights > ceiling]
    if not ceiling or heavy.sum() ** 2 > _CERTAIN**2 * len(heavy) * labels.var():
        return Weighing(effective)
    weights = weights.clip(max=ceiling)
    tempered = size * weights.mean() ** 2 / np.mean(weights**2)
    return Weighing(tempered, None, ceiling) if tempered > 2 * effective else Weighing(effective)


def rate_worth(source: Source) -> float:
    """The fewest rows of 0 and 1 that a binary label stands for, where no weight counts them.

    Even if all the labels' variance is noise, it is that of a mean of so many rows.
    """
    first = read(source, 0, _SAMPLED_LABELS).labels
    if first is None or not first.frac().any():
        return 1.0
    labels = np.concatenate([np.asarray(rows.labels).astype(np.float64) for rows in scan(source)])
    return float(labels.mean() * (1 - labels.mean()) / labels.var()) if np.ptp(labels) else 1.0


def cell_hashes(rows: Rows) -> np.ndarray:
    """A hash of each row's features, whatever their padding."""
    ids = rows.ids.numpy().astype(np.int64) + 1
    if rows.values is not None:
        ids *= rows.values.numpy().view(np.int32) | 1
    factors = np.random.default_rng(0).integers(2**62, size=len(rows.widths)) | 1
    mixed = ids * factors.repeat(rows.widths)
    return (mixed ^ (mixed >> 29)).sum(1)


def _are_click_rates(labels: np.ndarray, weights: np.ndarray) -> bool:
    """Whether each label is some clicks over its weight, where that could be told."""
    telling = (labels > 0) & (labels < 1) & (weights < 1e4)
    clicks = labels[telling] * weights[telling]
    exact = np.abs(clicks - clicks.round()) < 0.05
    return bool(telling.any() and ((labels >= 0) & (labels <= 1)).all() and exact.mean() > 0.9)


def _common_step(weights: np.ndarray) -> float | None:
    """What the weights are whole multiples of, as counts that were scaled are."""
    values, repeats = np.unique(weights, return_counts=True)
    steps = np.diff(values[repeats > 1][:_LIGHTEST], prepend=0)
    if not len(steps):
        return None
    multiples = steps / steps.min()
    return float(steps.min()) if np.abs(multiples - multiples.round()).max() < 0.05 else None


def _is_aggregated(cells: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> bool:
    """Whether rows share their features, but hardly ever their label too, as chance would have.

    Rows whose duplicates were dropped do that too, so the weights must be more than a class's.
    """
    _, kinds, counts = np.unique(labels, return_inverse=True, return_counts=True)
    by_chance = (len(cells) - len(np.unique(cells))) * (counts @ counts) / max(len(cells), 1) ** 2
    if len(counts) > len(cells) / 10 or by_chance < _FEWEST_REPEATS:
        return False
    if len(np.unique(kinds + 1j * weights)) == len(counts):
        return False
    return bool(len(cells) - len(np.unique(cells + kinds)) < by_chance / 4)


def down_sampled_alike(valid: Rows, rows: Source, kept: float) -> Rows:
    """Validation rows that still have all their negatives, reweighed to match the training rows."""
    own = survey(valid, "binary", "validation").mean_label
    trained = survey(rows, "binary", "training").mean_label
    if own * (1 - trained) > kept**0.5 * trained * (1 - own):
        return valid
    assert valid.labels is not None
    shares = valid.labels + kept * (1 - valid.labels)
    weights = shares if valid.weights is None else shares * valid.weights
    return replace(valid, labels=valid.labels / shares, weights=weights)


def thinned(
    source: Source, unit: float, share: float, binary: bool, seed: int
) -> Iterable[tuple[Rows, Rows]]:
    """Blocks of training and validation rows, as if `share` of the counted rows were held out."""
    random = np.random.default_rng(seed)
    for rows in scan(source):
        assert rows.weights is not None and rows.labels is not None
        weights, labels = rows.weights.double().numpy(), rows.labels.double().numpy()
        counts = np.maximum(weights / unit, 1).round().astype(np.int64)
        # A rate stands for clicks and misses, of which each side draws its own.
        rates = binary or _are_click_rates(labels, counts)
        clicks = (counts * labels).round().astype(np.int64) if rates else np.zeros_like(counts)
        both = np.stack([clicks, counts - clicks])
        held = random.binomial(both, share)
        sides = []
        for drawn in (both - held, held):
            size = drawn.sum(0)
            own = torch.from_numpy(drawn[0] / np.maximum(size, 1) if rates else labels)
            weight = torch.from_numpy(weights * size / counts).float()
            sides.append(replace(rows, labels=own.float(), weights=weight).take(weight > 0))
        yield sides[0], sides[1]
