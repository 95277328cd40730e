"""Users' own models and callbacks, scikit-learn's checks, and the heat map."""

import numpy as np
import pandas as pd
import pytest
import torch
from app_support import QUICK, log, refusal
from sklearn.utils.estimator_checks import parametrize_with_checks

import iofm_ext
from iofm_ext import Classifier, Regressor
from iofm_ext.models import Model

_STOCHASTIC = "repeated rows fall into other batches, and on both sides of the hold-out"


@parametrize_with_checks(
    [kind(epochs=12, refit=False) for kind in (Classifier, Regressor)],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": _STOCHASTIC,
        "check_sample_weight_equivalence_on_sparse_data": _STOCHASTIC,
    },
)
def test_scikit_learn(estimator, check):
    check(estimator)


class OnOurTables(Model):
    def __init__(self, field_dims, embed_dim=8, power=2, **common):
        super().__init__(field_dims, **common)
        self._add_tables(embedding=embed_dim, linear=1)
        self.power = power

    def _score(self, features):
        pooled = features.embed(self.embedding).sum(1)
        return self._linear_score(features) + pooled.pow(self.power).sum(1)


class PlainTorch(Model):
    def __init__(self, field_dims, power=2):
        super().__init__(field_dims)
        self.table = torch.nn.Embedding(sum(field_dims), 3)
        self.places = torch.nn.Embedding(len(field_dims), 3)
        self.power = power

    def forward(self, ids, values=None):
        vectors = self.table(self.table_rows(ids)) * self.places.weight
        return self.bias + vectors.flatten(1).tanh().pow(self.power).mean(1)


@pytest.mark.parametrize("kind", [OnOurTables, PlainTorch])
def test_a_model_of_ones_own(kind, clicks, tmp_path):
    rows = log().drop(columns="price")
    model = Classifier(kind, model_options={"power": 3}, learning_rate=0.2, patience=1)
    assert model.fit(rows, "click").history_.stopped == "patience"
    model.save(tmp_path / "m")
    assert f"model={kind.__name__}" in refusal("predict", tmp_path / "m", clicks)
    with pytest.raises(ValueError, match=f"model={kind.__name__}"):
        iofm_ext.load(tmp_path / "m", model=type("Another", (kind,), {}))
    loaded = iofm_ext.load(tmp_path / "m", model=kind)
    assert loaded.model_.power == 3
    assert np.array_equal(loaded.predict_proba(rows), model.predict_proba(rows))
    assert loaded.explain(rows).score == pytest.approx(loaded.decision_function(rows), abs=1e-5)
    newer = rows.assign(device="watch")
    assert loaded.partial_fit(newer, "click").unknown_shares(newer)["device"] == 0


def test_a_callback_sees_each_check_and_can_stop_the_run():
    seen = []

    def third(check):
        seen.append(check)
        return len(seen) == 3

    model = Classifier(**QUICK | {"epochs": 9}).fit(log(), "click", on_check=third)
    assert seen == model.history_.checks and len(seen) == 3
    assert model.history_.stopped == "callback"
    assert model.partial_fit(log(), "click", on_check=lambda _: 17).history_.stopped != "callback"


def test_strengths_are_the_deviations_of_centred_terms():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({name: random.choice(list("pqrs"), 4000) for name in "abcde"})
    model = Classifier("fm", **QUICK, shrink=False).fit(rows, random.integers(2, size=4000))
    with torch.no_grad():
        model.model_.embedding.weight.normal_(1, 0.5)  # the common mean gives pairs main effects
    scores = pd.Series(model.decision_function(rows))
    explanation = model.explain(rows)
    table = explanation.strengths()
    for pair, (one, other) in enumerate(explanation.pair_fields):
        term = pd.Series(explanation.pairs[:, pair])
        cells = term.groupby([rows[one], rows[other]]).mean().unstack().to_numpy()
        centred = cells - cells.mean(0) - cells.mean(1, keepdims=True) + cells.mean()
        i, j = map(explanation.fields.index, (one, other))
        assert table[i, j] == table[j, i] == pytest.approx(centred.std(), rel=0.1)
    for i, name in enumerate(explanation.fields):
        alone = scores.groupby(rows[name]).transform("mean").std()
        assert table[i, i] == pytest.approx(alone, rel=0.1, abs=0.15)
    with pytest.raises(ValueError, match="at least two"):
        model.explain(rows[:1]).strengths()
