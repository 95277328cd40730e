"""The distribution of a column of numbers, and how the label varies along it."""

import math

import numpy as np

_MOST_POINTS = 2**17
_COARSE_POINTS = 2**13
_CERTAIN = 3.5  # standard errors
_OUTLIERS = 0.002
_FEWEST_FOR_A_RATIO = 20  # rows
_FEWEST_BINS = 8  # in which a trend can be told from chance


def default_bins(rows: float) -> int:
    return int(min(max(round(rows ** (1 / 3)), 4), 100))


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

    def label_follows_size(self) -> bool:
        """Whether the label follows the size of these numbers, and not also their identity.

        An analysis of variance: the bins must differ, neighbouring bins must be alike, and the
        numbers within a bin must not differ by much more than chance.
        """
        bins = min(max(default_bins(self.counts.sum()), _FEWEST_BINS * 2), len(self.points) // 2)
        if bins < _FEWEST_BINS:
            return False
        starts = np.append(0, _quantile_starts(self.counts, bins))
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
            return False
        scores = (sums - mean * rows) / np.sqrt(variance * rows)
        between, trend = scores @ scores, scores[1:] @ scores[:-1]
        # By chance alone, each further number in a bin explains one row's share of its spread.
        freedom = np.diff(starts, append=len(self.points)) - 1
        chance = freedom * (squares - sums**2 / rows) / np.maximum(rows - 1, 1)
        within = (explained - sums**2 / rows - chance).sum() / variance
        return bool(
            trend > max(_CERTAIN * math.sqrt(len(starts)), 0.3 * between)
            and within < _CERTAIN * math.sqrt(2 * freedom.sum()) + 0.1 * between
        )

    def is_ragged(self) -> bool:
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
