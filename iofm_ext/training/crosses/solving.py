"""The weights of the cells: the most probable ones, under a normal prior."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse, special

from iofm_ext.data.rows import ABSENT
from iofm_ext.training.crosses.cells import SHARES, Crosses
from iofm_ext.training.metrics import Floats, Integers

_MOST_CELLS = 2_000_000  # training further forgets those with the fewest rows
_COUNT_PRIOR, _TREND_PRIOR = 1 / 32, 1  # of the slopes, beside that of the bias
_STEPS, _TOLERANCE, _PRIOR_ROUNDS = 60, 1e-5, 3


class Labelled(NamedTuple):
    ids: Integers  # [n, fields]
    labels: Floats
    weights: Floats  # in observations
    counts: Floats  # the rows that each stands for
    squared: bool  # or else logloss

    def take(self, index: Integers) -> "Labelled":
        columns = self.ids, self.labels, self.weights, self.counts
        return Labelled._make((*(column[index] for column in columns), self.squared))

    def loss(self, scores: Floats) -> float:
        if self.squared:
            return float(self.weights @ (self.labels - scores) ** 2 / 2)
        return float(self.weights @ (np.logaddexp(0, scores) - self.labels * scores))

    def derivatives(self, scores: Floats) -> tuple[Floats, Floats]:
        """Of each row's loss: the first, negated, and the second."""
        means = scores if self.squared else special.expit(scores)
        bend = 1 if self.squared else means * (1 - means)
        return self.weights * (self.labels - means), self.weights * bend

    def best_constant(self) -> float:
        mean = np.average(self.labels, weights=self.weights)
        return float(mean if self.squared else special.logit(mean.clip(1e-6, 1 - 1e-6)))


def untrained(priors: dict[tuple[int, ...], float], rows: Labelled) -> Crosses:
    """`priors` is by the fields of each cross."""
    random = np.random.default_rng(0)
    # With ids below 2^27 and at most 8 fields, no key overflows; ONNX does not promise to wrap.
    offsets = random.integers(2**61, size=len(priors))
    factors = np.zeros((rows.ids.shape[1], len(priors)), np.int64)
    for cross, fields in enumerate(priors):
        factors[list(fields), cross] = random.integers(1, 2**32, size=len(fields))
    bias = np.array([rows.best_constant()], np.float32)
    variances, losses = np.array([*priors.values()], np.float64), np.zeros_like(SHARES)
    return Crosses(factors, offsets, variances, losses, offsets[:1], bias, np.zeros_like(bias))


