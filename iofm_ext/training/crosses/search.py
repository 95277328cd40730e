"""Finding the crosses whose cells predict what the others leave unexplained."""

import itertools
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from iofm_ext.training.crosses.solving import Labelled, Problem, untrained
from iofm_ext.training.metrics import Floats, Integers

_SAMPLED_ROWS, _SEARCHED_FIELDS, _KEPT_PAIRS = 30_000, 32, 64
_MOST_CROSSES, _MOST_FIELDS, _CLIMBS = 12, 8, 3
_LEAST_SIGNAL, _LEAST_GAIN = 7.0, 0.2  # in standard errors
_FIRST_PRIOR, _CELL_PRIOR = 1 / 16, 1 / 3


class _Candidate(NamedTuple):
    signal: float
    fields: tuple[int, ...]
    cells: Integers  # of each row, numbered from 0


def search(rows: Labelled, fields: list[int]) -> list[tuple[int, ...]]:
    """Boosting: each round takes the best cross of `fields`, and the next sees what it leaves."""
    if len(rows.labels) > _SAMPLED_ROWS:
        rows = rows.take(np.random.default_rng(0).permutation(len(rows.labels))[:_SAMPLED_ROWS])
    alone = untrained(dict.fromkeys([(), *zip(fields)], _FIRST_PRIOR), rows)
    scores = Problem(alone, rows).solve(alone.priors).scores(rows.ids)

    columns = np.ascontiguousarray(rows.ids.T + 1)
    by_label = _Round(rows, np.full(len(scores), rows.best_constant()), columns)
    singles = sorted((by_label.judged((field,), columns[field]) for field in fields), key=_rank)
    singles, step = singles[:_SEARCHED_FIELDS], _Round(rows, scores, columns)
    fields = [single.fields[0] for single in singles]
    signals = {
        (single, field): step.widened(singles[single], fields[field]).signal
        for single, field in itertools.combinations(range(len(fields)), 2)
    }
    best_pairs = sorted(signals, key=signals.__getitem__, reverse=True)[:_KEPT_PAIRS]
    pairs = [step.widened(singles[single], fields[field]) for single, field in best_pairs]

    found: list[tuple[int, ...]] = []
    while len(found) < _MOST_CROSSES:
        starts = sorted((step.judged(*pair[1:]) for pair in pairs), key=_rank)[:_CLIMBS]
        tops = [step.climbed(start, fields) for start in starts]
        best = min((top for top in tops if top.fields not in found), key=_rank, default=None)
        if best is None or best.signal < _LEAST_SIGNAL:
            break
        found.append(best.fields)
        scores = scores + step.move(best.cells)
        step = _Round(rows, scores, columns)
    return found


def _rank(candidate: _Candidate) -> float:
    return -candidate.signal


class _Round:
    def __init__(self, rows: Labelled, scores: Floats, columns: Integers) -> None:
        self._errors, self._bends = rows.derivatives(scores)
        self._columns = columns
        self._noise = rows.weights * self._bends  # the variance of each error
        self._noise *= self._errors @ self._errors / self._noise.sum()

    def _guesses(self, cells: Integers) -> Floats:
        """Each row's Newton step, from the other rows of its cell."""
        errors, bends = (np.bincount(cells, of)[cells] - of for of in (self._errors, self._bends))
        return errors / (bends + 1 / _CELL_PRIOR)

    def judged(self, fields: tuple[int, ...], cells: Integers) -> _Candidate:
        guesses = self._guesses(cells)
        signal = guesses @ self._errors / np.sqrt(guesses**2 @ self._noise + 1e-12)
        return _Candidate(float(signal), fields, cells)

    def move(self, cells: Integers) -> Floats:
        guesses = self._guesses(cells)
        return guesses * min(guesses @ self._errors / (guesses**2 @ self._bends), 1.5)

    def widened(self, cross: _Candidate, field: int) -> _Candidate:
        cells = pa.array(cross.cells << 32 | self._columns[field]).dictionary_encode().indices
        return self.judged(tuple(sorted((*cross.fields, field))), np.asarray(cells, np.int64))

    def climbed(self, cross: _Candidate, fields: list[int]) -> _Candidate:
        """With more fields, one at a time, while they help."""
        while len(cross.fields) < min(len(fields), _MOST_FIELDS):
            wider = (self.widened(cross, field) for field in fields if field not in cross.fields)
            best = min(wider, key=_rank)
            if best.signal < cross.signal + _LEAST_GAIN:
                break
            cross = best
        return cross
