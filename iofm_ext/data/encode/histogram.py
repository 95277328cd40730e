"""The distribution of a column of numbers, and how the label varies along it."""

import math
from typing import NamedTuple

import numpy as np

_MOST_POINTS = 2**17
_COARSE_POINTS = 2**13
_CERTAIN = 3.5  # standard errors
_OUTLIERS = 0.002
_CLUSTERED = 0.1  # the share of a variance that lies between bins
_FEWEST_FOR_A_RATIO = 20  # rows
_FEWEST_BINS = 8  # in which a trend can be told from chance


def default_bins(rows: float) -> int:
    return int(min(max(round(rows ** (1 / 3)), 4), 100))


class SizeEffect(NamedTuple):
    is_all: bool = False  # whether the numbers' identity adds nothing to their size
    # Ids given out in order can follow the label too, but their counts betray them.
    beats_counts: bool = False


class Histogram:
    """Distinct numbers with their row counts and label sums; neighbours merge if there are many."""

    def __init__(self) -> None:
        self.points: np.ndarray = np.empty(0)
        self.counts: np.ndarray = np.empty(0)
        self._label_sums: np.ndarray = np.empty(0)
        self._label_squares: np.ndarray = np.empty(0)
        self.exact = True

    def add(
        self, points: np.ndarray, counts: np.ndarray, sums: np.ndarray, squares: np.ndarray
    ) -> None:
        """Each point's count, and the sum of its labels and of their squares. NaN is left out."""
        real = ~np.isnan(points) & (counts > 0)
        self.points, at = np.unique(np.append(self.points, points[real]), return_inverse=True)
        self.counts = np.bincount(at, np.append(self.counts, counts[real]))
        self._label_sums = np.bincount(at, np.append(self._label_sums, sums[real]))
        self._label_squares = np.bincount(at, np.append(self._label_squares, squares[real]))
        if len(self.points) > _MOST_POINTS:
            starts = np.append(0, _quantile_starts(self.counts, _COARSE_POINTS))
            self.points = self.points[starts]
            self.counts = np.add.reduceat(self.counts, starts)
            self._label_sums = np.add.reduceat(self._label_sums, starts)
            self._label_squares = np.add.reduceat(self._label_squares, starts)
            self.exact = False

    def edges(self, bins: int, among: np.ndarray | slice = slice(None)) -> list[float]:
        """Edges that give each bin about the same number of rows, of those at points `among`."""
        return self.points[among][_quantile_starts(self.counts[among], bins)].tolist()  # type: ignore[no-any-return]

    def knots(self, segments: int) -> list[float]:
        """Distinct, evenly spaced quantiles that span all but the outliers."""
        ranks = np.linspace(_OUTLIERS, 1 - _OUTLIERS, segments + 1) * self.counts.sum()
        return np.unique(self.points[np.searchsorted(self.counts.cumsum(), ranks)]).tolist()  # type: ignore[no-any-return]

    def is_quantity(self) -> bool:
        effect = self.size_effect()
        return effect.is_all and effect.beats_counts and not self._is_ragged()

    def has_rare_tails(self) -> bool:
        """Whether the numbers that occur once keep to some bins, as a quantity's do."""
        if (starts := self._bin_starts()) is None:
            return False
        singles, rows = np.add.reduceat([self.counts == 1, self.counts], starts, axis=1)
        share = singles.sum() / rows.sum()
        between = rows @ (singles / rows - share) ** 2
        return bool(between > _CLUSTERED * rows.sum() * share * (1 - share))

    def _bin_starts(self) -> np.ndarray | None:
        bins = min(max(default_bins(self.counts.sum()), _FEWEST_BINS * 2), len(self.points) // 2)
        return None if bins < _FEWEST_BINS else np.append(0, _quantile_starts(self.counts, bins))

    def size_effect(self) -> SizeEffect:
        """An analysis of variance: the bins must differ, and neighbouring bins must be alike. The
        effect is all if the numbers within a bin do not differ by much more than chance.
        """
        if (starts := self._bin_starts()) is None:
            return SizeEffect()
        rows, sums, squares, explained = (
            np.add.reduceat(array, starts)
            for array in (
                self.counts,
                self._label_sums,
                self._label_squares,
                self._label_sums**2 / self.counts,
            )
        )
        mean = sums.sum() / rows.sum()
        variance = squares.sum() / rows.sum() - mean**2
        if variance <= 0:
            return SizeEffect()
        scores = (sums - mean * rows) / np.sqrt(variance * rows)
        between, trend = scores @ scores, scores[1:] @ scores[:-1]
        # By chance alone, each further number in a bin explains one row's share of its spread.
        freedom = np.diff(starts, append=len(self.points)) - 1
        chance = freedom * (squares - sums**2 / rows) / np.maximum(rows - 1, 1)
        within = (explained - sums**2 / rows - chance).sum() / variance
        smooth = trend > max(_CERTAIN * math.sqrt(len(starts)), 0.3 * between)
        even = within < _CERTAIN * math.sqrt(2 * freedom.sum()) + 0.1 * between
        if not smooth:
            return SizeEffect()
        return SizeEffect(bool(even), bool(between * variance > self._count_effect(starts)))

    def _count_effect(self, starts: np.ndarray) -> float:
        """The squares that how often a number occurs explains, within the bins."""
        logs = np.log(self.counts)
        means = np.add.reduceat(self.counts * logs, starts) / np.add.reduceat(self.counts, starts)
        logs -= means.repeat(np.diff(starts, append=len(logs)))
        return float((logs @ self._label_sums) ** 2 / max(self.counts @ logs**2, 1))

    def _is_ragged(self) -> bool:
        """Whether most numbers are far more or less frequent than their neighbours, as ids are."""
        first, second = self.counts[:-1], self.counts[1:]
        larger, smaller = np.maximum(first, second), np.minimum(first, second)
        adjacent = np.diff(self.points) == 1
        # Round numbers are favoured in quantities too.
        adjacent &= (self.points[:-1] % 5 != 0) & (self.points[1:] % 5 != 0)
        judged = adjacent & (larger >= _FEWEST_FOR_A_RATIO)
        return judged.sum() >= 2 * _FEWEST_BINS and np.median((larger / smaller)[judged]) > 2.5


def _quantile_starts(counts: np.ndarray, bins: int) -> np.ndarray:
    """The first point of every bin but the first. A point that fills a bin has it to itself."""
    if len(counts) <= bins:
        return np.arange(1, len(counts))
    size = counts.sum() / bins
    before = counts.cumsum() - counts
    heavy = counts >= size
    return np.flatnonzero((np.diff(before // size) > 0) | heavy[1:] | heavy[:-1]) + 1