class Problem:
    """The rows' cells beside those of `earlier`, whose weights and curvatures are the prior.

    With `counts`, a cell's weight also grows with the logarithm of its number of rows, by one
    slope for each cross. That tells a usual combination from a strange one. In a field with
    `magnitudes`, it grows with its number's quantile too, so that rare numbers follow the others.
    """

    def __init__(
        self,
        earlier: Crosses,
        rows: Labelled,
        counts: bool = False,
        magnitudes: Mapping[int, Floats] | None = None,
    ) -> None:
        self._earlier, self._rows = earlier, rows
        keys = earlier.keys_of(rows.ids)
        live = (rows.ids == ABSENT).astype(np.float32) @ (earlier.factors != 0) == 0
        self._keys, cells = np.unique(keys[live], return_inverse=True)
        self._cross_of = np.empty(len(self._keys), np.int64)
        self._cross_of[cells] = live.nonzero()[1]
        starts = np.concatenate([[0], live.sum(1).cumsum()])
        self._cells = sparse.csr_array((np.ones(len(cells)), cells, starts))
        self._counts = rows.counts @ self._cells
        logs = np.zeros(live.shape if counts else (len(keys), 0))
        if counts:  # a row does not count itself, for a new one cannot
            logs[live] = np.log(self._counts.clip(min=1))[cells]
        self._usual_logs = np.average(logs, 0, rows.weights)
        self._trends = self._quantiles(magnitudes or {})
        self._shared = np.hstack([logs - self._usual_logs, (self._cells @ self._trends).toarray()])
        self._found = np.zeros(len(self._keys) + self._shared.shape[1])  # where a solve starts

    def _quantiles(self, magnitudes: Mapping[int, Floats]) -> sparse.csr_array:
        """[cells, fields of numbers], about 0; and 0 for other cells."""
        earlier = self._earlier
        found = sparse.dok_array((len(self._keys), len(magnitudes)))
        alone = np.count_nonzero(earlier.factors, 0) == 1
        for column, (field, numbers) in enumerate(magnitudes.items()):
            for cross in np.flatnonzero(alone & (earlier.factors[field] != 0)):
                cells = np.flatnonzero(self._cross_of == cross)
                ids = (self._keys[cells] - earlier.offsets[cross]) // earlier.factors[field, cross]
                cells = cells[numbers[ids].argsort()[: np.count_nonzero(~np.isnan(numbers[ids]))]]
                shares = self._counts[cells] / (self._counts[cells].sum() or 1)
                found[cells, column] = shares.cumsum() - shares / 2 - 0.5
        return found.tocsr()

    def solve(self, priors: Floats) -> Crosses:
        earlier, rows, cells, shared = self._earlier, self._rows, self._cells, self._shared
        size, counted = len(self._keys), len(self._usual_logs)
        start = earlier.look_up(earlier.weights, self._keys)
        held = earlier.look_up(earlier.curvatures, self._keys)
        spreads = np.full(len(self._found), (_COUNT_PRIOR * priors[0]) ** 0.5)
        spreads[size + counted :] = (_TREND_PRIOR * priors[0]) ** 0.5
        spreads[:size] = (held + 1 / priors[self._cross_of]) ** -0.5
        offsets = cells @ start

        def scores(moves: Floats) -> Floats:
            return offsets + cells @ moves[:size] + shared @ moves[size:]

        # Halfway to equal curvatures takes the fewest steps: the cells of a row act together.
        bends = rows.derivatives(scores(self._found))[1]
        squares = np.concatenate([bends @ cells, bends @ shared**2])
        units = spreads * (1 + squares * spreads**2) ** -0.25

        def objective(point: Floats) -> tuple[float, Floats]:
            moves = point * units
            found, pulls = scores(moves), moves / spreads**2
            errors = rows.derivatives(found)[0]
            slopes = pulls - np.concatenate([errors @ cells, errors @ shared])
            return rows.loss(found) + pulls @ moves / 2, slopes * units

        options = {"maxiter": _STEPS, "maxcor": 5, "ftol": _TOLERANCE}
        best = optimize.minimize(
            objective, self._found / units, jac=True, method="L-BFGS-B", options=options
        )
        self._found = moves = best.x * units
        weights = start + moves[:size] + self._trends @ moves[size + counted :]
        if len(slopes := moves[size : size + counted]):
            weights += slopes[self._cross_of] * np.log1p(self._counts)
            weights[self._cross_of == 0] -= slopes @ self._usual_logs
        curvatures = held + rows.derivatives(scores(moves))[1] @ cells
        return self._merged(replace(earlier, priors=priors), weights, curvatures)

    def fitted_priors(self, usual: Floats) -> Floats:
        """By MacKay's rule, so that a cross whose cells hardly differ adds little noise.

        It takes the cells to be independent, which makes all the priors somewhat too small.
        """
        priors, crosses, size = usual, self._cross_of, len(self._keys)
        for _ in range(_PRIOR_ROUNDS):
            solved = self.solve(priors)
            held = solved.look_up(solved.curvatures, self._keys)
            freedoms = np.bincount(crosses, held / (held + 1 / priors[crosses]), len(priors))
            squares = np.bincount(crosses, self._found[:size] ** 2, len(priors))
            priors = np.r_[usual[0], ((squares + usual / 2) / (freedoms + 1))[1:]]
        return priors

    def _merged(self, earlier: Crosses, weights: Floats, curvatures: Floats) -> Crosses:
        keys, firsts = np.unique(np.concatenate([self._keys, earlier.keys]), return_index=True)
        weights, curvatures = (
            np.concatenate(both, dtype=np.float32)[firsts]
            for both in ((weights, earlier.weights), (curvatures, earlier.curvatures))
        )
        kept: slice | Integers = slice(None)
        if len(keys) > _MOST_CELLS:
            kept = np.sort(curvatures.argpartition(-_MOST_CELLS)[-_MOST_CELLS:])
        return replace(earlier, keys=keys[kept], weights=weights[kept], curvatures=curvatures[kept])
