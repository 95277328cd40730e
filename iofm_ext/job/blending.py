"""The crosses beside a network. The held-out rows choose their penalty and their share."""

import itertools
from dataclasses import replace

import numpy as np
from scipy import special

from iofm_ext.data import Encoder
from iofm_ext.job.dataset import Split
from iofm_ext.job.output import Output, Standardized
from iofm_ext.job.plan import Plan
from iofm_ext.training.crosses.cells import Crosses, field_ids
from iofm_ext.training.crosses.search import search
from iofm_ext.training.crosses.solving import Labelled, Problem, untrained
from iofm_ext.training.metrics import Floats
from iofm_ext.training.sources import Source, read

_STRENGTHS = 4.0 ** np.arange(-3, 2)  # each multiplies the priors below
_FIELD_PRIOR, _FOUND_PRIOR, _PAIR_PRIOR = 1 / 4, 1, 1 / 16
_SHARES, _LEAST_SHARE = np.linspace(0, 0.9, 10), 0.15
_MANY_IDS, _MOST_PAIRED = 32, 9
_UNCROSSED_KINDS = ("multi", "history", "vector", "value")  # one id does not stand for them


class Blending:
    """On one split. Labels are on the scale that the network is trained on."""

    def __init__(self, plan: Plan, split: Split, output: Output, observations: float) -> None:
        self._plan, self._split, self._output = plan, split, output
        rows = self._labelled(split.rows, 1.0)
        self._worth = observations / rows.weights.sum()  # of a weight of 1
        self._rows = rows._replace(weights=rows.weights * self._worth)

    def _labelled(self, source: Source, worth: float) -> Labelled:
        squared = self._plan.task == "regression"
        if squared:
            shift = self._output.shift - self._split.encoder.label_origin
            source = Standardized(source, shift, self._output.scale)
        rows = read(source, 0, len(source))
        labels = np.asarray(rows.labels).astype(np.float64)
        weights = np.ones(len(rows)) if rows.weights is None else rows.weights.double().numpy()
        counts = weights / unit if (unit := self._plan.count_unit) else np.sign(weights)
        return Labelled(field_ids(rows), labels, weights * worth, counts, squared)

    def chosen(self, scores: Floats) -> Crosses | None:
        """`scores` are the network's on the held-out rows. None if crosses add little."""
        assert self._split.valid is not None
        valid, start = self._labelled(self._split.valid, self._worth), self._searched()
        problem = Problem(start, self._rows, counts=True)
        losses: list[float] = []
        for strength in _STRENGTHS:
            losses.append(valid.loss(problem.solve(strength * start.priors).scores(valid.ids)))
            if losses[-1] > min(losses):
                break
        noise = 2 * valid.loss(scores) / valid.weights.sum() if valid.squared else 1
        strength = np.exp(_expected(np.log(_STRENGTHS[: len(losses)]), losses, noise))
        crosses = problem.solve(strength * start.priors)
        lead = crosses.scores(valid.ids) - scores
        share = _expected(_SHARES, [valid.loss(scores + s * lead) for s in _SHARES], noise)
        return replace(crosses, share=np.array(share)) if share > _LEAST_SHARE else None

    def _searched(self) -> Crosses:
        fields = self._split.encoder.fields
        usable = [n for n, field in enumerate(fields) if field.kind not in _UNCROSSED_KINDS]
        found = search(self._rows, usable)
        # Where cells matter at all, so do many that are too faint to be found one by one.
        wide = sorted(
            (n for n in usable if fields[n].size > _MANY_IDS), key=lambda n: -fields[n].size
        )
        pairs = itertools.combinations(sorted(wide[:_MOST_PAIRED]) if found else (), 2)
        priors: dict[tuple[int, ...], float] = {(): _FOUND_PRIOR}
        priors |= {(number,): _FIELD_PRIOR for number in usable}
        priors |= dict.fromkeys(pairs, _PAIR_PRIOR) | dict.fromkeys(found, _FOUND_PRIOR)
        return untrained(priors, self._rows)

    def refitted(self, first: Crosses, encoder: Encoder) -> Crosses:
        """Like `first`, whose `encoder` saw fewer rows and may have other fields."""
        numbers = {name: number for number, name in enumerate(self._split.encoder.field_names)}
        priors = {}
        for factors, prior in zip(first.factors.T, first.priors, strict=True):
            names = list(itertools.compress(encoder.field_names, factors))
            if numbers.keys() >= set(names):
                priors[tuple(numbers[name] for name in names)] = prior
        start = replace(untrained(priors, self._rows), share=first.share)
        return Problem(start, self._rows, counts=True).solve(start.priors)

    def continued(self, earlier: Crosses, fading: float) -> Crosses:
        """`fading` multiplies the say of the earlier rows."""
        faded = replace(earlier, curvatures=earlier.curvatures * np.float32(fading))
        return Problem(faded, self._rows).solve(earlier.priors)


def _expected(choices: Floats, losses: list[float], noise: float) -> float:
    """Their mean, weighted by likelihood. On few rows, the best one would follow chance."""
    return float(choices @ special.softmax(-np.array(losses) / max(noise, 1e-9)))
