"""The crosses beside a network. The held-out rows choose their penalty and their share."""

import itertools
from dataclasses import replace

import numpy as np

from iofm_ext.data import Encoder
from iofm_ext.job.dataset import Split
from iofm_ext.job.output import Output, as_trained
from iofm_ext.job.plan import Plan
from iofm_ext.models import Model
from iofm_ext.training import predict_scores
from iofm_ext.training.crosses.cells import SHARES, Crosses, expected, field_ids
from iofm_ext.training.crosses.search import search
from iofm_ext.training.crosses.solving import Labelled, Problem, untrained
from iofm_ext.training.evidence import fading
from iofm_ext.training.metrics import Floats
from iofm_ext.training.sources import Source, read, sample

_FIELD_PRIOR, _FOUND_PRIOR, _PAIR_PRIOR = 1 / 8, 1 / 2, 1 / 32  # to start from
_STRENGTHS = 2.5 ** np.arange(5)  # each multiplies the fitted priors
_LEAST_SHARE = 0.15
_MOST_ROWS, _JUDGING_ROWS, _REMEMBERED_ROWS = 250_000, 20_000, 2_000
_MANY_IDS, _MOST_PAIRED = 32, 9
_UNCROSSED_KINDS = ("multi", "history", "vector", "value")  # one id does not stand for them


class Blending:
    """On one split. Labels are on the scale that the network is trained on."""

    def __init__(self, plan: Plan, split: Split, output: Output, observations: float) -> None:
        self._plan, self._split, self._output = plan, split, output
        rows = self._labelled(sample(split.rows, _MOST_ROWS), 1.0)
        self._row_worth = observations / len(split.rows)
        self._worth = self._row_worth / (rows.weights.mean() or 1)  # of a weight of 1
        self._rows = rows._replace(weights=rows.weights * self._worth)

    def _held_out(self) -> Labelled:
        """Given rows may have weights in another unit than the training rows', or none."""
        assert self._split.valid is not None
        rows = self._labelled(self._split.valid, self._worth)
        if self._plan.hold_out or self._plan.count_unit:
            return rows
        return rows._replace(weights=rows.weights * (self._row_worth / rows.weights.mean()))

    def _labelled(self, source: Source, worth: float) -> Labelled:
        rows = read(as_trained(source, self._plan, self._split, self._output), 0, len(source))
        labels = np.asarray(rows.labels).astype(np.float64)
        weights = np.ones(len(rows)) if rows.weights is None else rows.weights.double().numpy()
        counts = weights / unit if (unit := self._plan.count_unit) else np.sign(weights)
        return Labelled(
            field_ids(rows), labels, weights * worth, counts, self._plan.task == "regression"
        )

    def chosen(self, scores: Floats) -> Crosses | None:
        """`scores` are the network's on the held-out rows. None if crosses add little."""
        valid, start = self._held_out(), self._searched()
        problem = self._problem(start)
        priors = problem.fitted_priors(start.priors)
        losses: list[float] = []
        for strength in _STRENGTHS:
            lead = problem.solve(strength * priors).scores(valid.ids) - scores
            losses.append(min(valid.loss(scores + share * lead) for share in SHARES[5:]))
            if losses[-1] > min(losses) + 1:
                break
        power = expected(np.log(_STRENGTHS[: len(losses)]), _unlikelihoods(valid, losses))
        crosses = problem.solve(np.exp(power) * priors)
        crosses = replace(crosses, share_losses=_share_losses(valid, scores, crosses))
        return crosses if crosses.share > _LEAST_SHARE else None

    def _problem(self, start: Crosses) -> Problem:
        return Problem(start, self._rows, counts=True, magnitudes=self._split.encoder.magnitudes())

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
        start = replace(untrained(priors, self._rows), share_losses=first.share_losses)
        return self._problem(start).solve(start.priors)

    def reweighed(self, crosses: Crosses, observations: float, network: Model) -> Crosses:
        """Before training further, the new rows are unseen, and tell which part is better now."""
        recent = sample(self._split.rows, _JUDGING_ROWS)
        rows = self._labelled(recent, self._worth)
        losses = _share_losses(rows, predict_scores(network, recent).double().numpy(), crosses)
        losses += crosses.share_losses * np.exp(-len(recent) / _REMEMBERED_ROWS)
        say = np.float32(fading(observations, self._rows.weights.sum()))
        return replace(
            crosses, share_losses=losses - losses.min(), curvatures=say * crosses.curvatures
        )

    def continued(self, earlier: Crosses) -> Crosses:
        return Problem(earlier, self._rows).solve(earlier.priors)


def _share_losses(rows: Labelled, scores: Floats, crosses: Crosses) -> Floats:
    lead = crosses.scores(rows.ids) - scores
    return _unlikelihoods(rows, [rows.loss(scores + share * lead) for share in SHARES])


def _unlikelihoods(rows: Labelled, losses: list[float]) -> Floats:
    """A regression's noise is taken to be what the best leaves."""
    variance = 2 * min(losses) / (rows.weights.sum() or 1) if rows.squared else 1
    return np.array(losses) / max(variance, 1e-9)
